"""The derivatives of ReLU's mask, [x Wᵀ + c > 0].

They are zero, but as in PyTorch they stay in the graph at every order, so that `autograd.grad`
finds each weight used. They are NaN where a matmul of zeros with x or W would be.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pathnet.dispatch.derivatives import engine
from pathnet.kernels.contract import norm_dtype
from pathnet.kernels.streamed import resized


def gradients(sources: Sequence[Any], needs_grad: Sequence[bool]) -> Sequence[Tensor | None]:
    """Return the zero gradients of the sources x, W and c, where `needs_grad`.

    x and W may be swapped, and W may hold c as its last column.
    """
    if any(needs_grad) and torch.is_grad_enabled() and not engine.needs_fallback(*sources):
        return _Zeros.apply(needs_grad, *sources)
    return _zeros(needs_grad, *sources)


def _zeros(
    needs_grad: Sequence[bool], x: Tensor, w: Tensor, c: Tensor | None
) -> tuple[Tensor | None, ...]:
    def like(own: Tensor, other: Tensor) -> Tensor:
        sums = resized(other.sum(0, keepdim=True, dtype=norm_dtype(other.dtype)), own.shape[1])
        return (0 * sums).to(own.dtype).expand_as(own)

    return (
        like(x, w) if needs_grad[0] else None,
        like(w, x) if needs_grad[1] else None,
        torch.zeros_like(c) if needs_grad[2] and c is not None else None,
    )


class _Zeros(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, needs_grad: Sequence[bool], *sources: Any) -> tuple[Tensor | None, ...]:
        engine.save(ctx, *sources)
        ctx.set_materialize_grads(False)
        return _zeros(needs_grad, *sources)

    @staticmethod
    @engine.backward
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        sources = engine.saved(ctx)
        return None, *gradients(
            engine.added(sources, grad_outputs), engine.needs_grad(ctx, sources)
        )
