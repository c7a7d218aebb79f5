"""Where a parameter's gradient goes, and the kernel that opens an Adam step.

That kernel is one program. It decides whether the step is taken, counts it, and leaves the step's
scalars on the device for the others to read, so the host never waits.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from pathnet.kernels.contract import AdamStep, Gradients
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch

TILES = launch.Tiles(1, 1024, 1, 4, 1)

# The scalars. The penalty comes first, so that they can stand in for the norm's gradient.
PENALTY, TAKEN, MEAN_RATE, SQUARE_RATE, STEP_SIZES, EPSILONS = map(tl.constexpr, (0, 1, 2, 3, 4, 8))
SCALARS = 12


class Targets(NamedTuple):
    """For each parameter: its gradient and None, or Adam's two moments, or None twice."""

    pairs: Sequence[tuple[Tensor | None, Tensor | None]]
    scalars: Tensor | None  # None if the norm was not used

    def wanted(self, index: int) -> bool:
        return self.pairs[index][0] is not None


@triton.jit
def put(
    parameter: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    scalars: tl.tensor,
    INDEX: tl.constexpr,
    at: tl.tensor,
    mask: tl.tensor,
    value: tl.tensor,
    gradient: tl.tensor,
) -> None:
    """Hand the gradient of a parameter, whose `value` is loaded already, to its pair of targets."""
    if second is None:
        ar.store(first + at, gradient, mask)
    else:
        mask = mask & (tl.broadcast_to(tl.load(scalars + TAKEN), mask.shape) != 0)
        mean, square = ar.load(first + at, mask), ar.load(second + at, mask)
        mean += tl.load(scalars + MEAN_RATE) * (gradient - mean)
        square += tl.load(scalars + SQUARE_RATE) * (gradient * gradient - square)
        change = mean / (tl.sqrt(square) + tl.load(scalars + EPSILONS + INDEX))
        # A small tile lies in several warps at once. All must have read it before one writes.
        tl.debug_barrier()
        tl.store(first + at, mean, mask)
        tl.store(second + at, square, mask)
        tl.store(parameter + at, value - tl.load(scalars + STEP_SIZES + INDEX) * change, mask)


@triton.jit
def _count_step(
    step: tl.tensor,
    scalars: tl.tensor,
    INDEX: tl.constexpr,
    taken: tl.tensor,
    lr: tl.tensor,
    log_beta1: float,
    log_beta2: float,
    eps: float,
) -> None:
    if step is not None:
        count = tl.load(step) + 1
        tl.debug_barrier()
        tl.store(step, count, taken)
        # In float32, 1 - 0.999 ** count would lose three digits.
        correction = tl.sqrt(1 - tl.exp(count.to(tl.float64) * log_beta2))
        step_size = lr * correction / (1 - tl.exp(count.to(tl.float64) * log_beta1))
        tl.store(scalars + STEP_SIZES + INDEX, step_size.to(tl.float32))
        tl.store(scalars + EPSILONS + INDEX, (eps * correction).to(tl.float32))


@triton.jit(do_not_specialize=["size"])
def open_step_kernel(
    grad_y: tl.tensor,
    x_peak: tl.tensor,
    loss: tl.tensor,
    norm: tl.tensor,
    lr: tl.tensor,
    step0: tl.tensor,
    step1: tl.tensor,
    step2: tl.tensor,
    step3: tl.tensor,
    scalars: tl.tensor,
    size: int,
    log_beta1: float,
    log_beta2: float,
    mean_rate: float,
    square_rate: float,
    eps: float,
    penalty: float,
    allowance: float,
    BLOCK: tl.constexpr,
) -> None:
    # Zero times a finite number is zero, and times any other is NaN.
    zeros = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, size, BLOCK):
        at = first + tl.arange(0, BLOCK)
        zeros += 0 * ar.load(grad_y + at, at < size)
    zero = tl.sum(zeros) + 0 * tl.load(x_peak).to(tl.float32) + 0 * tl.load(loss).to(tl.float32)
    taken = zero + 0 * tl.load(norm) == 0

    tl.store(scalars + PENALTY, tl.where(tl.load(norm) > allowance, penalty, 0.0))
    tl.store(scalars + TAKEN, tl.where(taken, 1.0, 0.0))
    tl.store(scalars + MEAN_RATE, mean_rate)
    tl.store(scalars + SQUARE_RATE, square_rate)
    rate = tl.load(lr)
    _count_step(step0, scalars, 0, taken, rate, log_beta1, log_beta2, eps)
    _count_step(step1, scalars, 1, taken, rate, log_beta1, log_beta2, eps)
    _count_step(step2, scalars, 2, taken, rate, log_beta1, log_beta2, eps)
    _count_step(step3, scalars, 3, taken, rate, log_beta1, log_beta2, eps)


def store_gradients(out: Gradients, grad_norm: Tensor | None) -> Targets:
    return Targets([(gradient, None) for gradient in out], grad_norm)


def open_step(x: Tensor, grad_y: Tensor, loss: Tensor, norm: Tensor, step: AdamStep) -> Targets:
    scalars = norm.new_empty(SCALARS)
    x_peak = torch.linalg.vector_norm(x, math.inf)
    counts = [moments and moments.step for moments in step.moments]
    launch.launch(
        open_step_kernel,
        1,
        TILES,
        *(grad_y, x_peak, loss, norm, step.lr, *counts, scalars, grad_y.numel()),
        *(math.log(max(beta, 1e-30)) for beta in step.betas),
        *(1.0 - beta for beta in step.betas),
        *map(float, (step.eps, step.penalty, step.allowance)),
        BLOCK=TILES.columns,
    )
    pairs = [
        (moments.mean, moments.square) if moments else (None, None) for moments in step.moments
    ]
    return Targets(pairs, scalars)
