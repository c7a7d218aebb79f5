"""The hidden weights' gradient, or their Adam update, with the subgradient added.

One output:  G = Mᵀ(g ⊙ x),  ∂W = a G + p |a| sign(W).
Several:     G = (hidden gradient)ᵀ x,  ∂W = G + p ‖A‖₁ sign(W).

A program owns a block of neurons and of inputs, and sums over all samples. It also writes its
share of W·G and of ‖W‖₁, as (input blocks, 2, m), from which `neuron_backward` gets ∂A.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from pathnet.kernels.contract import Weights, padded
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch, tiles
from pathnet.kernels.triton.path_norm import column_norms
from pathnet.kernels.triton.split import Operand, operand
from pathnet.kernels.triton.update import Targets, put

SEED_TILES = launch.Tiles(16, 32, 1, 4, 1)


@triton.jit(do_not_specialize=["n"])
def seed_kernel(grad_y: tl.tensor, seeds: tl.tensor, n: int, WORDS: tl.constexpr) -> None:
    """For each word of samples, their 32 bits and then their 32 values of g in float32.

    Triton builds a left operand directly in the tensor cores' registers only if all of it derives
    from loads, and it prefetches only loads of four bytes or more. With `tl.arange` for the bits,
    M ⊙ g would pass through shared memory in each step.
    """
    words, lanes = tl.program_id(0) * WORDS + tl.arange(0, WORDS), tl.arange(0, 32)
    samples = words[:, None] * 32 + lanes[None, :]
    to, live = seeds + ar.offsets(words, 64, lanes), (words * 32 < n)[:, None]
    tl.store(to, (1 << lanes)[None, :], live)
    tl.store(to + 32, ar.load(grad_y + samples, samples < n).to(tl.int32, bitcast=True), live)


@triton.jit
def _finish(
    total: tl.tensor,
    scale: tl.tensor,
    pull: tl.tensor,
    hidden_weight: tl.tensor,
    first_target: tl.tensor,
    second_target: tl.tensor,
    scalars: tl.tensor,
    neurons: tl.tensor,
    first_input: tl.tensor,
    d: int,
    m: int,
) -> tuple[tl.tensor, tl.tensor]:
    """Put scale G + pull sign(W), and return the tile's W·G and ‖W‖₁.

    It goes by strips of 32 inputs: a whole tile of weights and moments beside G would spill.
    """
    ROWS: tl.constexpr = total.shape[0]
    HALF: tl.constexpr = total.shape[1] // 2
    if HALF >= 32:
        low, high = tl.split(tl.permute(tl.reshape(total, (ROWS, 2, HALF)), (0, 2, 1)))
        dot, size = _finish(
            low, scale, pull, hidden_weight, first_target, second_target, scalars,
            neurons, first_input, d, m,
        )  # fmt: skip
        later_dot, later_size = _finish(
            high, scale, pull, hidden_weight, first_target, second_target, scalars,
            neurons, first_input + HALF, d, m,
        )  # fmt: skip
        dot, size = dot + later_dot, size + later_size
    else:
        inputs = first_input + tl.arange(0, 2 * HALF)
        at, mask = ar.offsets(neurons, d, inputs), (neurons < m)[:, None] & (inputs < d)[None, :]
        weights = ar.load(hidden_weight + at, mask)
        if first_target is not None:
            gradient = scale[:, None] * total + pull[:, None] * ar.sign(weights)
            put(hidden_weight, first_target, second_target, scalars, 0, at, mask, weights, gradient)
        dot, size = tl.sum(tl.where(mask, weights * total, 0.0), 1), tl.sum(tl.abs(weights), 1)
    return dot, size


@triton.jit(do_not_specialize=["n"])
def weight_backward_kernel(
    hidden_weight: tl.tensor,
    output_weight: tl.tensor,
    x: tl.tensor,
    left: tl.tensor,
    seeds: tl.tensor,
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
) -> None:
    neuron_block, input_block = ar.block_of(tl.cdiv(m, NEURONS), tl.cdiv(d, INPUTS))
    neurons = neuron_block * NEURONS + tl.arange(0, NEURONS)
    inputs = input_block * INPUTS + tl.arange(0, INPUTS)
    lanes = tl.arange(0, 32)
    live = neurons < m

    total = tl.zeros((NEURONS, INPUTS), tl.float32)
    if x is not None:
        dtype: tl.constexpr = x.dtype.element_ty
        for word in range(tl.cdiv(n, 32)):
            samples, row = word * 32 + lanes, tl.cast(word, tl.int64)
            if ONE_OUTPUT:
                words = tl.load(left + row * m + neurons, live, 0)[:, None]
                if SPLIT:  # g is in the right operand
                    factors = tl.where((words & (1 << lanes)[None, :]) != 0, 1.0, 0.0)
                else:  # M ⊙ g is exact, where g ⊙ x would round
                    bits = tl.load(seeds + row * 64 + lanes)[None, :]
                    g = tl.load(seeds + row * 64 + 32 + lanes).to(tl.float32, bitcast=True)
                    on, off = ar.rounded(g, dtype), ar.rounded(0 * g, dtype)  # 0 * NaN is NaN
                    factors = tl.where((words & bits) != 0, on[None, :], off[None, :])
            else:
                at = left + neurons[:, None] + samples.to(tl.int64)[None, :] * m
                factors = tl.load(at, live[:, None] & (samples < n)[None, :], 0.0)
            right = x + ar.offsets(samples, x_stride, inputs)
            readable = (samples < n)[:, None] & (inputs < x_columns)[None, :]
            total = ar.add_product(
                total, factors, right, readable, x_columns, dtype, SPLIT, ONE_OUTPUT
            )

    if ONE_OUTPUT:
        scale = ar.load(output_weight + neurons, live)
        outgoing = tl.abs(scale)
    else:
        scale = tl.full((NEURONS,), 1.0, tl.float32)
        outgoing = column_norms(output_weight, neurons, m, k, ar.OUTPUTS)
    pull = tl.zeros_like(scale)
    if scalars is not None:
        pull = tl.load(scalars) * outgoing
    dot, size = _finish(
        total, scale, pull, hidden_weight, first_target, second_target, scalars,
        neurons, input_block * INPUTS, d, m,
    )  # fmt: skip
    if shares is not None:
        share = shares + input_block.to(tl.int64) * 2 * m + neurons
        if ONE_OUTPUT:
            tl.store(share, dot, live)
        if scalars is not None:
            tl.store(share + m, size, live)


def _seeds(grad_y: Tensor) -> Tensor:
    n, words = len(grad_y), SEED_TILES.rows
    seeds = grad_y.new_empty(2 * padded(n, 32), dtype=torch.int32)
    launch.launch(
        seed_kernel, launch.blocks(n, 32 * words), SEED_TILES, grad_y, seeds, n, WORDS=words
    )
    return seeds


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
    seeds = _seeds(grad_y) if k == 1 and not right.split else None
    tile = tiles.weight_backward(x, m, k, adam=targets.pairs[0][1] is not None)
    input_blocks = launch.blocks(d, tile.columns)
    shares = x.new_empty(input_blocks, 2, m, dtype=torch.float32) if needs_shares else None
    launch.launch(
        weight_backward_kernel,
        launch.blocks(m, tile.rows) * input_blocks,
        tile,
        *(weights.hidden_weight, weights.output_weight, right.data if needs_product else None),
        *(left, seeds, *targets.pairs[0], targets.scalars, shares),
        *(n, d, m, k, right.row_stride, right.columns),
        SPLIT=right.split,
        ONE_OUTPUT=k == 1,
        NEURONS=tile.rows,
        INPUTS=tile.columns,
    )
    return shares
