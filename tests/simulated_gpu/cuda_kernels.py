"""The kernels of csrc/cuda/library.cu. That library's own host code makes every launch."""

import ctypes
import math
import os
import re
import shutil
from unittest import mock

import torch

from pathnet.kernels import backends, native, reference
from pathnet.kernels.contract import Weights
from tests.simulated_gpu import build, emulation, runtime, tensors
from tests.simulated_gpu.machine import GPUS

PARAMETERS = {
    "masses_kernel": (native.Layer, ctypes.c_void_p),
    "subgradient_kernel": (native.Layer, ctypes.c_void_p, native.Gradients, ctypes.c_bool),
    "prox_kernel": (native.Layer, ctypes.c_double),
    "prox_l2_kernel": (native.Layer, ctypes.c_double),
}


def install():
    load = native.load

    def load_for_the_simulation(name, signatures):
        if name != "cuda":
            return load(name, signatures)
        if not shutil.which("nvcc"):
            raise native.Unavailable("the simulated GPU needs nvcc to build the CUDA library")
        with mock.patch.dict(os.environ, PATHNET_LIBRARY_DIR=str(build.cuda_library(80))):
            return load(name, signatures)

    native.load = load_for_the_simulation


def name_of(call):
    """The kernel's name, if it is one of the library's."""
    found = re.search(rf"\d({'|'.join(PARAMETERS)})EN7pathnet", call.name.decode())
    return found and found[1]


def launch(call, name):
    runtime.announce(name, call.device, call.stream, call.blocks)
    layer, *rest = (
        kind.from_buffer_copy(ctypes.string_at(call.parameters[index], ctypes.sizeof(kind)))
        for index, kind in enumerate(PARAMETERS[name])
    )
    gpu = GPUS[call.device]
    if gpu.mode == "emulate":
        text = (build.cuda_library(min(gpu.architecture, 90)) / "library.ptx").read_text()
        blocks = tensors.Blocks()
        parameters = [
            _fields(each, f"argument {i}", blocks) for i, each in enumerate([layer, *rest])
        ]
        emulation.enqueue(call, name, text, parameters)
    else:
        _compute_on_the_cpu(call, name, layer, *rest)


def _fields(value, name, blocks):
    if isinstance(value, ctypes.Structure):  # whose fields here all have eight bytes
        members = ((own, kind(getattr(value, own))) for own, kind in value._fields_)
        return [field for own, each in members for field in _fields(each, f"{name}.{own}", blocks)]
    if isinstance(value, ctypes.c_void_p) and value.value:
        return [emulation.Pointer(name, value.value, blocks.bytes_from(value.value), torch.float32)]
    return [bytes(value)]


def _compute_on_the_cpu(call, name, layer, *rest):
    reads, writes, order = [], [], layer.order

    def tensor(address, shape, spans):
        if not address:
            return None
        spans.append((address, 4 * math.prod(shape)))
        with tensors.unobserved():
            return tensors.at(*spans[-1], torch.float32).view(shape)

    def like_weights(struct, spans):
        shapes = (layer.m, layer.d), (layer.m,), (layer.k, layer.m), (layer.k,)
        named = zip(Weights._fields, shapes, strict=True)
        return Weights._make(tensor(getattr(struct, own), shape, spans) for own, shape in named)

    cpu, weights = backends.load("cpu").neurons, like_weights(layer, reads)
    if name == "masses_kernel":
        out = tensor(rest[0].value, (layer.m,), writes)
        compute, arguments = lambda: out.copy_(reference.masses(weights, order)), ()
    elif name == "subgradient_kernel":
        grad_norm, out = tensor(rest[0].value, (), reads), like_weights(rest[1], writes)
        compute, arguments = cpu.path_norm_backward, (weights, order, grad_norm, out, rest[2].value)
    else:
        out, writes = weights, reads
        compute, arguments = cpu.prox_, (weights, order, rest[0].value)
    is_wrong = name in runtime.settings.wrong

    def work():
        compute(*arguments)
        if is_wrong:
            tensors.leaves(out)[0].add_(1)

    tensors.enqueue(call.device, work, reads, writes, stream=call.stream or 0)
