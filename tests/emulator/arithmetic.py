"""Instructions that each thread computes from its own registers."""

import operator

import numpy as np

from tests.emulator import formats
from tests.emulator.block import instruction
from tests.emulator.ptx import TYPES, Unsupported, elements


def _apply(each, program, function, *kinds):
    """The first operand = function(the others), which have these types."""
    result, *operands = each.operands
    if len(operands) > len(kinds) or "|" in result:
        raise Unsupported("unknown operands")
    write, reads = program.writer(result), list(map(program.reader, operands, kinds))
    return lambda block, on: write(block, function(*[read(block) for read in reads]), on)


def _add(a, b):
    """A GPU has one float32 NaN. A CPU passes an operand's on, so a + b and b + a would differ."""
    total = a + b
    if total.dtype != np.float32:
        return total
    return np.where(np.isnan(total), np.uint32(0x7FFF_FFFF).view(np.float32), total)


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b  # toward zero


def _multiply_add(a, b, c):
    wide = np.float64 if a.dtype == np.float32 else np.longdouble
    return (a.astype(wide) * b + c).astype(a.dtype)


def _permute(a, b, selectors):
    source = np.stack([a, b], 1).view(np.uint8)
    digits = selectors[:, None] >> np.arange(0, 16, 4, dtype=np.uint32) & 15
    chosen = np.take_along_axis(source, digits.astype(np.intp) & 7, 1)
    return np.where(digits & 8, (chosen >> 7) * 255, chosen).view(np.uint32).ravel()


ELEMENTWISE = {
    "add": _add,
    "sub": operator.sub,
    "fma": _multiply_add,
    "div": _divide,
    "rem": np.fmod,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "rcp": np.reciprocal,
    "ex2": np.exp2,
    "lg2": np.log2,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "prmt": _permute,
    "cvta": lambda address: address,
}
PASSING_NAN = {"min": np.minimum, "max": np.maximum}


def _in_type(each, program, function):
    kind = each.types[-1]

    def in_float32(*values):
        wide = (formats.widen(value, kind) for value in values)
        return formats.narrow(function(*wide), kind).view(TYPES[kind])

    def flushing(*values):
        return formats.flush(function(*map(formats.flush, values)))

    if kind.removesuffix("x2") in formats.NARROW:
        return _apply(each, program, in_float32, kind, kind, kind)
    return _apply(each, program, flushing if "ftz" in each.modifiers else function, *[kind] * 3)


@instruction(*ELEMENTWISE, modifiers="rn|ftz|approx|full|NaN|to|global")
def elementwise(each, program):
    table = PASSING_NAN if "NaN" in each.modifiers else ELEMENTWISE
    return _in_type(each, program, table[each.name])


@instruction("mul", "mad", modifiers="rn|ftz|lo|hi|wide")
def multiply(each, program):
    kind = each.types[0]
    if not {"wide", "hi"} & set(each.modifiers):
        return _in_type(each, program, lambda a, b, c=None: a * b if c is None else a * b + c)
    bits = int(kind[1:])
    if (double := f"{kind[0]}{2 * bits}") not in TYPES:
        raise Unsupported("a product of 128 bits")

    def product(a, b, c=0):
        whole = a.astype(TYPES[double]) * b
        return whole + c if "wide" in each.modifiers else (whole >> bits).astype(a.dtype) + c

    return _apply(each, program, product, kind, kind, double if "wide" in each.modifiers else kind)


@instruction("shl", "shr")
def shift(each, program):
    move = operator.lshift if each.name == "shl" else operator.rshift

    def shifted(value, count):  # NumPy, like PTX, shifts everything out past the width
        return move(value, np.minimum(count, 64).astype(value.dtype))

    return _apply(each, program, shifted, each.types[0], "u32")


@instruction("shf", modifiers="l|r|wrap|clamp")
def funnel_shift(each, program):
    def shifted(low, high, count):
        both = high.astype(np.uint64) << 32 | low
        count = count % 32 if "wrap" in each.modifiers else np.minimum(count, 32)
        return (both << count >> 32 if "l" in each.modifiers else both >> count).astype(np.uint32)

    return _apply(each, program, shifted, "b32", "b32", "u32")


