"""The specification: each operation in plain, differentiable PyTorch, for any device and dtype."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pathnet.kernels.contract import Gradients, Weights, norm_dtype


def raised(tensor: Tensor, power: int) -> Tensor:
    return tensor if power == 1 else tensor**power


def scaled(tensor: Tensor, scale: float) -> Tensor:
    return tensor if scale == 1 else tensor * scale


def activations(x: Tensor, weights: Weights, power: int = 1) -> Tensor:
    return raised(F.linear(x, weights.hidden_weight, weights.hidden_bias).relu(), power)


def output_of(hidden: Tensor, weights: Weights, output_scale: float = 1.0) -> Tensor:
    """The scale multiplies the sum, since in float16 the scaled weights could underflow."""
    if output_scale == 1:
        return F.linear(hidden, weights.output_weight, weights.output_bias)
    y = F.linear(hidden, weights.output_weight) * output_scale
    return y if weights.output_bias is None else y + weights.output_bias.to(y.dtype)


def output(x: Tensor, weights: Weights, power: int = 1, output_scale: float = 1.0) -> Tensor:
    return output_of(activations(x, weights, power), weights, output_scale)


def pair_sum(
    power: int, lefts: Sequence[Tensor], rights: Sequence[Tensor], values: Tensor
) -> Tensor:
    z = lefts[0] @ rights[0].T
    pairs = raised(z.relu(), power) if power else (~(z <= 0)).to(z.dtype)
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        pairs = pairs * (left @ right.T)
    return pairs @ values


def activity_of(hidden: Tensor) -> Tensor:
    """Return each neuron's activations, summed over the samples."""
    return hidden.reshape(-1, hidden.shape[-1]).sum(0, dtype=norm_dtype(hidden.dtype))


def neuron_norms(weights: Weights, order: int = 1) -> tuple[Tensor, Tensor]:
    """Return each neuron's ‖(b, c)‖ and ‖a‖."""
    dtype = norm_dtype(weights.hidden_weight.dtype)
    hidden_weight, hidden_bias, output_weight, _ = weights
    if order == 2:  # unlike a square root, `vector_norm` has the subgradient 0 at 0
        incoming = torch.linalg.vector_norm(hidden_weight, dim=1, dtype=dtype)
        if hidden_bias is not None:
            # Negating gives the bias a gradient of its own, which can be edited in place.
            incoming = torch.linalg.vector_norm(torch.stack([incoming, -hidden_bias]), dim=0)
        return incoming, torch.linalg.vector_norm(output_weight, dim=0, dtype=dtype)
    incoming = hidden_weight.abs().sum(1, dtype=dtype)
    if hidden_bias is not None:
        incoming = incoming + hidden_bias.abs()
    return incoming, output_weight.abs().sum(0, dtype=dtype)


def masses(weights: Weights, order: int = 1, power: int = 1, output_scale: float = 1.0) -> Tensor:
    incoming, outgoing = neuron_norms(weights, order)
    return raised(incoming, power) * scaled(outgoing, output_scale)


def path_norm(
    weights: Weights, order: int = 1, power: int = 1, output_scale: float = 1.0
) -> Tensor:
    return masses(weights, order, power, output_scale).sum()


def path_norm_backward(
    weights: Weights,
    order: int,
    grad_norm: Tensor,
    out: Gradients,
    accumulate: bool,
    power: int = 1,
) -> None:
    incoming, outgoing = neuron_norms(weights, order)
    on_inputs, on_outputs = grad_norm * outgoing, grad_norm * raised(incoming, power)
    if power > 1:
        on_inputs = on_inputs * power * raised(incoming, power - 1)
    if order == 2:
        on_inputs = (on_inputs / incoming).where(incoming != 0, 0)
        on_outputs = (on_outputs / outgoing).where(outgoing != 0, 0)
    pulls = on_inputs[:, None], on_inputs, on_outputs
    for weight, pull, gradient in zip(weights, pulls, out, strict=False):
        if weight is not None and gradient is not None:
            direction = weight if order == 2 else weight.sign()
            (gradient if accumulate else gradient.zero_()).addcmul_(direction, pull)


class PoweredNeurons(NamedTuple):
    """This module's `NeuronKernels`, for a power above 1."""

    power: int

    def path_norm(self, weights: Weights, order: int) -> Tensor:
        return path_norm(weights, order, self.power)

    def path_norm_backward(
        self, weights: Weights, order: int, grad_norm: Tensor, out: Gradients, accumulate: bool
    ) -> None:
        path_norm_backward(weights, order, grad_norm, out, accumulate, self.power)

    def prox_(self, weights: Weights, order: int, step: float) -> None:
        raise ValueError(
            f"the proximal step is for power 1, not {self.power}; use a subgradient step"
        )


