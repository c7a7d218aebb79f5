"""Whether a layer's hooks only observe. That shows on the user's own batches, and on no others."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from pathnet.dispatch import inspection
from pathnet.kernels.contract import Weights
from pathnet.layer import TwoLayerReLU

Objective = Callable[[Tensor, Tensor], Tensor]
"""Of the output and the norm."""

_REMEDY = "TwoLayerReLU.from_weights(*layer.weights, power=layer.power) is the plain layer"


def check_own_forward(layer: TwoLayerReLU, user: str) -> None:
    if not isinstance(layer, TwoLayerReLU):
        raise TypeError(f"{user} takes a TwoLayerReLU, not a {type(layer).__name__}")
    if inspection.has_own_forward(layer, TwoLayerReLU):
        raise TypeError(
            f"{user} reads the weights, and cannot follow {type(layer).__name__}'s own forward; "
            + _REMEDY
        )


def weights_of(layer: TwoLayerReLU, user: str) -> Weights:
    """Those that a call would use, whatever hooks do to its input and output."""
    check_own_forward(layer, user)

    def read() -> Weights:
        inspection.refresh_weights(layer)
        return layer.weights

    return _fixed([read(), read()], user)


def weights_that_run(layer: TwoLayerReLU, user: str, batches: Iterable[Tensor] = ()) -> Weights:
    """Weights whose plain network is the function that `layer(x)` computes, or else an error.

    Hooks are called on the batches, to show that they only observe. With none, they are refused.
    """
    check_own_forward(layer, user)
    if not (hooks := inspection.forward_hooks(layer)):
        return weights_of(layer, user)
    found: list[Weights] = []
    with torch.inference_mode(False), torch.no_grad():
        like = next(layer.parameters(), layer.hidden_weight)
        for x in batches:
            # The first runs twice if a hook sets a weight, which may be another each time.
            twice = not found and len(layer._parameters.keys() & set(Weights._fields)) < 4
            for _ in range(1 + twice):
                weights = _watched_call(layer, x.to(like, copy=True), user)[1].map(torch.clone)
                found = [_fixed([*found, weights], user)]
    if not found:
        name = getattr(hooks[0], "__qualname__", type(hooks[0]).__name__)
        raise ValueError(
            f"{user} has no data on which to see that the hook {name} only observes; {_REMEDY}"
        )
    return found[0]


def show_step(
    layer: TwoLayerReLU, weights: Weights, x: Tensor, objective: Objective, user: str
) -> None:
    """Show a layer's hooks a training step from these weights. One that changes it is refused."""
    watched = inspection.with_weights(layer, weights)
    for mine, original in zip(watched.weights, layer.weights, strict=True):
        if mine is not None and original is not None and mine.requires_grad:
            for hook in (original._backward_hooks or {}).values():
                mine.register_hook(hook)
    backward = bool(layer._backward_hooks or layer._backward_pre_hooks)
    with torch.set_grad_enabled(backward or inspection.has_gradient_hooks(watched.weights)):
        y = _watched_call(watched, x.clone(), user)[0]
        if not y.requires_grad:
            return
        plain = inspection.with_weights(layer, weights, hooks=False)
        free = [t.detach().requires_grad_() for t in (y, plain.path_norm())]
        slopes = torch.autograd.grad(objective(*free), free, materialize_grads=True)
        for output, own in ((y, watched), (plain.forward(x), plain)):
            ((output * slopes[0]).sum() + own.path_norm() * slopes[1]).backward()
    for found, expected in zip(watched.weights, plain.weights, strict=True):
        if found is not None and expected is not None and not _same(found.grad, expected.grad):
            raise ValueError(
                f"{user} trains a copy, and cannot follow a hook that changes a gradient; "
                "FusedAdam.train_step does"
            )


def _same(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None or one is other:
        return one is other
    return one.shape == other.shape and torch.allclose(one, other, 0, 0, equal_nan=True)


def _fixed(readings: list[Weights], user: str) -> Weights:
    if not all(map(_same, readings[0], readings[-1])):
        raise ValueError(
            f"{user} needs fixed weights, but a hook or a parametrization changes them from call "
            "to call; try layer.eval()"
        )
    return readings[0]


def _watched_call(layer: TwoLayerReLU, x: Tensor, user: str) -> tuple[Tensor, Weights]:
    """The output, and the weights that gave it.

    A new tensor, or a write to the old one, counts as a change even where the values agree.
    """
    marks, weights = [(x, x._version, x.clone())], []

    def forward(*arguments: Any, **options: Any) -> Any:
        if len(arguments) != 1 or arguments[0] is not x or options:
            raise ValueError(f"{user} cannot follow a hook that changes the input; {_REMEDY}")
        with parametrize.cached():
            weights.append(layer.weights)
            y = type(layer).forward(layer, x)
        marks.append((y, y._version, y.clone()))
        return y

    layer.__dict__["forward"] = forward
    try:
        result = layer._call_impl(x)
    finally:
        del layer.__dict__["forward"]
    touched = [t._version != version or not _same(t, values) for t, version, values in marks]
    y = marks[-1][0]
    # PyTorch's backward hooks put an alias in the output's place.
    aliased = type(getattr(result, "grad_fn", None)).__name__ == "BackwardHookFunctionBackward"
    if not (result is y or (aliased and result.is_set_to(y))) or any(touched):
        part = "input" if touched[0] else "output"
        raise ValueError(f"{user} cannot follow a hook that changes the {part}; {_REMEDY}")
    return result, weights[0]
