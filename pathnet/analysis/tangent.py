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
    """Return a layer's empirical neural tangent kernel, with no Jacobian in memory.

    Entry (i, j) is Σ ∂f(xᵢ)/∂θ · ∂f(x′ⱼ)/∂θ over the stored parameters θ. So with `output_scale=s`
    every term but the output bias's has the factor s². Frozen parameters are left out, unless all
    are frozen.

    Args:
        layer: the `TwoLayerReLU` that computes f.
        x: (n, in_features).
        other: x′, as (n′, in_features). The default is x.

    Returns:
        (n, n′) for one output, and (n, n′, k, k) for k outputs. It is in float32 or wider, under
        autocast too, and has no gradient.

    Raises:
        TypeError: if the layer has its own `forward` or computed weights, or an input is not a
            tensor of the layer's dtype.
        ValueError: if an input has the wrong shape or device, two weights are tied, or a hook
            changes the input or the output.

    Example:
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
        sides = [side.to(dtype) for side in sides]
        found = _gram(cast(weights, dtype), sides, power, float(layer.applied_scale), trained)
    return found[:, 0, :, 0] if layer.out_features == 1 else found.permute(0, 2, 1, 3)


def _trained(layer: TwoLayerReLU) -> list[bool]:
    """Return which weights count. The closed form needs each to be a parameter of its own."""
    hooks.check_own_forward(layer, "tangent_kernel")
    weights = layer.weights
    for name, weight in weights._asdict().items():
        if weight is not None and not isinstance(weight, nn.Parameter):
            raise TypeError(
                f"tangent_kernel needs {name} to be a parameter, but a mask, a hook or a "
                "parametrization computes it; remove that first"
            )
    checks.check_weights(weights, mixed_dtypes=True)
    if tied := inspection.tied_names(weights):
        raise ValueError(
            f"tangent_kernel cannot follow the tie between {tied[0]} and {tied[1]}; give each "
            "its own memory"
        )
    trained = [weight is not None and weight.requires_grad for weight in weights]
    return trained if any(trained) else [weight is not None for weight in weights]


def _check_rows(name: str, rows: Tensor, layer: TwoLayerReLU) -> None:
    d, like = layer.in_features, layer.hidden_weight
    if not isinstance(rows, Tensor):
        raise TypeError(f"{name} is a {type(rows).__name__}; expected a tensor of shape (n, {d})")
    if rows.shape[1:] != (d,):
        raise ValueError(f"{name} has shape {tuple(rows.shape)}; expected (n, {d})")
    checks.check_matches(name, rows, like, checks.autocast_dtype(rows) is not None)


def _gram(
    weights: Weights, sides: list[Tensor], power: int, output_scale: float, trained: list[bool]
) -> Tensor:
    """Return the kernel as (n, k, n′, k). `sides` is [x] or [x, x′].

    The output weights a already include the scale s. With H = relu(z)ᵖ and D = a ⊙ ∂H/∂z, the
    hidden layer gives (x x′ᵀ + 1) ⊙ D D′ᵀ. The output layer gives s² H H′ᵀ + 1 between each output
    and itself.
    """
    (k, m), x, other = weights.output_weight.shape, sides[0], sides[-1]
    of_hidden = x.new_zeros(len(x) * k, len(other) * k)
    of_output = x.new_full((len(x), len(other)), float(trained[3]))
    size = max(LEAST_NEURONS, BLOCK_ELEMENTS // max(1, k * len(x), k * len(other)))
    for neurons in torch.arange(m, device=x.device).split(size):
        block = weights.neurons(neurons)
        hidden = [reference.activations(side, block) for side in sides]
        if trained[0] or trained[1]:
            gradients = [
                _output_gradients(h, block.output_weight, power).flatten(0, 1) for h in hidden
            ]
            of_hidden.addmm_(gradients[0], gradients[-1].T)
        if trained[2]:
            hidden = [reference.raised(h, power) for h in hidden]
            of_output.addmm_(hidden[0], hidden[-1].T, alpha=output_scale**2)
    found = of_hidden.view(len(x), k, len(other), k)
    if trained[0]:
        found *= (x @ other.T).add_(float(trained[1]))[:, None, :, None]
    found.diagonal(dim1=1, dim2=3).add_(of_output[..., None])
    return found


def _output_gradients(hidden: Tensor, output_weight: Tensor, power: int) -> Tensor:
    """Return each output's gradient with respect to z, as (n, k, m). NaN counts as active."""
    lower = hidden != 0 if power == 1 else reference.raised(hidden, power - 1)
    return lower[:, None] * (power * output_weight)
