"""One layer's parameter groups and state, as `torch.optim` keeps them, read into an `Update`."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from pathnet.dispatch import checks
from pathnet.kernels.contract import RuleName, Settings, Weights
from pathnet.layer import TwoLayerReLU
from pathnet.optim.inplace import writable_weights
from pathnet.optim.penalty import Penalty
from pathnet.optim.update import DeviceSettings, Update, state_of

Rates = float | Mapping[str, float]
Group = dict[str, Any]


def number(group: Group, name: str) -> float:
    """Return a group's setting as a float. As in `torch.optim`, it may be a tensor."""
    try:
        return float(group[name])
    except (TypeError, ValueError) as error:
        remedy = ""
        if isinstance(group[name], Mapping) and name not in ("lr", "penalty", "allowance"):
            remedy = (
                "; to give each parameter its own, pass lr as a dict, and then set "
                f"{name!r} in each of optimizer.param_groups"
            )
        raise type(error)(f"{name} must be one number, got {group[name]!r}{remedy}") from None


class LayerOptimizer(torch.optim.Optimizer):
    """An optimiser of one layer. A subclass names a group's settings, and the update rule."""

    LACKS: ClassVar[tuple[str, ...]]
    """The settings of the matching `torch.optim` class that this one refuses."""

    def __init__(self, layer: TwoLayerReLU, lr: Rates, defaults: Group) -> None:
        self.layer = layer
        named = {n: w for n, w in self._trainable_weights()._asdict().items() if w is not None}
        if isinstance(lr, Mapping):
            if lr.keys() != named.keys():
                raise ValueError(f"lr has rates for {list(lr)}; give one for each of {list(named)}")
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

    @property
    def skipped_steps(self) -> int:
        """The number of steps that were skipped as not finite. Reading it waits for a GPU."""
        return self._skipped if self._device is None else int(self._device.skipped)

    def _forget(self, skipped: int) -> None:
        """Drop all that was derived from the groups and the state."""
        self._complete, self._skipped = True, skipped
        self._device: DeviceSettings | None = None
        self._read: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "layer": self.layer, "_skipped": self.skipped_steps}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickle, or finish `load_state_dict`, whose state may come from `torch.optim`."""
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
        """Refuse further parameters, since this optimiser trains one layer."""
        if self._complete:
            name = type(self).__name__
            raise ValueError(f"{name} trains one layer; give other parameters another optimiser")
        # Without its decorator, which takes over a second to import Dynamo.
        inspect.unwrap(torch.optim.Optimizer.add_param_group)(self, param_group)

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
                    f"a parameter group sets {name}={group[name]!r}, which {type(self).__name__} "
                    "lacks; remove it, or use a torch.optim optimiser"
                )

    def _read_groups(self) -> None:
        """Check the groups' settings, if they have changed."""
        read: list[Any] = []
        for group in self.param_groups:
            self._refuse_lacking(group)
            penalty = Penalty(number(group, "penalty"), number(group, "allowance"))
            read.append((self._settings(group), penalty, *map(id, group["params"])))
        if read == self._read:
            return
        for settings, penalty, *_ in read:
            checks.check_nonnegative("lr", settings.lr)
            decay = settings.coupled_decay or settings.decoupled_decay
            checks.check_nonnegative("weight_decay", decay)
            checks.check_nonnegative("penalty", float(penalty.strength))
            checks.check_nonnegative("allowance", penalty.allowance)
            self._check(settings)
            if penalty != read[0][1]:
                raise ValueError(
                    f"(penalty, allowance) is {tuple(read[0][1])} in one parameter group and "
                    f"{tuple(penalty)} in another; set the same in every group"
                )
        self._read, self._penalty, self._stale = read, read[0][1], True
        self._by_parameter = {key: settings for settings, _, *keys in read for key in keys}

    def _device_settings(self, weights: Weights) -> DeviceSettings:
        """Return the settings on the weights' device, brought up to date with the groups."""
        first, device = weights.hidden_weight, self._device
        if device is None or device.place != (first.device, first.dtype):
            device = self._device = DeviceSettings(first, self.skipped_steps)
            self._stale = True
        if self._stale:
            usual = self._read[0][0]
            device.set([self._by_parameter.get(id(w), usual) for w in weights], self._penalty)
            self._stale = False
        return device

    def _update(self, updated: Sequence[bool]) -> Update:
        """Return the update of these weights. One that is not contiguous gets a copy."""
        weights, layer, rule = self._trainable_weights(), self.layer, self._rule()
        if self._by_parameter.keys() != {id(w) for w in weights if w is not None}:
            raise RuntimeError(
                f"the layer's parameters were replaced; build a new {type(self).__name__}"
            )
        states = [
            state_of(rule, w, {} if rule == "sgd" else self.state[w])
            if is_updated and w is not None
            else None
            for w, is_updated in zip(weights, updated, strict=True)
        ]
        return Update(
            # Aliases keep the shapes that were checked, whatever is assigned to a tensor's `.data`.
            checks.contiguous_weights(weights).map(torch.detach),
            checks.order_of(layer.norm),
            rule,
            states,
            self._device_settings(weights),
            None,  # only fit's solver centres the inputs
            checks.power_of(layer.power),
            checks.output_scale_of(layer.applied_scale),
        )
