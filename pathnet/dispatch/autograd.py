"""The kernels as autograd functions, for eager mode. They only save, call and return."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pathnet.dispatch.checks import dense, dense_each, dense_weights
from pathnet.dispatch.derivatives import engine, masked, pair_sums, stored
from pathnet.kernels import internals, passes, reference, streamed
from pathnet.kernels.contract import NeuronKernels, Weights
from pathnet.kernels.planning import plan as planner


class Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Any, x: Tensor, *tensors: Any) -> tuple[Tensor, Tensor | None]:
        y, total, kept = passes.forward(plan.kernels, plan.most_kept, x, Weights(*tensors))
        ctx.plan = plan  # the backward may run on another thread, outside use_backend
        engine.save(ctx, kept, x, *tensors)
        ctx.set_materialize_grads(False)
        # The activity depends on x, W and c, and the norm on W, c and A.
        wanted = plan.request.wanted
        if total is not None and not any(wanted[:3] if plan.request.activity else wanted[1:4]):
            ctx.mark_non_differentiable(total)
        return y, total

    @staticmethod
    def backward(ctx: Any, grad_y: Any, grad_total: Any) -> tuple[Tensor | None, ...]:
        saved, plan = engine.saved(ctx), ctx.plan
        if grad_y is None and grad_total is None:
            return (None,) * 6
        if torch.is_grad_enabled() or engine.bars_kernels(grad_y, grad_total):
            kept, x, *tensors = saved
            needed = engine.needed(ctx, saved[1:])
            return None, *_differentiable(
                plan, kept, x, Weights(*tensors), grad_y, grad_total, needed
            )
        route, wanted = plan.kernels, plan.request.wanted
        if (used := _used(ctx, wanted)) != wanted:
            route, wanted = planner.variant(plan, {"wanted": used}), used
        # A saved-tensor hook may hand back another layout than the forward saw.
        grad_y, grad_total, kept, x, *tensors = dense_each(grad_y, grad_total, *saved)
        weights, order = Weights(*tensors), plan.request.order
        with internals.labelled("pathnet::layer_backward"):
            if grad_y is None and order:
                found = passes.norm_backward(plan.neurons, weights, order, grad_total, wanted[1:])
                return None, None, *found
            grad_y = x.new_zeros(len(x), plan.request.k) if grad_y is None else grad_y
            batch = x, weights, kept, grad_y, grad_total
            return None, *passes.backward(route, plan.most_kept, *batch, wanted)


class PathNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, neurons: NeuronKernels, order: int, *tensors: Tensor | None) -> Tensor:
        ctx.neurons, ctx.order = neurons, order
        engine.save(ctx, *tensors)
        return neurons.path_norm(Weights._make(tensors), order)

    @staticmethod
    def backward(ctx: Any, grad_norm: Tensor) -> tuple[Tensor | None, ...]:
        weights, wanted = Weights._make(engine.saved(ctx)), ctx.needs_input_grad[2:]
        if torch.is_grad_enabled() or engine.bars_kernels(grad_norm):
            needed = engine.needed(ctx, weights)
            return None, None, *_norm_gradients(weights, ctx.order, 1, grad_norm, needed)
        weights, grad_norm = dense_weights(weights), dense(grad_norm)
        with internals.labelled("pathnet::path_norm_backward"):
            found = passes.norm_backward(ctx.neurons, weights, ctx.order, grad_norm, wanted)
        return None, None, *found


def _used(ctx: Any, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
    """Without x's gradient, or without the weights', if this pass would drop it.

    The weights share one product, and asking about each would cost a small call too much.
    """
    if not wanted[0]:
        return wanted
    (of_x, _), *of_weights = ctx.next_functions
    if not internals.is_awaited(of_x):
        return False, *wanted[1:]
    if any(internals.is_awaited(node) for node, _ in of_weights):
        return wanted
    return True, *[False] * 4


def _differentiable(
    plan: Any,
    saved: Tensor,
    x: Tensor,
    weights: Weights,
    grad_y: Tensor | None,
    grad_total: Tensor | None,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The gradients of x and of each weight, for a backward that is differentiated or batched."""
    order, power = plan.request.order, plan.request.power
    found: list[Tensor | None] = [None] * 5
    grad_activity, fused = None if order else grad_total, not engine.bars_kernels(grad_y)
    if grad_y is not None and fused and plan.route == "mask":
        found = masked.gradients(plan, saved, x, weights, grad_y, wanted)
    elif grad_y is not None and fused and plan.pair_sum:
        sums = pair_sums.Differentiable(plan.pair_sum)
        found = streamed.gradients(sums, power, x, weights, grad_y, wanted)
    elif grad_y is not None or grad_activity is not None:
        found = stored.gradients(plan, saved, x, weights, grad_y, grad_activity, wanted)
    if order and grad_total is not None:
        found[1:] = engine.added(
            found[1:], _norm_gradients(weights, order, power, grad_total, wanted[1:])
        )
    return found


def _norm_gradients(
    weights: Weights, order: int, power: int, grad_norm: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    graph, wanted = torch.is_grad_enabled(), [*wanted[:3], False]
    if not any(wanted):
        return [None] * 4
    with torch.enable_grad():
        # An alias keeps the derivatives partial when one weight depends on, or is, another.
        weights = weights.map(lambda w: w.view_as(w))
        norm = reference.path_norm(weights, order, power)
    leaves = [w for w, want in zip(weights, wanted, strict=True) if want and w is not None]
    found = iter(torch.autograd.grad(norm, leaves, grad_norm, graph, graph))
    return [next(found) if want else None for want in wanted]
