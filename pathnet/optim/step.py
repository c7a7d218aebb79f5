"""The training step: the forward, the loss, and the backward with its update."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pathnet.dispatch import checks
from pathnet.kernels import internals
from pathnet.kernels.contract import BatchLoss, LossRoute, Route
from pathnet.kernels.stored_step import StoringRoute
from pathnet.optim import losses
from pathnet.optim.losses import LossFunction
from pathnet.optim.update import Update
from pathnet.sharding.ranks import Ranks


@dataclass(frozen=True)
class TrainingStep:
    """A checked and planned step, which only lacks its batch."""

    route: Route
    update: Update
    loss: LossFunction
    output_shape: torch.Size
    backpropagate: bool
    ranks: Ranks | None
    compares_batches: bool  # whether to check that all ranks have the same batch

    def constants(self) -> Hashable:
        """Return the settings that a CUDA graph of this step would hold as they are now."""
        settings = self.update.settings
        if not isinstance(self.route, StoringRoute):
            return settings.penalty.allowance
        return settings.penalty.allowance, *[row[1:] for row in settings.rows]

    def __call__(
        self, x: Tensor, target: Tensor, sample_weight: Tensor | None = None
    ) -> Sequence[Tensor]:
        """Take the step. Return the loss, and with `backpropagate` also x's gradient."""
        grad_x = torch.empty_like(x) if self.backpropagate else None
        if self._kernel_loss is None:
            loss = self._step_around_loss(x, target, sample_weight, grad_x)
        else:
            loss = self._step_in_kernels(x, target, sample_weight, grad_x)
        return [loss] if grad_x is None else [loss, grad_x]

    @cached_property
    def _kernel_loss(self) -> tuple[int, float] | None:
        """The loss's code and parameter, if the route computes it. Ranks must first add up y."""
        if self.ranks is None and isinstance(self.route, LossRoute):
            return losses.native_form(self.loss)
        return None

    def _step_in_kernels(
        self, x: Tensor, target: Tensor, sample_weight: Tensor | None, grad_x: Tensor | None
    ) -> Tensor:
        route: LossRoute = self.route  # type: ignore[assignment]
        n, k = x.shape[0], self.output_shape[-1]
        shape = (n, k) if target.is_floating_point() else (n,)
        target = _for_kernel(
            "target", target if target.shape == shape else target.reshape(shape), x
        )
        if sample_weight is not None:
            sample_weight = _for_kernel("sample_weight", sample_weight.float(), x)
        penalty, allowance = self.update.settings.strength, self.update.settings.penalty.allowance
        assert self._kernel_loss is not None
        batch_loss = BatchLoss(self._kernel_loss, target, sample_weight, penalty, allowance)
        with internals.labelled("pathnet::step"):
            grad_y, step = x.new_empty(n, k), self.update.step()
            return route.train_step(x, self.update.weights, batch_loss, grad_y, grad_x, step)

    def _step_around_loss(
        self, x: Tensor, target: Tensor, sample_weight: Tensor | None, grad_x: Tensor | None
    ) -> Tensor:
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
        grad_y = checks.contiguous(grad_y if as_it_is else grad_y.reshape(y.shape).to(y.dtype))
        grad_norm = update.settings.penalty.gradient(norm)
        with internals.labelled("pathnet::step"):
            route.backward(x, weights, saved, grad_y, grad_norm, grad_x, update.step(loss, norm))
        if self.ranks is not None and grad_x is not None:
            self.ranks.sum_(grad_x)
        return loss


def _for_kernel(name: str, tensor: Tensor, x: Tensor) -> Tensor:
    if tensor.device != x.device:
        raise RuntimeError(
            f"{name} is on {tensor.device} and x on {x.device}; move it to x's device"
        )
    return checks.contiguous(tensor)
