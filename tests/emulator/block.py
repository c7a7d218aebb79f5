"""A kernel as a list of Python functions, and the block of threads that runs them.

Each instruction is decoded once, to `run(block, on)`. `on` marks the threads that execute it, and
is None when all do.
"""

import re
from typing import NamedTuple

import numpy as np

from tests.emulator import traffic
from tests.emulator.memory import MOST_WARPS, POISON, SHARED_BASE, Fault, Shared
from tests.emulator.ptx import TYPES, Unsupported

MEANINGS = {}


def instruction(*names, modifiers="", needs=None):
    """Registers `decode(instruction, program)`, with a pattern for the modifiers that it honours.

    `needs` is "warp" or "block" for an instruction that all of their threads execute together.
    """

    def register(decode):
        for name in names:
            MEANINGS[name] = decode, re.compile(modifiers), needs
        return decode

    return register


class InFlight:
    """A register that a wgmma is writing. Only `mov` and the next wgmma may take it as it is."""

    def __init__(self, value, group):
        self.value, self.group = value, group

    def view(self, dtype):
        if not self.group.done:
            raise Fault("missing wait: a register is read while a wgmma writes it")
        return self.value.view(dtype)


class Group(list):
    """Work that was committed together, as the functions that end it."""

    done = False


class Queue:
    """Asynchronous work. It ends as late as the waits allow, which is when faults show."""

    def __init__(self):
        self.open, self._committed = Group(), []

    def commit(self):
        self._committed.append(self.open)
        self.open = Group()

    def wait(self, pending):
        while len(self._committed) > pending:
            group = self._committed.pop(0)
            group.done = True
            for end in group:
                end()


class Decoded(NamedTuple):
    run: object  # None for a branch or an exit
    guard: object
    needs: str | None
    jump: object  # for those: from a block and its threads to pairs of a place and who goes there


class Program:
    def __init__(self, entry):
        if entry.threads > 32 * MOST_WARPS:
            raise Unsupported(f"{entry.name} has over {MOST_WARPS} warps")
        self.entry, self.threads = entry, entry.threads
        self.thread = np.arange(self.threads)
        self.lane, self.warp_bit = self.thread % 32, (1 << self.thread // 32).astype(np.uint8)
        self.steps, main_loop = [], traffic.main_loop(entry)
        for index, each in enumerate(entry.instructions):
            self.is_decoding_main_loop = index in main_loop
            self.steps.append(self._decode(each))

    def _decode(self, each):
        guard = each.guard and self.reader(each.guard, "pred")
        if each.name in ("bra", "ret", "exit") and each.modifiers in ([], ["uni"]):
            target = self.entry.labels[each.operands[0]] if each.operands else None
            return Decoded(None, guard, None, lambda block, on: [(target, on)])
        if each.name == "brx" and each.modifiers in (["idx"], ["idx", "uni"]):
            return Decoded(None, guard, None, self._indexed_jump(*each.operands))
        longer = ".".join([each.name, *each.modifiers[:1]])  # such as wgmma.fence
        name = longer if longer in MEANINGS else each.name
        try:
            if name not in MEANINGS:
                raise Unsupported("unknown instruction")
            decode, known, needs = MEANINGS[name]
            for modifier in each.modifiers[name != each.name :]:
                if not known.fullmatch(modifier):
                    raise Unsupported(f"unknown modifier .{modifier}")
            return Decoded(decode(each, self), guard, needs, None)
        except Unsupported as error:
            raise Unsupported(f"{error} in {self.entry.name}: {each.text}") from None

    def _indexed_jump(self, index, table):
        read = self.reader(index, "u32")
        targets = [self.entry.labels[label] for label in self.entry.jump_tables[table]]

        def jump(block, on):
            if (read(block)[on] >= len(targets)).any():
                raise Fault("out of bounds: the index of a jump table")
            return [(target, on & (read(block) == at)) for at, target in enumerate(targets)]

        return jump

    def bits_of(self, name):
        """The unsigned type that holds a register."""
        registers = self.entry.registers
        if name in SPECIAL:
            return TYPES["b32"]
        if not (kind := registers.get(name) or registers.get(name.rstrip("0123456789"))):
            raise Unsupported(f"unknown operand {name}")
        return _bits(TYPES[kind])

    def _constant(self, value, dtype):
        whole = np.full(self.threads, value % 256**dtype.itemsize, f"u{dtype.itemsize}")
        return whole != 0 if dtype.kind == "b" else whole.view(dtype)

    def poison(self, name):
        return self._constant(POISON * 0x0001_0001_0001_0001, self.bits_of(name))

    def reader(self, operand, kind):
        """A function from a block to this operand's value in each thread."""
        dtype = TYPES[kind]
        if operand.startswith("!"):
            plain = self.reader(operand[1:], kind)
            return lambda block: ~plain(block)
        if operand == "global_smem" or operand[0] in "-0123456789":
            constant = self._constant(_number(operand), dtype)
            return lambda block: constant
        bits, unset = self.bits_of(operand), self.poison(operand)
        if bits.itemsize == dtype.itemsize:
            return lambda block: block.registers.get(operand, unset).view(dtype)
        low = _bits(dtype)
        return lambda block: block.registers.get(operand, unset).view(bits).astype(low).view(dtype)

    def writer(self, name):
        """A function that sets a register. A narrower value is extended as its type says."""
        if name == "_":
            return lambda block, value, on: None
        bits, unset = self.bits_of(name), self.poison(name)

        def write(block, value, on):
            if value.itemsize != bits.itemsize:
                assert value.itemsize < bits.itemsize, "NumPy has widened a result"
                value = value.astype(bits)
            value = value.view(bits)
            if on is not None:
                value = np.where(on, value, block.registers.get(name, unset).view(bits))
            block.registers[name] = value

        return write

    def launch(self, blocks, shared_bytes, memory, arguments):
        """`arguments` has the bytes of each parameter."""
        parameters = dict(zip(self.entry.parameters, arguments, strict=True))
        with np.errstate(all="ignore"):
            for index in range(blocks):
                Block(self, index, blocks, shared_bytes, memory, parameters).run()
        memory.write_back()


SPECIAL = ("%tid.x", "%laneid", "%ntid.x", "%ctaid.x", "%nctaid.x")


def _bits(dtype):
    return dtype if dtype.kind == "b" else np.dtype(f"u{dtype.itemsize}")


def _number(text):
    if text == "global_smem":
        return SHARED_BASE
    return int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)


