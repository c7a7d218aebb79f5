"""∂W = (hidden gradient)ᵀ x.

A program owns a block of neurons and of inputs, and sums over a range of samples.
"""

from torch import Tensor

import triton.language as tl
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import epilogue, launch, neuron_backward
from pathnet.kernels.triton.call import Backward
from pathnet.kernels.triton.operand import operand


@launch.kernel("n", "range_words", "parts")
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
    grad_hidden: tl.tensor,
    partial: tl.tensor,
    sums: tl.tensor,
    n: int,
    d: int,
    m: int,
    k: int,
    range_words: int,
    parts: int,
    x_stride: int,
    x_columns: int,
    SPLIT: tl.constexpr,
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
    neurons = neuron_block * NEURONS + tl.arange(0, NEURONS)
    inputs = input_block * INPUTS + tl.arange(0, INPUTS)

    total, begin = tl.zeros((NEURONS, INPUTS), tl.float32), sample_range * range_words
    for word in range(begin, tl.minimum(begin + range_words, all_words)):
        samples = word * 32 + tl.arange(0, 32)
        at = grad_hidden + neurons[:, None] + samples.to(tl.int64)[None, :] * m
        factors = tl.load(at, (neurons < m)[:, None] & (samples < n)[None, :], 0.0)
        right = x + ar.offsets(samples, x_stride, inputs)
        readable = (samples < n)[:, None] & (inputs < x_columns)[None, :]
        total = ar.add_product(
            total, factors, right, readable, x_columns, x.dtype.element_ty, SPLIT, False
        )
    if partial is not None:
        epilogue.put_partial(partial, sample_range, total, neurons, inputs, d, m)
    else:
        grad_c = None
        if centre is not None:
            grad_c = neuron_backward.bias_sums_of(sums, parts, neurons, m, k)
        epilogue.finish(
            total, grad_c, hidden_weight, hidden_bias, output_weight, saved, grad_norm,
            out, means, squares, scalars, centre, shifts,
            neurons, input_block, d, m, k, False, RULE, ORDER,
        )  # fmt: skip


def weight_backward(call: Backward, grad_hidden: Tensor, sums: Tensor | None) -> None:
    (n, d), (k, m) = call.x.shape, call.weights.output_weight.shape
    tile, right = call.tiling.weight_backward, operand(call.x, call.tiling.precision)
    programs = launch.blocks(m, tile.rows) * launch.blocks(d, tile.columns)
    range_words, ranges = call.sample_ranges(programs)
    partial, parts = call.empty_partial(ranges), 0 if sums is None else sums.shape[0]
    weight_backward_kernel(
        programs * ranges,
        tile,
        *(*call.finishing, right.data, grad_hidden, partial, sums),
        *(n, d, m, k, range_words, parts, right.row_stride, right.columns),
        SPLIT=call.tiling.precision == "split",
        RULE=call.targets.hidden_weight.rule,
        ORDER=call.order,
        NEURONS=tile.rows,
        INPUTS=tile.columns,
    )
    if partial is not None:
        epilogue.finish_partial(call, partial, sums, scaled=False)
