"""How a fused optimiser steps: inside a route's backward, or on what autograd has stored."""

import typing
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pathnet import functional
from pathnet.dispatch import checks, inspection, planning
from pathnet.kernels import internals
from pathnet.kernels.contract import LoopRoute, Plan, Stretch, Weights
from pathnet.kernels.planning import plan
from pathnet.kernels.planning.overrides import forced
from pathnet.layer import TwoLayerReLU
from pathnet.optim import graph, losses
from pathnet.optim.batch import Batch
from pathnet.optim.groups import Group, LayerOptimizer, Rates
from pathnet.optim.inplace import check_plain_norm, write_back
from pathnet.optim.losses import LossFunction
from pathnet.optim.step import TrainingStep
from pathnet.optim.update import Update
from pathnet.sharding.ranks import Ranks
from pathnet.sharding.state import refuse

MOST_PREPARED = 4


class _Prepared(NamedTuple):
    step: TrainingStep
    work: graph.Work  # the step, or what replays it
    loss_fn: object  # stays alive, since the key names it by its address


class FusedOptimizer(LayerOptimizer):
    _ranks: Ranks | None = None
    _warns_of_ranks = _compares_batches = True

    def __init__(
        self, layer: TwoLayerReLU, lr: Rates, defaults: Group, replays: bool, group: Any
    ) -> None:
        self.graph, is_share = replays, getattr(layer, "is_share", False)
        if group is not None:
            self._ranks = Ranks(group)
            if replays or not is_share:
                raise ValueError(
                    "group= needs the layer to be `pathnet.shard`'s result, and graph=False"
                )
            if self._ranks.rank and isinstance(lr, Mapping):
                lr = {name: rate for name, rate in lr.items() if name != "output_bias"}
        elif is_share:
            raise ValueError("this layer is one rank's share; pass its group=")
        super().__init__(layer, lr, defaults)

    def _forget(self, skipped: int) -> None:
        super()._forget(skipped)
        self._prepared: dict[Any, _Prepared] = {}
        self._agreed_shape: torch.Size | None = None
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        if self._ranks is not None:
            raise TypeError(
                "an optimiser with a group cannot be copied or pickled; use state_dict()"
            )
        return {**super().__getstate__(), "graph": self.graph}

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if self._ranks is not None and self._ranks.size > 1:
            reason = "this is the optimiser's state for one rank's share"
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
        or with a forward of its own is called as it is, under autograd.

        Args:
            x: (..., in_features).
            target: the output's shape, or (...) with one output or with class indices.
            loss_fn: `loss_fn(output, target)`, or a name that `fit` takes. It may depend on no
                other tensor that needs a gradient.
            sample_weight: (n,) multipliers of the samples' losses, for x of shape (n, in_features).
            backpropagate: also send the loss's gradient on through x, as `backward()` would.

        Returns:
            The data loss before the update, without the penalty.
        """
        return self.step(batch=Batch(x, target, loss_fn, sample_weight, backpropagate))

    def step(self, closure: Callable[[], Any] | None = None, *, batch: Batch | None = None) -> Any:
        """Step on each parameter's `.grad`, with the penalty added; `train_step` passes a batch."""
        # torch's wrapper takes as long as a replayed step, so it runs only if it has a use.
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
        is_plain = batch is not None and not self._is_customised(weights)
        if self._ranks is not None and not is_plain:
            raise ValueError("with group=, only train_step works, on a layer with no hooks")
        if batch is None:
            if self._penalty.strength:
                check_plain_norm(self.layer, type(self).__name__ + ".step")
            self._step_on_gradients([w if w is None else w.grad for w in weights], None)
            return loss
        batch = (batch if type(batch) is Batch else Batch(*batch)).detached(self._warn_once)
        with batch.precision():
            return self._step_in_route(weights, batch) if is_plain else self._call_and_step(batch)

    def _is_customised(self, weights: Weights) -> bool:
        layer = self.layer
        return (
            inspection.has_hooks(layer)
            or inspection.has_global_hooks()
            or inspection.has_own_forward(layer, TwoLayerReLU)
            or inspection.has_gradient_hooks(weights)
            or type(layer).path_norm is not TwoLayerReLU.path_norm
        )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=6)

    def _admit(self, batch: Batch) -> None:
        batch.check()
        if self._warns_of_ranks and self._ranks is None and checks.has_other_ranks():
            self._warn_once(
                "train_step exchanges no gradients, so this layer's copies on the ranks will "
                "drift apart; pass group=, or under DDP call backward() and then step()"
            )

    def _step_in_route(self, weights: Weights, batch: Batch) -> Tensor:
        x, target, _, sample_weight, backpropagate = batch
        if self._ranks is not None and self._compares_batches and x.shape != self._agreed_shape:
            self._ranks.agree({"their batch's shape": tuple(x.shape)})
            self._agreed_shape = x.shape
        known = self._prepared.get(self._signature(weights, batch))  # only one in place is kept
        step, work, _ = known or self._prepare(batch)
        self._device_settings(weights)
        rows = functional.as_rows(x)
        target = losses.match_target(target, step.output_shape, weights[0].dtype, step.loss)
        inputs = [checks.dense(rows.detach() if backpropagate else rows), target]
        results = work(*inputs, *[] if sample_weight is None else [sample_weight])
        write_back(weights, weights if known else step.update.weights)
        if backpropagate:
            rows.backward(results[1])
        return results[0]

    def _signature(self, weights: Weights, batch: Batch) -> tuple[Any, ...]:
        """All that a prepared step depends on."""
        x, target, loss_fn, sample_weight, backpropagate = batch
        key = [
            id(loss_fn),
            backpropagate,
            forced.choice,
            plan.generation,
            self.graph,
            self.layer.power,
        ]
        key += checks.autocast_dtype(x), internals.allows_tf32(), self.layer.norm, self._rule()
        key += self._by_parameter
        for tensor in (x, target, sample_weight):
            key += (
                [None]
                if tensor is None
                else (type(tensor), tensor.shape, tensor.dtype, tensor.device)
            )
        for weight in weights:
            if weight is not None:
                key += (
                    id(weight),
                    weight.data_ptr(),
                    weight.shape,
                    weight.stride(),
                    weight.requires_grad,
                )
                key += [t.data_ptr() for t in self.state.get(weight, {}).values() if t is not None]
        return tuple(key)

    def _plan(self, x: Tensor, update: Update, backpropagate: bool, looped: bool) -> Plan:
        wanted = [backpropagate, *(state is not None for state in update.states)]
        request = planning.request_for(
            x, update.weights, update.order, wanted, update.rule, update.power
        )
        checks.check_rows(request.n or 0)
        request = request._replace(centred=update.centre is not None, looped=looped)
        return plan.make(request, forced.choice)

    def _next_update(self) -> Update:
        return self._update([w is not None and w.requires_grad for w in self.layer.weights])

    def _prepare(self, batch: Batch) -> _Prepared:
        (x, _, loss_fn, _, backpropagate), weights = batch, self.layer.weights
        update = self._next_update()
        checks.check_call(x, weights)
        self._admit(batch)
        chosen = self._plan(x, update, backpropagate, looped=False)
        assert chosen.kernels is not None
        shape, loss = x.shape[:-1] + weights.output_weight.shape[:1], losses.resolve(loss_fn)
        step = TrainingStep(
            chosen.kernels, update, loss, shape, backpropagate, self._ranks, self._compares_batches
        )
        in_place = all(w is None or checks.dense(w) is w for w in weights)
        replays = self.graph and in_place and graph.can_replay(x)
        prepared = _Prepared(
            step, graph.Replayer(step, step.constants) if replays else step, loss_fn
        )
        if in_place and chosen.lasting:
            if len(self._prepared) == MOST_PREPARED:
                del self._prepared[next(iter(self._prepared))]
            self._prepared[self._signature(weights, batch)] = prepared
        return prepared

    def _call_and_step(self, batch: Batch) -> Tensor:
        """For a layer whose hooks or own code a route would miss. Its `.grad` stays as it is."""
        weights = self._trainable_weights()
        self._admit(batch)
        earlier = {w: w.grad for w in weights if w is not None and w.requires_grad}
        try:
            for weight in earlier:
                weight.grad = None
            loss, objective, grad_x = batch.backward(self.layer, self._penalty)
            gradients = [w.grad if w is not None and w in earlier else None for w in weights]
            self._step_on_gradients(gradients, objective)
        finally:
            for weight, gradient in earlier.items():
                weight.grad = gradient
        if grad_x is not None:
            batch.x.backward(grad_x)
        return loss

    def _step_on_gradients(self, gradients: list[Tensor | None], objective: Tensor | None) -> None:
        update = self._update([gradient is not None for gradient in gradients])
        update.take(gradients, objective)
        write_back(self.layer.weights, update.weights)

    # ------------------------------------------------------------------------------ for `fit` alone

    def join_run(self, ranks: Ranks | None, compares_batches: bool, centre: Tensor | None) -> None:
        """The run has checked the layer and the ranks. This also creates the state."""
        self._ranks, self._compares_batches, self._centre = ranks, compares_batches, centre
        self._warns_of_ranks, self._of_run = False, self._next_update()

    def prepared_step(self, batch: Batch) -> graph.Work | None:
        """What `train_step` has prepared for batches of this form, without its checks.

        It reads the rates anew. Under autocast or a hook on steps there is none.
        """
        weights = self.layer.weights
        known = self._prepared.get(self._signature(weights, batch))
        if known is None or internals.any_autocast() or internals.step_is_watched(self):
            return None

        def work(*inputs: Tensor) -> Any:
            self._read_groups()
            self._device_settings(weights)
            return known.work(*inputs)

        return work

    def run_natively(self, stretch: Stretch) -> Tensor | None:
        """Each step's loss, from the native loop. None if the plan has none, and nothing ran."""
        self._read_groups()
        self._device_settings(self.layer.weights)
        update = self._of_run
        like_x = update.weights.hidden_weight[:1].expand(stretch.rows.shape[1], -1)
        chosen = self._plan(like_x, update, backpropagate=False, looped=True)
        if chosen.request is None or not chosen.request.looped:
            return None
        with internals.labelled("pathnet::steps"):
            route = typing.cast(LoopRoute, chosen.kernels)
            return route.run_stretch(update.weights, update.step(), stretch)