class Block:
    def __init__(self, program, index, blocks, shared_bytes, memory, parameters):
        memory.clock.next_block()
        self.program, self.index, self.parameters = program, index, parameters
        self.clock, self.shared = memory.clock, Shared(shared_bytes, memory.clock)
        self.spaces = {"global": memory, "shared": self.shared}
        self.copies, self.products, self.may_multiply = Queue(), Queue(), False
        values = program.thread, program.lane, program.threads, index, blocks
        self.registers = {
            name: np.full(program.threads, value, np.uint32)
            for name, value in zip(SPECIAL, values, strict=True)
        }

    def run(self):
        """The threads that are furthest behind go first, so that branches join again."""
        steps, waiting = self.program.steps, {0: np.ones(self.program.threads, bool)}
        while waiting:
            ready = [at for at, on in waiting.items() if _complete(steps[at].needs, on)]
            if not ready:
                raise self._at(min(waiting), "only some threads arrive")
            at = min(ready)
            for place, on in self._advance(at, waiting.pop(at), waiting):
                if place is not None and on.any():
                    waiting[place] = waiting.get(place, False) | on

    def _advance(self, at, threads, waiting):
        """Run until threads branch, meet others or need them. Returns who goes on, and where."""
        steps, together = self.program.steps, None if threads.all() else threads
        try:
            while True:
                run, guard, needs, jump = steps[at]
                on = threads & guard(self) if guard else together
                if run is None:
                    on = threads if on is None else on
                    return *jump(self, on), (at + 1, threads & ~on)
                if not guard or on.all():
                    run(self, together)
                elif on.any():
                    if not _complete(needs, on):
                        raise Fault("only some threads arrive")
                    run(self, on)
                at += 1
                if together is not None and (at in waiting or steps[at].needs):
                    return ((at, threads),)
        except Fault as fault:
            raise self._at(at, fault) from None

    def _at(self, at, what):
        entry = self.program.entry
        return Fault(
            f"{what}, in block {self.index} of {entry.name}: {entry.instructions[at].text}"
        )


def _complete(needs, on):
    if needs == "warp":
        lanes = on.reshape(-1, 32)
        return (lanes == lanes[:, :1]).all()
    return needs is None or on.all()
