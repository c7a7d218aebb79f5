"""What a test can ask of the simulated GPUs: a choice among them, counts, and planted faults."""

from contextlib import ExitStack, contextmanager
from unittest import mock

from tests.simulated_gpu import runtime
from tests.simulated_gpu.machine import GPUS, Gpu
from tests.simulated_gpu.runtime import Totals, settings


@contextmanager
def using(architecture, mode="cpu"):
    """Make such a GPU current, so that the device "cuda" means it. Yields its device."""
    import torch  # `python -m tests.simulated_gpu` imports this module, and has no use for PyTorch

    if Gpu(architecture, mode) not in GPUS:
        raise RuntimeError(
            f"this process has no simulated sm_{architecture} in the mode {mode!r}: run it by "
            f"python -m tests.simulated_gpu, with -m pytest or with --arch {architecture}"
        )
    with torch.cuda.device(index := GPUS.index(Gpu(architecture, mode))):
        yield torch.device("cuda", index)


class Counts:
    """What happened inside `counting()`, in any thread.

    Attributes:
        launches: Each `Launch`, PyTorch's operators included.
        captures: The graph captures that were begun.
        replays: The launches of graphs.
        waits: How often the host waited for a GPU.
        copies: The copies to, from and between GPUs.
    """

    def __init__(self):
        self.launches, self._start, self._end = [], _totals(), None

    def __getattr__(self, name):
        return getattr(self._end or _totals(), name) - getattr(self._start, name)

    @property
    def names(self):
        return [launch.name for launch in self.launches]

    @property
    def captured(self):
        """The names of the launches that went into graphs."""
        return [launch.name for launch in self.launches if launch.captured]


def _totals():
    return Totals.from_buffer_copy(runtime.library().simulated_counts().contents)


@contextmanager
def _listening(listener):
    with mock.patch.object(settings, "listeners", [*settings.listeners, listener]):
        yield


@contextmanager
def counting():
    """Yields `Counts`, which stop when the context ends."""
    counts = Counts()
    try:
        with _listening(counts.launches.append):
            yield counts
    finally:
        counts._end = _totals()


@contextmanager
def raising_faults():
    """Raise the first fault as the context ends, in the place of any error that it has caused."""
    try:
        yield
    finally:
        if faults := runtime.take_faults():
            raise faults[0]


@contextmanager
def emulated(architecture, edit=None, checks=False):
    """Make a GPU current that executes PTX, and send every call to pathnet's kernels.

    `edit(name, text)` may change a kernel's PTX, and `checks` keeps the first-use check. Yields a
    list, which gets Triton's `CompiledKernel` for each launch.
    """
    import pathnet
    from pathnet.kernels.planning import first_use, plan

    kernels = []
    with ExitStack() as stack:
        stack.enter_context(raising_faults())
        stack.enter_context(using(architecture, "emulate"))
        stack.enter_context(pathnet.use_backend("triton"))
        stack.enter_context(mock.patch.object(settings, "edit", edit))
        stack.enter_context(_listening(lambda new: new.compiled and kernels.append(new.compiled)))
        if not checks:
            stack.enter_context(mock.patch.object(first_use, "_verdict", return_value=None))
        stack.callback(plan.forget)
        plan.forget()
        yield kernels


@contextmanager
def compiling(architecture):
    """As `emulated`, but nothing executes: kernels compile, load and launch.

    No page of a tensor is touched, so `torch.empty(..., device="cuda")` may be of any size.
    """
    with emulated(architecture) as kernels, mock.patch.object(settings, "executes", False):
        yield kernels


def failing(*kernels):
    """A context in which each launch of these kernels returns an error."""
    return mock.patch.object(settings, "failing", kernels)


def wrong(*kernels):
    """A context in which these kernels give wrong results.

    Where the CPU computes, 1 is added to each result of the call that launched one. On the emulator
    their last block does not run.
    """
    return mock.patch.object(settings, "wrong", kernels)


@contextmanager
def failing_captures():
    """Each graph capture that holds any work ends with CUDA's error for an invalidated one."""
    runtime.library().simulated_make_captures_fail(True)
    try:
        yield
    finally:
        runtime.library().simulated_make_captures_fail(False)
