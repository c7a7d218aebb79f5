"""Which way of running a batch is fastest. `python -m benchmarks.sweep` sets the CPU's limits."""

import functools
from typing import Literal

import torch

from pathnet.kernels.contract import FUSED_OUTPUTS

Way = Literal["fused", "products", "formula"]
"""The fused kernels; PyTorch's products with the norm's kernels; or the plain formula."""

_FEATURES = torch.cpu.get_capabilities()
_HAS_INSTRUCTIONS = {
    torch.bfloat16: any(_FEATURES.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")),
    torch.float16: any(_FEATURES.get(name) for name in ("avx512_fp16", "amx_fp16", "fp16_arith")),
}


@functools.lru_cache(maxsize=1024)
def fastest(
    n: int,
    d: int,
    m: int,
    k: int,
    dtype: torch.dtype,
    on_cpu: bool,
    with_norm: bool,
    training: bool,
) -> Way:
    # A GPU makes one choice for every batch size, so that no new one compiles anything.
    if k <= FUSED_OUTPUTS and (not on_cpu or _fusion_pays(n, d, m, k, dtype, with_norm, training)):
        return "fused"
    many_weights, many_activations = m * (d + k) >= 2**18, n * m >= 2**23
    return "products" if (with_norm and many_weights) or many_activations else "formula"


def _fusion_pays(
    n: int, d: int, m: int, k: int, dtype: torch.dtype, with_norm: bool, training: bool
) -> bool:
    if dtype != torch.float32:  # widening the weights has to be earned back
        return n >= 16 and not _HAS_INSTRUCTIONS.get(dtype, True)
    if n < 8:  # samples lie on the vector lanes
        return with_norm and training and (k == 1 or d >= 16)
    # With no masked sum to gain from, few neurons do not earn back the packing of long rows.
    few_neurons = (d > 16 and m < 64) or (d > 128 and m < 1024 and not with_norm)
    if few_neurons and (k > 1 or not training):
        return with_norm and n * d < 2**19
    # Without the norm to save on, the fixed cost of a call from Python needs enough work.
    return with_norm or n * m * (d + 128) >= (2e7 if training else 2e6)
