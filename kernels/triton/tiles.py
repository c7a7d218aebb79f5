"""Each matmul's tiles: a default, as a plain function of the request, and candidates for `tune`.

The defaults come from the compiler's resource reports: the largest tiles that fit in shared memory
with no spills. The batch size decides only whether the forward takes half as many neurons at a
time, and whether the backward is split over the samples.
"""

from typing import Literal, NamedTuple

import torch

from pathnet.kernels.contract import Request
from pathnet.kernels.triton import launch
from pathnet.kernels.triton.launch import Config

Precision = Literal["split", "tf32", "half"]

NARROW = 2048
"""Up to this width, blocks of 128 neurons would leave most of a GPU idle."""

LONG_BATCH = 512
"""From this many samples, a backward with few programs cuts the samples into ranges."""

SMALL = Config(64, 64, 32, 4, 3)


class Tiling(NamedTuple):
    precision: Precision
    forward: Config  # neurons by samples, summed over inputs
    weight_backward: Config  # neurons by inputs, summed over samples, 32 at a time
    input_backward: Config  # samples by inputs, summed over neurons, 32 at a time
    split_samples: bool
    loop: Literal["plain", "stacked", "overlapped"]  # the forward's, in preactivations.py
    norm_in_loop: bool  # or else only the first samples' programs sum it, and read W again


def tilings(request: Request, dense: bool) -> dict[str, Tiling]:
    """Return the tilings by name, with the default first.

    float32 is split into three bfloat16 parts, unless the user has allowed TF32.
    """
    precision: Precision = "half"
    if request.dtype == torch.float32:
        precision = "tf32" if request.tf32 else "split"
    gpu, n = launch.gpu(request.device), request.n or LONG_BATCH
    roomy = gpu.architecture == 90  # 227 KB of shared memory, and operands outside registers
    # Rows with no 16-byte alignment move in small pieces, each with an address in a register.
    ragged = request.d * request.dtype.itemsize % 16 != 0
    ragged_activations = dense and request.m * request.dtype.itemsize % 16 != 0
    stays_small = dense and (ragged or ragged_activations or not roomy)
    depth = 32 if request.weight_dtypes[0] == torch.float32 else 64
    large = Config(128, 128, 32, 8, 4) if roomy else Config(128, 64, 32, 8, 3)
    if precision != "split":  # so that two share a multiprocessor, and hide each other's waits
        large = large._replace(registers=128)

    def tiling(forward: Config, weights: Config, short_batch: bool = False) -> Tiling:
        if stays_small:
            forward = weights = SMALL
        if ragged:
            forward = Config(64, 32 if dense and not roomy else 64, 16, 4, 4)
        elif dense and not roomy:
            forward = Config(64, 32, depth, 4, 3)
        else:
            forward = forward._replace(depth=depth, stages=3)
        if ragged and request.rule == "adam":  # whose moments need addresses too
            weights = weights._replace(columns=32, warps=8)
        inputs = SMALL if stays_small or ragged else large
        if precision == "split":
            forward = for_split_rows(forward, request.d)
        if precision == "split" and dense:
            weights, inputs = for_split_rows(weights, request.m), for_split_rows(inputs, request.m)
        few = 2 * _programs(weights, request.m, request.d) <= gpu.multiprocessors
        return Tiling(
            precision,
            forward,
            weights,
            inputs,
            few and n >= LONG_BATCH,
            "stacked" if precision == "split" and roomy and forward.rows == large.rows else "plain",
            precision == "split" or (short_batch and not dense),
        )

    # A step is bound by memory, and small programs keep more of its loads in flight.
    large_weights = large if request.rule == "store" else SMALL
    if request.m <= NARROW:
        default = tiling(SMALL, SMALL)
    elif ragged or _programs(large, request.m, n) >= 0.9 * gpu.multiprocessors:
        default = tiling(large, large_weights)
    else:
        forward = SMALL if dense else SMALL._replace(columns=large.columns)
        default = tiling(forward, large_weights, short_batch=True)
    found = {"default": default}
    if precision == "split":
        found["norm apart"] = default._replace(norm_in_loop=not request.order)
        overlapped = Config(64, 32, 64, 4, 3) if dense else large._replace(depth=64, stages=3)
        found["overlapped"] = default._replace(
            forward=overlapped, loop="overlapped", norm_in_loop=False
        )
    found["small"] = tiling(SMALL, SMALL)._replace(input_backward=SMALL)
    found["large"] = tiling(large, large_weights)
    return found


def for_split_rows(config: Config, length: int) -> Config:
    """Return the configuration for a loop that splits float32 rows of this length into parts.

    Triton would pipeline rows of an odd length through shared memory with 16-way bank conflicts.
    """
    return config._replace(stages=1) if length % 2 else config


def _programs(config: Config, rows: int, columns: int) -> int:
    return launch.blocks(rows, config.rows) * launch.blocks(columns, config.columns)
