"""The update rules on the GPU, and how an optimiser's step is opened and closed.

The kernel that opens a step leaves its scalars on the GPU, so the host never waits. They hold a row
for each parameter, then a check from each program of that kernel, then each program's part of the
loss. The step is taken only if every check is zero. Its last kernel counts it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from pathnet.kernels.contract import Settings, Step
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch
from pathnet.kernels.triton.launch import Launches, Pointer

CONFIG = launch.Config(1, 1, 1, 1, 1)

FROZEN, STORE, ADAM, SGD, MOMENTUM = map(tl.constexpr, range(5))
_CODES = {"adam": ADAM.value, "sgd": SGD.value, "momentum": MOMENTUM.value}

HIDDEN_WEIGHT, HIDDEN_BIAS, OUTPUT_WEIGHT, OUTPUT_BIAS = map(tl.constexpr, range(4))
COUNT, STEP_SIZE, BETA1, MEAN_RATE, SQUARE_RATE, EPS, DECAY, KEPT, ROW = map(tl.constexpr, range(9))
SETTINGS = tl.constexpr(len(Settings._fields))
CHECKS = tl.constexpr(256)  # and so the most programs that can open a step
FIRST_CHECK = tl.constexpr(4 * ROW.value)
FIRST_LOSS = tl.constexpr(FIRST_CHECK.value + CHECKS.value)


class Target(NamedTuple):
    """Where one parameter's gradient goes."""

    rule: int = FROZEN.value
    out: Pointer | None = None  # the gradient, or the parameter itself
    mean: Pointer | None = None
    square: Pointer | None = None


class StepPointers(NamedTuple):
    """What only the first and the last kernel of a step use."""

    settings: Pointer
    counts: Sequence[Pointer | None]  # Adam's, for each parameter
    skipped: Pointer
    loss: Pointer  # gets the sum of the loss's parts


class Targets(NamedTuple):
    hidden_weight: Target
    hidden_bias: Target
    output_weight: Target
    output_bias: Target
    scalars: Pointer | None = None
    centre: Pointer | None = None
    step: StepPointers | None = None

    @property
    def needs_sums(self) -> bool:
        """Whether any parameter besides the hidden weights needs its gradient."""
        return bool(self.hidden_bias.rule or self.output_weight.rule or self.output_bias.rule)


@triton.jit
def put_scalars(
    scalars: tl.tensor,
    settings: tl.tensor,
    w_count: tl.tensor,
    c_count: tl.tensor,
    a_count: tl.tensor,
    bias_count: tl.tensor,
) -> None:
    """Write each parameter's row of scalars, from its row of `Settings`. Each takes one lane."""
    lanes = tl.arange(0, 4)
    given, own = settings + lanes * SETTINGS, scalars + lanes * ROW
    lr, beta1, beta2 = tl.load(given), tl.load(given + 1), tl.load(given + 2)
    count = _next_count(w_count, lanes == HIDDEN_WEIGHT) + _next_count(
        c_count, lanes == HIDDEN_BIAS
    )
    count += _next_count(a_count, lanes == OUTPUT_WEIGHT)
    count += _next_count(bias_count, lanes == OUTPUT_BIAS)
    # Adam's corrections. In float32, 1 - 0.999 ** count would lose three digits.
    power = count.to(tl.float64)
    first = tl.where(count > 0, 1 - tl.exp(power * tl.log(tl.maximum(beta1, 1e-30))), 1.0)
    second = tl.where(count > 0, 1 - tl.exp(power * tl.log(tl.maximum(beta2, 1e-30))), 1.0)
    root = tl.sqrt(second)
    tl.store(own + COUNT, count)
    tl.store(own + STEP_SIZE, (lr * root / first).to(tl.float32))
    tl.store(own + BETA1, beta1.to(tl.float32))
    tl.store(own + MEAN_RATE, (1 - beta1).to(tl.float32))
    tl.store(own + SQUARE_RATE, (1 - beta2).to(tl.float32))
    tl.store(own + EPS, (tl.load(given + 3) * root).to(tl.float32))
    tl.store(own + DECAY, tl.load(given + 4).to(tl.float32))
    tl.store(own + KEPT, (1 - lr * tl.load(given + 5)).to(tl.float32))


@triton.jit
def _next_count(count: tl.tensor, is_own: tl.tensor) -> tl.tensor:
    """Return Adam's next count in the parameter's own lane, and zero elsewhere."""
    result = tl.zeros((4,), tl.float32)
    if count is not None:
        result = tl.where(is_own, tl.load(count) + 1, 0.0)
    return result


@triton.jit
def put_check(scalars: tl.tensor, loss: tl.tensor, check: tl.tensor, programs: int) -> None:
    """Write this program's part of the loss, and its check: zero times all that must be finite.

    The programs also take turns to write zeros to the places that none of them owns.
    """
    places = tl.arange(0, CHECKS)
    is_own, is_written = places == tl.program_id(0), places % programs == tl.program_id(0)
    tl.store(scalars + FIRST_CHECK + places, tl.where(is_own, check + 0 * loss, 0.0), is_written)
    tl.store(scalars + FIRST_LOSS + places, tl.where(is_own, loss, 0.0), is_written)


