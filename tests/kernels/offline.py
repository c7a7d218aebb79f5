"""Compiling the Triton kernels for any architecture, with no GPU.

The real passes are described for meta tensors, and Triton's own JIT compiles each launch, so what
is checked is what a GPU would load. Nothing runs.
"""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from benchmarks.machine_code import resources
from pathnet.kernels import passes
from pathnet.kernels.contract import BatchLoss, Request, Settings, State, Step, Weights
from pathnet.kernels.triton import launch
from pathnet.kernels.triton.backend import BACKEND

SHARED_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
"""The most that a program can have, for each architecture."""


class Compiled(list):
    """The compiled kernel of each launch. `launches` has each `launch.Launch`, with its grid."""

    def __init__(self):
        self.launches = []


@contextmanager
def compiling(architecture):
    """Yields a `Compiled`, which gets the launches of every pass that is called."""
    found = Compiled()

    def describe_only(launcher, numbers, *tensors):
        launches = launcher.describe(numbers, tensors)
        assert all(0 < each.programs < 2**31 for each in launches.items)
        found.launches += launches.items
        found.extend(each.code.compiled for each in launches.items)

    def read_resources(compiled):
        """In the place of loading the code on a GPU."""
        used = resources(compiled.asm["cubin"])
        compiled.n_regs, compiled.n_spills = used.registers, used.stack_bytes // 4
        compiled._run = object()

    def uncached(kernel, device, *request):
        return kernel._compile(*request)

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",  # Triton keeps its code under this key
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(CompiledKernel, "_init_handles", read_resources),
        mock.patch.object(launch, "gpu", return_value=launch.Gpu(architecture, 132)),
        mock.patch.object(launch.Kernel, "compile", uncached),
        mock.patch.object(launch, "_c_launcher", return_value=None),
        mock.patch.object(launch.Launcher, "__call__", describe_only),
    ):
        yield found


def launch_all(
    n,
    d,
    m,
    k,
    dtype,
    weight_dtype=None,
    wanted=(True,) * 5,
    order=1,
    tf32=False,
    rules=("store", "adam"),
    tilings=("default",),
):
    """Describe a forward and a backward for each rule and tiling. None stands for all tilings.

    A rule that steps also gets a whole step with a built-in loss.
    """

    def empty(*shape, dtype=weight_dtype or dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    weights = Weights(empty(m, d), empty(m), empty(k, m), empty(k))
    x, grad_y = empty(n, d, dtype=dtype), empty(n, k, dtype=dtype)
    scalar, fused = empty(dtype=torch.float32), BACKEND.routes["mask" if k == 1 else "dense"]
    grad_norm, dtypes = scalar if order else None, tuple(w.dtype for w in weights)
    for name in rules if dtypes[0] == torch.float32 else ["store"]:
        rule, centre = ("adam", empty(d)) if name == "centred" else (name, None)
        sizes = n, d, m, k, order, tuple(wanted)
        request = Request(x.device, dtype, dtypes, *sizes, rule, tf32, centre is not None)
        named = fused.tilings(request)
        for tiles in dict.fromkeys(named[tiling] for tiling in tilings or named):
            route = fused.make(request, tiles)
            *_, saved = passes.forward(route, None, x, weights)
            if rule == "store":
                passes.backward(route, None, x, weights, saved, grad_y, grad_norm, wanted)
                continue
            kept = {"adam": (1, 1, 1), "momentum": (0, 1, 0), "sgd": (0, 0, 0)}[rule]
            states = [
                State._make(
                    t if keep else None for t, keep in zip((scalar, w, w), kept, strict=True)
                )
                if want
                else None
                for w, want in zip(weights, wanted[1:], strict=True)
            ]
            table, count = empty(4, 6, dtype=torch.float64), empty(dtype=torch.int64)
            step = Step(rule, states, [Settings(0.1)] * 4, table, count, scalar, scalar, centre)
            route.backward(x, weights, saved, grad_y, grad_norm, None, step)
            batch_loss = BatchLoss((0, 0.0), empty(n, k), None, scalar, 0.0)
            route.train_step(x, weights, batch_loss, grad_y, None, step)
    return weights
