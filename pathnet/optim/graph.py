"""Capturing a training step in a CUDA graph, and replaying it."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pathnet.kernels import internals

Work = Callable[..., Sequence[Tensor]]

_capturing = threading.Lock()
"""PyTorch allows one capture at a time in a process."""


def has_graphs(tensor: Tensor) -> bool:
    """Return whether this tensor's device has CUDA graphs."""
    return tensor.is_cuda


def can_replay(x: Tensor) -> bool:
    """Return whether a graph can run now. Inside the user's own capture, none can."""
    return x.is_cuda and not torch.cuda.is_current_stream_capturing()


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would invalidate a capture by destroying a dead graph."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def capture(work: Work, inputs: list[Tensor]) -> tuple[Callable[[], None], Sequence[Tensor]]:
    """Return a function that replays `work(*inputs)`, and the tensors that each replay writes.

    A capture only records kernels. Whether it succeeds or fails, it changes no tensor.
    """
    device = inputs[0].device
    with _capturing, _collector_paused(), torch.cuda.device(device):
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        callers_stream = torch.get_device_module(device).current_stream()
        try:
            with _recording(graph, pool):
                results = work(*inputs)
        except RuntimeError:
            torch.cuda.set_stream(callers_stream)  # PyTorch leaves the capture's stream current
            graph.reset()
            leave_failed_capture(pool)
            raise
    return graph.replay, results


def _recording(graph: torch.cuda.CUDAGraph, pool: Any = None) -> torch.cuda.graph:
    # In the default mode, a call from any other thread, such as a loader's pinning, would abort it.
    return torch.cuda.graph(
        graph, pool, stream=torch.cuda.Stream(), capture_error_mode="thread_local"
    )


def leave_failed_capture(pool: tuple[int, int]) -> None:
    """Take the allocator and the random generator out of capture mode, as torch 2.11 does not.

    Otherwise the GPU's memory is never freed again, and every random operation on it raises.
    """
    internals.release_capture_pool(pool)
    with warnings.catch_warnings():  # only a capture that succeeds resets the generator
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        with _recording(torch.cuda.CUDAGraph()):
            pass


class Graph:
    """Captured work, which can be replayed on other inputs of the same shapes and dtypes."""

    def __init__(self, work: Work, inputs: list[Tensor]) -> None:
        with torch.inference_mode(False):  # a replay outside of that mode writes the same tensors
            self._inputs = [tensor.clone() for tensor in inputs]
            self._replay, self._results = capture(work, self._inputs)

    def replay(self, inputs: list[Tensor]) -> list[Tensor]:
        """Run the work on these inputs, and return results that no later replay overwrites."""
        internals.copy_each_(self._inputs, inputs)
        self._replay()
        return [result.clone() for result in self._results]
