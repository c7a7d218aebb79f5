"""mma and wgmma. Each adds its products exactly, and rounds the sum toward zero.

Operands are matrices of 32-bit words, with the summed index along each row. A warp holds 16 rows
of the left operand and of the result, and four neighbouring lanes share a row.
"""

import functools

import numpy as np

from tests.emulator import formats
from tests.emulator.block import InFlight, instruction
from tests.emulator.memory import Fault
from tests.emulator.ptx import Unsupported, elements


@functools.cache
def _places(role, threads, registers):
    """Where each thread's registers lie in the warps' stacked matrices, as flat indices."""
    register, thread = np.ogrid[:registers, :threads]
    warp, row, quarter = thread // 32, thread % 32 // 4, thread % 4
    if role == "right":
        return (8 * warp + row) * 4 * registers + 4 * register + quarter
    if role == "left":
        lower, column = register % 2, register // 2 * 4 + quarter
    else:
        lower, column = register // 2 % 2, register // 4 * 8 + 2 * quarter + register % 2
    return (16 * warp + 8 * lower + row) * 2 * registers + column


def _matrices(role, registers, rows):
    registers = np.array(registers)
    count, threads = registers.shape
    words = np.empty(registers.size, np.uint32)
    words[_places(role, threads, count)] = registers
    return words.reshape(-1, rows, count * (4 if role == "right" else 2))


def _product(kind, left, right, total, threads):
    """The registers of total + left @ rightᵀ."""
    left, right = formats.as_multiplied(left, kind), formats.as_multiplied(right, kind)
    result = formats.toward_zero(left @ right.swapaxes(1, 2) + total.view(np.float32))
    return result.view(np.uint32).ravel()[_places("result", threads, result.size // threads)]


def _kind(each):
    if each.types[0] != "f32" or each.types[1] not in ("bf16", "f16", "tf32"):
        raise Unsupported("a product of other types")
    return each.types[1]


def _words(program, operand):
    reads = [program.reader(name, "b32") for name in elements(operand)]
    return lambda block: [read(block) for read in reads]


@instruction("mma", modifiers="sync|aligned|m16n8k16|m16n8k8|row|col", needs="block")
def mma(each, program):
    kind, writes = _kind(each), list(map(program.writer, elements(each.operands[0])))
    read_left, read_right, read_total = (_words(program, o) for o in each.operands[1:])

    def run(block, on):
        left = _matrices("left", read_left(block), 16)
        right = _matrices("right", read_right(block), 8)
        total = _matrices("result", read_total(block), 16)
        results = _product(kind, left, right, total, program.threads)
        for write, value in zip(writes, results, strict=True):
            write(block, value, on)

    return run


@functools.cache
def _pieces(descriptor, rows, transposed):
    """The addresses of an operand's pieces of 16 bytes, by its matrix descriptor."""
    if descriptor >> 49 & 7:
        raise Unsupported("a descriptor with a base offset")
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    swizzle = (0, 128, 64, 32)[descriptor >> 62]
    # A piece runs along a line. Eight lines form a core, and a swizzle permutes their pieces.
    line, piece = np.ogrid[:16, : rows // 8] if transposed else np.ogrid[:rows, :2]
    if swizzle:
        across, within = np.divmod(16 * piece, swizzle)
        addresses = start + line // 8 * stride + line % 8 * swizzle + across * leading + within
        return (addresses ^ addresses // 128 % (swizzle // 16) * 16).ravel()
    down, across = (leading, stride) if transposed else (stride, leading)
    return (start + line // 8 * down + line % 8 * 16 + piece * across).ravel()


def _from_shared(block, descriptors, rows, transposed):
    """Each warpgroup's operand. It stays in use until the product is waited for."""
    operands = []
    for group, own in enumerate(descriptors.reshape(-1, 128)):
        if (own != own[0]).any():
            raise Fault("the warps of a group name different operands")
        addresses = _pieces(int(own[0]), rows, transposed)
        warps = np.full(len(addresses), 15 << 4 * group, np.uint8)
        values, end = block.shared.begin_product(block.shared.locate(addresses, 16), warps)
        block.products.open.append(end)
        halves = values.view(np.uint16)
        operands.append(halves.reshape(16, rows).T if transposed else halves.reshape(rows, 16))
    return np.array(operands, order="C").view(np.uint32)


@instruction("wgmma.mma_async", modifiers=r"sync|aligned|m64n\d+k(8|16)", needs="block")
def wgmma(each, program):
    kind, (result, left, right, keeps, *options) = _kind(each), each.operands
    if options[:2] != ["1", "1"]:
        raise Unsupported("a negated operand")
    *_, left_turned, right_turned = False, False, *(option == "1" for option in options[2:])
    names, in_registers = elements(result), left.startswith("{")
    read_left = _words(program, left) if in_registers else program.reader(left, "u64")
    read_right, read_keeps = program.reader(right, "u64"), program.reader(keeps, "pred")
    unset = program.poison(names[0])

    def run(block, on):
        if not block.may_multiply:
            raise Fault("missing fence: no wgmma.fence opens this group of products")
        if in_registers:
            ours = _matrices("left", read_left(block), 64)
        else:
            ours = _from_shared(block, read_left(block), 64, left_turned)
        theirs = _from_shared(block, read_right(block), 2 * len(names), right_turned)
        held = [block.registers.get(name, unset) for name in names]
        held = np.array([h.value if isinstance(h, InFlight) else h for h in held])
        total = _matrices("result", held * read_keeps(block), 64)
        results = _product(kind, ours, theirs, total, program.threads)
        for name, value in zip(names, results, strict=True):
            block.registers[name] = InFlight(value, block.products.open)

    return run


@instruction("wgmma.fence", modifiers="sync|aligned", needs="block")
def fence(each, program):
    return lambda block, on: setattr(block, "may_multiply", True)


@instruction("wgmma.commit_group", modifiers="sync|aligned", needs="block")
def commit(each, program):
    return lambda block, on: block.products.commit()


@instruction("wgmma.wait_group", modifiers="sync|aligned", needs="block")
def wait(each, program):
    def run(block, on):
        block.products.wait(pending := int(each.operands[0], 0))
        block.may_multiply &= pending > 0

    return run
