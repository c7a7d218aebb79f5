"""For several outputs: the hidden gradient (g A) ⊙ M, and the sums that need the activations.

A program owns a block of neurons, and goes over all samples. The sums are (k + 1, m): gᵀ times
the activations, and then the hidden gradient summed over samples.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from pathnet.kernels.contract import Weights
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch

TILES = launch.Tiles(32, 16, 1, 2, 3)  # samples by neurons


@triton.jit(do_not_specialize=["n"])
def hidden_backward_kernel(
    activations: tl.tensor,
    output_weight: tl.tensor,
    grad_y: tl.tensor,
    grad_hidden: tl.tensor,
    sums: tl.tensor,
    n: int,
    m: int,
    k: int,
    OUTPUT_SUMS: tl.constexpr,
    BIAS_SUMS: tl.constexpr,
    SAMPLES: tl.constexpr,
    NEURONS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = grad_y.dtype.element_ty
    neurons = tl.program_id(0) * NEURONS + tl.arange(0, NEURONS)
    outputs = tl.arange(0, ar.OUTPUTS)
    where, real = ar.offsets(outputs, m, neurons), (outputs < k)[:, None] & (neurons < m)[None, :]
    a = tl.load(output_weight + where, real, 0.0)

    output_sums = tl.zeros((ar.OUTPUTS, NEURONS), tl.float32)
    bias_sums = tl.zeros((SAMPLES, NEURONS), tl.float32)
    for first in range(0, n, SAMPLES):
        samples = first + tl.arange(0, SAMPLES)
        live = (samples < n)[:, None]
        at, mask = ar.offsets(samples, m, neurons), live & (neurons < m)[None, :]
        hidden = tl.load(activations + at, mask, 0.0)
        g = tl.load(grad_y + ar.offsets(samples, k, outputs), live & (outputs < k)[None, :], 0.0)
        if OUTPUT_SUMS:
            output_sums += ar.small_product(tl.trans(g), hidden, dtype)
        active = ar.is_active(hidden.to(tl.float32))
        gradient = tl.where(active, ar.small_product(g, a, dtype), 0.0)
        bias_sums += gradient
        if grad_hidden is not None:
            ar.store(grad_hidden + at, gradient, mask)
    if OUTPUT_SUMS:
        tl.store(sums + where, output_sums, real)
    if BIAS_SUMS:
        tl.store(sums + tl.cast(k, tl.int64) * m + neurons, tl.sum(bias_sums, 0), neurons < m)


def hidden_backward(
    activations: Tensor,
    weights: Weights,
    grad_y: Tensor,
    wants_hidden: bool,
    wants_bias_sums: bool,
    wants_output_sums: bool,
) -> tuple[Tensor | None, Tensor]:
    n, (k, m) = grad_y.shape[0], weights.output_weight.shape
    grad_hidden = grad_y.new_empty(n, m) if wants_hidden else None
    sums = grad_y.new_empty(k + 1, m, dtype=torch.float32)
    if wants_hidden or wants_bias_sums or wants_output_sums:
        launch.launch(
            hidden_backward_kernel,
            launch.blocks(m, TILES.columns),
            TILES,
            *(activations, weights.output_weight, grad_y, grad_hidden, sums, n, m, k),
            OUTPUT_SUMS=wants_output_sums,
            BIAS_SUMS=wants_bias_sums,
            SAMPLES=TILES.rows,
            NEURONS=TILES.columns,
        )
    return grad_hidden, sums
