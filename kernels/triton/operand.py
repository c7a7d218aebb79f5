"""The three bfloat16 parts of scale[:, None] * source, for products at float32 accuracy.

source is (rows, d) and the result is (rows, 3, d padded to 16), zero in the padding. Done once
here, the splitting stays out of the products' inner loops, whose loads are then aligned and
asynchronous for any d. A program owns one tile.
"""

from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from pathnet.kernels.contract import padded
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch, tiles

TILES = launch.Tiles(8, 128, 1, 4, 1)


@triton.jit(do_not_specialize=["row_count"])
def split_kernel(
    source: tl.tensor,
    scale: tl.tensor,
    parts: tl.tensor,
    row_count: int,
    d: int,
    part_stride: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(part_stride, COLUMNS)
    rows = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    live = (rows < row_count)[:, None]
    value = ar.load(source + ar.offsets(rows, d, columns), live & (columns < d)[None, :])
    if scale is not None:
        value *= ar.load(scale + rows, rows < row_count)[:, None]
    high, middle, low = ar.split(value)
    to = parts + ar.offsets(rows.to(tl.int64) * 3, part_stride, columns)
    mask = live & (columns < part_stride)[None, :]
    tl.store(to, high, mask)
    tl.store(to + part_stride, middle, mask)
    tl.store(to + part_stride + part_stride, low, mask)


class Operand(NamedTuple):
    """The right operand of a product, as `arithmetic.add_product` loads it."""

    data: Tensor
    row_stride: int
    columns: int  # that can be read; also the stride between parts
    split: bool


def operand(source: Tensor, scale: Tensor | None, x: Tensor) -> Operand:
    """`source` at x's precision. Only a split operand takes in the scale."""
    rows, d = source.shape
    if tiles.precision(x) != "split":
        return Operand(source, d, d, False)
    stride = padded(d, 16)
    parts = source.new_empty(rows, 3, stride, dtype=torch.bfloat16)
    programs = launch.blocks(rows, TILES.rows) * launch.blocks(stride, TILES.columns)
    arguments = source, scale, parts, rows, d, stride
    launch.launch(split_kernel, programs, TILES, *arguments, ROWS=TILES.rows, COLUMNS=TILES.columns)
    return Operand(parts, 3 * stride, stride, True)
