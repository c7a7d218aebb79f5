"""∂W = (hidden gradient)ᵀ x.

A program owns a block of neurons and of inputs, and sums over a range of samples.
"""

import triton.language as tl
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import epilogue, launch, neuron_backward, operand
from pathnet.kernels.triton.call import Backward, Parts, WeightGrid, weight_grid
from pathnet.kernels.triton.launch import Pointer


@launch.Kernel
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
    partial: tl.tensor,
    x: tl.tensor,
    grad_hidden: tl.tensor,
    sums: tl.tensor,
    n: int,
    d: int,
    m: int,
    k: int,
    range_words: int,
    parts: int,
    output_scale: float,
    PRECISION: tl.constexpr,
    RULE: tl.constexpr,
    ORDER: tl.constexpr,
    D_ALIGN: tl.constexpr,
    M_ALIGN: tl.constexpr,
    NEURONS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    d, m = ar.multiple_of(d, D_ALIGN), ar.multiple_of(m, M_ALIGN)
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
        right, readable, part_stride = operand.tile_for_row_sums(
            x, samples, inputs, n, d, PRECISION
        )
        total = ar.add_matmul(
            total, factors, right, readable, part_stride, x.dtype.element_ty, PRECISION, False
        )
    if partial is not None:
        epilogue.put_partial(partial, sample_range, total, neurons, inputs, d, m)
    else:
        grad_c = None
        if centre is not None:
            grad_c = neuron_backward.bias_sums_of(sums, parts, neurons, m, k, 4)
        epilogue.finish(
            total, grad_c, hidden_weight, hidden_bias, output_weight, saved, grad_norm,
            out, means, squares, scalars, centre, shifts,
            neurons, input_block, d, m, k, output_scale, True, RULE, ORDER,
        )  # fmt: skip


def weight_backward(
    call: Backward, grad_hidden: Pointer | None, x: Pointer, sums: Parts
) -> WeightGrid:
    (n, d, m, k), tiling, grid = call.sizes, call.setup.tiling, weight_grid(call, has_matmul=True)
    config = tiling.weight_backward
    call.launches.add(
        weight_backward_kernel,
        grid.programs,
        config,
        *(*epilogue.pointers(call, grid), x, grad_hidden, sums.data),
        *(n, d, m, k, grid.range_words, sums.number, call.setup.output_scale),
        PRECISION=tiling.precision,
        RULE=call.targets.hidden_weight.rule,
        ORDER=call.setup.order,
        D_ALIGN=launch.alignment(d),
        M_ALIGN=launch.alignment(m),
        NEURONS=config.rows,
        INPUTS=config.columns,
    )
    return grid
