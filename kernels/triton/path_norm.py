"""Each neuron's mass ‖a‖ ‖(b, c)‖, and the subgradient of their sum, for any k.

A program owns a few neurons.
"""

from typing import Any

import torch
from torch import Tensor

import triton
import triton.language as tl
from pathnet.kernels.contract import Gradients, Weights
from pathnet.kernels.reference import prox_
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch, norms

__all__ = ["path_norm", "path_norm_backward", "prox_"]

CONFIG = launch.Config(8, 256, 32, 4, 1)  # neurons, inputs and outputs


@launch.Kernel
def masses_kernel(
    hidden_weight: tl.tensor,
    hidden_bias: tl.tensor,
    output_weight: tl.tensor,
    masses: tl.tensor,
    d: int,
    m: int,
    k: int,
    ORDER: tl.constexpr,
    D_ALIGN: tl.constexpr,
    NEURONS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    d = ar.multiple_of(d, D_ALIGN)
    neurons = tl.program_id(0) * NEURONS + tl.arange(0, NEURONS)
    sums = norms.row_sums(hidden_weight, neurons, d, m, ORDER, INPUTS)
    if hidden_bias is not None:
        sums += norms.term(ar.load(hidden_bias + neurons, neurons < m), ORDER)
    outgoing = norms.outgoing(output_weight, neurons, m, k, ORDER, OUTPUTS)
    tl.store(masses + neurons, norms.size(sums, ORDER) * outgoing, neurons < m)


@triton.jit
def _put(to: tl.tensor, mask: tl.tensor, gradient: tl.tensor, ACCUMULATE: tl.constexpr) -> None:
    if ACCUMULATE:
        gradient += ar.load(to, mask)
        tl.debug_barrier()  # a small tile lies in several warps, which must all have read it
    ar.store(to, gradient, mask)


@launch.Kernel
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
    ORDER: tl.constexpr,
    D_ALIGN: tl.constexpr,
    NEURONS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    d = ar.multiple_of(d, D_ALIGN)
    neurons = tl.program_id(0) * NEURONS + tl.arange(0, NEURONS)
    live, p = neurons < m, tl.load(grad_norm)
    sums = norms.row_sums(hidden_weight, neurons, d, m, ORDER, INPUTS)
    if hidden_bias is not None:
        bias = ar.load(hidden_bias + neurons, live)
        sums += norms.term(bias, ORDER)
    incoming = norms.size(sums, ORDER)
    outgoing = norms.outgoing(output_weight, neurons, m, k, ORDER, OUTPUTS)

    pull = norms.pull(p, incoming, outgoing, ORDER)
    if grad_hidden_weight is not None:
        for first in range(0, d, INPUTS):  # these rows are in the cache now
            inputs = first + tl.arange(0, INPUTS)
            at, mask = ar.offsets(neurons, d, inputs), live[:, None] & (inputs < d)[None, :]
            gradient = pull[:, None] * norms.direction(ar.load(hidden_weight + at, mask), ORDER)
            _put(grad_hidden_weight + at, mask, gradient, ACCUMULATE)
    if grad_hidden_bias is not None:
        _put(grad_hidden_bias + neurons, live, pull * norms.direction(bias, ORDER), ACCUMULATE)

    pull = norms.pull(p, outgoing, incoming, ORDER)
    if grad_output_weight is not None:
        for first in range(0, k, OUTPUTS):
            outputs = first + tl.arange(0, OUTPUTS)
            where, real = ar.offsets(outputs, m, neurons), (outputs < k)[:, None] & live[None, :]
            grad_a = pull[None, :] * norms.direction(ar.load(output_weight + where, real), ORDER)
            _put(grad_output_weight + where, real, grad_a, ACCUMULATE)


def _describe(launches: launch.Launches, numbers: Any, *pointers: Any) -> None:
    kernel, (m, d), k, *constants = numbers
    launches.add(
        kernel,
        launch.blocks(m, CONFIG.rows),
        CONFIG,
        *(*pointers, d, m, k),
        **dict(constants),
        D_ALIGN=launch.alignment(d),
        NEURONS=CONFIG.rows,
        INPUTS=CONFIG.columns,
        OUTPUTS=CONFIG.depth,
    )


_LAUNCHER = launch.Launcher(_describe)


def _launch(
    kernel: launch.Kernel, weights: Weights, *tensors: Tensor | None, **constants: int
) -> None:
    shape, k = weights.hidden_weight.shape, weights.output_weight.shape[0]
    _LAUNCHER((kernel, shape, k, *constants.items()), *weights[:3], *tensors)


def path_norm(weights: Weights, order: int) -> Tensor:
    masses = weights.hidden_weight.new_empty(len(weights.hidden_weight), dtype=torch.float32)
    _launch(masses_kernel, weights, masses, ORDER=order)
    return masses.sum()


def path_norm_backward(
    weights: Weights, order: int, grad_norm: Tensor, out: Gradients, accumulate: bool
) -> None:
    _launch(subgradient_kernel, weights, grad_norm, *out[:3], ACCUMULATE=accumulate, ORDER=order)
