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

ASKING_WORK = 2**26
"""The multiply-adds from which a first derivative asks what its pass needs. That can take 70 µs."""


class Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Any, x: Tensor, *tensors: Any) -> tuple[Tensor | None, ...]:
        """The output, the total, and the link of `stored`."""
        y, total, kept = passes.forward(plan.kernels, plan.most_kept, x, Weights(*tensors))
        ctx.plan = plan  # the backward may run on another thread, outside use_backend
        link = stored.link_for(plan, x)
        engine.save(ctx, link, kept, x, *tensors)
        ctx.set_materialize_grads(False)
        # The link and the activity depend on x, W and c, and the norm on W, c and A.
        wanted = plan.request.wanted
        if not wanted[1]:
            sources = (
                (link, wanted[:3]),
                (total, wanted[:3] if plan.request.activity else wanted[1:4]),
            )
            ctx.mark_non_differentiable(*(t for t, on in sources if t is not None and not any(on)))
        return y, total, link

    @staticmethod
    def backward(
        ctx: Any, grad_y: Any, grad_total: Any, grad_link: Any
    ) -> tuple[Tensor | None, ...]:
        (link, *saved), plan = engine.saved(ctx), ctx.plan
        if grad_y is None and grad_total is None and grad_link is None:
            return (None,) * 6
        if grad_y is not None and stored.is_kink(grad_link):
            grad_link = None
        seeds = grad_y, grad_total, grad_link
        if grad_link is not None or torch.is_grad_enabled() or engine.bars_kernels(*seeds):
            ctx.is_differentiated, (kept, x, *tensors) = True, saved
            needed = engine.needed(ctx, saved[1:])
            return None, *_differentiable(plan, kept, link, x, Weights(*tensors), seeds, needed)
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
        if torch.is_grad_enabled():
            wanted = engine.needed(ctx, weights)
        return None, None, *_norm_gradients(ctx.neurons, weights, ctx.order, 1, grad_norm, wanted)


def _used(ctx: Any, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
    """Without x's gradient, or without the weights', if this pass would drop it.

    The weights share one product, and asking about each would cost a small call too much.
    """
    if not wanted[0]:
        return wanted
    asked = ctx.plan.request
    if asked.n * asked.m * (asked.d + 16) < ASKING_WORK and not hasattr(ctx, "is_differentiated"):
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
    link: Tensor | None,
    x: Tensor,
    weights: Weights,
    seeds: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The gradients of x and of each weight, where a route's own backward cannot give them."""
    (grad_y, grad_total, grad_link), order, power = seeds, plan.request.order, plan.request.power
    found: list[Tensor | None] = [None] * 5
    seeds, fused = (
        (grad_y, None if order else grad_total, grad_link),
        not engine.bars_kernels(grad_y),
    )
    if grad_y is not None and fused and plan.route == "mask":
        found = masked.gradients(plan, saved, x, weights, grad_y, wanted)
    elif grad_y is not None and fused and plan.pair_sum:
        sums = pair_sums.Differentiable(plan.pair_sum)
        found = streamed.gradients(sums, power, x, weights, grad_y, wanted)
    elif any(seed is not None for seed in seeds):
        found = stored.gradients(plan, saved, link, x, weights, seeds, wanted)
    if order and grad_total is not None:
        of_norm = _norm_gradients(plan.neurons, weights, order, power, grad_total, wanted[1:])
        found[1:] = engine.added(found[1:], of_norm)
    return found


def _norm_gradients(
    neurons: NeuronKernels,
    weights: Weights,
    order: int,
    power: int,
    grad_norm: Tensor,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    graph, wanted = torch.is_grad_enabled(), [*wanted[:3], False]
    if not any(wanted):
        return [None] * 4
    if not (graph or engine.bars_kernels(grad_norm)):
        with internals.labelled("pathnet::path_norm_backward"):
            return passes.norm_backward(
                neurons, dense_weights(weights), order, dense(grad_norm), wanted
            )
    with torch.enable_grad():
        # An alias keeps the derivatives partial when one weight depends on, or is, another.
        weights = weights.map(lambda w: w.view_as(w))
        norm = reference.path_norm(weights, order, power)
    leaves = [w for w, want in zip(weights, wanted, strict=True) if want and w is not None]
    found = iter(torch.autograd.grad(norm, leaves, grad_norm, graph, graph))
    return [next(found) if want else None for want in wanted]
