"""What a module adds to its class's own forward: an override, hooks, or weights that are tied.

Code that reads the weights and never calls the module asks here first.
"""

import copy
import itertools
from collections.abc import Iterable
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from pathnet.kernels.contract import Weights

Layer = TypeVar("Layer", bound=nn.Module)

_WEIGHT_HOOKS = (prune.BasePruningMethod, WeightNorm, SpectralNorm)
_STATE_HOOKS = (
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
_HOOK_TABLES = [name for name in vars(nn.Module()) if "_hooks" in name]


def is_patched(module: nn.Module, method: str = "forward") -> bool:
    """Return whether the instance overrides a method. An undone patch leaves the class's own."""
    own = module.__dict__.get(method)
    return own is not None and own != getattr(type(module), method).__get__(module)


def has_own_forward(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Return whether calling the module runs other code than `kind.forward`, hooks aside."""
    own = type(module)
    return is_patched(module) or (
        own is not kind and (own.forward is not kind.forward or own.__call__ is not kind.__call__)
    )


def has_hooks(module: nn.Module) -> bool:
    """Return whether a call runs hooks that were registered on this module."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    """Return whether hooks are registered for all modules."""
    return bool(
        every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    )


def forward_hooks(module: nn.Module) -> list[Any]:
    """Return the hooks that could change a call's input or output: all but weight hooks."""
    tables = (module._forward_pre_hooks, every._global_forward_pre_hooks)
    tables += (module._forward_hooks, every._global_forward_hooks)  # type: ignore[assignment]
    return [h for table in tables for h in table.values() if not isinstance(h, _WEIGHT_HOOKS)]


def has_gradient_hooks(weights: Iterable[Tensor | None]) -> bool:
    """Return whether a hook on one of these tensors sees its gradient."""
    for weight in weights:
        if weight is not None and (weight._backward_hooks or weight._post_accumulate_grad_hooks):
            return True
    return False


def why_not_replaceable(module: nn.Module, kind: type[nn.Module], *own: str) -> str | None:
    """Return what would be lost with this module, other than its tensors named in `own`."""
    name = type(module).__name__
    if has_own_forward(module, kind):
        return f"{name} has a forward of its own"
    if has_hooks(module) or any(getattr(module, hooks) for hooks in _STATE_HOOKS):
        return f"{name} has hooks, which would no longer run"
    held = [*module._parameters, *module._buffers]
    held += [] if isinstance(module, nn.Sequential) else module._modules
    extra = [part for part in held if part not in own]
    return f"{name} also holds {extra[0]}" if extra else None


def refresh_weights(module: nn.Module, names: Iterable[str] = Weights._fields[:3]) -> None:
    """Recompute the weights that hooks such as `torch.nn.utils.prune`'s set before each call."""
    hooks = [h for h in module._forward_pre_hooks.values() if isinstance(h, _WEIGHT_HOOKS)]
    for hook in hooks:
        hook(module, ())
    refreshed = [getattr(hook, "_tensor_name", None) or getattr(hook, "name", "") for hook in hooks]
    for name in names:
        if module._forward_pre_hooks and name in module.__dict__ and name not in refreshed:
            raise TypeError(
                f"{name} is set by a forward pre-hook, so outside a call it may be stale; "
                "get the norm from the call: `layer(x, return_path_norm=True)`"
            )


def tied_names(weights: Weights) -> tuple[str, str] | None:
    """Return the names of two weights that share memory. One that overlaps itself comes twice."""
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
    """Return whether they share an element. Slices of one matrix, [W | c], only interleave."""

    def places(tensor: Tensor) -> Tensor:
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        every_place = torch.arange(count, device="cpu")
        return every_place.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return bool(torch.isin(places(one), places(other)).any())


def with_weights(layer: Layer, weights: Weights, hooks: bool = True) -> Layer:
    """Return a copy of the layer that holds other weights, of any width.

    The copy has the layer's class, settings and attributes, and with `hooks` its hooks too. Weights
    that a hook or a parametrization computed become ordinary parameters, and no hook is then kept.
    """
    old_weights = {name: getattr(layer, name) for name in Weights._fields}
    clone = _shallow_copy(layer)
    computed = [
        name for name, w in old_weights.items() if w is not None and not isinstance(w, nn.Parameter)
    ]
    # PyTorch's hooks keep a weight's sources under its name, as in `hidden_weight_mask`.
    source_prefixes = tuple(f"{name}_" for name in computed)
    for table in (clone._parameters, clone._buffers):
        for name in list(table):
            if name.startswith(source_prefixes):
                del table[name]
    clone._modules.pop("parametrizations", None)
    if computed or not hooks:
        for name in _HOOK_TABLES:
            clone.__dict__[name].clear()
    for (name, old), new in zip(old_weights.items(), weights, strict=True):
        clone.__dict__.pop(name, None)
        clone._parameters.pop(name, None)  # so that the four keep their order
        trainable = name in computed or (old is not None and old.requires_grad)
        clone._parameters[name] = None if new is None else nn.Parameter(new, trainable)
    return clone


def _shallow_copy(layer: Layer) -> Layer:
    """Return an uncompiled copy with its own containers, and with its methods bound to itself."""
    kind: Any = parametrize.type_before_parametrizations(layer)
    clone = kind.__new__(kind)
    for name, value in layer.__dict__.items():
        if isinstance(value, dict | set | list):
            value = copy.copy(value)
        elif isinstance(value, MethodType) and value.__self__ is layer:
            value = MethodType(value.__func__, clone)
        clone.__dict__[name] = value
    clone.__dict__.pop("_compiled_call_impl", None)
    return clone
