"""One training step: the forward, the loss, and the backward with its update."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pathnet.dispatch import checks
from pathnet.kernels.contract import Route, RuleName, State, Step, Weights
from pathnet.optim import losses
from pathnet.optim.losses import LossFunction
from pathnet.optim.penalty import Penalty
from pathnet.optim.settings import DeviceSettings
from pathnet.sharding.ranks import Ranks


@dataclass(frozen=True)
class FusedStep:
    """All but the batch, checked and planned. A call gives the loss, and maybe x's gradient."""

    route: Route
    weights: Weights
    rule: RuleName
    states: Sequence[State | None]
    settings: DeviceSettings
    allowance: float
    loss: LossFunction
    output_shape: torch.Size
    backpropagate: bool
    ranks: Ranks | None = None
    checks_batch: bool = True  # whether ranks compare their batches

    def __call__(
        self, x: Tensor, target: Tensor, sample_weight: Tensor | None = None
    ) -> Sequence[Tensor]:
        route, weights, settings = self.route, self.weights, self.settings
        saved = route.layout.empty(x, x.shape[0], weights.hidden_weight.shape[0])
        y, norm = route.forward(x, weights, saved)
        assert norm is not None
        if self.ranks is not None:
            batch = [t for t in (x, target, sample_weight) if t is not None and self.checks_batch]
            y, norm = self.ranks.add_up(y, norm, batch)
        dtype = weights.hidden_weight.dtype
        as_it_is = y.shape == self.output_shape and y.dtype == dtype
        output = y if as_it_is else y.view(self.output_shape).to(dtype)
        loss, grad_y = losses.value_and_gradient(self.loss, output, target, sample_weight)
        grad_y = checks.dense(grad_y if as_it_is else grad_y.reshape(y.shape).to(y.dtype))
        grad_x = torch.empty_like(x) if self.backpropagate else None
        slope = Penalty(settings.strength, self.allowance).slope(norm)
        step = Step(
            self.rule, self.states, settings.rows, settings.table, settings.skipped, loss, norm
        )
        route.backward(x, weights, saved, grad_y, slope, grad_x, step)
        if self.ranks is not None and grad_x is not None:
            self.ranks.sum_(grad_x)
        return [loss] if grad_x is None else [loss, grad_x]
