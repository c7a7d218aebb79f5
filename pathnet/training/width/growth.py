"""More neurons: new ones where the data pull, and halves of heavy ones."""

import math

import torch
from torch import Generator, Tensor

from pathnet.kernels.contract import Weights
from pathnet.training.width.neurons import Neurons
from pathnet.training.width.objective import Objective

CANDIDATES = 8
"""Random neurons that are screened for each vacancy."""

NEWBORN = 0.01
"""A new neuron's mass, as a fraction of an old one's."""

SPREADS = (0.3, 0.075, 0.02, 0.005, 0.001)
"""How far the halves of a neuron move apart. The first that costs little enough is taken."""

SLACK = 0.05
"""The fraction by which growth may raise the objective, for the steps that follow to win back."""


def grown(neurons: Neurons, width: int, objective: Objective, generator: Generator) -> Neurons:
    """Toward `width`. It is undone if the objective suffers."""
    if neurons.width >= width:
        return neurons
    before = objective.of(neurons.weights)
    most = before + SLACK * before.abs()
    wider = _with_newborn(neurons, (width - neurons.width) // 2, objective, generator)
    incoming, outgoing = objective.sides(wider.weights)
    masses = (incoming * outgoing).cpu()
    if not (count := min(width - wider.width, int(masses.count_nonzero()))):
        return neurons
    parents = torch.multinomial(masses, count, generator=generator).to(incoming.device)
    for spread in SPREADS:
        if spread < SPREADS[0]:  # the new neurons shrink with it
            wider.weights.output_weight[:, neurons.width :] /= 4
        candidate = _split(wider, parents, spread, objective.probe.x, generator)
        if objective.of(candidate.weights) <= most:
            return candidate
    return neurons


def _draw(kind: str, like: Tensor, generator: Generator, *shape: int) -> Tensor:
    """On the CPU, so that a seed gives the same numbers on any device."""
    return getattr(torch, kind)(shape, generator=generator, device="cpu").to(like)


def _with_copies(neurons: Neurons, parents: Tensor) -> Neurons:
    return neurons.select(torch.cat([torch.arange(neurons.width, device=parents.device), parents]))


def _with_newborn(
    neurons: Neurons, count: int, objective: Objective, generator: Generator
) -> Neurons:
    """Of some random neurons, those on which the data pull most, if more than the penalty does."""
    if not count:
        return neurons
    weights, x, total = neurons.weights, objective.probe.x, CANDIDATES * count
    (m, d), k = weights.hidden_weight.shape, len(weights.output_weight)
    # From one input to all of them, with the kink through a sample.
    density = (_draw("rand", x, generator, total, 1) * math.log(d)).exp() / d
    rows = _draw("randn", x, generator, total, d) * (
        _draw("rand", x, generator, total, d) < density
    )
    through = torch.randint(len(x), (total,), generator=generator, device="cpu").to(x.device)
    biases = None if weights.hidden_bias is None else -(rows * x[through]).sum(1)
    candidates = Weights(rows, biases, x.new_zeros(k, total), None)
    pulls = objective.pulls(candidates, objective.slopes(objective.output(weights)))
    sizes = objective.sides(candidates)[0]
    worth = (objective.dual_norms(pulls) / sizes).nan_to_num(0, 0)
    best = worth.argsort(descending=True, stable=True)[:count]
    best = best[worth[best] > objective.penalty.strength]

    # Each takes the size and the second moments of an old neuron.
    models = torch.randint(m, (len(best),), generator=generator, device="cpu").to(x.device)
    (incoming, outgoing), wider = objective.sides(weights), _with_copies(neurons, models)
    scale, new, pulls = incoming[models] / sizes[best], wider.weights, pulls[:, best]
    new.hidden_weight[m:] = rows[best] * scale[:, None]
    if new.hidden_bias is not None and biases is not None:
        new.hidden_bias[m:] = biases[best] * scale
    new.output_weight[:, m:] = -NEWBORN * outgoing[models] * pulls / pulls.abs().sum(0)
    for key, axis in wider.axes.items():
        if key.endswith("exp_avg"):
            wider.tensors[key].narrow(axis, m, len(best)).zero_()
    return wider


def _split(
    neurons: Neurons, parents: Tensor, spread: float, x: Tensor, generator: Generator
) -> Neurons:
    """The halves move apart by opposite amounts, so the function changes only near their kink."""
    m, wider = neurons.width, _with_copies(neurons, parents)
    hidden_weight, hidden_bias, output_weight, _ = wider.weights
    output_weight[:, parents] /= 2
    output_weight[:, m:] /= 2
    change = spread * _draw("randn", x, generator, len(parents), x.shape[1]) * hidden_weight[m:]
    if hidden_bias is not None:
        deviations = (x[:64] @ hidden_weight[m:].T).std(0, correction=0)
        shift = spread / 2 * _draw("randn", x, generator, len(parents)) * deviations
        shift -= change @ x.mean(0)
        hidden_bias[m:] += shift
        hidden_bias[parents] -= shift
    hidden_weight[m:] += change
    hidden_weight[parents] -= change
    return wider
