"""A (rows, d) matrix, made ready to be a matmul's right operand on tensor cores.

    split       (rows, 3, d padded to 16) bfloat16 parts, each row times an optional scale
    rounded     (rows, d padded to 16), rounded to TF32
    transposed  (d, rows padded to 32), rounded to TF32

The padding is zero. Done once here, this work stays out of the matmuls' loops, whose loads are then
aligned and asynchronous for any d. Tensor cores transpose only 16-bit operands, so a TF32 matmul
that sums over the rows needs the third layout. A 16-bit operand is read as it is.

A program owns one tile.
"""

from typing import Literal

import torch

import triton
import triton.language as tl
from pathnet.kernels.contract import padded
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch
from pathnet.kernels.triton.launch import Launches, Pointer
from pathnet.kernels.triton.tiles import Precision

Layout = Literal["split", "rounded", "transposed"]

ROW_CONFIG = launch.Config(8, 128, 1, 4, 1)
TRANSPOSED_CONFIG = launch.Config(32, 32, 1, 4, 1)


@triton.jit
def row_layout(d: int, PRECISION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the stride between rows, and the readable columns: also the stride between parts."""
    columns = d if PRECISION == "half" else ar.padded(d, 16)
    return 3 * columns if PRECISION == "split" else columns, columns


@triton.jit
def tile_for_row_sums(
    operand: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    row_count: int,
    d: int,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the pointers, the mask and the stride between parts, for 32 rows of `for_row_sums`."""
    stride, columns = row_layout(d, PRECISION)
    if PRECISION == "tf32":
        at = rows[:, None] + inputs.to(tl.int64)[None, :] * ar.padded(row_count, 32)
        readable = (inputs < d)[None, :]
    else:
        at = ar.offsets(rows, stride, inputs)
        readable = (rows < row_count)[:, None] & (inputs < columns)[None, :]
    return operand + at, readable, columns


@triton.jit
def put(
    out: tl.tensor,
    value: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    row_count: int,
    d: int,
    LAYOUT: tl.constexpr,
) -> None:
    """Store a tile, which is zero outside the matrix."""
    columns = ar.padded(d, 16)
    mask = (rows < row_count)[:, None] & (inputs < columns)[None, :]
    if LAYOUT == "split":
        high, middle, low = ar.split(value)
        to = out + ar.offsets(rows.to(tl.int64) * 3, columns, inputs)
        tl.store(to, high, mask)
        tl.store(to + columns, middle, mask)
        tl.store(to + columns + columns, low, mask)
    else:
        at = ar.offsets(rows, columns, inputs)
        if LAYOUT == "transposed":
            at, mask, _ = tile_for_row_sums(0, rows, inputs, row_count, d, "tf32")
        tl.store(out + at, ar.operand_of(value, tl.float32), mask)


@launch.Kernel
def operand_kernel(
    source: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    row_count: int,
    d: int,
    scaled: int,
    LAYOUT: tl.constexpr,
    D_ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    d = ar.multiple_of(d, D_ALIGN)
    across = tl.cdiv(d, INPUTS)
    rows = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    inputs = tl.program_id(0) % across * INPUTS + tl.arange(0, INPUTS)
    live = rows < row_count
    value = ar.load(source + ar.offsets(rows, d, inputs), live[:, None] & (inputs < d)[None, :])
    if LAYOUT == "split":
        value *= tl.load(scale + rows, live & (scaled != 0), 1.0).to(tl.float32)[:, None]
    put(out, value, rows, inputs, row_count, d, LAYOUT)


def empty(launches: Launches, rows: int, d: int, layout: Layout) -> Pointer:
    if layout == "split":
        return launches.empty("split operand", rows * 3 * padded(d, 16), torch.bfloat16)
    count = rows * padded(d, 16) if layout == "rounded" else d * padded(rows, 32)
    return launches.empty(f"{layout} operand", count)


def _convert(
    launches: Launches, source: Pointer, rows: int, d: int, layout: Layout, scale: Pointer | None
) -> Pointer:
    config = TRANSPOSED_CONFIG if layout == "transposed" else ROW_CONFIG
    out = empty(launches, rows, d, layout)
    launches.add(
        operand_kernel,
        launch.blocks(rows, config.rows) * launch.blocks(d, config.columns),
        config,
        *(source, scale or source, out, rows, d, int(scale is not None)),
        LAYOUT=layout,
        D_ALIGN=launch.alignment(d),
        ROWS=config.rows,
        INPUTS=config.columns,
    )
    return out


def for_input_sums(
    launches: Launches, source: Pointer, rows: int, d: int, precision: Precision
) -> Pointer:
    """Return the operand of a matmul that sums over the d inputs."""
    if precision == "half":
        return source
    return _convert(launches, source, rows, d, "split" if precision == "split" else "rounded", None)


def for_row_sums(
    launches: Launches,
    source: Pointer,
    rows: int,
    d: int,
    precision: Precision,
    scale: Pointer | None = None,
) -> Pointer:
    """Return the operand of a matmul that sums over the rows. Only a split one takes the scale."""
    if precision == "half":
        return source
    if precision == "tf32":
        return _convert(launches, source, rows, d, "transposed", None)
    return _convert(launches, source, rows, d, "split", scale)
