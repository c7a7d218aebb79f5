"""The end of the hidden weights' backward, on either route: ∂W = scale G + the subgradient.

A product's program finishes its own tile of G. Where the samples are split, programs write partial
sums instead, `reduce` adds them, and `finish_kernel` takes it from there.
"""

from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from pathnet.kernels.contract import Weights
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch, neuron_backward, norms, rules
from pathnet.kernels.triton.reduce import reduce
from pathnet.kernels.triton.tiles import Tiling

TILES = launch.Tiles(16, 32, 1, 4, 1)


@triton.jit
def _strips(
    total: tl.tensor,
    scale: tl.tensor,
    pull: tl.tensor,
    hidden_weight: tl.tensor,
    out: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    scalars: tl.tensor,
    neurons: tl.tensor,
    first_input: tl.tensor,
    d: int,
    m: int,
    RULE: tl.constexpr,
    ORDER: tl.constexpr,
) -> tl.tensor:
    """By strips of 32 inputs: a whole tile of weights and moments beside G would spill."""
    ROWS: tl.constexpr = total.shape[0]
    HALF: tl.constexpr = total.shape[1] // 2
    if HALF >= 32:
        low, high = tl.split(tl.permute(tl.reshape(total, (ROWS, 2, HALF)), (0, 2, 1)))
        dot = _strips(
            low, scale, pull, hidden_weight, out, means, squares, scalars,
            neurons, first_input, d, m, RULE, ORDER,
        )  # fmt: skip
        dot += _strips(
            high, scale, pull, hidden_weight, out, means, squares, scalars,
            neurons, first_input + HALF, d, m, RULE, ORDER,
        )  # fmt: skip
    else:
        inputs = first_input + tl.arange(0, 2 * HALF)
        at, mask = ar.offsets(neurons, d, inputs), (neurons < m)[:, None] & (inputs < d)[None, :]
        weights = ar.load(hidden_weight + at, mask)
        gradient = scale[:, None] * total
        if ORDER != 0:
            gradient += pull[:, None] * norms.direction(weights, ORDER)
        rules.put(
            out, means, squares, scalars, RULE, rules.HIDDEN_WEIGHT, at, mask, weights, gradient
        )
        dot = tl.sum(tl.where(mask, weights * total, 0.0), 1)
    return dot


@triton.jit
def finish(
    total: tl.tensor,
    hidden_weight: tl.tensor,
    output_weight: tl.tensor,
    saved: tl.tensor,
    grad_norm: tl.tensor,
    out: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    scalars: tl.tensor,
    neurons: tl.tensor,
    first_input: tl.tensor,
    d: int,
    m: int,
    k: int,
    SCALED: tl.constexpr,
    RULE: tl.constexpr,
    ORDER: tl.constexpr,
) -> tl.tensor:
    """Hand a tile's gradient to its rule, and return its W·G. SCALED takes a as the scale."""
    live = neurons < m
    scale = tl.full((neurons.shape[0],), 1.0, tl.float32)
    if SCALED:
        scale = ar.load(output_weight + neurons, live)
    pull = scale
    if ORDER != 0:
        if SCALED:
            outgoing = tl.abs(scale)
        else:
            outgoing = norms.outgoing(output_weight, neurons, m, k, ORDER, ar.OUTPUTS)
        pull = norms.pull(
            tl.load(grad_norm), ar.load(ar.saved_norms(saved) + neurons, live), outgoing, ORDER
        )
    return _strips(
        total, scale, pull, hidden_weight, out, means, squares, scalars,
        neurons, first_input, d, m, RULE, ORDER,
    )  # fmt: skip


@triton.jit
def put_partial(
    partial: tl.tensor,
    part: tl.tensor,
    total: tl.tensor,
    neurons: tl.tensor,
    inputs: tl.tensor,
    d: int,
    m: int,
) -> None:
    to = partial + part.to(tl.int64) * m * d + ar.offsets(neurons, d, inputs)
    tl.store(to, total, (neurons < m)[:, None] & (inputs < d)[None, :])


@launch.kernel("m", "first_part")
def finish_kernel(
    totals: tl.tensor,
    hidden_weight: tl.tensor,
    output_weight: tl.tensor,
    saved: tl.tensor,
    grad_norm: tl.tensor,
    out: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    scalars: tl.tensor,
    sums: tl.tensor,
    d: int,
    m: int,
    k: int,
    first_part: int,
    RULE: tl.constexpr,
    ORDER: tl.constexpr,
    NEURONS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    neuron_block, input_block = ar.block_of(tl.cdiv(m, NEURONS), tl.cdiv(d, INPUTS))
    neurons = neuron_block * NEURONS + tl.arange(0, NEURONS)
    inputs = input_block * INPUTS + tl.arange(0, INPUTS)
    mask = (neurons < m)[:, None] & (inputs < d)[None, :]
    dot = finish(
        ar.load(totals + ar.offsets(neurons, d, inputs), mask),
        hidden_weight, output_weight, saved, grad_norm, out, means, squares, scalars,
        neurons, input_block * INPUTS, d, m, k, sums is not None, RULE, ORDER,
    )  # fmt: skip
    if sums is not None:
        part = first_part + input_block
        neuron_backward.put_one_output(sums, part, dot, tl.zeros_like(dot), 0.0, neurons, m)


class Backward(NamedTuple):
    """What the launches of one backward share."""

    tiling: Tiling
    order: int
    x: Tensor
    weights: Weights
    saved: Tensor
    grad_y: Tensor
    grad_norm: Tensor | None
    targets: rules.Targets

    @property
    def finishing(self) -> tuple[Tensor | None, ...]:
        """The tensors that `finish` takes."""
        hidden_weight, _, output_weight, _ = self.weights
        target = *self.targets.hidden_weight[1:], self.targets.scalars
        return hidden_weight, output_weight, self.saved, self.grad_norm, *target

    def sample_ranges(self, programs: int) -> tuple[int, int]:
        """The words of 32 samples in each range, and the number of ranges."""
        words = launch.blocks(self.x.shape[0], 32)
        if not self.tiling.split_samples:
            return words, 1
        each = launch.steps_for_each(words, programs, self.x.device)
        return each, launch.blocks(words, each)

    def empty_partial(self, ranges: int) -> Tensor | None:
        size = self.weights.hidden_weight.numel()
        split = self.tiling.split_samples
        return self.x.new_empty(ranges, size, dtype=torch.float32) if split else None

    def finish_partial(self, partial: Tensor, sums: Tensor | None = None) -> None:
        """The mask route gives `sums`, whose last parts get W·G."""
        (m, d), k = self.weights.hidden_weight.shape, self.grad_y.shape[1]
        totals, input_blocks = partial.new_empty(m, d), launch.blocks(d, TILES.columns)
        reduce(partial, None, totals, None)
        finish_kernel(
            launch.blocks(m, TILES.rows) * input_blocks,
            TILES,
            *(totals, *self.finishing, sums),
            *(d, m, k, 0 if sums is None else len(sums) - input_blocks),
            RULE=self.targets.hidden_weight.rule,
            ORDER=self.order,
            NEURONS=TILES.rows,
            INPUTS=TILES.columns,
        )
