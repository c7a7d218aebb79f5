"""The kernels as registered operators, for torch.compile.

Eager mode uses `autograd`, which costs a third as much for each call. An operator cannot
return None, so a result that was not asked for is an empty tensor.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pathnet.dispatch import checks, planning
from pathnet.kernels import passes
from pathnet.kernels.contract import Route, Weights, empty_gradients, norm_dtype
from pathnet.kernels.planning import plan
from pathnet.kernels.planning.overrides import Choice


def _route(
    x: Tensor,
    weights: Weights,
    order: int,
    wanted: Sequence[bool],
    backend: str,
    route: str,
    tiling: str | None,
    power: int = 1,
) -> tuple[Route, int | None]:
    """The plan that was made while tracing, and the rows that it keeps."""
    (k, m), d = map(int, weights.output_weight.shape), int(x.shape[1])
    dtypes = tuple(None if w is None else w.dtype for w in weights)
    request = planning.any_batch(
        x.device, x.dtype, dtypes, d, k, m, order, tuple(wanted), checks.power_of(power)
    )
    found = plan.make(request, Choice(backend, route, tiling))
    if found.kernels is None:
        raise ValueError("pathnet's operators do not run the formula")
    return found.kernels, found.most_kept


@torch.library.custom_op("pathnet::layer", mutates_args=())
def layer(
    x: Tensor,
    hidden_weight: Tensor,
    hidden_bias: Tensor | None,
    output_weight: Tensor,
    output_bias: Tensor | None,
    order: int,
    wanted: Sequence[bool],
    backend: str,
    route: str,
    tiling: str | None,
    power: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """The (n, k) output, the norm, and what a backward to the `wanted` gradients needs."""
    weights = _checked_weights(hidden_weight, hidden_bias, output_weight, output_bias)
    x = _checked_input(x, weights)
    kernels, most_kept = _route(x, weights, order, wanted, backend, route, tiling, power)
    if any(wanted):
        y, norm, saved = passes.forward(kernels, most_kept, x, weights)
    else:
        (y, norm), saved = kernels.forward(x, weights, None), x.new_empty(0)
    return y, x.new_empty(0) if norm is None else norm, saved


@layer.register_fake
def _(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    weights, (order, wanted, *choice) = Weights._make(arguments[:4]), arguments[4:]
    kernels, most_kept = _route(x, weights, order, wanted, *choice)
    k, m = weights.output_weight.shape
    return (
        x.new_empty(x.shape[0], k),
        x.new_empty((), dtype=norm_dtype(x.dtype)) if order else x.new_empty(0),
        passes.empty_saved(kernels, most_kept, x, m) if any(wanted) else x.new_empty(0),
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
    wanted: Sequence[bool],
    backend: str,
    route: str,
    tiling: str | None,
    power: int = 1,
) -> list[Tensor]:
    """The wanted gradients among those of x and the four weights."""
    weights = _checked_weights(hidden_weight, hidden_bias, output_weight, output_bias)
    x = _checked_input(x, weights)
    kernels, most_kept = _route(x, weights, order, wanted, backend, route, tiling, power)
    like = passes.empty_saved(kernels, most_kept, x.to("meta"), len(hidden_weight))
    saved = _checked("saved", saved, like.shape, like.dtype, x.device)
    grad_y = _checked("grad_y", grad_y, (len(x), len(output_weight)), x.dtype, x.device)
    if grad_norm is not None:
        grad_norm = _checked("grad_norm", grad_norm, (), norm_dtype(x.dtype), x.device)
    batch = x, weights, saved, grad_y, grad_norm if order else None
    return _present(passes.backward(kernels, most_kept, *batch, wanted))


@layer_backward.register_fake
def _(x: Tensor, *arguments: Any) -> list[Tensor]:
    weights, wanted = Weights._make(arguments[:4]), arguments[8]
    grad_x = x.new_empty(x.shape) if wanted[0] else None
    return _present([grad_x, *empty_gradients(weights, wanted[1:])])


def _save_layer(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.order, ctx.wanted, *ctx.choice = inputs[5:]
    if any(need > want for need, want in zip(ctx.needs_input_grad, ctx.wanted, strict=False)):
        raise ValueError("pathnet::layer's `wanted` must list each argument that needs a gradient")
    ctx.save_for_backward(*inputs[:5], output[2])
    ctx.mark_non_differentiable(*output[2 if ctx.order else 1 :])
    ctx.set_materialize_grads(False)


def _layer_backward(
    ctx: Any, grad_y: Tensor | None, grad_norm: Tensor | None, _: Tensor | None
) -> tuple[Tensor | None, ...]:
    wanted, order, grad_norm = list(ctx.wanted), ctx.order, grad_norm if ctx.order else None
    if grad_y is not None:
        found = layer_backward(*ctx.saved_tensors, grad_y, grad_norm, order, wanted, *ctx.choice)
    else:
        wanted[0] = wanted[4] = False
        weights, (backend, _, _, power) = ctx.saved_tensors[1:4], ctx.choice
        found = path_norm_backward(*weights, grad_norm, order, wanted[1:4], backend, power)
    return *_spread(found, wanted), *[None] * 6


layer.register_autograd(_layer_backward, setup_context=_save_layer)


@torch.library.custom_op("pathnet::path_norm", mutates_args=())
def path_norm(
    hidden_weight: Tensor,
    hidden_bias: Tensor | None,
    output_weight: Tensor,
    order: int,
    backend: str | None,
) -> Tensor:
    weights = _checked_weights(hidden_weight, hidden_bias, output_weight, None)
    neurons = plan.for_norm(hidden_weight.device, hidden_weight.dtype, Choice(backend))
    return neurons.path_norm(weights, order)


@path_norm.register_fake
def _(hidden_weight: Tensor, *arguments: Any) -> Tensor:
    return hidden_weight.new_empty((), dtype=norm_dtype(hidden_weight.dtype))


@torch.library.custom_op("pathnet::path_norm_backward", mutates_args=())
def path_norm_backward(
    hidden_weight: Tensor,
    hidden_bias: Tensor | None,
    output_weight: Tensor,
    grad_norm: Tensor,
    order: int,
    wanted: Sequence[bool],
    backend: str | None,
    power: int = 1,
) -> list[Tensor]:
    weights = _checked_weights(hidden_weight, hidden_bias, output_weight, None)
    device, dtype = hidden_weight.device, hidden_weight.dtype
    chosen = plan.for_norm(device, dtype, Choice(backend), checks.power_of(power))
    grad_norm = _checked("grad_norm", grad_norm, (), norm_dtype(dtype), device)
    return _present(passes.norm_backward(chosen, weights, order, grad_norm, wanted))


@path_norm_backward.register_fake
def _(*arguments: Any) -> list[Tensor]:
    weights, wanted = Weights._make([*arguments[:3], None]), arguments[5]
    return _present(empty_gradients(weights, [*wanted, False]))


def _save_norm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.order, ctx.backend = inputs
    ctx.save_for_backward(*tensors)


def _norm_backward(ctx: Any, grad_norm: Tensor) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:3])
    found = path_norm_backward(*ctx.saved_tensors, grad_norm, ctx.order, wanted, ctx.backend)
    return *_spread(found, wanted), None, None


path_norm.register_autograd(_norm_backward, setup_context=_save_norm)


def _checked_weights(*tensors: Tensor | None) -> Weights:
    """An operator can be called directly, so it repeats the checks that guard raw pointers."""
    weights = Weights._make(tensors)
    checks.check_weights(weights, mixed_dtypes=True)
    if weights.hidden_weight.numel() == 0 or weights.output_weight.numel() == 0:
        raise ValueError("pathnet's operators take no empty weights")
    return checks.dense_weights(weights)


def _checked_input(x: Tensor, weights: Weights) -> Tensor:
    checks.check_input(x, weights, mixed_dtypes=True)
    if x.dim() != 2 or len(x) == 0:
        raise ValueError(f"x has shape {tuple(x.shape)}; the operator takes (n, d) with n ≥ 1")
    checks.check_rows(len(x))
    return checks.dense(x)


def _checked(name: str, tensor: Tensor, *expected: object) -> Tensor:
    if (found := (tensor.shape, tensor.dtype, tensor.device)) != expected:
        raise ValueError(f"{name} is {found}; expected {expected}")
    return checks.dense(tensor)


def _present(gradients: Sequence[Tensor | None]) -> list[Tensor]:
    return [gradient for gradient in gradients if gradient is not None]


def _spread(found: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(found)
    return [next(remaining) if want else None for want in wanted]
