"""y = relu(x Wᵀ + c) a for one output. It saves the signs, as (⌈n/32⌉, m) words of 32 samples."""

import triton.language as tl
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import hidden, launch


@launch.kernel("n", "m")
def forward_kernel(
    x: tl.tensor,
    hidden_weight: tl.tensor,
    weight_parts: tl.tensor,
    hidden_bias: tl.tensor,
    output_weight: tl.tensor,
    partial: tl.tensor,
    saved: tl.tensor,
    n: int,
    d: int,
    m: int,
    k: int,
    x_stride: int,
    x_columns: int,
    SPLIT: tl.constexpr,
    STACKED: tl.constexpr,
    ORDER: tl.constexpr,
    NORM_IN_LOOP: tl.constexpr,
    NEURONS: tl.constexpr,
    SAMPLES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    neuron_block, sample_block = ar.block_of(tl.cdiv(m, NEURONS), tl.cdiv(n, SAMPLES))
    neurons = neuron_block * NEURONS + tl.arange(0, NEURONS)
    samples = sample_block * SAMPLES + tl.arange(0, SAMPLES)
    activations, sums = hidden.activations(
        x, hidden_weight, weight_parts, hidden_bias, neurons, samples, n, d, m,
        x_stride, x_columns, SPLIT, STACKED, ORDER, NORM_IN_LOOP, DEPTH,
    )  # fmt: skip
    live = neurons < m
    size = tl.cast(n, tl.int64) * k
    share = partial + neuron_block * (size + (ORDER != 0))

    a = ar.load(output_weight + neurons, live)
    if SPLIT or x.dtype.element_ty == tl.float32:
        tl.store(share + samples, tl.sum(a[:, None] * activations, 0), samples < n)
    else:  # a sum across lanes takes six times the instructions of a product with 15 spare rows
        first = (tl.arange(0, ar.OUTPUTS) == 0)[:, None]
        y = ar.small_product(tl.where(first, a[None, :], 0.0), activations, x.dtype.element_ty)
        to = tl.broadcast_to((share + samples)[None, :], y.shape)
        tl.store(to, y, first & (samples < n)[None, :])
    if saved is not None:
        bits = tl.where(ar.is_active(activations), (1 << (tl.arange(0, SAMPLES) % 32))[None, :], 0)
        words = tl.sum(tl.reshape(bits, (NEURONS, SAMPLES // 32, 32)), 2)
        rows = sample_block * (SAMPLES // 32) + tl.arange(0, SAMPLES // 32)
        to = ar.after_norms(saved, m, tl.int32) + neurons[:, None] + rows.to(tl.int64)[None, :] * m
        tl.store(to, words, live[:, None] & (rows * 32 < n)[None, :])
    if ORDER != 0:
        if sample_block == 0:
            hidden.put_masses(
                share + size, saved, hidden_weight, hidden_bias, sums, tl.abs(a), neurons, d, m,
                ORDER, NORM_IN_LOOP, DEPTH,
            )  # fmt: skip
