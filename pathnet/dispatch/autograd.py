"""The kernels as autograd functions, for eager mode. They only save, call and return."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pathnet.dispatch.checks import PLAIN, dense, dense_each, dense_weights
from pathnet.kernels import internals, passes, reference
from pathnet.kernels.contract import NeuronKernels, Weights, cast


class Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Any, x: Tensor, *tensors: Any) -> tuple[Tensor, Tensor | None]:
        y, total, kept = passes.forward(plan.kernels, plan.most_kept, x, Weights(*tensors))
        ctx.plan = plan  # the backward may run on another thread, outside use_backend
        _save(ctx, kept, x, *tensors)
        ctx.set_materialize_grads(False)
        # The activity depends on x, W and c, and the norm on W, c and A.
        wanted = plan.request.wanted
        if total is not None and not any(wanted[:3] if plan.request.activity else wanted[1:4]):
            ctx.mark_non_differentiable(total)
        return y, total

    @staticmethod
    def backward(ctx: Any, grad_y: Any, grad_total: Any) -> tuple[Tensor | None, ...]:
        saved, plan = _saved(ctx), ctx.plan
        if grad_y is None and grad_total is None:
            return (None,) * 6
        wanted, order = plan.request.wanted, plan.request.order
        if _needs_formula(grad_y, grad_total):
            kept, x, *tensors = saved[0], *map(_alias, saved[1:])
            results = _formula(plan, x, Weights(*tensors), kept)
            return None, *_by_autograd(results, (grad_y, grad_total), (x, *tensors), wanted)
        # A saved-tensor hook may hand back another layout than the forward saw.
        grad_y, grad_total, kept, x, *tensors = dense_each(grad_y, grad_total, *saved)
        weights = Weights(*tensors)
        with internals.labelled("pathnet::layer_backward"):
            if grad_y is None and order:
                found = passes.norm_backward(plan.neurons, weights, order, grad_total, wanted[1:])
                return None, None, *found
            grad_y = x.new_zeros(len(x), plan.request.k) if grad_y is None else grad_y
            batch = x, weights, kept, grad_y, grad_total
            return None, *passes.backward(plan.kernels, plan.most_kept, *batch, wanted)


class PathNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, neurons: NeuronKernels, order: int, *tensors: Tensor | None) -> Tensor:
        ctx.neurons, ctx.order = neurons, order
        _save(ctx, *tensors)
        return neurons.path_norm(Weights._make(tensors), order)

    @staticmethod
    def backward(ctx: Any, grad_norm: Tensor) -> tuple[Tensor | None, ...]:
        weights, wanted = Weights._make(_saved(ctx)), ctx.needs_input_grad[2:]
        if _needs_formula(grad_norm):
            with torch.enable_grad():
                norm = reference.path_norm(weights := weights.map(_alias), ctx.order)
            return None, None, *_by_autograd([norm], [grad_norm], weights, wanted)
        weights, grad_norm = dense_weights(weights), dense(grad_norm)
        with internals.labelled("pathnet::path_norm_backward"):
            found = passes.norm_backward(ctx.neurons, weights, ctx.order, grad_norm, wanted)
        return None, None, *found


def _save(ctx: Any, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(*tensors)
    ctx.kinds = [(t.shape, t.dtype, t.device) for t in tensors if t is not None]


def _saved(ctx: Any) -> Any:
    """Assigning to `.data`, as `Module.to` does, gets past autograd's version check."""
    tensors = ctx.saved_tensors
    if ctx.kinds != [(t.shape, t.dtype, t.device) for t in tensors if t is not None]:
        raise RuntimeError(
            "a weight or the input changed its shape, dtype or device since the forward"
        )
    return tensors


def _needs_formula(*gradients: Tensor | None) -> bool:
    """Whether this backward is itself differentiated, batched or traced."""
    if torch.is_grad_enabled() or internals.is_transformed():
        return True
    for g in gradients:  # a sparse or a batched one has no storage, and a lazy zero no address
        if g is not None and not (type(g) in PLAIN and internals.has_storage(g) and g.data_ptr()):
            return True
    return False


@torch.enable_grad()
def _alias(tensor: Any) -> Any:
    """It keeps the derivatives partial when one argument depends on, or is, another."""
    return None if tensor is None else tensor.view_as(tensor)


@torch.enable_grad()
def _formula(plan: Any, x: Tensor, weights: Weights, kept: Tensor) -> tuple[Tensor, Tensor | None]:
    """The forward's results again, with the same dropout."""
    request, narrow = plan.request, cast(weights, x.dtype)
    hidden = reference.activations(x, narrow, request.power)
    if request.dropout:
        survived = plan.kernels.activations(dense(kept), *hidden.shape) != 0
        hidden = hidden.where(survived, 0) / (1 - request.dropout)
    y = reference.output_of(hidden, narrow)
    if request.order:
        return y, reference.path_norm(weights, request.order, request.power)
    return y, reference.activity_of(hidden) if request.activity else None


def _by_autograd(
    results: Sequence[Tensor | None],
    seeds: Sequence[Tensor | None],
    inputs: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    pairs = zip(results, seeds, strict=True)
    roots = {r: seed for r, seed in pairs if r is not None and seed is not None and r.requires_grad}
    leaves = [t for t, want in zip(inputs, wanted, strict=True) if want and t is not None]
    graph = torch.is_grad_enabled()
    found = iter(
        torch.autograd.grad([*roots], leaves, [*roots.values()], graph, graph, allow_unused=True)
    )
    return [next(found) if want else None for want in wanted]
