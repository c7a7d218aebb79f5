"""The input's gradient: g ⊙ (M (a ⊙ W)) for one output, and (hidden gradient) W for several.

A program owns a block of samples and of inputs. A small batch has too few such blocks to fill a
card, so the neurons are then cut into ranges, whose results `reduce` adds.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from pathnet.kernels.contract import Weights
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch, tiles
from pathnet.kernels.triton.reduce import reduce
from pathnet.kernels.triton.split import operand

LEAST_STEPS = 8
"""A range of neurons fills the pipeline this many times or more."""


@triton.jit(do_not_specialize=["n", "steps"])
def input_backward_kernel(
    hidden_weight: tl.tensor,
    output_weight: tl.tensor,
    left: tl.tensor,
    grad_y: tl.tensor,
    grad_x: tl.tensor,
    partial: tl.tensor,
    n: int,
    d: int,
    m: int,
    steps: int,
    weight_stride: int,
    weight_columns: int,
    SPLIT: tl.constexpr,
    ONE_OUTPUT: tl.constexpr,
    SAMPLES: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    dtype: tl.constexpr = grad_y.dtype.element_ty
    all_steps, sample_blocks = tl.cdiv(m, DEPTH), tl.cdiv(n, SAMPLES)
    ranges = tl.cdiv(all_steps, steps)
    row_block, input_block = ar.block_of(ranges * sample_blocks, tl.cdiv(d, INPUTS))
    part, sample_block = row_block // sample_blocks, row_block % sample_blocks
    samples = sample_block * SAMPLES + tl.arange(0, SAMPLES)
    inputs = input_block * INPUTS + tl.arange(0, INPUTS)
    live = samples < n

    total = tl.zeros((SAMPLES, INPUTS), tl.float32)
    for step in range(part * steps, tl.minimum((part + 1) * steps, all_steps)):
        neurons = step * DEPTH + tl.arange(0, DEPTH)
        if ONE_OUTPUT:
            rows = sample_block * (SAMPLES // 32) + tl.arange(0, SAMPLES // 32)
            present = (rows * 32 < n)[:, None] & (neurons < m)[None, :]
            words = tl.load(left + ar.offsets(rows, m, neurons), present, 0)
            bits = words[:, None, :] & (1 << tl.arange(0, 32))[None, :, None]
            active = tl.reshape(bits, (SAMPLES, DEPTH)) != 0
            if SPLIT:  # a is in the right operand
                factors = tl.where(active, 1.0, 0.0)
            else:  # M ⊙ a is exact, where a ⊙ W would round
                a = ar.rounded(tl.load(output_weight + neurons, neurons < m, 0.0), dtype)[None, :]
                factors = tl.where(active, a, 0.0)
        else:
            present = live[:, None] & (neurons < m)[None, :]
            factors = tl.load(left + ar.offsets(samples, m, neurons), present, 0.0)
        right = hidden_weight + ar.offsets(neurons, weight_stride, inputs)
        readable = (neurons < m)[:, None] & (inputs < weight_columns)[None, :]
        total = ar.add_product(
            total, factors, right, readable, weight_columns, dtype, SPLIT, ONE_OUTPUT
        )

    if ONE_OUTPUT:
        total *= ar.load(grad_y + samples, live)[:, None]
    at, mask = ar.offsets(samples, d, inputs), live[:, None] & (inputs < d)[None, :]
    if ranges == 1:
        ar.store(grad_x + at, total, mask)
    else:
        tl.store(partial + part.to(tl.int64) * n * d + at, total, mask)


def input_backward(weights: Weights, left: Tensor, grad_y: Tensor, grad_x: Tensor) -> None:
    """`left` is the mask, or the hidden gradient."""
    (n, d), (k, m) = grad_x.shape, weights.output_weight.shape
    tile = tiles.input_backward(grad_x, k)
    right = operand(weights.hidden_weight, weights.output_weight if k == 1 else None, grad_x)
    programs = launch.blocks(n, tile.rows) * launch.blocks(d, tile.columns)
    all_steps = launch.blocks(m, tile.depth)
    most_ranges = max(1, launch.card(grad_x.device).multiprocessors // programs)
    steps = max(LEAST_STEPS, launch.blocks(all_steps, most_ranges))
    ranges = launch.blocks(all_steps, steps)
    partial = grad_x.new_empty((ranges, n * d) if ranges > 1 else 1, dtype=torch.float32)
    launch.launch(
        input_backward_kernel,
        ranges * programs,
        tile,
        *(right.data, weights.output_weight, left, grad_y, grad_x, partial),
        *(n, d, m, steps, right.row_stride, right.columns),
        SPLIT=right.split,
        ONE_OUTPUT=k == 1,
        SAMPLES=tile.rows,
        INPUTS=tile.columns,
        DEPTH=tile.depth,
    )
    if ranges > 1:
        reduce(partial, None, grad_x, None)
