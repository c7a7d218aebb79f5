"""∂x = (hidden gradient) W."""

import triton.language as tl
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import input_backward, launch


@launch.kernel("n", "ranges", "steps")
def input_backward_kernel(
    grad_hidden: tl.tensor,
    hidden_weight: tl.tensor,
    grad_x: tl.tensor,
    partial: tl.tensor,
    n: int,
    d: int,
    m: int,
    ranges: int,
    steps: int,
    weight_stride: int,
    weight_columns: int,
    SPLIT: tl.constexpr,
    SAMPLES: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    dtype: tl.constexpr = grad_x.dtype.element_ty
    part, sample_block, inputs = input_backward.place(n, d, ranges, SAMPLES, INPUTS)
    samples = sample_block * SAMPLES + tl.arange(0, SAMPLES)
    total = tl.zeros((SAMPLES, INPUTS), tl.float32)
    for step in range(part * steps, tl.minimum((part + 1) * steps, tl.cdiv(m, DEPTH))):
        neurons = step * DEPTH + tl.arange(0, DEPTH)
        present = (samples < n)[:, None] & (neurons < m)[None, :]
        factors = tl.load(grad_hidden + ar.offsets(samples, m, neurons), present, 0.0)
        right = hidden_weight + ar.offsets(neurons, weight_stride, inputs)
        readable = (neurons < m)[:, None] & (inputs < weight_columns)[None, :]
        total = ar.add_product(total, factors, right, readable, weight_columns, dtype, SPLIT, False)
    input_backward.put(grad_x, partial, total, part, ranges, samples, inputs, n, d)
