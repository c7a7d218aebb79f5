"""More neurons: random ones, with the outputs that lower the objective most."""

import math

import torch
from torch import Generator, Tensor

from pathnet.kernels.contract import Weights
from pathnet.training.width.neurons import Neurons
from pathnet.training.width.objective import Objective

MOST_LENGTHS = 12


def grown(
    neurons: Neurons, width: int, objective: Objective, generator: Generator, fills: bool = False
) -> Neurons:
    """Toward `width`, by neurons on which the data pull more than the penalty does.

    The objective does not rise. With `fills`, the other neurons come too, with outputs of zero.
    """
    if neurons.width >= width:
        return neurons
    y, norm = objective.output_and_norm(neurons.weights)
    born = _random(neurons.weights, width - neurons.width, objective.probe.x, generator)
    sizes, price = objective.sides(born)[0], objective.penalty.slope(norm)
    pulls = (objective.pulls(born, objective.slopes(y)) / sizes).nan_to_num(0, 0, 0)
    # The steepest way down for their outputs, in units of mass.
    strengths = pulls.abs() if objective.order == 1 else pulls.norm(dim=0)
    down = -pulls * (1 - price / strengths).nan_to_num(0).relu()
    born = born._replace(output_weight=(down / sizes).nan_to_num(0))
    length = _best_length(objective, y, norm, born, float(down.square().sum()))
    if not fills and not length:
        return neurons
    born = born if fills else born.neurons(down.any(0).nonzero()[:, 0])
    born.output_weight.mul_(length)
    return _joined(neurons, born, objective, generator)


def _random(like: Weights, count: int, x: Tensor, generator: Generator) -> Weights:
    """They read from one input to all of them, and each has its kink at a sample."""

    def draw(kind: str, *shape: int) -> Tensor:
        """On the CPU, so that a seed gives the same numbers on any device."""
        return getattr(torch, kind)(shape, generator=generator, device="cpu").to(x)

    d = x.shape[1]
    density, chances = (draw("rand", count, 1) * math.log(d)).exp() / d, draw("rand", count, d)
    rows = draw("randn", count, d) * (chances <= density.maximum(chances.amin(1, keepdim=True)))
    through = torch.randint(len(x), (count,), generator=generator, device="cpu").to(x.device)
    biases = None if like.hidden_bias is None else -(rows * x[through]).sum(1)
    return Weights(rows, biases, x.new_zeros(len(like.output_weight), count), None)


def _best_length(
    objective: Objective, y: Tensor, norm: Tensor, born: Weights, slope: float
) -> float:
    """The multiple of `born` to add. The search starts where the slope would leave no objective."""
    if not slope > 0:
        return 0.0
    more_y, more_norm = objective.output_and_norm(born)
    least, best = float(objective.value(y, norm)), 0.0
    for length in [abs(least) / slope / 4**index for index in range(MOST_LENGTHS)]:
        value = float(objective.value(y + length * more_y, norm + length * more_norm))
        if value < least:
            least, best = value, length
        elif best:
            break
    return best


def _joined(neurons: Neurons, born: Weights, objective: Objective, generator: Generator) -> Neurons:
    """Each new neuron takes the size and the second moments of an old one."""
    m, count, device = neurons.width, len(born.hidden_weight), born.hidden_weight.device
    models = torch.randint(m, (count,), generator=generator, device="cpu").to(device)
    wider = neurons.select(torch.cat([torch.arange(m, device=device), models]))
    ratios = objective.sides(neurons.weights)[0][models] / objective.sides(born)[0]
    ratios, new = ratios.where((ratios > 0) & ratios.isfinite(), 1), wider.weights
    scales = ratios ** (1 / objective.power)
    new.hidden_weight[m:] = born.hidden_weight * scales[:, None]
    if new.hidden_bias is not None and born.hidden_bias is not None:
        new.hidden_bias[m:] = born.hidden_bias * scales
    new.output_weight[:, m:] = born.output_weight / ratios
    for key, axis in wider.axes.items():
        if key.endswith("exp_avg"):
            wider.tensors[key].narrow(axis, m, count).zero_()
    return wider
