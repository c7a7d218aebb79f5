"""The exact proximal step of the path norm, and gradient descent built on it."""

from collections.abc import Callable
from typing import Any

import torch

from pathnet import checks
from pathnet.kernels import dispatch
from pathnet.layer import TwoLayerReLU
from pathnet.training.inplace import writable_weights, write_back


def prox_(layer: TwoLayerReLU, step: float) -> TwoLayerReLU:
    """Move the weights to the minimiser of ½‖new − old‖² + step · path_norm(new), in place.

    The problem is not convex, and this is its global minimum, at any step size and for any number
    of outputs. Small weights become exact zeros. The output bias, and a neuron with a weight that
    is not finite, stay as they are.

    >>> prox_(layer, lr * penalty)
    """
    checks.check_nonnegative("step", step)
    weights = writable_weights(layer, "prox_")
    if step > 0:
        with torch.no_grad():
            written = checks.dense_weights(weights)
            dispatch.for_prox(written).neurons.prox_(written, float(step))
            write_back(weights, written)
    return layer


class ProximalSGD(torch.optim.Optimizer):
    """Proximal gradient descent on loss + penalty · path norm. It gives exact zeros.

    Back-propagate the loss alone: `step` descends along `.grad`, and then applies `prox_`.

    >>> optimizer = ProximalSGD(layer, lr=0.01, penalty=1e-3)
    >>> F.mse_loss(layer(x), target).backward()
    >>> optimizer.step()
    """

    def __init__(self, layer: TwoLayerReLU, lr: float, penalty: float = 0.0) -> None:
        checks.check_nonnegative("lr", lr)
        checks.check_nonnegative("penalty", penalty)
        weights = writable_weights(layer, "ProximalSGD")
        super().__init__([w for w in weights if w is not None], {"lr": lr, "penalty": penalty})
        self.layer = layer

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "layer": self.layer}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        group = self.param_groups[0]
        step = group["lr"] * group["penalty"]
        checks.check_nonnegative("lr * penalty", step)
        if step and not all(w is None or w.requires_grad for w in self.layer.weights[:3]):
            raise ValueError(
                "the proximal step moves all of a neuron's weights, so none can be frozen"
            )
        with torch.no_grad():
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.sub_(parameter.grad, alpha=group["lr"])
        prox_(self.layer, step)
        return loss
