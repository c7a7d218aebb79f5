"""How a fused optimiser steps: inside a route's backward, or on what autograd has stored."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pathnet.dispatch import checks, inspection
from pathnet.kernels import internals
from pathnet.kernels.contract import Weights
from pathnet.layer import TwoLayerReLU
from pathnet.optim import graph, losses
from pathnet.optim.batch import Batch
from pathnet.optim.groups import Group, LayerOptimizer, Rates
from pathnet.optim.inplace import check_plain_norm, write_back
from pathnet.optim.losses import LossFunction
from pathnet.optim.runner import StepRunner, warn_user
from pathnet.optim.update import Update
from pathnet.sharding.ranks import Ranks
from pathnet.sharding.state import refuse

MOST_UPDATES = 4
"""Several are kept so that a user may freeze the weights in turns. Each keeps its tensors alive."""


class FusedOptimizer(LayerOptimizer):
    """The steps that `FusedAdam` and `FusedSGD` share."""

    _ranks: Ranks | None = None
    _warns_of_ranks = True  # off for the copies that `tune` times, whose steps change nothing

    def __init__(
        self, layer: TwoLayerReLU, lr: Rates, defaults: Group, replays: bool, group: Any
    ) -> None:
        self.graph, is_shard = replays, getattr(layer, "is_shard", False)
        if group is not None:
            self._ranks = Ranks(group)
            if replays:
                raise ValueError("group= needs graph=False, since the ranks meet at each step")
            if not is_shard:
                raise ValueError(
                    "group= needs one rank's shard of a layer; pass pathnet.shard(layer, group)"
                )
            if self._ranks.rank and isinstance(lr, Mapping):
                lr = {name: rate for name, rate in lr.items() if name != "output_bias"}
        elif is_shard:
            raise ValueError("this layer is one rank's shard; pass its group=")
        super().__init__(layer, lr, defaults)

    def _forget(self, skipped: int) -> None:
        super()._forget(skipped)
        self._updates: dict[Hashable, Update] = {}
        self._runner = StepRunner(self.graph, self._ranks)
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        if self._ranks is not None:
            raise TypeError(
                "an optimiser with a group cannot be copied or pickled; use state_dict()"
            )
        return {**super().__getstate__(), "graph": self.graph}

    def state_dict(self) -> dict[str, Any]:
        """Return the state, which `torch.optim` can load too. With a group, it is this rank's."""
        state = super().state_dict()
        if self._ranks is not None and self._ranks.size > 1:
            reason = "this is the optimiser's state for one rank's shard"
            state["state"] = {
                index: {k: t if t is None else refuse(t.detach(), reason) for k, t in own.items()}
                for index, own in state["state"].items()
            }
        return state

    def train_step(
        self,
        x: Tensor,
        target: Tensor,
        loss_fn: str | LossFunction = F.mse_loss,
        sample_weight: Tensor | None = None,
        *,
        backpropagate: bool = False,
    ) -> Tensor:
        """Run the forward, the backward and the update. No weight gradient is stored.

        If x, the loss, its gradient or the norm is not finite, nothing changes. A layer with hooks
        or with a forward of its own is called under autograd, which is slower. So is any layer
        whose optimiser overrides `step(closure=None)`: that step finds the gradients in `.grad`.

        Args:
            x: the inputs, (..., in_features).
            target: (..., out_features), or (...) with one output or with class indices.
            loss_fn: the name of a built-in loss, or a function `loss_fn(output, target)` that
                returns the mean loss or each sample's. With one output, both of its arguments are
                (..., 1). It may depend on no other tensor that requires a gradient.
            sample_weight: (n,) multipliers of the samples' losses, for x of shape (n, in_features).
            backpropagate: also send the loss's gradient on through x, as `backward()` would.

        Returns:
            The loss before the update, without the penalty, as a detached scalar tensor.

        Raises:
            TypeError: if an argument is no tensor, or x's dtype is not the layer's.
            ValueError: if a shape, a device, the loss or a setting in `param_groups` is wrong.
            RuntimeError: if the layer's parameters were replaced.

        >>> optimizer = FusedAdam(TwoLayerReLU(8, 100, 3), penalty=1e-3)
        >>> optimizer.train_step(torch.rand(32, 8), torch.randint(3, (32,)), "cross_entropy").shape
        torch.Size([])
        """
        batch = Batch(x, target, loss_fn, sample_weight, backpropagate)
        if _takes_batch(type(self).step):
            return self.step(batch=batch)
        return self._backward_and_own_step(batch)

    def step(self, closure: Callable[[], Any] | None = None, *, batch: Batch | None = None) -> Any:
        """Step on each parameter's `.grad`, with the penalty's gradient added.

        Args:
            closure: computes the loss and its gradients, as in `torch.optim`.
            batch: for `train_step` alone, which passes its arguments here so that schedulers and
                hooks see the step.

        Returns:
            What the closure returned, or None.

        Raises:
            ValueError: if a setting in `param_groups` is out of range, or with `group=`.
            RuntimeError: if the layer's parameters were replaced.

        >>> layer = TwoLayerReLU(8, 100)
        >>> optimizer = FusedAdam(layer, penalty=1e-3)
        >>> layer(torch.rand(32, 8)).square().mean().backward()
        >>> optimizer.step()
        """
        # PyTorch's wrapper takes as long as a replayed step, so it runs only if it has a use.
        if internals.step_is_watched(self) and type(self).step is FusedOptimizer.step:
            return self.profile_hook_step(FusedOptimizer._step)(self, closure, batch=batch)
        return self._step(closure, batch=batch)

    step.hooked = True  # type: ignore[attr-defined]

    def _step(self, closure: Callable[[], Any] | None = None, *, batch: Batch | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._read_groups()
        weights = self.layer.weights
        is_fused = batch is not None and not self._is_customised(weights)
        if self._ranks is not None and not is_fused:
            raise ValueError(
                "with group=, only train_step works, on a layer with no hooks and no forward of "
                "its own, and in an optimiser whose step() takes batch="
            )
        if batch is None:
            if self._penalty.strength:
                check_plain_norm(self.layer, type(self).__name__ + ".step")
            self._step_on_gradients([w if w is None else w.grad for w in weights], None)
            return loss
        batch = self._admitted(batch if type(batch) is Batch else Batch(*batch), weights)
        return self._fused_step(weights, batch) if is_fused else self._backward_and_step(batch)

    def _is_customised(self, weights: Weights) -> bool:
        """Return whether the layer has hooks or code of its own, which a route would miss."""
        layer = self.layer
        return (
            inspection.has_hooks(layer)
            or inspection.has_global_hooks()
            or inspection.has_own_forward(layer, TwoLayerReLU)
            or inspection.has_gradient_hooks(weights)
            or type(layer).path_norm is not TwoLayerReLU.path_norm
        )

    def _warn_once(self, message: str, kind: str | None = None) -> None:
        if (kind or message) not in self._warned:
            warn_user(message)
            self._warned.add(kind or message)

    def _admitted(self, batch: Batch, weights: Weights) -> Batch:
        """Return the detached batch, after the warnings that it calls for."""
        batch = batch.detached(self._warn_once)
        if batch.target.dim() < batch.x.dim() and losses.is_users_own(batch.loss_fn):
            shape = batch.x.shape[:-1] + weights.output_weight.shape[:1]
            if message := losses.reshape_warning(batch.target, shape, batch.loss_fn):
                self._warn_once(message, "reshaped")
        if self._warns_of_ranks and self._ranks is None and checks.has_other_ranks():
            self._warn_once(
                "train_step exchanges no gradients, so this layer's copies on the ranks will "
                "drift apart; pass group=, or under DDP call backward() and then step()"
            )
        return batch

    # ------------------------------------------------------------------- inside a route's backward

    def _fused_step(self, weights: Weights, batch: Batch) -> Tensor:
        runner = self._runner
        runner.replays = self.graph
        self._device_settings(weights)
        known = self._updates.get(self._update_key(weights))
        update = known or self._new_update(weights)
        loss, grad_x = runner.step(update, batch)
        write_back(weights, weights if known else update.weights)
        if grad_x is not None:
            batch.x.backward(grad_x)
        if runner.why_not_replayed:
            self._warn_once(f"graph=True replays nothing while {runner.why_not_replayed}")
        return loss

    def _update_key(self, weights: Weights) -> Hashable:
        """Return all that an `Update` depends on."""
        layer = self.layer
        key: list[Any] = [layer.norm, layer.power, layer.applied_scale, self._rule(), self._device]
        key += self._by_parameter
        for weight in weights:
            if weight is not None:
                key += id(weight), weight.data_ptr(), weight.shape, weight.stride()
                key += weight.dtype, weight.requires_grad
                key += [t.data_ptr() for t in self.state.get(weight, {}).values() if t is not None]
        return tuple(key)

    def _new_update(self, weights: Weights) -> Update:
        """Make an update. It is kept for later steps if it writes to the weights themselves."""
        update = self._update([w is not None and w.requires_grad for w in weights])
        in_place = all(w is None or checks.contiguous(w) is w for w in weights)
        if len(self._updates) == MOST_UPDATES or not in_place:
            self._updates.clear()
            self._runner.clear()
        if in_place:
            self._updates[self._update_key(weights)] = update
        return update

    # --------------------------------------------------------------------- on autograd's gradients

    def _check_for_autograd(self, batch: Batch) -> None:
        batch.check()
        if self.graph and graph.can_replay(batch.x):
            self._warn_once(
                "graph=True replays nothing while a hook, the layer's own forward or the "
                "optimiser's own step() must be called; remove that, or pass graph=False"
            )

    def _backward_and_step(self, batch: Batch) -> Tensor:
        """Train a customised layer, by calling it."""
        weights = self._trainable_weights()
        self._check_for_autograd(batch)
        with _fresh_gradients(weights):
            loss, objective, grad_x = batch.backward(self.layer, self._penalty)
            self._step_on_gradients([w if w is None else w.grad for w in weights], objective)
        if grad_x is not None:
            batch.x.backward(grad_x)
        return loss

    def _backward_and_own_step(self, batch: Batch) -> Tensor:
        """Serve a subclass's `step(closure=None)`, which expects the gradients in `.grad`."""
        weights = self._trainable_weights()
        batch = self._admitted(batch, weights)
        self._check_for_autograd(batch)
        with _fresh_gradients(weights):
            loss, _, grad_x = batch.backward(self.layer, None)
            self.step()
        if grad_x is not None:
            batch.x.backward(grad_x)
        return loss

    def _step_on_gradients(self, gradients: list[Tensor | None], objective: Tensor | None) -> None:
        update = self._update([gradient is not None for gradient in gradients])
        update.take(gradients, objective)
        write_back(self.layer.weights, update.weights)


@functools.lru_cache(maxsize=64)
def _takes_batch(step: Callable[..., Any]) -> bool:
    parameters = inspect.signature(step).parameters.values()
    return any(p.name == "batch" or p.kind is p.VAR_KEYWORD for p in parameters)


@contextmanager
def _fresh_gradients(weights: Weights) -> Iterator[None]:
    """Start each weight's `.grad` from None, and put the old one back afterwards."""
    earlier = {w: w.grad for w in weights if w is not None}
    try:
        for weight in earlier:
            weight.grad = None
        yield
    finally:
        for weight, gradient in earlier.items():
            weight.grad = gradient