@triton.jit
def is_taken(scalars: tl.tensor) -> tl.tensor:
    """Return whether the step is taken. Gradients that are only stored have no scalars."""
    result = tl.full((), 1, tl.int1)
    if scalars is not None:
        result = tl.sum(tl.load(scalars + FIRST_CHECK + tl.arange(0, CHECKS))) == 0
    return result


@triton.jit
def put(
    out: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    scalars: tl.tensor,
    taken: tl.tensor,
    RULE: tl.constexpr,
    PARAMETER: tl.constexpr,
    at: tl.tensor,
    mask: tl.tensor,
    value: tl.tensor,
    gradient: tl.tensor,
    shift: tl.tensor,
) -> tl.tensor:
    """Hand a parameter's gradient to its target, and return how far its `value` fell.

    A step also adds `shift`, unless that is None.
    """
    fall = tl.zeros_like(value)
    if RULE == STORE:
        ar.store(out + at, gradient, mask)
    elif RULE != FROZEN:
        own = scalars + PARAMETER * ROW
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
        mask = tl.where(taken, mask, False)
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
def _put_count(
    count: tl.tensor, scalars: tl.tensor, taken: tl.tensor, PARAMETER: tl.constexpr
) -> None:
    if count is not None:
        tl.store(count, tl.load(scalars + PARAMETER * ROW + COUNT), taken)


@triton.jit
def close_step(
    scalars: tl.tensor,
    taken: tl.tensor,
    w_count: tl.tensor,
    c_count: tl.tensor,
    a_count: tl.tensor,
    bias_count: tl.tensor,
    skipped: tl.tensor,
    loss: tl.tensor,
) -> None:
    """Count the step as taken or as skipped, and add up its loss. Only one program calls this."""
    _put_count(w_count, scalars, taken, HIDDEN_WEIGHT)
    _put_count(c_count, scalars, taken, HIDDEN_BIAS)
    _put_count(a_count, scalars, taken, OUTPUT_WEIGHT)
    _put_count(bias_count, scalars, taken, OUTPUT_BIAS)
    skipped_before = tl.load(skipped)
    tl.debug_barrier()  # every warp reads it, and one writes
    tl.store(skipped, skipped_before + tl.where(taken, 0, 1))
    tl.store(loss, tl.sum(tl.load(scalars + FIRST_LOSS + tl.arange(0, CHECKS))))


@launch.Kernel
def open_step_kernel(
    x_peak: tl.tensor,
    grad_y_peak: tl.tensor,
    loss: tl.tensor,
    norm: tl.tensor,
    settings: tl.tensor,
    w_count: tl.tensor,
    c_count: tl.tensor,
    a_count: tl.tensor,
    bias_count: tl.tensor,
    scalars: tl.tensor,
    programs: int,
) -> None:
    """Open a step whose loss PyTorch has computed. `loss_kernel` opens the others."""
    check = 0 * tl.load(x_peak).to(tl.float32) + 0 * tl.load(grad_y_peak).to(tl.float32)
    put_check(scalars, tl.load(loss), check + 0 * tl.load(norm), programs)
    put_scalars(scalars, settings, w_count, c_count, a_count, bias_count)


def open_step(launches: Launches, targets: Targets, *checked: Pointer) -> None:
    """`checked` holds the largest sizes in x and in grad_y, the loss and the norm."""
    assert targets.step is not None
    settings, counts, _, _ = targets.step
    launches.add(open_step_kernel, 1, CONFIG, *checked, settings, *counts, targets.scalars, 1)


def codes_of(step: Step) -> tuple[int, ...]:
    """Return each parameter's rule."""
    code = _CODES[step.name]
    return tuple([FROZEN.value if state is None else code for state in step.states])


def store_targets(gradients: Sequence[Pointer | None]) -> Targets:
    w, c, a, bias = (Target() if g is None else Target(STORE.value, g) for g in gradients)
    return Targets(w, c, a, bias)


def step_targets(
    launches: Launches,
    codes: Sequence[int],
    weights: Sequence[Any],
    loss: Pointer | None,
    settings: Pointer,
    skipped: Pointer,
    centre: Pointer | None,
    *states: Pointer | None,
) -> Targets:
    """`states` holds each parameter's count, mean and square."""
    each = zip(codes, weights, states[1::3], states[2::3], strict=True)
    w, c, a, bias = (Target(code, *arrays) if code else Target() for code, *arrays in each)
    scalars = launches.empty("scalars", FIRST_LOSS.value + CHECKS.value)
    step = StepPointers(settings, states[::3], skipped, loss or launches.empty("unused loss", 1))
    return Targets(w, c, a, bias, scalars, centre, step)
