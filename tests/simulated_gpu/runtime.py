"""The Python side of cuda/library.cpp: queueing work on a stream, and reporting what goes wrong."""

import ctypes
import functools
import itertools
import threading
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_long, c_size_t, c_uint, c_void_p
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tests.simulated_gpu.build import RUNTIME
from tests.simulated_gpu.machine import GPUS


class Fault(RuntimeError):
    """A real GPU's results would be undefined, or the simulation does not know them."""


class Refusal(RuntimeError):
    """An error that CUDA reports too, and that a program may handle."""


class Call(ctypes.Structure):
    """A launch as CUDA gets it."""

    _fields_ = (
        ("function", c_void_p),
        ("name", c_char_p),
        ("device", c_int),
        ("stream", c_void_p),
        ("blocks", c_uint),
        ("threads", c_uint),
        ("shared_bytes", c_uint),
        ("parameters", POINTER(c_void_p)),
    )


class Totals(ctypes.Structure):
    _fields_ = tuple((name, c_long) for name in ("captures", "replays", "waits", "copies"))


class Launch(NamedTuple):
    """A kernel that the host has queued. A graph's replay adds none."""

    name: str  # such as "forward_kernel", or "aten::mul" for one of PyTorch's operators
    device: int
    stream: int  # as in `torch.cuda.Stream.cuda_stream`
    captured: bool
    blocks: int | None = None
    compiled: Any = None  # Triton's `CompiledKernel`


@dataclass
class Settings:
    """What the contexts of controls.py change."""

    listeners: list = field(default_factory=list)  # each is called with every `Launch`
    failing: tuple = ()
    wrong: tuple = ()
    edit: Any = None
    executes: bool = True


settings = Settings()
_this_thread = threading.local()
_queued, _numbers, _causes = {}, itertools.count(), {}
_OnLaunch, _OnWork = CFUNCTYPE(c_int, POINTER(Call)), CFUNCTYPE(c_int, c_long, c_void_p)


@functools.cache
def library():
    if not GPUS:
        raise RuntimeError("this needs the simulated GPU: run it by python -m tests.simulated_gpu")
    loaded = ctypes.CDLL(RUNTIME)
    for name, result, *arguments in (
        ("simulated_enqueue", c_int, c_int, c_void_p, c_long),
        ("simulated_is_capturing", c_bool, c_int, c_void_p),
        ("simulated_access", c_int, c_void_p, c_void_p, c_size_t, c_bool),
        ("simulated_take_fault", c_char_p),
        ("simulated_counts", POINTER(Totals)),
        ("cudaGetErrorString", c_char_p, c_int),
    ):
        getattr(loaded, name).restype, getattr(loaded, name).argtypes = result, arguments
    return loaded


def _check(error):
    if error:
        library().cudaGetLastError()
        raise Refusal(library().cudaGetErrorString(error).decode())


def _returning_a_code(function):
    """No exception can pass through C, so it becomes an error of CUDA's with the same text."""

    def callback(*arguments):
        try:
            function(*arguments)
        except Refusal as error:
            return library().simulated_refuse(str(error).encode())
        except BaseException as error:
            text = str(error) if type(error).__name__ == "Fault" else repr(error)
            _causes[text] = error
            return library().simulated_fault(text.encode())
        return 0

    return callback


def connect(on_launch):
    """From now on, `on_launch(call)` gets each launch."""
    launch = _OnLaunch(_returning_a_code(lambda pointer: on_launch(pointer.contents)))
    work = _OnWork(_returning_a_code(lambda number, stream: _queued[number](stream)))
    library().callbacks = launch, work  # which keeps them alive
    library().simulated_set_callbacks(launch, work)


def take_faults():
    """The faults since the last call, as exceptions. A program cannot hide one by catching it."""
    texts = [text.decode() for text in iter(library().simulated_take_fault, None)]
    return [_causes.pop(text, None) or Fault(text) for text in texts]


def is_capturing(device, stream):
    return library().simulated_is_capturing(device, stream)


def note_accesses(stream, spans, writes):
    """Each span is a GPU's address and a count of bytes. `stream` is the one that work is given."""
    for address, size in spans:
        _check(library().simulated_access(stream, address, size, writes))


def enqueue(device, stream, work):
    """Call `work(stream)` now or, if the stream is capturing, at each replay of that graph.

    A graph does not keep its tensors alive, so `work` must hold none of the GPU's.
    """
    if not settings.executes:
        return
    number = next(_numbers)
    _queued[number] = work
    try:
        _check(library().simulated_enqueue(device, stream, number))
    finally:
        if not is_capturing(device, stream):
            del _queued[number]


def announce(name, device, stream, blocks=None, compiled=None):
    """Count a launch, unless it is planted to fail."""
    if name in settings.failing:
        raise Refusal(f"too many resources requested for launch: a planted failure of {name}")
    launch = Launch(name, device, stream or 0, is_capturing(device, stream), blocks, compiled)
    for listener in settings.listeners:
        listener(launch)
    if (names := collected()) is not None:
        names.append(name)


@contextmanager
def collecting():
    """Yields the names of the kernels that this thread launches."""
    outer, _this_thread.names = collected(), []
    try:
        yield _this_thread.names
    finally:
        _this_thread.names = outer


def collected():
    return getattr(_this_thread, "names", None)
