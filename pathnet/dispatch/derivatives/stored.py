"""The layer's gradients by PyTorch's matmuls, from the activations that the forward saved.

The layer's node has a further output, the link, which stands for relu(z) and takes no memory. The
activations' gradient returns through it, and joins the output's before their matmul with x.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pathnet.dispatch.checks import contiguous
from pathnet.dispatch.derivatives import engine, kink
from pathnet.kernels import internals, reference
from pathnet.kernels.contract import Weights, cast

LINKED_WORK = 2**22
"""Under this many multiply-adds, recomputing the activations is cheaper than making a link."""


def link_for(plan: Any, x: Tensor) -> Tensor | None:
    """Return the link, unless some activations are not kept or a hook might store it in full."""
    if plan.route == "mask" or plan.pair_sum:
        return None
    n, m = plan.request.n, plan.request.m
    if n * m * plan.request.d < LINKED_WORK:
        return None
    if n > (plan.most_kept or n) or internals.has_saved_tensor_hooks():
        return None
    return x.new_empty_strided((n, m), (0, 0))


def is_mask_derivative(grad_link: Tensor | None) -> bool:
    """Return whether this is the zero derivative of ReLU's mask, the only expanded gradient."""
    return grad_link is not None and grad_link.stride() == (0, 0)


def gradients(
    plan: Any,
    saved: Tensor,
    link: Tensor | None,
    x: Tensor,
    weights: Weights,
    grad_outputs: Sequence[Any],
    needs_grad: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradients of x and of each weight but the output bias, at a scale of 1.

    `grad_outputs` holds the gradients of the output, the activity and the link.
    """
    grad_y, grad_activity, grad_link = grad_outputs
    if grad_y is None and grad_activity is None and is_mask_derivative(grad_link):
        return [*kink.gradients([x, *weights[:2]], needs_grad[:3]), None, None]
    weights, power, survival = cast(weights, x.dtype), plan.request.power, 1 - plan.request.dropout
    hidden = _activations(
        plan, saved, None if engine.needs_fallback(*grad_outputs) else link, x, weights
    )
    w, _, a, _ = weights
    found: list[Any] = [None] * 5
    if grad_y is not None and needs_grad[3]:
        found[3] = grad_y.T @ reference.raised(hidden, power)
    if not any(needs_grad[:3]):
        return found

    grad: Any = None if grad_activity is None else grad_activity.to(x.dtype).expand_as(hidden)
    (grad,) = engine.added([grad], [grad_link])
    if grad_y is not None and power == 1:
        grad = grad_y @ a if grad is None else grad.addmm(grad_y, a)
    elif grad_y is not None:
        g, lower = power * grad_y, reference.raised(hidden, power - 1)
        if grad is None and len(a) == 1 and w.shape[1] < len(x) and not any(needs_grad[1:3]):
            return [g * (lower @ (a.T * w)), *found[1:]]  # scale the smaller array
        grad = (g @ a) * lower if grad is None else grad.addcmul(g @ a, lower)
    grad = _where_active(grad if survival == 1 else grad / survival, hidden)
    found[0] = grad @ w if needs_grad[0] else None
    found[1] = grad.T @ x if needs_grad[1] else None
    found[2] = grad.sum(0) if needs_grad[2] else None
    return found


def _activations(
    plan: Any, saved: Tensor, link: Tensor | None, x: Tensor, weights: Weights
) -> Tensor:
    """Return relu(z) after the forward's dropout, as a function of x, W and c."""
    n, m, dropout, saved = len(x), plan.request.m, plan.request.dropout, contiguous(saved)
    if link is None:
        hidden = reference.activations(x, weights)
        if not dropout:
            return hidden
        return hidden.where(plan.kernels.activations(saved, n, m) != 0, 0) / (1 - dropout)
    if plan.route == "dense":
        return _Linked.apply(plan.kernels.layout.activations(saved, n, m, x.dtype), link)
    return _Linked.apply(plan.kernels.activations(saved, n, m), link)


def _where_active(grad: Tensor, hidden: Tensor) -> Tensor:
    if engine.needs_fallback(grad):
        return torch.ops.aten.threshold_backward(grad, hidden, 0)
    return _WhereActive.apply(grad, hidden)


class _Linked(torch.autograd.Function):
    """Returns the values of its first argument, and sends their gradient to the second."""

    @staticmethod
    def forward(ctx: Any, known: Tensor, link: Tensor) -> Tensor:
        return known.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


class _WhereActive(torch.autograd.Function):
    """ReLU's backward. PyTorch's own would send an n × m array of zeros through a matmul."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, hidden: Tensor) -> Tensor:
        engine.save(ctx, hidden)
        return torch.ops.aten.threshold_backward(grad, hidden, 0)

    @staticmethod
    @engine.backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
        (hidden,) = engine.saved(ctx)
        passed = _where_active(grad, hidden) if engine.needs_grad(ctx, [grad])[0] else None
        return passed, hidden.new_zeros(()).expand_as(hidden)
