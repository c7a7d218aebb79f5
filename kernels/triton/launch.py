"""Launching kernels. A pass's launches are worked out once, with only the addresses left open.

A `Launcher` calls a function that describes a pass: it gets a `Pointer` for each tensor, reserves
scratch arrays and adds launches. Later calls with the same sizes allocate the scratch memory in one
piece, fill in the addresses and launch. No memory is kept between calls, so threads and streams
can share a `Launcher`.
"""

import copy
import functools
import inspect
import math
import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
from pathnet.kernels.contract import padded
from triton.runtime import driver

INTERPRETED = triton.knobs.runtime.interpret
MOST_REGISTERS = 255
MOST_CACHED = 256
"""The kinds of call for which a `Launcher` keeps its launches, such as batch sizes."""

_PROFILER_HOOKS = triton.knobs.runtime.launch_enter_hook
_COMPILING = threading.Lock()  # Triton would hand a second thread code that is not yet loaded


class Config(NamedTuple):
    """A program's block of the result, the terms that it sums at a time, and its resources."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    registers: int | None = None  # the most for each thread, unless it would then spill


class Gpu(NamedTuple):
    architecture: int  # 90 for sm_90
    multiprocessors: int


@functools.cache
def gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu(90, 132)  # the interpreter runs an H100's configurations
    properties = torch.cuda.get_device_properties(device)
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count)


@dataclass(slots=True)
class Pointer:
    """Stands for a tensor or a scratch array, whose address each call fills in."""

    slot: int  # its place in the table of a call's values
    dtype: torch.dtype
    is_aligned: bool = True  # to 16 bytes

    def data_ptr(self) -> int:
        """Return an address of the same alignment, which is all that Triton's compiler reads."""
        return 0 if self.is_aligned else self.dtype.itemsize


class CLauncher(NamedTuple):
    """Triton's launcher in C. It takes a grid, a stream, `settings` and the kernel's arguments."""

    launch: Callable[..., None]
    settings: tuple[Any, ...]
    takes_tuple: bool  # whether the kernel's arguments come as one tuple


class Code(NamedTuple):
    options: dict[str, int]  # the compiler's
    compiled: Any  # Triton's `CompiledKernel`, or None in the interpreter
    launcher: CLauncher | None = None


def _c_launcher(compiled: Any) -> CLauncher | None:
    """Return the C launcher, or None if a tool has instrumented the kernel.

    Triton's Python wrapper costs as much as the launch, and passes the same settings each time.
    They differ between releases, so this records one call of it.
    """
    metadata, wrapper, passed = compiled.metadata, copy.copy(compiled.run), list[Any]()
    if metadata.global_scratch_size or metadata.instrumentation_mode:
        return None
    wrapper.launch = lambda *arguments: passed.extend(arguments)
    wrapper(1, 1, 1, 0, compiled.function, compiled.packed_metadata, None, None, None)
    takes_tuple = passed[-1] == ()
    return CLauncher(
        compiled.run.launch, tuple(passed[4 : -1 if takes_tuple else None]), takes_tuple
    )


