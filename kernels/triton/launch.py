"""Launching kernels. A pass's launches are worked out once, with only the addresses left open.

A `Launcher` calls a function that describes a pass: it gets a `Pointer` for each tensor, reserves
scratch arrays and adds launches. Later calls with the same sizes allocate the scratch memory in one
piece, fill in the addresses and launch. No memory is kept between calls, so threads and streams
can share a `Launcher`.
"""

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
        self.cache: dict[Hashable, tuple[dict[str, int], Any]] = {}

    def compile(
        self, device: int, config: Config, arguments: Sequence[Any], constants: dict[str, Any]
    ) -> tuple[dict[str, int], Any]:
        """Return the compiler's options, and the code loaded on that GPU. None if interpreted."""
        if INTERPRETED:
            return {}, None
        kinds = [p and (p.dtype, p.is_aligned) for p in arguments[: self.pointer_count]]
        key = device, config, *kinds, *constants.values()
        if key not in self.cache:
            with _COMPILING, torch.cuda.device(device):
                self.cache[key] = self._compile(config, arguments, constants)
        return self.cache[key]

    def _compile(
        self, config: Config, arguments: Sequence[Any], constants: dict[str, Any]
    ) -> tuple[dict[str, int], Any]:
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
        return options, compiled


class Launch(NamedTuple):
    kernel: Kernel
    programs: int  # on one axis, since the grid's other two end at 65,535
    config: Config
    arguments: Sequence[Any]
    constants: dict[str, Any]
    options: dict[str, int]
    compiled: Any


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

    Each launch picks its arguments from one table of values. The table starts with the stream and
    the tensors' addresses, and goes on with scratch addresses and fixed values as they are added.
    """

    def __init__(self, tensors: Sequence[Any]) -> None:
        self.gpu, self._device = gpu(tensors[0].device), tensors[0].get_device()
        self.items: list[Launch] = []
        self.scratch = Scratch()
        self.pointers = [
            None if t is None else Pointer(slot, t.dtype, t.data_ptr() % 16 == 0)
            for slot, t in enumerate(tensors, 1)
        ]
        self._table: list[Any] = [None] * (1 + len(tensors))
        self._calls: list[tuple[Callable[..., None], Callable[[list[Any]], Any]]] = []

    def empty(self, name: str, count: int, dtype: torch.dtype = torch.float32) -> Pointer:
        """Reserve a scratch array of `count` elements."""
        pointer = Pointer(len(self._table), dtype)
        self._table.append(None)
        self.scratch.reserve(name, count, pointer)
        return pointer

    def add(
        self, kernel: Kernel, programs: int, config: Config, *arguments: Any, **constants: Any
    ) -> None:
        options, compiled = kernel.compile(self._device, config, arguments, constants)
        self.items.append(Launch(kernel, programs, config, arguments, constants, options, compiled))
        if compiled is None:
            return
        # Triton's launcher takes the grid, the stream, the code, three values for a profiler, and
        # then the kernel's own arguments.
        head = programs, 1, 1, None, compiled.function, compiled.packed_metadata, None, None, None
        first = len(self._table)
        self._table += *head, *arguments, *constants.values()
        slots = list(range(first, len(self._table)))
        slots[3] = 0
        for index, pointer in enumerate(arguments[: kernel.pointer_count], len(head)):
            if pointer is not None:
                slots[index] = pointer.slot
        self._calls.append((compiled.run, operator.itemgetter(*slots)))

    def run(self, tensors: Sequence[Any], addresses: list[int | None]) -> None:
        """Launch on the tensors' GPU and its current stream."""
        scratch = self.scratch.allocate(tensors[0])
        if INTERPRETED or _PROFILER_HOOKS.calls:
            self._run_through_triton(tensors, scratch)
        elif driver.active.get_current_device() == self._device:
            self._run_compiled(addresses, scratch.data_ptr())
        else:
            with torch.cuda.device(self._device):
                self._run_compiled(addresses, scratch.data_ptr())

    def _run_compiled(self, addresses: list[int | None], scratch_address: int) -> None:
        table = self._table.copy()
        table[0] = driver.active.get_current_stream(self._device)
        table[1 : 1 + len(addresses)] = addresses
        for _, offset, _, pointer in self.scratch.arrays:
            table[pointer.slot] = scratch_address + offset
        for run, pick_arguments in self._calls:
            run(*pick_arguments(table))

    def _run_through_triton(self, tensors: Sequence[Any], scratch: Tensor) -> None:
        """Only Triton's own launch interprets a kernel, or calls a profiler's hooks."""
        by_slot, memory = dict(enumerate(tensors, 1)), scratch.view(torch.uint8)
        for _, offset, nbytes, pointer in self.scratch.arrays:
            by_slot[pointer.slot] = memory[offset : offset + nbytes].view(pointer.dtype)
        with torch.cuda.device(self._device):
            for kernel, programs, _, arguments, constants, options, _ in self.items:
                values = [by_slot[a.slot] if isinstance(a, Pointer) else a for a in arguments]
                kernel.jit[programs,](*values, **constants, **options)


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
