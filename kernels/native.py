"""Loading the C libraries, and passing tensors to them. csrc/abi.h is the other side."""

import ctypes
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from pathnet.kernels.contract import Gradients, Weights

ABI_VERSION = 1

_LAYER = struct.Struct("4P3q")
_GRADIENTS = struct.Struct("4P")
_C_TYPES = {"p": ctypes.c_void_p, "q": ctypes.c_int64, "i": ctypes.c_int, "d": ctypes.c_double}


class Unavailable(RuntimeError):
    """A back end cannot run here. The message says why."""


def load(name: str, signatures: Mapping[str, str]) -> ctypes.CDLL:
    """Load a library. `signatures` spells each function's arguments in the letters of _C_TYPES."""
    folder = Path(os.environ.get("PATHNET_LIBRARY_DIR") or Path(__file__).parent)
    path = folder / f"libpathnet_{name}.so"
    if not path.exists():
        log = path.with_suffix(".log")
        cause = f": {log.read_text(errors='replace')}" if log.exists() else ""
        raise Unavailable(f"{path.name} was not built{cause}")
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise Unavailable(f"{path.name} does not load: {error}") from error
    if (version := library.pathnet_abi_version()) != ABI_VERSION:
        raise Unavailable(f"{path.name} is stale (ABI {version}, not {ABI_VERSION}): rebuild it")
    for function, letters in signatures.items():
        getattr(library, function).argtypes = [_C_TYPES[letter] for letter in letters]
    return library


def address(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    if pointer := tensor.data_ptr():
        return pointer
    raise RuntimeError(f"a tensor of shape {tuple(tensor.shape)} has no storage: was it freed?")


def layer_struct(weights: Weights) -> bytes:
    m, d = weights.hidden_weight.shape
    return _LAYER.pack(*map(address, weights), d, m, weights.output_weight.shape[0])


def gradients_struct(gradients: Gradients) -> bytes:
    return _GRADIENTS.pack(*map(address, gradients))


def as_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float32 else tensor.float()


@contextmanager
def float32_outputs(tensors: Gradients, read: bool) -> Iterator[Sequence[Tensor | None]]:
    """Stand-ins for 16-bit outputs, which are rounded into the real ones afterwards."""
    wide = [
        t
        if t is None or t.dtype == torch.float32
        else (t.float() if read else torch.empty_like(t, dtype=torch.float32))
        for t in tensors
    ]
    yield wide
    for tensor, result in zip(tensors, wide, strict=True):
        if tensor is not None and result is not None and result is not tensor:
            tensor.copy_(result)
