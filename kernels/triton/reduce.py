"""out = the sum of partial results, in a fixed order: no atomics, so the same bits every time.

partial is (parts, n * k), with one more column for the norm if there is one, and out is (n, k).
A program owns a run of columns.
"""

from torch import Tensor

import triton.language as tl
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch

TILES = launch.Tiles(16, 128, 1, 4, 1)


@launch.kernel("parts", "n", "k", "with_norm")
def reduce_kernel(
    partial: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    norm: tl.tensor,
    parts: int,
    n: int,
    k: int,
    with_norm: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    size = tl.cast(n, tl.int64) * k
    stride = size + with_norm
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    totals = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, parts, ROWS):
        rows = first + tl.arange(0, ROWS)
        mask = (rows < parts)[:, None] & (columns < stride)[None, :]
        totals += ar.load(partial + ar.offsets(rows, stride, columns), mask)
    total = tl.sum(totals, 0)
    tl.store(norm + (columns - size), total, (columns == size) & (columns < stride))
    if bias is not None:
        total += ar.load(bias + columns % k, columns < size)
    ar.store(out + columns, total, columns < size)


def reduce(partial: Tensor, bias: Tensor | None, out: Tensor, norm: Tensor | None) -> None:
    parts, stride = partial.shape
    reduce_kernel(
        launch.blocks(stride, TILES.columns),
        TILES,
        *(partial, bias, out, partial if norm is None else norm),
        *(parts, *out.shape, int(norm is not None)),
        ROWS=TILES.rows,
        COLUMNS=TILES.columns,
    )
