"""The parameters' gradients for one output, with G = Mᵀ(g ⊙ x) and h = Mᵀg:

    ∂W = a G     ∂c = a h     ∂a = W·G + c h     (ReLU is homogeneous: no activation is needed)

A program owns a block of neurons and of inputs, and sums over a range of samples. The programs of
one range share out its h. Each leaves one part for `neuron_backward`.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from pathnet.kernels.contract import padded
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import epilogue, launch, neuron_backward
from pathnet.kernels.triton.call import Backward
from pathnet.kernels.triton.operand import Operand, operand

SEED_TILES = launch.Tiles(16, 32, 1, 4, 1)


@launch.kernel("n")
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
def _masked_sums(
    mask: tl.tensor,
    grad_y: tl.tensor,
    neurons: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    stride: tl.tensor,
    n: int,
    m: int,
) -> tuple[tl.tensor, tl.tensor]:
    """Mᵀg and the sum of g, over every `stride`-th word of a range."""
    lanes = tl.arange(0, 32)
    sums, totals = tl.zeros((neurons.shape[0], 32), tl.float32), tl.zeros((32,), tl.float32)
    for word in range(begin, end, stride):
        words = tl.load(mask + tl.cast(word, tl.int64) * m + neurons, neurons < m, 0)
        g = ar.load(grad_y + word * 32 + lanes, word * 32 + lanes < n)
        sums += tl.where((words[:, None] >> lanes[None, :]) & 1 != 0, g[None, :], 0.0)
        totals += g
    return tl.sum(sums, 1), tl.sum(totals)


@launch.kernel("n", "m", "range_words")
def weight_backward_kernel(
    hidden_weight: tl.tensor,
    hidden_bias: tl.tensor,
    output_weight: tl.tensor,
    saved: tl.tensor,
    grad_norm: tl.tensor,
    out: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    scalars: tl.tensor,
    centre: tl.tensor,
    shifts: tl.tensor,
    x: tl.tensor,
    grad_y: tl.tensor,
    seeds: tl.tensor,
    partial: tl.tensor,
    sums: tl.tensor,
    n: int,
    d: int,
    m: int,
    range_words: int,
    x_stride: int,
    x_columns: int,
    RULE: tl.constexpr,
    ORDER: tl.constexpr,
    NEURONS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    all_words, input_blocks = tl.cdiv(n, 32), tl.cdiv(d, INPUTS)
    neuron_block, part = ar.block_of(
        tl.cdiv(m, NEURONS), tl.cdiv(all_words, range_words) * input_blocks
    )
    sample_range, input_block = part // input_blocks, part % input_blocks
    begin = sample_range * range_words
    end = tl.minimum(begin + range_words, all_words)
    neurons = neuron_block * NEURONS + tl.arange(0, NEURONS)
    live, mask = neurons < m, ar.after_norms(saved, m, tl.int32)

    dot = tl.zeros((NEURONS,), tl.float32)
    if x is not None:
        dtype: tl.constexpr = x.dtype.element_ty
        inputs, lanes = input_block * INPUTS + tl.arange(0, INPUTS), tl.arange(0, 32)
        total = tl.zeros((NEURONS, INPUTS), tl.float32)
        for word in range(begin, end):
            samples, row = word * 32 + lanes, tl.cast(word, tl.int64)
            words = tl.load(mask + row * m + neurons, live, 0)[:, None]
            if seeds is None:  # g is in the split right operand
                factors = tl.where((words & (1 << lanes)[None, :]) != 0, 1.0, 0.0)
            else:  # M ⊙ g is exact, where g ⊙ x would round
                bits = tl.load(seeds + row * 64 + lanes)[None, :]
                g = tl.load(seeds + row * 64 + 32 + lanes).to(tl.float32, bitcast=True)
                on, off = ar.rounded(g, dtype), ar.rounded(0 * g, dtype)  # 0 * NaN is NaN
                factors = tl.where((words & bits) != 0, on[None, :], off[None, :])
            right = x + ar.offsets(samples, x_stride, inputs)
            readable = (samples < n)[:, None] & (inputs < x_columns)[None, :]
            total = ar.add_product(
                total, factors, right, readable, x_columns, dtype, seeds is None, True
            )
        if partial is not None:
            epilogue.put_partial(partial, sample_range, total, neurons, inputs, d, m)
        else:
            whole_grad_c = None
            if centre is not None:
                whole_h, _ = _masked_sums(mask, grad_y, neurons, 0, all_words, 1, n, m)
                whole_grad_c = ar.load(output_weight + neurons, live) * whole_h
            dot = epilogue.finish(
                total, whole_grad_c, hidden_weight, hidden_bias, output_weight, saved, grad_norm,
                out, means, squares, scalars, centre, shifts,
                neurons, input_block, d, m, 1, True, RULE, ORDER,
            )  # fmt: skip

    h, sum_of_g = _masked_sums(mask, grad_y, neurons, begin + input_block, end, input_blocks, n, m)
    if hidden_bias is not None:
        dot += ar.load(hidden_bias + neurons, live) * h
    grad_c = ar.load(output_weight + neurons, live) * h
    neuron_backward.put_one_output(sums, part, dot, grad_c, sum_of_g, neurons, m)


def _seeds(grad_y: Tensor) -> Tensor:
    n, words = grad_y.shape[0], SEED_TILES.rows
    seeds = grad_y.new_empty(2 * padded(n, 32), dtype=torch.int32)
    seed_kernel(launch.blocks(n, 32 * words), SEED_TILES, grad_y, seeds, n, WORDS=words)
    return seeds


def weight_backward(call: Backward) -> Tensor:
    """Returns the sums for `neuron_backward`."""
    (n, d), m = call.x.shape, call.weights.hidden_weight.shape[0]
    tile, precision = call.tiling.weight_backward, call.tiling.precision
    product = bool(call.targets.hidden_weight.rule or call.targets.output_weight.rule)
    right = operand(call.x, precision, call.grad_y) if product else Operand(call.x, d, d)
    seeds = _seeds(call.grad_y) if product and precision != "split" else None
    neuron_blocks, input_blocks = launch.blocks(m, tile.rows), launch.blocks(d, tile.columns)
    range_words, ranges = call.sample_ranges(neuron_blocks * input_blocks)
    partial = call.empty_partial(ranges) if product else None
    later_parts = 0 if partial is None else launch.blocks(d, epilogue.TILES.columns)
    sums = neuron_backward.empty_sums(call, ranges * input_blocks + later_parts)
    weight_backward_kernel(
        neuron_blocks * input_blocks * ranges,
        tile,
        *(*call.finishing, right.data if product else None),
        *(call.grad_y, seeds, partial, sums),
        *(n, d, m, range_words, right.row_stride, right.columns),
        RULE=call.targets.hidden_weight.rule,
        ORDER=call.order,
        NEURONS=tile.rows,
        INPUTS=tile.columns,
    )
    if partial is not None:
        epilogue.finish_partial(call, partial, sums, scaled=True)
    return sums
