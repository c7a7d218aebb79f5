"""Derivatives of any order on the mask route, by its own backward kernels.

With the mask M fixed, T = Σᵢⱼ gᵢ Mᵢⱼ aⱼ (xᵢ·wⱼ + cⱼ) is linear in each of g, x, (W, c) and a, and
the layer's gradients are T's. Pairing one of those with its own gradient gives T again, with that
gradient in place of one argument. So each further derivative is a sum of gradients of T.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pathnet.dispatch.checks import all_contiguous
from pathnet.dispatch.derivatives import engine, kink
from pathnet.kernels import internals, passes
from pathnet.kernels.contract import Plan, Weights
from pathnet.kernels.planning import plan as planner


class Mask(NamedTuple):
    """The mask that the forward saved, and the tensors that it was computed from."""

    saved: Tensor
    x: Tensor
    hidden_weight: Tensor
    hidden_bias: Tensor | None


class Form(NamedTuple):
    """The arguments of T."""

    g: Tensor  # (n, 1)
    x: Tensor
    w: Tensor
    c: Tensor | None
    a: Tensor  # (1, m)


def gradients(
    plan: Plan,
    saved: Tensor,
    x: Tensor,
    weights: Weights,
    grad_y: Tensor,
    needs_grad: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradients of x and of each weight but the output bias, at a scale of 1."""
    mask, form = Mask(saved, x, *weights[:2]), Form(grad_y, x, *weights[:3])
    grad_x = _gradients_of(plan, mask, form, [False, needs_grad[0], False, False, False])[1]
    grad_weights = (
        _by_shared_sums(plan, mask, form, needs_grad[1:4]) if any(needs_grad[1:4]) else [None] * 3
    )
    return [grad_x, *grad_weights, None]


def _by_shared_sums(
    plan: Plan, mask: Mask, form: Form, needs_grad: Sequence[bool]
) -> list[Tensor | None]:
    """Return the weights' gradients from Mᵀ(g ⊙ x) and Mᵀg, which autograd then keeps.

    The next order can then take one matmul with the mask, where it would take four.
    """
    g, x, w, c, a = form
    unscaled = Form(
        g, x, w.detach(), None if c is None else torch.zeros_like(c), torch.ones_like(a)
    )
    sums: Any = _gradients_of(
        plan, mask, unscaled, [False, False, True, c is not None, needs_grad[2]]
    )
    known = sums[4][0].detach() if needs_grad[2] else None
    scaled, dots = _ScaledAndDots.apply(sums[2], w, a[0], needs_grad[0], known)
    if dots is not None:
        dots = (dots if c is None else dots + c * sums[3])[None]
    return [scaled, a[0] * sums[3] if needs_grad[1] else None, dots]