def prox_(weights: Weights, order: int, step: float) -> None:
    """For each neuron, minimise ½‖v − x‖² + ½‖w − y‖² + step·‖v‖‖w‖."""
    hidden_weight, hidden_bias, output_weight, _ = weights
    m, d = hidden_weight.shape
    dtype = torch.float32 if hidden_weight.is_mps else torch.float64
    chunk = max(1, 2**21 // (d + len(output_weight)))
    for first in range(0, m, chunk):
        rows = slice(first, first + chunk)
        x, y = output_weight[:, rows].T.to(dtype), hidden_weight[rows].to(dtype)
        if hidden_bias is not None:
            y = torch.cat([y, hidden_bias[rows, None].to(dtype)], 1)
        finite = x.isfinite().all(1, keepdim=True) & y.isfinite().all(1, keepdim=True)
        v, w = (_prox_l2 if order == 2 else _prox_l1)(x, y, step)
        output_weight[:, rows], y = v.where(finite, x).T, w.where(finite, y)
        hidden_weight[rows] = y[:, :d]
        if hidden_bias is not None:
            hidden_bias[rows] = y[:, d]


def _prox_l2(x: Tensor, y: Tensor, t: float) -> tuple[Tensor, Tensor]:
    """Both sides keep their directions. Where they cannot both shrink, the shorter one dies."""
    a, b = x.norm(dim=1, keepdim=True), y.norm(dim=1, keepdim=True)
    inside = (a > t * b) & (b > t * a)
    return (
        x * ((1 - t * b / a) / (1 - t * t)).where(inside, a > b),
        y * ((1 - t * a / b) / (1 - t * t)).where(inside, a <= b),
    )


def _prox_l1(x: Tensor, y: Tensor, t: float) -> tuple[Tensor, Tensor]:
    x_cut, y_cut = _thresholds(x.abs(), y.abs(), t)
    return x - x.clamp(-x_cut, x_cut), y - y.clamp(-y_cut, y_cut)


def _thresholds(x: Tensor, y: Tensor, t: float) -> tuple[Tensor, Tensor]:
    """Return what the proximal step takes off each size in x and in y.

    Given V = ‖v‖₁, the best w is soft(y, tV), and the best v is soft(x, θ) with ‖v‖₁ = V. The cost
    is then quadratic in V wherever the numbers p and q of survivors in x and y are constant. Each
    such interval offers one candidate, and V = 0 is another.
    """
    x, y = x.sort(descending=True).values, y.sort(descending=True).values
    x_sums, y_sums = F.pad(x.cumsum(1), (1, 0)), F.pad(y.cumsum(1), (1, 0))
    x_squares, y_squares = F.pad(x.square().cumsum(1), (1, 0)), F.pad(y.square().cumsum(1), (1, 0))
    k, total = x.shape[1], x_sums[:, -1:]

    # An output joins the survivors, or an input leaves them, at each of these values of V.
    joins = (x_sums[:, 1:] - torch.arange(1, k + 1, device=x.device) * x).clamp(min=0)
    leaves = (y / t).minimum(total) if t else total.expand_as(y)
    low, source = torch.cat([joins, leaves], 1).sort(stable=True)
    high = torch.cat([low[:, 1:], total], 1)
    p, q = (source < k).cumsum(1), y.shape[1] - (source >= k).cumsum(1)
    x_sum, y_sum = x_sums.gather(1, p), y_sums.gather(1, q)
    x_square, y_rest = x_squares.gather(1, p), y_squares[:, -1:] - y_squares.gather(1, q)
    p, q = p.to(x.dtype), q.to(x.dtype)

    curvature = 1 - p * q * t * t
    v = ((x_sum - t * p * y_sum) / curvature).where(curvature > 0, high).clamp(low, high)
    theta, cut = (x_sum - v) / p, t * v
    cost = (p * theta.square() - x_square + y_rest) / 2 + cut * (y_sum - q * cut / 2)
    cost, best = cost.where(high > low, torch.inf).min(1, keepdim=True)
    survives = cost < 0
    return theta.gather(1, best).where(survives, x[:, :1]), cut.gather(1, best).where(survives, 0)
