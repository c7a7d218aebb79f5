"""Replaying a training step as a CUDA graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Work = Callable[..., Sequence[Tensor]]


def has_graphs(tensor: Tensor) -> bool:
    return tensor.is_cuda


def can_replay(x: Tensor) -> bool:
    return x.is_cuda and not torch.cuda.is_current_stream_capturing()


def capture(work: Work, inputs: list[Tensor]) -> tuple[Callable[[], None], Sequence[Tensor]]:
    """What replays the work, and the tensors that each replay writes."""
    graph = torch.cuda.CUDAGraph()
    # In the default mode, a call from any other thread, such as a loader's pinning, aborts it.
    with (
        torch.cuda.device(inputs[0].device),
        torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
    ):
        results = work(*inputs)
    return graph.replay, results


class Replayer:
    """Runs the work plainly at first, which compiles its kernels, and from then on as a graph.

    Each call must bring inputs of the same shapes and dtypes.
    """

    def __init__(self, work: Work) -> None:
        self._work, self._warm = work, False
        self._inputs: list[Tensor] = []

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if not self._warm or not can_replay(inputs[0]):
            self._warm = self._warm or can_replay(inputs[0])
            return self._work(*inputs)
        if self._inputs:
            torch._foreach_copy_(self._inputs, list(inputs))
        else:
            static = [tensor.clone() for tensor in inputs]
            self._replay, self._results = capture(self._work, static)
            self._inputs = static
        self._replay()
        return [result.clone() for result in self._results]
