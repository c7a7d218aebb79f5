"""Executing one launch's PTX on the emulator."""

import functools
from typing import NamedTuple

import numpy as np
import torch

from tests.emulator import ptx
from tests.emulator.block import Program
from tests.emulator.memory import Global
from tests.simulated_gpu import runtime, tensors


class Pointer(NamedTuple):
    """One of a launch's parameters, with the bytes that the kernel may use through it."""

    name: str
    address: int
    size: int
    dtype: torch.dtype


@functools.cache
def programs(text):
    return [Program(entry) for entry in ptx.parse(text)]


def enqueue(call, name, text, parameters):
    """Each parameter is a list of its fields, and each of those is bytes or a `Pointer`."""
    if not runtime.settings.executes:
        return
    if runtime.settings.edit:
        text = runtime.settings.edit(name, text)
    own_name = name if call.name is None else f"{len(name)}{name}"  # as C++ mangles it
    (program,) = (each for each in programs(text) if own_name in each.entry.name)
    if call.threads != program.threads:
        raise runtime.Fault(f"{name} needs {program.threads} threads, and got {call.threads}")
    blocks, shared_bytes = call.blocks - (name in runtime.settings.wrong), call.shared_bytes
    pointers = [field for fields in parameters for field in fields if isinstance(field, Pointer)]

    def work(stream):
        runtime.note_accesses(stream, [(p.address, p.size) for p in pointers], False)
        with tensors.unobserved():
            arrays = {p.name: tensors.at(p.address, p.size, p.dtype) for p in pointers}
        memory = Global(arrays)
        places = {
            p: np.uint64(memory.address(p.address - tensors.ADDRESS_OFFSET)) for p in pointers
        }
        values = [
            b"".join(places[each].tobytes() if each in places else each for each in fields)
            for fields in parameters
        ]
        program.launch(blocks, shared_bytes, memory, values)
        written = [p for p in pointers if memory.find(places[p][None], 1)[0].writes.any()]
        runtime.note_accesses(stream, [(p.address, p.size) for p in written], True)

    runtime.enqueue(call.device, call.stream, work)
