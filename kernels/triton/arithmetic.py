"""Device functions that the kernels share: products on tensor cores, ReLU and rounding.

A float32 is exactly the sum of three bfloat16 parts. Of the nine products of two such sums, six
reach float32's last place. A 0/1 mask has one part, so its products take three.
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
    """Rounded for a product. Tensor cores would truncate a float32 to TF32, which is a bias."""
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
    """ReLU's mask. As in PyTorch, NaN passes."""
    return ~(z <= 0)


@triton.jit
def _part(value: tl.tensor) -> tl.tensor:
    """Rounded to bfloat16 in pairs. One by one, it would take a unit of a quarter of the rate."""
    if INTERPRETED:
        result = rounded(value, tl.bfloat16)
    else:
        both: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;"
        result = tl.inline_asm_elementwise(both, "=r,r,r", [value], tl.bfloat16, True, 2)
    return result


@triton.jit
def _widened(part: tl.tensor) -> tl.tensor:
    """In pairs too, since a cast would first take each pair apart."""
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
    """A product that cannot fuse into a sum across lanes, whose copies would then differ."""
    return tl.fma(left, right, 0.0)


@triton.jit
def _truncated(value: tl.tensor) -> tl.tensor:
    """What tensor cores read of an operand, as float32. All of a 16-bit one fits."""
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
    """Ends a product before the loop writes the next left operand in the place of this one.

    An H100 reads its operands until it is waited for, and Triton keeps a spare place only for one
    that goes from a load to the product and nowhere else. Yet it leaves the product in flight,
    unless the loop has another use for its result. This is such a use, and costs no instruction.
    """
    if not INTERPRETED:
        if target_info.cuda_capability_geq(9) and not target_info.cuda_capability_geq(10):
            total = tl.inline_asm_elementwise("", "=r,0", [total], tl.float32, True, 1)
    return total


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
    """total + left @ load(right), in `dtype`. `right` is an `Operand`'s."""
    if SPLIT:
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
        total = dot(operand_of(left, dtype), right_tile, total)
        if LEFT_IS_MASK or left.dtype != dtype or dtype == tl.float32:  # left is not as loaded
            total = waited_for(total)
    return total


@triton.jit
def small_product(left: tl.tensor, right: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """left @ right in `dtype`, for the products over or into the outputs."""
    if dtype == tl.float32:
        product = tl.dot(left, right, input_precision="tf32x3")
    else:
        product = dot(rounded(left, dtype), rounded(right, dtype), None)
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
def clamped(indices: tl.tensor, size: int) -> tl.tensor:
    """Past the end the last one repeats, which spares a loop's loads their masks."""
    return tl.minimum(indices, size - 1)


@triton.jit
def offsets(rows: tl.tensor, stride: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """A tile's offsets into a row-major matrix, in 64 bits."""
    return rows.to(tl.int64)[:, None] * stride + columns[None, :]


@triton.jit
def saved_norms(saved: tl.tensor) -> tl.tensor:
    return saved.to(tl.pointer_type(tl.float32))


@triton.jit
def after_norms(saved: tl.tensor, m: int, dtype: tl.constexpr) -> tl.tensor:
    """The part of a `Packed` layout that follows the neurons' incoming norms."""
    return (saved + tl.cdiv(m, 16) * 16).to(tl.pointer_type(dtype))
