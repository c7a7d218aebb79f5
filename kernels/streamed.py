"""The streamed route: the layer and its gradients as sums over pairs, with no n × m array.

With X = (x, 1) and W = (B, c), the layer is relu(X Wᵀ)ᵖ Aᵀ, which is a `PairSum`. So is each
gradient of such a sum. `output` and `gradients` are differentiable if their `sums` is.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pathnet.kernels import stored_step
from pathnet.kernels.contract import (
    NeuronKernels,
    Nothing,
    PairSum,
    Step,
    UpdateRule,
    Weights,
    empty_gradients,
)


def resized(points: Tensor, width: int) -> Tensor:
    """With the column of ones that meets the bias, or without the bias."""
    extra = width - points.shape[1]
    return F.pad(points, (0, extra), value=1.0) if extra else points


class Padding(NamedTuple):
    """A kernel, for operands of any strides, of which x may lack its column of ones."""

    kernel: PairSum

    def __call__(
        self, power: int, lefts: Sequence[Tensor], rights: Sequence[Tensor], values: Tensor
    ) -> Tensor:
        width = max(lefts[0].shape[1], rights[0].shape[1])
        lefts, rights = (
            [t.contiguous() for t in (resized(side[0], width), *side[1:])]
            for side in (lefts, rights)
        )
        return self.kernel(power, lefts, rights, values.contiguous())


def folded(
    sums: PairSum, power: int, lefts: Sequence[Tensor], rights: Sequence[Tensor], values: Tensor
) -> Tensor:
    """The same sum. A factor of width one scales the rows and the values, at no cost for a pair."""
    wide, scales = [(lefts[0], rights[0])], []
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        if left.shape[1] > 1:
            wide.append((left, right))
        else:
            values = values * right
            scales.append(left)
    result = sums(power, [left for left, _ in wide], [right for _, right in wide], values)
    for scale in scales:
        result = result * scale
    return result


def incoming(weights: Weights) -> Tensor:
    """(B, c), with a row for each neuron."""
    hidden_weight, hidden_bias, _, _ = weights
    if hidden_bias is None:
        return hidden_weight
    return torch.cat([hidden_weight, hidden_bias[:, None]], 1)


def output(sums: PairSum, power: int, x: Tensor, weights: Weights) -> Tensor:
    y = sums(power, [x], [incoming(weights)], weights.output_weight.T)
    return y if weights.output_bias is None else y + weights.output_bias


def gradients(
    sums: PairSum, power: int, x: Tensor, weights: Weights, grad_y: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Those of x and of each weight, where `wanted`."""
    found: list[Tensor | None] = [None] * 5
    rows, a, d = incoming(weights), weights.output_weight.T, x.shape[1]
    g = grad_y * power if power > 1 else grad_y
    if wanted[0]:
        found[0] = folded(sums, power - 1, [x, g], [rows, a], weights.hidden_weight)
    if wanted[1] or wanted[2]:
        points = resized(x, rows.shape[1])
        if a.shape[1] > 1:
            grad_rows = sums(power - 1, [rows, a], [x, g], points)
        else:
            unscaled = sums(power - 1, [rows], [x], grad_y * points)
            grad_rows = unscaled * (a * power if power > 1 else a)
            if wanted[3]:  # relu(z)ᵖ is z relu(z)ᵖ⁻¹, which spares a pass
                found[3] = (unscaled * rows).sum(1)[None]
        found[1] = grad_rows[:, :d] if wanted[1] else None
        found[2] = grad_rows[:, d] if wanted[2] else None
    if wanted[3] and found[3] is None:
        found[3] = sums(power, [rows], [x], grad_y).T
    if wanted[4]:
        found[4] = grad_y.sum(0)
    return found


class StreamedRoute(stored_step.StoringRoute):
    layout = Nothing()

    def __init__(self, kernel: PairSum, neurons: NeuronKernels, order: int, power: int) -> None:
        self.sums, self.neurons, self.order, self.power = Padding(kernel), neurons, order, power

    def forward(
        self, x: Tensor, weights: Weights, saved: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        norm = self.neurons.path_norm(weights, self.order) if self.order else None
        return output(self.sums, self.power, x, weights), norm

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
        out = empty_gradients(weights, rule.wanted) if isinstance(rule, Step) else rule.gradients
        wanted = [grad_x is not None, *rule.wanted]
        found = gradients(self.sums, self.power, x, weights, grad_y, wanted)
        for target, gradient in zip((grad_x, *out), found, strict=True):
            if target is not None and gradient is not None:
                target.copy_(gradient)
        if self.order and grad_norm is not None:
            self.neurons.path_norm_backward(weights, self.order, grad_norm, out, True)
        if isinstance(rule, Step):
            stored_step.take(weights, out, rule, only_if_finite=[x, grad_y])
