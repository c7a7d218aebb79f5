"""out = scale · the sum of partial results + bias. The order is fixed, and so are the bits.

partial is (parts, n · k), with one more column for the norm if there is one, and out is (n, k).
A program owns a run of columns.
"""

import triton.language as tl
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch
from pathnet.kernels.triton.call import Parts
from pathnet.kernels.triton.launch import Launches, Pointer

CONFIG = launch.Config(1, 128, 16, 4, 1)


@launch.Kernel
def reduce_kernel(
    partial: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    norm: tl.tensor,
    parts: int,
    n: int,
    k: int,
    with_norm: int,
    scale: float,
    COLUMNS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    size = tl.cast(n, tl.int64) * k
    stride = size + with_norm
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    total = scale * ar.sum_parts(partial + columns, columns < stride, parts, stride, PARTS)
    tl.store(norm + (columns - size), total, (columns == size) & (columns < stride))
    if bias is not None:
        total += ar.load(bias + columns % k, columns < size)
    ar.store(out + columns, total, columns < size)


def reduce(
    launches: Launches,
    partial: Parts,
    out: Pointer,
    n: int,
    k: int,
    scale: float = 1.0,
    bias: Pointer | None = None,
    norm: Pointer | None = None,
) -> None:
    with_norm = int(norm is not None)
    launches.add(
        reduce_kernel,
        launch.blocks(n * k + with_norm, CONFIG.columns),
        CONFIG,
        *(partial.data, bias, out, norm or partial.data),
        *(partial.number, n, k, with_norm, scale),
        COLUMNS=CONFIG.columns,
        PARTS=CONFIG.depth,
    )
