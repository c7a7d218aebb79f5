"""How long each route takes on a CPU: its work, counted by kind, times a rate for each kind.

`python -m benchmarks.planner --fit` gives the rates. Only their ratios decide anything, and `rates`
adjusts those for other CPUs. Half of all activations are taken to be zero.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from pathnet.kernels.contract import KERNEL_DTYPES, Request, padded

DENSE_OUTPUTS = 128
"""The most that the dense route serves."""

RATES = {
    "operator": 6_790,
    "kernel call": 23_500,
    "kernel backward": 222_000,
    "kernel step": 165_000,
    "pair sum call": 104_000,
    "products call": 30_000,
    "products backward": 282_000,
    "formula call": 17_500,
    "formula backward": 189_000,
    "stored step": 185_000,
    "multiply-add": 0.0226,
    "backward multiply-add": 0.0244,
    "masked add": 0.00878,
    "output multiply-add": 0.0414,
    "packed input": 1.04,
    "output written": 4.26,
    "pair": 0.205,
    "neuron": 7.13,
    "saved activation": 0.85,
    "weight read": 0.278,
    "gradient written": 1.23,
    "weight updated": 2.08,
    "torch multiply-add": 0.0273,
    "torch 16-bit multiply-add": 0.0096,
    "torch vector multiply-add": 0.292,
    "torch operand": 0.695,
    "torch result": 0.458,
    "torch gradient written": 0.673,
    "element": 0.315,
    "copied element": 0.904,
    "cache miss": 4.47e-13,
}
"""Nanoseconds for each unit of work on one thread, from an AMD EPYC (Zen 3, AVX2).

That CPU has no 16-bit multiply-add, whose rate is from a Zen 4.
"""

KERNEL_MATMULS = ("multiply-add", "backward multiply-add", "masked add", "output multiply-add")

PAGE_FAULT = 0.5
"""Nanoseconds for each element of an array over 32 MiB, which malloc maps afresh each time."""

CHANCE_OF_FEW_PAIRS = 0.15
"""The weight that the sparse route's estimate gives to a call's having few active pairs."""

CACHE = 2**20
"""The number of elements at which half of an array's passes miss the cache."""

MATMUL_GRAIN = 2**17
"""The multiply-adds for which another thread is worth waking."""


def rates(build: str, features: Mapping[str, Any], system: str) -> dict[str, float]:
    """Return the rates for a build of the kernels, on a CPU with these features."""
    found = dict(RATES)
    if not features.get("sse4a"):  # only on AMD's CPUs do PyTorch's matmuls fall short of the peak
        found["torch multiply-add"] = RATES["multiply-add"]
        if features.get("avx512_f"):  # as measured on an Ice Lake
            found["gradient written"] = 1.8
    elif features.get("avx512_f"):  # on a Zen 4 they reach half of it
        found["torch multiply-add"] = 2 * RATES["multiply-add"]
    if system == "darwin":  # Accelerate runs on Apple's matrix unit, which the kernels cannot use
        found["torch multiply-add"] /= 4
    # PyTorch has the same vectors as the kernels, unless these were held to the portable build.
    if build == "portable" and features.get("avx2"):
        for kind in KERNEL_MATMULS:
            found[kind] *= 3
    if features.get("amx_bf16"):
        found["torch 16-bit multiply-add"] /= 4
    return found


