"""The route that a request takes when nothing has been tuned or forced."""

import sys

import torch
from torch import Tensor

from pathnet.kernels.contract import KERNEL_DTYPES, Backend, Request
from pathnet.kernels.passes import KEPT_ACTIVATIONS

_FEATURES = torch.cpu.get_capabilities()
_HAS_INSTRUCTIONS = {
    torch.bfloat16: any(_FEATURES.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")),
    torch.float16: any(_FEATURES.get(name) for name in ("avx512_fp16", "amx_fp16", "fp16_arith")),
}

HAS_MATRIX_UNIT = sys.platform == "darwin"
"""PyTorch's products run on Apple's, through Accelerate. The kernels have only the vector units."""

SLOW_TENSOR_CORES = {(8, 6), (8, 9), (12, 0)}
"""Cards whose bfloat16 rate may be only twice that of float32. Nine split products then take as
long as 4.5 plain ones, where PyTorch needs two."""

SPLIT_ROWS = 256
"""On such a card, about the batch up to which fewer passes over the weights make up for that.
It is calculated from an RTX 4090's rates, and not measured."""


FEW_OUTPUTS = 16
"""Up to this many, the first product and its gradient are nearly all the work."""


def density(x: Tensor) -> float:
    """Return the fraction of x that is not zero, in sixteenths, from a few evenly spaced rows."""
    rows = x.detach().reshape(-1, x.shape[-1])
    sample = rows[:: max(8, len(rows) // 8)]
    return round(16 * int(sample.count_nonzero()) / sample.numel()) / 16


def fused_route(request: Request, backend: Backend) -> str:
    """The route of a back end's own kernels that has no regard for sparsity."""
    serving = (name for name in ("mask", "dense") if backend.routes[name].serves(request))
    only_streams = not _is_plain(request) and backend.streams(request)
    return next(serving, "streamed" if only_streams else "products")


def _is_plain(request: Request) -> bool:
    """Whether the routes for ReLU itself, in 32 bits or fewer, come into question."""
    return request.power == 1 and request.dtype in KERNEL_DTYPES


def streams_derivatives(request: Request, backend: Backend) -> bool:
    """Whether forming each pair again beats PyTorch's passes over all of them, at any order.

    The pairs must outweigh the work on each row, and the calls from Python. The limits are from a
    Zen 3, as in `_streams`.
    """
    n, m, features = request.n or 1024, request.m, request.d + request.k
    return (
        backend.streams(request)
        and features <= 64
        and min(n, m) >= 48 + 4 * features
        and n * m >= 2**13 * (12 + features)
    )


def _streams(request: Request, backend: Backend) -> bool:
    if not streams_derivatives(request, backend):
        return False
    if not _is_plain(request):
        return True
    if request.rule != "store":  # the other routes fuse the update
        return False
    pairs, features = (request.n or 0) * request.m, request.d + request.k
    if features <= 6 and pairs >= 2**28:  # where even the mask's memory would count
        return True
    if request.device.type != "cpu":  # unmeasured
        return False
    if request.k == 1 and request.training:  # the mask's backward is hard to beat
        return features <= 4 and min(request.n or 0, request.m) >= 1024 and pairs >= 2**24
    return features <= (6 if request.k == 1 else 16) and pairs >= 2**22


def _spares_passes(request: Request) -> bool:
    """Whether a power trains faster on the products route than on the formula, at any order."""
    pairs = (request.n or 0) * request.m
    return request.power > 1 and request.dtype.itemsize >= 4 and 2**22 <= pairs <= KEPT_ACTIVATIONS


def may_be_sparse(request: Request) -> bool:
    """Whether a call is large enough for a look at its fraction of active pairs to cost nothing."""
    n = request.n or 1024
    return n >= 32 and n * request.m * (request.d + request.k) >= 2**28


def matrix_unit_may_win(request: Request) -> bool:
    """Whether the products outweigh the calls and the other passes. The limits are unmeasured."""
    features = request.d + request.k
    return (
        HAS_MATRIX_UNIT
        and (request.device.type, request.dtype, request.power) == ("cpu", torch.float32, 1)
        and features > 64
        and (request.n or 1024) * request.m * features >= 2**24
    )


def route(request: Request, backend: Backend) -> tuple[str, str]:
    """A route, and the reason for it."""
    if matrix_unit_may_win(request):
        reason = "Apple's matrix unit may beat the kernels here, which `tune` can measure"
        return "formula" if request.needs_activations else "products", reason
    n, d, m, k = request.n, request.d, request.m, request.k
    fused, sparse = fused_route(request, backend), backend.routes.get("sparse")
    wide = k > FEW_OUTPUTS or request.needs_activations
    if wide and sparse and sparse.serves(request) and may_be_sparse(request):
        return "sparse", f"on the active pairs in a call that has few, and otherwise {fused}"
    if request.needs_activations:
        return "formula", "dropout and activity are fused only in large float32 calls on a CPU"
    if _streams(request, backend):
        return "streamed", "the default for few inputs and outputs"
    if not _is_plain(request):
        reason = "only streaming serves a power or float64, and it does not pay at this shape"
        stays = request.rule == "store" and (request.training or request.power == 1 or n is None)
        return "formula" if stays and not _spares_passes(request) else "products", reason
    if fused == "products":
        reason = f"the dense route serves up to {backend.routes['dense'].most_outputs} outputs"
    elif request.device.type == "cuda" and _split_loses(request):
        return "products", "this card's tensor cores are too slow for float32 at a large batch"
    elif n is None:
        return fused, "a compiled graph takes one route for every batch size"
    elif request.device.type != "cpu" or _fusion_pays(n, request):
        return fused, "the default for this shape"
    else:
        reason = "fusion does not pay at this shape and dtype"
    if n is None or (request.order and m * (d + k) >= 2**18) or n * m >= 2**23:
        return "products", reason
    if request.rule != "store":
        return fused, "the default for an optimiser's step"
    return "formula", reason


def _split_loses(request: Request) -> bool:
    return (
        request.dtype == torch.float32
        and not request.tf32
        and (request.n is None or request.n > SPLIT_ROWS)
        and torch.cuda.get_device_capability(request.device) in SLOW_TENSOR_CORES
    )


def _fusion_pays(n: int, request: Request) -> bool:
    """The limits come from `python -m benchmarks.sweep` on a Zen 3."""
    d, m, k = request.d, request.m, request.k
    with_norm, training = bool(request.order), request.training
    if request.dtype != torch.float32:  # widening the weights has to be earned back
        return n >= 16 and not _HAS_INSTRUCTIONS.get(request.dtype, True)
    if n < (64 if k > FEW_OUTPUTS else 8):
        if with_norm and training and k <= FEW_OUTPUTS:
            return k == 1 or d >= 16
        # A few samples are dot products along the inputs, which need long rows.
        least_inputs, least_work = (256, 2**23) if training else (64, 2**20)
        if training and n == 1:  # an outer product, which PyTorch writes in one pass
            return False
        return d >= max(least_inputs, 4 * k) and m >= 1024 and n * m * d >= least_work
    if k > FEW_OUTPUTS:
        return m >= 256 and n * m * (d + k) >= 2**24
    # With no masked sum to gain from, few neurons do not earn back the packing of long rows.
    few_neurons = (m < 64 and (d > 16 or (k > d and not training))) or (
        d > 128 and m < 1024 and not with_norm
    )
    if few_neurons and (k > 1 or not training or (m < 32 and not with_norm)):
        return with_norm and n * d < 2**19
    # Without the norm to save on, the fixed cost of a call from Python needs enough work.
    work = n * m * (d + (128 if n >= 16 else 16))
    return with_norm or work >= (2e7 if training else 4e6)
