"""Reading a layer's weights in place of calling it, which is right only if its hooks just observe.

A hook is called on the user's own batches, and never on made-up data.
"""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from pathnet.dispatch import inspection
from pathnet.kernels.contract import Weights
from pathnet.layer import TwoLayerReLU

_REMEDY = (
    "for the plain layer, use TwoLayerReLU.from_weights(*layer.weights, norm=layer.norm, "
    "power=layer.power, output_scale=layer.output_scale)"
)


def not_a_layer(layer: object, user: str) -> TypeError:
    """Return the error for something that is no `TwoLayerReLU`. `user` names the caller."""
    return TypeError(
        f"{user} takes a TwoLayerReLU, not a {type(layer).__name__}; "
        "TwoLayerReLU.from_sequential makes one from Linear, ReLU and Linear"
    )


def check_own_forward(layer: TwoLayerReLU, user: str) -> None:
    """Refuse anything but a `TwoLayerReLU` with its usual forward. `user` names the caller."""
    if not isinstance(layer, TwoLayerReLU):
        raise not_a_layer(layer, user)
    if inspection.has_own_forward(layer, TwoLayerReLU):
        raise TypeError(
            f"{user} reads the weights, and cannot follow {type(layer).__name__}'s own forward; "
            + _REMEDY
        )


def stored_weights(layer: TwoLayerReLU, user: str) -> Weights:
    """Return `layer.weights` as a call would see them, without the output scale."""
    check_own_forward(layer, user)

    def read() -> Weights:
        inspection.refresh_weights(layer)
        return layer.weights

    weights = read()
    _check_unchanged(weights, read(), user)
    return weights


def weights_of(layer: TwoLayerReLU, user: str) -> Weights:
    """Return `layer.function_weights` as a call would see them, whatever hooks do to x and y."""
    stored_weights(layer, user)
    return layer.function_weights


def weights_that_run(
    layer: TwoLayerReLU, user: str, batches: Iterable[Tensor] = (), *, stored: bool = False
) -> Weights:
    """Return the weights of the function that `layer(x)` computes, with the output scale in them.

    Forward hooks are called on the batches, and refused unless they only observe. With no batch,
    they are always refused. With `stored`, the output scale is left out.
    """
    check_own_forward(layer, user)
    if not (hooks := inspection.forward_hooks(layer)):
        return stored_weights(layer, user) if stored else weights_of(layer, user)
    like = next(layer.parameters(), layer.hidden_weight)
    is_computed = not layer._parameters.keys() >= set(Weights._fields)

    def used_on(x: Tensor) -> Weights:
        return _watched_call(layer, x.to(like, copy=True), user, stored)[1]

    first: Weights | None = None
    with torch.inference_mode(False), torch.no_grad():
        for x in batches:
            if first is None:
                first = used_on(x).map(torch.clone)
                if not is_computed:  # a computed weight may differ at each call, so it gets two
                    continue
            _check_unchanged(first, used_on(x), user)
    if first is None:
        raise ValueError(
            f"{user} has no data on which to see that the hook {_name(hooks[0])} only observes; "
            + _REMEDY
        )
    return first


def copy_with(layer: TwoLayerReLU, weights: Weights, user: str) -> TwoLayerReLU:
    """Return a copy of the layer on other stored weights, and warn if it leaves hooks behind.

    Without data, nobody can tell what a forward hook does, so a layer that has one loses all hooks.
    """
    own = [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]
    lost = [hook for hook in inspection.forward_hooks(layer) if any(hook is h for h in own)]
    if lost:
        warnings.warn(
            f"{user} returns a copy with no hooks, and the layer has the forward hook "
            f"{_name(lost[0])}; register it on the copy if you still need it",
            stacklevel=3,
        )
    return inspection.with_weights(layer, weights, hooks=not lost)


def show_step(
    layer: TwoLayerReLU,
    weights: Weights,
    x: Tensor,
    objective: Callable[[Tensor, Tensor], Tensor],
    user: str,
) -> None:
    """Call the layer's hooks as a training step would, and refuse one that changes that step.

    `weights` are the stored weights at that step, and `objective` takes the output and the norm.
    """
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
        # Both layers get the same grad_outputs, even if the loss is random.
        plain = inspection.with_weights(layer, weights, hooks=False)
        leaves = [t.detach().requires_grad_() for t in (y, plain.path_norm())]
        grad_y, grad_norm = torch.autograd.grad(objective(*leaves), leaves, materialize_grads=True)
        for output, own in ((y, watched), (plain.forward(x), plain)):
            ((output * grad_y).sum() + own.path_norm() * grad_norm).backward()
    for found, expected in zip(watched.weights, plain.weights, strict=True):
        if found is not None and expected is not None and not _same(found.grad, expected.grad):
            raise ValueError(
                f"{user} trains a copy, and cannot follow a hook that changes a gradient; "
                "train the layer with FusedAdam.train_step, which does"
            )


def _name(hook: object) -> str:
    return getattr(hook, "__qualname__", type(hook).__name__)


def _same(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None or one is other:
        return one is other
    return one.shape == other.shape and torch.allclose(one, other, 0, 0, equal_nan=True)


def _check_unchanged(before: Weights, after: Weights, user: str) -> None:
    if not all(map(_same, before, after)):
        raise ValueError(
            f"{user} needs fixed weights, but a hook or a parametrization changes them from call "
            "to call; try layer.eval()"
        )


def _watched_call(
    layer: TwoLayerReLU, x: Tensor, user: str, stored: bool = True
) -> tuple[Tensor, Weights]:
    """Call the layer with its hooks. Return the output, and the weights that this call used.

    A new tensor, or a write to the old one, counts as a change even where the values agree.
    """
    marks, weights = [(x, x._version, x.clone())], []

    def forward(*arguments: Any, **options: Any) -> Any:
        if len(arguments) != 1 or arguments[0] is not x or options:
            raise ValueError(f"{user} cannot follow a hook that changes the input; {_REMEDY}")
        with parametrize.cached():
            weights.append(layer.weights if stored else layer.function_weights)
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
