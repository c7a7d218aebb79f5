"""Reading the machine code that ptxas made of a kernel."""

import functools
import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import triton


class Instruction(NamedTuple):
    guard: str | None
    opcode: str
    operands: list[str]
    target: int | None  # of a branch or a call, as an index

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    def __str__(self) -> str:
        return f"{self.opcode} {', '.join(self.operands)}"


class Resources(NamedTuple):
    registers: int
    stack_bytes: int


def _report(cubin: bytes, *command: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([*command, file.name], stderr=subprocess.PIPE, text=True)


@functools.cache
def resources(cubin: bytes) -> Resources:
    report = _report(cubin, triton.knobs.nvidia.cuobjdump.path, "-res-usage")
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", report)
    return Resources(int(registers), int(stack))


def disassemble(cubin: bytes) -> list[Instruction]:
    return parse(_report(cubin, triton.knobs.nvidia.nvdisasm.path, "-c", "-ndf"))


def parse(listing: str) -> list[Instruction]:
    lines: list[tuple[str, ...]] = []
    labels = {}
    for line in map(str.strip, listing.splitlines()):
        if line.endswith(":"):
            labels[line[:-1]] = len(lines)
        elif found := re.fullmatch(r"(?:/\*\w+\*/\s+)?(@\S+ )?([A-Z][\w.]*) ?(.*?) ?;", line):
            lines.append(found.groups(""))
    code = []
    for guard, opcode, rest in lines:
        named = re.search(r"`\((.*)\)", rest)
        target = labels[named[1]] if named and opcode.startswith(("BRA", "CALL")) else None
        code.append(Instruction(guard.strip() or None, opcode, rest.split(", "), target))
    return code


def successors(code: list[Instruction], at: int) -> Iterator[int]:
    """The index of each instruction that can run right after the one at `at`."""
    instruction = code[at]
    if instruction.target is not None:
        yield instruction.target
    if instruction.name == "RET":
        yield from (index + 1 for index, each in enumerate(code) if each.name == "CALL")
    leaves = instruction.name in ("BRA", "CALL", "EXIT", "RET")
    if not leaves or instruction.guard or (instruction.name == "BRA" and instruction.operands[1:]):
        yield at + 1
