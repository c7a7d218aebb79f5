"""The best constant that a layer can give: the first rival of any fit."""

import math

import torch
from torch import Tensor

from pathnet.kernels.contract import Weights
from pathnet.optim import losses
from pathnet.training.width.neurons import Neurons
from pathnet.training.width.objective import Objective

MOST_ROUNDS = 200


def best_constant(
    objective: Objective, target: Tensor, weight: Tensor | None, like: Weights
) -> Tensor:
    """Its (k,) output. An output bias gives it for nothing, and a hidden bias at a price.

    Each output walks downhill, in strides that grow until its slope changes sign. That needs no
    scale, and no smooth loss.
    """
    loss, best = objective.loss, like.output_weight.new_zeros(len(like.output_weight))
    if like.output_bias is None and like.hidden_bias is None:
        return best
    total = 1.0 if weight is None else float(weight.mean())
    if type(loss) in (losses.Squared, losses.CrossEntropy):  # the mean target has the same slopes
        target, weight = _mean(target, weight, best), best.new_full((1,), total)
    starts = [best] + [_mean(target, weight, best)[0]] * target.is_floating_point()

    def judged(c: Tensor) -> tuple[float, Tensor]:
        y = c.expand(len(target), -1).contiguous()
        value, slopes = losses.value_and_gradient(loss, y, target, weight)
        if like.output_bias is not None:
            return float(value), slopes.sum(0)
        norm = torch.linalg.vector_norm(c, objective.order)
        outward = c.sign() if objective.order == 1 else (c / norm).nan_to_num(0)
        price = objective.penalty.value(norm)
        return float(value + price), slopes.sum(0) + objective.penalty.slope(norm) * outward

    least, c = judged(best)[0], starts[-1]
    least = math.inf if math.isnan(least) else least
    unit = c.abs().where(c != 0, 1)
    strides, before = unit / 4, torch.zeros_like(c)
    for _ in range(MOST_ROUNDS):
        value, slope = judged(c)
        if value < least:
            least, best = value, c
        signs = slope.nan_to_num(0).sign()
        turned = signs * before < 0
        strides = strides * torch.where(turned, 0.3, 1 + 0.5 * signs * before)
        if (strides * signs.abs() <= 1e-5 * unit.maximum(c.abs())).all() or value < 1e-12 >= -value:
            break
        c, before = c - signs * strides, signs * ~turned
    return best


def _mean(target: Tensor, weight: Tensor | None, like: Tensor) -> Tensor:
    """(1, k). That of class indices has each class's frequency."""
    weight = like.new_ones(len(target)) if weight is None else weight
    fractions = weight / weight.sum().clamp(min=torch.finfo(weight.dtype).tiny)
    if target.is_floating_point():
        return (fractions[:, None] * target).sum(0, keepdim=True)
    return torch.stack([fractions[target == index].sum() for index in range(len(like))])[None]


def as_neurons(constant: Tensor, like: Weights) -> Neurons:
    """One neuron that is 1 everywhere, with the constant in it or in the output bias."""
    one = constant.new_ones(1)
    tensors = {"hidden_weight": constant.new_zeros(1, like.hidden_weight.shape[1])}
    tensors["output_weight"] = constant[:, None] * (like.output_bias is None)
    tensors |= {} if like.hidden_bias is None else {"hidden_bias": one}
    return Neurons(
        tensors | ({} if like.output_bias is None else {"output_bias": constant.clone()})
    )
