"""Dropping dead neurons, and making better use of those that are left.

docs/training.md says what each rule is for.
"""

from typing import Any

import torch
from torch import Tensor

from pathnet.kernels import reference
from pathnet.kernels.contract import Weights
from pathnet.training.batches import generator_for
from pathnet.training.neurons import Neurons
from pathnet.training.objective import Objective
from pathnet.training.settings import REVIEW_STEPS, Settings

NARROW = 256
"""Refinement starts at this width."""

WORKING_WIDTH = 128
"""Splitting keeps this many neurons, or as many as the layer began with."""

BALANCE = 0.03
"""The mean input weight of a rebalanced neuron, as a share of its ‖a‖₁."""

SPLIT_NOISE = 0.3


class Policy:
    def __init__(self, settings: Settings, objective: Objective, refines: bool) -> None:
        self.settings, self.objective, self.refines = settings, objective, refines
        self.state: dict[str, Any] = {}

    def opening(self, neurons: Neurons) -> Neurons:
        return neurons

    def review(self, neurons: Neurons, step: int) -> Neurons:
        settings = self.settings
        lr = max(settings.rates)
        # The proximal step leaves exact zeros, and no jitter.
        jitter = lr * settings.rate_factor(step - 1) if settings.method != "proximal" else 0.0
        if len(dead := dead_neurons(neurons.weights, self.objective, jitter)):
            neurons = without(neurons, dead)
        if (
            self.refines
            and settings.penalty
            and neurons.width <= NARROW
            and step < 0.85 * settings.steps
        ):
            rebalance_(neurons, lr)
            if step < 0.7 * settings.steps and step % (2 * REVIEW_STEPS) == 0:
                width = min(WORKING_WIDTH, settings.width)
                neurons = split(neurons, width, generator_for(settings.seed, 1, step))
        return neurons


def dead_neurons(weights: Weights, objective: Objective, lr: float) -> Tensor:
    """The indices of neurons that can go. One always stays.

    A neuron is dead when all three hold:
    1. Its mass is within Adam's jitter, where every weight is about lr.
    2. The data pull on its outputs less than the penalty does, so zero is their best value.
    3. The objective on the probe is no worse without the dropped neurons.
    Only the first depends on a scale, and it can only make dropping rarer.
    """
    incoming, outgoing = objective.sides(weights)
    masses, (k, m), penalty = incoming * outgoing, weights.output_weight.shape, objective.penalty
    entries = (weights.hidden_weight.shape[1] + 1) * k
    norm, jitter = masses.sum(), lr**2 * entries ** (1 / objective.order)
    light = masses.argsort(stable=True)[: min(int((masses <= jitter).sum()), m - 1)]
    if not len(light) or not penalty.strength or norm <= penalty.allowance:
        return light[:0]

    y = objective.output(weights)
    pulls = objective.pulls(weights.neurons(light), objective.slopes(y))
    sizes = pulls.abs().amax(0) if objective.order == 1 else pulls.norm(dim=0)
    dead = light[sizes <= penalty.strength * incoming[light]]

    before = objective.value(y, norm)
    while len(dead):
        rest = y - objective.output(weights.neurons(dead))
        if objective.value(rest, norm - masses[dead].sum()) <= before:
            break
        dead = dead[: len(dead) // 2]
    return dead


def without(neurons: Neurons, dead: Tensor) -> Neurons:
    alive = dead.new_ones(len(neurons.weights.hidden_weight), dtype=torch.bool)
    return neurons.select(alive.index_fill_(0, dead, False).nonzero()[:, 0])


def rebalance_(neurons: Neurons, lr: float) -> None:
    """Make output weights large and input weights small, but no smaller than one step.

    Adam moves every weight by about lr. A neuron so balanced turns quickly and dies slowly.
    """
    incoming, outgoing = reference.neuron_norms(neurons.weights)
    typical = incoming / (neurons.weights.hidden_weight.shape[1] + 1)
    wanted = (BALANCE * typical * outgoing).sqrt().clamp(min=lr)
    neurons.rescale_((wanted / typical).nan_to_num(1, 1).clamp(1e-2, 1e2))


def split(neurons: Neurons, width: int, generator: torch.Generator) -> Neurons:
    """Grow toward `width`, by splitting neurons drawn in proportion to mass.

    The halves move apart by opposite amounts, so the function changes only near their kink.
    """
    incoming, outgoing = reference.neuron_norms(neurons.weights)
    masses = (incoming * outgoing).cpu()
    m = len(masses)
    count = min(width - m, int(masses.count_nonzero()))
    if count <= 0:
        return neurons
    parents = torch.multinomial(masses, count, generator=generator).to(incoming.device)
    grown = neurons.select(torch.cat([torch.arange(m, device=parents.device), parents]))
    hidden_weight, hidden_bias, output_weight, _ = grown.weights
    output_weight[:, parents] /= 2
    output_weight[:, m:] /= 2
    for weight in (hidden_weight, hidden_bias):
        if weight is not None:
            noise = torch.randn(weight[m:].shape, generator=generator, device="cpu").to(weight)
            change = SPLIT_NOISE * noise * weight[m:]
            weight[m:] += change
            weight[parents] -= change
    return grown
