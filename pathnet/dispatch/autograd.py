"""The kernels as autograd functions, for eager mode. They only save, call and return."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pathnet.dispatch import checks
from pathnet.dispatch.derivatives import engine, masked, pair_sums, stored
from pathnet.kernels import internals, passes, reference, streamed
from pathnet.kernels.contract import NeuronKernels, Weights
from pathnet.kernels.planning import plan as planner

ASKING_WORK = 2**26
"""From this many multiply-adds, a first derivative asks autograd which gradients its pass uses.

Asking can take 70 µs.
"""


class Layer(torch.autograd.Function):
    """The layer on a plan's route, for a contiguous (n, d) x and the four contiguous weights."""

    @staticmethod
    def forward(ctx: Any, call: Any, x: Tensor, *weights: Any) -> tuple[Tensor | None, ...]:
        """Return the output, the total (the norm or the activity), and the link of `stored`."""
        plan = call.plan
        y, total, kept = passes.forward(plan.kernels, plan.most_kept, x, checks.as_weights(weights))
        ctx.call = call  # the backward may run on another thread, outside use_backend
        link = stored.link_for(plan, x)
        ctx.save_for_backward(link, kept, x, *weights)
        if call.saved_metadata is None:
            call.saved_metadata = engine.metadata((kept, x, *weights))
        ctx.set_materialize_grads(False)
        needs_grad = plan.request.needs_grad
        if not needs_grad[1]:
            # The link and the activity depend on x, W and c, and the norm on W, c and A.
            sources = (
                (link, needs_grad[:3]),
                (total, needs_grad[:3] if plan.request.activity else needs_grad[1:4]),
            )
            ctx.mark_non_differentiable(*(t for t, on in sources if t is not None and not any(on)))
        return y, total, link

    @staticmethod
    @engine.backward
    def backward(
        ctx: Any, grad_y: Any, grad_total: Any, grad_link: Any
    ) -> tuple[Tensor | None, ...]:
        (link, *saved), call = ctx.saved_tensors, ctx.call
        plan, guard = call.plan, call.saved_guard
        if not (guard and guard.matches(saved)) or (call.on_gpu and not checks.are_aligned(saved)):
            saved = _checked_saved(call, saved)
        if grad_y is None and grad_total is None and grad_link is None:
            return (None,) * 6
        if grad_link is not None and grad_y is not None and stored.is_kink(grad_link):
            grad_link = None
        if (
            grad_link is not None
            or torch.is_grad_enabled()
            or engine.needs_fallback(grad_y, grad_total)
        ):
            ctx.is_differentiated, (kept, *inputs) = True, saved
            grad_outputs = grad_y, grad_total, grad_link
            needs_grad = engine.needs_grad(ctx, inputs)
            return None, *_differentiable(plan, kept, link, inputs, grad_outputs, needs_grad)

        route, request = plan.kernels, plan.request
        gradients_used = request.needs_grad
        if gradients_used[0] and (gradients_used := _gradients_used(ctx)) != request.needs_grad:
            route = planner.variant(plan, {"needs_grad": gradients_used})
        grad_y, grad_total = checks.all_contiguous(grad_y, grad_total)
        kept, x, weights = saved[0], saved[1], checks.as_weights(saved[2:])
        with internals.labelled("pathnet::layer_backward"):
            if grad_y is None and request.order:
                grad_norm = reference.scaled(grad_total, request.output_scale)
                arguments = weights, request.order, grad_norm, gradients_used[1:]
                return None, None, *passes.norm_backward(plan.neurons, *arguments)
            if grad_y is None:
                grad_y = x.new_zeros(len(x), request.k)
            batch = x, weights, kept, grad_y, grad_total
            return None, *passes.backward(route, plan.most_kept, *batch, gradients_used)


class PathNorm(torch.autograd.Function):
    """The norm alone, at a power and an output scale of 1, for the four contiguous weights."""

    @staticmethod
    def forward(ctx: Any, neurons: NeuronKernels, order: int, *weights: Tensor | None) -> Tensor:
        ctx.neurons, ctx.order = neurons, order
        engine.save(ctx, *weights)
        return neurons.path_norm(Weights._make(weights), order)

    @staticmethod
    @engine.backward
    def backward(ctx: Any, grad_norm: Tensor) -> tuple[Tensor | None, ...]:
        weights, needs_grad = Weights._make(engine.saved(ctx)), ctx.needs_input_grad[2:]
        if torch.is_grad_enabled():
            needs_grad = engine.needs_grad(ctx, weights)
        gradients = _norm_gradients(ctx.neurons, weights, ctx.order, 1, grad_norm, needs_grad)
        return None, None, *gradients


