"""The CPU back end: the SIMD kernels of csrc/cpu. 16-bit tensors are computed in float32."""

import functools
import os
import sys
from collections.abc import Sequence
from ctypes import CDLL, POINTER, c_char_p, c_double, c_int, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from pathnet.kernels import native
from pathnet.kernels.contract import (
    Backend,
    FusedRoute,
    Gradients,
    Request,
    Streaming,
    Weights,
    cast,
)
from pathnet.kernels.cpu import sparse
from pathnet.kernels.cpu.costs import DENSE_OUTPUTS, Costs
from pathnet.kernels.cpu.route import CpuRoute, is_float32, make_route
from pathnet.kernels.native import address

INSTRUCTION_SETS = ("portable", "avx2", "avx512")
STREAMED_FEATURES = 256

# The default is from a Zen 3. The others suit a smaller or a larger L2 cache.
TILINGS = {
    "default": native.CacheBlocks(192, 400, 768, 4096),
    "small": native.CacheBlocks(128, 192, 192, 1024),
    "large": native.CacheBlocks(384, 512, 768, 8192),
}

# Windows looks for a function in the named library alone, and other systems in all that it loads.
_TORCH_LIBRARY = "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__

# Each c_char_p is a struct that `native.parameters` or `native.step` has packed.
_LAYER, _GRADIENTS = POINTER(native.Layer), POINTER(native.Gradients)
_ROUTE: list[Any] = [POINTER(native.RouteSpec), c_char_p]
_BATCH: list[Any] = [*_ROUTE, c_void_p, c_int64, c_void_p]  # x, n and what is saved
_PAIRS: list[Any] = [*_ROUTE, c_void_p, c_int64, POINTER(native.Dropout), c_void_p, c_int64]
_SIGNATURES: native.Signatures = {
    "pathnet_use_threads": [c_void_p],
    "pathnet_block_sizes": [POINTER(native.BlockSizes)],
    "pathnet_forward": [*_BATCH, c_void_p, c_void_p, c_int],
    "pathnet_backward": [*_BATCH, *[c_void_p] * 3, c_char_p, c_int],
    "pathnet_step": [*_BATCH, *[c_void_p] * 3, c_char_p, c_void_p, c_void_p, c_int],
    "pathnet_run_steps": [*_ROUTE, c_char_p, POINTER(native.StepRun), c_int],
    "pathnet_sparse_forward": [*_PAIRS, c_void_p, c_void_p, c_int],
    "pathnet_sparse_backward": [*_PAIRS, *[c_void_p] * 3, c_char_p, c_int],
    "pathnet_pair_sum": [POINTER(native.PairSum), c_int],
    "pathnet_path_norm": [_LAYER, c_void_p, c_int],
    "pathnet_path_norm_backward": [_LAYER, c_void_p, _GRADIENTS, c_int, c_int],
    "pathnet_prox": [_LAYER, c_double, c_int],
}


def best_instruction_set() -> str:
    """Return the widest instruction set that this CPU runs and that PATHNET_CPU_ISA allows."""
    cap = os.environ.get("PATHNET_CPU_ISA") or INSTRUCTION_SETS[-1]
    if cap not in INSTRUCTION_SETS:
        raise ValueError(f"PATHNET_CPU_ISA is {cap!r}; use one of {', '.join(INSTRUCTION_SETS)}")
    level = native.load("portable", {}).pathnet_instruction_level()
    return INSTRUCTION_SETS[min(level, INSTRUCTION_SETS.index(cap))]


def sparse_tilings(request: Request) -> dict[str, sparse.Tiling]:
    """Return the sparse route's tilings, which differ in their fallback. It needs float32."""
    if not is_float32(request):
        return {}
    products = sparse.Tiling(TILINGS["default"], "products")
    if request.k > DENSE_OUTPUTS or request.needs_activations:
        return {"default": products}
    dense = {name: sparse.Tiling(blocks, "dense") for name, blocks in TILINGS.items()}
    return dense | {"products": products}


class CpuKernels:
    """One build of the library, with its per-neuron kernels."""

    def __init__(self) -> None:
        self.instruction_set = best_instruction_set()
        self._library = native.load(self.instruction_set, _SIGNATURES)
        self._library.pathnet_use_threads(CDLL(_TORCH_LIBRARY).torch_parallel_for)

    def backend(self) -> Backend:
        routes = {
            name: FusedRoute(
                most, lambda _: TILINGS, functools.partial(make_route, self, name), has_loop=True
            )
            for name, most in (("mask", 1), ("dense", DENSE_OUTPUTS))
        }
        routes["sparse"] = FusedRoute(
            sys.maxsize, sparse_tilings, self._sparse_route, has_activations=True
        )
        streaming = Streaming(self.pair_sum, STREAMED_FEATURES)
        return Backend("cpu", self, routes, streaming, Costs(self.instruction_set))

    def _sparse_route(self, request: Request, tiling: sparse.Tiling) -> sparse.SparseRoute:
        dense = (
            CpuRoute(self, "dense", request, tiling.blocks) if tiling.behind == "dense" else None
        )
        return sparse.SparseRoute(self, request, tiling, dense)

    def block_sizes(self) -> dict[str, list[int]]:
        """Return the sizes that this build fixes, by what they divide. `TILINGS` has the others."""
        sizes = native.BlockSizes()
        self._library.pathnet_block_sizes(sizes)
        return {name: sorted(set(getattr(sizes, name)) - {0}) for name, *_ in sizes._fields_}

    def call(self, function: str, *arguments: object) -> int:
        """Run a kernel on PyTorch's threads, and return its status."""
        status = getattr(self._library, function)(*arguments, torch.get_num_threads())
        if status == native.OUT_OF_MEMORY:
            raise MemoryError(
                f"{function} could not allocate its scratch memory. Use a smaller batch, or free "
                "some memory."
            )
        return status

    def pair_sum(
        self, power: int, lefts: Sequence[Tensor], rights: Sequence[Tensor], values: Tensor
    ) -> Tensor:
        pairs = zip(lefts, rights, strict=True)
        factors = (native.Factor * len(lefts))(
            *(native.Factor(address(left), address(right), left.shape[1]) for left, right in pairs)
        )
        out = values.new_empty(lefts[0].shape[0], values.shape[1])
        sizes = len(lefts), out.shape[0], *values.shape, power, out.element_size()
        self.call(
            "pathnet_pair_sum", native.PairSum(factors, address(values), address(out), *sizes)
        )
        return out

    def path_norm(self, weights: Weights, order: int) -> Tensor:
        wide = cast(weights, torch.float32)
        norm = wide.hidden_weight.new_empty(())
        self.call("pathnet_path_norm", native.layer(wide, order), address(norm))
        return norm

    def path_norm_backward(
        self, weights: Weights, order: int, grad_norm: Tensor, out: Gradients, accumulate: bool
    ) -> None:
        wide = cast(weights, torch.float32)
        with native.float32_outputs(out, read=accumulate) as gradients:
            arguments = address(grad_norm), native.gradients(gradients), accumulate
            self.call("pathnet_path_norm_backward", native.layer(wide, order), *arguments)

    def prox_(self, weights: Weights, order: int, step: float) -> None:
        with native.float32_outputs(weights, read=True) as wide:
            self.call("pathnet_prox", native.layer(Weights._make(wide), order), step)
