"""The forward and backward passes in bounded memory, on any route.

A mask is always kept whole. Activations are kept up to a budget, and those of the remaining
samples are recomputed by chunks in the backward.
"""

import typing
from collections.abc import Sequence

import torch
from torch import Tensor

from pathnet.kernels.contract import (
    NeuronKernels,
    Route,
    SavedLayout,
    Store,
    Weights,
    empty_gradients,
    norm_dtype,
)
from pathnet.kernels.products import chunk_rows

KEPT_ACTIVATIONS = 80 * 2**20
"""The most activations that a forward saves: 320 MiB in float32."""


def most_kept_rows(layout: SavedLayout, m: int) -> int | None:
    """Return how many rows of activations to save. A multiple of 16 keeps the rest aligned."""
    return None if layout.is_small else max(KEPT_ACTIVATIONS // m // 16 * 16, 16)


def empty_saved(route: Route, most_kept: int | None, x: Tensor, m: int) -> Tensor:
    rows = x.shape[0] if most_kept is None else torch.sym_min(x.shape[0], most_kept)
    return route.layout.empty(x, typing.cast(int, rows), m)  # symbolic under torch.compile


def forward(
    route: Route, most_kept: int | None, x: Tensor, weights: Weights
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return the output, the total, and what `backward` needs."""
    n, m = x.shape[0], weights.hidden_weight.shape[0]
    if most_kept is None or n <= most_kept:
        saved = route.layout.empty(x, n, m)
        return *route.forward(x, weights, saved), saved
    saved = route.layout.empty(x, most_kept, m)
    head, total = route.forward(x[:most_kept], weights, saved)
    tail, _ = route.forward(x[most_kept:], weights, None)
    return torch.cat([head, tail]), total, saved


def backward(
    route: Route,
    most_kept: int | None,
    x: Tensor,
    weights: Weights,
    saved: Tensor,
    grad_y: Tensor,
    grad_total: Tensor | None,
    needs_grad: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradients of x and of each weight, where `needs_grad`."""
    n, m = x.shape[0], weights.hidden_weight.shape[0]
    grad_x = x.new_empty(x.shape) if needs_grad[0] else None
    gradients = empty_gradients(weights, needs_grad[1:])
    rule = Store(gradients)
    if most_kept is None or n <= most_kept:
        route.backward(x, weights, saved, grad_y, grad_total, grad_x, rule)
        return [grad_x, *gradients]

    def backward_rows(rows: slice, saved: Tensor, grad_total: Tensor | None) -> None:
        grad_rows = None if grad_x is None else grad_x[rows]
        route.backward(x[rows], weights, saved, grad_y[rows], grad_total, grad_rows, rule)

    backward_rows(slice(most_kept), saved, grad_total)
    sums = [None if g is None else g.to(norm_dtype(g.dtype), copy=True) for g in gradients]
    chunk = chunk_rows(x, m)
    for first in range(most_kept, n, chunk):
        rows = slice(first, first + chunk)
        recomputed = route.layout.empty(x, len(x[rows]), m)
        route.forward(x[rows], weights, recomputed)
        backward_rows(rows, recomputed, None)
        del recomputed
        for so_far, gradient in zip(sums, gradients, strict=True):
            if so_far is not None and gradient is not None:
                so_far += gradient
    pairs = zip(sums, gradients, strict=True)
    return [grad_x, *(t if t is None or g is None else t.to(g.dtype) for t, g in pairs)]


def norm_backward(
    neurons: NeuronKernels,
    weights: Weights,
    order: int,
    grad_norm: Tensor,
    needs_grad: Sequence[bool],
) -> list[Tensor | None]:
    """Return the weights' gradients when only the norm was used."""
    gradients = empty_gradients(weights, [*needs_grad[:3], False])
    neurons.path_norm_backward(weights, order, grad_norm, gradients, False)
    return gradients
