"""The update rules on the device, and the kernel that opens an optimiser's step.

That kernel is one program. It decides whether the step is taken, counts it, and leaves the step's
scalars on the device for the others to read, so the host never waits.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from pathnet.kernels.contract import Step, UpdateRule, Weights
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch

TILES = launch.Tiles(1, 1, 1, 1, 1)

FROZEN, STORE, ADAM, SGD, MOMENTUM = map(tl.constexpr, range(5))
_CODES = {"adam": ADAM.value, "sgd": SGD.value, "momentum": MOMENTUM.value}

# Each parameter has a row of scalars, made from its row of `Settings`.
TAKEN, STEP_SIZE, BETA1, MEAN_RATE, SQUARE_RATE, EPS, DECAY, KEPT, ROW = map(tl.constexpr, range(9))
HIDDEN_WEIGHT, HIDDEN_BIAS, OUTPUT_WEIGHT, OUTPUT_BIAS = map(tl.constexpr, range(4))


class Target(NamedTuple):
    """One parameter's rule as a kernel takes it."""

    rule: int = FROZEN.value
    out: Tensor | None = None  # the gradient, or the parameter itself
    mean: Tensor | None = None
    square: Tensor | None = None


class Targets(NamedTuple):
    hidden_weight: Target
    hidden_bias: Target
    output_weight: Target
    output_bias: Target
    scalars: Tensor | None
    centre: Tensor | None


@triton.jit
def put(
    out: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    scalars: tl.tensor,
    RULE: tl.constexpr,
    PARAMETER: tl.constexpr,
    at: tl.tensor,
    mask: tl.tensor,
    value: tl.tensor,
    gradient: tl.tensor,
    shift: tl.tensor,
) -> tl.tensor:
    """Hand the gradient of a parameter, whose `value` is loaded already, to its target.

    A step also adds `shift`, unless that is None. It returns how far the value fell.
    """
    fall = tl.zeros_like(value)
    if RULE == STORE:
        ar.store(out + at, gradient, mask)
    elif RULE != FROZEN:
        own = scalars + PARAMETER * ROW
        mask = mask & (tl.broadcast_to(tl.load(own + TAKEN), mask.shape) != 0)
        change = gradient + tl.load(own + DECAY) * value
        if RULE == ADAM:
            mean, square = ar.load(means + at, mask), ar.load(squares + at, mask)
            mean += tl.load(own + MEAN_RATE) * (change - mean)
            square += tl.load(own + SQUARE_RATE) * (change * change - square)
            change = mean / (tl.sqrt(square) + tl.load(own + EPS))
        elif RULE == MOMENTUM:
            change += tl.load(own + BETA1) * ar.load(means + at, mask)
            mean = change
        # A small tile lies in several warps at once. All must have read it before one writes.
        tl.debug_barrier()
        if RULE != SGD:
            tl.store(means + at, mean, mask)
        if RULE == ADAM:
            tl.store(squares + at, square, mask)
        stepped = tl.load(own + KEPT) * value - tl.load(own + STEP_SIZE) * change
        if shift is not None:
            stepped += shift
        tl.store(out + at, stepped, mask)
        fall = tl.where(mask, value - stepped, 0.0)
    return fall


@triton.jit
def _open(step: tl.tensor, settings: tl.tensor, own: tl.tensor, taken: tl.tensor) -> None:
    lr, beta1, beta2 = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    step_size, eps = lr, tl.load(settings + 3)
    if step is not None:
        count = tl.load(step) + 1
        tl.store(step, count, taken)
        # In float32, 1 - 0.999 ** count would lose three digits.
        power = count.to(tl.float64)
        correction = tl.sqrt(1 - tl.exp(power * tl.log(tl.maximum(beta2, 1e-30))))
        step_size *= correction / (1 - tl.exp(power * tl.log(tl.maximum(beta1, 1e-30))))
        eps *= correction
    tl.store(own + TAKEN, tl.where(taken, 1.0, 0.0))
    tl.store(own + STEP_SIZE, step_size.to(tl.float32))
    tl.store(own + BETA1, beta1.to(tl.float32))
    tl.store(own + MEAN_RATE, (1 - beta1).to(tl.float32))
    tl.store(own + SQUARE_RATE, (1 - beta2).to(tl.float32))
    tl.store(own + EPS, eps.to(tl.float32))
    tl.store(own + DECAY, tl.load(settings + 4).to(tl.float32))
    tl.store(own + KEPT, (1 - lr * tl.load(settings + 5)).to(tl.float32))


@launch.kernel()
def open_step_kernel(
    x_peak: tl.tensor,
    grad_y_peak: tl.tensor,
    loss: tl.tensor,
    norm: tl.tensor,
    table: tl.tensor,
    hidden_weight_step: tl.tensor,
    hidden_bias_step: tl.tensor,
    output_weight_step: tl.tensor,
    output_bias_step: tl.tensor,
    skipped: tl.tensor,
    scalars: tl.tensor,
    stride: int,
) -> None:
    # Zero times a finite number is zero, and times any other is NaN.
    zero = 0 * tl.load(x_peak).to(tl.float32) + 0 * tl.load(grad_y_peak).to(tl.float32)
    taken = zero + 0 * tl.load(loss).to(tl.float32) + 0 * tl.load(norm) == 0
    tl.store(skipped, tl.load(skipped) + tl.where(taken, 0, 1))
    _open(hidden_weight_step, table, scalars, taken)
    _open(hidden_bias_step, table + stride, scalars + ROW, taken)
    _open(output_weight_step, table + 2 * stride, scalars + 2 * ROW, taken)
    _open(output_bias_step, table + 3 * stride, scalars + 3 * ROW, taken)


_NOWHERE = Target()


def targets_of(rule: UpdateRule, x: Tensor, weights: Weights, grad_y: Tensor) -> Targets:
    if not isinstance(rule, Step):
        stored = [_NOWHERE if g is None else Target(STORE.value, g) for g in rule.gradients]
        return Targets._make([*stored, None, None])
    scalars = rule.norm.new_empty(4 * ROW.value)
    peaks = (torch.linalg.vector_norm(tensor, math.inf) for tensor in (x, grad_y))
    counts = (state and state.step for state in rule.states)
    guards = *peaks, rule.loss.float(), rule.norm
    arguments = rule.table, *counts, rule.skipped, scalars, rule.table.shape[1]
    open_step_kernel(1, TILES, *guards, *arguments)
    stepped = [
        Target(_CODES[rule.name], weight, state.mean, state.square) if state else _NOWHERE
        for weight, state in zip(weights, rule.states, strict=True)
    ]
    return Targets._make([*stepped, scalars, rule.centre])
