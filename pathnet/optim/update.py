"""What a step writes, and by which rule. The gradients come from a route, or from autograd."""

import typing
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pathnet.dispatch import checks, planning
from pathnet.kernels import internals, stored_step
from pathnet.kernels.contract import (
    Gradients,
    LoopRoute,
    Plan,
    RuleName,
    Settings,
    State,
    Step,
    StepRun,
    Weights,
    norm_dtype,
)
from pathnet.kernels.planning import plan
from pathnet.kernels.planning.overrides import forced
from pathnet.optim.penalty import Penalty

_STATE_NAMES: dict[RuleName, dict[str, str]] = {
    "adam": {"step": "step", "mean": "exp_avg", "square": "exp_avg_sq"},
    "momentum": {"mean": "momentum_buffer"},
    "sgd": {},
}
"""What `torch.optim` calls each field of a `State`."""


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
        """Write each parameter's settings, in the order of `Weights`, and the penalty."""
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
        """Write only what changed, by fills. A copy from the host would wait for the GPU."""
        olds, news = zip(*self.rows, strict=True), zip(*rows, strict=True)
        for column, old, new in zip(self._columns, olds, news, strict=True):
            if new == old:
                continue
            if len(set(new)) == 1:
                column.fill_(new[0])
            else:
                for cell, value in zip(column, new, strict=True):
                    cell.fill_(value)


def state_of(rule: RuleName, parameter: Tensor, entry: dict[str, Any]) -> State:
    """Return a parameter's state, from an entry with the names that `torch.optim` uses.

    A tensor that the rule needs and the entry lacks is added to it, as zeros.
    """
    tensors = {}
    for field, name in _STATE_NAMES[rule].items():
        is_count = field == "step"
        shape, dtype = ((), torch.float32) if is_count else (parameter.shape, parameter.dtype)
        if entry.get(name) is None:
            entry[name] = parameter.new_zeros(shape, dtype=dtype)
        tensor = entry[name]
        found = tensor.shape, tensor.dtype, tensor.device
        if found != (shape, dtype, parameter.device) or not tensor.is_contiguous():
            raise ValueError(
                f"the optimiser's {name}, {tuple(tensor.shape)} of {tensor.dtype} on "
                f"{tensor.device}, does not fit its parameter, which needs a contiguous "
                f"{tuple(shape)} of {dtype} on {parameter.device}; load this layer's own state, "
                "or build a new optimiser"
            )
        tensors[field] = tensor.detach()
    return State(**tensors)


class Update(NamedTuple):
    """The tensors that a step writes in place, and its rule. They are checked and contiguous."""

    weights: Weights
    order: int
    rule: RuleName
    states: Sequence[State | None]  # None leaves a parameter as it is
    settings: DeviceSettings
    centre: Tensor | None
    power: int
    output_scale: float = 1.0
    density: float | None = None  # x's fraction of nonzeros; None plans by each batch's own

    def step(self, loss: Tensor | None = None, norm: Tensor | None = None) -> Step:
        """Return the update as a route takes it. It is skipped if loss or norm is not finite."""
        own = self.settings
        loss, norm = own.strength if loss is None else loss, own.strength if norm is None else norm
        return Step(
            self.rule, self.states, own.rows, own.table, own.skipped, loss, norm, self.centre
        )

    def plan(self, x: Tensor, *, backpropagate: bool = False, looped: bool = False) -> Plan:
        """Return the plan of a step on batches like x."""
        needs_grad = [backpropagate, *(state is not None for state in self.states)]
        request = planning.request_for(
            x, self.weights, self.order, needs_grad, self.rule, self.power, self.output_scale
        )
        checks.check_rows(request.n or 0)
        request = request._replace(centred=self.centre is not None, looped=looped)
        if self.density is not None:
            request = request._replace(density=self.density)
        return plan.make(request, forced.choice)

    def run_native_loop(self, steps: StepRun) -> Tensor | None:
        """Take these steps in C++ and return their losses, or None if the plan has no such loop."""
        like_x = self.weights.hidden_weight[:1].expand(steps.rows.shape[1], -1)
        chosen = self.plan(like_x, looped=True)
        if chosen.request is None or not chosen.request.looped:
            return None
        with internals.labelled("pathnet::steps"):
            route = typing.cast(LoopRoute, chosen.kernels)
            return route.run_steps(self.weights, self.step(), steps)

    @torch.no_grad()
    def take(self, given: Gradients, objective: Tensor | None) -> None:
        """Step on the gradients of `objective`. With None, add the penalty's gradients first."""
        weights, first, norm = self.weights, self.weights.hidden_weight, None
        gradients = [
            g if g is None else g.clone(memory_format=torch.contiguous_format) for g in given
        ]
        with internals.labelled("pathnet::step"):
            if objective is None:
                neurons = plan.for_norm(first.device, first.dtype, forced.choice, self.power)
                norm = self.output_scale * neurons.path_norm(weights, self.order)
                grad_norm = self.output_scale * self.settings.penalty.gradient(norm)
                neurons.path_norm_backward(weights, self.order, grad_norm, gradients, True)
            present = [gradient for gradient in gradients if gradient is not None]
            stored_step.take(weights, gradients, self.step(objective, norm), present)
