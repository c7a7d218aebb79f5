"""The layer and its path norm as functions."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy

from pathnet.dispatch import autograd, checks, ops, planning
from pathnet.kernels import internals, reference
from pathnet.kernels.contract import ORDERS, Weights
from pathnet.kernels.planning import plan as planner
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
    """Compute Linear-ReLU-Linear and its path norm, in one pass over the weights.

    Args:
        x: The input, (..., in_features).
        hidden_weight: The first Linear's weight, (width, in_features).
        hidden_bias: Its bias, (width,), or None.
        output_weight: The second Linear's weight, (out_features, width).
        output_bias: Its bias, (out_features,), or None. It is not scaled, and is not in the norm.
        norm: "l1" for the paper's path norm, or "l2" for the one that weight decay minimises.
        power: The activation is relu(z) to this power, an integer from 1 to 4.
        output_scale: A constant above 0 that multiplies `output_weight`, in both results.

    Returns:
        The (..., out_features) output, and the norm as a scalar in float32 or wider. Both are
        differentiable to any order.

    Raises:
        TypeError: If an argument has the wrong type, or if the tensors' dtypes differ.
        ValueError: If the shapes or devices do not match, or if a setting is out of range.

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
    """Compute the path norm, s Σⱼ ‖aⱼ‖ ‖(wⱼ, cⱼ)‖ᵖ, where j runs over the neurons.

    With weights that FSDP has sharded, every rank must call this, and each gets the whole norm.

    Args:
        hidden_weight: The rows wⱼ, (width, in_features).
        hidden_bias: The biases cⱼ, (width,), or None.
        output_weight: The columns aⱼ, (out_features, width).
        norm: "l1" or "l2", the vector norm on both sides.
        power: p, the power of the ReLU, an integer from 1 to 4.
        output_scale: s, a constant above 0.

    Returns:
        A differentiable scalar, in float32 or wider.

    Raises:
        TypeError: If an argument has the wrong type, or if the tensors' dtypes do not go together.
        ValueError: If the shapes or devices do not match, or if a setting is out of range.

    >>> path_norm(torch.tensor([[1.0, -2.0]]), torch.tensor([0.5]), torch.tensor([[-2.0]]))
    tensor(7.)
    """
    weights = Weights(hidden_weight, hidden_bias, output_weight, None)
    return norm_of(weights, checks.order_of(norm), power, output_scale)


def norm_of(weights: Weights, order: int, power: int = 1, output_scale: float = 1.0) -> Tensor:
    """Compute the path norm alone. `order` is 1 or 2."""
    power, output_scale = checks.power_of(power), checks.output_scale_of(output_scale)
    if (proxy := planning.first_proxy(*weights)) is not None:
        return _recorded_norm(proxy, weights, order, power, output_scale)
    checks.check_weights(weights, mixed_dtypes=True)
    weights = _gathered(weights)
    first = weights.hidden_weight
    if torch.compiler.is_compiling() or planning.fallback_reason(first, weights):
        return reference.path_norm(weights, order, power, output_scale)
    neurons = planner.for_norm(first.device, first.dtype, forced.choice)
    if power > 1 or neurons is reference:
        return reference.path_norm(weights, order, power, output_scale)
    weights = checks.contiguous_weights(weights)
    with internals.labelled("pathnet::path_norm"):
        if any(planning.needs_grad(first, weights)):
            norm = autograd.PathNorm.apply(neurons, order, *weights)
        else:
            norm = neurons.path_norm(weights, order)
    return reference.scaled(norm, output_scale)


def evaluate(
    x: Tensor,
    weights: Weights,
    order: int,
    dropout: float = 0.0,
    activity: bool = False,
    power: int = 1,
    output_scale: float = 1.0,
) -> tuple[Tensor, Tensor | None]:
    """Check, plan and run one call of the layer. The settings are those of a `Request`.

    Returns the output and the total, which is the norm, the activity or None.
    """
    if torch.compiler.is_compiling():
        power, output_scale = checks.power_of(power), checks.output_scale_of(output_scale)
        return _evaluate_compiled(x, weights, order, dropout, activity, power, output_scale)
    call = planning.eager_call(x, weights, (order, dropout, activity, power, output_scale))
    route, request = call.plan.kernels, call.plan.request
    if route is None or request is None:
        return _fallback(x, weights, order, dropout, activity, int(power), float(output_scale))
    is_unaligned = call.on_gpu and not checks.are_aligned((x, *weights))
    rows = x
    if call.converts_input or is_unaligned or not x.is_contiguous():
        rows = checks.contiguous(as_rows(x))
    if call.copies_weights or is_unaligned:
        weights = checks.contiguous_weights(weights)
    with internals.labelled("pathnet::layer"):
        if any(request.needs_grad):
            if not request.needs_grad[1]:
                rows = rows.clone()  # after a frozen Linear, x may be overwritten
            y, total, _ = autograd.Layer.apply(call, rows, *weights)
        else:
            y, total = route.forward(rows, weights, None)
    return y if rows is x or x.dim() == 2 else y.view(*x.shape[:-1], -1), total


def as_rows(x: Tensor) -> Tensor:
    """Return x as an (n, d) matrix, in the dtype that the matmuls run in."""
    rows, dtype = x if x.dim() == 2 else x.reshape(-1, x.shape[-1]), checks.autocast_dtype(x)
    return rows if dtype is None else rows.to(dtype)


def _evaluate_compiled(
    x: Tensor,
    weights: Weights,
    order: int,
    dropout: float,
    activity: bool,
    power: int,
    output_scale: float,
) -> tuple[Tensor, Tensor | None]:
    settings = order, dropout, activity, power, output_scale
    backend, route, _, tiling = planning.traced_plan(x, weights, *settings)
    if route == "formula":
        return _fallback(x, weights, *settings)
    needs_grad, choice = planning.needs_grad(x, weights), (backend, route, tiling)
    y, norm, _ = ops.layer(as_rows(x), *weights, order, needs_grad, *choice, power, output_scale)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], -1), norm if order else None


def _fallback(
    x: Tensor,
    weights: Weights,
    order: int,
    dropout: float,
    activity: bool,
    power: int,
    output_scale: float,
) -> tuple[Tensor, Tensor | None]:
    """Run the call in plain PyTorch: the route named "formula"."""
    hidden = reference.activations(x, weights, power)
    hidden = F.dropout(hidden, dropout) if dropout else hidden
    y = reference.output_of(hidden, weights, output_scale)
    if not order:
        return y, reference.activity_of(hidden) if activity else None
    if isinstance(y, Proxy):
        return y, _recorded_norm(y, weights, order, power, output_scale)
    return y, reference.path_norm(_gathered(weights), order, power, output_scale)


def _recorded_norm(
    proxy: Proxy, weights: Weights, order: int, power: int, output_scale: float
) -> Tensor:
    """Record the norm as one node of a torch.fx graph, since its code depends on the dtypes."""
    (norm,) = (name for name in ORDERS if ORDERS[name] == order)
    settings = {"norm": norm, "power": power, "output_scale": output_scale}
    return proxy.tracer.create_proxy("call_function", path_norm, weights[:3], settings)  # type: ignore[return-value]


def _gathered(weights: Weights) -> Weights:
    """Return the norm's weights, with each DTensor gathered. FSDP gets the gradient it expects."""
    return weights._replace(output_bias=None).map(
        lambda w: w.full_tensor() if hasattr(w, "full_tensor") else w
    )
