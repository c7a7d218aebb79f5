"""The kernels as registered operators, for torch.compile.

Eager mode uses `autograd`, which costs a third as much for each call. An operator cannot
return None, so a result that was not asked for is an empty tensor.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pathnet.dispatch import checks, planning
from pathnet.kernels import internals, passes, reference
from pathnet.kernels.contract import Route, Weights, empty_gradients, norm_dtype
from pathnet.kernels.planning import plan
from pathnet.kernels.planning.overrides import Choice


def _route(
    x: Tensor,
    weights: Weights,
    order: int,
    needs_grad: Sequence[bool],
    backend: str,
    route: str,
    tiling: str | None,
    power: int = 1,
    output_scale: float = 1.0,
) -> tuple[Route, int | None]:
    """Return the route that was planned while tracing, and how many rows' activations it keeps."""
    (k, m), d = map(int, weights.output_weight.shape), int(x.shape[1])
    dtypes = tuple(None if w is None else w.dtype for w in weights)
    request = planning.any_batch_request(
        x.device, x.dtype, dtypes, d, k, m, order, tuple(needs_grad), power, output_scale
    )
    found = plan.make(request, Choice(backend, route, tiling))
    if found.kernels is None:
        raise ValueError(
            f"route is {route!r}, which has no kernels; call pathnet.functional instead"
        )
    return found.kernels, found.most_kept


@torch.library.custom_op("pathnet::layer", mutates_args=())
def layer(
    x: Tensor,
    hidden_weight: Tensor,
    hidden_bias: Tensor | None,
    output_weight: Tensor,
    output_bias: Tensor | None,
    order: int,
    needs_grad: Sequence[bool],
    backend: str,
    route: str,
    tiling: str | None,
    power: int = 1,
    output_scale: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (n, k) output, the norm, and what the backward needs to be saved."""
    weights = _checked_weights(hidden_weight, hidden_bias, output_weight, output_bias)
    x = _checked_input(x, weights)
    settings = backend, route, tiling, power, output_scale
    kernels, most_kept = _route(x, weights, order, needs_grad, *settings)
    if any(needs_grad):
        y, norm, saved = passes.forward(kernels, most_kept, x, weights)
    else:
        (y, norm), saved = kernels.forward(x, weights, None), x.new_empty(0)
    return y, x.new_empty(0) if norm is None else norm, saved


@layer.register_fake
def _(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    weights, (order, needs_grad, *settings) = Weights._make(arguments[:4]), arguments[4:]
    kernels, most_kept = _route(x, weights, order, needs_grad, *settings)
    k, m = weights.output_weight.shape
    return (
        x.new_empty(x.shape[0], k),
        x.new_empty((), dtype=norm_dtype(x.dtype)) if order else x.new_empty(0),
        passes.empty_saved(kernels, most_kept, x, m) if any(needs_grad) else x.new_empty(0),
    )


@torch.library.custom_op("pathnet::layer_backward", mutates_args=())
def layer_backward(
    x: Tensor,
    hidden_weight: Tensor,
    hidden_bias: Tensor | None,
    output_weight: Tensor,
    output_bias: Tensor | None,
    saved: Tensor,
    grad_y: Tensor,
    grad_norm: Tensor | None,
    order: int,
    needs_grad: Sequence[bool],
    backend: str,
    route: str,
    tiling: str | None,
    power: int = 1,
    output_scale: float = 1.0,
) -> list[Tensor]:
    """Return the gradients that `needs_grad` marks, among those of x and the four weights."""
    weights = _checked_weights(hidden_weight, hidden_bias, output_weight, output_bias)
    x = _checked_input(x, weights)
    settings = backend, route, tiling, power, output_scale
    kernels, most_kept = _route(x, weights, order, needs_grad, *settings)
    like = passes.empty_saved(kernels, most_kept, x.to("meta"), len(hidden_weight))
    saved = _checked("saved", saved, like.shape, like.dtype, x.device)
    grad_y = _checked("grad_y", grad_y, (len(x), len(output_weight)), x.dtype, x.device)
    if grad_norm is not None:
        grad_norm = _checked("grad_norm", grad_norm, (), norm_dtype(x.dtype), x.device)
    batch = x, weights, saved, grad_y, grad_norm if order else None
    with internals.no_autocast():
        return _present(passes.backward(kernels, most_kept, *batch, needs_grad))


@layer_backward.register_fake
def _(x: Tensor, *arguments: Any) -> list[Tensor]:
    weights, needs_grad = Weights._make(arguments[:4]), arguments[8]
    grad_x = x.new_empty(x.shape) if needs_grad[0] else None
    return _present([grad_x, *empty_gradients(weights, needs_grad[1:])])


def _save_layer(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.order, ctx.needs_grad, *ctx.settings = inputs[5:]
    pairs = zip(ctx.needs_input_grad, ctx.needs_grad, strict=False)
    if any(required and not marked for required, marked in pairs):
        raise ValueError(
            f"needs_grad is {ctx.needs_grad}; it must list each argument that requires a gradient"
        )
    ctx.save_for_backward(*inputs[:5], output[2])
    ctx.mark_non_differentiable(*output[2 if ctx.order else 1 :])
    ctx.set_materialize_grads(False)


def _layer_backward(
    ctx: Any, grad_y: Tensor | None, grad_norm: Tensor | None, _: Tensor | None
) -> tuple[Tensor | None, ...]:
    needs_grad, order, saved = list(ctx.needs_grad), ctx.order, ctx.saved_tensors
    gradients: list[Tensor | None] = [None] * 5
    if grad_y is not None:
        grad_outputs = grad_y, grad_norm if order else None
        found = iter(layer_backward(*saved, *grad_outputs, order, needs_grad, *ctx.settings))
        gradients = [next(found) if needed else None for needed in needs_grad]
    elif grad_norm is not None and order:
        *_, power, output_scale = ctx.settings
        neurons, weights = reference.PoweredNeurons(power), Weights(*saved[1:5])
        grad_norm = reference.scaled(grad_norm, output_scale)
        gradients[1:] = passes.norm_backward(neurons, weights, order, grad_norm, needs_grad[1:])
    return *gradients, *[None] * 7


layer.register_autograd(_layer_backward, setup_context=_save_layer)


def _checked_weights(*tensors: Tensor | None) -> Weights:
    """Repeat the checks that guard raw pointers, since an operator can be called directly."""
    weights = Weights._make(tensors)
    checks.check_weights(weights, mixed_dtypes=True)
    if weights.hidden_weight.numel() == 0 or weights.output_weight.numel() == 0:
        raise ValueError(
            f"the weights have shapes {tuple(weights.hidden_weight.shape)} and "
            f"{tuple(weights.output_weight.shape)}; for empty weights, call pathnet.functional"
        )
    return checks.contiguous_weights(weights)


def _checked_input(x: Tensor, weights: Weights) -> Tensor:
    checks.check_input(x, weights, mixed_dtypes=True)
    if x.dim() != 2 or len(x) == 0:
        raise ValueError(f"x has shape {tuple(x.shape)}; the operator takes (n, d) with n ≥ 1")
    checks.check_rows(len(x))
    return checks.contiguous(x)


def _checked(name: str, tensor: Tensor, *expected: object) -> Tensor:
    if (found := (tensor.shape, tensor.dtype, tensor.device)) != expected:
        raise ValueError(f"{name} has the shape, dtype and device {found}; expected {expected}")
    return checks.contiguous(tensor)


def _present(gradients: Sequence[Tensor | None]) -> list[Tensor]:
    return [gradient for gradient in gradients if gradient is not None]
