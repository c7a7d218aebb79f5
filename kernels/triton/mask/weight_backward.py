"""The parameters' gradients for one output, with G = Mᵀ(g ⊙ x) and h = Mᵀg:

    ∂W = a G     ∂c = a h     ∂a = W·G + c h     (ReLU is homogeneous: no activation is needed)

A program owns a block of neurons and of inputs, and sums over a range of samples. The programs of
one range divide its h among them. Each leaves one part for `neuron_backward`.
"""

import triton
import triton.language as tl
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import epilogue, launch, neuron_backward, operand
from pathnet.kernels.triton.call import Backward, Parts, WeightGrid, weight_grid
from pathnet.kernels.triton.mask.samples import Operands, masked_gradients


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
    """Return Mᵀg and the sum of g, over every `stride`-th word of a range."""
    lanes = tl.arange(0, 32)
    sums, totals = tl.zeros((neurons.shape[0], 32), tl.float32), tl.zeros((32,), tl.float32)
    for word in range(begin, end, stride):
        words = tl.load(mask + tl.cast(word, tl.int64) * m + neurons, neurons < m, 0)
        g = ar.load(grad_y + word * 32 + lanes, word * 32 + lanes < n)
        sums += tl.where((words[:, None] >> lanes[None, :]) & 1 != 0, g[None, :], 0.0)
        totals += g
    return tl.sum(sums, 1), tl.sum(totals)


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
    table: tl.tensor,
    grad_y: tl.tensor,
    sums: tl.tensor,
    n: int,
    d: int,
    m: int,
    range_words: int,
    output_scale: float,
    PRECISION: tl.constexpr,
    RULE: tl.constexpr,
    ORDER: tl.constexpr,
    D_ALIGN: tl.constexpr,
    NEURONS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    d = ar.multiple_of(d, D_ALIGN)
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
            if PRECISION == "split":  # g is in the right operand
                factors = tl.where((words & (1 << lanes)[None, :]) != 0, 1.0, 0.0)
            else:
                factors = masked_gradients(table, words, row, dtype)
            right, readable, part_stride = operand.tile_for_row_sums(
                x, samples, inputs, n, d, PRECISION
            )
            total = ar.add_matmul(
                total, factors, right, readable, part_stride, dtype, PRECISION, True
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
                neurons, input_block, d, m, 1, output_scale, False, RULE, ORDER,
            )  # fmt: skip

    h, sum_of_g = _masked_sums(mask, grad_y, neurons, begin + input_block, end, input_blocks, n, m)
    if hidden_bias is not None:
        dot += ar.load(hidden_bias + neurons, live) * h
    output_sums, bias_sums = neuron_backward.part_of(sums, part, m, 1)
    tl.store(output_sums + neurons, dot, live)
    tl.store(bias_sums + neurons, ar.load(output_weight + neurons, live) * h, live)
    tl.store(bias_sums + m, sum_of_g, neuron_block == 0)


def weight_backward(call: Backward, operands: Operands) -> tuple[Parts, WeightGrid]:
    """Add the launch. Return the sums and the grid, for `neuron_backward`."""
    (n, d, m, _), tiling = call.sizes, call.setup.tiling
    config, grid = tiling.weight_backward, weight_grid(call, has_matmul=operands.x is not None)
    sums = neuron_backward.empty_sums(call, grid.ranges * grid.input_blocks)
    call.launches.add(
        weight_backward_kernel,
        grid.programs,
        config,
        *(*epilogue.pointers(call, grid), *operands, call.grad_y, sums.data),
        *(n, d, m, grid.range_words, call.setup.output_scale),
        PRECISION=tiling.precision,
        RULE=call.targets.hidden_weight.rule,
        ORDER=call.setup.order,
        D_ALIGN=launch.alignment(d),
        NEURONS=config.rows,
        INPUTS=config.columns,
    )
    return sums, grid
