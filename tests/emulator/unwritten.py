"""A scan of sm_90 machine code for uniform registers that are read before they are written.

ptxas has compiled right PTX to a wgmma whose descriptor is never set (triton-lang/triton#11366).
The emulator runs the PTX, so only the machine code can show such a fault.
"""

import re

from benchmarks.machine_code import successors

_WRITES_UNIFORM = re.compile(r"U[A-Z]|S2UR|R2UR|VOTEU|REDUX")
_WRITES_PAIR = re.compile(r"\.64|\.WIDE")


def _destination(instruction):
    """The index of the operand that is a written uniform register, or None."""
    if not _WRITES_UNIFORM.match(instruction.opcode):
        return None
    starts_with_predicate = re.fullmatch(r"U?P[\dT]", instruction.operands[0])
    index = 1 if starts_with_predicate and instruction.name in ("ULOP3", "R2UR") else 0
    return index if re.fullmatch(r"UR\d+", instruction.operands[index]) else None


def _written(instruction):
    if (index := _destination(instruction)) is None:
        return set()
    first = int(instruction.operands[index].removeprefix("UR"))
    return {first, first + 1} if _WRITES_PAIR.search(instruction.opcode) else {first}


def _read(instruction):
    found, destination = set(), _destination(instruction)
    for index, operand in enumerate(instruction.operands):
        if index == destination:
            continue
        for kind, number in re.findall(r"(g?desc\[)?\bUR(\d+)", operand):
            if kind == "gdesc[":  # two for each operand of a wgmma that is in shared memory
                offsets = range(4) if index == 1 else range(2, 4)
            else:
                offsets = range(2 if kind else 1)
            found.update(int(number) + offset for offset in offsets)
    return found


def unwritten_reads(code):
    """The instructions that read a uniform register which some path to them has not written."""
    written_before, pending = {0: set()}, [0]
    while pending:
        at = pending.pop()
        written = written_before[at] | _written(code[at])
        for following in successors(code, at):
            known = written_before.get(following)
            if known is None or not known <= written:
                written_before[following] = written if known is None else known & written
                pending.append(following)
    return [str(code[at]) for at in sorted(written_before) if _read(code[at]) - written_before[at]]
