"""Device functions that the kernels share: matmuls on tensor cores, ReLU and rounding.

A float32 is exactly the sum of three bfloat16 parts. Of the nine matmuls between two such sums,
six reach float32's last place. A 0/1 mask has one part, so it needs only three.
"""

import triton
import triton.language as tl
from triton.language import target_info

# The interpreter multiplies bfloat16 wrongly, and truncates where a GPU rounds.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
OUTPUTS = tl.constexpr(16)  # the most that the dense route serves


@triton.jit
def rounded(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if INTERPRETED and dtype == tl.bfloat16:
        wide = value.to(tl.float32)
        bits = wide.to(tl.uint32, bitcast=True)
        nearest = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
        value = tl.where(wide == wide, nearest, wide)
    return value.to(dtype)


@triton.jit
def operand_of(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round a matmul's operand. Tensor cores would truncate float32 to TF32, which is a bias."""
    if dtype == tl.float32:
        bits = value.to(tl.float32).to(tl.uint32, bitcast=True)
        nearest = ((bits + 0xFFF + ((bits >> 13) & 1)) >> 13 << 13).to(tl.float32, bitcast=True)
        result = tl.where(value == value, nearest, float("nan"))
    else:
        result = rounded(value, dtype)
    return result


@triton.jit
def store(pointers: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, rounded(value, pointers.dtype.element_ty), mask)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def relu(z: tl.tensor) -> tl.tensor:
    return tl.maximum(z, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def is_active(z: tl.tensor) -> tl.tensor:
    """Return ReLU's mask. As in PyTorch, NaN passes."""
    return ~(z <= 0)


@triton.jit
def _part(value: tl.tensor) -> tl.tensor:
    """Round to bfloat16 in pairs. The instruction for one value runs at a quarter of the rate."""
    if INTERPRETED:
        result = rounded(value, tl.bfloat16)
    else:
        both: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;"
        result = tl.inline_asm_elementwise(both, "=r,r,r", [value], tl.bfloat16, True, 2)
    return result


@triton.jit
def _widened(part: tl.tensor) -> tl.tensor:
    """Widen to float32 in pairs too, since a cast would first take each pair apart."""
    if INTERPRETED:
        result = part.to(tl.float32)
    else:
        both: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;"
        result = tl.inline_asm_elementwise(both, "=&r,=r,r", [part], tl.float32, True, 2)
    return result


@triton.jit
def split(value: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    high = _part(value)
    rest = value - _widened(high)
    middle = _part(rest)
    return high, middle, _part(rest - _widened(middle))


@triton.jit
def summand(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Multiply without fusing into a sum across lanes, whose copies would then differ."""
    return tl.fma(left, right, 0.0)


@triton.jit
def _truncated(value: tl.tensor) -> tl.tensor:
    """Return what tensor cores read of an operand, as float32. All of a 16-bit one fits."""
    return (value.to(tl.float32).to(tl.uint32, bitcast=True) >> 13 << 13).to(
        tl.float32, bitcast=True
    )


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        left, right = _truncated(left), _truncated(right)
    return tl.dot(left, right, total, input_precision="tf32")  # only float32 operands heed this


@triton.jit
def waited_for(total: tl.tensor) -> tl.tensor:
    """End a matmul before the loop writes the next left operand in the place of this one.

    An H100 reads its operands until it is waited for, and Triton keeps a spare place only for one
    that goes from a load to the matmul and nowhere else. Yet it leaves the matmul in flight,
    unless the loop has another use for its result. This is such a use, and costs no instruction.
    """
    if not INTERPRETED:
        if target_info.cuda_capability_geq(9) and not target_info.cuda_capability_geq(10):
            total = tl.inline_asm_elementwise("", "=r,0", [total], tl.float32, True, 1)
    return total


@triton.jit
def add_matmul(
    total: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    right_mask: tl.tensor,
    part_stride: tl.tensor,
    dtype: tl.constexpr,
    PRECISION: tl.constexpr,
    LEFT_IS_MASK: tl.constexpr,
) -> tl.tensor:
    """Return total + left @ load(right), in `dtype`. `right` points into an array of `operand`.

    A left operand that comes from the mask must be exact in `dtype` already.
    """
    if PRECISION == "split":
        high = tl.load(right, right_mask, 0.0)
        middle = tl.load(right + part_stride, right_mask, 0.0)
        low = tl.load(right + part_stride + part_stride, right_mask, 0.0)
        # Tensor cores truncate as they accumulate. A short sum, from the small terms up, that is
        # then added outside them, keeps this bias from growing with the depth.
        short = tl.zeros_like(total)
        if LEFT_IS_MASK:
            left_high = left.to(tl.bfloat16)
            short = dot(left_high, low, short)
        else:
            left_high, left_middle, left_low = split(left)
            short = dot(left_low, high, short)
            short = dot(left_high, low, short)
            short = dot(left_middle, middle, short)
            short = dot(left_middle, high, short)
        short = dot(left_high, middle, short)
        total += dot(left_high, high, short)
    else:
        right_tile = rounded(tl.load(right, right_mask, 0.0), dtype)
        left_tile = left.to(dtype) if LEFT_IS_MASK else operand_of(left, dtype)
        total = dot(left_tile, right_tile, total)
        if LEFT_IS_MASK or left.dtype != dtype or dtype == tl.float32:  # left is not as loaded
            total = waited_for(total)
    return total


@triton.jit
def small_matmul(left: tl.tensor, right: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return left @ right in `dtype`, for the matmuls over or into the outputs."""
    if dtype == tl.float32:
        result = tl.dot(left, right, input_precision="tf32x3")
    else:
        result = dot(rounded(left, dtype), rounded(right, dtype), None)
    return result


@triton.jit
def block_of(rows: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's place in a rows × columns grid of blocks.

    Programs go down bands of 8 rows, so those that run together share their operands in L2.
    """
    band, within = tl.program_id(0) // (8 * columns), tl.program_id(0) % (8 * columns)
    height = tl.minimum(rows - 8 * band, 8)
    return 8 * band + within % height, within // height


@triton.jit
def clamped(indices: tl.tensor, size: int) -> tl.tensor:
    """Repeat the last index past the end, which spares a loop's loads their masks."""
    return tl.minimum(indices, size - 1)


@triton.jit
def offsets(rows: tl.tensor, stride: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Return a tile's offsets into a row-major matrix, in 64 bits."""
    return rows.to(tl.int64)[:, None] * stride + columns[None, :]


@triton.jit
def multiple_of(size: int, UNIT: tl.constexpr) -> tl.tensor:
    """Return a multiple of UNIT unchanged, in a form from which Triton infers wide loads."""
    return size // UNIT * UNIT


@triton.jit
def padded(size: int, UNIT: tl.constexpr) -> tl.tensor:
    return tl.cdiv(size, UNIT) * UNIT


@triton.jit
def sum_parts(
    pointers: tl.tensor, mask: tl.tensor, parts: int, stride: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    """Add the vectors or tiles that lie `stride` apart, in a fixed order and PARTS at a time."""
    index = tl.arange(0, PARTS)[:, None]
    if len(pointers.shape) == 2:
        index = index[:, :, None]
    pointers = tl.expand_dims(pointers, 0) + index.to(tl.int64) * stride
    totals = tl.zeros(pointers.shape, tl.float32)
    for first in range(0, parts, PARTS):
        present = tl.expand_dims(mask, 0) & (index < parts - first)
        totals += load(pointers + tl.cast(first, tl.int64) * stride, present)
    return tl.sum(totals, 0)


@triton.jit
def saved_norms(saved: tl.tensor) -> tl.tensor:
    return saved.to(tl.pointer_type(tl.float32))


@triton.jit
def after_norms(saved: tl.tensor, m: int, dtype: tl.constexpr) -> tl.tensor:
    """Return the part of a `Packed` layout that follows the neurons' incoming norms."""
    return (saved + padded(m, 16)).to(tl.pointer_type(dtype))
