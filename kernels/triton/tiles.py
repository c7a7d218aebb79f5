"""Each product's tiles: a default, as a plain function of the request, and candidates for `tune`.

The defaults come from the compiler's resource reports: the largest tiles that fit in shared memory
with no spills. The batch size decides only whether the forward takes half as many neurons at a
time, and whether the backward is split over the samples.
"""

from typing import Literal, NamedTuple

import torch

from pathnet.kernels.contract import Request
from pathnet.kernels.triton import launch
from pathnet.kernels.triton.launch import Tiles

Precision = Literal["split", "tf32", "half"]

NARROW = 2048
"""Up to this width, blocks of 128 neurons would leave most of a card idle."""

LONG_BATCH = 512
"""From this many samples, a backward with few programs shares them out."""

SMALL = Tiles(64, 64, 32, 4, 3)


class Tiling(NamedTuple):
    precision: Precision
    forward: Tiles  # neurons by samples, summed over inputs
    weight_backward: Tiles  # neurons by inputs, summed over samples, 32 at a time
    input_backward: Tiles  # samples by inputs, summed over neurons
    split_samples: bool
    loop: Literal["plain", "stacked", "overlapped"]  # the forward's, in preactivations.py
    norm_in_loop: bool  # or else only the first samples' programs sum it, and read W again


def tilings(request: Request, dense: bool) -> dict[str, Tiling]:
    """float32 is split into three bfloat16 parts, unless the user has allowed TF32."""
    precision: Precision = "half"
    if request.dtype == torch.float32:
        precision = "tf32" if request.tf32 else "split"
    card, n = launch.card(request.device), request.n or LONG_BATCH
    roomy = card.architecture == 90  # 227 KB of shared memory, and operands outside registers
    # Rows that are not aligned move one element at a time, each with an address in a register.
    ragged = request.d % 16 != 0
    depth = 32 if request.weight_dtypes[0] == torch.float32 else 64
    large = Tiles(128, 128, 32, 8, 4) if roomy else Tiles(128, 64, 32, 8, 3)
    if precision == "half":  # so that two share a multiprocessor, and hide each other's waits
        large = large._replace(registers=128)

    def tiling(forward: Tiles, weights: Tiles, short_batch: bool = False) -> Tiling:
        if ragged:
            forward = Tiles(64, 32 if dense and not roomy else 64, 16, 4, 4)
        elif dense and not roomy:
            forward = Tiles(64, 32, depth, 4, 3)
        else:
            forward = (SMALL if dense else forward)._replace(depth=depth, stages=3)
        if dense:
            weights = SMALL
        if ragged and request.rule == "adam":  # whose moments need addresses too
            weights = weights._replace(columns=32, warps=8)
        few = 2 * _programs(weights, request.m, request.d) <= card.multiprocessors
        return Tiling(
            precision,
            forward,
            weights,
            SMALL if dense or ragged else large,
            few and n >= LONG_BATCH,
            "stacked" if precision == "split" and roomy and forward.rows == large.rows else "plain",
            precision == "split" or (short_batch and not dense),
        )

    # A step is bound by memory, and small programs keep more of its loads in flight.
    large_weights = large if request.rule == "store" else SMALL
    if request.m <= NARROW:
        default = tiling(SMALL, SMALL)
    elif ragged or _programs(large, request.m, n) >= 0.9 * card.multiprocessors:
        default = tiling(large, large_weights)
    else:
        default = tiling(SMALL._replace(columns=large.columns), large_weights, short_batch=True)
    found = {"default": default}
    if precision == "split":
        found["norm apart"] = default._replace(norm_in_loop=not request.order)
        overlapped = Tiles(64, 32, 64, 4, 3) if dense else large._replace(depth=64, stages=3)
        found["overlapped"] = default._replace(
            forward=overlapped, loop="overlapped", norm_in_loop=False
        )
    found["small"] = tiling(SMALL, SMALL)._replace(input_backward=SMALL)
    found["large"] = tiling(large, large_weights)
    return found


def _programs(tiles: Tiles, rows: int, columns: int) -> int:
    return launch.blocks(rows, tiles.rows) * launch.blocks(columns, tiles.columns)
