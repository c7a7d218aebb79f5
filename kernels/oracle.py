"""Comparing kernels with float64: for `pathnet check`, `tune` and the benchmarks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pathnet.kernels.contract import Weights

KINK = 5e-7
"""A pre-activation under this fraction of its terms' size could get the wrong sign in float32."""


def clear_of_kink_(x: Tensor, weights: Weights, dtype: torch.dtype) -> None:
    """Round x and the hidden weights to `dtype`, and move the few rows that lie on ReLU's kink.

    There the gradient jumps, so that two right results could differ. Zeros stay zeros.
    """
    hidden_weight, hidden_bias, _, _ = weights.map(torch.detach)
    for tensor in (x.detach(), hidden_weight, hidden_bias):
        if tensor is not None:
            tensor.copy_(tensor.to(dtype))
    bias = hidden_weight.new_zeros(len(hidden_weight)) if hidden_bias is None else hidden_bias
    # Move rows on the longer side: each has fewer chances to land on another kink.
    neurons_move = len(hidden_weight) >= len(x)
    moving, fixed = (hidden_weight, x.double()) if neurons_move else (x, hidden_weight.double())
    moving, sizes = moving.detach(), fixed.norm(dim=1)
    generator = torch.Generator(x.device).manual_seed(0)
    for rows in torch.arange(len(moving), device=x.device).split(max(1, 2**22 // len(fixed))):
        for _ in range(50):
            own, offset = moving[rows].double(), bias[rows, None] if neurons_move else bias
            z = own @ fixed.T + offset
            margin = KINK * (own.norm(dim=1, keepdim=True) * sizes + offset.abs())
            if not len(rows := rows[((z != 0) & (z.abs() < margin)).any(1)]):
                break
            noise = own.new_empty(len(rows), own.shape[1]).normal_(1, 1 / 16, generator=generator)
            moving[rows] = (moving[rows] * noise).to(dtype).to(moving.dtype)


def error(found: Tensor, exact: Tensor) -> float:
    """Return the relative error in the Euclidean norm, or NaN if either tensor holds NaN."""
    distance = (found.detach().to(exact) - exact.detach()).norm()
    return float(distance / exact.detach().norm()) if distance else 0.0


def worst_error(found: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """Return the largest `error` of any pair, or NaN if any is NaN."""
    errors = [error(*pair) for pair in zip(found, exact, strict=True)]
    return float(torch.tensor(errors, device="cpu").max())


def agrees(
    found: Sequence[Tensor], eager: Sequence[Tensor], exact: Sequence[Tensor], dtype: torch.dtype
) -> bool:
    """Return whether each error is within 3 times eager PyTorch's, plus a few units of `dtype`.

    In float64 eager PyTorch is also the reference, so the units must cover its own error too.
    """
    units = {torch.float64: 256, torch.float32: 16}.get(dtype, 2) * torch.finfo(dtype).eps
    return all(
        error(ours, right) <= 3 * error(theirs, right) + units
        for ours, theirs, right in zip(found, eager, exact, strict=True)
    )
