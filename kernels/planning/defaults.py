"""The route that a request takes when nothing has been tuned or forced: the cheapest estimate."""

import functools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from pathnet.kernels.contract import KERNEL_DTYPES, Backend, Request, padded
from pathnet.kernels.passes import KEPT_ACTIVATIONS

COMPILED_BATCH = 1024
"""A compiled graph serves every batch size, and is planned for this one."""

WORTH_COUNTING = 200e-6
"""The seconds that zeros must be able to save a call. Counting them takes a twentieth of that."""


def density(x: Tensor) -> float:
    """Return the fraction of x that is not zero, in sixteenths, from a few evenly spaced rows."""
    rows = x.detach().reshape(-1, x.shape[-1])
    sample = rows[:: max(8, len(rows) // 8)]
    return round(16 * int(sample.count_nonzero()) / sample.numel()) / 16


def fused_route(request: Request, backend: Backend) -> str:
    """Return the route on the back end's own kernels that does not depend on sparsity."""
    serving = (name for name in ("mask", "dense") if backend.routes[name].serves(request))
    only_streams = not _is_plain(request) and backend.streams(request)
    return next(serving, "streamed" if only_streams else "products")


def has_loop(request: Request, backend: Backend, route: str) -> bool:
    fused = backend.routes.get(route)
    return fused is not None and fused.has_loop and request.dtype == torch.float32


def _is_plain(request: Request) -> bool:
    """Return whether the activation is ReLU itself, in 32 bits or fewer."""
    return request.power == 1 and request.dtype in KERNEL_DTYPES


def _contenders(request: Request, backend: Backend) -> list[str]:
    fused = fused_route(request, backend)
    if request.looped and has_loop(request, backend, fused):
        return ["products", fused]
    if request.n is None:  # the compiler fuses a power itself
        routes = ["products" if _is_plain(request) else "formula"]
    elif request.n * request.m > KEPT_ACTIVATIONS and not request.needs_activations:
        routes = ["products"]  # which bounds its memory
    else:
        routes = ["formula", "products"] if request.rule == "store" else ["products"]
    if fused in backend.routes:
        routes.append(fused)
    if backend.streams(request):
        routes.append("streamed")
    if "sparse" in backend.routes and backend.routes["sparse"].serves(request):
        routes.append("sparse")
    return routes


def estimates(request: Request, backend: Backend) -> Mapping[str, float]:
    """Return the seconds that each contending route may take, with the planner's choice first."""
    if n := request.n:  # rounded up by at most a sixteenth, so that few batches need new estimates
        request = request._replace(n=padded(n, 1 << max(0, n.bit_length() - 5)))
    return ranking(request, backend, torch.get_num_threads())


@functools.lru_cache(1024)
def ranking(request: Request, backend: Backend, threads: int) -> Mapping[str, float]:
    costs, sized = backend.costs, request._replace(n=request.n or COMPILED_BATCH)
    assert costs is not None
    times = {name: costs.seconds(name, sized) for name in _contenders(request, backend)}
    ranked = sorted(
        (name for name in times if times[name] < math.inf),
        key=lambda name: times[name] * (1 if name in ("formula", "products") else costs.margin),
    )
    return {name: times[name] for name in ranked}


def route(request: Request, backend: Backend) -> tuple[str, str]:
    """Return the cheapest route, and a reason that gives the two best estimates."""
    assert backend.costs is not None
    best = list(estimates(request, backend).items())[:2]
    reason = ", ".join(f"{name} {1e3 * seconds:,.3f} ms" for name, seconds in best)
    if request.n is None:
        reason += f" at {COMPILED_BATCH} samples, for a compiled graph"
    if request.density < 1:
        reason += f" with {request.density:.0%} of x nonzero"
    if request.needs_activations:
        reason += " with dropout" if request.dropout else " with activity"
    if best[-1][1] < best[0][1]:
        reason += f", and a fused route must win by a factor of {backend.costs.margin}"
    return best[0][0], f"{reason} ({backend.costs.source})"


def tiling(request: Request, backend: Backend, route: str) -> str | None:
    """Return None for a route's default, or what puts `products` behind the sparse route."""
    if route != "sparse":
        return None
    times = estimates(request, backend)
    return "products" if times["products"] < times.get("dense", 0) else None


def depends_on_zeros(request: Request, backend: Backend) -> bool:
    """Return whether a mostly zero x would take another route, and save enough to count them."""
    if request.device.type != "cpu" or request.n is None or request.density < 1:
        return False
    sparse = request._replace(density=1 / 8)
    (usual, before), (other, after) = (
        next(iter(estimates(own, backend).items())) for own in (request, sparse)
    )
    differs = usual != other or tiling(request, backend, usual) != tiling(sparse, backend, other)
    return differs and before - after > WORTH_COUNTING


def streams_derivatives(request: Request, backend: Backend) -> bool:
    """Return whether further derivatives are cheaper streamed than by PyTorch's matmuls."""
    if not backend.streams(request):
        return False
    like = request._replace(
        order=0, needs_grad=(True,) * 5, rule="store", looped=False, density=1.0
    )
    times = estimates(like, backend)
    return times["streamed"] < times["products"]
