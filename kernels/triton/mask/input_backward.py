"""∂x = s g ⊙ (M (a ⊙ W)), for one output and the output scale s."""

import triton.language as tl
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import input_backward, launch, operand


@launch.Kernel
def input_backward_kernel(
    saved: tl.tensor,
    output_weight: tl.tensor,
    grad_y: tl.tensor,
    hidden_weight: tl.tensor,
    grad_x: tl.tensor,
    partial: tl.tensor,
    n: int,
    d: int,
    m: int,
    ranges: int,
    iterations: int,
    output_scale: float,
    PRECISION: tl.constexpr,
    D_ALIGN: tl.constexpr,
    M_ALIGN: tl.constexpr,
    SAMPLES: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    dtype: tl.constexpr = grad_x.dtype.element_ty
    d, m = ar.multiple_of(d, D_ALIGN), ar.multiple_of(m, M_ALIGN)
    part, sample_block, inputs = input_backward.place(n, d, ranges, SAMPLES, INPUTS)
    samples = sample_block * SAMPLES + tl.arange(0, SAMPLES)
    total = tl.zeros((SAMPLES, INPUTS), tl.float32)
    for iteration in range(
        part * iterations, tl.minimum((part + 1) * iterations, tl.cdiv(m, DEPTH))
    ):
        neurons = iteration * DEPTH + tl.arange(0, DEPTH)
        rows = sample_block * (SAMPLES // 32) + tl.arange(0, SAMPLES // 32)
        present = (rows * 32 < n)[:, None] & (neurons < m)[None, :]
        mask = ar.after_norms(saved, m, tl.int32)
        words = tl.load(mask + ar.offsets(rows, m, neurons), present, 0)
        bits = words[:, None, :] & (1 << tl.arange(0, 32))[None, :, None]
        active = tl.reshape(bits, (SAMPLES, DEPTH)) != 0
        if PRECISION == "split":  # a is in the right operand
            factors = tl.where(active, 1.0, 0.0)
        else:  # M ⊙ a is exact, where a ⊙ W would round
            a = ar.operand_of(tl.load(output_weight + neurons, neurons < m, 0.0), dtype)[None, :]
            factors = tl.where(active, a, 0.0)
        right, readable, part_stride = operand.tile_for_row_sums(
            hidden_weight, neurons, inputs, m, d, PRECISION
        )
        total = ar.add_matmul(total, factors, right, readable, part_stride, dtype, PRECISION, True)
    total *= (output_scale * ar.load(grad_y + samples, samples < n))[:, None]
    input_backward.put(grad_x, partial, total, part, ranges, samples, inputs, n, d)
