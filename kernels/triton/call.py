"""What the launches of one backward share."""

from typing import NamedTuple

import torch
from torch import Tensor

from pathnet.kernels.contract import Weights
from pathnet.kernels.triton import launch, rules
from pathnet.kernels.triton.tiles import Tiling


class Backward(NamedTuple):
    tiling: Tiling
    order: int
    x: Tensor
    weights: Weights
    saved: Tensor
    grad_y: Tensor
    grad_norm: Tensor | None
    targets: rules.Targets
    shifts: Tensor | None  # what a centred step adds to c: a row for each block of inputs

    @property
    def finishing(self) -> tuple[Tensor | None, ...]:
        """The tensors that `epilogue.finish` takes."""
        targets = self.targets
        stepping = *targets.hidden_weight[1:], targets.scalars, targets.centre, self.shifts
        return *self.weights[:3], self.saved, self.grad_norm, *stepping

    def sample_ranges(self, programs: int) -> tuple[int, int]:
        """The words of 32 samples in each range, and the number of ranges."""
        words = launch.blocks(self.x.shape[0], 32)
        if not self.tiling.split_samples:
            return words, 1
        each = launch.steps_for_each(words, programs, self.x.device)
        return each, launch.blocks(words, each)

    def empty_partial(self, ranges: int) -> Tensor | None:
        size = self.weights.hidden_weight.numel()
        split = self.tiling.split_samples
        return self.x.new_empty(ranges, size, dtype=torch.float32) if split else None
