"""Probes: the small problems of the first-use check, on which each term of each kernel shows.

Their numbers are small and whole, so every matmul and sum is exact, and one missing term stands
out against rounding. No two scalars are alike, and none is 0 or 1.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pathnet.kernels import passes
from pathnet.kernels.contract import Request, Route, Settings, State, Step, Weights, norm_dtype

Results = Sequence[Tensor | None]

GRAD_NORM = 0.375
OUTPUT_SCALE = 2.0  # no kernel is compiled for a scale, so this one stands for all

THREE_FULL_PARTS = 1 + 2**-8 - 2**-17 - 2**-23
"""Split into bfloat16, each part is as large as can be. A lost matmul costs 64 units or more."""

NEARLY_ONE = 1 - 2**-23
"""This rounds to 1 in TF32 and in 16 bits, but does not truncate to 1."""

BEYOND_FLOAT32 = 1 + 2**-30
"""This rounds to 1 in float32. In float64 its small multiples are exact."""


class ProbeShape(NamedTuple):
    n: int
    d: int
    m: int
    fractions: bool = False  # the operands' last bits count
    one_neuron: bool = False  # only one neuron has output weights

    def request(self, like: Request) -> Request:
        d, m = alike(self.d, like.d), alike(self.m, like.m)
        return like._replace(n=self.n, d=d, m=m, output_scale=OUTPUT_SCALE, density=1.0)


SHAPES = (
    ProbeShape(171, 272, 144),  # a long loop over the inputs, and no sum cut into ranges
    ProbeShape(299, 48, 1168, fractions=True),  # ranges of samples and of neurons; two bands
    ProbeShape(299, 16, 16, one_neuron=True),  # any GPU splits its sums over the samples
)


def alike(multiple_of_16: int, size: int) -> int:
    """Return a size whose rows are aligned as those of `size`, so that it runs the same code."""
    return multiple_of_16 + math.gcd(size, 8) % 8


class Draws:
    """The same numbers each time, in float64 on the host, from a generator of their own."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, choices: Sequence[float], *shape: int) -> Tensor:
        picks = torch.randint(len(choices), shape, generator=self._generator, device="cpu")
        return torch.tensor(choices, dtype=torch.float64, device="cpu")[picks]

    def weights(self, d: int, m: int, k: int) -> Weights:
        weights = self((-1, 0, 1), m, d), self((-3, -2, 0, 1), m), self((-2, -1, 1, 2), k, m)
        weights[0][:, -1] = self((-1, 1), m)
        weights[0][3:4] = weights[1][3:4] = weights[2][:, 5:6] = 0  # where the norm has a kink
        return Weights(*weights, self((-5, 7), k))


def placed(
    tensors: Sequence[Any], dtypes: Sequence[torch.dtype | None], device: torch.device | None
) -> list[Any]:
    """Round tensors to their dtypes, and move them to the device or else back to float64."""
    pairs = zip(tensors, dtypes, strict=True)
    rounded = [None if dtype is None else t.to(dtype, copy=True) for t, dtype in pairs]
    return [t if t is None else t.to(device or torch.float64) for t in rounded]


