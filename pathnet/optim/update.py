"""What a step writes, and by which rule. The gradients come from a route, or from autograd."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pathnet.kernels import internals, stored_step
from pathnet.kernels.contract import Gradients, RuleName, Settings, State, Step, Weights, norm_dtype
from pathnet.kernels.planning import plan
from pathnet.kernels.planning.overrides import forced
from pathnet.optim.penalty import Penalty


class DeviceSettings:
    """An optimiser's settings where the kernels read them, so a CUDA graph sees them change."""

    def __init__(self, like: Tensor, skipped: int) -> None:
        self.place = like.device, like.dtype
        self.rows: Sequence[Settings] = [Settings(0.0)] * 4
        device = like.device if like.is_cuda else "cpu"  # not every device has float64
        self.table = torch.zeros(4, len(Settings._fields), dtype=torch.float64, device=device)
        self._columns = self.table.unbind(1)
        self.strength, self._strength = like.new_zeros((), dtype=norm_dtype(like.dtype)), 0.0
        self.penalty = Penalty(self.strength)
        self.skipped = like.new_full((), skipped, dtype=torch.int64)

    def set(self, rows: Sequence[Settings], penalty: Penalty) -> None:
        if penalty.strength != self._strength:
            self._strength = float(penalty.strength)
            self.strength.fill_(self._strength)
        self.penalty = Penalty(self.strength, penalty.allowance)
        if self.table.is_cpu:
            self.table.numpy()[:] = rows
        else:
            self._fill(rows)
        self.rows = rows

    def _fill(self, rows: Sequence[Settings]) -> None:
        """A copy from the host would wait for the device."""
        olds, news = zip(*self.rows, strict=True), zip(*rows, strict=True)
        for column, old, new in zip(self._columns, olds, news, strict=True):
            if new == old:
                continue
            if len(set(new)) == 1:
                column.fill_(new[0])
            else:
                for cell, value in zip(column, new, strict=True):
                    cell.fill_(value)


class Update(NamedTuple):
    """Its tensors are checked and dense."""

    weights: Weights
    order: int
    rule: RuleName
    states: Sequence[State | None]  # None leaves a parameter as it is
    settings: DeviceSettings
    centre: Tensor | None
    power: int

    def step(self, loss: Tensor | None = None, norm: Tensor | None = None) -> Step:
        """As a route takes it. A loss or a norm that is given must be finite."""
        own = self.settings
        loss, norm = own.strength if loss is None else loss, own.strength if norm is None else norm
        return Step(
            self.rule, self.states, own.rows, own.table, own.skipped, loss, norm, self.centre
        )

    @torch.no_grad()
    def take(self, given: Gradients, objective: Tensor | None) -> None:
        """Step on the gradients of `objective`. With None, the penalty's are still to be added."""
        weights, first, norm = self.weights, self.weights.hidden_weight, None
        gradients = [
            g if g is None else g.clone(memory_format=torch.contiguous_format) for g in given
        ]
        with internals.labelled("pathnet::step"):
            if objective is None:
                neurons = plan.for_norm(first.device, first.dtype, forced.choice, self.power)
                slope = self.settings.penalty.slope(norm := neurons.path_norm(weights, self.order))
                neurons.path_norm_backward(weights, self.order, slope, gradients, True)
            present = [gradient for gradient in gradients if gradient is not None]
            stored_step.take(weights, gradients, self.step(objective, norm), present)
