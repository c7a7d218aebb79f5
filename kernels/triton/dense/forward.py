"""y = relu(x Wᵀ + c) Aᵀ for up to 16 outputs. It saves the (n, m) activations."""

import triton.language as tl
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import hidden, launch, norms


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
    M_ALIGN: tl.constexpr,
    NEURONS: tl.constexpr,
    SAMPLES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    d, m = ar.multiple_of(d, D_ALIGN), ar.multiple_of(m, M_ALIGN)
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

    dtype: tl.constexpr = tl.float32 if PRECISION == "split" else x.dtype.element_ty
    outputs = tl.arange(0, ar.OUTPUTS)
    real, present = (outputs < k)[:, None], (samples < n)[None, :]
    a = ar.load(output_weight + ar.offsets(outputs, m, neurons), real & live[None, :])
    to = part + outputs[:, None] + samples.to(tl.int64)[None, :] * k
    tl.store(to, ar.small_matmul(a, activations, dtype), real & present)
    if saved is not None:
        at = neurons[:, None] + samples.to(tl.int64)[None, :] * m
        ar.store(ar.after_norms(saved, m, dtype) + at, activations, live[:, None] & present)
    if ORDER != 0:
        if sample_block == 0:
            outgoing = norms.size(tl.sum(norms.term(a, ORDER), 0), ORDER)
            hidden.put_masses(
                part + size, saved, hidden_weight, hidden_bias, sums, outgoing, neurons, d, m,
                ORDER, NORM_IN_LOOP, DEPTH,
            )  # fmt: skip
