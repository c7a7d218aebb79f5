"""The best constant that a layer can give, which any fit must beat."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from pathnet.kernels.contract import Weights
from pathnet.optim import losses
from pathnet.training.data import batches
from pathnet.training.data.batches import Samples
from pathnet.training.width.neurons import Neurons
from pathnet.training.width.objective import Objective

MOST_ITERATIONS = 200
QUANTILES = 64
MOST_TARGETS = 2**22


def in_chunks(
    constant: Tensor, target: Tensor, weight: Tensor | None
) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """Yield the constant as an output, with its targets and weights, for some rows at a time."""
    count = max(1, batches.CHUNK_ELEMENTS // len(constant))
    for first in range(0, len(target), count):
        rows = slice(first, first + count)
        y = constant.expand(len(target[rows]), -1).contiguous()
        yield y, target[rows], None if weight is None else weight[rows]


def best_constant(
    objective: Objective, target: Tensor, weight: Tensor | None, like: Weights
) -> Tensor:
    """Return the (k,) output. It is free with an output bias, and penalised with a hidden one.

    Each output walks downhill, in strides that grow until its gradient changes sign. That needs no
    scale, and no smooth loss.
    """
    loss, best = objective.loss, like.output_weight.new_zeros(len(like.output_weight))
    if like.output_bias is None and like.hidden_bias is None:
        return best
    if type(loss) in (losses.Squared, losses.CrossEntropy):  # the mean target has the same gradient
        total = 1.0 if weight is None else float(weight.mean())
        target, weight = _mean(target, weight, best)[None], best.new_full((1,), total)

    def value_and_gradient(c: Tensor) -> tuple[float, Tensor]:
        value, gradient = c.new_zeros(()), torch.zeros_like(c)
        for y, targets, weights in in_chunks(c, target, weight):
            mean, grad_y = losses.value_and_gradient(loss, y, targets, weights)
            value = value + mean * (len(y) / len(target))
            gradient += grad_y.sum(0) * (len(y) / len(target))
        if like.output_bias is not None:
            return float(value), gradient
        norm = torch.linalg.vector_norm(c, objective.order)
        outward = c.sign() if objective.order == 1 else (c / norm).nan_to_num(0)
        price = objective.penalty.value(norm)
        return float(value + price), gradient + objective.penalty.gradient(norm) * outward

    least = value_and_gradient(best)[0]
    least = math.inf if math.isnan(least) else least
    if type(loss) is losses.TruncatedSquared:
        c = _best_quantile(objective, target, weight, is_free=like.output_bias is not None)
        unit = torch.full_like(c, loss.truncation)
    else:
        c = _mean(target, weight, best) if target.is_floating_point() else best
        unit = c.abs().where(c != 0, 1)
    strides, before = unit / 4, torch.zeros_like(c)
    for _ in range(MOST_ITERATIONS):
        value, gradient = value_and_gradient(c)
        if value < least:
            least, best = value, c
        signs = gradient.nan_to_num(0).sign()
        turned = signs * before < 0
        strides = strides * torch.where(turned, 0.3, 1 + 0.5 * signs * before)
        if (strides * signs.abs() <= 1e-5 * unit.maximum(c.abs())).all() or abs(value) < 1e-12:
            break
        c, before = c - signs * strides, signs.masked_fill(turned, 0)
    return best


def _mean(target: Tensor, weight: Tensor | None, like: Tensor) -> Tensor:
    """Return the (k,) mean target. For class indices, it holds each class's frequency."""
    weight = like.new_ones(len(target)) if weight is None else weight
    fractions = weight / weight.sum().clamp(min=torch.finfo(weight.dtype).tiny)
    if not target.is_floating_point():
        return torch.stack([fractions[target == index].sum() for index in range(len(like))])
    count = max(1, batches.CHUNK_ELEMENTS // len(like))
    pairs = zip(fractions.split(count), target.split(count), strict=True)
    return torch.stack([(part[:, None] * rows).sum(0) for part, rows in pairs]).sum(0)


def _best_quantile(
    objective: Objective, target: Tensor, weight: Tensor | None, is_free: bool
) -> Tensor:
    """Return each output's best start for the truncated loss, which is flat far from the targets.

    The mean will not do, since outliers can move it there.
    """
    places = torch.linspace(0, len(target) - 1, QUANTILES, device="cpu").long().to(target.device)
    places = places.clamp(max=len(target) - 1)
    quantiles = torch.stack([column.sort().values[places] for column in target.T], 1)
    candidates, values = torch.cat([torch.zeros_like(target[:1]), quantiles]), []
    for c in candidates:
        value = torch.zeros_like(c) if is_free else objective.penalty.value(c.abs())
        for y, rows, part in in_chunks(c, target, weight):
            terms = losses.terms_of(objective.loss, y, rows)
            value += (terms if part is None else terms * part[:, None]).sum(0) / target.numel()
        values.append(value)
    return candidates.gather(0, torch.stack(values).argmin(0, keepdim=True))[0]


def as_neurons(constant: Tensor, like: Weights) -> Neurons:
    """Return one neuron that is 1 everywhere, with the constant in it or in the output bias."""
    tensors = {"hidden_weight": constant.new_zeros(1, like.hidden_weight.shape[1])}
    if like.hidden_bias is not None:
        tensors["hidden_bias"] = constant.new_ones(1)
    if like.output_bias is None:
        tensors["output_weight"] = constant[:, None].clone()
    else:
        tensors["output_weight"] = constant.new_zeros(len(constant), 1)
        tensors["output_bias"] = constant.clone()
    return Neurons(tensors)


class StreamedTargets:
    """Collects the targets and weights of a DataLoader's batches, to fit a constant to.

    Past `MOST_TARGETS` numbers, it keeps a uniform sample of the rows.
    """

    def __init__(self, seed: int) -> None:
        self._generator, self._chance = batches.generator_for(seed, 6), 1.0
        self._kept: list[Samples] = []
        self.rows = self._numbers = 0

    def add(self, batch: Samples) -> Samples:
        self.rows += len(batch.x)
        self._keep(batch._replace(x=batch.x.new_empty(len(batch.x), 0)), self._chance)
        if self._numbers > MOST_TARGETS:
            kept, self._kept, self._numbers = batches.joined(self._kept), [], 0
            self._chance /= 2
            self._keep(kept, 0.5)
        return batch

    def _keep(self, samples: Samples, chance: float) -> None:
        if chance < 1:
            draws = torch.rand(len(samples.x), generator=self._generator, device="cpu")
            samples = samples.take((draws < chance).nonzero()[:, 0].to(samples.x.device))
        self._kept.append(samples)
        self._numbers += samples.target.numel()

    def joined(self) -> tuple[Tensor, Tensor | None]:
        return batches.joined(self._kept)[1:]
