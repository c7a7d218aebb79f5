"""out[i] = Σⱼ relu(l₀[i]·r₀[j])ᵖ (l₁[i]·r₁[j]) … (lₛ[i]·rₛ[j]) values[j], in float32 or float64.

left and right hold their factors side by side, values is (terms, OUTPUTS), and out is
(ranges, rows, OUTPUTS). A program owns a block of rows and a range of terms. Each thread keeps its
rows and their sums in registers, and all threads read the same term. The dot products are too
short for tensor cores.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import triton
import triton.language as tl
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch

MOST_FEATURES = 16
"""Inputs and outputs together. A row of a third derivative then fits in a thread's registers."""

SPAN = tl.constexpr(64)  # terms that are summed apart, so that a long sum keeps its digits
WARPS = 4
ROW_REGISTERS = 96
"""A thread takes several rows, which share each term's loads, while they need at most this many."""

PROGRAMS_AT_ONCE = 4
"""On each multiprocessor."""


@triton.jit
def _activation(z: tl.tensor, POWER: tl.constexpr) -> tl.tensor:
    if POWER == 0:
        result = tl.where(ar.is_active(z), 1.0, 0.0).to(z.dtype)
    else:
        hidden = ar.relu(z)
        result = hidden
        for _ in tl.static_range(1, POWER):
            result *= hidden
    return result


@triton.jit
def _pairs(lefts: tl.tuple, term: tl.tensor, POWER: tl.constexpr, EDGES: tl.constexpr) -> tl.tensor:
    """Each dot product is one chain in the order of its columns, so both sides round it alike."""
    for column in tl.static_range(len(lefts)):
        if (EDGES >> column) & 1:
            z = lefts[column] * tl.load(term + column)
        else:
            z = tl.fma(lefts[column], tl.load(term + column), z)
        if (EDGES >> column) & 2:
            if EDGES % (2 << column) == 1:  # no factor has ended before
                pairs = _activation(z, POWER)
            else:
                pairs *= z
    return pairs


@launch.Kernel
def pair_sum_kernel(
    left: tl.tensor,
    right: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    rows: int,
    terms: int,
    range_terms: int,
    POWER: tl.constexpr,
    WIDTH: tl.constexpr,
    EDGES: tl.constexpr,  # a bit for each factor's first column, and one past the last column
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    program, blocks = tl.program_id(0), tl.cdiv(rows, ROWS)
    own, part = (program % blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS), program // blocks
    lefts: tl.tuple = ()
    for column in tl.static_range(WIDTH):
        lefts += (tl.load(left + own * WIDTH + column, own < rows, 0.0),)
    zeros: tl.tuple = ()
    for _ in tl.static_range(OUTPUTS):
        zeros += (tl.zeros((ROWS,), out.dtype.element_ty),)

    totals, begin = zeros, part * range_terms
    end = tl.minimum(begin + range_terms, terms)
    for first in range(begin, end, SPAN):
        sums = zeros
        for index in range(first, tl.minimum(first + SPAN, end)):
            term = tl.cast(index, tl.int64)
            pairs = _pairs(lefts, right + term * WIDTH, POWER, EDGES)
            added: tl.tuple = ()
            for output in tl.static_range(OUTPUTS):
                added += (tl.fma(pairs, tl.load(values + term * OUTPUTS + output), sums[output]),)
            sums = added
        merged: tl.tuple = ()
        for output in tl.static_range(OUTPUTS):
            merged += (totals[output] + sums[output],)
        totals = merged

    out += (part.to(tl.int64) * rows + own) * OUTPUTS
    for output in tl.static_range(OUTPUTS):
        tl.store(out + output, totals[output], own < rows)


def config_for(width: int, outputs: int, dtype: torch.dtype) -> launch.Config:
    registers = (width + 2 * outputs) * dtype.itemsize // 4
    each = next((rows for rows in (4, 2) if rows * registers <= ROW_REGISTERS), 1)
    return launch.Config(32 * WARPS * each, outputs, 1, WARPS, 1)


def _describe(launches: launch.Launches, numbers: Any, *pointers: Any) -> None:
    programs, config, sizes, power, widths = numbers
    edges = itertools.accumulate(widths, initial=0)
    launches.add(
        pair_sum_kernel,
        programs,
        config,
        *(*pointers, *sizes),
        POWER=power,
        WIDTH=sum(widths),
        EDGES=sum(1 << edge for edge in edges),
        OUTPUTS=config.columns,
        ROWS=config.rows,
    )


_LAUNCHER = launch.Launcher(_describe)


def pair_sum(
    power: int, lefts: Sequence[Tensor], rights: Sequence[Tensor], values: Tensor
) -> Tensor:
    left, right = (side[0] if len(side) == 1 else torch.cat([*side], 1) for side in (lefts, rights))
    (rows, width), (terms, outputs) = left.shape, values.shape
    config = config_for(width, outputs, values.dtype)
    blocks = launch.blocks(rows, config.rows)
    filling = launch.blocks(PROGRAMS_AT_ONCE * launch.gpu(values.device).multiprocessors, blocks)
    range_terms = max(launch.blocks(terms, filling), 2 * SPAN.value)
    ranges, widths = launch.blocks(terms, range_terms), tuple(factor.shape[1] for factor in lefts)
    out = values.new_empty(ranges, rows, outputs)
    numbers = blocks * ranges, config, (rows, terms, range_terms), power, widths
    _LAUNCHER(numbers, left, right, values, out)
    return out.sum(0)