@instruction("bfe")
def extract_bits(each, program):
    def extracted(value, first, count):
        spare = (8 * value.itemsize - count).astype(value.dtype)
        return value << (spare - first.astype(value.dtype)) >> spare

    return _apply(each, program, extracted, each.types[0], "u32", "u32")


@instruction("bfi")
def insert_bits(each, program):
    def inserted(field, value, first, count):
        first, count = first.astype(value.dtype), count.astype(value.dtype)
        mask = ((1 << count) - 1) << first
        return value & ~mask | field << first & mask

    return _apply(each, program, inserted, each.types[0], each.types[0], "u32", "u32")


ORDERED = {
    "eq": operator.eq,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "num": lambda a, b: (a <= b) | (a > b),
}
# Each of these is true of NaN, as the negation of an ordered one.
UNORDERED = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt"}
UNORDERED["nan"] = "num"


@instruction("setp", modifiers="|".join([*ORDERED, *UNORDERED, "ftz"]))
def compare(each, program):
    kind, relation = each.types[0], each.modifiers[0]

    def holds(*values):
        if kind.removesuffix("x2") in formats.NARROW:
            values = [formats.widen(value, kind) for value in values]
        if "ftz" in each.modifiers:
            values = map(formats.flush, values)
        return ORDERED[relation](*values) if relation in ORDERED else ~opposite(*values)

    opposite = ORDERED.get(UNORDERED.get(relation))
    if not kind.endswith("x2"):
        return _apply(each, program, holds, kind, kind)
    results, *operands = each.operands
    writes = [program.writer(name) for name in results.split("|")]  # the low halves' comes first
    read_left, read_right = (program.reader(operand, kind) for operand in operands)

    def run(block, on):
        halves = holds(read_left(block), read_right(block)).reshape(-1, 2).T
        for write, half in zip(writes, halves, strict=True):
            write(block, half, on)

    return run


@instruction("selp")
def select(each, program):
    return _apply(each, program, lambda a, b, first: np.where(first, a, b), *each.types * 2, "pred")


@instruction("cvt", modifiers="rn|rna")
def convert(each, program):
    to, source = each.types
    if source[0] in "fb" and to[0] in "su":
        raise Unsupported("a conversion to an integer")

    def converted(*values):
        if source in formats.NARROW:
            values = [formats.widen(value, source) for value in values]
        if to == "tf32":
            return formats.round_to_tf32(*values, ties_away="rna" in each.modifiers)
        if to.removesuffix("x2") in formats.NARROW:  # the last operand gives the low half
            return formats.narrow(np.stack(values[::-1], 1), to).view(TYPES[to]).ravel()
        return values[0].astype(TYPES[to])

    return _apply(each, program, converted, source, source)


@instruction("mov")
def move(each, program):
    (kind,), (results, sources) = each.types, map(elements, each.operands)
    if len(results) == len(sources) == 1:
        return _copy(each, program, *results, *sources)
    part = f"b{8 * TYPES[kind].itemsize // max(len(results), len(sources))}"
    reads = [program.reader(name, kind if len(sources) == 1 else part) for name in sources]
    writes, piece = list(map(program.writer, results)), TYPES[kind if len(results) == 1 else part]

    def regroup(block, on):
        pieces = np.stack([read(block) for read in reads], 1).view(piece).T.copy()
        for write, value in zip(writes, pieces, strict=True):
            write(block, value, on)

    return regroup


def _copy(each, program, result, source):
    """ptxas makes one register of the two, so an accumulator may be copied in flight."""
    read, write = program.reader(source, each.types[0]), program.writer(result)
    alike = source.startswith("%") and program.bits_of(source) == program.bits_of(result)

    def copy(block, on):
        if on is None and alike and source in block.registers:
            block.registers[result] = block.registers[source]
        else:
            write(block, read(block), on)

    return copy
