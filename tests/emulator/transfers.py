"""Instructions that move data between memories and between threads, or that order those moves."""

import re

import numpy as np

from tests.emulator import traffic
from tests.emulator.block import instruction
from tests.emulator.ptx import TYPES, Unsupported, elements

ACCESS = "global|shared|v2|v4|nc|ca|cg"
_ADDRESS = re.compile(r"\[ ?([%$\w]+) ?(?:\+ ?(-?\w+))? ?\]")


def _address(operand):
    base, offset = _ADDRESS.fullmatch(operand).groups()
    return base, int(offset or "0", 0)


def _finder(program, operand, space, size):
    """A function from a block and some of its threads to their region and rows."""
    base, offset = _address(operand)
    read = program.reader(base, "s64" if space == "global" else "s32")
    is_in_main_loop = program.is_decoding_main_loop

    def find(block, who):
        addresses = read(block)[who] + offset
        if is_in_main_loop:
            for counter in traffic.counters:
                counter[program.entry.name].add(space, program.thread[who], addresses, size)
        return block.spaces[space].find(addresses, size)

    return find


def _space(each):
    if not (named := {"global", "shared"} & set(each.modifiers)):
        raise Unsupported("a generic address")
    return named.pop()


def _chosen(on):
    return slice(None) if on is None else on


@instruction("ld.param", modifiers="v2|v4")
def load_parameter(each, program):
    (name, offset), dtype = _address(each.operands[1]), TYPES[each.types[0]]
    writes = list(map(program.writer, elements(each.operands[0])))

    def run(block, on):
        values = np.frombuffer(block.parameters[name], dtype, len(writes), offset)
        for write, value in zip(writes, values, strict=True):
            write(block, np.full(program.threads, value), on)

    return run


@instruction("ld", modifiers=ACCESS)
def load(each, program):
    writes, dtype = list(map(program.writer, elements(each.operands[0]))), TYPES[each.types[0]]
    size = len(writes) * dtype.itemsize
    find = _finder(program, each.operands[1], _space(each), size)

    def run(block, on):
        who, values = _chosen(on), np.empty((len(writes), program.threads), dtype)
        region, rows = find(block, who)
        values[:, who] = region.read(rows, size, program.warp_bit[who]).view(dtype).T
        for write, value in zip(writes, values, strict=True):
            write(block, value, on)

    return run


@instruction("st", modifiers=ACCESS)
def store(each, program):
    reads = [program.reader(name, each.types[0]) for name in elements(each.operands[1])]
    size = len(reads) * TYPES[each.types[0]].itemsize
    find = _finder(program, each.operands[0], _space(each), size)

    def run(block, on):
        who = _chosen(on)
        region, rows = find(block, who)
        values = np.stack([read(block)[who] for read in reads], 1).view(np.uint8)
        region.write(rows, size, program.warp_bit[who], values)

    return run


@instruction("cp.async", modifiers="ca|cg|shared|global|commit_group|wait_group")
def copy(each, program):
    if "commit_group" in each.modifiers:
        return lambda block, on: block.copies.commit()
    if "wait_group" in each.modifiers:
        return lambda block, on: block.copies.wait(int(each.operands[0], 0))
    size, read_count = int(each.operands[2], 0), program.reader(each.operands[-1], "u32")
    find_target = _finder(program, each.operands[0], "shared", size)
    find_source = _finder(program, each.operands[1], "global", size)

    def run(block, on):
        who = program.thread[_chosen(on)]
        counts, values = read_count(block)[who], np.zeros((len(who), size), np.uint8)
        if (counts % size).any():
            raise Unsupported(f"a copy of part of its bytes: {each.text}")
        if (real := counts != 0).any():  # the others get zeros
            region, rows = find_source(block, who[real])
            values[real] = region.read(rows, size, program.warp_bit[who[real]])
        shared, rows = find_target(block, who)
        block.copies.open.append(shared.begin_copy(rows, size, program.warp_bit[who], values))

    return run


# Lane 8j + r of a warp has the address of row r of its j-th matrix of 8 × 8 halves. Register j
# holds that matrix, with two neighbours in each lane.
MATRICES = "sync|aligned|m8n8|x1|x2|x4|trans|shared"


def _oriented(each, halves, count):
    matrices = halves.view(np.uint16).reshape(-1, count, 8, 8)
    return np.ascontiguousarray(matrices.swapaxes(2, 3) if "trans" in each.modifiers else matrices)


@instruction("ldmatrix", modifiers=MATRICES, needs="block")
def load_matrices(each, program):
    writes = list(map(program.writer, elements(each.operands[0])))
    who, find = program.lane < 8 * len(writes), _finder(program, each.operands[1], "shared", 16)

    def run(block, on):
        shared, rows = find(block, who)
        matrices = _oriented(each, shared.read(rows, 16, program.warp_bit[who]), len(writes))
        for index, write in enumerate(writes):
            write(block, matrices[:, index].ravel().view(np.uint32), on)

    return run


@instruction("stmatrix", modifiers=MATRICES, needs="block")
def store_matrices(each, program):
    reads = [program.reader(name, "b32") for name in elements(each.operands[1])]
    who, find = program.lane < 8 * len(reads), _finder(program, each.operands[0], "shared", 16)

    def run(block, on):
        words = np.stack([read(block).reshape(-1, 32) for read in reads], 1)
        values = _oriented(each, words, len(reads)).view(np.uint8).reshape(-1, 16)
        shared, rows = find(block, who)
        shared.write(rows, 16, program.warp_bit[who], values)

    return run


def _require_all_lanes(mask):
    if mask not in ("-1", "0xffffffff") and not mask.startswith("%"):
        raise Unsupported("a mask of some lanes")


@instruction("shfl", modifiers="sync|bfly|idx", needs="warp")
def shuffle(each, program):
    _require_all_lanes(each.operands[4])
    write, *tell = map(program.writer, each.operands[0].split("|"))
    read_value, read_lane, read_limit = (program.reader(o, "u32") for o in each.operands[1:4])

    def run(block, on):
        if (read_limit(block)[_chosen(on)] != 31).any():
            raise Unsupported(f"a shuffle within part of a warp: {each.text}")
        lane = (read_lane(block) % 32) ^ (program.lane if "bfly" in each.modifiers else 0)
        write(block, read_value(block)[program.thread - program.lane + lane], on)
        for in_range in tell:
            in_range(block, np.ones(program.threads, bool), on)

    return run


REDUCTIONS = {"add": np.add, "or": np.bitwise_or, "min": np.minimum, "max": np.maximum}


@instruction("redux", modifiers="|".join(["sync", *REDUCTIONS]), needs="warp")
def reduce_lanes(each, program):
    _require_all_lanes(each.operands[2])
    write, read = program.writer(each.operands[0]), program.reader(each.operands[1], each.types[0])
    reduce, dtype = REDUCTIONS[each.modifiers[-1]].reduce, TYPES[each.types[0]]
    return lambda block, on: write(
        block, reduce(read(block).reshape(-1, 32), 1, dtype).repeat(32), on
    )


@instruction("bar.warp", modifiers="sync", needs="warp")
def warp_barrier(each, program):
    return lambda block, on: None


@instruction("bar", "barrier", modifiers="sync|aligned", needs="block")
def barrier(each, program):
    if each.operands != ["0"]:
        raise Unsupported("a barrier of some warps")
    return lambda block, on: block.clock.barrier()


@instruction("fence.proxy", modifiers="async|shared", needs="block")
def fence(each, program):
    return lambda block, on: block.shared.fence()
