"""The hidden weights' gradient, or their Adam update, with the subgradient added.

One output:  G = Mᵀ(g ⊙ x),  ∂W = a G + p |a| sign(W).
Several:     G = (hidden gradient)ᵀ x,  ∂W = G + p ‖A‖₁ sign(W).

A program owns a block of neurons and of inputs, and sums over all samples. It also writes its
share of W·G and of ‖W‖₁, as (input blocks, 2, m), from which `neuron_backward` gets ∂A.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pathnet.kernels.contract import Weights
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch, tiles
from pathnet.kernels.triton.path_norm import column_norms
from pathnet.kernels.triton.split import Operand, operand
from pathnet.kernels.triton.update import Targets, put


@triton.jit
def mask_tile(
    mask: tl.tensor, neurons: tl.tensor, first: int, n: int, m: int, SAMPLES: tl.constexpr
) -> tl.tensor:
    """(neurons, SAMPLES) booleans from sample `first` on. Each word is loaded once."""
    tl.static_assert(SAMPLES == 32 or SAMPLES == 64)
    at = mask + tl.cast(first // 32, tl.int64) * m + neurons
    samples = tl.arange(0, SAMPLES)[None, :]
    words = tl.load(at, neurons < m, 0)[:, None]
    if SAMPLES == 64:
        later = tl.load(at + m, (neurons < m) & (first + 32 < n), 0)
        words = tl.where(samples < 32, words, later[:, None])
    return (words & (1 << (samples % 32))) != 0


@triton.jit(do_not_specialize=["n"])
def weight_backward_kernel(
    hidden_weight: tl.tensor,
    output_weight: tl.tensor,
    x: tl.tensor,
    left: tl.tensor,
    grad_y: tl.tensor,
    first_target: tl.tensor,
    second_target: tl.tensor,
    scalars: tl.tensor,
    shares: tl.tensor,
    n: int,
    d: int,
    m: int,
    k: int,
    x_stride: int,
    x_columns: int,
    SPLIT: tl.constexpr,
    ONE_OUTPUT: tl.constexpr,
    NEURONS: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    dtype: tl.constexpr = grad_y.dtype.element_ty
    neuron_block, input_block = ar.block_of(tl.cdiv(m, NEURONS), tl.cdiv(d, INPUTS))
    neurons = neuron_block * NEURONS + tl.arange(0, NEURONS)
    inputs = input_block * INPUTS + tl.arange(0, INPUTS)
    live = neurons < m

    total = tl.zeros((NEURONS, INPUTS), tl.float32)
    if x is not None:
        for first in range(0, n, DEPTH):
            samples = first + tl.arange(0, DEPTH)
            if not ONE_OUTPUT:
                at = left + neurons[:, None] + samples.to(tl.int64)[None, :] * m
                factors = tl.load(at, live[:, None] & (samples < n)[None, :], 0.0)
            elif SPLIT:  # g is in the right operand
                factors = tl.where(mask_tile(left, neurons, first, n, m, DEPTH), 1.0, 0.0)
            else:  # M ⊙ g is exact, where g ⊙ x would round
                g = ar.load(grad_y + samples, samples < n)[None, :]
                off = ar.rounded(0 * g, dtype)  # NaN if g is not finite, as in PyTorch's ∂a
                active = mask_tile(left, neurons, first, n, m, DEPTH)
                factors = tl.where(active, ar.rounded(g, dtype), off)
            right = x + ar.offsets(samples, x_stride, inputs)
            readable = (samples < n)[:, None] & (inputs < x_columns)[None, :]
            total = ar.add_product(
                total, factors, right, readable, x_columns, dtype, SPLIT, ONE_OUTPUT
            )

    where, real = ar.offsets(neurons, d, inputs), live[:, None] & (inputs < d)[None, :]
    weights = ar.load(hidden_weight + where, real)
    if shares is not None:
        share = shares + input_block.to(tl.int64) * 2 * m + neurons
        if ONE_OUTPUT:
            tl.store(share, tl.sum(tl.where(real, weights * total, 0.0), 1), live)
        if scalars is not None:
            tl.store(share + m, tl.sum(tl.abs(weights), 1), live)
    if first_target is not None:
        if ONE_OUTPUT:
            a = ar.load(output_weight + neurons, live)
            total, outgoing = a[:, None] * total, tl.abs(a)
        else:
            outgoing = column_norms(output_weight, neurons, m, k, ar.OUTPUTS)
        if scalars is not None:
            total += (tl.load(scalars) * outgoing)[:, None] * ar.sign(weights)
        put(hidden_weight, first_target, second_target, scalars, 0, where, real, weights, total)


def weight_backward(
    x: Tensor, weights: Weights, left: Tensor | None, grad_y: Tensor, targets: Targets
) -> Tensor | None:
    """`left` is the mask, or the hidden gradient. Returns the shares, if ∂A needs any."""
    (n, d), (k, m) = x.shape, weights.output_weight.shape
    needs_shares = targets.wanted(2) and (k == 1 or targets.scalars is not None)
    if not (targets.wanted(0) or needs_shares):
        return None
    needs_product = targets.wanted(0) or k == 1
    right = operand(x, grad_y if k == 1 else None, x) if needs_product else Operand(x, d, d, False)
    tile = tiles.weight_backward(x, m, k, adam=targets.pairs[0][1] is not None)
    input_blocks = launch.blocks(d, tile.columns)
    shares = x.new_empty(input_blocks, 2, m, dtype=torch.float32) if needs_shares else None
    launch.launch(
        weight_backward_kernel,
        launch.blocks(m, tile.rows) * input_blocks,
        tile,
        *(weights.hidden_weight, weights.output_weight, right.data if needs_product else None),
        *(left, grad_y, *targets.pairs[0], targets.scalars, shares),
        *(n, d, m, k, right.row_stride, right.columns),
        SPLIT=right.split,
        ONE_OUTPUT=k == 1,
        NEURONS=tile.rows,
        INPUTS=tile.columns,
        DEPTH=tile.depth,
    )
    return shares
