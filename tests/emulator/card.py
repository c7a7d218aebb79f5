"""Running pathnet's own GPU launchers, on CPU tensors, with the emulator for a card."""

import ctypes
import functools
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from triton.runtime.cache import get_cache_manager

from benchmarks import absent_card
from pathnet.kernels import cuda, native
from pathnet.kernels.triton import launch
from tests.emulator import ptx
from tests.emulator.block import Program
from tests.emulator.memory import POISON, Global

CUDA_SOURCE = Path(__file__).parents[2] / "csrc/cuda/library.cu"
NUMBERS = {"i32": np.int32, "i64": np.int64, "u32": np.uint32, "fp32": np.float32}


@functools.cache
def programs(text):
    return [Program(entry) for entry in ptx.parse(text)]


def _unedited(name, text):
    return text


@contextmanager
def _poisoned_allocations():
    def poisoning(allocate):
        def allocate_poisoned(*arguments, **options):
            tensor = allocate(*arguments, **options)
            if tensor.is_cpu and tensor.element_size() > 1 and tensor.is_contiguous():
                tensor.detach().view(-1).view(torch.int16).fill_(POISON)
            return tensor

        return allocate_poisoned

    with ExitStack() as stack:
        for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
            stack.enter_context(mock.patch.object(owner, name, poisoning(getattr(owner, name))))
        yield


@contextmanager
def emulated(architecture, edit=_unedited, checks=False):
    """CPU tensors take the path of CUDA tensors, and Triton's compiled kernels compute them.

    `edit(name, text)` may change a kernel's PTX, and `checks` adds the first-use check. It yields
    the metadata of each kernel that runs.
    """
    tensors, launched, call = {}, [], launch.Kernel.__call__

    def recording(kernel, programs, tiles, *arguments, **constants):
        """A prepared launch passes bare addresses, so the tensors' sizes come this way."""
        named = zip(kernel.jit.arg_names, arguments, strict=False)
        tensors.update((name, value) for name, value in named if torch.is_tensor(value))
        try:
            call(kernel, programs, tiles, *arguments, **constants)
        finally:
            tensors.clear()

    def launcher(source, metadata):
        text = Path(get_cache_manager(metadata.hash).get_file(f"{metadata.name}.ptx")).read_text()
        (program,), kinds = programs(edit(metadata.name, text)), source.signature.values()

        def run(x, y, z, stream, function, packed, about, enter, leave, *values):
            assert y == z == 1
            memory = Global(tensors)
            pairs = zip(kinds, values, strict=True)
            arguments = [
                _bytes(kind, value, memory) for kind, value in pairs if kind != "constexpr"
            ]
            program.launch(x, metadata.shared, memory, [*arguments, bytes(8), bytes(8)])  # scratch
            launched.append(metadata)

        return run

    card = absent_card.AbsentCard(architecture)
    card.launcher_cls = launcher
    with (
        absent_card.serving_cpu_tensors(card, checks=checks),
        mock.patch.object(launch.Kernel, "__call__", recording),
        _poisoned_allocations(),
    ):
        yield launched


def _bytes(kind, value, memory):
    if kind.startswith("*"):
        pointer = value.data_ptr() if torch.is_tensor(value) else value
        return np.uint64(memory.address(pointer)).tobytes()
    return NUMBERS[kind](value).tobytes()


@functools.cache
def cuda_ptx(architecture):
    with tempfile.TemporaryDirectory() as folder:
        flags = "-std=c++17", "-O3", "-ptx", f"-arch=compute_{architecture}"
        subprocess.run(["nvcc", *flags, CUDA_SOURCE, "-o", f"{folder}/library.ptx"], check=True)
        return Path(folder, "library.ptx").read_text()


@contextmanager
def emulated_cuda_library(architecture, edit=_unedited):
    """Yields `CudaKernels`, with the host functions of csrc/cuda/library.cu restated here."""
    tensors, address = {}, native.address

    def recording(tensor):
        if tensor is not None:
            tensors[f"a tensor of shape {tuple(tensor.shape)} at {tensor.data_ptr():#x}"] = tensor
        return address(tensor)

    def run(name, layer, *rest):
        compiled = programs(edit(name, cuda_ptx(architecture)))
        (program,) = (p for p in compiled if f"{len(name)}{name}" in p.entry.name)
        memory = Global(tensors)
        arguments = [_relocated(argument, memory) for argument in (layer, *rest)]
        program.launch(-(-layer.m // (program.threads // 32)), 0, memory, arguments)
        tensors.clear()

    library = SimpleNamespace(
        pathnet_error_text=SimpleNamespace(),
        pathnet_masses=lambda layer, out, *_: run("masses_kernel", layer, ctypes.c_void_p(out)),
        pathnet_path_norm_backward=lambda layer, p, out, accumulate, *_: run(
            "subgradient_kernel", layer, ctypes.c_void_p(p), out, ctypes.c_bool(accumulate)
        ),
        pathnet_prox=lambda layer, step, *_: run(
            "prox_l2_kernel" if layer.order == 2 else "prox_kernel", layer, ctypes.c_double(step)
        ),
    )
    with mock.patch.object(native, "load", return_value=library):
        kernels = cuda.CudaKernels()
    with (
        mock.patch.object(native, "address", recording),
        mock.patch.object(cuda, "address", recording),
        mock.patch.multiple(torch.cuda, device=nullcontext, current_stream=mock.Mock()),
        _poisoned_allocations(),
    ):
        yield kernels


def _relocated(value, memory):
    """A C value's bytes, with its pointers moved into the emulator's memory."""
    if isinstance(value, ctypes.Structure):  # whose fields here are all of eight bytes
        fields = (kind(getattr(value, name)) for name, kind in value._fields_)
        return b"".join(_relocated(field, memory) for field in fields)
    if isinstance(value, ctypes.c_void_p):
        return _bytes("*", value.value or 0, memory)
    return bytes(value)
