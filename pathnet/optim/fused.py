"""What the fused optimisers share: their groups, their checks, and three ways to step."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import optimizer as every

from pathnet import functional
from pathnet.dispatch import checks, inspection, planning
from pathnet.kernels import stored_step
from pathnet.kernels.contract import (
    Gradients,
    Request,
    Route,
    RuleName,
    Settings,
    State,
    Step,
    Weights,
)
from pathnet.kernels.planning import plan
from pathnet.kernels.planning.overrides import forced
from pathnet.layer import TwoLayerReLU
from pathnet.optim import graph, losses
from pathnet.optim.inplace import check_plain_norm, writable_weights, write_back
from pathnet.optim.losses import LossFunction
from pathnet.optim.penalty import Penalty
from pathnet.optim.settings import DeviceSettings
from pathnet.optim.step import FusedStep
from pathnet.sharding.ranks import Ranks

Rates = float | Mapping[str, float]
Group = dict[str, Any]

MOST_PREPARED = 4


class Batch(NamedTuple):
    x: Tensor
    target: Tensor
    loss_fn: str | LossFunction
    sample_weight: Tensor | None
    backpropagate: bool = False


class _Prepared(NamedTuple):
    work: graph.Work
    step: FusedStep
    written: Weights  # the parameters, or their dense copies
    loss_fn: object  # stays alive, since the key names it by its address


class FusedOptimizer(torch.optim.Optimizer):
    """A subclass says which settings a group has, and which state a parameter has."""

    LACKS: ClassVar[tuple[str, ...]]
    """The settings of its `torch.optim` twin that it refuses."""

    _ranks: Ranks | None = None
    _warns_of_ranks = _checks_batch = True

    def __init__(
        self, layer: TwoLayerReLU, lr: Rates, defaults: Group, replays: bool, group: Any
    ) -> None:
        self.layer, self.graph = layer, replays
        if group is not None:
            self._ranks = Ranks(group)
            if replays or not getattr(layer, "is_share", False):
                raise ValueError(
                    "group= needs the layer to be `pathnet.shard`'s result, and graph=False"
                )
            lr = (
                {n: v for n, v in lr.items() if not (self._ranks.rank and n == "output_bias")}
                if isinstance(lr, Mapping)
                else lr
            )
        elif getattr(layer, "is_share", False):
            raise ValueError("this layer is one rank's share; pass its group=")
        named = {n: w for n, w in self._trainable_weights()._asdict().items() if w is not None}
        if isinstance(lr, Mapping):
            if lr.keys() != named.keys():
                raise ValueError(f"lr has rates for {list(lr)}; expected {list(named)}")
            groups = [{"params": [weight], "lr": lr[name]} for name, weight in named.items()]
        else:
            groups = [{"params": list(named.values()), "lr": lr}]
        self._complete = False
        super().__init__(groups, {"lr": groups[0]["lr"], **defaults})
        self._forget(0)
        self._read_groups()

    def _settings(self, group: Group) -> Settings:
        raise NotImplementedError

    def _check(self, settings: Settings) -> None:
        raise NotImplementedError

    def _rule(self) -> RuleName:
        raise NotImplementedError

    def _state(self, parameter: Tensor) -> State:
        """It is created on first use."""
        raise NotImplementedError

    @property
    def skipped_steps(self) -> int:
        """The steps that changed nothing, as they were not finite. On a GPU, reading it waits."""
        return self._skipped if self._device is None else int(self._device.skipped)

    def _forget(self, skipped: int) -> None:
        self._complete, self._skipped = True, skipped
        self._device: DeviceSettings | None = None
        self._prepared: dict[Any, _Prepared] = {}
        self._read: list[Any] = []
        self._agreed_shape: torch.Size | None = None
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        if self._ranks is not None:
            raise TypeError(
                "an optimiser with a group cannot be copied or pickled; use state_dict()"
            )
        own = {"layer": self.layer, "graph": self.graph, "_skipped": self.skipped_steps}
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also the last part of `load_state_dict`, perhaps with a state of its twin's."""
        for group in state["param_groups"]:
            self._refuse_lacking(group)
        skipped = self.skipped_steps if hasattr(self, "_device") else state.get("_skipped", 0)
        super().__setstate__(state)
        for group in self.param_groups:
            for name, default in self.defaults.items():
                group.setdefault(name, default)
        for parameter, entry in self.state.items():
            for name, value in entry.items():
                if value is not None:  # old versions of torch kept the count as a number
                    dtype = torch.float32 if name == "step" else parameter.dtype
                    tensor = torch.as_tensor(value, dtype=dtype, device=parameter.device).detach()
                    tensor = tensor.reshape(()) if name == "step" else tensor
                    entry[name] = tensor.clone(memory_format=torch.contiguous_format)
        self._forget(skipped)

    def add_param_group(self, param_group: Group) -> None:
        if self._complete:
            name = type(self).__name__
            raise ValueError(f"{name} trains one layer; give other parameters another optimiser")
        # Without its decorator, which takes over a second to import Dynamo.
        inspect.unwrap(torch.optim.Optimizer.add_param_group)(self, param_group)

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
        if (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or every._global_optimizer_pre_hooks
            or every._global_optimizer_post_hooks
            or torch.autograd._profiler_enabled()
        ) and type(self).step is FusedOptimizer.step:
            return self.profile_hook_step(FusedOptimizer._step)(self, closure, batch=batch)
        return self._step(closure, batch=batch)

    step.hooked = True  # type: ignore[attr-defined]

    def _step(self, closure: Callable[[], Any] | None = None, *, batch: Batch | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._read_groups()
        if self._ranks is not None and (batch is None or self._is_customised(self.layer.weights)):
            raise ValueError("with group=, only train_step works, on a layer with no hooks")
        if batch is None:
            weights = self._trainable_weights()
            self._step_on_gradients(weights, [w if w is None else w.grad for w in weights], True)
            return loss
        batch = self._detached(Batch(*batch))
        weights = self.layer.weights
        if self._is_customised(weights):
            return self._step_through_autograd(batch)
        return self._fused_step(weights, batch)

    def _trainable_weights(self) -> Weights:
        weights = writable_weights(self.layer, type(self).__name__)
        if weights.hidden_weight.element_size() == 2:
            raise TypeError(
                f"{type(self).__name__}'s updates would vanish in {weights.hidden_weight.dtype} "
                "weights; keep the layer in float32 and call train_step under torch.autocast"
            )
        return weights

    def _refuse_lacking(self, group: Group) -> None:
        for name in self.LACKS:
            if group.get(name):
                raise ValueError(
                    f"a parameter group sets {name}, which {type(self).__name__} lacks"
                )

    def _read_groups(self) -> None:
        """Check the groups' settings, if they have changed."""
        read: list[Any] = []
        for group in self.param_groups:
            self._refuse_lacking(group)
            penalty = Penalty(float(group["penalty"]), float(group["allowance"]))
            read.append((self._settings(group), penalty, *map(id, group["params"])))
        if read == self._read:
            return
        for settings, penalty, *_ in read:
            checks.check_nonnegative("lr", settings.lr)
            checks.check_nonnegative("weight_decay", min(settings[4:]) or max(settings[4:]))
            checks.check_nonnegative("penalty", float(penalty.strength))
            checks.check_nonnegative("allowance", penalty.allowance)
            self._check(settings)
            if penalty != read[0][1]:
                raise ValueError("the penalty and the allowance must be the same in every group")
        self._read, self._penalty, self._stale = read, read[0][1], True
        self._by_parameter = {key: settings for settings, _, *keys in read for key in keys}

    def _device_settings(self, weights: Weights) -> DeviceSettings:
        first, device = weights.hidden_weight, self._device
        if device is None or device.place != (first.device, first.dtype):
            device = self._device = DeviceSettings(first, self.skipped_steps)
            self._stale = True
        if self._stale:
            usual = self._read[0][0]
            device.update([self._by_parameter.get(id(w), usual) for w in weights], self._penalty)
            self._stale = False
        return device

    def _states(self, weights: Weights, updated: Sequence[bool]) -> list[State | None]:
        if self._by_parameter.keys() != {id(w) for w in weights if w is not None}:
            raise RuntimeError(
                f"the layer's parameters were replaced; build a new {type(self).__name__}"
            )
        pairs = zip(weights, updated, strict=True)
        return [self._fitting_state(w) if update and w is not None else None for w, update in pairs]

    def _fitting_state(self, parameter: Tensor) -> State:
        state, own = self._state(parameter), (parameter.shape, parameter.dtype)
        for tensor, expected in zip(state, (((), torch.float32), own, own), strict=True):
            if tensor is not None and (
                (tensor.shape, tensor.dtype) != expected
                or tensor.device != parameter.device
                or not tensor.is_contiguous()
            ):
                raise ValueError(
                    f"the optimiser's state, {tuple(tensor.shape)} of {tensor.dtype} on "
                    f"{tensor.device}, does not fit {tuple(own[0])} of {own[1]} on "
                    f"{parameter.device}"
                )
        return state

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=6)

    def _detached(self, batch: Batch) -> Batch:
        """Checks the batch's tensors, and cuts off those that no gradient will reach."""
        x, target, _, sample_weight, backpropagate = batch
        for name, tensor in (("x", x), ("target", target), ("sample_weight", sample_weight)):
            if tensor is None and name == "sample_weight":
                continue
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} is a {type(tensor).__name__}; expected a tensor")
            if tensor.requires_grad and not (backpropagate and name == "x"):
                if torch.is_grad_enabled():
                    remedy = "pass backpropagate=True, or detach it" if name == "x" else "detach it"
                    self._warn_once(f"{name} needs a gradient, and train_step sends none; {remedy}")
                batch = batch._replace(**{name: tensor.detach()})  # type: ignore[arg-type]
        if backpropagate and not x.requires_grad:
            self._warn_once("backpropagate=True does nothing, since x needs no gradient")
            batch = batch._replace(backpropagate=False)
        return batch

    def _is_customised(self, weights: Weights) -> bool:
        layer = self.layer
        return (
            inspection.has_hooks(layer)
            or inspection.has_global_hooks()
            or inspection.has_own_forward(layer, TwoLayerReLU)
            or inspection.has_gradient_hooks(weights)
            or type(layer).path_norm is not TwoLayerReLU.path_norm
        )

    def _warn_if_alone(self) -> None:
        if self._warns_of_ranks and self._ranks is None and checks.has_other_ranks():
            self._warn_once(
                "train_step exchanges no gradients, so this layer's copies on the ranks will "
                "drift apart; pass group=, or under DDP call backward() and then step()"
            )

    def _fused_step(self, weights: Weights, batch: Batch) -> Tensor:
        x, target, _, sample_weight, backpropagate = batch
        if self._ranks is not None and self._checks_batch and x.shape != self._agreed_shape:
            self._ranks.agree({"their batch's shape": tuple(x.shape)})
            self._agreed_shape = x.shape
        prepared = self._prepared.get(self._signature(weights, batch)) or self._prepare(batch)
        step, dtype = prepared.step, weights.hidden_weight.dtype
        self._device_settings(weights)
        rows = functional.as_rows(x)
        target = losses.match_target(target, step.output_shape, dtype, step.loss)
        inputs = [checks.dense(rows.detach() if backpropagate else rows), target]
        results = prepared.work(*inputs, *[] if sample_weight is None else [sample_weight])
        write_back(weights, prepared.written)
        if backpropagate:
            rows.backward(results[1])
        return results[0]

    def _signature(self, weights: Weights, batch: Batch) -> tuple[Any, ...]:
        """All that a prepared step depends on."""
        x, target, loss_fn, sample_weight, backpropagate = batch
        key = [id(loss_fn), backpropagate, forced.choice, plan.generation, self.graph]
        key += checks.autocast_dtype(x), planning.allows_tf32(), self.layer.norm
        key += [(settings[1:], penalty.allowance, *keys) for settings, penalty, *keys in self._read]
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

    def _route(self, request: Request) -> tuple[Route, bool]:
        """The route, and whether it may be kept."""
        chosen = plan.make(request, forced.choice)
        assert chosen.kernels is not None
        return chosen.kernels, chosen.lasting

    def _next_step(self) -> Step:
        """The next step as the kernels take it, for a caller that checks the loss itself."""
        self._read_groups()
        weights = self.layer.weights
        states = self._states(weights, [w is not None and w.requires_grad for w in weights])
        device = self._device_settings(weights)
        finite = device.strength
        return Step(self._rule(), states, device.rows, device.table, device.skipped, finite, finite)

    def _prepare(self, batch: Batch) -> _Prepared:
        x, _, loss_fn, _, backpropagate = batch
        weights = self._trainable_weights()
        checks.check_call(x, weights)
        _check_batch(batch)
        self._warn_if_alone()
        wanted = [backpropagate, *(w is not None and w.requires_grad for w in weights)]
        order, rule = checks.order_of(self.layer.norm), self._rule()
        request = planning.request_for(x, weights, order, wanted, rule)
        checks.check_rows(request.n or 0)
        route, lasting = self._route(request)
        written, states = checks.dense_weights(weights), self._states(weights, wanted[1:])
        # Aliases keep the shapes that were checked, whatever is assigned to a tensor's `.data`.
        aliases = [s and State._make(t if t is None else t.detach() for t in s) for s in states]
        step = FusedStep(
            route,
            written.map(torch.detach),
            rule,
            aliases,
            self._device_settings(weights),
            self._penalty.allowance,
            losses.resolve(loss_fn),
            x.shape[:-1] + weights.output_weight.shape[:1],
            backpropagate,
            self._ranks,
            self._checks_batch,
        )
        in_place = all(mine is theirs for mine, theirs in zip(written, weights, strict=True))
        replays = self.graph and in_place and graph.can_replay(x)
        prepared = _Prepared(graph.Replayer(step) if replays else step, step, written, loss_fn)
        if in_place and lasting:
            if len(self._prepared) == MOST_PREPARED:
                del self._prepared[next(iter(self._prepared))]
            self._prepared[self._signature(weights, batch)] = prepared
        return prepared

    def _step_through_autograd(self, batch: Batch) -> Tensor:
        x, target, loss_fn, sample_weight, backpropagate = batch
        weights, function = self._trainable_weights(), losses.resolve(loss_fn)
        _check_batch(batch)
        self._warn_if_alone()
        trainable = [w for w in weights if w is not None and w.requires_grad]
        features = x.detach().requires_grad_(backpropagate)
        with torch.enable_grad():
            y = self.layer(features).to(weights.hidden_weight.dtype)
            target = losses.match_target(target, y.shape, y.dtype, function)
            loss = losses.value(function, y, target, sample_weight)
            objective = loss + self._penalty.value(self.layer.path_norm())
        losses.refuse_other_leaves(objective, [features, *trainable])
        earlier = [weight.grad for weight in trainable]
        try:
            for weight in trainable:
                weight.grad = None
            if objective.requires_grad:
                objective.backward()
            gradients = [w.grad if w is not None and w.requires_grad else None for w in weights]
            self._step_on_gradients(weights, gradients, False, objective.detach())
        finally:
            for weight, gradient in zip(trainable, earlier, strict=True):
                weight.grad = gradient
        if backpropagate and features.grad is not None:
            x.backward(features.grad)
        return loss.detach()

    @torch.no_grad()
    def _step_on_gradients(
        self, weights: Weights, given: Gradients, add_penalty: bool, *guards: Tensor
    ) -> None:
        gradients = [
            g if g is None else g.clone(memory_format=torch.contiguous_format) for g in given
        ]
        states = self._states(weights, [gradient is not None for gradient in gradients])
        written, device = checks.dense_weights(weights), self._device_settings(weights)
        norm = device.strength
        if add_penalty:
            if self._penalty.strength:
                check_plain_norm(self.layer, type(self).__name__ + ".step")
            neurons, order = plan.for_norm(written, forced.choice), checks.order_of(self.layer.norm)
            norm = neurons.path_norm(written, order)
            neurons.path_norm_backward(written, order, self._penalty.slope(norm), gradients, True)
        step = Step(self._rule(), states, device.rows, device.table, device.skipped, norm, norm)
        present = [gradient for gradient in gradients if gradient is not None]
        stored_step.take(written, gradients, step, [*guards, *present])
        write_back(weights, written)


def _check_batch(batch: Batch) -> None:
    x, target, _, sample_weight, _ = batch
    if not checks.are_plain(x, target, sample_weight) or x.numel() == 0:
        raise ValueError("train_step needs x and target as dense tensors of one sample or more")
    if sample_weight is not None and (x.dim() != 2 or sample_weight.shape != x.shape[:1]):
        raise ValueError(
            f"sample_weight has shape {tuple(sample_weight.shape)} and x {tuple(x.shape)}; "
            "expected (n,) and (n, in_features)"
        )
