"""Each product's tiles, as a plain function of the layer, the precision and the card.

The batch size is no argument, so a new one never compiles or tunes anything. The tiles were chosen
from the compiler's resource reports: the largest that fit in shared memory with no spills.
"""

from typing import Literal

import torch
from torch import Tensor

from pathnet.kernels.triton.launch import Tiles, card

Precision = Literal["split", "tf32", "half"]

NARROW = 2048
"""Up to this width, blocks of 128 neurons would leave most of a card idle."""


def precision(x: Tensor) -> Precision:
    """float32 is split into three bfloat16 parts, unless the user has allowed TF32."""
    if x.dtype != torch.float32:
        return "half"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "split"


def _roomy(x: Tensor) -> bool:
    """sm_90 gives a program 227 KB of shared memory. sm_80 gives 163 KB, and sm_86 99 KB."""
    return card(x.device).architecture == 90


def _ragged(d: int) -> bool:
    """Rows that are not aligned move one element at a time, each with an address in a register."""
    return d % 16 != 0


def forward(x: Tensor, hidden_weight: Tensor, k: int) -> Tiles:
    """Neurons by samples, summed over inputs."""
    m, d = hidden_weight.shape
    depth = 64 if hidden_weight.element_size() == 2 else 32
    if _ragged(d):
        return Tiles(64, 64, 16, 4, 4)
    if k > 1 and not _roomy(x):  # without wgmma, both operands take registers
        return Tiles(64, 32, depth, 4, 3)
    if m <= NARROW or k > 1:
        return Tiles(64, 64, depth, 4, 3)
    if _roomy(x):
        return Tiles(128, 128, depth, 8, 3)
    return Tiles(128, 64, depth, 8, 3)


def weight_backward(x: Tensor, m: int, k: int, adam: bool) -> Tiles:
    """Neurons by inputs, summed over samples, one word of the mask at a time."""
    # Adam is bound by memory, and small programs keep more of its loads in flight.
    if adam or m <= NARROW or k > 1:
        return Tiles(64, 64, 32, 4, 3)
    if _roomy(x):
        return Tiles(128, 128, 32, 8, 4)
    return Tiles(128, 64, 32, 8, 3)


def input_backward(x: Tensor, k: int) -> Tiles:
    """Samples by inputs, summed over neurons."""
    if k > 1 or _ragged(x.shape[1]):
        return Tiles(64, 64, 32, 4, 3)
    if _roomy(x):
        return Tiles(128, 128, 32, 8, 4)
    return Tiles(128, 64, 32, 8, 3)
