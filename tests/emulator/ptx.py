"""Parsing PTX."""

import re
from typing import NamedTuple

import numpy as np

TYPES = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in {"b": "u", "u": "u", "s": "i", "f": "f"}.items()
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
}
# NumPy lacks these, so they travel as bits.
TYPES |= {"bf16": TYPES["b16"], **dict.fromkeys(["bf16x2", "f16x2", "tf32"], TYPES["b32"])}
TYPES["pred"] = np.dtype(bool)


class Unsupported(Exception):
    """The emulator does not know what this means, and so will not guess."""


class Instruction(NamedTuple):
    text: str
    guard: str | None
    name: str
    modifiers: list[str]
    types: list[str]
    operands: list[str]


class Entry(NamedTuple):
    name: str
    parameters: list[str]
    threads: int
    registers: dict[str, str]  # the type of each name, or of each numbered family
    instructions: list[Instruction]
    labels: dict[str, int]
    jump_tables: dict[str, list[str]]  # the labels among which a brx.idx chooses


_NOISE = re.compile(r"//.*|^\s*\.(?:loc|file|pragma)\b.*", re.MULTILINE)
_ENTRY = re.compile(r"\.entry (\w+)\((.*?)\)(.*?)\{(.*?)\n\}\s*(?=\.\w|\Z)", re.DOTALL)
_OPENING = re.compile(r"[{}] ?|([$\w]+):(?!:) ?")
_STATEMENT = re.compile(r"(?:@(\S+) )?(\S+) ?(.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|[^, ][^,]*")


def parse(text):
    """Each kernel of a module."""
    text = _NOISE.sub("", text.partition(".section")[0])
    return [_entry(*parts) for parts in _ENTRY.findall(text)]


def _entry(name, parameters, attributes, body):
    registers, instructions, labels, jump_tables = {}, [], {}, {}
    for statement in body.split(";"):
        statement = " ".join(statement.split())
        while opening := _OPENING.match(statement):  # of a scope, or a label
            if opening[1]:
                labels[opening[1]] = len(instructions)
            statement = statement[opening.end() :]
        if declared := re.fullmatch(r"\.reg ?\.(\w+) (.*)", statement):
            names = re.sub(r"<\d+>", "", declared[2]).split(",")
            registers |= dict.fromkeys(map(str.strip, names), declared[1])
        elif statement.startswith(".branchtargets "):
            jump_tables[labels.popitem()[0]] = elements(statement.partition(" ")[2])
        elif statement:
            instructions.append(_instruction(statement))
    threads = int(re.search(r"\.(?:req|max)ntid (\d+)", attributes)[1])
    names = re.findall(r"\w+_param_\d+", parameters)
    return Entry(name, names, threads, registers, instructions, labels, jump_tables)


def _instruction(text):
    guard, opcode, rest = _STATEMENT.fullmatch(text).groups()
    name, *suffixes = opcode.replace("::cta", "").split(".")
    modifiers = [suffix for suffix in suffixes if suffix not in TYPES]
    types = [suffix for suffix in suffixes if suffix in TYPES]
    operands = [operand.strip() for operand in _OPERAND.findall(rest)]
    return Instruction(text, guard, name, modifiers, types, operands)


def elements(operand):
    """The names in a vector such as {%r1, %r2}, or the one name of a scalar."""
    return [name.strip() for name in operand.strip("{}").split(",")]
