"""The one place that decides how a call runs.

A forced choice comes first, then a tuned one, then the default. On a GPU, the kernels of a plan
must also pass their first-use check.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from pathnet.kernels import backends, passes, reference
from pathnet.kernels.contract import KERNEL_DTYPES, Backend, NeuronKernels, Plan, Request, Route
from pathnet.kernels.native import Unavailable
from pathnet.kernels.planning import defaults, first_use, tuned
from pathnet.kernels.planning.overrides import Choice
from pathnet.kernels.products import FallbackBackward, LibraryProducts
from pathnet.kernels.streamed import StreamedRoute

MOST_PLANS = 4096
plans: dict[Any, Plan] = {}
"""By request and forced choice, and by whatever else a caller has found to imply them."""


generation = 0
"""A count of the calls of `forget`. Whoever holds a plan makes it again when this changes."""


def forget() -> None:
    global generation
    generation += 1
    defaults.ranking.cache_clear()
    plans.clear()


def remember(key: Any, plan: Plan) -> Plan:
    if plan.lasting:
        if len(plans) >= MOST_PLANS:
            plans.clear()
        plans[key] = plan
    return plan


def make(request: Request, forced: Choice) -> Plan:
    """Return the request's plan, whose own request says `looped` only on a `LoopRoute`."""
    key = request, forced, torch.get_num_threads()
    return plans.get(key) or remember(key, _make(request, forced))


def _make(request: Request, forced: Choice) -> Plan:
    backend = backends.select(forced.backend, request.device, request.dtype)
    route, tiling, reason, is_default = _choose(request, forced, backend)
    if request.looped and not defaults.has_loop(request, backend, route):
        return make(request._replace(looped=False), forced)
    plan = _build(request, backend, route, tiling, reason, forced)
    if fault := _fault(plan, backend, forced):
        plan = _build(request, backends.load("reference"), "products", None, fault.message, forced)
        return dataclasses.replace(plan, lasting=fault.lasting)
    if is_default and defaults.depends_on_zeros(request, backend):
        return dataclasses.replace(plan, for_input=functools.partial(_for_input, request))
    return plan


def _for_input(request: Request, x: Tensor) -> Plan:
    return make(request._replace(density=defaults.density(x)), Choice())


def _fault(plan: Plan, backend: Backend, forced: Choice) -> first_use.Fault | None:
    """Return why the plan's kernels may not run. Kernels that were forced raise instead."""
    request = plan.request
    if request is None or plan.route not in backend.routes:
        return None
    if not first_use.applies(backend, request.device, forced):
        return None
    if first_use.must_wait(request, plan):
        reason = "the kernels' first-use check cannot run inside a graph capture"
        return first_use.Fault(reason, False) if forced == Choice() else None
    if fault := first_use.fault_in_route(request, plan, backend.routes[plan.route]):
        if forced != Choice():
            raise Unavailable(fault.message)
        backends.warn_once(fault.message)
    return fault


def variant(plan: Plan, changes: dict[str, Any]) -> Route:
    """Return the plan's route for a changed request. Its backward reads the same saved tensor."""
    assert plan.request is not None
    request = plan.request._replace(**changes)
    found = plans.get((request, plan)) or remember((request, plan), _variant(plan, request))
    assert found.kernels is not None
    return found.kernels


def _variant(plan: Plan, request: Request) -> Plan:
    assert plan.kernels is not None
    backend = backends.select(plan.backend, request.device, request.dtype)
    forced = Choice(plan.backend) if plan.is_forced else Choice()
    found = _build(request, backend, plan.route, plan.tiling, plan.reason, forced)
    if fault := _fault(found, backend, forced):
        fallback = FallbackBackward(plan.kernels, request)
        return dataclasses.replace(found, kernels=fallback, lasting=fault.lasting)
    return found


def candidates(request: Request, backend: Backend) -> list[tuned.Entry]:
    """List each route and tiling that can serve, with the routes' default tilings first."""
    if _needs_formula(request):
        return [("formula", None)]
    firsts: list[tuned.Entry] = []
    others: list[tuned.Entry] = []
    for name, route in backend.routes.items():
        if route.serves(request):
            first, *rest = route.tilings(request)
            firsts.append((name, first))
            others += [(name, tiling) for tiling in rest]
    if backend.streams(request):
        firsts.append(("streamed", None))
    firsts.append(("products", None))
    if request.rule == "store":
        firsts.append(("formula", None))
    return firsts + others


def _needs_formula(request: Request) -> bool:
    """Dropout and activity have no kernels in a compiled graph, at a power, or for dropping all."""
    return request.needs_activations and (
        request.n is None or request.power > 1 or request.dropout == 1
    )


