"""What both routes' input gradients share: a product whose terms are the neurons.

A program owns a block of samples and of inputs. A small batch has too few such blocks to fill a
card, so the neurons are then cut into ranges, whose results `reduce` adds.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch
from pathnet.kernels.triton.call import Backward
from pathnet.kernels.triton.operand import Operand
from pathnet.kernels.triton.reduce import reduce


@triton.jit
def place(
    n: int, d: int, ranges: int, SAMPLES: tl.constexpr, INPUTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's range of neurons, block of samples, and inputs."""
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


def run(
    kernel: launch.Kernel, call: Backward, right: Operand, grad_x: Tensor, *left: Tensor
) -> None:
    (n, d), m, tile = grad_x.shape, call.weights.hidden_weight.shape[0], call.tiling.input_backward
    programs = launch.blocks(n, tile.rows) * launch.blocks(d, tile.columns)
    all_steps = launch.blocks(m, tile.depth)
    steps = launch.steps_for_each(all_steps, programs, grad_x.device)
    ranges = launch.blocks(all_steps, steps)
    partial = grad_x.new_empty((ranges, n * d) if ranges > 1 else 1, dtype=torch.float32)
    kernel(
        ranges * programs,
        tile,
        *(*left, right.data, grad_x, partial),
        *(n, d, m, ranges, steps, right.row_stride, right.columns),
        SPLIT=call.tiling.precision == "split",
        SAMPLES=tile.rows,
        INPUTS=tile.columns,
        DEPTH=tile.depth,
    )
    if ranges > 1:
        reduce(partial, None, grad_x, None)
