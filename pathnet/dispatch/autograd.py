"""The kernels as autograd functions, for eager mode. They only save, call and return."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pathnet.dispatch import checks
from pathnet.dispatch.derivatives import engine, masked, pair_sums, stored
from pathnet.kernels import internals, passes, reference, streamed
from pathnet.kernels.contract import NeuronKernels, Store, Weights
from pathnet.kernels.planning import plan as planner

ASKING_WORK = 2**26
"""From this many multiply-adds, a backward asks autograd which gradients it may skip.

On a smaller call, asking would take longer than computing them.
"""


class Layer(torch.autograd.Function):
    """The layer on a plan's route, for a contiguous (n, d) x and the four contiguous weights."""

    @staticmethod
    def forward(ctx: Any, call: Any, x: Tensor, *weights: Any) -> tuple[Tensor | None, ...]:
        """Return the output, the total (the norm or the activity), and `stored.link_for`."""
        plan, route, request = call.plan, call.plan.kernels, call.plan.request
        if call.in_chunks:
            y, total, kept = passes.forward(route, plan.most_kept, x, Weights(*weights))
        else:
            kept = route.layout.empty(x, x.shape[0], request.m)
            y, total = route.forward(x, checks.as_weights(weights), kept)
        ctx.call = call  # the backward may run on another thread, outside use_backend
        ctx.kept_shape = kept.shape  # which depends on the values, on the sparse route
        link = stored.link_for(plan, x)
        ctx.save_for_backward(link, kept, x, *weights)
        if not call.saved_metadata:
            call.saved_metadata = engine.metadata((kept, x, *weights))
        ctx.set_materialize_grads(False)
        needs_grad = request.needs_grad
        if not needs_grad[1]:
            # The link and the activity depend on x, W and c, and the norm on W, c and A.
            sources = (
                (link, needs_grad[:3]),
                (total, needs_grad[:3] if request.activity else needs_grad[1:4]),
            )
            ctx.mark_non_differentiable(*(t for t, on in sources if t is not None and not any(on)))
        return y, total, link

    @staticmethod
    @engine.backward
    def backward(
        ctx: Any, grad_y: Any, grad_total: Any, grad_link: Any
    ) -> tuple[Tensor | None, ...]:
        link, *saved = ctx.saved_tensors
        call, tensors = ctx.call, (grad_y, grad_total, *saved)
        guard, needs_copies = call.backward_guards.get(grad_total is None, (None, True))
        is_warm = guard is not None and guard.matches(tensors)
        if not is_warm or grad_link is not None or torch.is_grad_enabled():
            engine.check_unchanged(saved, [ctx.kept_shape, *call.saved_metadata[1:]])
            if grad_y is None and grad_total is None and grad_link is None:
                return (None,) * 6
            if grad_y is not None and stored.is_mask_derivative(grad_link):
                grad_link = None
            is_higher_order = grad_link is not None or torch.is_grad_enabled()
            if is_higher_order or engine.needs_fallback(grad_y, grad_total):
                return None, *_differentiable(ctx, link, saved, (grad_y, grad_total, grad_link))
            # A saved-tensor hook may hand back another layout than the forward saw.
            needs_copies = not checks.are_contiguous(tensors)
            if grad_y is not None:
                guard = internals.TensorGuard(tensors)
                call.backward_guards[grad_total is None] = guard, needs_copies
        if needs_copies or (call.on_gpu and not checks.are_aligned(tensors)):
            grad_y, grad_total, *saved = checks.all_contiguous(*tensors)

        plan, kept, x, weights = call.plan, saved[0], saved[1], checks.as_weights(saved[2:])
        route, request = plan.kernels, plan.request
        needs_grad = request.needs_grad
        if needs_grad[0] and (needs_grad := _gradients_used(ctx)) != request.needs_grad:
            route = planner.variant(plan, {"needs_grad": needs_grad})
        with internals.labelled("pathnet::layer_backward"):
            if grad_y is None and request.order:
                grad_norm = reference.scaled(grad_total, request.output_scale)
                arguments = weights, request.order, grad_norm, needs_grad[1:]
                return None, None, *passes.norm_backward(plan.neurons, *arguments)
            if grad_y is None:
                grad_y = x.new_zeros(len(x), request.k)
            batch = x, weights, kept, grad_y, grad_total
            if call.in_chunks:
                return None, *passes.backward(route, plan.most_kept, *batch, needs_grad)
            gradients: list[Tensor | None] = [None] * 5
            for index, needed in enumerate(needs_grad):
                if needed:
                    gradients[index] = torch.empty_like(saved[index + 1])
            route.backward(*batch, gradients[0], Store(gradients[1:]))
            return None, *gradients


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
    ctx: Any, link: Tensor | None, saved: Sequence[Tensor | None], grad_outputs: Sequence[Any]
) -> list[Tensor | None]:
    """Return the gradients of x and of each weight, where a route's backward cannot give them.

    `grad_outputs` holds the gradients of the output, the total and the link.
    """
    plan, (kept, *inputs) = ctx.call.plan, checks.all_contiguous(*saved)
    request, needs_grad, ctx.is_differentiated = plan.request, engine.needs_grad(ctx, inputs), True
    x, *tensors = map(engine.alias, inputs)
    weights, (grad_y, grad_total, grad_link) = Weights(*tensors), grad_outputs
    grad_y, grad_total = engine.alias(grad_y), engine.alias(grad_total)
    grad_norm, grad_activity = (grad_total, None) if request.order else (None, grad_total)

    # The output bias and the scale are dealt with here, so the functions below never see them.
    grad_output_bias = grad_y.sum(0) if grad_y is not None and needs_grad[4] else None
    needs_grad = [*needs_grad[:4], False]
    if grad_y is not None:
        grad_y = reference.scaled(grad_y, request.output_scale)

    found: list[Tensor | None] = [None] * 5
    on_kernels = grad_y is not None and not engine.needs_fallback(grad_y)
    if on_kernels and plan.route == "mask":
        found = masked.gradients(plan, kept, x, weights, grad_y, needs_grad)
    elif on_kernels and plan.pair_sum:
        sums = pair_sums.Differentiable(plan.pair_sum)
        found = streamed.gradients(sums, request.power, x, weights, grad_y, needs_grad)
    elif grad_y is not None or grad_activity is not None or grad_link is not None:
        grad_outputs = grad_y, grad_activity, grad_link
        found = stored.gradients(plan, kept, link, x, weights, grad_outputs, needs_grad)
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
