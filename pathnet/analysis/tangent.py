"""The Gram matrix of the parameter gradients, in closed form."""

import torch
from torch import Tensor, nn

from pathnet import hooks
from pathnet.dispatch import checks, inspection
from pathnet.kernels import internals, reference
from pathnet.kernels.contract import Weights, cast, norm_dtype
from pathnet.layer import TwoLayerReLU

BLOCK_ELEMENTS = 2**21
LEAST_NEURONS = 256
"""A block of neurons fills about `BLOCK_ELEMENTS`, but has at least this many."""


def tangent_kernel(layer: TwoLayerReLU, x: Tensor, other: Tensor | None = None) -> Tensor:
    """Σ ∂f(xᵢ)/∂θ · ∂f(x′ⱼ)/∂θ over the parameters θ, with no Jacobian in memory.

    Frozen parameters are left out, unless all are frozen.

    Args:
        x: (n, in_features).
        other: x′, as (n′, in_features). It is x by default.

    Returns:
        (n, n′) for one output, and (n, n′, k, k) for k. It is in float32 or wider, under autocast
        too, and has no gradient.

    >>> layer = TwoLayerReLU.from_weights(torch.tensor([[2.0]]), None, torch.tensor([[3.0]]))
    >>> tangent_kernel(layer, torch.tensor([[1.0], [-1.0]])).tolist()
    [[13.0, 0.0], [0.0, 0.0]]
    """
    trained = _trained(layer)
    power, sides = checks.power_of(layer.power), [x] if other is None else [x, other]
    for name, side in zip(("x", "other"), sides, strict=False):
        _check_rows(name, side, layer)
    weights = hooks.weights_that_run(layer, "tangent_kernel", sides)
    dtype = norm_dtype(weights.hidden_weight.dtype)
    with torch.no_grad(), internals.no_autocast():
        found = _gram(cast(weights, dtype), [side.to(dtype) for side in sides], power, trained)
    return found[:, 0, :, 0] if layer.out_features == 1 else found.permute(0, 2, 1, 3)


def _trained(layer: TwoLayerReLU) -> list[bool]:
    """Which weights count. Each must be a parameter of its own, or the closed form is wrong."""
    hooks.check_own_forward(layer, "tangent_kernel")
    weights = layer.weights
    for name, weight in weights._asdict().items():
        if weight is not None and not isinstance(weight, nn.Parameter):
            raise TypeError(f"tangent_kernel needs {name} to be a parameter, but it is computed")
    checks.check_weights(weights, mixed_dtypes=True)
    if tied := inspection.tied_names(weights):
        raise ValueError(f"tangent_kernel cannot follow the tie between {tied[0]} and {tied[1]}")
    trained = [weight is not None and weight.requires_grad for weight in weights]
    return trained if any(trained) else [weight is not None for weight in weights]


def _check_rows(name: str, rows: Tensor, layer: TwoLayerReLU) -> None:
    d, like = layer.in_features, layer.hidden_weight
    if not isinstance(rows, Tensor):
        raise TypeError(f"{name} is a {type(rows).__name__}; expected a tensor of shape (n, {d})")
    if rows.shape[1:] != (d,):
        raise ValueError(f"{name} has shape {tuple(rows.shape)}; expected (n, {d})")
    checks.check_matches(name, rows, like, checks.autocast_dtype(rows) is not None)


def _gram(weights: Weights, sides: list[Tensor], power: int, trained: list[bool]) -> Tensor:
    """As (n, k, n′, k). The last side is x′, and may also be the first.

    With H = relu(z)ᵖ and D = a ⊙ ∂H/∂z, the hidden layer gives (x x′ᵀ + 1) ⊙ D D′ᵀ. The output
    layer gives H H′ᵀ + 1 between each output and itself.
    """
    (k, m), x, other = weights.output_weight.shape, sides[0], sides[-1]
    of_hidden = x.new_zeros(len(x) * k, len(other) * k)
    of_output = x.new_full((len(x), len(other)), float(trained[3]))
    size = max(LEAST_NEURONS, BLOCK_ELEMENTS // max(1, k * len(x), k * len(other)))
    for neurons in torch.arange(m, device=x.device).split(size):
        block = weights.neurons(neurons)
        hidden = [reference.activations(side, block) for side in sides]
        if trained[0] or trained[1]:
            slopes = [_slopes(h, block.output_weight, power).flatten(0, 1) for h in hidden]
            of_hidden.addmm_(slopes[0], slopes[-1].T)
        if trained[2]:
            hidden = [reference.raised(h, power) for h in hidden]
            of_output.addmm_(hidden[0], hidden[-1].T)
    found = of_hidden.view(len(x), k, len(other), k)
    if trained[0]:
        found *= (x @ other.T).add_(float(trained[1]))[:, None, :, None]
    found.diagonal(dim1=1, dim2=3).add_(of_output[..., None])
    return found


def _slopes(hidden: Tensor, output_weight: Tensor, power: int) -> Tensor:
    """(n, k, m): each output's derivative by each z. As in PyTorch, NaN is active."""
    lower = hidden != 0 if power == 1 else reference.raised(hidden, power - 1)
    return lower[:, None] * (power * output_weight)
