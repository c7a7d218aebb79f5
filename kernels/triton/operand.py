"""A product's operand, made ready for tensor cores: scale[:, None] * source at some precision.

source is (rows, d). Split, it becomes (rows, 3, d padded to 16) bfloat16 parts, zero in the
padding. For TF32 it is rounded. Done once here, that work stays out of the products' inner loops,
whose loads are then aligned and asynchronous for any d. A program owns one tile.
"""

from typing import NamedTuple

import torch
from torch import Tensor

import triton.language as tl
from pathnet.kernels.contract import padded
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch
from pathnet.kernels.triton.tiles import Precision

TILES = launch.Tiles(8, 128, 1, 4, 1)


@launch.kernel("row_count", "scaled")
def operand_kernel(
    source: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    row_count: int,
    scaled: int,
    d: int,
    columns_out: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(columns_out, COLUMNS)
    rows = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    live = (rows < row_count)[:, None]
    value = ar.load(source + ar.offsets(rows, d, columns), live & (columns < d)[None, :])
    value *= tl.load(scale + rows, (rows < row_count) & (scaled != 0), 1.0).to(tl.float32)[:, None]
    mask = live & (columns < columns_out)[None, :]
    if out.dtype.element_ty == tl.float32:
        tl.store(
            out + ar.offsets(rows, columns_out, columns), ar.operand_of(value, tl.float32), mask
        )
    else:
        high, middle, low = ar.split(value)
        to = out + ar.offsets(rows.to(tl.int64) * 3, columns_out, columns)
        tl.store(to, high, mask)
        tl.store(to + columns_out, middle, mask)
        tl.store(to + columns_out + columns_out, low, mask)


class Operand(NamedTuple):
    """As `arithmetic.add_product` loads it."""

    data: Tensor
    row_stride: int
    columns: int  # that can be read; also the stride between parts


def operand(source: Tensor, precision: Precision, scale: Tensor | None = None) -> Operand:
    """Only a split operand takes in the scale."""
    rows, d = source.shape
    if precision == "half":
        return Operand(source, d, d)
    columns, split = padded(d, 16), precision == "split"
    stride = 3 * columns if split else columns
    out = source.new_empty(rows, stride, dtype=torch.bfloat16 if split else torch.float32)
    operand_kernel(
        launch.blocks(rows, TILES.rows) * launch.blocks(columns, TILES.columns),
        TILES,
        *(source, source if scale is None else scale, out),
        *(rows, int(split and scale is not None), d, columns),
        ROWS=TILES.rows,
        COLUMNS=TILES.columns,
    )
    return Operand(out, stride, columns)
