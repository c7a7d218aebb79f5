"""Loading the back ends, and which of them serves a device and dtype."""

import dataclasses
import functools
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable

import torch

from pathnet.kernels import reference
from pathnet.kernels.contract import KERNEL_DTYPES, Backend
from pathnet.kernels.cpu.backend import CpuKernels
from pathnet.kernels.cuda import CudaKernels
from pathnet.kernels.native import Unavailable

SERVED_DTYPES = (*KERNEL_DTYPES, torch.float64)


def interpreting() -> bool:
    """Return whether Triton runs its kernels on CPU tensors, in its interpreter."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def triton_version() -> str:
    """Return the loaded Triton's version. Its distribution goes by several names."""
    return getattr(sys.modules.get("triton"), "__version__", "unknown")


def _require_nvidia_gpu(hint: str) -> None:
    if torch.version.hip:
        raise Unavailable("this is PyTorch for ROCm, and the kernels are for NVIDIA GPUs only")
    if not torch.cuda.is_available():
        raise Unavailable(f"there is no CUDA device ({hint})")


def _load_reference() -> Backend:
    return Backend("reference", reference, {})


def _load_cpu() -> Backend:
    return CpuKernels().backend()


def _load_triton() -> Backend:
    if not interpreting():
        _require_nvidia_gpu("TRITON_INTERPRET=1 runs the kernels on a CPU")
    if importlib.util.find_spec("triton") is None:
        raise Unavailable("Triton is not installed")
    try:
        from pathnet.kernels.triton.backend import BACKEND
    except Exception as error:  # another release may lack any name that the kernels use
        raise Unavailable(
            f"the kernels, which are made for Triton 3.6 to 3.8, do not load with this one "
            f"(version {triton_version()}): {type(error).__name__}: {error}"
        ) from error
    return BACKEND


def _load_cuda() -> Backend:
    kernels = CudaKernels()
    _require_nvidia_gpu("the library is built")
    kernels.probe()
    return dataclasses.replace(load("triton"), name="cuda", neurons=kernels)


LOADERS: dict[str, Callable[[], Backend]] = {
    "reference": _load_reference,
    "cpu": _load_cpu,
    "triton": _load_triton,
    "cuda": _load_cuda,
}
DEFAULTS = {"cpu": "cpu", "cuda": "triton"}


@functools.cache
def try_load(name: str) -> Backend | str:
    """Return the back end, or the reason why it is unavailable."""
    try:
        return LOADERS[name]()
    except Unavailable as error:
        return str(error)


def load(name: str) -> Backend:
    """Return the named back end, or raise Unavailable with the reason why it cannot run here."""
    if name not in LOADERS:
        raise ValueError(f"unknown back end {name!r}; choose from {', '.join(LOADERS)}")
    backend = try_load(name)
    if isinstance(backend, str):
        raise Unavailable(f"the {name} back end is unavailable: {backend}")
    return backend


def device_type(name: str) -> str:
    """Return where a back end's kernels run. The reference has none, and runs anywhere."""
    return "cuda" if name == "cuda" or (name == "triton" and not interpreting()) else "cpu"


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(f"pathnet runs on plain PyTorch, because {message}", RuntimeWarning, stacklevel=2)


def why_unavailable(name: str, device: torch.device) -> str | None:
    """Return why this back end cannot run on a device of its type, or None if it can."""
    if isinstance(backend := try_load(name), str):
        return backend
    if device.type == "cuda" and (found := torch.cuda.get_device_capability(device)) < (8, 0):
        return f"it needs compute capability 8.0 or more, and {device} has {found[0]}.{found[1]}"
    return None


def _serving(name: str, device: torch.device, dtype: torch.dtype) -> Backend:
    backend = load(name)
    if name == "reference":
        return backend
    if device.type != device_type(name) or dtype not in SERVED_DTYPES:
        raise Unavailable(
            f"the {name} back end serves floating-point tensors on "
            f"{device_type(name)}, not {dtype} on {device}; move them, or choose another back end"
        )
    if reason := why_unavailable(name, device):
        raise Unavailable(f"the {name} back end is unavailable: {reason}")
    return backend


@functools.cache
def select(name: str | None, device: torch.device, dtype: torch.dtype) -> Backend:
    """Return the named back end or, with no name, the default for this device and dtype."""
    if name is not None:
        return _serving(name, device, dtype)
    if dtype in SERVED_DTYPES and device.type in DEFAULTS:
        try:
            return _serving(DEFAULTS[device.type], device, dtype)
        except Unavailable as error:
            warn_once(str(error))
    return load("reference")
