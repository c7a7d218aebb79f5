"""A scan of sm_90 machine code for registers that are touched while a wgmma has them.

A wgmma reads its left operand's registers, and writes its result's, until it is waited for. The PTX
can be right and the machine code wrong, since ptxas decides which values share a register. The scan
follows every path, with the groups of matmuls that are in flight on it.
"""

import re

from benchmarks.machine_code import successors

MOST_GROUPS = 4  # older ones are merged, which only makes the scan stricter
_WRITES_NOTHING = re.compile(r"ST|RED|R2UR|R2P|RET|WARPSYNC|BAR|LDGSTS|NANOSLEEP|BRX|BMOV")
_WIDTHS = [
    (re.compile(r"\.128|^(LD|ST)SM.*\.4|^[HD]MMA"), 4),
    (
        re.compile(
            r"\.64|\.WIDE|^(LD|ST)SM.*\.2|^CS2R$|^D(ADD|MUL|FMA)|^(I2F|F2[FI]|FRND)\.[FSU]64"
        ),
        2,
    ),
]


def _span(operand, width):
    found = re.match(r"[-|~!]*R(\d+)", operand)
    return frozenset(range(int(found[1]), int(found[1]) + width) if found else ())


def _width(instruction):
    return next((width for pattern, width in _WIDTHS if pattern.search(instruction.opcode)), 1)


def _written(instruction):
    if _WRITES_NOTHING.match(instruction.opcode):
        return frozenset()
    first, *rest = instruction.operands
    if instruction.name in ("SHFL", "LOP3") and first.startswith("P"):  # a predicate comes first
        first = rest[0]
    return _span(first, _width(instruction))


def _named(instruction):
    """Each register that it names, and all of a vector that it writes or stores."""
    stored = instruction.operands[-1] if instruction.name.startswith("ST") else ""
    plain = map(int, re.findall(r"\bR(\d+)", " ".join(instruction.operands)))
    return frozenset(plain) | _written(instruction) | _span(stored, _width(instruction))


def _after(instruction, groups):
    """Each group is (registers read, registers written), and the last one is still open."""
    if instruction.name == "HGMMA":
        result, left = instruction.operands[:2]
        columns = int(re.search(r"64x(\d+)x", instruction.opcode)[1])
        read, written = groups[-1]
        groups = *groups[:-1], (read | _span(left, 4), written | _span(result, columns // 2))
        if "gsb0" in instruction.operands:
            groups += ((frozenset(), frozenset()),)
    elif instruction.opcode.startswith("WARPGROUP.DEPBAR") and not instruction.guard:
        groups = groups[-1 - int(instruction.operands[-1], 0) :]
    if len(groups) > MOST_GROUPS:
        groups = tuple(a | b for a, b in zip(*groups[:2], strict=True)), *groups[2:]
    return groups


def _offends(instruction, groups):
    if instruction.name == "HGMMA":  # which may add to a result in flight, and nothing else
        left = _span(instruction.operands[1], 4)
        (result,) = _after(instruction, ((frozenset(),) * 2,))[:1]
        return any(result[1] & read or left & written for read, written in groups)
    return any(
        _written(instruction) & read or _named(instruction) & written
        for read, written in groups
        if written
    )


def races(code):
    """The offending instructions, in order."""
    found, seen, pending = set(), set(), [(0, ((frozenset(), frozenset()),))]
    while pending:
        if (state := pending.pop()) not in seen:
            seen.add(state)
            at, groups = state
            if _offends(code[at], groups):
                found.add(at)
            groups = _after(code[at], groups)
            pending += ((following, groups) for following in successors(code, at))
    return [str(code[at]) for at in sorted(found)]
