"""Narrower layers, with a bound on what changes."""

import torch
from torch import Tensor

from pathnet import hooks
from pathnet.dispatch import checks
from pathnet.kernels import reference
from pathnet.kernels.contract import Weights
from pathnet.layer import TwoLayerReLU
from pathnet.theory import exact


def prune(layer: TwoLayerReLU, tolerance: float, input_bound: float = 1.0) -> TwoLayerReLU:
    """Return a copy of the layer with fewer neurons, whose outputs move by at most `tolerance`.

    That holds at every x with no entry beyond ±input_bound. There, the activation of a neuron with
    weights b and bias c lies between 0 and relu(input_bound·‖b‖₁ + c)ᵖ. For one output, no narrower
    choice of neurons meets that bound; for several, the choice is greedy.

    Args:
        layer: the layer, which is left as it is. If it has forward hooks, the copy has no hooks,
            and a warning says so.
        tolerance: the most that any output may change, in the output's units.
        input_bound: the largest absolute value of any input entry.

    Returns:
        A layer of the same class and settings, with at least one neuron. Its weights are unchanged.

    Raises:
        TypeError: if `layer` is not a `TwoLayerReLU`, or has its own `forward`.
        ValueError: if `tolerance` is negative, `input_bound` is not positive, or a weight is not
            finite.

    Example:
        >>> prune(TwoLayerReLU(8, 100, init_scale=1e-6), tolerance=0.01).width
        1
    """
    checks.check_nonnegative("tolerance", tolerance)
    checks.check_positive("input_bound", input_bound)
    hidden_weight, hidden_bias, output_weight, _ = exact.weights_ignoring_hooks(layer, "prune")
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
    neurons = kept.nonzero()[:, 0] if kept.any() else order[-1:]
    return hooks.copy_with(layer, _stored_neurons(layer, neurons), "prune")


def subsample(
    layer: TwoLayerReLU, width: int, generator: torch.Generator | None = None
) -> TwoLayerReLU:
    """Return a copy of the layer with `width` neurons, drawn at random in proportion to mass.

    Neurons are drawn with replacement, and scaled to equal masses. The ℓ₁ path norm P stays, and so
    does the expected output. At each x within ±r, the expected squared error is at most
    (max(r, 1)ᵖ P)² / width.

    Args:
        layer: the layer, which is left as it is. If it has forward hooks, the copy has no hooks,
            and a warning says so.
        width: the number of neurons to draw.
        generator: a CPU generator for the draws. The default is PyTorch's global one.

    Returns:
        A layer of the same class and settings, including `output_scale`.

    Raises:
        TypeError: if `layer` is not a `TwoLayerReLU`, or has its own `forward`.
        ValueError: if `width` is not a positive integer, or a weight is not finite.

    Example:
        >>> subsample(TwoLayerReLU(8, 1000), 100).width
        100
    """
    checks.check_count("width", width)
    checks.check_generator(generator)
    weights = exact.weights_ignoring_hooks(layer, "subsample")
    masses = reference.masses(weights, 1, layer.power).cpu()
    ends = masses.cumsum(0)
    checks.check_nonnegative("the path norm", float(ends[-1]))
    # In (0, P], so that a neuron of no mass is never drawn unless all are such.
    draws = (1 - masses.new_empty(width).uniform_(generator=generator)) * ends[-1]
    chosen = torch.searchsorted(ends, draws)
    smaller = hooks.copy_with(layer, _stored_neurons(layer, chosen), "subsample")
    if ends[-1]:
        # Splitting the factor between the two sides keeps both within a 16-bit dtype's range.
        root = (ends[-1] / width / masses[chosen]) ** (1 / (layer.power + 1))
        root = root.to(smaller.hidden_weight)
        for weight, factor in zip(smaller.weights, (root[:, None], root, root), strict=False):
            if weight is not None:
                weight.detach().mul_(factor)
    return smaller


def _stored_neurons(layer: TwoLayerReLU, neurons: Tensor) -> Weights:
    """Return copies of these neurons' stored weights, and of the output bias."""
    weights = layer.weights.map(torch.detach)
    chosen = weights.neurons(neurons.to(weights.hidden_weight.device))
    return chosen._replace(output_bias=weights.output_bias).map(torch.clone)
