"""Narrower layers, with a bound on what changes."""

import torch
from torch import Tensor

from pathnet import checks, exact
from pathnet.kernels import reference
from pathnet.layer import TwoLayerReLU


def prune(layer: TwoLayerReLU, tolerance: float, input_bound: float = 1.0) -> TwoLayerReLU:
    """A copy with fewer neurons, whose outputs are each within `tolerance` of the layer's.

    That holds at every x with no entry beyond ±input_bound. There, a neuron's activation lies
    between 0 and relu(input_bound·‖b‖₁ + c). For one output, no other choice of neurons is
    narrower by that bound; for several, the choice is greedy. One neuron always stays, and the
    weights that stay are unchanged.

    >>> prune(layer, tolerance=0.01).width
    """
    checks.check_nonnegative("tolerance", tolerance)
    checks.check_positive("input_bound", input_bound)
    hidden_weight, hidden_bias, output_weight, _ = exact.weights(layer)
    reach = input_bound * hidden_weight.abs().sum(1)
    reach = (reach if hidden_bias is None else reach + hidden_bias).relu()
    # A neuron moves each output one way only, so up and down have a budget each.
    costs = (torch.cat([output_weight, -output_weight]).relu() * reach).T
    order = costs.amax(1).argsort(stable=True)

    kept = torch.ones_like(reach, dtype=torch.bool)
    spent, candidates = torch.zeros_like(costs[0]), order
    while len(candidates := candidates[(spent + costs[candidates] <= tolerance).all(1)]):
        totals = spent + costs[candidates].cumsum(0)
        count = int((totals <= tolerance).all(1).sum())
        kept[candidates[:count]] = False
        spent, candidates = totals[count - 1], candidates[count:]
    return _select(layer, kept.nonzero()[:, 0] if kept.any() else order[-1:])


def subsample(
    layer: TwoLayerReLU, width: int, generator: torch.Generator | None = None
) -> TwoLayerReLU:
    """`width` neurons, drawn with replacement in proportion to mass, and scaled to equal masses.

    The path norm P stays, and so does the expected output. At each x within ±r, the expected
    squared error is at most (max(r, 1) P)² / width. `generator` is a CPU generator.

    >>> subsample(layer, 100).width
    100
    """
    checks.check_count("width", width)
    incoming, outgoing = reference.neuron_norms(exact.weights(layer))
    masses = (incoming * outgoing).cpu()
    ends = masses.cumsum(0)
    checks.check_nonnegative("the path norm", float(ends[-1]))
    # In (0, P], so that a neuron of no mass is never drawn unless all are such.
    draws = (1 - masses.new_empty(width).uniform_(generator=generator)) * ends[-1]
    chosen = torch.searchsorted(ends, draws)
    smaller = _select(layer, chosen)
    if ends[-1]:
        # The two sides share the factor, which keeps both within a 16-bit dtype's range.
        root = (ends[-1] / width / masses[chosen]).sqrt().to(smaller.hidden_weight)
        for weight, factor in zip(smaller.weights, (root[:, None], root, root), strict=False):
            if weight is not None:
                weight.detach().mul_(factor)
    return smaller


def _select(layer: TwoLayerReLU, neurons: Tensor) -> TwoLayerReLU:
    """A layer of these neurons, which shares no memory with the original."""
    with torch.no_grad():
        weights = layer.weights.neurons(neurons.to(layer.hidden_weight.device))
        bias = None if layer.output_bias is None else layer.output_bias.clone()
    smaller = TwoLayerReLU.from_weights(*weights[:3], bias).train(layer.training)
    smaller.init_scale = layer.init_scale
    for new, old in zip(smaller.weights, layer.weights, strict=True):
        if new is not None and old is not None:
            new.requires_grad_(old.requires_grad)
    return smaller
