"""The samples' operands of Mᵀ(g ⊙ x), in the mask route's backward.

In float32 the right operand is g ⊙ x, split into three parts. At a lower precision g ⊙ x would
round, so g goes into the left operand, where M ⊙ g is exact. It comes from a table that holds,
for each word of samples, their 32 bits and then their 32 values of g in float32.

The table has the bits because Triton builds a left operand directly in the tensor cores' registers
only if all of it derives from loads, and prefetches only loads of four bytes or more. With
`tl.arange` for the bits, M ⊙ g would pass through shared memory in each iteration.
"""

from typing import NamedTuple

import torch

import triton
import triton.language as tl
from pathnet.kernels.contract import padded
from pathnet.kernels.triton import arithmetic as ar
from pathnet.kernels.triton import launch, operand
from pathnet.kernels.triton.call import Backward
from pathnet.kernels.triton.launch import Pointer

CONFIG = launch.Config(512, 1, 1, 4, 1)


class Operands(NamedTuple):
    """Both are None if no gradient needs the matmul."""

    x: Pointer | None = None
    table: Pointer | None = None


@triton.jit
def put_table(
    table: tl.tensor, g: tl.tensor, samples: tl.tensor, n: int, dtype: tl.constexpr
) -> None:
    """Store these samples' entries. g is zero past the last sample."""
    to, live = table + samples.to(tl.int64) // 32 * 64 + samples % 32, samples < ar.padded(n, 32)
    tl.store(to, 1 << (samples % 32), live)
    tl.store(to + 32, ar.operand_of(g, dtype).to(tl.float32).to(tl.int32, bitcast=True), live)


@triton.jit
def masked_gradients(
    table: tl.tensor, words: tl.tensor, word: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """Return M ⊙ g for one word of samples. `words` is a column with each neuron's bits."""
    entries = table + word * 64 + tl.arange(0, 32)
    bits, g = tl.load(entries), tl.load(entries + 32).to(tl.float32, bitcast=True)
    on, off = ar.rounded(g, dtype), ar.rounded(0 * g, dtype)  # 0 * NaN is NaN
    return tl.where((words & bits[None, :]) != 0, on[None, :], off[None, :])


@launch.Kernel
def table_kernel(grad_y: tl.tensor, table: tl.tensor, n: int, SAMPLES: tl.constexpr) -> None:
    samples = tl.program_id(0) * SAMPLES + tl.arange(0, SAMPLES)
    put_table(table, ar.load(grad_y + samples, samples < n), samples, n, grad_y.dtype.element_ty)


def _needs_matmul(call: Backward) -> bool:
    return bool(call.targets.hidden_weight.rule or call.targets.output_weight.rule)


def _empty_table(call: Backward) -> Pointer:
    return call.launches.empty("table of g", 2 * padded(call.sizes.n, 32), torch.int32)


def empty(call: Backward) -> Operands:
    """Reserve the operands, for the loss's kernel to fill."""
    (n, d, _, _), precision = call.sizes, call.setup.tiling.precision
    if not _needs_matmul(call):
        return Operands()
    if precision == "split":
        return Operands(operand.empty(call.launches, n, d, "split"))
    if precision == "tf32":
        return Operands(operand.empty(call.launches, n, d, "transposed"), _empty_table(call))
    return Operands(call.layer.x, _empty_table(call))


def prepare(call: Backward) -> Operands:
    """Add the launches that make the operands from x and grad_y."""
    (n, d, _, _), precision = call.sizes, call.setup.tiling.precision
    if not _needs_matmul(call):
        return Operands()
    x = operand.for_row_sums(call.launches, call.layer.x, n, d, precision, call.grad_y)
    if precision == "split":
        return Operands(x)
    table, programs = _empty_table(call), launch.blocks(n, CONFIG.rows)
    call.launches.add(table_kernel, programs, CONFIG, call.grad_y, table, n, SAMPLES=CONFIG.rows)
    return Operands(x, table)
