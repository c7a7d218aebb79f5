"""∂x = s (hidden gradient) W, for the output scale s."""

import triton.language as tl
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import input_backward, launch, operand


@launch.Kernel
def input_backward_kernel(
    grad_hidden: tl.tensor,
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
        present = (samples < n)[:, None] & (neurons < m)[None, :]
        factors = tl.load(grad_hidden + ar.offsets(samples, m, neurons), present, 0.0)
        right, readable, part_stride = operand.tile_for_row_sums(
            hidden_weight, neurons, inputs, m, d, PRECISION
        )
        total = ar.add_matmul(total, factors, right, readable, part_stride, dtype, PRECISION, False)
    input_backward.put(grad_x, partial, output_scale * total, part, ranges, samples, inputs, n, d)