class Costs:
    """The estimates for one build of the kernels, on this CPU unless another is described."""

    margin = 1.03  # in a near tie, the call stays on the code that the layer replaces
    source = "estimated"

    def __init__(
        self, build: str, features: Mapping[str, Any] | None = None, system: str = sys.platform
    ) -> None:
        features = features or torch.cpu.get_capabilities()
        self.rates = rates(build, features, system)
        self.has_instructions = {
            torch.bfloat16: any(map(features.get, ("avx512_bf16", "amx_bf16", "bf16"))),
            torch.float16: any(map(features.get, ("avx512_fp16", "amx_fp16", "fp16_arith"))),
        }

    def work(self, route: str, request: Request, threads: int) -> dict[str, float]:
        """Count the work of any route but the sparse one."""
        work = _Work(request, threads, self.has_instructions.get(request.dtype, True))
        if route in ("mask", "dense"):
            work.fused(route == "dense")
        elif route == "streamed":
            work.streamed()
        else:
            work.matmuls(route)
        return work.counts

    def seconds(self, route: str, request: Request) -> float:
        if route == "sparse":
            return self._sparse(request)
        time = self._seconds_of(self.work(route, request, torch.get_num_threads()))
        assert request.n is not None
        if route == "formula" and request.n * request.m >= 2**23:  # two arrays more than `products`
            time += 2e-9 * PAGE_FAULT * request.n * request.m / torch.get_num_threads()
        return time

    def _sparse(self, request: Request) -> float:
        """Looking for active pairs costs every call, and spares some all but the first matmul."""
        behind, spared = self.seconds("products", request), 1.0
        if request.k <= DENSE_OUTPUTS and not request.needs_activations:
            # The dense route skips inactive pairs too, except in its matmuls with the outputs.
            behind, spared = min(behind, self.seconds("dense", request)), 1 - 16 / request.k
        if spared <= 0:
            return math.inf
        first = self.seconds("mask", request._replace(k=1, needs_grad=(False,) * 5))
        look, traffic = (_Work(request, torch.get_num_threads(), True) for _ in range(2))
        look.sampling()
        traffic.on_few_pairs()
        saved = max(0.0, behind - first - self._seconds_of(traffic.counts))
        return behind + self._seconds_of(look.counts) - CHANCE_OF_FEW_PAIRS * spared * saved

    def _seconds_of(self, work: Mapping[str, float]) -> float:
        return 1e-9 * sum(self.rates[kind] * count for kind, count in work.items())


