"""The one door through which kernels reach a device."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import triton
from triton.runtime import driver

_HOOKS = triton.knobs.runtime.launch_enter_hook  # a profiler's, which only Triton's launch calls
MOST_REGISTERS = 255


class Tiles(NamedTuple):
    """A program's block of the result, the terms that it sums at a time, and its resources."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    registers: int | None = None  # the most for each thread, unless it would then spill


class Card(NamedTuple):
    architecture: int  # 90 for sm_90
    multiprocessors: int


@functools.cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(90, 132)  # the interpreter runs an H100's configurations
    properties = torch.cuda.get_device_properties(device)
    return Card(10 * properties.major + properties.minor, properties.multi_processor_count)


class Kernel:
    """A Triton kernel whose parameters are pointers, then whole numbers, then constants.

    Triton's own launch spends most of its time on finding the compiled code. Here that happens
    once for all that the code can depend on: dtypes, alignment, constants and specialised numbers.
    """

    def __init__(self, function: Callable[..., None], any_value: tuple[str, ...]) -> None:
        self.jit = triton.jit(function, do_not_specialize=any_value)
        parameters = list(inspect.signature(function).parameters.values())
        self._names = [p.name for p in parameters]
        self._pointers = range(next(i for i, p in enumerate(parameters) if p.annotation is int))
        fixed = [i for i, p in enumerate(parameters) if p.name not in any_value]
        self._fixed = operator.itemgetter(*fixed[len(self._pointers) :])
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, programs: int, tiles: Tiles, *arguments: Any, **constants: Any) -> None:
        """Launch on the first argument's device and its current stream.

        The grid has one axis, since the other two end at 65,535.
        """
        device, values = arguments[0].get_device(), [*arguments, *constants.values()]
        key = [device, tiles, self._fixed(values)]
        for index in self._pointers:
            if (tensor := values[index]) is None:
                key.append(None)
            else:
                values[index] = address = tensor.data_ptr()
                key += tensor.dtype, address % 16
        prepared = self._compiled.get(found := tuple(key))
        if (
            prepared
            and not _HOOKS.calls
            and (active := driver.active).get_current_device() == device
        ):
            run, code, _ = prepared
            run(programs, 1, 1, active.get_current_stream(device), *code, None, None, None, *values)
            return
        assert list(constants) == self._names[len(arguments) :]
        with torch.cuda.device(device):
            options = self.options(tiles, *arguments, **constants)
            compiled = self.jit[programs,](*arguments, **constants, **options)
        if compiled is not None:  # the interpreter compiles nothing
            self._compiled[found] = (
                compiled.run,
                (compiled.function, compiled.packed_metadata),
                compiled,
            )

    def options(self, tiles: Tiles, *arguments: Any, **constants: Any) -> dict[str, int]:
        """The compiler's options for this launch.

        ptxas may spill with registers to spare, to fit one more program on a multiprocessor.
        Only a kernel that spills is told to use them all, since every other one would grow.
        """
        options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
        if tiles.registers:
            options["maxnreg"] = tiles.registers
        code = self.jit.warmup(*arguments, grid=(1,), **constants, **options)
        # Reading `run` loads the code, which counts its registers.
        if code is not None and code.run and code.n_spills and code.n_regs < MOST_REGISTERS:
            options["maxnreg"] = MOST_REGISTERS
        return options


def kernel(*any_value: str) -> Callable[[Callable[..., None]], Kernel]:
    """Defines a kernel. No value of the named parameters makes it compile again."""
    return lambda function: Kernel(function, any_value)


def blocks(size: int, block: int) -> int:
    return (size + block - 1) // block


def steps_for_each(steps: int, programs: int, device: torch.device) -> int:
    """How many of a loop's steps each program takes, so that `programs` times as many fill a card.

    It is at least 8, which fills the pipeline.
    """
    return max(8, blocks(steps, max(1, card(device).multiprocessors // programs)))
