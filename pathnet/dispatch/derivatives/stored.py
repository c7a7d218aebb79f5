"""The layer's gradients by PyTorch's products, from the activations that the forward saved.

The layer's node has a further output, the link, which stands for relu(z) and takes no memory. The
activations' gradient returns through it, and joins the output's before their product with x.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pathnet.dispatch.checks import dense
from pathnet.dispatch.derivatives import engine, kink
from pathnet.kernels import internals, reference
from pathnet.kernels.contract import Weights, cast

LINKED_WORK = 2**22
"""Under this many multiply-adds, the link would cost each call more than recomputing costs some."""


def link_for(plan: Any, x: Tensor) -> Tensor | None:
    """None if the activations are not all kept, or if a hook might store the link at full size."""
    n, m = plan.request.n, plan.request.m
    if plan.route == "mask" or plan.pair_sum or n * m * plan.request.d < LINKED_WORK:
        return None
    if n > (plan.most_kept or n) or internals.has_saved_tensor_hooks():
        return None
    return x.new_empty_strided((n, m), (0, 0))


def is_kink(grad_link: Tensor | None) -> bool:
    """Whether only the zero derivative of ReLU's mask has come back. No other is expanded."""
    return grad_link is not None and grad_link.stride() == (0, 0)


def gradients(
    plan: Any,
    saved: Tensor,
    link: Tensor | None,
    x: Tensor,
    weights: Weights,
    seeds: Sequence[Any],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Those of x and of each weight, where `wanted`. The seeds are y's, activity's and link's."""
    grad_y, grad_activity, grad_link = seeds
    if grad_y is None and grad_activity is None and is_kink(grad_link):
        return [*kink.gradients([x, *weights[:2]], wanted[:3]), None, None]
    weights, power, kept = cast(weights, x.dtype), plan.request.power, 1 - plan.request.dropout
    hidden = _activations(plan, saved, None if engine.bars_kernels(*seeds) else link, x, weights)
    b, _, a, _ = weights
    found: list[Any] = [None] * 5
    if grad_y is not None:
        found[3] = grad_y.T @ reference.raised(hidden, power) if wanted[3] else None
        found[4] = grad_y.sum(0) if wanted[4] else None
    if not any(wanted[:3]):
        return found

    grad: Any = None if grad_activity is None else grad_activity.to(x.dtype).expand_as(hidden)
    (grad,) = engine.added([grad], [grad_link])
    if grad_y is not None and power == 1:
        grad = grad_y @ a if grad is None else grad.addmm(grad_y, a)
    elif grad_y is not None:
        g, lower = power * grad_y, reference.raised(hidden, power - 1)
        if grad is None and len(a) == 1 and b.shape[1] < len(x) and not any(wanted[1:3]):
            return [g * (lower @ (a.T * b)), *found[1:]]  # which scales the smaller array
        grad = (g @ a) * lower if grad is None else grad.addcmul(g @ a, lower)
    grad = _where_active(grad if kept == 1 else grad / kept, hidden)
    found[0] = grad @ b if wanted[0] else None
    found[1] = grad.T @ x if wanted[1] else None
    found[2] = grad.sum(0) if wanted[2] else None
    return found


def _activations(
    plan: Any, saved: Tensor, link: Tensor | None, x: Tensor, weights: Weights
) -> Tensor:
    """relu(z) after the forward's dropout, as a function of x, B and c."""
    n, m, dropout, saved = len(x), plan.request.m, plan.request.dropout, dense(saved)
    if link is None:
        hidden = reference.activations(x, weights)
        if not dropout:
            return hidden
        return hidden.where(plan.kernels.activations(saved, n, m) != 0, 0) / (1 - dropout)
    if plan.route == "dense":
        return _Linked.apply(plan.kernels.layout.activations(saved, n, m, x.dtype), link)
    return _Linked.apply(plan.kernels.activations(saved, n, m), link)


def _where_active(grad: Tensor, hidden: Tensor) -> Tensor:
    if engine.bars_kernels(grad):
        return torch.ops.aten.threshold_backward(grad, hidden, 0)
    return _WhereActive.apply(grad, hidden)


class _Linked(torch.autograd.Function):
    """The values of its first argument, whose gradient goes to the second."""

    @staticmethod
    def forward(ctx: Any, known: Tensor, link: Tensor) -> Tensor:
        return known.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


class _WhereActive(torch.autograd.Function):
    """ReLU's backward. PyTorch's own would send an n × m array of zeros through a product."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, hidden: Tensor) -> Tensor:
        engine.save(ctx, hidden)
        return torch.ops.aten.threshold_backward(grad, hidden, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
        (hidden,) = engine.saved(ctx)
        passed = _where_active(grad, hidden) if engine.needed(ctx, [grad])[0] else None
        return passed, hidden.new_zeros(()).expand_as(hidden)