class Probe:
    """The tensors of one problem, on a device or in float64. Solving it uses them up."""

    def __init__(
        self, shape: ProbeShape, request: Request, route: str, device: torch.device | None
    ) -> None:
        self.request, draw = shape.request(request), Draws()
        n, d, m, k = shape.n, self.request.d, self.request.m, request.k
        x, grad_y = draw((-1, 0, 1), n, d), draw((-2, -1, 1, 2), n, k)
        weights = draw.weights(d, m, k)
        if shape.fractions:
            _add_fractions(x, grad_y, weights, request, route)
        if shape.one_neuron:
            _leave_one_neuron(weights, request)
        dtypes = request.dtype, request.dtype, *request.weight_dtypes
        self.x, self.grad_y, *rest = placed([x, grad_y, *weights], dtypes, device)
        self.weights = Weights._make(rest)
        self.scalar = self.x.new_full((), GRAD_NORM, dtype=norm_dtype(self.x.dtype))
        self.step = None if request.rule == "store" else self._step(draw)

    def _step(self, draw: Draws) -> Step:
        rule, first, settings = self.request.rule, self.weights.hidden_weight, []
        states: list[State | None] = []
        for index, weight in enumerate(self.weights):
            own = 1 + index / 4
            decays = (own / 4, 0.0) if index % 2 or rule != "adam" else (0.0, own / 8)
            beta1 = 0.0 if rule == "sgd" else 0.3125 * own
            settings.append(Settings(own / 2, beta1, 0.875 / own, 2 * own, *decays))
            if weight is None or not self.request.needs_grad[1 + index]:
                states.append(None)
                continue
            count = first.new_full((), 1 + index, dtype=torch.float32)
            mean, square = (draw(c, *weight.shape).to(weight) for c in ((-9, 5), (64, 100)))
            kept = {"adam": State(count, mean, square), "momentum": State(mean=mean)}
            states.append(kept.get(rule, State()))
        table = first.new_tensor(settings, dtype=torch.float64)
        skipped = first.new_zeros((), dtype=torch.int64)
        centre = draw((-0.5, 0.25), first.shape[1]).to(first) if self.request.centred else None
        return Step(rule, states, settings, table, skipped, self.scalar, self.scalar, centre)

    def solve(self, route: Route, recomputes: bool) -> Results:
        """Return every result. With `recomputes`, also run the forward that saves nothing."""
        x, weights, needs_grad = self.x, self.weights, self.request.needs_grad
        bad_x = x[:1] * math.nan
        if not self.request.training:
            return *route.forward(x, weights, None), route.forward(bad_x, weights, None)[0]
        y, norm, saved = passes.forward(route, None, x, weights)
        bad_y, _, bad_saved = passes.forward(route, None, bad_x, weights)
        found = [y, norm, bad_y, *(route.forward(x, weights, None) if recomputes else ())]
        grad_norm = self.scalar if self.request.order else None
        if self.step is None:
            given = x, weights, saved, self.grad_y, grad_norm
            return *found, *passes.backward(route, None, *given, needs_grad)
        step, row, grad_row, bad = self.step, x[:1], self.grad_y[:1], self.scalar * math.inf
        for rows, grad_rows, spoiled in (  # none of these may change anything
            (bad_x, grad_row, step),
            (row, grad_row * math.inf, step),
            (row, grad_row, step._replace(loss=bad)),
            (row, grad_row, step._replace(norm=bad)),
        ):
            route.backward(rows, weights, bad_saved, grad_rows, grad_norm, None, spoiled)
        grad_x = torch.empty_like(x) if needs_grad[0] else None
        route.backward(x, weights, saved, self.grad_y, grad_norm, grad_x, step)
        return *found, grad_x, *self.stepped()

    def stepped(self) -> Results:
        """Return all that a step may change."""
        assert self.step is not None
        return *self.weights, self.step.skipped, *(t for s in self.step.states if s for t in s)


def pair_sum_operands(
    widths: Sequence[int], outputs: int, dtype: torch.dtype, device: torch.device | None
) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """Return operands that go past one block of rows and one range of terms. One row is NaN.

    Most entries of a wide factor are zero, or the largest powers would hide the others.
    """
    draw, rows, terms = Draws(), 515, 135

    def factor(count: int, width: int) -> Tensor:
        drawn = draw((-1, 1, *[0] * (width // 2)), count, width)
        drawn[:, -1] = draw((-1, 1), count)
        return drawn

    lefts, rights = ([factor(count, width) for width in widths] for count in (rows, terms))
    lefts[0][1], lefts[0][2] = math.nan, 0
    values = draw((-2, -1, 1, 2), terms, outputs)
    for operand in *lefts, *rights[1:], values:  # each z that is zero must stay so
        operand *= BEYOND_FLOAT32
    found = [*lefts, *rights, values]
    *found, values = placed(found, [dtype] * len(found), device)
    return found[: len(widths)], found[len(widths) :], values


def _leave_one_neuron(weights: Weights, request: Request) -> None:
    """Make the last bits of one neuron's output count. Among many neurons they cancel."""
    weights.output_weight[:, 1:] = 0
    if request.dtype == torch.float32 and not request.tf32:
        weights.output_weight.mul_(THREE_FULL_PARTS)


def _add_fractions(
    x: Tensor, grad_y: Tensor, weights: Weights, request: Request, route: str
) -> None:
    """Make each operand's last bits count. Each z is near a half, clear of ReLU's kink."""
    hidden_weight, hidden_bias, output_weight, _ = weights
    if request.weight_dtypes[1] is None:  # the first input stands in for the bias
        x[:, 0], hidden_weight[:, 0] = 1, 0.5
    elif hidden_bias is not None:
        hidden_bias += 0.5
    if request.dtype != torch.float32 or request.tf32:
        for tensor in (x, grad_y, hidden_weight, output_weight):
            tensor *= NEARLY_ONE
        return
    x *= THREE_FULL_PARTS
    hidden_weight *= THREE_FULL_PARTS
    if route == "dense":  # each element of its third operand is then such a number too
        n, k = grad_y.shape
        grad_y *= torch.eye(k, device="cpu")[torch.arange(n, device="cpu") % k] * THREE_FULL_PARTS
