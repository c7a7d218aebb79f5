"""What both routes' input gradients share: a matmul that sums over the neurons.

A program owns a block of samples and of inputs. A small batch has too few such blocks to fill a
GPU, so the neurons are then cut into ranges, whose results `reduce` adds.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch
from pathnet.kernels.triton.call import Backward, Parts
from pathnet.kernels.triton.launch import Pointer
from pathnet.kernels.triton.reduce import reduce


@triton.jit
def place(
    n: int, d: int, ranges: int, SAMPLES: tl.constexpr, INPUTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's range of neurons, its block of samples, and its inputs."""
    sample_blocks = tl.cdiv(n, SAMPLES)
    row_block, input_block = ar.block_of(ranges * sample_blocks, tl.cdiv(d, INPUTS))
    inputs = input_block * INPUTS + tl.arange(0, INPUTS)
    return row_block // sample_blocks, row_block % sample_blocks, inputs


@triton.jit
def put(
    grad_x: tl.tensor,
    partial: tl.tensor,
    total: tl.tensor,
    part: tl.tensor,
    ranges: int,
    samples: tl.tensor,
    inputs: tl.tensor,
    n: int,
    d: int,
) -> None:
    at, mask = ar.offsets(samples, d, inputs), (samples < n)[:, None] & (inputs < d)[None, :]
    if ranges == 1:
        ar.store(grad_x + at, total, mask)
    else:
        tl.store(partial + part.to(tl.int64) * n * d + at, total, mask)


def input_backward(
    kernel: launch.Kernel,
    call: Backward,
    left: Sequence[Pointer | None],
    right: Pointer,
    grad_x: Pointer,
) -> None:
    """`left` holds the arrays from which the kernel makes its left operand."""
    launches, (n, d, m, _), tiling = call.launches, call.sizes, call.setup.tiling
    config = tiling.input_backward
    programs = launch.blocks(n, config.rows) * launch.blocks(d, config.columns)
    all_iterations = launch.blocks(m, config.depth)
    iterations = launch.iterations_for_each(all_iterations, programs, launches.gpu)
    ranges = launch.blocks(all_iterations, iterations)
    partial = launches.empty("partial grad_x", ranges * n * d if ranges > 1 else 1)
    launches.add(
        kernel,
        ranges * programs,
        config,
        *(*left, right, grad_x, partial),
        *(n, d, m, ranges, iterations, call.setup.output_scale),
        PRECISION=tiling.precision,
        D_ALIGN=launch.alignment(d),
        M_ALIGN=launch.alignment(m),
        SAMPLES=config.rows,
        INPUTS=config.columns,
        DEPTH=config.depth,
    )
    if ranges > 1:
        reduce(launches, Parts(partial, ranges), grad_x, n, d)
