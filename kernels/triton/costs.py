"""How long each route may take on a GPU, from its data sheet. None of this was measured on one.

The host runs ahead of the GPU, so a call takes as long as the slower of the two.
"""

from typing import NamedTuple

import torch

from pathnet.kernels.contract import KERNEL_DTYPES, Request, padded


class Gpu(NamedTuple):
    """Rounded peak rates, in units of 10¹² for each second."""

    bytes: float
    float64: float  # operations, of which a multiply-add is two
    float32: float
    half: float  # on the tensor cores, where TF32 is half as fast
    reached: float  # the fraction of that which the fused kernels are taken to reach


GPUS = {
    (8, 0): Gpu(2.0, 19.5, 19.5, 312, 0.6),  # A100
    (8, 6): Gpu(0.94, 0.56, 36, 71, 0.7),  # RTX 3090
    (8, 9): Gpu(1.0, 1.3, 83, 165, 0.7),  # RTX 4090
    (9, 0): Gpu(3.35, 67, 67, 989, 0.4),  # H100
    (10, 0): Gpu(8.0, 37, 75, 2250, 0.3),  # B200
    (12, 0): Gpu(1.8, 1.6, 105, 210, 0.7),  # RTX 5090
}
"""By compute capability. Any other GPU counts as the nearest one below it."""

CUBLAS, BANDWIDTH = 0.72, 0.9
"""The fractions of the peaks that PyTorch's matmuls and passes over memory are taken to reach."""

# The host's seconds. Python's part is about what the same code takes on CPU tensors.
OPERATOR = 12e-6  # one of PyTorch's, with its launch
LAUNCH = 8e-6  # one of a plan's own
CALL = 15e-6  # of any route but the plain PyTorch fallback
ENGINE = 150e-6  # autograd's, for one backward
FUNCTION = 40e-6  # an `autograd.Function`'s, for its forward and backward
STORING = 100e-6  # the Python around the matmuls, in a backward that stores its gradients
STORED_STEP = 20 * OPERATOR

PAIR_OPERATIONS = 30
"""What a fused kernel spends on each activation beside the matmul, in float32 operations."""

UNALIGNED = 2
"""How many times as long a fused matmul takes if its rows are not aligned to 16 bytes."""

margin = 1.25
source = "estimated from a data sheet, and not measured"


class _Time(NamedTuple):
    host: float
    device: float


def seconds(route: str, request: Request) -> float:
    gpu = _gpu(request.device)
    if route in ("mask", "dense"):
        host, device = _fused(request, gpu, route == "dense")
    else:
        own = _streamed(request, gpu) if route == "streamed" else _matmuls(request, gpu, route)
        rest = _norm_and_step(request, gpu, has_kernels=route != "formula")
        host, device = own.host + rest.host, own.device + rest.device
        if request.training and route != "formula":
            host += STORING
    if route != "formula":
        host += CALL
    if request.training and request.rule == "store":
        host += ENGINE if route == "formula" else ENGINE + FUNCTION
    return max(host, device)


def _gpu(device: torch.device) -> Gpu:
    """Triton's interpreter counts as an H100."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)
    return GPUS[max((known for known in GPUS if known <= capability), default=min(GPUS))]


def _sizes(request: Request) -> tuple[int, int, int, int]:
    assert request.n is not None
    return request.n, request.d, request.m, request.k


def _backward_matmuls(request: Request) -> int:
    """Return how many are as large as the forward's first: for the weights, and for x."""
    return [any(request.needs_grad[1:]), request.needs_grad[0]].count(True)


def _passes(elements: float, request: Request, gpu: Gpu) -> float:
    return elements * request.dtype.itemsize / (1e12 * BANDWIDTH * gpu.bytes)


def _fused(request: Request, gpu: Gpu, dense: bool) -> _Time:
    (n, d, m, _), backwards = _sizes(request), _backward_matmuls(request)
    matmuls = 1 + backwards
    if request.dtype == torch.float32 and request.tf32:
        matmuls *= 2
    elif request.dtype == torch.float32:  # as bfloat16 parts, of which a mask has only one
        matmuls = 6 + backwards * (6 if dense else 3)
    pairs = padded(n, 16) * m
    arithmetic = 2 * matmuls * pairs * padded(d, 16) / (1e12 * gpu.reached * gpu.half)
    if d * request.dtype.itemsize % 16 or (dense and m * request.dtype.itemsize % 16):
        arithmetic *= UNALIGNED
    arithmetic += PAIR_OPERATIONS * pairs / (1e12 * gpu.float32)
    weight_passes = 7 if request.rule != "store" else 3 if request.training else 1
    device = max(arithmetic, _passes(weight_passes * m * d + (1 + backwards) * n * d, request, gpu))
    launches = 3 + (3 if request.training else 0) + (2 if request.needs_grad[0] else 0)
    if dense and request.training:  # the activations and their gradient go through memory
        launches += 1
        device += _passes((3 + backwards) * pairs, request, gpu)
    return _Time(launches * LAUNCH, device)


def _streamed(request: Request, gpu: Gpu) -> _Time:
    (n, d, m, k), sums = _sizes(request), 1 + _backward_matmuls(request)
    if request.training and k > 1:
        sums += 1
    rate = gpu.float64 if request.dtype == torch.float64 else gpu.float32
    return _Time(8 * OPERATOR * sums, sums * n * m * 2 * (2 * d + k + 8) / (1e12 * rate / 2))


def _matmuls(request: Request, gpu: Gpu, route: str) -> _Time:
    (n, d, m, k), backwards = _sizes(request), _backward_matmuls(request)
    rate = {torch.float64: gpu.float64, torch.float32: gpu.float32}.get(request.dtype, gpu.half)
    if request.tf32:
        rate = gpu.half / 2

    def matmul(features: int) -> float:
        arithmetic = 2 * n * m * features / (1e12 * CUBLAS * rate)
        return max(arithmetic, _passes(n * m + (n + m) * features, request, gpu))

    operators, passes, small_matmuls = 3, 2, 1
    if request.training:
        operators, passes, small_matmuls = 8 + backwards, 6, 3
    if request.power > 1:
        extra = 1 if not request.training else 4 if route == "products" else 5
        operators, passes = operators + extra, passes + 2 * extra
    device = (1 + backwards) * matmul(d) + small_matmuls * matmul(k)
    return _Time(operators * OPERATOR, device + _passes(passes * n * m, request, gpu))


def _norm_and_step(request: Request, gpu: Gpu, has_kernels: bool) -> _Time:
    """Return the time of the passes over the weights, in a route that stores its gradients."""
    host, passes = 0.0, 0
    if request.order and has_kernels and request.power == 1 and request.dtype in KERNEL_DTYPES:
        host, passes = (2 * (CALL + 2 * LAUNCH), 5) if request.training else (CALL + 2 * LAUNCH, 1)
    elif request.order:
        host, passes = (22 * OPERATOR, 11) if request.training else (9 * OPERATOR, 3)
    if request.rule != "store":
        host, passes = host + STORED_STEP, passes + 7
    return _Time(host, _passes(passes * request.m * (request.d + request.k), request, gpu))
