"""Narrower layers, with a bound on what changes."""

import torch
from torch import Tensor

from pathnet.dispatch import checks, inspection
from pathnet.kernels import reference
from pathnet.kernels.contract import Weights
from pathnet.layer import TwoLayerReLU
from pathnet.theory import exact


def prune(layer: TwoLayerReLU, tolerance: float, input_bound: float = 1.0) -> TwoLayerReLU:
    """A copy with fewer neurons, whose outputs are each within `tolerance` of the layer's.

    That holds at every x with no entry beyond ±input_bound. There, a neuron's activation lies
    between 0 and relu(input_bound·‖b‖₁ + c)ᵖ. For one output, no other choice of neurons is
    narrower by that bound; for several, the choice is greedy. One neuron always stays, and the
    weights that stay are unchanged.

    >>> prune(TwoLayerReLU(8, 100, init_scale=1e-6), tolerance=0.01).width
    1
    """
    checks.check_nonnegative("tolerance", tolerance)
    checks.check_positive("input_bound", input_bound)
    hidden_weight, hidden_bias, output_weight, _ = weights = exact.weights(layer, "prune")
    reach = input_bound * hidden_weight.abs().sum(1)
    reach = (reach if hidden_bias is None else reach + hidden_bias).relu() ** layer.power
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
    return _select(layer, weights, kept.nonzero()[:, 0] if kept.any() else order[-1:])


def subsample(
    layer: TwoLayerReLU, width: int, generator: torch.Generator | None = None
) -> TwoLayerReLU:
    """`width` neurons, drawn with replacement in proportion to mass, and scaled to equal masses.

    The ℓ₁ path norm P stays, and so does the expected output. At each x within ±r, the expected
    squared error is at most (max(r, 1)ᵖ P)² / width. `generator` is a CPU generator.

    >>> subsample(TwoLayerReLU(8, 1000), 100).width
    100
    """
    checks.check_count("width", width)
    weights = exact.weights(layer, "subsample")
    masses = reference.masses(weights, 1, layer.power).cpu()
    ends = masses.cumsum(0)
    checks.check_nonnegative("the path norm", float(ends[-1]))
    # In (0, P], so that a neuron of no mass is never drawn unless all are such.
    draws = (1 - masses.new_empty(width).uniform_(generator=generator)) * ends[-1]
    chosen = torch.searchsorted(ends, draws)
    smaller = _select(layer, weights, chosen)
    if ends[-1]:
        # The two sides share the factor, which keeps both within a 16-bit dtype's range.
        root = (ends[-1] / width / masses[chosen]) ** (1 / (layer.power + 1))
        root = root.to(smaller.hidden_weight)
        for weight, factor in zip(smaller.weights, (root[:, None], root, root), strict=False):
            if weight is not None:
                weight.detach().mul_(factor)
    return smaller


def _select(layer: TwoLayerReLU, weights: Weights, neurons: Tensor) -> TwoLayerReLU:
    """A layer of these neurons, which shares no memory with the original."""
    chosen = weights.neurons(neurons.to(weights.hidden_weight.device))
    pairs = zip(chosen._replace(output_bias=weights.output_bias), layer.weights, strict=True)
    copies = (None if new is None else new.to(old, copy=True) for new, old in pairs)
    return inspection.with_weights(layer, Weights._make(copies))
