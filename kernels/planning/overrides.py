"""What a user has forced, in this thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pathnet.kernels import backends

ROUTES = ("mask", "dense", "sparse", "streamed", "products", "formula")


class Choice(NamedTuple):
    """None leaves that part to the planner."""

    backend: str | None = None
    route: str | None = None
    tiling: str | None = None


class _Forced(threading.local):
    def __init__(self) -> None:
        self.choice = Choice()


forced = _Forced()


@contextmanager
def _forcing(**parts: str | None) -> Iterator[None]:
    previous = forced.choice
    forced.choice = previous._replace(**parts)
    try:
        yield
    finally:
        forced.choice = previous


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run pathnet on one back end's kernels, in this thread, even where they are slower.

    No other back end stands in. A call for which it has no kernels still runs on plain PyTorch:
    one with many outputs, or in float64 or at a power unless it can stream; one on empty, sparse,
    nested or subclassed tensors; and one under a transform or a tracer. `plan_for` shows which.

    Args:
        name: "reference", "cpu", "triton" or "cuda".

    Returns:
        A context manager.

    Raises:
        ValueError: if there is no back end of that name.
        RuntimeError: if it is unavailable here, or cannot serve a call's device or dtype.

    >>> with use_backend("reference"):
    ...     y = TwoLayerReLU(4, 8)(torch.rand(2, 4))
    """
    backends.load(name)
    with _forcing(backend=name):
        yield


@contextmanager
def use_route(name: str, tiling: str | None = None) -> Iterator[None]:
    """Run the layer by one route, in this thread.

    Args:
        name: "mask", "dense", "sparse" or "streamed" for the fused kernels, "products" for
            PyTorch's matmuls with the norm's kernels, or "formula" for plain PyTorch.
        tiling: for a fused route, one of the names that `tune` lists. None is its default.

    Returns:
        A context manager.

    Raises:
        ValueError: if there is no route of that name.
        RuntimeError: in a call that the route or the tiling cannot serve.

    >>> with use_route("products"):
    ...     plan_for(TwoLayerReLU(4, 8), torch.rand(2, 4)).route
    'products'
    """
    if name not in ROUTES:
        raise ValueError(f"unknown route {name!r}; choose from {', '.join(ROUTES)}")
    with _forcing(route=name, tiling=tiling):
        yield
