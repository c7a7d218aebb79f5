"""y = relu(x Wᵀ + c) a for one output. It saves the signs, as (⌈n/32⌉, m) words of 32 samples."""

import triton
import triton.language as tl
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import hidden, launch


@triton.jit
def _weighted_sum(a: tl.tensor, activations: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return a @ activations in the first of 16 rows. A sum across lanes would take longer."""
    if dtype == tl.float32:
        rows: tl.constexpr = activations.shape[0]
        columns: tl.constexpr = activations.shape[1]
        terms = tl.reshape(a[:, None] * activations, (rows // 16, 2, 8, columns))
        # A thread holds rows that are 8 apart.
        high, middle, low = ar.split(tl.reshape(tl.sum(terms, 1), (rows // 2, columns)))
        ones = tl.full((ar.OUTPUTS, rows // 2), 1.0, tl.float32).to(tl.bfloat16)
        y = ar.dot(ones, high, ar.dot(ones, middle, ar.dot(ones, low, None)))
    else:
        first = (tl.arange(0, ar.OUTPUTS) == 0)[:, None]
        y = ar.small_matmul(tl.where(first, a[None, :], 0.0), activations, dtype)
    return y


@launch.Kernel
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
    PRECISION: tl.constexpr,
    STACKED: tl.constexpr,
    ORDER: tl.constexpr,
    NORM_IN_LOOP: tl.constexpr,
    D_ALIGN: tl.constexpr,
    NEURONS: tl.constexpr,
    SAMPLES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    d = ar.multiple_of(d, D_ALIGN)
    neuron_block, sample_block = ar.block_of(tl.cdiv(m, NEURONS), tl.cdiv(n, SAMPLES))
    neurons = neuron_block * NEURONS + tl.arange(0, NEURONS)
    samples = sample_block * SAMPLES + tl.arange(0, SAMPLES)
    activations, sums = hidden.activations(
        x, hidden_weight, weight_parts, hidden_bias, neurons, samples, n, d, m,
        PRECISION, STACKED, ORDER, NORM_IN_LOOP, DEPTH,
    )  # fmt: skip
    live = neurons < m
    size = tl.cast(n, tl.int64) * k
    part = partial + neuron_block * (size + (ORDER != 0))

    a = ar.load(output_weight + neurons, live)
    y = _weighted_sum(a, activations, tl.float32 if PRECISION == "split" else x.dtype.element_ty)
    first = (tl.arange(0, ar.OUTPUTS) == 0)[:, None]
    tl.store(tl.broadcast_to((part + samples)[None, :], y.shape), y, first & (samples < n)[None, :])
    if saved is not None:
        bits = tl.where(ar.is_active(activations), (1 << (tl.arange(0, SAMPLES) % 32))[None, :], 0)
        words = tl.sum(tl.reshape(bits, (NEURONS, SAMPLES // 32, 32)), 2)
        rows = sample_block * (SAMPLES // 32) + tl.arange(0, SAMPLES // 32)
        to = ar.after_norms(saved, m, tl.int32) + neurons[:, None] + rows.to(tl.int64)[None, :] * m
        tl.store(to, words, live[:, None] & (rows * 32 < n)[None, :])
    if ORDER != 0:
        if sample_block == 0:
            hidden.put_masses(
                part + size, saved, hidden_weight, hidden_bias, sums, tl.abs(a), neurons, d, m,
                ORDER, NORM_IN_LOOP, DEPTH,
            )  # fmt: skip
