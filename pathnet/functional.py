"""The layer and its path norm as functions."""

from typing import Literal

import torch
from torch import Tensor

from pathnet.dispatch import autograd, checks, ops, planning
from pathnet.kernels import backends, reference
from pathnet.kernels.contract import Weights
from pathnet.kernels.planning import plan
from pathnet.kernels.planning.overrides import forced

__all__ = ["path_norm", "two_layer_relu"]

NormName = Literal["l1", "l2"]


def two_layer_relu(
    x: Tensor,
    hidden_weight: Tensor,
    hidden_bias: Tensor | None,
    output_weight: Tensor,
    output_bias: Tensor | None = None,
    *,
    norm: NormName = "l1",
) -> tuple[Tensor, Tensor]:
    """Linear-ReLU-Linear and its path norm, in one pass over the weights.

    Args:
        x: (..., in_features).
        hidden_weight: (width, in_features).
        hidden_bias: (width,), or None.
        output_weight: (out_features, width).
        output_bias: (out_features,), or None. It is no part of the norm.
        norm: "l1" or "l2".

    Returns:
        The (..., out_features) output and the scalar norm. Both are differentiable.

    >>> y, norm = two_layer_relu(torch.ones(5, 2), torch.ones(3, 2), None, torch.ones(1, 3))
    >>> y.shape, norm
    (torch.Size([5, 1]), tensor(6.))
    """
    weights = Weights(hidden_weight, hidden_bias, output_weight, output_bias)
    y, total = evaluate(x, weights, checks.order_of(norm))
    assert total is not None
    return y, total


def path_norm(
    hidden_weight: Tensor,
    hidden_bias: Tensor | None,
    output_weight: Tensor,
    *,
    norm: NormName = "l1",
) -> Tensor:
    """Σⱼ ‖aⱼ‖ ‖(bⱼ, cⱼ)‖ over the neurons, as a differentiable scalar in float32 or wider.

    The arguments are those of `two_layer_relu`. With weights that FSDP has sharded, every rank must
    call this, and each gets the whole norm.

    >>> path_norm(torch.tensor([[1.0, -2.0]]), torch.tensor([0.5]), torch.tensor([[-2.0]]))
    tensor(7.)
    """
    return norm_of(Weights(hidden_weight, hidden_bias, output_weight, None), checks.order_of(norm))


def norm_of(weights: Weights, order: int) -> Tensor:
    checks.check_weights(weights, mixed_dtypes=True)
    weights = weights._replace(output_bias=None).map(_gathered)
    first, choice = weights.hidden_weight, forced.choice
    if planning.why_formula(first, weights):
        return reference.path_norm(weights, order)
    if torch.compiler.is_compiling():
        served = first.dtype in backends.KERNEL_DTYPES and first.device.type in backends.DEFAULTS
        if choice.backend == "reference" or choice.route == "formula" or not served:
            return reference.path_norm(weights, order)
        return ops.path_norm(*weights[:3], order, choice.backend)
    neurons = plan.for_norm(weights, choice)
    if neurons is reference:
        return reference.path_norm(weights, order)
    weights = checks.dense_weights(weights)
    if any(planning.wanted_gradients(first, weights)):
        return autograd.PathNorm.apply(neurons, order, *weights)
    return neurons.path_norm(weights, order)


def evaluate(x: Tensor, weights: Weights, order: int) -> tuple[Tensor, Tensor | None]:
    """`two_layer_relu`, with no norm if the order is 0."""
    if isinstance(x, torch.fx.Proxy):
        return reference.output(x, weights), reference.path_norm(weights, order) if order else None
    if torch.compiler.is_compiling():
        return _traced(x, weights, order)
    chosen = planning.eager_plan(x, weights, order)
    if chosen.kernels is None:
        norm = reference.path_norm if chosen.lasting else norm_of  # which gathers sharded weights
        return reference.output(x, weights), norm(weights, order) if order else None
    rows, weights = checks.dense(as_rows(x)), checks.dense_weights(weights)
    if chosen.training:
        y, total = autograd.Layer.apply(chosen, rows, *weights)
    else:
        y, total = chosen.kernels.forward(rows, weights, None)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], -1), total


def _traced(x: Tensor, weights: Weights, order: int) -> tuple[Tensor, Tensor | None]:
    backend, route, _, tiling = planning.traced_plan(x, weights, order)
    if route == "formula":
        return reference.output(x, weights), reference.path_norm(weights, order) if order else None
    wanted = planning.wanted_gradients(x, weights)
    y, norm, _ = ops.layer(as_rows(x), *weights, order, wanted, backend, route, tiling)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], -1), norm if order else None


def as_rows(x: Tensor) -> Tensor:
    """(n, d), in the dtype of the products."""
    rows, dtype = x if x.dim() == 2 else x.reshape(-1, x.shape[-1]), checks.autocast_dtype(x)
    return rows if dtype is None else rows.to(dtype)


def _gathered(weight: Tensor) -> Tensor:
    """A DTensor made whole. Its gradient then comes back sharded as FSDP expects."""
    return weight.full_tensor() if hasattr(weight, "full_tensor") else weight
