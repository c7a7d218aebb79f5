"""Device functions that the kernels share: products on tensor cores, ReLU, signs and rounding.

A float32 is exactly the sum of three bfloat16 parts. Of the nine products of two such sums, six
reach float32's last place. A 0/1 mask has one part, so its products take three.
"""

import triton
import triton.language as tl
from pathnet.kernels import contract

# The interpreter multiplies bfloat16 wrongly, and truncates where a GPU rounds.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
OUTPUTS = tl.constexpr(contract.FUSED_OUTPUTS)


@triton.jit
def rounded(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if INTERPRETED and dtype == tl.bfloat16:
        wide = value.to(tl.float32)
        bits = wide.to(tl.uint32, bitcast=True)
        nearest = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
        value = tl.where(wide == wide, nearest, wide)
    return value.to(dtype)


@triton.jit
def store(pointers: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, rounded(value, pointers.dtype.element_ty), mask)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def sign(value: tl.tensor) -> tl.tensor:
    return tl.where(value > 0, 1.0, tl.where(value < 0, -1.0, 0.0))


@triton.jit
def is_active(z: tl.tensor) -> tl.tensor:
    """ReLU's mask. As in PyTorch, NaN passes."""
    return ~(z <= 0)


@triton.jit
def split(value: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    high = rounded(value, tl.bfloat16)
    rest = value - high.to(tl.float32)
    middle = rounded(rest, tl.bfloat16)
    return high, middle, rounded(rest - middle.to(tl.float32), tl.bfloat16)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="tf32")  # only float32 operands heed this


@triton.jit
def add_product(
    total: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    right_mask: tl.tensor,
    part_stride: tl.tensor,
    dtype: tl.constexpr,
    SPLIT: tl.constexpr,
    LEFT_IS_MASK: tl.constexpr,
) -> tl.tensor:
    """total + left @ load(right), in `dtype`. With SPLIT, `right` is the first of 3 parts."""
    if SPLIT:
        high = tl.load(right, right_mask, 0.0)
        middle = tl.load(right + part_stride, right_mask, 0.0)
        low = tl.load(right + part_stride + part_stride, right_mask, 0.0)
        # Tensor cores truncate as they accumulate. A short sum, from the small terms up, that is
        # then added outside them, keeps this bias from growing with the depth.
        short = tl.zeros_like(total)
        if LEFT_IS_MASK:
            left_high = left.to(tl.bfloat16)
            short = _dot(left_high, low, short)
        else:
            left_high, left_middle, left_low = split(left)
            short = _dot(left_low, high, short)
            short = _dot(left_high, low, short)
            short = _dot(left_middle, middle, short)
            short = _dot(left_middle, high, short)
        short = _dot(left_high, middle, short)
        total += _dot(left_high, high, short)
    else:
        total = _dot(rounded(left, dtype), rounded(tl.load(right, right_mask, 0.0), dtype), total)
    return total


@triton.jit
def small_product(left: tl.tensor, right: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """left @ right in `dtype`, for the products over or into the outputs."""
    if dtype == tl.float32:
        product = tl.dot(left, right, input_precision="tf32x3")
    else:
        product = _dot(rounded(left, dtype), rounded(right, dtype), None)
    return product


@triton.jit
def block_of(rows: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's place in a rows × columns grid of blocks.

    Programs go down bands of 8 rows, so those that run together share their operands in L2.
    """
    band, within = tl.program_id(0) // (8 * columns), tl.program_id(0) % (8 * columns)
    height = tl.minimum(rows - 8 * band, 8)
    return 8 * band + within % height, within // height


@triton.jit
def offsets(rows: tl.tensor, stride: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """A tile's offsets into a row-major matrix, in 64 bits."""
    return rows.to(tl.int64)[:, None] * stride + columns[None, :]
