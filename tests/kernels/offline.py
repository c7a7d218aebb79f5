"""Compiling the Triton kernels for a card that is not there.

The real launchers run on meta tensors, and Triton's own JIT specialises and compiles each launch,
so what is checked is what a GPU would load.
"""

from contextlib import contextmanager
from unittest import mock

import torch

from benchmarks import absent_card
from pathnet.kernels import passes
from pathnet.kernels.contract import Request, Settings, State, Step, Weights
from pathnet.kernels.triton import launch
from pathnet.kernels.triton.backend import BACKEND


@contextmanager
def compiling(architecture):
    """Yields a list, which gets the compiled kernel of each launch."""
    compiled = []

    def compile_only(kernel, programs, tile, *arguments, **constants):
        assert 0 < programs < 2**31
        options = kernel.options(tile, *arguments, **constants)
        compiled.append(kernel.jit.warmup(*arguments, grid=(programs,), **constants, **options))

    card = absent_card.AbsentCard(architecture)
    with absent_card.installed(card), mock.patch.object(launch.Kernel, "__call__", compile_only):
        yield compiled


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
    """A forward and backward for each rule and tiling. None stands for all tilings."""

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
    return weights
