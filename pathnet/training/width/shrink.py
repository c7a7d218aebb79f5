"""Removing neurons: dropping dead ones, pruning light ones and merging parallel ones."""

import torch
from torch import Tensor

from pathnet.kernels.contract import Weights
from pathnet.training.width.neurons import Neurons
from pathnet.training.width.objective import Objective

PARALLEL = (0.98, 0.999, 0.99999)
"""The cosines from which neurons may merge. The first that costs nothing is taken."""

WIDEST_MERGE = 4096


def dead_neurons(
    weights: Weights,
    objective: Objective,
    lr: float,
    whole: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Return the indices of the neurons that can be dropped. One always stays.

    If these are one rank's neurons, `whole` has the output and the norm of all.

    A neuron is dead when all three hold:
    1. Its mass is within Adam's jitter, where every weight is about lr.
    2. The penalty outweighs the loss's gradient on its output weights, so zero is their best value.
    3. The objective on these rows is no worse without the dropped neurons.
    Only the first depends on a scale, and it can only make dropping rarer.
    """
    incoming, outgoing = objective.mass_factors(weights)
    masses, (k, m), penalty = incoming * outgoing, weights.output_weight.shape, objective.penalty
    inputs, power = weights.hidden_weight.shape[1] + 1, objective.power
    norm = masses.sum() if whole is None else whole[1]
    jitter = (
        objective.output_scale * lr ** (power + 1) * (inputs**power * k) ** (1 / objective.order)
    )
    light = masses.argsort(stable=True)[: min(int((masses <= jitter).sum()), m - 1)]
    if not len(light) or not penalty.strength or norm <= penalty.allowance:
        return light[:0]

    y = objective.output(weights) if whole is None else whole[0]
    gradient = objective.grad_output_weight(weights.neurons(light), objective.grad_y(y))
    dead = light[objective.dual_norms(gradient) <= penalty.strength * incoming[light]]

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


def pruned(neurons: Neurons, objective: Objective, most: float) -> Neurons:
    """Drop as many of the lightest neurons as leave the objective at `most` or under."""
    weights = neurons.weights
    order = torch.mul(*objective.mass_factors(weights)).argsort(descending=True, stable=True)
    fewest, enough = 1, neurons.width
    while fewest < enough:
        count = (fewest + enough) // 2
        heavy = weights.neurons(order[:count])._replace(output_bias=weights.output_bias)
        fewest, enough = (fewest, count) if objective.of(heavy) <= most else (count + 1, enough)
    return without(neurons, order[enough:]) if enough < neurons.width else neurons


def merged(neurons: Neurons, objective: Objective, slack: float) -> Neurons:
    """Merge near-parallel neurons, if the objective rises by less than the fraction `slack`."""
    if neurons.width > WIDEST_MERGE:
        return neurons
    weights, x = neurons.weights, objective.samples.x
    # The angle is that between the pre-activations, which no change of the inputs' units affects.
    z = torch.nn.functional.linear(x[:256], weights.hidden_weight, weights.hidden_bias).T
    sizes = z.norm(dim=1).clamp(min=torch.finfo(z.dtype).tiny)
    z = z / sizes[:, None]
    cosines, importance = z @ z.T, sizes**objective.power * weights.output_weight.norm(dim=0)
    order, before, tried = importance.argsort(descending=True, stable=True), None, None
    cosines = cosines[order][:, order]
    for least in PARALLEL:
        near = (cosines >= least).fill_diagonal_(True)
        # Each follows its heaviest near neighbour, unless that one follows another.
        leader, places = near.byte().argmax(1), torch.arange(len(near), device=x.device)
        leader = leader.where(leader[leader] == leader, places)
        if leader.equal(places):
            break
        if tried is not None and leader.equal(tried):
            continue
        tried, bundles = leader, torch.empty_like(order).index_put_((order,), order[leader])
        candidate = _bundled(neurons, bundles, sizes, importance, objective.power)
        before = objective.of(weights) if before is None else before
        if objective.of(candidate.weights) <= before + slack * abs(before):
            return candidate
    return neurons


def _bundled(
    neurons: Neurons, leaders: Tensor, sizes: Tensor, importance: Tensor, power: int
) -> Neurons:
    """Make each bundle one neuron, with its leader's size and state, and its mean direction."""
    kept, place = leaders.unique(return_inverse=True)
    result, old = neurons.select(kept), neurons.weights
    members = (place == torch.arange(len(kept), device=place.device)[:, None]).to(sizes)
    fractions = members * importance.clamp(min=torch.finfo(sizes.dtype).tiny)
    ratios = sizes / sizes[leaders]
    mixture = fractions / fractions.sum(1, keepdim=True) / ratios.clamp(min=1e-20)
    result.tensors["hidden_weight"] = mixture @ old.hidden_weight
    if old.hidden_bias is not None:
        result.tensors["hidden_bias"] = mixture @ old.hidden_bias
    result.tensors["output_weight"] = (old.output_weight * ratios**power) @ members.T
    return result
