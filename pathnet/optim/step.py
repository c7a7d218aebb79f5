"""The training step: the forward, the loss, and the backward with its update."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pathnet.dispatch import checks
from pathnet.kernels import internals
from pathnet.kernels.contract import Route
from pathnet.kernels.stored_step import StoringRoute
from pathnet.optim import losses
from pathnet.optim.losses import LossFunction
from pathnet.optim.update import Update
from pathnet.sharding.ranks import Ranks


@dataclass(frozen=True)
class TrainingStep:
    """All but the batch, checked and planned. A call gives the loss, and maybe x's gradient."""

    route: Route
    update: Update
    loss: LossFunction
    output_shape: torch.Size
    backpropagate: bool
    ranks: Ranks | None
    compares_batches: bool  # those of the ranks

    def constants(self) -> Hashable:
        """The settings that a CUDA graph of this step would hold as they are now."""
        settings = self.update.settings
        if not isinstance(self.route, StoringRoute):
            return settings.penalty.allowance
        return settings.penalty.allowance, *[row[1:] for row in settings.rows]

    def __call__(
        self, x: Tensor, target: Tensor, sample_weight: Tensor | None = None
    ) -> Sequence[Tensor]:
        route, update, weights = self.route, self.update, self.update.weights
        saved = route.layout.empty(x, x.shape[0], weights.hidden_weight.shape[0])
        with internals.labelled("pathnet::layer"):
            y, norm = route.forward(x, weights, saved)
        assert norm is not None
        if self.ranks is not None:
            batch = [t for t in (x, target, sample_weight) if t is not None]
            y, norm = self.ranks.add_up(y, norm, batch if self.compares_batches else ())
        dtype = weights.hidden_weight.dtype
        as_it_is = y.shape == self.output_shape and y.dtype == dtype
        output = y if as_it_is else y.view(self.output_shape).to(dtype)
        loss, grad_y = losses.value_and_gradient(self.loss, output, target, sample_weight)
        grad_y = checks.dense(grad_y if as_it_is else grad_y.reshape(y.shape).to(y.dtype))
        grad_x = torch.empty_like(x) if self.backpropagate else None
        slope = update.settings.penalty.slope(norm)
        with internals.labelled("pathnet::step"):
            route.backward(x, weights, saved, grad_y, slope, grad_x, update.step(loss, norm))
        if self.ranks is not None and grad_x is not None:
            self.ranks.sum_(grad_x)
        return [loss] if grad_x is None else [loss, grad_x]
