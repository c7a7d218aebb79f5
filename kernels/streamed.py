"""The streamed route: the layer and its gradients as sums over pairs, with no n × m array.

With X = (x, 1) and W = (B, c), the layer is relu(X Wᵀ)ᵖ Aᵀ, which is a `PairSum`. So is each
gradient of such a sum. `output` and `gradients` are differentiable if their `sums` is.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pathnet.kernels.contract import Gradients, NeuronKernels, Nothing, PairSum, Request, Weights
from pathnet.kernels.reference import scaled
from pathnet.kernels.stored_step import StoringRoute


def resized(points: Tensor, width: int) -> Tensor:
    """Append the column of ones that multiplies the bias, or drop the bias's column."""
    extra = width - points.shape[1]
    return F.pad(points, (0, extra), value=1.0) if extra else points


class Padding(NamedTuple):
    """A kernel that accepts any strides, and an x without its column of ones."""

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
    """Compute a `PairSum`, with each factor of width one folded into the rows and the values."""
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
    """Return (B, c), with a row for each neuron."""
    hidden_weight, hidden_bias, _, _ = weights
    if hidden_bias is None:
        return hidden_weight
    return torch.cat([hidden_weight, hidden_bias[:, None]], 1)


def output(
    sums: PairSum, power: int, x: Tensor, weights: Weights, output_scale: float = 1.0
) -> Tensor:
    y = scaled(sums(power, [x], [incoming(weights)], weights.output_weight.T), output_scale)
    return y if weights.output_bias is None else y + weights.output_bias


def gradients(
    sums: PairSum,
    power: int,
    x: Tensor,
    weights: Weights,
    grad_y: Tensor,
    needs_grad: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradients of x and of each weight, where `needs_grad`, at an output scale of 1."""
    found: list[Tensor | None] = [None] * 5
    rows, a, d = incoming(weights), weights.output_weight.T, x.shape[1]
    g = grad_y * power if power > 1 else grad_y
    if needs_grad[0]:
        found[0] = folded(sums, power - 1, [x, g], [rows, a], weights.hidden_weight)
    if needs_grad[1] or needs_grad[2]:
        points = resized(x, rows.shape[1])
        if a.shape[1] > 1:
            grad_rows = sums(power - 1, [rows, a], [x, g], points)
        else:
            unscaled = sums(power - 1, [rows], [x], grad_y * points)
            grad_rows = unscaled * (a * power if power > 1 else a)
            if needs_grad[3]:  # relu(z)ᵖ is z relu(z)ᵖ⁻¹, which spares a pass
                found[3] = (unscaled * rows).sum(1)[None]
        found[1] = grad_rows[:, :d] if needs_grad[1] else None
        found[2] = grad_rows[:, d] if needs_grad[2] else None
    if needs_grad[3] and found[3] is None:
        found[3] = sums(power, [rows], [x], grad_y).T
    if needs_grad[4]:
        found[4] = grad_y.sum(0)
    return found


class StreamedRoute(StoringRoute):
    layout = Nothing()

    def __init__(self, kernel: PairSum, neurons: NeuronKernels, request: Request) -> None:
        super().__init__(neurons, request.order, request.output_scale)
        self.sums, self.power = Padding(kernel), request.power

    def output(self, x: Tensor, weights: Weights, saved: Tensor | None) -> tuple[Tensor, None]:
        return output(self.sums, self.power, x, weights, self.output_scale), None

    def store_gradients(
        self,
        x: Tensor,
        weights: Weights,
        saved: Tensor,
        grad_y: Tensor,
        grad_activity: Tensor | None,
        grad_x: Tensor | None,
        out: Gradients,
    ) -> None:
        targets = grad_x, *out[:3], None
        needs_grad = [target is not None for target in targets]
        found = gradients(self.sums, self.power, x, weights, grad_y, needs_grad)
        for target, gradient in zip(targets, found, strict=True):
            if target is not None and gradient is not None:
                target.copy_(gradient)
