"""Dropping dead neurons, and making better use of those that are left.

docs/training.md says what each rule is for.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from pathnet import functional
from pathnet.kernels import reference
from pathnet.kernels.contract import Weights
from pathnet.training import losses
from pathnet.training.batches import Samples
from pathnet.training.losses import LossFunction
from pathnet.training.neurons import Neurons

NARROW = 256
"""Refinement starts at this width."""

WORKING_WIDTH = 128
"""Splitting keeps this many neurons, or as many as the layer began with."""

BALANCE = 0.03
"""The mean input weight of a rebalanced neuron, as a share of its ‖a‖₁."""

SPLIT_NOISE = 0.3
CENTRING_ERROR = 0.1


@dataclass(frozen=True)
class Objective:
    """The training objective, on a fixed sample of the data."""

    probe: Samples
    loss: LossFunction
    penalty: float
    allowance: float

    def output(self, weights: Weights) -> Tensor:
        return functional.evaluate(self.probe.x, weights, False)[0].to(self.probe.x.dtype)

    def value(self, y: Tensor, norm: Tensor) -> Tensor:
        loss = losses.value(self.loss, y, self.probe.target, self.probe.weight)
        return loss + self.penalty * (norm - self.allowance).relu()


def dead_neurons(weights: Weights, objective: Objective, lr: float) -> Tensor:
    """The indices of neurons that can go. One always stays.

    A neuron is dead when all three hold:
    1. Its mass is within Adam's jitter, where every weight is about lr.
    2. The data pull on its outputs less than the penalty does, so zero is their best value.
    3. The objective on the probe is no worse without the dropped neurons.
    Only the first depends on a scale, and it can only make dropping rarer.
    """
    incoming, outgoing = reference.neuron_norms(weights)
    masses, (k, m) = incoming * outgoing, weights.output_weight.shape
    norm, jitter = masses.sum(), lr**2 * (weights.hidden_weight.shape[1] + 1) * k
    light = masses.argsort(stable=True)[: min(int((masses <= jitter).sum()), m - 1)]
    if not len(light) or not objective.penalty or norm <= objective.allowance:
        return light[:0]

    y = objective.output(weights)
    _, grad_y = losses.value_and_gradient(objective.loss, y, *objective.probe[1:])
    with torch.enable_grad():
        candidates = weights.neurons(light)
        outputs = candidates.output_weight.requires_grad_()
        (pull,) = torch.autograd.grad(objective.output(candidates), outputs, grad_y)
    dead = light[pull.abs().amax(0) <= objective.penalty * incoming[light]]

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
            noise = torch.randn(weight[m:].shape, generator=generator).to(weight)
            change = SPLIT_NOISE * noise * weight[m:]
            weight[m:] += change
            weight[parents] -= change
    return grown


def may_centre(weights: Weights, mean: Tensor) -> bool:
    """Whether training on x − mean is close enough to the true objective.

    The function is the same with the bias c + b·mean, but the penalty then sees that bias.
    """
    if weights.hidden_bias is None:
        return False
    centred = weights._replace(hidden_bias=weights.hidden_bias + weights.hidden_weight @ mean)
    norm = reference.path_norm(weights)
    return bool((reference.path_norm(centred) - norm).abs() <= CENTRING_ERROR * norm)
