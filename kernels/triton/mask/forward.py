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
    ORDER: tl.constexpr,
    NORM_IN_LOOP: tl.constexpr,
    NEURONS: tl.constexpr,
    SAMPLES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    neuron_block, sample_block = ar.block_of(tl.cdiv(m, NEURONS), tl.cdiv(n, SAMPLES))
    neurons = neuron_block * NEURONS + tl.arange(0, NEURONS)
    samples = sample_block * SAMPLES + tl.arange(0, SAMPLES)
    z, sums = hidden.preactivations(
        x, hidden_weight, weight_parts, hidden_bias, neurons, samples, n, d, m,
        x_stride, x_columns, SPLIT, ORDER, NORM_IN_LOOP, DEPTH,
    )  # fmt: skip
    # Past the last neuron z may be 0 * inf, which must not reach y.
    live = neurons < m
    active = ar.is_active(z) & live[:, None]
    size = tl.cast(n, tl.int64) * k
    share = partial + neuron_block * (size + (ORDER != 0))

    a = ar.load(output_weight + neurons, live)
    tl.store(share + samples, tl.sum(a[:, None] * tl.where(active, z, 0.0), 0), samples < n)
    if saved is not None:
        bits = tl.where(active, (1 << (tl.arange(0, SAMPLES) % 32))[None, :], 0)
        words = tl.sum(tl.reshape(bits, (NEURONS, SAMPLES // 32, 32)), 2)
        rows = sample_block * (SAMPLES // 32) + tl.arange(0, SAMPLES // 32)
        to = ar.after_norms(saved, m, tl.int32) + neurons[:, None] + rows.to(tl.int64)[None, :] * m
        tl.store(to, words, live[:, None] & (rows * 32 < n)[None, :])
    if ORDER != 0:
        if sample_block == 0:
            hidden.put_masses(
                share + size, saved, hidden_weight, sums, tl.abs(a), neurons, d, m,
                ORDER, NORM_IN_LOOP, DEPTH,
            )  # fmt: skip
