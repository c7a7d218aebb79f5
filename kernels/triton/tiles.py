"""Each product's tiles: a default, as a plain function of the request, and candidates for `tune`.

The defaults come from the compiler's resource reports: the largest tiles that fit in shared memory
with no spills. The batch size decides only whether the backward is split over the samples.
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
    # How a float32 forward runs. "norm in loop" sums the norm while the weights are in registers.
    # "overlapped" splits the weights beforehand, so that no product waits for the one before.
    variant: Literal["norm apart", "norm in loop", "overlapped"]


def tilings(request: Request, dense: bool) -> dict[str, Tiling]:
    """float32 is split into three bfloat16 parts, unless the user has allowed TF32."""
    precision: Precision = "half"
    if request.dtype == torch.float32:
        precision = "tf32" if request.tf32 else "split"
    card = launch.card(request.device)
    roomy = card.architecture == 90  # 227 KB of shared memory, and operands outside registers
    # Rows that are not aligned move one element at a time, each with an address in a register.
    ragged = request.d % 16 != 0
    depth = 32 if request.weight_dtypes[0] == torch.float32 else 64
    large = Tiles(128, 128, 32, 8, 4) if roomy else Tiles(128, 64, 32, 8, 3)

    def tiling(wide_forward: bool, wide_backward: bool) -> Tiling:
        if ragged:
            forward = Tiles(64, 32 if dense and not roomy else 64, 16, 4, 4)
        elif dense and not roomy:
            forward = Tiles(64, 32, depth, 4, 3)
        else:
            forward = (large if wide_forward and not dense else SMALL)._replace(
                depth=depth, stages=3
            )
        weights = large if wide_backward and not dense else SMALL
        if ragged and request.rule == "adam":  # whose moments need addresses too
            weights = weights._replace(columns=32)
        programs = launch.blocks(request.m, weights.rows) * launch.blocks(
            request.d, weights.columns
        )
        return Tiling(
            precision,
            forward,
            weights,
            SMALL if dense or ragged else large,
            2 * programs <= card.multiprocessors and (request.n or LONG_BATCH) >= LONG_BATCH,
            "norm in loop" if precision == "split" else "norm apart",
        )

    # A step is bound by memory, and small programs keep more of its loads in flight.
    wide = request.m > NARROW
    default = tiling(wide, wide and request.rule == "store")
    found = {"default": default}
    if precision == "split":
        found["norm apart"] = default._replace(variant="norm apart") if request.order else default
        overlapped = Tiles(64, 32, 64, 4, 3) if dense else large._replace(depth=64, stages=3)
        found["overlapped"] = default._replace(variant="overlapped", forward=overlapped)
    found["small"] = tiling(False, False)._replace(input_backward=SMALL)
    found["large"] = tiling(True, request.rule == "store")
    return found
