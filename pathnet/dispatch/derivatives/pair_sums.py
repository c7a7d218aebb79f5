"""A `PairSum` under autograd. Each of its gradients is another, so every order runs on one kernel.

For S(p; L₀…Lₛ; R₀…Rₛ; V) and the result's gradient G:

    ∂V  = S(p; R…; L…; G)
    ∂L₀ = p S(p − 1; L…, G; R…, V; R₀), and zero at p = 0
    ∂Lₜ = S(p; the other L, G; the other R, V; Rₜ)

Each R has the same with the sides swapped.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pathnet.dispatch.checks import all_contiguous
from pathnet.dispatch.derivatives import engine, kink
from pathnet.kernels import internals, reference, streamed
from pathnet.kernels.contract import PairSum


class Differentiable(NamedTuple):
    """A kernel's `PairSum`, made differentiable."""

    kernel: PairSum

    def __call__(
        self, power: int, lefts: Sequence[Tensor], rights: Sequence[Tensor], values: Tensor
    ) -> Tensor:
        return _Sum.apply(self.kernel, power, *all_contiguous(values, *lefts, *rights))


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: PairSum, power: int, values: Tensor, *operands: Tensor) -> Tensor:
        ctx.kernel, ctx.power, count = kernel, power, len(operands) // 2
        engine.save(ctx, values, *operands)
        with internals.labelled("pathnet::pair_sum"):
            return streamed.Padding(kernel)(power, operands[:count], operands[count:], values)

    @staticmethod
    @engine.backward
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, *operands = tensors = engine.saved(ctx)
        needs_values, *needs = engine.needs_grad(ctx, tensors)
        power, count = ctx.power, len(operands) // 2
        sums: PairSum = Differentiable(ctx.kernel)
        if engine.needs_fallback(grad):
            sums = streamed.Padding(reference.pair_sum)
        lefts, rights = [*operands[:count], grad], [*operands[count:], values]
        found = [sums(power, rights[:-1], lefts[:-1], grad) if needs_values else None]
        for index, need in enumerate(needs):
            ours, theirs = (lefts, rights) if index < count else (rights, lefts)
            found.append(_gradient(sums, power, ours, theirs, index % count) if need else None)
        return None, None, *found


def _gradient(
    sums: PairSum, power: int, ours: list[Tensor], theirs: list[Tensor], factor: int
) -> Tensor | None:
    """Return the gradient of ours[factor]. The last factor pairs G with V."""
    if factor:
        others = ([*side[:factor], *side[factor + 1 :]] for side in (ours, theirs))
        return streamed.folded(sums, power, next(others), next(others), theirs[factor])
    if power == 0:
        return kink.gradients([ours[0], theirs[0], None], [True, False, False])[0]
    values = streamed.resized(theirs[0], ours[0].shape[1])
    found = streamed.folded(sums, power - 1, ours, theirs, values)
    return found * power if power > 1 else found
