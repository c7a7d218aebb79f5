"""Derivatives of any order on the mask route, by its own backward kernels.

With the mask M fixed, T = Σᵢⱼ gᵢ Mᵢⱼ aⱼ (xᵢ·bⱼ + cⱼ) is linear in each of g, x, (B, c) and a, and
the layer's gradients are T's. Pairing one of those with its own gradient gives T again, with that
gradient in place of one argument. So each further derivative is a sum of gradients of T.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pathnet.dispatch.checks import dense_each
from pathnet.dispatch.derivatives import engine, kink
from pathnet.kernels import internals, passes
from pathnet.kernels.contract import Plan, Weights
from pathnet.kernels.planning import plan as planner


class Mask(NamedTuple):
    """What the forward saved, and what it came from."""

    saved: Tensor
    x: Tensor
    hidden_weight: Tensor
    hidden_bias: Tensor | None


class Form(NamedTuple):
    """T's arguments."""

    g: Tensor  # (n, 1)
    x: Tensor
    b: Tensor
    c: Tensor | None
    a: Tensor  # (1, m)


def gradients(
    plan: Plan, saved: Tensor, x: Tensor, weights: Weights, grad_y: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Those of x and of each weight, where `wanted`."""
    mask, form = Mask(saved, x, *weights[:2]), Form(grad_y, x, *weights[:3])
    of_x = _gradients_of(plan, mask, form, [False, wanted[0], False, False, False])[1]
    of_weights = _by_shared_sums(plan, mask, form, wanted[1:4]) if any(wanted[1:4]) else [None] * 3
    return [of_x, *of_weights, grad_y.sum(0) if wanted[4] else None]


def _by_shared_sums(
    plan: Plan, mask: Mask, form: Form, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The weights' gradients from Mᵀ(g ⊙ x) and Mᵀg, which autograd then keeps for the next order.

    That order takes one product with the mask where it would take four.
    """
    g, x, b, c, a = form
    unscaled = Form(
        g, x, b.detach(), None if c is None else torch.zeros_like(c), torch.ones_like(a)
    )
    sums: Any = _gradients_of(plan, mask, unscaled, [False, False, True, c is not None, wanted[2]])
    known = sums[4][0].detach() if wanted[2] else None
    scaled, dots = _ScaledAndDots.apply(sums[2], b, a[0], wanted[0], known)
    if dots is not None:
        dots = (dots if c is None else dots + c * sums[3])[None]
    return [scaled, a[0] * sums[3] if wanted[1] else None, dots]


class _ScaledAndDots(torch.autograd.Function):
    """aⱼ Gⱼ, and the bⱼ·Gⱼ that the kernel has found, in fewer passes than autograd would take."""

    @staticmethod
    def forward(
        ctx: Any, sums: Tensor, b: Tensor, a: Tensor, scales: bool, dots: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        engine.save(ctx, sums, b, a)
        ctx.set_materialize_grads(False)
        return a[:, None] * sums if scales else None, None if dots is None else dots.clone()

    @staticmethod
    def backward(ctx: Any, of_scaled: Any, of_dots: Any) -> tuple[Tensor | None, ...]:
        sums, b, a = tensors = engine.saved(ctx)
        needs = engine.needed(ctx, tensors)
        found: list[Any] = [None] * 5
        if of_scaled is not None:
            found[0] = a[:, None] * of_scaled if needs[0] else None
            found[2] = _dots(of_scaled, sums) if needs[2] else None
        if of_dots is not None:
            found[1] = of_dots[:, None] * sums if needs[1] else None
        if of_dots is not None and needs[0]:
            if found[0] is None or engine.bars_kernels(of_dots):
                (found[0],) = engine.added(found[:1], [of_dots[:, None] * b])
            else:
                found[0].addcmul_(of_dots[:, None], b)
        return tuple(found)


def _dots(left: Tensor, right: Tensor) -> Tensor:
    """Row by row, with no array of the products."""
    with internals.no_autocast():
        return torch.bmm(left.to(right.dtype)[:, None], right[:, None].mT)[:, 0, 0]


def _gradients_of(
    plan: Plan, mask: Mask, form: Form, wanted: Sequence[bool]
) -> Sequence[Tensor | None]:
    if not any(wanted):
        return [None] * 5
    if engine.bars_kernels(*form):
        return _by_formula(mask, form, wanted)
    return _Gradients.apply(plan, wanted, *dense_each(*mask, *form))


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, wanted: Sequence[bool], *tensors: Any) -> Any:
        ctx.plan = plan
        engine.save(ctx, *tensors)
        ctx.set_materialize_grads(False)
        with internals.labelled("pathnet::layer_backward"):
            return _by_kernels(plan, tensors[0], Form(*tensors[4:]), wanted)

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> tuple[Tensor | None, ...]:
        tensors = engine.saved(ctx)
        mask, form, needs = Mask(*tensors[:4]), Form(*tensors[4:]), engine.needed(ctx, tensors)
        g, x, b, c, a = seeds
        rows = {"b": torch.zeros_like(form.b) if b is None and c is not None else b, "c": c}
        found: list[Tensor | None] = [None] * 5
        # c goes with x's column of ones, and a change of x has none.
        for changed in ({"g": g}, {"x": x, "c": None}, rows, {"a": a}):
            if any(seed is not None for seed in changed.values()):
                pairs = zip(Form._fields, needs[4:], strict=True)
                wanted = [need and name not in changed for name, need in pairs]
                term = _gradients_of(ctx.plan, mask, form._replace(**changed), wanted)
                found = engine.added(found, term)
        return None, None, None, *kink.gradients(mask[1:], needs[1:4]), *found


def _by_kernels(
    plan: Plan, saved: Tensor, form: Form, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    def backward(g: Tensor, x: Tensor, weights: Weights, *wanted: bool) -> list[Any]:
        dtypes = tuple(None if w is None else w.dtype for w in weights)
        changes = {"d": x.shape[1], "order": 0, "weight_dtypes": dtypes, "wanted": wanted}
        return passes.backward(
            planner.variant(plan, changes), None, x, weights, saved, g, None, wanted
        )

    def slopes(x: Tensor, b: Tensor) -> Tensor:
        """M (a ⊙ b), for any b with a row for each neuron. Of x only the shape counts."""
        return backward(ones, x, Weights(b, None, a, None), True, *[False] * 4)[0]

    g, x, b, c, a = form
    weights = Weights(b, c, a, None)
    if not wanted[0]:
        return None, *backward(g, x, weights, *wanted[1:], False)[:4]
    ones = torch.ones_like(g)
    of_x = slopes(x, b)
    y = (x * of_x).sum(1, keepdim=True)
    if c is not None:
        y += slopes(ones, c[:, None])
    rest = (
        backward(g, x, weights, False, *wanted[2:], False)[1:4] if any(wanted[2:]) else [None] * 3
    )
    return y, g * of_x if wanted[1] else None, *rest


def _by_formula(mask: Mask, form: Form, wanted: Sequence[bool]) -> list[Tensor | None]:
    def preactivations(x: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        return F.linear(x, b.to(x.dtype), None if c is None else c.to(x.dtype))

    g, x, b, c, a = form
    active, a = ~(preactivations(*mask[1:]) <= 0), a.to(x.dtype)
    hidden, grad_hidden = preactivations(x, b, c).where(active, 0), (g * a).where(active, 0)
    return [
        hidden @ a.T if wanted[0] else None,
        grad_hidden @ b.to(x.dtype) if wanted[1] else None,
        grad_hidden.T @ x if wanted[2] else None,
        grad_hidden.sum(0) if wanted[3] else None,
        g.T @ hidden if wanted[4] else None,
    ]
