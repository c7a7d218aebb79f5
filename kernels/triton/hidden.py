"""y = relu(x Wᵀ + c) Aᵀ + output bias, and the path norm.

A program owns a block of neurons and a block of samples, and writes its share of y. The
activations stay in registers. For one output it saves their signs, as (⌈n/32⌉, m) words of 32
samples. For several it saves the (n, m) activations. The programs of the first samples add their
neurons' share of the norm.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from pathnet.kernels.contract import Weights
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch, tiles
from pathnet.kernels.triton.path_norm import row_norms
from pathnet.kernels.triton.reduce import reduce
from pathnet.kernels.triton.split import operand


@triton.jit(do_not_specialize=["n"])
def forward_kernel(
    x: tl.tensor,
    hidden_weight: tl.tensor,
    hidden_bias: tl.tensor,
    output_weight: tl.tensor,
    partial: tl.tensor,
    saved: tl.tensor,
    n: tl.tensor,
    d: int,
    m: int,
    k: int,
    x_stride: int,
    x_columns: int,
    SPLIT: tl.constexpr,
    ONE_OUTPUT: tl.constexpr,
    WITH_NORM: tl.constexpr,
    NEURONS: tl.constexpr,
    SAMPLES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    dtype: tl.constexpr = tl.float32 if SPLIT else x.dtype.element_ty
    neuron_block, sample_block = ar.block_of(tl.cdiv(m, NEURONS), tl.cdiv(n, SAMPLES))
    neurons = neuron_block * NEURONS + tl.arange(0, NEURONS)
    samples = sample_block * SAMPLES + tl.arange(0, SAMPLES)
    inputs = tl.arange(0, DEPTH)
    live_neurons, live_samples = neurons < m, samples < n

    left = hidden_weight + ar.offsets(neurons, d, inputs)
    right = x + inputs[:, None] + samples.to(tl.int64)[None, :] * x_stride
    z = tl.zeros((NEURONS, SAMPLES), tl.float32)
    incoming = tl.zeros((NEURONS,), tl.float32)
    for first in range(0, d, DEPTH):
        weights = tl.load(left + first, live_neurons[:, None] & (first + inputs < d)[None, :], 0.0)
        mask = (first + inputs < x_columns)[:, None] & live_samples[None, :]
        z = ar.add_product(z, weights, right + first, mask, x_columns, dtype, SPLIT, False)
        if WITH_NORM and SPLIT:  # splitting has brought the weights into registers already
            incoming += tl.sum(tl.abs(weights), 1)

    if hidden_bias is not None:
        bias = ar.load(hidden_bias + neurons, live_neurons)
        z += bias[:, None]
        incoming += tl.abs(bias)
    # Past the last neuron z may be 0 * inf, which must not reach y.
    active = ar.is_active(z) & live_neurons[:, None]
    hidden = tl.where(active, z, 0.0)
    size = n.to(tl.int64) * k
    share = partial + neuron_block * (size + WITH_NORM)
    if ONE_OUTPUT:
        a = ar.load(output_weight + neurons, live_neurons)
        outgoing = tl.abs(a)
        tl.store(share + samples, tl.sum(a[:, None] * hidden, 0), live_samples)
        if saved is not None:
            bits = tl.where(active, (1 << (tl.arange(0, SAMPLES) % 32))[None, :], 0)
            words = tl.sum(tl.reshape(bits, (NEURONS, SAMPLES // 32, 32)), 2)
            rows = sample_block * (SAMPLES // 32) + tl.arange(0, SAMPLES // 32)
            to = saved + neurons[:, None] + rows.to(tl.int64)[None, :] * m
            tl.store(to, words, live_neurons[:, None] & (rows * 32 < n)[None, :])
    else:
        outputs = tl.arange(0, ar.OUTPUTS)
        live = (outputs < k)[:, None]
        a = ar.load(output_weight + ar.offsets(outputs, m, neurons), live & live_neurons[None, :])
        outgoing = tl.sum(tl.abs(a), 0)
        to = share + outputs[:, None] + samples.to(tl.int64)[None, :] * k
        tl.store(to, ar.small_product(a, hidden, dtype), live & live_samples[None, :])
        if saved is not None:
            to = saved + neurons[:, None] + samples.to(tl.int64)[None, :] * m
            ar.store(to, hidden, live_neurons[:, None] & live_samples[None, :])

    if WITH_NORM:
        if sample_block == 0:
            if not SPLIT:  # from L2: in the loop above, it would slow every other program too
                incoming += row_norms(hidden_weight, neurons, d, m, DEPTH)
            tl.store(share + size, tl.sum(incoming * outgoing))


def forward(
    x: Tensor, weights: Weights, saved: Tensor | None, with_norm: bool
) -> tuple[Tensor, Tensor | None]:
    (n, d), (k, m) = x.shape, weights.output_weight.shape
    tile, right = tiles.forward(x, weights.hidden_weight, k), operand(x, None, x)
    neuron_blocks = launch.blocks(m, tile.rows)
    partial = x.new_empty(neuron_blocks, n * k + with_norm, dtype=torch.float32)
    launch.launch(
        forward_kernel,
        neuron_blocks * launch.blocks(n, tile.columns),
        tile,
        *(right.data, *weights[:3], partial, saved),
        *(n, d, m, k, right.row_stride, right.columns),
        SPLIT=right.split,
        ONE_OUTPUT=k == 1,
        WITH_NORM=int(with_norm),
        NEURONS=tile.rows,
        SAMPLES=tile.columns,
        DEPTH=tile.depth,
    )
    y = x.new_empty(n, k)
    norm = partial.new_empty(()) if with_norm else None
    reduce(partial, weights.output_bias, y, norm)
    return y, norm