class _Work:
    """Counts how much of each kind of work the busiest thread does."""

    def __init__(self, request: Request, threads: int, has_instructions: bool) -> None:
        assert request.n is not None
        self.request, self.threads, self.has_instructions = request, threads, has_instructions
        self.sizes = request.n, request.d, request.m, request.k
        self.width = 2 if request.dtype == torch.float64 else 1
        self.counts: dict[str, float] = defaultdict(float)

    def once(self, kind: str, count: float = 1) -> None:
        self.counts[kind] += count

    def parallel(self, kind: str, count: float, grain: int = 2**15, times: float = 1) -> None:
        """Add work that is divided among the threads, in parts of at least `grain`."""
        self.counts[kind] += times * self.width * count / min(self.threads, max(1, count / grain))

    def passes(self, kind: str, elements: int, times: float = 1) -> None:
        self.parallel(kind, elements, times=times)
        self.parallel("cache miss", elements, times=times * elements / (elements + CACHE))

    def fused(self, dense: bool) -> None:
        (n, d, m, k), request = self.sizes, self.request
        # Samples lie on the vector lanes, unless so few are left that dot products are faster.
        rows = padded(n, 16)
        multiplied = min(rows, n * (1 + 192 / d)) * min(1, self.skipping_zeros(n, d))
        if not request.looped:
            self.once("kernel call")
        self.parallel("multiply-add", multiplied * m * d, MATMUL_GRAIN)
        self.parallel("packed input", n * d)
        self.parallel("output written", n * k)
        self.parallel("pair", rows * m)
        self.passes("weight read", m * d)
        if dense:
            self.parallel("output multiply-add", rows * m * k, MATMUL_GRAIN)
        if request.dtype != torch.float32:  # every tensor is widened, and each gradient narrowed
            times = 3 if request.training else 1
            self.once("operator", 3 * times)
            self.passes("element", m * (d + k) + n * d, times)
        if request.training:
            self.fused_backward(dense)

    def skipping_zeros(self, samples: int, terms: int) -> float:
        """Return the time of a matmul over x's nonzeros, as a multiple of the dense one's."""
        return 1.3 * self.request.density + 0.08 + 8 / min(samples, 192) + 8 / terms

    def fused_backward(self, dense: bool) -> None:
        (n, d, m, k), request = self.sizes, self.request
        is_step, kind = request.rule != "store", "backward multiply-add" if dense else "masked add"
        if not request.looped:
            self.once("kernel step" if is_step else "kernel backward")
        self.parallel("neuron", m, 2**10)
        if any(request.needs_grad[1:]):
            terms = self.dense_backward_terms() if dense else padded(d + 1, 16)
            self.parallel(kind, n * m * terms, MATMUL_GRAIN)
            self.passes("weight updated" if is_step else "gradient written", m * (d + k))
        self.parallel("pair", n * m)
        if dense:
            self.passes("saved activation", padded(n, 16) * m)
            self.parallel("output multiply-add", padded(n, 16) * m * k, MATMUL_GRAIN)
        if request.needs_grad[0]:
            self.parallel(kind, n * m * padded(d, 16), MATMUL_GRAIN)
            self.parallel("pair", n * m, times=2)
            self.passes("weight read", m * d)

    def dense_backward_terms(self) -> float:
        """Return each pair's multiply-adds by the fastest method of dense/weight_backward.h."""
        n, d, _, _ = self.sizes
        over_active_pairs = 0.7 * padded(d + 1, 16) + 12
        over_nonzero_inputs = d * self.skipping_zeros(d, n) + 12
        return min(over_active_pairs, over_nonzero_inputs, padded(d + 1, 6) * (1 + 8 / n))

    def sampling(self) -> None:
        """Count what the sparse route spends on finding out whether few pairs are active."""
        self.once("operator", 50 if self.request.training else 15)
        self.matmul(16, self.sizes[1], 256)

    def on_few_pairs(self) -> None:
        """Count the sparse route's passes over the weights, x and y, which no sparsity spares."""
        n, d, m, k = self.sizes
        self.passes("copied element", m * k, 3 if self.request.training else 1)
        self.parallel("output written", n * k, times=3 if self.request.training else 1)
        if self.request.training:
            self.passes("gradient written", (n + m) * d)

    def streamed(self) -> None:
        (n, d, m, k), request = self.sizes, self.request
        d, factor = d + 1, k if k > 1 else 0  # one output is folded into the other operands
        self.pair_sum(n, m, d + k)
        self.norm_and_step(has_kernels=True)
        if request.training:
            self.once("products backward")
        if any(request.needs_grad[1:]):
            self.pair_sum(m, n, 2 * d + factor)
            if factor:
                self.pair_sum(m, n, d + k)
        if request.needs_grad[0]:
            self.pair_sum(n, m, 2 * d + factor)

    def pair_sum(self, rows: int, terms: int, columns: int) -> None:
        pairs = padded(rows, 64 // self.width) * terms
        self.once("pair sum call")
        self.once("copied element", (rows + terms) * columns)
        self.parallel("multiply-add", pairs * (columns + 12), MATMUL_GRAIN)

    def matmuls(self, route: str) -> None:
        """Count the work of `products` or `formula`."""
        (n, d, m, k), request = self.sizes, self.request
        passes = 2  # over the activations
        self.once(f"{route} call")
        self.matmul(n, d, m)
        self.matmul(n, m, k)
        self.norm_and_step(has_kernels=route == "products")
        if request.training:
            passes += 2
            self.once(f"{route} backward")
            self.matmul(n, k, m)
        if request.needs_grad[4]:  # a sum, and its way back through autograd
            self.once("operator", 3)
        if any(request.needs_grad[1:]):
            self.matmul(k, n, m)
            self.matmul(m, n, d)
            self.passes("torch gradient written", m * d)
        if request.needs_grad[0]:
            self.matmul(n, m, d)
        if request.power > 1:
            extra = 1 if not request.training else 4 if route == "products" else 6
            self.once("operator", extra)
            passes += extra
        if request.dropout:
            passes += 20  # mostly for the random numbers
        self.passes("element", n * m, passes)

    def matmul(self, rows: int, terms: int, columns: int) -> None:
        count = rows * terms * columns
        self.once("operator")
        if min(rows, terms, columns) == 1:
            return self.passes("torch vector multiply-add", count)
        if self.request.dtype.itemsize > 2:
            self.parallel("torch multiply-add", count, MATMUL_GRAIN)
        elif self.has_instructions:
            self.once("operator", 3)
            self.parallel("torch 16-bit multiply-add", count, MATMUL_GRAIN)
        else:
            self.parallel("torch vector multiply-add", count, MATMUL_GRAIN)
        self.parallel("torch operand", terms * (rows + columns))
        self.passes("torch result", rows * columns)

    def norm_and_step(self, has_kernels: bool) -> None:
        """Count the passes over the weights of a route that stores its gradients."""
        (n, d, m, k), request = self.sizes, self.request
        if request.order:
            self.parallel("neuron", m, 2**10, times=4)
            if has_kernels and request.power == 1 and request.dtype in KERNEL_DTYPES:
                self.once("kernel call", 2 if request.training else 1)
                self.passes("element", m * (d + k), 4 if request.training else 1)
            else:
                self.once("operator", 22 if request.training else 9)
                self.passes("element", m * (d + k), 7 if request.training else 2)
        if request.rule != "store":
            self.once("stored step")
            self.passes("weight updated", m * (d + k))
            self.passes("element", n * d, 4)