def _choose(
    request: Request, forced: Choice, backend: Backend
) -> tuple[str, str | None, str, bool]:
    """Return the route, its tiling, the reason, and whether the estimates decided."""
    if forced.route is not None:
        _check_forced(request, forced, backend)
        return forced.route, forced.tiling, "forced by use_route", False
    if _needs_formula(request):
        return "formula", None, "no kernels serve this dropout or activity", False
    if not backend.routes:
        absent = f"no kernels here serve {request.dtype} on {request.device.type}"
        return "formula", None, "forced by use_backend" if forced.backend else absent, False
    if forced.backend is not None:
        route, reason = defaults.fused_route(request, backend), "forced by use_backend"
        if route == "products":
            reason = f"the forced {backend.name} back end has no fused kernels for this call"
        return route, None, reason, False
    route, reason = defaults.route(request, backend)
    found = None if request.needs_activations else tuned.look_up(request)
    if found and route == "sparse":  # what was measured holds only for calls with many pairs
        found = "sparse", found[1] or found[0]
    # `tune` times single steps, so it cannot overrule the native loop, which pays for no call.
    loops = request.looped and defaults.has_loop(request, backend, route)
    if found and found in candidates(request, backend) and (found[0] == route or not loops):
        return *found, "the fastest that `tune` measured on this hardware", False
    return route, defaults.tiling(request, backend, route), reason, True


def _check_forced(request: Request, forced: Choice, backend: Backend) -> None:
    possible = dict.fromkeys([*candidates(request, backend), ("formula", None)])
    if any(route == forced.route and forced.tiling in (None, t) for route, t in possible):
        return
    call = f"{request.k} outputs of {request.dtype}"
    if request.needs_activations:
        call += " with activity" if request.activity else " with dropout"
    if request.power > 1:
        call += f" at power {request.power}"
    names = ", ".join(f"{route} ({tiling})" if tiling else route for route, tiling in possible)
    raise Unavailable(
        f"the {backend.name} back end cannot serve {call} by the route {forced.route} "
        f"({forced.tiling or 'any tiling'}); give use_route one of {names}"
    )


def _build(
    request: Request, backend: Backend, route: str, tiling: str | None, reason: str, forced: Choice
) -> Plan:
    if route == "formula":
        if request.rule == "store":
            return Plan("reference", route, reason)
        route, backend = "products", backends.load("reference")  # a step has no autograd
    neurons = _neurons(backend, request.device, request.dtype, request.power)
    name, tiles = backend.name, None
    kernels: Route
    pair_sum = None
    if route == "streamed" or (route == "dense" and defaults.streams_derivatives(request, backend)):
        assert backend.streaming is not None
        pair_sum = backend.streaming.pair_sum
        if first_use.applies(backend, request.device, forced):
            pair_sum = first_use.CheckedPairSum(pair_sum)
    if pair_sum and route == "streamed":
        kernels = StreamedRoute(pair_sum, neurons, request)
    elif route == "products":
        options = request.dropout, request.activity, request.power, request.output_scale
        kernels = LibraryProducts(neurons, request.order, *options)
        own_norm = request.order and request.power == 1 and request.dtype in KERNEL_DTYPES
        name = name if own_norm else "reference"
    else:
        tilings = backend.routes[route].tilings(request)
        tiling = tiling or next(iter(tilings))
        tiles = tilings[tiling]
        kernels = backend.routes[route].make(request, tiles)
    most_kept = passes.most_kept_rows(kernels.layout, request.m)
    if request.needs_activations:  # recomputing would draw another dropout
        most_kept = None
    parts = request, kernels, neurons, most_kept, pair_sum
    return Plan(name, route, reason, tiling, tiles, True, *parts, is_forced=forced != Choice())


@functools.cache
def _neurons(
    backend: Backend, device: torch.device, dtype: torch.dtype, power: int = 1
) -> NeuronKernels:
    if power > 1:
        return reference.PoweredNeurons(power)
    if dtype not in KERNEL_DTYPES:
        return reference
    if backend.name != "reference" and device.type == "cuda":
        return first_use.CheckedNeurons(backend)
    return backend.neurons


def for_norm(
    device: torch.device, dtype: torch.dtype, forced: Choice, power: int = 1
) -> NeuronKernels:
    """Return the kernels for the norm alone, of weights on this device and of this dtype."""
    name = "reference" if forced.route == "formula" else forced.backend
    return _neurons(backends.select(name, device, dtype), device, dtype, power)


def for_prox(device: torch.device, dtype: torch.dtype, forced: Choice) -> NeuronKernels:
    """Triton has no proximal kernel, so a GPU takes the CUDA library's where that is built."""
    triton = forced == Choice() and backends.select(None, device, dtype).name == "triton"
    if triton and isinstance(cuda := backends.try_load("cuda"), Backend):
        return _neurons(cuda, device, dtype)
    return for_norm(device, dtype, forced)
