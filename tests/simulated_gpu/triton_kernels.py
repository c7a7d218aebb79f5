"""Triton's kernels, between its compiler and the driver. Its own C launcher makes every launch."""

import ctypes
from types import SimpleNamespace

import torch
import triton
from triton.compiler import CompiledKernel

from benchmarks.machine_code import resources
from pathnet.kernels.triton import launch as pathnet_launch
from tests.simulated_gpu import emulation, runtime, tensors
from tests.simulated_gpu.machine import GPUS

DTYPES = {
    **{"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64},
    **{"i16": torch.int16, "i32": torch.int32, "i64": torch.int64},
    **{"u16": torch.uint16, "u32": torch.uint32, "u64": torch.uint64},
}

loaded = {}
"""Each kernel that a GPU has loaded, by the driver's handle."""


class Uncompiled(CompiledKernel):
    """A kernel with a signature and no code. It loads and launches, and twins.py computes."""

    def __init__(self, source, target, options):
        unused = ["global_scratch_size", "global_scratch_align", "profile_scratch_size", "shared"]
        own = {"name": source.name, "target": target, "profile_scratch_align": 1}
        self.metadata = SimpleNamespace(**options | dict.fromkeys(unused, 0) | own)
        self.packed_metadata = triton.compiler.make_backend(target).pack_metadata(self.metadata)
        self.src, self.name, self.hash = source, source.name, source.hash()
        self.kernel, self.asm, self.metadata_group = b"", {}, {}
        self.module = self.function = self._run = None


def install():
    compile_for_real, load = triton.compiler.compile, CompiledKernel._init_handles

    def compile(source, target=None, options=None, **keywords):
        is_ours = source.fn.fn.__module__.startswith("pathnet.")
        if is_ours and GPUS[torch.cuda.current_device()].mode != "emulate":
            return Uncompiled(source, target, options)
        return compile_for_real(source, target, options, **keywords)

    def load_and_register(kernel):
        if kernel.module is None:
            load(kernel)
            loaded[kernel.function] = kernel
            if kernel.kernel:
                used = resources(kernel.kernel)
                kernel.n_regs, kernel.n_spills = used.registers, used.stack_bytes // 4

    triton.compiler.compile, CompiledKernel._init_handles = compile, load_and_register


def bound_scratch_arrays():
    """So that the emulator sees a kernel overrun one array of a call's scratch memory."""
    if not hasattr(pathnet_launch, "Scratch"):
        return
    allocate = pathnet_launch.Scratch.allocate

    def allocate_and_divide(scratch, *arguments):
        tensor = allocate(scratch, *arguments)
        tensors.Blocks.divided[tensor] = [array[1:3] for array in scratch.arrays]
        return tensor

    pathnet_launch.Scratch.allocate = allocate_and_divide


def _arguments(kernel, call):
    """The name, type and bytes of each argument, which must be what the code was compiled for."""
    signature = enumerate(kernel.src.signature.items())
    passed = [(index, name, kind) for index, (name, kind) in signature if kind != "constexpr"]
    for position, (index, name, kind) in enumerate(passed):
        size = 8 if kind.startswith("*") else DTYPES[kind].itemsize
        raw = ctypes.string_at(call.parameters[position], size)
        divisor = dict(kernel.src.attrs.get((index,), ())).get("tt.divisibility", 1)
        if int.from_bytes(raw, "little") % divisor:
            raise runtime.Fault(
                f"misaligned: {kernel.name} was compiled for {name} to be a multiple of {divisor}"
            )
        yield name, kind, raw


def launch(call):
    kernel = loaded[call.function]
    runtime.announce(kernel.name, call.device, call.stream, call.blocks, kernel)
    arguments = list(_arguments(kernel, call))
    addresses = {
        name: int.from_bytes(raw, "little") for name, kind, raw in arguments if "*" in kind
    }
    if not runtime.settings.executes:
        return
    if isinstance(kernel, Uncompiled):
        if runtime.collected() is None:
            raise runtime.Fault(f"unknown call: twins.py has no CPU kernel for this {kernel.name}")
        spans = [(address, 1) for address in addresses.values()]
        tensors.enqueue(call.device, lambda: None, spans, stream=call.stream or 0)
        return
    blocks, parameters = tensors.Blocks(), []
    for name, kind, raw in arguments:
        if name not in addresses:
            parameters.append([raw])
        elif size := blocks.bytes_from(addresses[name]):
            dtype = DTYPES[kind[1:]]
            parameters.append([emulation.Pointer(name, addresses[name], size, dtype)])
        else:
            raise runtime.Fault(f"out of bounds: {name} of {kernel.name} is in no tensor on a GPU")
    no_scratch = [[bytes(8)]] * 2
    emulation.enqueue(call, kernel.name, kernel.asm["ptx"], parameters + no_scratch)
