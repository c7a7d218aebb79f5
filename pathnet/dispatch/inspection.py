"""What a module adds to its class's own forward: an override, hooks, or weights that are tied.

Code that reads the weights and never calls the module asks here first.
"""

import copy
import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from pathnet.kernels.contract import Weights

if TYPE_CHECKING:
    from pathnet.layer import TwoLayerReLU

Layer = TypeVar("Layer", bound="TwoLayerReLU")

_WEIGHT_HOOKS = (prune.BasePruningMethod, WeightNorm, SpectralNorm)
_STATE_HOOKS = (
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
_REMEDY = "TwoLayerReLU.from_weights(*layer.weights) is the plain layer"


def has_own_forward(module: nn.Module, kind: type[nn.Module]) -> bool:
    own = type(module)
    return "forward" in module.__dict__ or (
        own is not kind and (own.forward is not kind.forward or own.__call__ is not kind.__call__)
    )


def has_hooks(module: nn.Module) -> bool:
    """Whether a call runs hooks that were registered on this module."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    return bool(
        every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    )


def has_gradient_hooks(weights: Iterable[Tensor | None]) -> bool:
    for weight in weights:
        if weight is not None and (weight._backward_hooks or weight._post_accumulate_grad_hooks):
            return True
    return False


def why_not_replaceable(module: nn.Module, kind: type[nn.Module], *own: str) -> str | None:
    """What would be lost with this module, other than its tensors named `own`."""
    name = type(module).__name__
    if has_own_forward(module, kind):
        return f"{name} has a forward of its own"
    if has_hooks(module) or any(getattr(module, hooks) for hooks in _STATE_HOOKS):
        return f"{name} has hooks, which would no longer run"
    held = [*module._parameters, *module._buffers]
    held += [] if isinstance(module, nn.Sequential) else module._modules
    extra = [part for part in held if part not in own]
    return f"{name} also holds {extra[0]}" if extra else None


def refresh_weights(layer: "TwoLayerReLU") -> None:
    """Recompute the weights that hooks such as `torch.nn.utils.prune`'s set before each call."""
    hooks = [h for h in layer._forward_pre_hooks.values() if isinstance(h, _WEIGHT_HOOKS)]
    for hook in hooks:
        hook(layer, ())
    refreshed = [getattr(hook, "_tensor_name", None) or getattr(hook, "name", "") for hook in hooks]
    for name in Weights._fields[:3]:
        if name in layer.__dict__ and name not in refreshed:
            raise TypeError(
                f"{name} is set by a forward pre-hook, so outside a call it may be stale; "
                "take the norm from layer(x, return_path_norm=True)"
            )


def tied_names(weights: Weights) -> tuple[str, str] | None:
    """Two weights that share memory, or twice the name of one that repeats its own elements."""
    spans = {}
    for name, w in weights._asdict().items():
        if w is not None and w.numel() and not w.is_meta:
            steps = list(zip(w.shape, w.stride(), strict=True))
            length = 1 + sum((size - 1) * stride for size, stride in steps)
            if length < w.numel():
                return name, name
            spans[name] = w.data_ptr(), w.data_ptr() + length * w.element_size()
    named = weights._asdict()
    for (first, one), (second, other) in itertools.combinations(spans.items(), 2):
        if one[0] < other[1] and other[0] < one[1] and _overlap(named[first], named[second]):
            return first, second
    return None


def _overlap(one: Tensor, other: Tensor) -> bool:
    """Slices of one matrix, such as [W | c], interleave without sharing an element."""

    def places(tensor: Tensor) -> Tensor:
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        every_place = torch.arange(count, device="cpu")
        return every_place.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return bool(torch.isin(places(one), places(other)).any())


def weights_that_run(layer: "TwoLayerReLU", user: str, batches: Iterable[Tensor] = ()) -> Weights:
    """Weights whose plain network is the function that `layer(x)` computes, or else an error.

    Hooks get trial calls, on random inputs and on `batches`, to show that they only observe.
    """
    from pathnet.layer import TwoLayerReLU

    if not isinstance(layer, TwoLayerReLU):
        raise TypeError(f"{user} takes a TwoLayerReLU, not a {type(layer).__name__}")
    if has_own_forward(layer, TwoLayerReLU):
        raise TypeError(
            f"{user} reads the weights, and cannot follow {type(layer).__name__}'s own forward; "
            + _REMEDY
        )
    if not (has_hooks(layer) or has_global_hooks() or parametrize.is_parametrized(layer)):
        return layer.weights
    with torch.inference_mode(False), torch.no_grad():
        like = next(layer.parameters(), layer.hidden_weight)
        trials = (x.to(like, copy=True) for x in itertools.chain(_random_inputs(layer), batches))
        first = _watched_call(layer, next(trials), user)
        for x in trials:
            if not all(map(_same, first, _watched_call(layer, x, user))):
                raise ValueError(
                    f"{user} needs fixed weights, but a hook or a parametrization changes them "
                    "from call to call; try layer.eval()"
                )
    return first


def _random_inputs(layer: "TwoLayerReLU") -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(16, layer.in_features, generator=generator, device="cpu")
    return [x, 100 * x - 50]


def _same(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None:
        return one is other
    return one.shape == other.shape and torch.allclose(one, other, 0, 0, equal_nan=True)


def _watched_call(layer: "TwoLayerReLU", x: Tensor, user: str) -> Weights:
    """A new tensor, or a write to the old one, counts as a change even where the values agree."""
    marks, weights = [(x, x._version, x.clone())], []

    def forward(*arguments: Any, **options: Any) -> Any:
        if len(arguments) != 1 or arguments[0] is not x or options:
            raise ValueError(f"{user} cannot follow a hook that changes the input; {_REMEDY}")
        with parametrize.cached():
            weights.append(layer.weights.map(torch.clone))
            y = type(layer).forward(layer, x)
        marks.append((y, y._version, y.clone()))
        return y

    layer.__dict__["forward"] = forward
    try:
        result = layer._call_impl(x)
    finally:
        del layer.__dict__["forward"]
    touched = [t._version != version or not _same(t, values) for t, version, values in marks]
    if result is not marks[-1][0] or any(touched):
        part = "input" if touched[0] else "output"
        raise ValueError(f"{user} cannot follow a hook that changes the {part}; {_REMEDY}")
    return weights[0]


def check_gradients_pass(layer: "TwoLayerReLU", user: str) -> None:
    """Refuse a hook that changes a gradient. The trial's are large, so that clipping shows."""
    trainable = [w for w in layer.weights if w is not None and w.requires_grad]
    if not trainable or not (has_hooks(layer) or has_gradient_hooks(trainable)):
        return
    if any(weight._post_accumulate_grad_hooks for weight in trainable):
        raise ValueError(f"{user} stores no gradient, so it cannot run a post-accumulate-grad hook")
    plain = with_weights(layer, layer.weights.map(torch.detach), hooks=False)
    x, gradients = _random_inputs(layer)[1].to(layer.hidden_weight), []
    with torch.enable_grad(), torch._C._DisableAutocast():
        for module, call in ((layer, layer), (plain, plain.forward)):
            inputs = [w for w in module.weights if w is not None and w.requires_grad]
            y = call(x.clone().requires_grad_())
            gradients.append(torch.autograd.grad(1e6 * (y.sum() + module.path_norm()), inputs))
    if not all(map(_same, *gradients)):
        raise ValueError(
            f"{user} trains a copy, and cannot follow a hook that changes a gradient; "
            "FusedAdam.train_step does"
        )


def with_weights(layer: Layer, weights: Weights, hooks: bool = True) -> Layer:
    """A layer of this one's class, settings and hooks, on other tensors of any width.

    Weights that a hook or a parametrization computed become ordinary parameters.
    """
    kind: Any = parametrize.type_before_parametrizations(layer)
    twin = kind.__new__(kind)
    state = {
        k: v
        for k, v in layer.__dict__.items()
        if k not in ("_compiled_call_impl", *Weights._fields)
    }
    twin.__dict__.update(
        {k: copy.copy(v) if isinstance(v, dict | set) else v for k, v in state.items()}
    )
    twin._modules.pop("parametrizations", None)
    computed = not all(w is None or isinstance(w, nn.Parameter) for w in layer.weights)
    if computed:  # what they were computed from goes, with the hooks that did it
        twin._parameters.clear()
        twin._buffers.clear()
    if computed or not hooks:
        for name, value in twin.__dict__.items():
            if "_hooks" in name:
                value.clear()
    for name, new, old in zip(Weights._fields, weights, layer.weights, strict=True):
        trainable = old is not None and (old.requires_grad or not isinstance(old, nn.Parameter))
        twin._parameters[name] = None if new is None else nn.Parameter(new, trainable)
    return twin
