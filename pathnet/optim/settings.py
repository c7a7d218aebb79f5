"""An optimiser's settings where the kernels read them, so that a CUDA graph sees them change."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pathnet.kernels.contract import Settings, norm_dtype
from pathnet.optim.penalty import Penalty


class DeviceSettings:
    def __init__(self, like: Tensor, skipped: int) -> None:
        self.place = like.device, like.dtype
        self.rows: Sequence[Settings] = [Settings(0.0)] * 4
        device = like.device if like.is_cuda else "cpu"  # not every device has float64
        self.table = torch.zeros(4, len(Settings._fields), dtype=torch.float64, device=device)
        self._rates = self.table[:, 0]
        self.strength, self._strength = like.new_zeros((), dtype=norm_dtype(like.dtype)), 0.0
        self.skipped = like.new_full((), skipped, dtype=torch.int64)

    def update(self, rows: Sequence[Settings], penalty: Penalty) -> None:
        """By fills, since a copy from the host would wait for the device."""
        if penalty.strength != self._strength:
            self._strength = float(penalty.strength)
            self.strength.fill_(self._strength)
        if rows == self.rows:
            return
        if self.table.is_cpu:
            self.table.numpy()[:] = rows
        elif rows.count(rows[0]) == 4 and all(old[1:] == rows[0][1:] for old in self.rows):
            self._rates.fill_(rows[0].lr)
        else:
            for index, (old, new) in enumerate(zip(self.rows, rows, strict=True)):
                for column in range(len(new)):
                    if new[column] != old[column]:
                        self.table[index, column].fill_(new[column])
        self.rows = rows
