"""The one place that decides how a call runs.

A forced choice comes first, then a tuned one, then the default. On a GPU, the kernels of a plan
must also pass their first-use check.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch

from pathnet.kernels import backends, passes, reference
from pathnet.kernels.contract import Backend, NeuronKernels, Request, Route, Weights
from pathnet.kernels.native import Unavailable
from pathnet.kernels.planning import defaults, first_use, tuned
from pathnet.kernels.planning.overrides import Choice
from pathnet.kernels.products import LibraryProducts


@dataclass(frozen=True, eq=False)
class Plan:
    """How a call runs. It prints as one line.

    Attributes:
        backend: "reference" where only PyTorch's own code runs, or else whose kernels do.
        route: "mask", "dense", "sparse", "products" or "formula".
        reason: why.
        tiling, tiles: a fused route's block sizes, by name and in full.
    """

    backend: str
    route: str
    reason: str
    tiling: str | None = None
    tiles: Any = None
    order: int = field(default=0, repr=False)
    kernels: Route | None = field(default=None, repr=False)  # None for the formula
    neurons: NeuronKernels = field(default=reference, repr=False)
    most_kept: int | None = field(default=None, repr=False)  # rows whose activations are saved
    training: bool = field(default=False, repr=False)
    lasting: bool = field(default=True, repr=False)  # False if the next call should ask again

    def __str__(self) -> str:
        tiling = f", {self.tiling} tiles" if self.tiling else ""
        return f"{self.route} route on {self.backend}{tiling}: {self.reason}"


MOST_PLANS = 4096
plans: dict[Any, Plan] = {}
"""By request and forced choice, and by whatever else a caller has found to imply them."""


generation = 0
"""Rises when plans change, so that whoever holds one makes it again."""


def forget() -> None:
    global generation
    generation += 1
    plans.clear()


def remember(key: Any, plan: Plan) -> Plan:
    if plan.lasting:
        if len(plans) >= MOST_PLANS:
            plans.clear()
        plans[key] = plan
    return plan


def make(request: Request, forced: Choice) -> Plan:
    return plans.get((request, forced)) or remember((request, forced), _make(request, forced))


def _make(request: Request, forced: Choice) -> Plan:
    backend = backends.select(forced.backend, request.device, request.dtype)
    route, tiling, reason = _choose(request, forced, backend)
    plan = _build(request, backend, route, tiling, reason)
    if route not in backend.routes or not first_use.applies(backend, request.device, forced):
        return plan
    if first_use.must_wait(request, plan):
        if forced != Choice():
            return plan
        reason = "the kernels' first-use check cannot run inside a graph capture"
        return _build(request, backend, "products", None, reason, lasting=False)
    if fault := first_use.fault_in_route(request, plan, backend.routes[route]):
        if forced != Choice():
            raise Unavailable(fault)
        backends.warn_once(fault)
        return _build(request, backends.load("reference"), "products", None, fault)
    return plan


def candidates(request: Request, backend: Backend) -> list[tuple[str, str | None]]:
    """Each route and tiling that can serve, with every route's default tiling before the others."""
    fused = [
        [(name, tiling) for tiling in route.tilings(request)]
        for name, route in backend.routes.items()
        if request.k <= route.most_outputs and route.tilings(request)
    ]
    plain = [("products", None), *[("formula", None)] * (request.rule == "store")]
    return [*(own[0] for own in fused), *plain, *(other for own in fused for other in own[1:])]


def distinct_candidates(request: Request, backend: Backend) -> list[tuple[str, str | None]]:
    """Two names can stand for the same tiles at one shape. This keeps the first."""
    firsts: dict[tuple[str, Any], tuple[str, str | None]] = {}
    for route, tiling in candidates(request, backend):
        tiles = tiling and backend.routes[route].tilings(request)[tiling]
        firsts.setdefault((route, repr(tiles)), (route, tiling))
    return list(firsts.values())


def default_entry(request: Request, backend: Backend) -> tuple[str, str | None]:
    route = defaults.route(request, backend)[0] if backend.routes else "formula"
    if route not in backend.routes:
        return route, None
    return route, next(iter(backend.routes[route].tilings(request)))


def _choose(request: Request, forced: Choice, backend: Backend) -> tuple[str, str | None, str]:
    if forced.route is not None:
        if forced.route in ("products", "formula") and forced.tiling is None:
            return forced.route, None, "forced by use_route"
        possible = candidates(request, backend)
        if not any(r == forced.route and forced.tiling in (None, t) for r, t in possible):
            names = ", ".join(f"{r} ({t})" if t else r for r, t in possible)
            raise Unavailable(
                f"the {backend.name} back end cannot serve {request.k} outputs of {request.dtype} "
                f"by the route {forced.route} ({forced.tiling or 'any tiling'}); it has {names}"
            )
        return forced.route, forced.tiling, "forced by use_route"
    if forced.backend is not None:
        route = defaults.fused_route(request, backend) if backend.routes else "formula"
        return route, None, "forced by use_backend"
    if not backend.routes:
        return "formula", None, f"no kernels here serve {request.dtype} on {request.device.type}"
    if (found := tuned.look_up(request)) and found in candidates(request, backend):
        return *found, "the fastest that `tune` measured on this hardware"
    route, reason = defaults.route(request, backend)
    return route, None, reason


def _build(
    request: Request,
    backend: Backend,
    route: str,
    tiling: str | None,
    reason: str,
    lasting: bool = True,
) -> Plan:
    if route == "formula":
        if request.rule == "store":
            return Plan("reference", route, reason, order=request.order)
        route, backend = "products", backends.load("reference")  # a step has no autograd
    neurons = _neurons(backend, request.device)
    name, tiles = backend.name, None
    kernels: Route
    if route == "products":
        kernels = LibraryProducts(neurons, request.order)
        name = name if request.order else "reference"
    else:
        tilings = backend.routes[route].tilings(request)
        tiling = tiling or next(iter(tilings))
        tiles = tilings[tiling]
        kernels = backend.routes[route].make(request, tiles)
    most_kept = passes.most_kept_rows(kernels.layout, request.m)
    inner = request.order, kernels, neurons, most_kept, request.training, lasting
    return Plan(name, route, reason, tiling, tiles, *inner)


@functools.cache
def _neurons(backend: Backend, device: torch.device) -> NeuronKernels:
    if backend.name != "reference" and device.type == "cuda":
        return first_use.CheckedNeurons(backend)
    return backend.neurons


def for_norm(weights: Weights, forced: Choice) -> NeuronKernels:
    """The kernels for the norm alone."""
    device, dtype = weights.hidden_weight.device, weights.hidden_weight.dtype
    if forced.route == "formula":
        return reference
    return _neurons(backends.select(forced.backend, device, dtype), device)


def for_prox(weights: Weights, forced: Choice) -> NeuronKernels:
    """Triton has no proximal kernel, so a GPU takes the CUDA library's where that is built."""
    device, dtype = weights.hidden_weight.device, weights.hidden_weight.dtype
    triton = forced == Choice() and backends.select(None, device, dtype).name == "triton"
    if triton and isinstance(cuda := backends.try_load("cuda"), Backend):
        return _neurons(cuda, device)
    return for_norm(weights, forced)
