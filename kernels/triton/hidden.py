"""What both routes' forwards share: a tile of z = W xᵀ + c, and its neurons' share of the norm.

A program owns a block of neurons and a block of samples, and writes its share of y. The
activations stay in registers. The programs of the first samples add their neurons' masses.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from pathnet.kernels.contract import Weights
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch, norms
from pathnet.kernels.triton.operand import operand
from pathnet.kernels.triton.reduce import reduce
from pathnet.kernels.triton.tiles import Tiling

SPAN = tl.constexpr(256)
"""The inputs whose largest products the overlapped variant sums inside the tensor cores."""


@triton.jit
def _overlapped(
    weight_parts: tl.tensor,
    right: tl.tensor,
    neurons: tl.tensor,
    live_neurons: tl.tensor,
    live_samples: tl.tensor,
    columns: int,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Triton leaves a product in flight only if it alone uses its accumulator in a loop."""
    inputs = tl.arange(0, DEPTH)
    left = weight_parts + ar.offsets(neurons, 3 * tl.cast(columns, tl.int64), inputs)
    z = tl.zeros((neurons.shape[0], live_samples.shape[0]), tl.float32)
    for step in range(5 * tl.cdiv(columns, DEPTH)):
        # The five small products, by the parts that they pair. The digits run from the right.
        first, digit = step // 5 * DEPTH, step % 5 * 4
        left_part, right_part = (0x01102 >> digit) & 3, (0x10120 >> digit) & 3
        present = first + inputs < columns
        ours = tl.load(
            left + left_part * columns + first, live_neurons[:, None] & present[None, :], 0.0
        )
        theirs = tl.load(
            right + right_part * columns + first, present[:, None] & live_samples[None, :], 0.0
        )
        z = ar.dot(ours, theirs, z)
    for start in range(0, columns, SPAN):
        short = tl.zeros_like(z)
        for first in range(start, tl.minimum(start + SPAN, columns), DEPTH):
            present = first + inputs < columns
            ours = tl.load(left + first, live_neurons[:, None] & present[None, :], 0.0)
            theirs = tl.load(right + first, present[:, None] & live_samples[None, :], 0.0)
            short = ar.dot(ours, theirs, short)
        z += short
    return z


@triton.jit
def preactivations(
    x: tl.tensor,
    hidden_weight: tl.tensor,
    weight_parts: tl.tensor,
    hidden_bias: tl.tensor,
    neurons: tl.tensor,
    samples: tl.tensor,
    n: int,
    d: int,
    m: int,
    x_stride: int,
    x_columns: int,
    SPLIT: tl.constexpr,
    ORDER: tl.constexpr,
    NORM_IN_LOOP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """z, and the sums of those of the incoming norm's terms that passed through registers."""
    dtype: tl.constexpr = tl.float32 if SPLIT else x.dtype.element_ty
    inputs = tl.arange(0, DEPTH)
    live_neurons, live_samples = neurons < m, samples < n
    right = x + inputs[:, None] + samples.to(tl.int64)[None, :] * x_stride
    sums = tl.zeros((neurons.shape[0],), tl.float32)
    if weight_parts is not None:
        z = _overlapped(weight_parts, right, neurons, live_neurons, live_samples, x_columns, DEPTH)
    else:
        left = hidden_weight + ar.offsets(neurons, d, inputs)
        z = tl.zeros((neurons.shape[0], samples.shape[0]), tl.float32)
        for first in range(0, d, DEPTH):
            present = live_neurons[:, None] & (first + inputs < d)[None, :]
            weights = tl.load(left + first, present, 0.0)
            mask = (first + inputs < x_columns)[:, None] & live_samples[None, :]
            z = ar.add_product(z, weights, right + first, mask, x_columns, dtype, SPLIT, False)
            if NORM_IN_LOOP:
                sums += tl.sum(norms.term(weights, ORDER), 1)
    if hidden_bias is not None:
        bias = ar.load(hidden_bias + neurons, live_neurons)
        z += bias[:, None]
        sums += norms.term(bias, ORDER)
    return z, sums


@triton.jit
def put_masses(
    to: tl.tensor,
    saved: tl.tensor,
    hidden_weight: tl.tensor,
    sums: tl.tensor,
    outgoing: tl.tensor,
    neurons: tl.tensor,
    d: int,
    m: int,
    ORDER: tl.constexpr,
    NORM_IN_LOOP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    if not NORM_IN_LOOP:  # from L2: in the product's loop, it slows every other program too
        sums += norms.row_sums(hidden_weight, neurons, d, m, ORDER, DEPTH)
    incoming = norms.size(sums, ORDER)
    if saved is not None:
        tl.store(ar.saved_norms(saved) + neurons, incoming, neurons < m)
    tl.store(to, tl.sum(incoming * outgoing))


def forward(
    kernel: launch.Kernel,
    tiling: Tiling,
    order: int,
    x: Tensor,
    weights: Weights,
    saved: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    hidden_weight, hidden_bias, output_weight, output_bias = weights
    (n, d), (k, m), tile = x.shape, output_weight.shape, tiling.forward
    right = operand(x, tiling.precision)
    parts = operand(hidden_weight, "split").data if tiling.variant == "overlapped" else None
    neuron_blocks = launch.blocks(m, tile.rows)
    partial = x.new_empty(neuron_blocks, n * k + (order != 0), dtype=torch.float32)
    kernel(
        neuron_blocks * launch.blocks(n, tile.columns),
        tile,
        *(right.data, hidden_weight, parts, hidden_bias, output_weight, partial, saved),
        *(n, d, m, k, right.row_stride, right.columns),
        SPLIT=tiling.precision == "split",
        ORDER=order,
        NORM_IN_LOOP=order != 0 and tiling.variant == "norm in loop",
        NEURONS=tile.rows,
        SAMPLES=tile.columns,
        DEPTH=tile.depth,
    )
    y = x.new_empty(n, k)
    norm = partial.new_empty(()) if order else None
    reduce(partial, output_bias, y, norm)
    return y, norm
