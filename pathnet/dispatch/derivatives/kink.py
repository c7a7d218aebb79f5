"""The derivatives of ReLU's mask, [x Bᵀ + c > 0].

They are zero, but as in PyTorch they stay in the graph at every order, so that `autograd.grad`
finds each weight used. They are NaN where a product of zeros with x or B would be.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pathnet.dispatch.derivatives import engine
from pathnet.kernels.contract import norm_dtype
from pathnet.kernels.streamed import resized


def gradients(sources: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Tensor | None]:
    """Those of x, B and c, where `wanted`. x and B may have changed places, or B may end in c."""
    if any(wanted) and torch.is_grad_enabled() and not engine.bars_kernels(*sources):
        return _Zeros.apply(wanted, *sources)
    return _zeros(wanted, *sources)


def _zeros(
    wanted: Sequence[bool], x: Tensor, b: Tensor, c: Tensor | None
) -> tuple[Tensor | None, ...]:
    def like(own: Tensor, other: Tensor) -> Tensor:
        sums = resized(other.sum(0, keepdim=True, dtype=norm_dtype(other.dtype)), own.shape[1])
        return (0 * sums).to(own.dtype).expand_as(own)

    return (
        like(x, b) if wanted[0] else None,
        like(b, x) if wanted[1] else None,
        torch.zeros_like(c) if wanted[2] and c is not None else None,
    )


class _Zeros(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wanted: Sequence[bool], *sources: Any) -> tuple[Tensor | None, ...]:
        engine.save(ctx, *sources)
        ctx.set_materialize_grads(False)
        return _zeros(wanted, *sources)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        sources = engine.saved(ctx)
        return None, *gradients(engine.added(sources, seeds), engine.needed(ctx, sources))
