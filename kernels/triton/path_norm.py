"""Each neuron's mass ‖a‖₁ (‖b‖₁ + |c|), and the subgradient of their sum, for any k.

A program owns a few neurons.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from pathnet.kernels.contract import Gradients, Weights
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch

TILES = launch.Tiles(8, 256, 32, 4, 1)  # neurons, inputs and outputs


@triton.jit
def row_norms(
    hidden_weight: tl.tensor, neurons: tl.tensor, d: int, m: int, INPUTS: tl.constexpr
) -> tl.tensor:
    totals = tl.zeros((neurons.shape[0], INPUTS), tl.float32)
    for first in range(0, d, INPUTS):
        inputs = first + tl.arange(0, INPUTS)
        mask = (neurons < m)[:, None] & (inputs < d)[None, :]
        totals += tl.abs(ar.load(hidden_weight + ar.offsets(neurons, d, inputs), mask))
    return tl.sum(totals, 1)


@triton.jit
def column_norms(
    output_weight: tl.tensor, neurons: tl.tensor, m: int, k: int, OUTPUTS: tl.constexpr
) -> tl.tensor:
    totals = tl.zeros((OUTPUTS, neurons.shape[0]), tl.float32)
    for first in range(0, k, OUTPUTS):
        outputs = first + tl.arange(0, OUTPUTS)
        mask = (outputs < k)[:, None] & (neurons < m)[None, :]
        totals += tl.abs(ar.load(output_weight + ar.offsets(outputs, m, neurons), mask))
    return tl.sum(totals, 0)


@triton.jit
def masses_kernel(
    hidden_weight: tl.tensor,
    hidden_bias: tl.tensor,
    output_weight: tl.tensor,
    masses: tl.tensor,
    d: int,
    m: int,
    k: int,
    NEURONS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    neurons = tl.program_id(0) * NEURONS + tl.arange(0, NEURONS)
    incoming = row_norms(hidden_weight, neurons, d, m, INPUTS)
    if hidden_bias is not None:
        incoming += tl.abs(ar.load(hidden_bias + neurons, neurons < m))
    outgoing = column_norms(output_weight, neurons, m, k, OUTPUTS)
    tl.store(masses + neurons, incoming * outgoing, neurons < m)


@triton.jit
def _put_sign(
    to: tl.tensor, mask: tl.tensor, pull: tl.tensor, weight: tl.tensor, ACCUMULATE: tl.constexpr
) -> None:
    gradient = pull * ar.sign(weight)
    if ACCUMULATE:
        gradient += ar.load(to, mask)
    ar.store(to, gradient, mask)


@triton.jit
def subgradient_kernel(
    hidden_weight: tl.tensor,
    hidden_bias: tl.tensor,
    output_weight: tl.tensor,
    grad_norm: tl.tensor,
    grad_hidden_weight: tl.tensor,
    grad_hidden_bias: tl.tensor,
    grad_output_weight: tl.tensor,
    d: int,
    m: int,
    k: int,
    ACCUMULATE: tl.constexpr,
    NEURONS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    neurons = tl.program_id(0) * NEURONS + tl.arange(0, NEURONS)
    live = neurons < m
    p = tl.load(grad_norm)
    pull = p * column_norms(output_weight, neurons, m, k, OUTPUTS)

    sizes = tl.zeros((NEURONS, INPUTS), tl.float32)
    if grad_hidden_weight is not None or grad_output_weight is not None:
        for first in range(0, d, INPUTS):
            inputs = first + tl.arange(0, INPUTS)
            at, mask = ar.offsets(neurons, d, inputs), live[:, None] & (inputs < d)[None, :]
            weights = ar.load(hidden_weight + at, mask)
            sizes += tl.abs(weights)
            if grad_hidden_weight is not None:
                _put_sign(grad_hidden_weight + at, mask, pull[:, None], weights, ACCUMULATE)
    incoming = tl.sum(sizes, 1)
    if hidden_bias is not None:
        bias = ar.load(hidden_bias + neurons, live)
        incoming += tl.abs(bias)
        if grad_hidden_bias is not None:
            _put_sign(grad_hidden_bias + neurons, live, pull, bias, ACCUMULATE)

    if grad_output_weight is not None:
        for first in range(0, k, OUTPUTS):
            outputs = first + tl.arange(0, OUTPUTS)
            where, real = ar.offsets(outputs, m, neurons), (outputs < k)[:, None] & live[None, :]
            a = ar.load(output_weight + where, real)
            _put_sign(grad_output_weight + where, real, p * incoming[None, :], a, ACCUMULATE)


def _launch(kernel: object, weights: Weights, *tensors: Tensor | None, **constants: bool) -> None:
    (m, d), k = weights.hidden_weight.shape, weights.output_weight.shape[0]
    sizes = {"NEURONS": TILES.rows, "INPUTS": TILES.columns, "OUTPUTS": TILES.depth}
    arguments = *weights[:3], *tensors, d, m, k
    launch.launch(kernel, launch.blocks(m, TILES.rows), TILES, *arguments, **constants, **sizes)


def path_norm(weights: Weights) -> Tensor:
    masses = weights.hidden_weight.new_empty(len(weights.hidden_weight), dtype=torch.float32)
    _launch(masses_kernel, weights, masses)
    return masses.sum()


def path_norm_backward(
    weights: Weights, grad_norm: Tensor, out: Gradients, accumulate: bool
) -> None:
    _launch(subgradient_kernel, weights, grad_norm, *out[:3], ACCUMULATE=accumulate)
