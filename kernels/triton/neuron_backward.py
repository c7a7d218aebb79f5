"""The gradients, or Adam updates, of the hidden bias, the output weights and the output bias.

One output, with h = Mᵀg:  ∂c = a h + p |a| sign(c),  ∂a = W·G + c h + p sign(a) (‖W‖₁ + |c|).
For several, `hidden_backward` has the data terms. This runs after `weight_backward`, which gives
W·G and ‖W‖₁ and needs the old output weights. A program owns a block of neurons, and the first
also owns the output bias.
"""

from torch import Tensor

import triton
import triton.language as tl
from pathnet.kernels.contract import Weights
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch
from pathnet.kernels.triton.update import Targets, put

TILES = launch.Tiles(32, 8, 1, 4, 1)  # neurons, and mask words


@triton.jit
def _masked_sums(
    mask: tl.tensor, grad_y: tl.tensor, neurons: tl.tensor, n: int, m: int, WORDS: tl.constexpr
) -> tl.tensor:
    """h = Mᵀg. A thread walks the bits of its own words."""
    totals = tl.zeros((WORDS, neurons.shape[0]), tl.float32)
    for first in range(0, tl.cdiv(n, 32), WORDS):
        rows = first + tl.arange(0, WORDS)
        live = (rows * 32 < n)[:, None] & (neurons < m)[None, :]
        words = tl.load(mask + ar.offsets(rows, m, neurons), live, 0)
        short = tl.zeros_like(totals)
        for bit in tl.static_range(32):
            samples = rows[:, None] * 32 + bit
            short += tl.where((words >> bit) & 1 != 0, ar.load(grad_y + samples, samples < n), 0.0)
        totals += short
    return tl.sum(totals, 0)


@triton.jit(do_not_specialize=["n", "share_count"])
def neuron_backward_kernel(
    grad_y: tl.tensor,
    hidden_bias: tl.tensor,
    output_weight: tl.tensor,
    output_bias: tl.tensor,
    data: tl.tensor,
    shares: tl.tensor,
    scalars: tl.tensor,
    hidden_bias_first: tl.tensor,
    hidden_bias_second: tl.tensor,
    output_weight_first: tl.tensor,
    output_weight_second: tl.tensor,
    output_bias_first: tl.tensor,
    output_bias_second: tl.tensor,
    n: int,
    m: int,
    k: int,
    share_count: int,
    OUTPUTS: tl.constexpr,
    NEURONS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    neurons = tl.program_id(0) * NEURONS + tl.arange(0, NEURONS)
    outputs = tl.arange(0, OUTPUTS)
    live = neurons < m
    where, real = ar.offsets(outputs, m, neurons), (outputs < k)[:, None] & live[None, :]
    a = ar.load(output_weight + where, real)
    bias = tl.zeros((NEURONS,), tl.float32)
    h = tl.zeros((NEURONS,), tl.float32)
    if hidden_bias is not None:
        bias = ar.load(hidden_bias + neurons, live)
        if OUTPUTS == 1 and (hidden_bias_first is not None or output_weight_first is not None):
            h = _masked_sums(data, grad_y, neurons, n, m, WORDS)

    # Both gradients are formed from the old weights before either is put.
    if output_weight_first is not None:
        dot, incoming = bias * h, tl.abs(bias)
        if shares is not None:
            for block in range(share_count):
                share = shares + tl.cast(block, tl.int64) * 2 * m + neurons
                if OUTPUTS == 1:
                    dot += ar.load(share, live)
                if scalars is not None:
                    incoming += ar.load(share + m, live)
        if OUTPUTS == 1:
            grad_a = dot[None, :]
        else:
            grad_a = ar.load(data + where, real)
        if scalars is not None:
            grad_a += tl.load(scalars) * incoming[None, :] * ar.sign(a)
    if hidden_bias_first is not None:
        if OUTPUTS == 1:
            grad_c = tl.sum(a, 0) * h
        else:
            grad_c = ar.load(data + tl.cast(k, tl.int64) * m + neurons, live)
        if scalars is not None:
            grad_c += tl.load(scalars) * tl.sum(tl.abs(a), 0) * ar.sign(bias)
        put(
            hidden_bias,
            hidden_bias_first,
            hidden_bias_second,
            scalars,
            1,
            neurons,
            live,
            bias,
            grad_c,
        )
    if output_weight_first is not None:
        put(
            output_weight,
            output_weight_first,
            output_weight_second,
            scalars,
            2,
            where,
            real,
            a,
            grad_a,
        )

    if output_bias_first is not None:
        if tl.program_id(0) == 0:
            ROWS: tl.constexpr = 1024 // OUTPUTS
            totals = tl.zeros((ROWS, OUTPUTS), tl.float32)
            for first in range(0, n, ROWS):
                samples = first + tl.arange(0, ROWS)
                mask = (samples < n)[:, None] & (outputs < k)[None, :]
                totals += ar.load(grad_y + ar.offsets(samples, k, outputs), mask)
            old, total, kept = (
                ar.load(output_bias + outputs, outputs < k),
                tl.sum(totals, 0),
                outputs < k,
            )
            put(
                output_bias,
                output_bias_first,
                output_bias_second,
                scalars,
                3,
                outputs,
                kept,
                old,
                total,
            )


def neuron_backward(
    weights: Weights, data: Tensor, shares: Tensor | None, grad_y: Tensor, targets: Targets
) -> None:
    """`data` is the mask, or the sums of `hidden_backward`."""
    if not any(map(targets.wanted, (1, 2, 3))):
        return
    n, (k, m) = grad_y.shape[0], weights.output_weight.shape
    launch.launch(
        neuron_backward_kernel,
        launch.blocks(m, TILES.rows),
        TILES,
        *(grad_y, *weights[1:], data, shares, targets.scalars),
        *(tensor for pair in targets.pairs[1:] for tensor in pair),
        *(n, m, k, 0 if shares is None else len(shares)),
        OUTPUTS=1 if k == 1 else ar.OUTPUTS.value,
        NEURONS=TILES.rows,
        WORDS=TILES.columns,
    )
