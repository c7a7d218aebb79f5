"""What both routes' forwards share: a tile of relu(W xᵀ + c), and its neurons' share of the norm.

A program owns a block of neurons and a block of samples, and writes its share of y. The
activations stay in registers. The programs of the first samples add their neurons' masses.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from pathnet.kernels.contract import Weights
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch, norms, preactivations
from pathnet.kernels.triton.operand import operand
from pathnet.kernels.triton.reduce import reduce
from pathnet.kernels.triton.tiles import Tiling


@triton.jit
def activations(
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
    STACKED: tl.constexpr,
    ORDER: tl.constexpr,
    NORM_IN_LOOP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The tile, and the sums of those of the incoming norm's terms that passed through registers.

    The last neuron and the last sample fill the tile's spare rows and columns.
    """
    tl.assume(d > 0)  # or the compiler prepares z twice, once for a loop of no steps
    neurons, samples = ar.clamped(neurons, m).to(tl.int64), ar.clamped(samples, n).to(tl.int64)
    left, right = hidden_weight + neurons[:, None] * d, x + samples[None, :] * x_stride
    bias = tl.zeros(neurons.shape, tl.float32)
    if hidden_bias is not None:
        bias = tl.load(hidden_bias + neurons).to(tl.float32)
    z = tl.broadcast_to(bias[:, None], (neurons.shape[0], samples.shape[0]))
    IN_LOOP: tl.constexpr = ORDER if NORM_IN_LOOP else 0
    if weight_parts is not None:
        left = weight_parts + neurons[:, None] * x_stride
        z, sums = preactivations.overlapped(z, left, right, x_columns, DEPTH), tl.zeros_like(bias)
    elif STACKED:
        z, sums = preactivations.stacked(z, left, right, d, IN_LOOP, DEPTH)
    else:
        z, sums = preactivations.plain(z, left, right, d, x_columns, SPLIT, IN_LOOP, DEPTH)
    return ar.relu(z), sums


@triton.jit
def put_masses(
    to: tl.tensor,
    saved: tl.tensor,
    hidden_weight: tl.tensor,
    hidden_bias: tl.tensor,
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
        sums = norms.row_sums(hidden_weight, neurons, d, m, ORDER, DEPTH)
    if hidden_bias is not None:
        sums += norms.term(ar.load(hidden_bias + neurons, neurons < m), ORDER)
    incoming = norms.size(sums, ORDER)
    if saved is not None:
        tl.store(ar.saved_norms(saved) + neurons, incoming, neurons < m)
    tl.store(to, tl.sum(tl.where(neurons < m, incoming * outgoing, 0.0)))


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
    parts = operand(hidden_weight, "split").data if tiling.loop == "overlapped" else None
    neuron_blocks = launch.blocks(m, tile.rows)
    partial = x.new_empty(neuron_blocks, n * k + (order != 0), dtype=torch.float32)
    kernel(
        neuron_blocks * launch.blocks(n, tile.columns),
        tile,
        *(right.data, hidden_weight, parts, hidden_bias, output_weight, partial, saved),
        *(n, d, m, k, right.row_stride, right.columns),
        SPLIT=tiling.precision == "split",
        STACKED=tiling.loop == "stacked",
        ORDER=order,
        NORM_IN_LOOP=order != 0 and tiling.norm_in_loop,
        NEURONS=tile.rows,
        SAMPLES=tile.columns,
        DEPTH=tile.depth,
    )
    y = x.new_empty(n, k)
    norm = partial.new_empty(()) if order else None
    reduce(partial, output_bias, y, norm)
    return y, norm
