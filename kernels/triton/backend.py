"""The Triton back end. Its routes allocate the results, and run the launches of `sequences`."""

import functools

import torch
from torch import Tensor

from pathnet.kernels.contract import (
    Backend,
    BatchLoss,
    FusedRoute,
    Packed,
    Request,
    State,
    Step,
    Streaming,
    UpdateRule,
    Weights,
)
from pathnet.kernels.triton import costs, path_norm, rules, sequences
from pathnet.kernels.triton.arithmetic import OUTPUTS
from pathnet.kernels.triton.call import Setup
from pathnet.kernels.triton.launch import Launcher
from pathnet.kernels.triton.streamed import pair_sum
from pathnet.kernels.triton.tiles import Tiling, tilings

_NO_STATE = State()


class TritonRoute:
    """The mask route, or the dense one. It is a `LossRoute`."""

    def __init__(self, request: Request, tiling: Tiling, dense: bool) -> None:
        self.order = request.order
        self.layout = Packed(8 * request.dtype.itemsize, 1) if dense else Packed(1, 32)
        setup = Setup(dense, tiling, request.order, request.output_scale)
        self._forward = Launcher(functools.partial(sequences.forward, setup))
        self._store = Launcher(functools.partial(sequences.store, setup))
        self._step = Launcher(functools.partial(sequences.step, setup))
        self._train_step = Launcher(functools.partial(sequences.train_step, setup))

    def forward(
        self, x: Tensor, weights: Weights, saved: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        n, _, _, k = sizes = _sizes(x, weights)
        y = x.new_empty(n, k)
        norm = x.new_empty((), dtype=torch.float32) if self.order else None
        self._forward(sizes, x, *weights, saved, y, norm)
        return y, norm

    def backward(
        self,
        x: Tensor,
        weights: Weights,
        saved: Tensor,
        grad_y: Tensor,
        grad_norm: Tensor | None,
        grad_x: Tensor | None,
        rule: UpdateRule,
    ) -> None:
        if self.order and grad_norm is None:  # the same kernels serve whether the norm was used
            grad_norm = x.new_zeros((), dtype=torch.float32)
        sizes, given = _sizes(x, weights), (x, *weights, saved, grad_y, grad_norm, grad_x)
        if not isinstance(rule, Step):
            self._store(sizes, *given, *rule.gradients)
            return
        peaks = [torch.linalg.vector_norm(tensor, torch.inf) for tensor in (x, grad_y)]
        checked = *peaks, rule.loss.float(), rule.norm
        self._step((sizes, rules.codes_of(rule)), *given, *checked, *_tensors_of(rule))

    def train_step(
        self,
        x: Tensor,
        weights: Weights,
        batch_loss: BatchLoss,
        grad_y: Tensor,
        grad_x: Tensor | None,
        step: Step,
    ) -> Tensor:
        n, _, m, _ = sizes = _sizes(x, weights)
        saved, loss = self.layout.empty(x, n, m), x.new_empty((), dtype=torch.float32)
        self._train_step(
            (sizes, rules.codes_of(step), batch_loss.loss, batch_loss.allowance),
            *(x, *weights, saved, grad_y, grad_x, loss),
            *(batch_loss.target, batch_loss.sample_weight, batch_loss.penalty),
            *_tensors_of(step),
        )
        return loss


def _sizes(x: Tensor, weights: Weights) -> tuple[int, int, int, int]:
    (n, d), (k, m) = x.shape, weights.output_weight.shape
    return n, d, m, k


def _tensors_of(step: Step) -> list[Tensor | None]:
    """Return a step's tensors in the order that `rules.step_targets` takes them."""
    states = (tensor for state in step.states for tensor in state or _NO_STATE)
    return [step.table, step.skipped, step.centre, *states]


def _route(most_outputs: int, dense: bool) -> FusedRoute:
    return FusedRoute(
        most_outputs,
        functools.partial(tilings, dense=dense),
        functools.partial(TritonRoute, dense=dense),
    )


BACKEND = Backend(
    "triton",
    path_norm,
    {"mask": _route(1, dense=False), "dense": _route(OUTPUTS.value, dense=True)},
    Streaming(pair_sum.pair_sum, pair_sum.MOST_FEATURES),
    costs,
)
