"""The kernels as autograd functions, for eager mode. They only save, call and return."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pathnet.dispatch.checks import are_plain, dense, dense_weights, is_transformed
from pathnet.kernels import passes, reference
from pathnet.kernels.contract import NeuronKernels, Weights, cast
from pathnet.kernels.planning.plan import Plan


class Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: Plan, x: Tensor, *tensors: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        assert plan.kernels is not None
        y, norm, kept = passes.forward(plan.kernels, plan.most_kept, x, Weights._make(tensors))
        ctx.plan = plan  # the backward may run on another thread, outside use_backend
        save(ctx, kept, x, *tensors)
        ctx.set_materialize_grads(False)
        if norm is not None and not any(ctx.needs_input_grad[2:5]):
            ctx.mark_non_differentiable(norm)
        return y, norm

    @staticmethod
    def backward(
        ctx: Any, grad_y: Tensor | None, grad_norm: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        kept, x, *tensors = saved(ctx)
        weights, wanted, plan = Weights._make(tensors), ctx.needs_input_grad[1:], ctx.plan
        if grad_y is None and grad_norm is None:
            return (None,) * 6
        if needs_formula(grad_y, grad_norm):
            return None, *_formula_backward(x, weights, plan.order, grad_y, grad_norm, wanted)
        # A saved-tensor hook may hand back another layout than the forward saw.
        weights, grad_norm = dense_weights(weights), None if grad_norm is None else dense(grad_norm)
        if grad_y is not None:
            batch = dense(x), weights, dense(kept), dense(grad_y)
            return None, *passes.backward(plan.kernels, plan.most_kept, *batch, grad_norm, wanted)
        assert grad_norm is not None
        found = passes.norm_backward(plan.neurons, weights, plan.order, grad_norm, wanted[1:])
        return None, None, *found


class PathNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, neurons: NeuronKernels, order: int, *tensors: Tensor | None) -> Tensor:
        ctx.neurons, ctx.order = neurons, order
        save(ctx, *tensors)
        return neurons.path_norm(Weights._make(tensors), order)

    @staticmethod
    def backward(ctx: Any, grad_norm: Tensor) -> tuple[Tensor | None, ...]:
        weights, wanted = Weights._make(saved(ctx)), ctx.needs_input_grad[2:]
        if needs_formula(grad_norm):
            return None, *_formula_backward(
                None, weights, ctx.order, None, grad_norm, [False, *wanted]
            )
        weights, grad_norm = dense_weights(weights), dense(grad_norm)
        return None, None, *passes.norm_backward(ctx.neurons, weights, ctx.order, grad_norm, wanted)


def _kinds(tensors: Sequence[Tensor | None]) -> list[object]:
    return [t if t is None else (t.shape, t.dtype, t.device) for t in tensors]


def save(ctx: Any, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(*tensors)
    ctx.kinds = _kinds(tensors)


def saved(ctx: Any) -> Any:
    """Assigning to `.data`, as `Module.to` does, gets past autograd's version check."""
    tensors = ctx.saved_tensors
    if _kinds(tensors) != ctx.kinds:
        raise RuntimeError(
            "a weight or the input changed its shape, dtype or device since the forward"
        )
    return tensors


def needs_formula(*gradients: Tensor | None) -> bool:
    """Whether this backward is itself differentiated, batched or traced."""
    return (
        torch.is_grad_enabled()
        or is_transformed()
        or not are_plain(*gradients)
        or not all(g is None or (torch._C._has_storage(g) and g.data_ptr()) for g in gradients)
    )


def _formula_backward(
    x: Tensor | None,
    weights: Weights,
    order: int,
    grad_y: Tensor | None,
    grad_norm: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    def roots(x: Tensor, weights: Weights) -> list[tuple[Tensor, Tensor]]:
        found = [] if grad_y is None else [(reference.output(x, cast(weights, x.dtype)), grad_y)]
        return found + (
            [] if grad_norm is None else [(reference.path_norm(weights, order), grad_norm)]
        )

    return by_formula(roots, x, weights, wanted)


def by_formula(
    roots: Callable[[Any, Weights], list[tuple[Tensor, Tensor]]],
    x: Tensor | None,
    weights: Weights,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """Gradients by autograd. `roots` gives each result with its gradient."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep the derivatives partial when one argument depends on, or is, another.
        x, *tensors = (t if t is None else t.view_as(t) for t in (x, *weights))
        weights = Weights._make(tensors)
        outputs, seeds = zip(*(r for r in roots(x, weights) if r[0].requires_grad), strict=True)
    inputs = [t for t, want in zip((x, *weights), wanted, strict=True) if want and t is not None]
    found = iter(
        torch.autograd.grad(outputs, inputs, seeds, create_graph=create_graph, allow_unused=True)
    )
    return tuple(next(found) if want else None for want in wanted)
