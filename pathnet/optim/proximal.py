"""The exact proximal step of the path norm, and gradient descent built on it."""

from collections.abc import Callable
from typing import Any

import torch

from pathnet.dispatch import checks
from pathnet.kernels import internals
from pathnet.kernels.contract import Weights
from pathnet.kernels.planning import plan
from pathnet.kernels.planning.overrides import forced
from pathnet.layer import TwoLayerReLU
from pathnet.optim.inplace import check_plain_norm, writable_weights, write_back


def prox_(layer: TwoLayerReLU, step: float) -> TwoLayerReLU:
    """Move the weights to the minimiser of ½‖new − old‖² + step · path_norm(new), in place.

    The problem is not convex, and this is its global minimum, at any step size and for any number
    of outputs. Small weights, or under ℓ₂ small sides of a neuron, become exact zeros. The output
    bias, and a neuron with a weight that is not finite, stay as they are.

    Args:
        layer: a `TwoLayerReLU` of power 1. The distance is that of its stored weights, and the norm
            includes its `output_scale`.
        step: the multiplier of the norm, 0 or more. In gradient descent it is lr · penalty.

    Returns:
        The same layer.

    Raises:
        TypeError: if the layer has computed weights, or a `path_norm` of its own.
        ValueError: if `step` is negative, a weight is frozen or tied, or the power is not 1.

    >>> layer = prox_(TwoLayerReLU(8, 100), step=0.01)
    """
    checks.check_nonnegative("step", step)
    weights = _movable_weights(layer, step, "prox_")
    if step > 0:
        written = checks.contiguous_weights(weights.map(torch.detach))
        prox_weights_(written, checks.order_of(layer.norm), float(step) * layer.applied_scale)
        write_back(weights, written)
    return layer


@torch.no_grad()
def prox_weights_(weights: Weights, order: int, step: float) -> None:
    """Take the proximal step on checked, contiguous weights. `step` includes the output scale."""
    place = weights.hidden_weight.device, weights.hidden_weight.dtype
    with internals.labelled("pathnet::prox"):
        plan.for_prox(*place, forced.choice).prox_(weights, order, step)


def _movable_weights(layer: TwoLayerReLU, step: float, user: str) -> Weights:
    """Return the weights after every check, so that no error can come in the middle of a step."""
    weights = writable_weights(layer, user)
    checks.check_power_one(layer.power, user, "the exact proximal step is known for no other")
    if step:
        checks.order_of(layer.norm)
        checks.output_scale_of(layer.applied_scale)
        check_plain_norm(layer, user)
        for name, weight in zip(Weights._fields[:3], weights, strict=False):
            if weight is not None and not weight.requires_grad:
                raise ValueError(
                    f"{user} moves all of a neuron's weights, and {name} is frozen; unfreeze it, "
                    "or use FusedSGD"
                )
    return weights


class ProximalSGD(torch.optim.Optimizer):
    """Proximal gradient descent on loss + penalty · path norm. It gives exact zeros.

    Back-propagate the loss alone: `step` descends along `.grad`, and then applies `prox_`.

    Args:
        layer: a `TwoLayerReLU` of power 1, with no frozen or tied weights.
        lr: the learning rate, one number for all parameters.
        penalty: the multiplier of the path norm.

    Raises:
        TypeError: if `layer` is no `TwoLayerReLU`, or has computed weights.
        ValueError: if `lr` or `penalty` is negative, weights are tied, or the power is not 1.

    >>> layer = TwoLayerReLU(8, 100)
    >>> optimizer = ProximalSGD(layer, lr=0.01, penalty=1e-3)
    >>> layer(torch.rand(32, 8)).square().mean().backward()
    >>> optimizer.step()
    """

    def __init__(self, layer: TwoLayerReLU, lr: float, penalty: float = 0.0) -> None:
        checks.check_nonnegative("lr", lr)
        checks.check_nonnegative("penalty", penalty)
        weights = _movable_weights(layer, 0.0, "ProximalSGD")
        super().__init__([w for w in weights if w is not None], {"lr": lr, "penalty": penalty})
        self.layer = layer

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "layer": self.layer}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refuse further parameters, since this optimiser trains one layer."""
        if self.param_groups:
            raise ValueError(
                "ProximalSGD trains one layer; give other parameters another optimiser"
            )
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Descend along each parameter's `.grad`, and then take the proximal step.

        Args:
            closure: computes the loss and its gradients, as in `torch.optim`.

        Returns:
            What the closure returned, or None.

        Raises:
            ValueError: if a setting in `param_groups` is out of range, or a weight is frozen.
            RuntimeError: if the layer's parameters were replaced.

        >>> layer = TwoLayerReLU(8, 100)
        >>> layer(torch.rand(32, 8)).square().mean().backward()
        >>> ProximalSGD(layer, lr=0.01, penalty=1e-3).step()
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        group = self.param_groups[0]
        checks.check_nonnegative("lr", group["lr"])
        checks.check_number("penalty", group["penalty"])
        checks.check_nonnegative("lr * penalty", step := group["lr"] * group["penalty"])
        for name in ("momentum", "weight_decay", "nesterov", "maximize", "allowance"):
            if group.get(name):
                raise ValueError(
                    f"the parameter group sets {name}={group[name]!r}, which ProximalSGD lacks; "
                    "remove it, or use another optimiser"
                )
        weights = _movable_weights(self.layer, step, "ProximalSGD")
        if list(map(id, group["params"])) != [id(w) for w in weights if w is not None]:
            raise RuntimeError("the layer's parameters were replaced; build a new ProximalSGD")
        with torch.no_grad():
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.sub_(parameter.grad, alpha=group["lr"])
        write_back(weights, weights)
        prox_(self.layer, step)
        return loss
