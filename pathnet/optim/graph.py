"""Replaying a training step as a CUDA graph."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

MOST_GRAPHS = 4


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    result: Tensor


class Replayer:
    """Runs a function plainly the first time that it sees a key, and as a graph from then on.

    The key must cover all that the function reads other than its inputs' values.
    """

    def __init__(self) -> None:
        self._graphs: dict[Hashable, _Captured | None] = {}

    def __call__(
        self, key: Hashable, function: Callable[..., Tensor], inputs: Sequence[Tensor]
    ) -> Tensor:
        key = key, *((tensor.shape, tensor.dtype) for tensor in inputs)
        if key not in self._graphs:
            if len(self._graphs) == MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[key] = None
            return function(*inputs)  # which also compiles its kernels

        with torch.cuda.device(inputs[0].device):
            captured = self._graphs[key]
            if captured is None:
                graph, static = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
                with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
                    captured = self._graphs[key] = _Captured(graph, static, function(*static))
            for target, tensor in zip(captured.inputs, inputs, strict=True):
                target.copy_(tensor)
            captured.graph.replay()
            return captured.result.clone()
