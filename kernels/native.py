"""Loading the C libraries, and passing tensors to them. csrc/abi.h is the other side."""

import ctypes
import os
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import POINTER, Structure, c_double, c_int64, c_uint64, c_void_p
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from pathnet.kernels import contract
from pathnet.kernels.contract import Weights

ABI_VERSION = 8
DONE, SKIPPED_ZEROS, OUT_OF_MEMORY, NOT_SPARSE = range(4)

ADAM, SGD = range(2)
ROUTE_CODES = {"mask": 0, "dense": 1, "sparse": 2}

# The structs that change with every call are packed, which is quicker than filling a Structure.
_PARAMETERS = struct.Struct("4P")
_STEP = struct.Struct("q18P")
_SETTINGS_BYTES = 8 * len(contract.Settings._fields)

Signatures = Mapping[str, Sequence[Any]]


def _fields(kind: type, *names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names]


class Layer(Structure):
    _fields_ = _fields(c_void_p, *Weights._fields) + _fields(c_int64, "d", "m", "k", "order")


class Gradients(Structure):
    _fields_ = _fields(c_void_p, *Weights._fields)


class CacheBlocks(Structure):
    _fields_ = _fields(c_int64, "samples", "depth", "rows", "columns")

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}={getattr(self, name)}" for name, *_ in self._fields_)
        return f"CacheBlocks({sizes})"


class RouteSpec(Structure):
    _fields_ = [
        ("route", c_int64),
        ("blocks", CacheBlocks),
        *_fields(c_int64, "d", "m", "k", "order"),
        ("output_scale", c_double),
    ]


class Dropout(Structure):
    _fields_ = [("probability", c_double), ("seed", c_uint64)]


class StepRun(Structure):
    _fields_ = [
        *_fields(c_void_p, "x", "targets", "labels", "weights", "rows"),
        *_fields(c_void_p, "rate_factors", "losses"),
        *_fields(c_int64, "element_size", "table_rows", "steps", "n", "loss"),
        *_fields(c_double, "loss_parameter", "penalty", "allowance", "density"),
    ]


class Factor(Structure):
    _fields_ = [*_fields(c_void_p, "left", "right"), ("width", c_int64)]


class PairSum(Structure):
    _fields_ = [
        ("factors", POINTER(Factor)),
        *_fields(c_void_p, "values", "out"),
        *_fields(c_int64, "factor_count", "rows", "terms", "outputs", "power", "element_size"),
    ]


class BlockSizes(Structure):
    _fields_ = [
        *_fields(c_int64 * 24, "samples", "inputs", "neurons", "outputs", "lists"),
        *_fields(c_int64 * 24, "pair_rows", "pair_terms", "pair_outputs"),
    ]


class Unavailable(RuntimeError):
    """A back end cannot run here. The message says why."""


def load(name: str, signatures: Signatures) -> ctypes.CDLL:
    """Load a library. `signatures` has each function's argument types."""
    folder = Path(os.environ.get("PATHNET_LIBRARY_DIR") or Path(__file__).parent)
    path = folder / f"libpathnet_{name}.so"
    if not path.exists():
        log = path.with_suffix(".log")
        cause = f": {log.read_text('utf-8', 'replace')}" if log.exists() else ""
        raise Unavailable(f"{path.name} was not built{cause}")
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise Unavailable(f"{path.name} does not load: {error}") from error
    if (version := library.pathnet_abi_version()) != ABI_VERSION:
        raise Unavailable(
            f"{path.name} is stale: its ABI version is {version}, not {ABI_VERSION}. "
            "Reinstall pathnet to rebuild it."
        )
    for function, types in signatures.items():
        getattr(library, function).argtypes = types
    return library


def _refuse_freed(tensor: Tensor) -> NoReturn:
    raise RuntimeError(
        f"a tensor of shape {tuple(tensor.shape)} has no storage. If it was freed, as FSDP does "
        "between calls, gather it before the call."
    )


def address(tensor: Tensor | None) -> int:
    """Return the address of a tensor's data, or 0 for None."""
    return 0 if tensor is None else tensor.data_ptr() or _refuse_freed(tensor)


def addresses(tensors: Iterable[Tensor | None]) -> list[int]:
    """Return `address` of each tensor, without the cost of a Python call for each."""
    return [0 if t is None else t.data_ptr() or _refuse_freed(t) for t in tensors]


def route_spec(route: str, request: contract.Request, blocks: CacheBlocks) -> RouteSpec:
    """Return what every call of a CPU route shares. No kernel writes to it."""
    sizes = request.d, request.m, request.k
    return RouteSpec(ROUTE_CODES[route], blocks, *sizes, request.order, request.output_scale)


def parameters(tensors: contract.Gradients) -> bytes:
    """Return the `Parameters` of csrc/abi.h."""
    return _PARAMETERS.pack(*addresses(tensors))


def layer(weights: Weights, order: int) -> Layer:
    m, d = weights.hidden_weight.shape
    return Layer(*map(address, weights), d, m, weights.output_weight.shape[0], order)


def gradients(tensors: contract.Gradients) -> Gradients:
    return Gradients(*map(address, tensors))


def step(rule: contract.Step) -> bytes:
    """Return the `Step` of csrc/abi.h."""
    table = address(rule.table)
    pointers: list[int] = []
    for index, state in enumerate(rule.states):
        if state is None:
            pointers += (0, 0, 0, 0)
        else:
            pointers += (*addresses(state), table + index * _SETTINGS_BYTES)
    kind = ADAM if rule.name == "adam" else SGD
    return _STEP.pack(kind, *pointers, address(rule.skipped), address(rule.centre))


def as_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float32 else tensor.float()


@contextmanager
def float32_outputs(tensors: contract.Gradients, read: bool) -> Iterator[Sequence[Tensor | None]]:
    """Yield float32 stand-ins for 16-bit outputs, and round them into the real ones afterwards."""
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
