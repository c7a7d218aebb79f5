"""Capturing a training step in a CUDA graph, and replaying it."""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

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
    with _capturing, _collector_paused(), torch.cuda.device(inputs[0].device):
        try:
            return _record(work, inputs)
        except RuntimeError:
            # In torch 2.11, the GPU's random generator refuses all work until a capture succeeds.
            with suppress(RuntimeError):
                _record(lambda x: [x.new_zeros(1)], inputs[:1])
            raise


def _record(work: Work, inputs: list[Tensor]) -> tuple[Callable[[], None], Sequence[Tensor]]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    pool = torch.cuda.graph_pool_handle()
    try:
        # In the default error mode, a call from any other thread, such as a loader's pinning,
        # would abort the capture.
        with (
            torch.cuda.stream(stream),  # `graph` leaves this stream current if the capture fails
            torch.cuda.graph(graph, pool, stream=stream, capture_error_mode="thread_local"),
        ):
            results = work(*inputs)
    except RuntimeError:
        graph.reset()
        internals.release_capture_pool(pool)
        raise
    return graph.replay, results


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
