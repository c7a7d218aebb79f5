"""The kernels as registered operators, for torch.compile.

Eager mode uses `pathnet.autograd`, which costs a third as much for each call. An operator cannot
return None, so a result that was not asked for is an empty tensor.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pathnet import checks
from pathnet.kernels import dispatch, passes
from pathnet.kernels.contract import Weights, empty_gradients, norm_dtype


@torch.library.custom_op("pathnet::layer", mutates_args=())
def layer(
    x: Tensor,
    hidden_weight: Tensor,
    hidden_bias: Tensor | None,
    output_weight: Tensor,
    output_bias: Tensor | None,
    with_norm: bool,
    save: bool,
    backend: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The (n, k) output, the norm, and what the backward needs."""
    weights = _checked_weights(hidden_weight, hidden_bias, output_weight, output_bias)
    x = _checked_input(x, weights)
    chosen = dispatch.for_any_batch(x, weights, backend)
    if save:
        y, norm, saved = passes.forward(chosen, x, weights, with_norm)
    else:
        (y, norm), saved = chosen.layer.forward(x, weights, None, with_norm), x.new_empty(0)
    return y, x.new_empty(0) if norm is None else norm, saved


@layer.register_fake
def _(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    weights, (with_norm, save, backend) = Weights._make(arguments[:4]), arguments[4:]
    chosen = dispatch.for_any_batch(x, weights, backend)
    return (
        x.new_empty(x.shape[0], weights.output_weight.shape[0]),
        x.new_empty((), dtype=norm_dtype(x.dtype)) if with_norm else x.new_empty(0),
        passes.empty_saved(chosen, x, weights) if save else x.new_empty(0),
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
    wanted: Sequence[bool],
    backend: str | None,
) -> list[Tensor]:
    """The wanted gradients among those of x and the four weights."""
    weights = _checked_weights(hidden_weight, hidden_bias, output_weight, output_bias)
    x = _checked_input(x, weights)
    chosen = dispatch.for_any_batch(x, weights, backend)
    like = passes.empty_saved(chosen, x.to("meta"), weights)
    saved = _checked("saved", saved, like.shape, like.dtype, x.device)
    grad_y = _checked("grad_y", grad_y, (len(x), len(output_weight)), x.dtype, x.device)
    if grad_norm is not None:
        grad_norm = _checked("grad_norm", grad_norm, (), norm_dtype(x.dtype), x.device)
    return _present(passes.backward(chosen, x, weights, saved, grad_y, grad_norm, wanted))


@layer_backward.register_fake
def _(x: Tensor, *arguments: Any) -> list[Tensor]:
    weights, wanted = Weights._make(arguments[:4]), arguments[-2]
    grad_x = x.new_empty(x.shape) if wanted[0] else None
    return _present([grad_x, *empty_gradients(weights, wanted[1:])])


def _save_layer(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.with_norm, save, ctx.backend = inputs
    if not save:
        raise ValueError("pathnet::layer needs save=True when its arguments require gradients")
    ctx.save_for_backward(*tensors, output[2])
    ctx.mark_non_differentiable(*output[2 if ctx.with_norm else 1 :])
    ctx.set_materialize_grads(False)


def _layer_backward(
    ctx: Any, grad_y: Tensor | None, grad_norm: Tensor | None, _: Tensor | None
) -> tuple[Tensor | None, ...]:
    wanted, grad_norm = list(ctx.needs_input_grad[:5]), grad_norm if ctx.with_norm else None
    if grad_y is not None:
        found = layer_backward(*ctx.saved_tensors, grad_y, grad_norm, wanted, ctx.backend)
    else:
        wanted[0] = wanted[4] = False
        found = path_norm_backward(*ctx.saved_tensors[1:4], grad_norm, wanted[1:4], ctx.backend)
    return *_spread(found, wanted), None, None, None


layer.register_autograd(_layer_backward, setup_context=_save_layer)


@torch.library.custom_op("pathnet::path_norm", mutates_args=())
def path_norm(
    hidden_weight: Tensor, hidden_bias: Tensor | None, output_weight: Tensor, backend: str | None
) -> Tensor:
    weights = _checked_weights(hidden_weight, hidden_bias, output_weight, None)
    return dispatch.for_weights(weights, backend).neurons.path_norm(weights)


@path_norm.register_fake
def _(hidden_weight: Tensor, *arguments: Any) -> Tensor:
    return hidden_weight.new_empty((), dtype=norm_dtype(hidden_weight.dtype))


@torch.library.custom_op("pathnet::path_norm_backward", mutates_args=())
def path_norm_backward(
    hidden_weight: Tensor,
    hidden_bias: Tensor | None,
    output_weight: Tensor,
    grad_norm: Tensor,
    wanted: Sequence[bool],
    backend: str | None,
) -> list[Tensor]:
    weights = _checked_weights(hidden_weight, hidden_bias, output_weight, None)
    chosen, dtype = dispatch.for_weights(weights, backend), norm_dtype(hidden_weight.dtype)
    grad_norm = _checked("grad_norm", grad_norm, (), dtype, hidden_weight.device)
    return _present(passes.norm_backward(chosen, weights, grad_norm, wanted))


@path_norm_backward.register_fake
def _(*arguments: Any) -> list[Tensor]:
    weights, wanted = Weights._make([*arguments[:3], None]), arguments[4]
    return _present(empty_gradients(weights, [*wanted, False]))


def _save_norm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.backend = inputs
    ctx.save_for_backward(*tensors)


def _norm_backward(ctx: Any, grad_norm: Tensor) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:3])
    found = path_norm_backward(*ctx.saved_tensors, grad_norm, wanted, ctx.backend)
    return *_spread(found, wanted), None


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
