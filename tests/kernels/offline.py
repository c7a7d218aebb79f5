"""Compiling the Triton kernels for a card that is not there.

The real launchers run on meta tensors, and Triton's own JIT specialises and compiles each launch,
so what is checked is what a GPU would load.
"""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from pathnet.kernels.contract import AdamStep, Moments, Weights, empty_gradients
from pathnet.kernels.triton import backend, launch, tiles

SHARED_BYTES = {80: 166_912, 86: 101_376, 90: 232_448}


class AbsentCard:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture  # keys the JIT's cache

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


@contextmanager
def compiling(architecture):
    """Yields a list, which gets the compiled kernel of each launch."""
    compiled = []

    def compile_only(kernel, programs, tile, *arguments, **constants):
        assert 0 < programs < 2**31
        options = {"num_warps": tile.warps, "num_stages": tile.stages}
        compiled.append(kernel.warmup(*arguments, grid=(programs,), **constants, **options))

    def card(device):
        return launch.Card(architecture, 132)

    with (
        mock.patch.object(triton.runtime.driver, "_active", AbsentCard(architecture)),
        mock.patch.object(launch, "launch", compile_only),
        mock.patch.object(launch, "card", card),
        mock.patch.object(tiles, "card", card),
    ):
        yield compiled


def launch_all(n, d, m, k, dtype, weight_dtype=None, wanted=(True,) * 5, with_norm=True, adam=True):
    """One forward and backward, and an Adam step where the weights are float32."""

    def empty(*shape, dtype=weight_dtype or dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    weights = Weights(empty(m, d), empty(m), empty(k, m), empty(k))
    x, grad_y = empty(n, d, dtype=dtype), empty(n, k, dtype=dtype)
    scalar = empty(dtype=torch.float32)
    saved = backend.empty_saved(x, n, weights)
    backend.forward(x, weights, saved, with_norm)
    out = empty_gradients(weights, wanted[1:])
    grad_norm, grad_x = scalar if with_norm else None, x if wanted[0] else None
    backend.backward(x, weights, saved, grad_y, grad_norm, grad_x, out)
    if adam and weights.hidden_weight.dtype == torch.float32:
        moments = [None if g is None else Moments(scalar, g, g) for g in out]
        step = AdamStep(moments, scalar, (0.9, 0.999), 1e-8, 0.1, 0.0)
        backend.adam_step(x, weights, saved, grad_y, scalar, scalar, step)
    return x, weights, out


class Resources(NamedTuple):
    registers: int
    stack_bytes: int
    shared_bytes: int


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", report).groups()
    return Resources(int(registers), int(stack), kernel.metadata.shared)
