"""Helpers for the backward of an autograd function: its saved tensors and its gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from pathnet.dispatch.checks import PLAIN
from pathnet.kernels import internals

Backward = Callable[..., tuple[Tensor | None, ...]]


def backward(function: Backward) -> Backward:
    """Decorate an autograd function's backward, so that it runs alike wherever it is called.

    Autocast is off, since the forward has chosen the dtypes, and torch.compile does not trace it.
    """

    @internals.never_compiled
    @functools.wraps(function)
    def run(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        if internals.any_autocast():
            with internals.no_autocast():
                gradients = function(ctx, *grad_outputs)
        else:
            gradients = function(ctx, *grad_outputs)
        # Compiled autograd passes a stand-in for the context, and cannot add None to a gradient.
        return gradients if isinstance(ctx, FunctionCtx) else _with_zeros(ctx, gradients)

    return run


def _with_zeros(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """Replace None with zeros, for each argument that requires a gradient."""
    device = next(t.device for t in ctx.saved_tensors if t is not None)
    edges = [edge for edge in ctx.next_functions if edge[0] is not None]
    positions = [index for index, required in enumerate(ctx.needs_input_grad) if required]
    filled = list(gradients)
    for index, edge in zip(positions, edges, strict=True):
        if filled[index] is None:
            shape, dtype = internals.gradient_shape_and_dtype(*edge)
            filled[index] = torch.zeros(shape, dtype=dtype, device=device)
    return tuple(filled)


def save(ctx: Any, *tensors: Tensor | None) -> None:
    """Save tensors for `saved`."""
    ctx.save_for_backward(*tensors)
    ctx.saved_metadata = metadata(tensors)


def metadata(tensors: Sequence[Tensor | None]) -> list[Any]:
    """Return the shapes, dtypes and devices of the tensors, as one flat list."""
    found: list[Any] = []
    for tensor in tensors:
        if tensor is not None:
            found += tensor.shape, tensor.dtype, tensor.device
    return found


def saved(ctx: Any) -> Any:
    """Return the saved tensors, after `check_unchanged`."""
    tensors = ctx.saved_tensors
    check_unchanged(tensors, ctx.saved_metadata)
    return tensors


def check_unchanged(tensors: Sequence[Tensor | None], expected: list[Any]) -> None:
    """Raise unless saved tensors still have the `metadata` that the kernels were planned for.

    Assigning to `.data`, as `Module.to` does, gets past autograd's own version check.
    """
    if metadata(tensors) != expected:
        raise RuntimeError(
            "a weight or the input changed its shape, dtype or device since the forward; "
            "run the backward before you change it, or run the forward again"
        )


def needs_grad(ctx: Any, arguments: Sequence[Tensor | None]) -> list[bool]:
    """Return whether this pass will use each gradient. `arguments` are all that may be tensors.

    `ctx.needs_input_grad` says only whether some pass might use it.
    """
    edges = iter(ctx.next_functions)
    return [t is not None and internals.is_awaited(next(edges)[0]) for t in arguments]


def needs_fallback(*gradients: Tensor | None) -> bool:
    """Return whether this backward is batched or traced, so that it must run in plain PyTorch."""
    if internals.is_transformed():
        return True
    for g in gradients:  # a sparse or a batched one has no storage, and a lazy zero no address
        if g is not None and not (type(g) in PLAIN and internals.has_storage(g) and g.data_ptr()):
            return True
    return False


def alias(tensor: Any) -> Any:
    """Return a view of the tensor, or None for None. Gradients leave the view contiguous.

    A backward builds its graph on such views of its inputs. Whatever slices, transposes and
    expanded zeros the higher orders then use, the user can flatten and edit the results.
    """
    if tensor is None or not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    view = tensor.view_as(tensor)
    view.register_hook(contiguous_gradient)
    return view


def contiguous_gradient(gradient: Tensor | None) -> Tensor | None:
    """Return the gradient with memory of its own in row-major order, copying it only if needed."""
    if gradient is None or gradient.layout != torch.strided:
        return gradient
    is_slice = gradient._base is not None and gradient._base.numel() != gradient.numel()
    if is_slice or not gradient.is_contiguous():
        return gradient.clone(memory_format=torch.contiguous_format)
    return gradient


def added(first: Sequence[Tensor | None], second: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Add two lists of gradients, in which None stands for zero."""
    return [
        a if b is None else b if a is None else a + b for a, b in zip(first, second, strict=True)
    ]
