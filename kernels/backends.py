"""The one place that chooses a back end."""

import functools
import importlib.util
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from pathnet.kernels import crossovers, reference
from pathnet.kernels.contract import FUSED_OUTPUTS, Backend, Weights
from pathnet.kernels.cpu import CpuKernels
from pathnet.kernels.cuda import CudaKernels
from pathnet.kernels.native import Unavailable
from pathnet.kernels.products import LibraryProducts

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def interpreting() -> bool:
    """Whether Triton runs its kernels on CPU tensors, in its interpreter."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def _load_reference() -> Backend:
    return Backend("reference", LibraryProducts(reference), reference)


def _load_cpu() -> Backend:
    kernels = CpuKernels()
    return Backend("cpu", kernels, kernels)


def _load_triton() -> Backend:
    if importlib.util.find_spec("triton") is None:
        raise Unavailable("Triton is not installed")
    if not interpreting() and (not torch.cuda.is_available() or torch.version.hip):
        raise Unavailable("there is no CUDA device (TRITON_INTERPRET=1 runs the kernels on a CPU)")
    from pathnet.kernels.triton import backend

    return Backend("triton", backend, backend)


def _load_cuda() -> Backend:
    kernels = CudaKernels()
    if not torch.cuda.is_available():
        raise Unavailable("the library is built, but there is no CUDA device")
    kernels.probe()
    return Backend("cuda", load("triton").layer, kernels)


LOADERS: dict[str, Callable[[], Backend]] = {
    "reference": _load_reference,
    "cpu": _load_cpu,
    "triton": _load_triton,
    "cuda": _load_cuda,
}
DEFAULTS = {"cpu": "cpu", "cuda": "triton"}


@functools.cache
def _try_load(name: str) -> Backend | str:
    try:
        return LOADERS[name]()
    except Unavailable as error:
        return str(error)


def load(name: str) -> Backend:
    """The named back end. Raises Unavailable, with the reason, if it cannot run here."""
    if name not in LOADERS:
        raise ValueError(f"unknown back end {name!r}; choose from {', '.join(LOADERS)}")
    backend = _try_load(name)
    if isinstance(backend, str):
        raise Unavailable(f"the {name} back end is unavailable: {backend}")
    return backend


def device_type(name: str) -> str:
    """Where the tensors of a kernel back end lie."""
    return "cpu" if name == "cpu" or (name == "triton" and interpreting()) else "cuda"


class _Forced(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


forced = _Forced()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run pathnet on one back end, in this thread.

    `name` is "reference", "cpu", "triton" or "cuda". There is no fallback: a back end that is
    unavailable, or that cannot serve a tensor's device or dtype, raises RuntimeError.

    >>> with use_backend("reference"):
    ...     y = layer(x)
    """
    load(name)
    previous, forced.name = forced.name, name
    try:
        yield
    finally:
        forced.name = previous


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"pathnet runs on plain PyTorch, because {message}", RuntimeWarning, stacklevel=2)


def _serving(name: str, device: torch.device, dtype: torch.dtype) -> Backend:
    backend = load(name)
    if name == "reference":
        return backend
    if device.type != device_type(name) or dtype not in KERNEL_DTYPES:
        raise Unavailable(
            f"the {name} back end serves float32, float16 and bfloat16 tensors on "
            f"{device_type(name)}, not {dtype} on {device}"
        )
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise Unavailable(f"the {name} back end needs compute capability 8.0 or more on {device}")
    return backend


@functools.cache
def select(name: str | None, device: torch.device, dtype: torch.dtype) -> Backend:
    """The named back end, or with no name the default for this device and dtype."""
    if name is not None:
        return _serving(name, device, dtype)
    if dtype in KERNEL_DTYPES and device.type in DEFAULTS:
        try:
            return _serving(DEFAULTS[device.type], device, dtype)
        except Unavailable as error:
            _warn_once(str(error))
    return load("reference")


def for_weights(weights: Weights, name: str | None) -> Backend:
    return select(name, weights.hidden_weight.device, weights.hidden_weight.dtype)


def for_prox(weights: Weights) -> Backend:
    """Triton has no proximal kernel, so a GPU takes the CUDA library's where that is built."""
    backend = for_weights(weights, forced.name)
    if forced.name is None and backend.name == "triton":
        cuda = _try_load("cuda")
        return backend if isinstance(cuda, str) else cuda
    return backend


@functools.cache
def _on_library_products(backend: Backend) -> Backend:
    return Backend(backend.name, LibraryProducts(backend.neurons), backend.neurons)


def for_any_batch(x: Tensor, weights: Weights, name: str | None) -> Backend:
    """A choice that does not depend on the batch size, as a compiled graph needs."""
    backend = select(name, x.device, x.dtype)
    if weights.output_weight.shape[0] > FUSED_OUTPUTS:
        return _on_library_products(backend)
    return backend


def for_batch(x: Tensor, weights: Weights, with_norm: bool, training: bool) -> Backend | None:
    """The fastest way to run this batch, or None if that is the plain formula under autograd.

    A back end that was asked for by name always runs its own kernels.
    """
    backend = for_any_batch(x, weights, forced.name)
    if backend.name == "reference":
        return None
    if forced.name is not None:
        return backend
    (n, d), (k, m) = x.shape, weights.output_weight.shape
    way = crossovers.fastest(n, d, m, k, x.dtype, x.is_cpu, with_norm, training)
    if way == "formula":
        return None
    return backend if way == "fused" else _on_library_products(backend)


def is_small(x: Tensor, weights: Weights, with_norm: bool) -> bool:
    """Whether a CPU batch is sure to take the formula. Unlike `for_batch`, it needs no checks."""
    if type(x) is not Tensor or not x.is_cpu or forced.name is not None or x.is_nested:
        return False
    (k, m), d = weights.output_weight.shape, weights.hidden_weight.shape[1]
    way = crossovers.fastest(
        x.numel() // (d or 1), d, m, k, x.dtype, True, with_norm, torch.is_grad_enabled()
    )
    return way == "formula"
