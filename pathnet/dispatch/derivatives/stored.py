"""The layer's gradients by PyTorch's products, from the activations that the forward saved."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pathnet.dispatch.checks import dense
from pathnet.dispatch.derivatives import engine, kink
from pathnet.kernels import reference
from pathnet.kernels.contract import Weights, cast

Sources = tuple[Tensor, Tensor, Tensor | None]  # x, B and c


def gradients(
    plan: Any,
    saved: Tensor,
    x: Tensor,
    weights: Weights,
    grad_y: Tensor | None,
    grad_activity: Tensor | None,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Those of x and of each weight, where `wanted`. One of the two seeds may be None."""
    weights, power, kept = cast(weights, x.dtype), plan.request.power, 1 - plan.request.dropout
    sources, known = (x, *weights[:2]), _saved_activations(plan, dense(saved), x)
    if known is not None and not engine.bars_kernels(grad_y, grad_activity):
        hidden = _Known.apply(kept, known, *sources)
    else:
        hidden = reference.activations(x, weights)
        hidden = hidden if known is None or kept == 1 else hidden.where(known != 0, 0) / kept
    found: list[Any] = [None] * 5
    if any(wanted[:3]):
        through_y = None if grad_y is None else grad_y @ weights.output_weight
        direct = None if grad_activity is None else grad_activity.to(x.dtype).expand_as(hidden)
        (grad_hidden,) = engine.added([through_y], [direct])
        if power > 1:
            grad_hidden = grad_hidden * (power * reference.raised(hidden, power - 1))
        found[:3] = _through_relu(grad_hidden, hidden, kept, sources, wanted)
    if grad_y is not None:
        found[3] = grad_y.T @ reference.raised(hidden, power) if wanted[3] else None
        found[4] = grad_y.sum(0) if wanted[4] else None
    return found


def _saved_activations(plan: Any, saved: Tensor, x: Tensor) -> Tensor | None:
    """relu(z) after the forward's dropout, if all of it is at hand."""
    n, m = len(x), plan.request.m
    if plan.most_kept is not None and n > plan.most_kept:
        return None
    if plan.route == "dense":
        return plan.kernels.layout.activations(saved, n, m, x.dtype)
    if plan.route == "products" or plan.request.needs_activations:
        return plan.kernels.activations(saved, n, m)
    return None


def _through_relu(
    grad: Any, hidden: Tensor, kept: float, sources: Sources, wanted: Sequence[bool]
) -> list[Tensor | None]:
    x, hidden_weight, _ = sources
    grad = _where_active(grad if kept == 1 else grad / kept, hidden, sources)
    return [
        grad @ hidden_weight if wanted[0] else None,
        grad.T @ x if wanted[1] else None,
        grad.sum(0) if wanted[2] else None,
    ]


def _where_active(grad: Tensor, hidden: Tensor, sources: Sources) -> Tensor:
    if engine.bars_kernels(grad):
        return torch.ops.aten.threshold_backward(grad, hidden, 0)
    return _WhereActive.apply(grad, hidden.detach(), *sources)


class _Known(torch.autograd.Function):
    """The activations as a function of their sources, with no product to compute them."""

    @staticmethod
    def forward(ctx: Any, kept: float, known: Tensor, *sources: Tensor | None) -> Tensor:
        ctx.kept, hidden = kept, known.detach()
        engine.save(ctx, hidden, *sources)
        return hidden

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = engine.saved(ctx)
        wanted = engine.needed(ctx, tensors)[1:]
        return None, None, *_through_relu(grad, tensors[0], ctx.kept, tensors[1:], wanted)


class _WhereActive(torch.autograd.Function):
    """ReLU's backward. PyTorch's own would send an n × m array of zeros through a product."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, hidden: Tensor, *sources: Tensor | None) -> Tensor:
        engine.save(ctx, hidden, *sources)
        return torch.ops.aten.threshold_backward(grad, hidden, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = engine.saved(ctx)
        needs, sources = engine.needed(ctx, [grad, *tensors]), tensors[1:]
        passed = _where_active(grad, tensors[0], sources) if needs[0] else None
        return passed, None, *kink.gradients(sources, needs[2:])
