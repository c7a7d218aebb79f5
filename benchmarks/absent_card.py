"""Running the GPU path's host side, and Triton's compiler, for a card that is not there."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia
from triton.compiler import compiler

from benchmarks.machine_code import resources
from pathnet.kernels import backends
from pathnet.kernels.contract import Backend, FusedRoute, Request, Route
from pathnet.kernels.planning import defaults, first_use, plan
from pathnet.kernels.triton import launch
from pathnet.kernels.triton.backend import BACKEND
from pathnet.optim import graph

SHARED_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
CPU_INDEX = -1  # what a tensor on no GPU gives as its device


class AbsentCard:
    """A Triton driver whose C launcher only calls `on_launch`. All the Python around it runs."""

    def __init__(
        self, architecture: int, on_launch: Callable[..., object] = lambda *_: None
    ) -> None:
        self.architecture, self.launcher_cls = architecture, nvidia.CudaLauncher
        self.loaded: list[str] = []
        self.captures = 0
        limits = {"max_shared_mem": SHARED_BYTES[architecture]}
        self.utils = SimpleNamespace(
            launch=on_launch,
            load_binary=self._load,
            unload_module=lambda _: None,
            get_device_properties=lambda _: limits,
        )

    def _load(self, name: str, cubin: bytes, *_: object) -> tuple[object, int, int, int, int]:
        self.loaded.append(name)
        used = resources(cubin)
        return object(), len(self.loaded), used.registers, used.stack_bytes // 4, 1024

    def get_current_device(self) -> int:
        return CPU_INDEX

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.architecture, 32)


def _unload() -> None:
    """So that no kernel stays bound to a card that has gone."""
    own = [module for name, module in sys.modules.items() if name.startswith(launch.__package__)]
    for kernel in (k for m in own for k in vars(m).values() if isinstance(k, launch.Kernel)):
        kernel._compiled.clear()
        for compiled in kernel.jit.device_caches.pop(CPU_INDEX, [{}])[0].values():
            compiled.module = None
    compiler.max_shared_mem.cache_clear()


@contextmanager
def installed(card: AbsentCard) -> Iterator[AbsentCard]:
    # What the C launcher needs: Triton 3.6 compiles one for each kernel, and 3.8 describes each.
    stubs: dict[str, Any] = {
        "compile_module_from_src": lambda *_, **__: SimpleNamespace(launch=card.utils.launch),
        "library_dirs": list,
        "annotate_arguments": list,
        "make_kernel_signature": list,
    }
    with (
        mock.patch.object(triton.runtime.driver, "_active", card),
        mock.patch.multiple(nvidia, create=True, **stubs),
        mock.patch.multiple(launch, card=lambda _: launch.Card(card.architecture, 132)),
    ):
        try:
            yield card
        finally:
            _unload()


class _Twin:
    """Calls the Triton back end's object, whose launches do nothing, and then the CPU's."""

    def __init__(self, launching: object, computing: object) -> None:
        self._both = launching, computing

    def __getattr__(self, name: str) -> Any:
        first, second = (getattr(each, name) for each in self._both)
        return second if name == "layout" else lambda *a: (first(*a), second(*a))[1]


def _with_cpu_results() -> Backend:
    cpu = backends.load("cpu")

    def twin_route(name: str) -> FusedRoute:
        def make(request: Request, tiles: Any) -> Any:
            own = cpu.routes[name]
            computing: Route = own.make(request, own.tilings(request)["default"])
            return _Twin(BACKEND.routes[name].make(request, tiles), computing)

        return BACKEND.routes[name]._replace(make=make)

    neurons: Any = _Twin(BACKEND.neurons, cpu.neurons)
    return Backend("triton", neurons, {name: twin_route(name) for name in BACKEND.routes})


def _always_fused(request: Request, backend: Backend) -> tuple[str, str]:
    return defaults.fused_route(request, backend), "the default"


@contextmanager
def serving_cpu_tensors(
    card: AbsentCard, backend: Backend = BACKEND, checks: bool = False
) -> Iterator[None]:
    """CPU tensors are planned and launched as CUDA tensors are; `checks` at first use too."""
    with (
        installed(card),
        mock.patch.multiple(backends, select=lambda *_: backend),
        mock.patch.multiple(defaults, route=_always_fused),
        mock.patch.multiple(first_use, applies=lambda *_: checks),
    ):
        plan.forget()
        try:
            yield
        finally:
            plan.forget()


@contextmanager
def as_if_on_an_h100(
    computes: bool, on_launch: Callable[..., object] = lambda *_: None
) -> Iterator[AbsentCard]:
    """With CUDA graphs too. Results are right only if it `computes`."""
    card = AbsentCard(90, on_launch)

    def capture(work: graph.Work, inputs: list[Tensor]) -> tuple[Any, Sequence[Tensor]]:
        card.captures += 1
        if not computes:
            return lambda: None, work(*inputs)
        results = [torch.empty(())]
        return lambda: results[0].copy_(work(*inputs)[0]), results

    with (
        serving_cpu_tensors(card, _with_cpu_results() if computes else BACKEND, computes),
        mock.patch.multiple(
            graph, has_graphs=lambda _: True, can_replay=lambda _: True, capture=capture
        ),
    ):
        yield card
