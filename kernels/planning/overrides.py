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
    """Run pathnet on one back end, in this thread.

    `name` is "reference", "cpu", "triton" or "cuda". There is no fallback: a back end that is
    unavailable, or that cannot serve a tensor's device or dtype, raises RuntimeError.

    >>> with use_backend("reference"):
    ...     y = TwoLayerReLU(4, 8)(torch.rand(2, 4))
    """
    backends.load(name)
    with _forcing(backend=name):
        yield


@contextmanager
def use_route(name: str, tiling: str | None = None) -> Iterator[None]:
    """Run the layer by one route, in this thread. One that cannot serve raises RuntimeError.

    Args:
        name: "mask", "dense", "sparse" or "streamed" for the fused kernels, "products" for
            PyTorch's products with the norm's kernels, or "formula" for plain autograd.
        tiling: for a fused route, one of the names that `tune` lists.

    >>> with use_route("products"):
    ...     plan_for(TwoLayerReLU(4, 8), torch.rand(2, 4)).route
    'products'
    """
    if name not in ROUTES:
        raise ValueError(f"unknown route {name!r}; choose from {', '.join(ROUTES)}")
    with _forcing(route=name, tiling=tiling):
        yield