class Kernel:
    """A Triton kernel whose parameters are pointers, then numbers, then constants.

    Its compiled code depends on the pointers' dtypes and alignment and on the constants. It never
    depends on the numbers.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters.values()
        numbers = [p.name for p in parameters if p.annotation in (int, float)]
        self.jit = triton.jit(function, do_not_specialize=numbers)
        self.pointer_count = [p.name for p in parameters].index(numbers[0])
        self.cache: dict[Hashable, Code] = {}

    def compile(
        self, device: int, config: Config, arguments: Sequence[Any], constants: dict[str, Any]
    ) -> Code:
        """Return the code for these arguments, loaded on that GPU."""
        if INTERPRETED:
            return Code({}, None)
        kinds = [p and (p.dtype, p.is_aligned) for p in arguments[: self.pointer_count]]
        key = device, config, *kinds, *constants.values()
        if key not in self.cache:
            with _COMPILING, torch.cuda.device(device):
                self.cache[key] = self._compile(config, arguments, constants)
        return self.cache[key]

    def _compile(self, config: Config, arguments: Sequence[Any], constants: dict[str, Any]) -> Code:
        assert list(constants) == self.jit.arg_names[len(arguments) :]

        def load(options: dict[str, int]) -> Any:
            compiled = self.jit.warmup(*arguments, grid=(1,), **constants, **options)
            assert compiled.run  # reading it loads the code, and counts its registers
            return compiled

        options = {"num_warps": config.warps, "num_stages": config.stages}
        if config.registers:
            options["maxnreg"] = config.registers
        compiled = load(options)
        # ptxas may spill with registers to spare, to fit one more program on a multiprocessor.
        # Only a kernel that spills is told to use them all, since every other one would grow.
        if compiled.n_spills and compiled.n_regs < MOST_REGISTERS:
            options["maxnreg"] = MOST_REGISTERS
            compiled = load(options)
        return Code(options, compiled, _c_launcher(compiled))


class Launch(NamedTuple):
    kernel: Kernel
    programs: int  # on one axis, since the grid's other two end at 65,535
    config: Config
    arguments: Sequence[Any]
    constants: dict[str, Any]
    code: Code


class ScratchArray(NamedTuple):
    name: str
    offset: int  # in bytes
    nbytes: int
    pointer: Pointer


class Scratch:
    """The layout of a pass's temporary arrays in one allocation."""

    def __init__(self) -> None:
        self.arrays: list[ScratchArray] = []
        self.nbytes = 0

    def reserve(self, name: str, count: int, pointer: Pointer) -> None:
        nbytes = count * pointer.dtype.itemsize
        self.arrays.append(ScratchArray(name, self.nbytes, nbytes, pointer))
        self.nbytes += padded(nbytes, 256)

    def allocate(self, like: Tensor) -> Tensor:
        return like.new_empty(self.nbytes // 4, dtype=torch.float32)


class Launches:
    """One pass's launches, in order. All are compiled before the first one runs.

    Each launch picks its arguments from one table of values. The table starts with the tensors'
    addresses, and goes on with scratch addresses and fixed values as they are added.
    """

    def __init__(self, tensors: Sequence[Any]) -> None:
        self.gpu, self._device = gpu(tensors[0].device), tensors[0].get_device()
        self.items: list[Launch] = []
        self.scratch = Scratch()
        self.pointers = [
            None if t is None else Pointer(slot, t.dtype, t.data_ptr() % 16 == 0)
            for slot, t in enumerate(tensors)
        ]
        self._after_addresses: list[Any] = []  # the rest of the table
        self._calls: list[tuple[Any, ...]] = []
        self._needs_triton = False  # whether a launch has no C launcher

    def _extend_table(self, *values: Any) -> list[int]:
        """Append these values, and return their slots."""
        first = len(self.pointers) + len(self._after_addresses)
        self._after_addresses += values
        return list(range(first, first + len(values)))

    def empty(self, name: str, count: int, dtype: torch.dtype = torch.float32) -> Pointer:
        """Reserve a scratch array of `count` elements."""
        (slot,) = self._extend_table(None)
        pointer = Pointer(slot, dtype)
        self.scratch.reserve(name, count, pointer)
        return pointer

    def add(
        self, kernel: Kernel, programs: int, config: Config, *arguments: Any, **constants: Any
    ) -> None:
        """Append a launch. The arguments are pointers or None, and then numbers."""
        code = kernel.compile(self._device, config, arguments, constants)
        self.items.append(Launch(kernel, programs, config, arguments, constants, code))
        if code.launcher is None:
            self._needs_triton = True
            return
        slots = self._extend_table(*arguments, *constants.values())
        for index, pointer in enumerate(arguments[: kernel.pointer_count]):
            if pointer is not None:
                slots[index] = pointer.slot
        self._calls.append((*code.launcher, programs, operator.itemgetter(*slots)))

    def run(self, tensors: Sequence[Any], addresses: list[Any]) -> None:
        """Launch on the tensors' GPU and its current stream."""
        if self._needs_triton or _PROFILER_HOOKS.calls:
            self._run_through_triton(tensors, self.scratch.allocate(tensors[0]))
            return
        if torch.cuda.current_device() != self._device:
            with torch.cuda.device(self._device):
                self.run(tensors, addresses)
            return
        scratch = self.scratch.allocate(tensors[0])
        table, base = addresses + self._after_addresses, scratch.data_ptr()
        for _, offset, _, pointer in self.scratch.arrays:
            table[pointer.slot] = base + offset
        stream = driver.active.get_current_stream(self._device)
        for launch, settings, takes_tuple, programs, pick_arguments in self._calls:
            if takes_tuple:
                launch(programs, 1, 1, stream, *settings, pick_arguments(table))
            else:
                launch(programs, 1, 1, stream, *settings, *pick_arguments(table))

    def _run_through_triton(self, tensors: Sequence[Any], scratch: Tensor) -> None:
        """Only Triton's own launch interprets a kernel, or calls a profiler's hooks."""
        by_slot, memory = dict(enumerate(tensors)), scratch.view(torch.uint8)
        for _, offset, nbytes, pointer in self.scratch.arrays:
            by_slot[pointer.slot] = memory[offset : offset + nbytes].view(pointer.dtype)
        with torch.cuda.device(self._device):
            for kernel, programs, _, arguments, constants, code in self.items:
                values = [by_slot[a.slot] if isinstance(a, Pointer) else a for a in arguments]
                kernel.jit[programs,](*values, **constants, **code.options)


class Launcher:
    """Runs the pass that `describe(launches, numbers, *pointers)` describes.

    `numbers` holds the sizes, and all else that can differ between calls besides the tensors. A
    tensor that is None gives None as its pointer. The first one is never None.
    """

    def __init__(self, describe: Callable[..., None]) -> None:
        self._describe = describe
        self.cache: dict[Hashable, Launches] = {}

    def __call__(self, numbers: Hashable, *tensors: Any) -> None:
        addresses: list[int | None] = []
        kinds = [numbers, tensors[0].get_device()]
        for tensor in tensors:
            if tensor is None:
                addresses.append(None)
                kinds.append(None)
            else:
                addresses.append(address := tensor.data_ptr())
                kinds += tensor.dtype, address % 16
        launches = self.cache.get(key := tuple(kinds))
        if launches is None:
            launches = self.describe(numbers, tensors)
            if len(self.cache) >= MOST_CACHED:
                self.cache.clear()
            self.cache[key] = launches
        launches.run(tensors, addresses)

    def describe(self, numbers: Hashable, tensors: Sequence[Any]) -> Launches:
        launches = Launches(tensors)
        self._describe(launches, numbers, *launches.pointers)
        return launches


def blocks(size: int, block: int) -> int:
    return (size + block - 1) // block


def alignment(size: int) -> int:
    """Return how many elements each row of this size is aligned to. Eight fill a 16-byte load."""
    return math.gcd(size, 8)


def iterations_for_each(iterations: int, programs: int, on: Gpu) -> int:
    """Return the iterations that one program takes, of a loop that is cut up to fill the GPU.

    `programs` is the number that run the whole loop. At least 8 iterations fill the pipeline.
    """
    return max(8, blocks(iterations, max(1, on.multiprocessors // programs)))
