"""A tile of z = W xᵀ + c, by one of three loops over the inputs.

`plain` serves every precision. In float32 an H100 waits after each of its six matmuls, which costs
little only while other programs share the multiprocessor. `stacked` lays the parts side by side, so
that the six run as two. `overlapped` takes weights that were split beforehand, and hardly waits.

`left` and `right` point to the rows of W and the columns of xᵀ. `columns` is the stride between
the parts of a split operand.
"""

import triton
import triton.language as tl
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import norms

SPAN = tl.constexpr(256)
"""The inputs whose largest matmuls the overlapped loop sums inside the tensor cores."""

# The five small matmuls, by the parts that they pair, from the last digit. Part 0 is the highest.
LEFT_PARTS, RIGHT_PARTS = tl.constexpr(0x01102), tl.constexpr(0x10120)


@triton.jit
def _part(digits: tl.constexpr, matmul: tl.tensor) -> tl.tensor:
    return (tl.full((), digits, tl.int32) >> (4 * matmul)) & 3


@triton.jit
def _no_terms(left: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """Start a sum for each 16 bytes of a row. One thread holds those, so none shuffles."""
    pieces: tl.constexpr = DEPTH * left.dtype.element_ty.primitive_bitwidth // 128
    return tl.zeros((left.shape[0], pieces), tl.float32)


@triton.jit
def _add_terms(sums: tl.tensor, weights: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    terms = norms.term(weights.to(tl.float32), ORDER)
    each: tl.constexpr = weights.shape[1] // sums.shape[1]
    return sums + tl.sum(tl.reshape(terms, (sums.shape[0], sums.shape[1], each)), 2)


@triton.jit
def plain(
    z: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    d: int,
    columns: int,
    PRECISION: tl.constexpr,
    ORDER: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return z plus the matmul, and each row's sum of the terms of the norm of this ORDER."""
    dtype: tl.constexpr = tl.float32 if PRECISION == "split" else right.dtype.element_ty
    inputs, sums = tl.arange(0, DEPTH), _no_terms(left, DEPTH)
    left, right = left + inputs[None, :], right + inputs[:, None]
    for first in range(0, d, DEPTH):
        weights = tl.load(left + first, (inputs < d - first)[None, :], 0.0)
        present = (inputs < columns - first)[:, None]
        z = ar.add_matmul(z, weights, right + first, present, columns, dtype, PRECISION, False)
        if ORDER != 0:
            z, sums = ar.waited_for(z), _add_terms(sums, weights, ORDER)
    return z, tl.sum(sums, 1)


@triton.jit
def _beside(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    both = tl.permute(tl.join(first, second), (0, 2, 1))
    return tl.reshape(both, (first.shape[0], 2 * first.shape[1]))


@triton.jit
def stacked(
    z: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    d: int,
    columns: int,
    ORDER: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Do what `plain` does in float32, in two matmuls. The four smallest come first."""
    inputs, four, two = tl.arange(0, DEPTH), tl.arange(0, 4 * DEPTH), tl.arange(0, 2 * DEPTH)
    left += inputs[None, :]
    small = right + (_part(RIGHT_PARTS, four // DEPTH) * columns + four % DEPTH)[:, None]
    large = right + ((1 - two // DEPTH) * columns + two % DEPTH)[:, None]
    sums = _no_terms(left, DEPTH)
    for first in range(0, d, DEPTH):
        weights = tl.load(left + first, (inputs < d - first)[None, :], 0.0)
        high, middle, low = ar.split(weights)
        theirs = tl.load(small + first, (four % DEPTH < columns - first)[:, None], 0.0)
        short = ar.dot(_beside(_beside(low, high), _beside(middle, middle)), theirs, None)
        theirs = tl.load(large + first, (two % DEPTH < columns - first)[:, None], 0.0)
        z += ar.dot(_beside(high, high), theirs, short)
        if ORDER != 0:
            sums = _add_terms(sums, weights, ORDER)
    return z, tl.sum(sums, 1)


@triton.jit
def overlapped(
    z: tl.tensor, left: tl.tensor, right: tl.tensor, columns: int, DEPTH: tl.constexpr
) -> tl.tensor:
    """Triton leaves a matmul in flight only if it alone uses its accumulator in a loop."""
    inputs, short = tl.arange(0, DEPTH), tl.zeros_like(z)
    left, right = left + inputs[None, :], right + inputs[:, None]
    for iteration in range(5 * tl.cdiv(columns, DEPTH)):
        first, matmul = iteration // 5 * DEPTH, iteration % 5
        present = inputs < columns - first
        ours = left + _part(LEFT_PARTS, matmul) * columns + first
        theirs = right + _part(RIGHT_PARTS, matmul) * columns + first
        short = ar.dot(
            tl.load(ours, present[None, :], 0.0), tl.load(theirs, present[:, None], 0.0), short
        )
    z += short
    for start in range(0, columns, SPAN):
        short = tl.zeros_like(z)
        for first in range(start, tl.minimum(start + SPAN, columns), DEPTH):
            present = inputs < columns - first
            ours = tl.load(left + first, present[None, :], 0.0)
            short = ar.dot(ours, tl.load(right + first, present[:, None], 0.0), short)
        z += short
    return z
