"""Replaying a training step as a CUDA graph."""

import threading
import warnings
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from pathnet.kernels import internals

Work = Callable[..., Sequence[Tensor]]

_capturing = threading.Lock()
"""PyTorch allows one capture at a time in a process."""


def has_graphs(tensor: Tensor) -> bool:
    return tensor.is_cuda


def can_replay(x: Tensor) -> bool:
    return x.is_cuda and not torch.cuda.is_current_stream_capturing()


def capture(work: Work, inputs: list[Tensor]) -> tuple[Callable[[], None], Sequence[Tensor]]:
    """What replays the work, and the tensors that each replay writes."""
    graph = torch.cuda.CUDAGraph()
    # In the default mode, a call from any other thread, such as a loader's pinning, aborts it.
    with (
        _capturing,
        torch.cuda.device(inputs[0].device),
        torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
    ):
        results = work(*inputs)
    return graph.replay, results


class Replayer:
    """Runs the work plainly at first, which compiles its kernels, and from then on as a graph.

    Each call must bring inputs of the same shapes and dtypes. `constants` gives what else the graph
    holds, and a change in that starts afresh.
    """

    def __init__(self, work: Work, constants: Callable[[], Hashable]) -> None:
        self._work, self._constants, self._held = work, constants, constants()
        self._plain_runs = 0  # since the last replay
        self._is_warm = False
        self._inputs: list[Tensor] = []

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if not can_replay(inputs[0]):
            return self._work(*inputs)
        if (constants := self._constants()) != self._held or not self._is_warm:
            self._held, self._is_warm, self._inputs = constants, True, []
            self._plain_runs += 1
            if self._plain_runs == 4:
                warnings.warn(
                    "graph=True replays nothing while the allowance changes at each step, or on "
                    "the products route any setting but lr and the penalty",
                    stacklevel=6,
                )
            return self._work(*inputs)
        if self._inputs:
            internals.copy_each_(self._inputs, list(inputs))
        else:
            static = [tensor.clone() for tensor in inputs]
            self._replay, self._results = capture(self._work, static)
            self._inputs, self._plain_runs = static, 0
        self._replay()
        return [result.clone() for result in self._results]
