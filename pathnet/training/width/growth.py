"""Adding neurons: random ones, with the output weights that lower the objective most."""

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
    """Add random neurons up to `width`, where the loss's gradient outweighs the penalty's.

    The objective does not rise. With `fills`, the others are added too, with outputs of zero.
    """
    if neurons.width >= width:
        return neurons
    y, norm = objective.output_and_norm(neurons.weights)
    added = _random(neurons.weights, width - neurons.width, objective.samples.x, generator)
    sizes, price = objective.mass_factors(added)[0], objective.penalty.gradient(norm)
    gradient = objective.grad_output_weight(added, objective.grad_y(y))
    gradient = (gradient / sizes).nan_to_num(0, 0, 0)
    # The direction of steepest descent for their output weights, in units of mass.
    strengths = gradient.abs() if objective.order == 1 else gradient.norm(dim=0)
    down = -gradient * (1 - price / strengths).nan_to_num(0).relu()
    added = added._replace(output_weight=(down / sizes).nan_to_num(0))
    length = _best_length(objective, y, norm, added, float(down.square().sum()))
    if not fills and not length:
        return neurons
    added = added if fills else added.neurons(down.any(0).nonzero()[:, 0])
    added.output_weight.mul_(length)
    return _joined(neurons, added, objective, generator)


def _random(like: Weights, count: int, x: Tensor, generator: Generator) -> Weights:
    """Draw neurons that each read from one to all inputs, and have their kink at a sample."""

    def draw(kind: str, *shape: int) -> Tensor:
        """Draw on the CPU, so that a seed gives the same numbers on any device."""
        return getattr(torch, kind)(shape, generator=generator, device="cpu").to(x)

    d = x.shape[1]
    density, chances = (draw("rand", count, 1) * math.log(d)).exp() / d, draw("rand", count, d)
    rows = draw("randn", count, d) * (chances <= density.maximum(chances.amin(1, keepdim=True)))
    through = torch.randint(len(x), (count,), generator=generator, device="cpu").to(x.device)
    biases = None if like.hidden_bias is None else -(rows * x[through]).sum(1)
    return Weights(rows, biases, x.new_zeros(len(like.output_weight), count), None)


def _best_length(
    objective: Objective, y: Tensor, norm: Tensor, added: Weights, descent: float
) -> float:
    """Search for the best multiple of `added`, from where the tangent reaches zero."""
    if not descent > 0:
        return 0.0
    more_y, more_norm = objective.output_and_norm(added)
    least, best = float(objective.value(y, norm)), 0.0
    for length in [abs(least) / descent / 4**index for index in range(MOST_LENGTHS)]:
        value = float(objective.value(y + length * more_y, norm + length * more_norm))
        if value < least:
            least, best = value, length
        elif best:
            break
    return best


def _joined(
    neurons: Neurons, added: Weights, objective: Objective, generator: Generator
) -> Neurons:
    """Join both sets. Each new neuron takes the size and the second moments of an old one."""
    m, count, device = neurons.width, len(added.hidden_weight), added.hidden_weight.device
    templates = torch.randint(m, (count,), generator=generator, device="cpu").to(device)
    wider = neurons.select(torch.cat([torch.arange(m, device=device), templates]))
    ratios = (
        objective.mass_factors(neurons.weights)[0][templates] / objective.mass_factors(added)[0]
    )
    ratios, new = ratios.where((ratios > 0) & ratios.isfinite(), 1), wider.weights
    scales = ratios ** (1 / objective.power)
    new.hidden_weight[m:] = added.hidden_weight * scales[:, None]
    if new.hidden_bias is not None and added.hidden_bias is not None:
        new.hidden_bias[m:] = added.hidden_bias * scales
    new.output_weight[:, m:] = added.output_weight / ratios
    for key, axis in wider.axes.items():
        if key.endswith("exp_avg"):
            wider.tensors[key].narrow(axis, m, count).zero_()
    return wider
