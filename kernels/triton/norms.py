"""Device functions of the two path norms. csrc/neuron/norm.h says what each means."""

import triton
import triton.language as tl
from pathnet.kernels.triton import arithmetic as ar


@triton.jit
def term(weight: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    return ar.summand(weight, weight) if ORDER == 2 else tl.abs(weight)


@triton.jit
def size(total: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    return tl.sqrt_rn(total) if ORDER == 2 else total


@triton.jit
def pull(p: tl.tensor, own: tl.tensor, other: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    if ORDER == 2:
        result = tl.where(own == 0, 0.0, p * other / tl.where(own == 0, 1.0, own))
    else:
        result = p * other
    return result


@triton.jit
def direction(weight: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    return weight if ORDER == 2 else tl.where(weight > 0, 1.0, tl.where(weight < 0, -1.0, 0.0))


@triton.jit
def row_sums(
    hidden_weight: tl.tensor,
    neurons: tl.tensor,
    d: int,
    m: int,
    ORDER: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """Return the sums of the hidden weights' terms, without the bias."""
    inputs = tl.arange(0, INPUTS)
    rows = hidden_weight + ar.offsets(ar.clamped(neurons, m), d, inputs)
    dtype: tl.constexpr = hidden_weight.dtype.element_ty
    if ORDER == 1 and dtype != tl.float32 and neurons.shape[0] >= 64:
        # Tensor cores add 16-bit magnitudes in half the instructions. The loop subtracts, since
        # Triton would move an addition into the tensor cores, which truncate.
        totals = tl.zeros((neurons.shape[0], 16), tl.float32)
        minus_ones = tl.full((INPUTS, 16), -1.0, tl.float32).to(dtype)
        for first in range(0, d, INPUTS):
            weights = tl.load(rows + first, (inputs < d - first)[None, :], 0.0)
            totals -= ar.dot(tl.abs(weights), minus_ones, None)
        totals = tl.where((tl.arange(0, 16) == 0)[None, :], totals, 0.0)
    else:
        totals = tl.zeros((neurons.shape[0], INPUTS), tl.float32)
        for first in range(0, d, INPUTS):
            totals += term(ar.load(rows + first, (inputs < d - first)[None, :]), ORDER)
    return tl.sum(totals, 1)


@triton.jit
def outgoing(
    output_weight: tl.tensor,
    neurons: tl.tensor,
    m: int,
    k: int,
    ORDER: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> tl.tensor:
    totals = tl.zeros((OUTPUTS, neurons.shape[0]), tl.float32)
    for first in range(0, k, OUTPUTS):
        outputs = first + tl.arange(0, OUTPUTS)
        mask = (outputs < k)[:, None] & (neurons < m)[None, :]
        totals += term(ar.load(output_weight + ar.offsets(outputs, m, neurons), mask), ORDER)
    return size(tl.sum(totals, 0), ORDER)