def _checked_saved(call: Any, saved: list[Any]) -> list[Any]:
    """Return the saved tensors as the kernels need them, and let the call recognise such tensors.

    A saved-tensor hook may hand back another layout than the forward saw.
    """
    engine.check_unchanged(saved, call.saved_metadata)
    saved = checks.all_contiguous(*saved)
    call.saved_guard = internals.TensorGuard(saved)
    return saved


def _gradients_used(ctx: Any) -> tuple[bool, ...]:
    """Return the request's gradients, without x's or without the weights' if this pass drops them.

    The weights share one matmul, and asking about each would cost a small call too much.
    """
    request = ctx.call.plan.request
    is_small = request.n * request.m * (request.d + 16) < ASKING_WORK
    if is_small and not hasattr(ctx, "is_differentiated"):
        return request.needs_grad
    (x_node, _), *weight_edges = ctx.next_functions
    if not internals.is_awaited(x_node):
        return False, *request.needs_grad[1:]
    if any(internals.is_awaited(node) for node, _ in weight_edges):
        return request.needs_grad
    return True, False, False, False, False


def _differentiable(
    plan: Any,
    saved: Tensor,
    link: Tensor | None,
    inputs: Sequence[Tensor | None],
    grad_outputs: Sequence[Any],
    needs_grad: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradients of x and of each weight, where a route's backward cannot give them.

    `grad_outputs` holds the gradients of the output, the total and the link.
    """
    request = plan.request
    x, *tensors = map(engine.alias, inputs)
    weights, (grad_y, grad_total, grad_link) = Weights(*tensors), grad_outputs
    grad_y, grad_total = engine.alias(grad_y), engine.alias(grad_total)
    grad_norm, grad_activity = (grad_total, None) if request.order else (None, grad_total)

    # The output bias and the scale are dealt with here, so that no way below needs to know them.
    grad_output_bias = grad_y.sum(0) if grad_y is not None and needs_grad[4] else None
    needs_grad = [*needs_grad[:4], False]
    if grad_y is not None:
        grad_y = reference.scaled(grad_y, request.output_scale)

    found: list[Tensor | None] = [None] * 5
    on_kernels = grad_y is not None and not engine.needs_fallback(grad_y)
    if on_kernels and plan.route == "mask":
        found = masked.gradients(plan, saved, x, weights, grad_y, needs_grad)
    elif on_kernels and plan.pair_sum:
        sums = pair_sums.Differentiable(plan.pair_sum)
        found = streamed.gradients(sums, request.power, x, weights, grad_y, needs_grad)
    elif grad_y is not None or grad_activity is not None or grad_link is not None:
        grad_outputs = grad_y, grad_activity, grad_link
        found = stored.gradients(plan, saved, link, x, weights, grad_outputs, needs_grad)
    if grad_norm is not None:
        grad_norm = reference.scaled(grad_norm, request.output_scale)
        arguments = weights, request.order, request.power, grad_norm, needs_grad[1:]
        found[1:] = engine.added(found[1:], _norm_gradients(plan.neurons, *arguments))
    return [*map(engine.contiguous_gradient, found[:4]), grad_output_bias]


def _norm_gradients(
    neurons: NeuronKernels,
    weights: Weights,
    order: int,
    power: int,
    grad_norm: Tensor,
    needs_grad: Sequence[bool],
) -> list[Tensor | None]:
    """Return the weights' gradients of the norm at an output scale of 1."""
    create_graph, needs_grad = torch.is_grad_enabled(), [*needs_grad[:3], False]
    if not any(needs_grad):
        return [None] * 4
    if not (create_graph or engine.needs_fallback(grad_norm)):
        weights, grad_norm = checks.contiguous_weights(weights), checks.contiguous(grad_norm)
        with internals.labelled("pathnet::path_norm_backward"):
            return passes.norm_backward(neurons, weights, order, grad_norm, needs_grad)
    with torch.enable_grad():
        # Aliases keep the derivatives partial when one weight depends on another, or is another.
        weights = weights.map(engine.alias)
        norm = reference.path_norm(weights, order, power)
    leaves = [w for w, needed in zip(weights, needs_grad, strict=True) if needed and w is not None]
    found = iter(torch.autograd.grad(norm, leaves, grad_norm, create_graph=create_graph))
    return [next(found) if needed else None for needed in needs_grad]
