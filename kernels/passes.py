"""The forward and backward passes in bounded memory, on any back end.

A mask is always kept whole. Activations are kept up to a budget, and those of the remaining
samples are recomputed by chunks in the backward.
"""

import typing
from collections.abc import Sequence

import torch
from torch import Tensor

from pathnet.kernels.contract import Backend, Weights, empty_gradients, norm_dtype
from pathnet.kernels.products import chunk_rows

KEPT_ACTIVATIONS = 80 * 2**20
"""320 MiB in float32."""


def kept_rows(backend: Backend, n: int, weights: Weights) -> int:
    if backend.layer.saves_mask(weights):
        return n
    most = torch.sym_max(KEPT_ACTIVATIONS // weights.hidden_weight.shape[0], 1)
    return typing.cast(int, torch.sym_min(n, most))  # symbolic under torch.compile


def empty_saved(backend: Backend, x: Tensor, weights: Weights) -> Tensor:
    return backend.layer.empty_saved(x, kept_rows(backend, x.shape[0], weights), weights)


def forward(
    backend: Backend, x: Tensor, weights: Weights, with_norm: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The output, the norm, and what `backward` needs."""
    kept = kept_rows(backend, x.shape[0], weights)
    saved = backend.layer.empty_saved(x, kept, weights)
    if kept == x.shape[0]:
        return *backend.layer.forward(x, weights, saved, with_norm), saved
    head, norm = backend.layer.forward(x[:kept], weights, saved, with_norm)
    tail, _ = backend.layer.forward(x[kept:], weights, None, False)
    return torch.cat([head, tail]), norm, saved


def backward(
    backend: Backend,
    x: Tensor,
    weights: Weights,
    saved: Tensor,
    grad_y: Tensor,
    grad_norm: Tensor | None,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The gradients of x and of each weight, where `wanted`."""
    n, layer = x.shape[0], backend.layer
    grad_x = x.new_empty(x.shape) if wanted[0] else None
    gradients = empty_gradients(weights, wanted[1:])
    kept = kept_rows(backend, n, weights)
    if kept == n:
        layer.backward(x, weights, saved, grad_y, grad_norm, grad_x, gradients)
        return [grad_x, *gradients]

    def backward_rows(rows: slice, saved: Tensor, grad_norm: Tensor | None) -> None:
        grad_rows = None if grad_x is None else grad_x[rows]
        layer.backward(x[rows], weights, saved, grad_y[rows], grad_norm, grad_rows, gradients)

    backward_rows(slice(kept), saved, grad_norm)
    totals = [None if g is None else g.to(norm_dtype(g.dtype), copy=True) for g in gradients]
    chunk = chunk_rows(x, weights.hidden_weight.shape[0])
    for first in range(kept, n, chunk):
        rows = slice(first, first + chunk)
        recomputed = layer.empty_saved(x, len(x[rows]), weights)
        layer.forward(x[rows], weights, recomputed, False)
        backward_rows(rows, recomputed, None)
        del recomputed
        for total, gradient in zip(totals, gradients, strict=True):
            if total is not None and gradient is not None:
                total += gradient
    pairs = zip(totals, gradients, strict=True)
    return [grad_x, *(t if t is None or g is None else t.to(g.dtype) for t, g in pairs)]


def norm_backward(
    backend: Backend, weights: Weights, grad_norm: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The weights' gradients when only the norm was used."""
    gradients = empty_gradients(weights, [*wanted[:3], False])
    backend.neurons.path_norm_backward(weights, grad_norm, gradients, False)
    return gradients