class _ScaledAndDots(torch.autograd.Function):
    """The rows aⱼ Gⱼ and the dot products wⱼ·Gⱼ, in fewer passes than autograd would take.

    G is `sums`. The kernel has already computed the dot products, which come in as `dots`.
    """

    @staticmethod
    def forward(
        ctx: Any, sums: Tensor, w: Tensor, a: Tensor, scales: bool, dots: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        engine.save(ctx, sums, w, a)
        ctx.set_materialize_grads(False)
        return a[:, None] * sums if scales else None, None if dots is None else dots.clone()

    @staticmethod
    @engine.backward
    def backward(ctx: Any, grad_scaled: Any, grad_dots: Any) -> tuple[Tensor | None, ...]:
        sums, w, a = tensors = engine.saved(ctx)
        needs = engine.needs_grad(ctx, tensors)
        found: list[Any] = [None] * 5
        if grad_scaled is not None:
            found[0] = a[:, None] * grad_scaled if needs[0] else None
            found[2] = _dots(grad_scaled, sums) if needs[2] else None
        if grad_dots is not None:
            found[1] = grad_dots[:, None] * sums if needs[1] else None
        if grad_dots is not None and needs[0]:
            if found[0] is None or engine.needs_fallback(grad_dots):
                (found[0],) = engine.added(found[:1], [grad_dots[:, None] * w])
            else:
                found[0].addcmul_(grad_dots[:, None], w)
        return tuple(found)


def _dots(left: Tensor, right: Tensor) -> Tensor:
    """Return the rows' dot products, without storing the elementwise product."""
    return torch.bmm(left.to(right.dtype)[:, None], right[:, None].mT)[:, 0, 0]


def _gradients_of(
    plan: Plan, mask: Mask, form: Form, needs_grad: Sequence[bool]
) -> Sequence[Tensor | None]:
    if not any(needs_grad):
        return [None] * 5
    if engine.needs_fallback(*form):
        return _by_fallback(mask, form, needs_grad)
    return _Gradients.apply(plan, needs_grad, *all_contiguous(*mask, *form))


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, needs_grad: Sequence[bool], *tensors: Any) -> Any:
        ctx.plan = plan
        engine.save(ctx, *tensors)
        ctx.set_materialize_grads(False)
        with internals.labelled("pathnet::layer_backward"):
            return _by_kernels(plan, tensors[0], Form(*tensors[4:]), needs_grad)

    @staticmethod
    @engine.backward
    def backward(ctx: Any, *grad_outputs: Any) -> tuple[Tensor | None, ...]:
        tensors = engine.saved(ctx)
        mask, form, needs = Mask(*tensors[:4]), Form(*tensors[4:]), engine.needs_grad(ctx, tensors)
        g, x, w, c, a = grad_outputs
        rows = {"w": torch.zeros_like(form.w) if w is None and c is not None else w, "c": c}
        found: list[Tensor | None] = [None] * 5
        # c multiplies x's column of ones, which a change of x lacks.
        for changed in ({"g": g}, {"x": x, "c": None}, rows, {"a": a}):
            if any(value is not None for value in changed.values()):
                pairs = zip(Form._fields, needs[4:], strict=True)
                needs_grad = [need and name not in changed for name, need in pairs]
                term = _gradients_of(ctx.plan, mask, form._replace(**changed), needs_grad)
                found = engine.added(found, term)
        return None, None, None, *kink.gradients(mask[1:], needs[1:4]), *found


def _by_kernels(
    plan: Plan, saved: Tensor, form: Form, needs_grad: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    def backward(g: Tensor, x: Tensor, weights: Weights, *needs_grad: bool) -> list[Any]:
        dtypes = tuple(None if w is None else w.dtype for w in weights)
        changes = {"d": x.shape[1], "weight_dtypes": dtypes, "needs_grad": needs_grad}
        changes |= {"order": 0, "output_scale": 1.0}
        return passes.backward(
            planner.variant(plan, changes), None, x, weights, saved, g, None, needs_grad
        )

    def masked_sum(x: Tensor, w: Tensor) -> Tensor:
        """Return M (a ⊙ w), for any w with a row for each neuron. Only x's shape is used."""
        return backward(ones, x, Weights(w, None, a, None), True, *[False] * 4)[0]

    g, x, w, c, a = form
    weights = Weights(w, c, a, None)
    if not needs_grad[0]:
        return None, *backward(g, x, weights, *needs_grad[1:], False)[:4]
    ones = torch.ones_like(g)
    grad_x = masked_sum(x, w)
    y = (x * grad_x).sum(1, keepdim=True)
    if c is not None:
        y += masked_sum(ones, c[:, None])
    rest = (
        backward(g, x, weights, False, *needs_grad[2:], False)[1:4]
        if any(needs_grad[2:])
        else [None] * 3
    )
    return y, g * grad_x if needs_grad[1] else None, *rest


def _by_fallback(mask: Mask, form: Form, needs_grad: Sequence[bool]) -> list[Tensor | None]:
    def preactivations(x: Tensor, w: Tensor, c: Tensor | None) -> Tensor:
        return F.linear(x, w.to(x.dtype), None if c is None else c.to(x.dtype))

    g, x, w, c, a = form
    active, a = ~(preactivations(*mask[1:]) <= 0), a.to(x.dtype)
    hidden, grad_hidden = preactivations(x, w, c).where(active, 0), (g * a).where(active, 0)
    return [
        hidden @ a.T if needs_grad[0] else None,
        grad_hidden @ w.to(x.dtype) if needs_grad[1] else None,
        grad_hidden.T @ x if needs_grad[2] else None,
        grad_hidden.sum(0) if needs_grad[3] else None,
        g.T @ hidden if needs_grad[4] else None,
    ]
