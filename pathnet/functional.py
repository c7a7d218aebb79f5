"""The layer and its path norm as functions."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from pathnet.dispatch import autograd, checks, ops, planning
from pathnet.kernels import internals, reference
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
    power: int = 1,
    output_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Linear-ReLU-Linear and its path norm, in one pass over the weights.

    Args:
        x: (..., in_features).
        hidden_weight: (width, in_features).
        hidden_bias: (width,), or None.
        output_weight: (out_features, width).
        output_bias: (out_features,), or None. It is no part of the norm.
        norm: "l1" or "l2".
        power: of the ReLU, from 1 to 4.

    Returns:
        The (..., out_features) output and the scalar norm. Both are differentiable.

    >>> y, norm = two_layer_relu(torch.ones(5, 2), torch.ones(3, 2), None, torch.ones(1, 3))
    >>> y.shape, norm
    (torch.Size([5, 1]), tensor(6.))
    """
    weights = Weights(hidden_weight, hidden_bias, output_weight, output_bias)
    y, total = evaluate(x, weights, checks.order_of(norm), 0.0, False, power, output_scale)
    assert total is not None
    return y, total


def path_norm(
    hidden_weight: Tensor,
    hidden_bias: Tensor | None,
    output_weight: Tensor,
    *,
    norm: NormName = "l1",
    power: int = 1,
    output_scale: float = 1.0,
) -> Tensor:
    """Σⱼ ‖aⱼ‖ ‖(bⱼ, cⱼ)‖ᵖ over the neurons, as a differentiable scalar in float32 or wider.

    The arguments are those of `two_layer_relu`. With weights that FSDP has sharded, every rank must
    call this, and each gets the whole norm.

    >>> path_norm(torch.tensor([[1.0, -2.0]]), torch.tensor([0.5]), torch.tensor([[-2.0]]))
    tensor(7.)
    """
    weights = Weights(hidden_weight, hidden_bias, output_weight, None)
    return norm_of(weights, checks.order_of(norm), power, output_scale)


def norm_of(weights: Weights, order: int, power: int = 1, output_scale: float = 1.0) -> Tensor:
    if (output_scale := checks.output_scale_of(output_scale)) != 1:
        return output_scale * norm_of(weights, order, power)
    checks.check_weights(weights, mixed_dtypes=True)
    weights, power = _gathered(weights), checks.power_of(power)
    first, choice = weights.hidden_weight, forced.choice
    place = first.device, first.dtype
    if (
        power > 1
        or planning.why_formula(first, weights)
        or not planning.norm_has_kernels(*place, *choice)
    ):
        return reference.path_norm(weights, order, power)
    if torch.compiler.is_compiling():
        return ops.path_norm(*weights[:3], order, choice.backend)
    neurons, weights = plan.for_norm(*place, choice), checks.dense_weights(weights)
    with internals.labelled("pathnet::path_norm"):
        if any(planning.wanted_gradients(first, weights)):
            return autograd.PathNorm.apply(neurons, order, *weights)
        return neurons.path_norm(weights, order)


def evaluate(
    x: Tensor,
    weights: Weights,
    order: int,
    dropout: float = 0.0,
    activity: bool = False,
    power: int = 1,
    output_scale: float = 1.0,
) -> tuple[Tensor, Tensor | None]:
    """Every call of the layer: check, plan, run. The arguments are those of a `Request`.

    Returns the output and the total, which is the norm, the activity or None.
    """
    power = checks.power_of(power)
    if (output_scale := checks.output_scale_of(output_scale)) != 1:
        weights = weights._replace(output_weight=output_scale * weights.output_weight)
    if isinstance(x, torch.fx.Proxy):
        return _formula(x, weights, order, dropout, activity, power)
    if torch.compiler.is_compiling():
        backend, route, _, tiling = planning.traced_plan(
            x, weights, order, dropout, activity, power
        )
        if route == "formula":
            return _formula(x, weights, order, dropout, activity, power)
        wanted = planning.wanted_gradients(x, weights)
        y, norm, _ = ops.layer(as_rows(x), *weights, order, wanted, backend, route, tiling, power)
        total = norm if order else None
    else:
        chosen = planning.eager_plan(x, weights, order, dropout, activity, power)
        if chosen.kernels is None or chosen.request is None:
            return _formula(x, weights, order, dropout, activity, power)
        tensors = checks.dense_each(as_rows(x), *weights)
        with internals.labelled("pathnet::layer"):
            if chosen.request.training:
                if not weights.hidden_weight.requires_grad:
                    tensors[0] = tensors[0].clone()  # after a frozen Linear, x may be overwritten
                y, total, _ = autograd.Layer.apply(chosen, *tensors)
            else:
                y, total = chosen.kernels.forward(tensors[0], Weights(*tensors[1:]), None)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], -1), total


def _formula(
    x: Tensor, weights: Weights, order: int, dropout: float, activity: bool, power: int
) -> tuple[Tensor, Tensor | None]:
    hidden = reference.activations(x, weights, power)
    hidden = F.dropout(hidden, dropout) if dropout else hidden
    y = reference.output_of(hidden, weights)
    if order:
        return y, reference.path_norm(_gathered(weights), order, power)
    return y, reference.activity_of(hidden) if activity else None


def as_rows(x: Tensor) -> Tensor:
    """(n, d), in the dtype of the products."""
    rows, dtype = x if x.dim() == 2 else x.reshape(-1, x.shape[-1]), checks.autocast_dtype(x)
    return rows if dtype is None else rows.to(dtype)


def _gathered(weights: Weights) -> Weights:
    """The norm's weights, with a DTensor made whole. Its gradient comes back as FSDP expects."""
    return weights._replace(output_bias=None).map(
        lambda w: w.full_tensor() if hasattr(type(w), "full_tensor") else w  # type: ignore[attr-defined]
    )
