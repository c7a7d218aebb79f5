"""How `nn.Sequential(Linear, ReLU, Linear)` and the layer's four weights correspond."""

import typing
from collections.abc import Sequence
from typing import Any

from torch import nn

from pathnet.dispatch import checks, inspection
from pathnet.dispatch.patches import patched_torch_code
from pathnet.kernels.contract import Weights

KEYS = dict(zip(("0.weight", "0.bias", "2.weight", "2.bias"), Weights._fields, strict=True))
"""The layer's name for each key of the Sequential's state dict."""


def weights_of(sequential: nn.Sequential) -> Weights:
    """Return the Sequential's parameters, or raise if a layer could not take its place."""
    if not isinstance(sequential, nn.Sequential):
        raise TypeError(
            f"sequential is a {type(sequential).__name__}; pass an nn.Sequential, "
            "or give any other model to pathnet.fuse"
        )
    modules: list[Any] = list(sequential)
    reason = why_not_convertible(modules)
    if reason := reason or inspection.why_not_replaceable(sequential, nn.Sequential):
        raise ValueError(
            f"this Sequential cannot be replaced: {reason}; keep it, and use pathnet.fuse"
        )
    return Weights(modules[0].weight, modules[0].bias, modules[2].weight, modules[2].bias)


def holding(weights: Weights) -> nn.Sequential:
    """Return a Sequential whose parameters are these very objects."""

    def linear(weight: Any, bias: Any) -> nn.Linear:
        module = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
        module.register_parameter("weight", weight)
        module.register_parameter("bias", bias)
        return module

    return nn.Sequential(linear(*weights[:2]), nn.ReLU(), linear(*weights[2:]))


def why_not_convertible(modules: Sequence[nn.Module | None]) -> str | None:
    """Return why these modules cannot become one `TwoLayerReLU` with nothing lost, or None."""
    if [type(module) for module in modules] != [nn.Linear, nn.ReLU, nn.Linear]:
        return f"it holds {', '.join(type(m).__name__ for m in modules)}, not Linear, ReLU, Linear"
    if patched := patched_torch_code():
        return f"{patched} has been patched"
    first, middle, last = typing.cast(tuple[nn.Linear, nn.ReLU, nn.Linear], modules)
    for module in (first, middle, last):
        if reason := inspection.why_not_replaceable(module, type(module), "weight", "bias"):
            return reason
    weights = Weights(first.weight, first.bias, last.weight, last.bias)
    if not all(w is None or isinstance(w, nn.Parameter) for w in weights):
        return "a weight is not a Parameter"
    try:
        checks.check_weights(weights, mixed_dtypes=True)
    except (TypeError, ValueError) as error:
        return str(error)
    return None


def rename_keys(state_dict: dict[str, Any], prefix: str, names: dict[str, str]) -> None:
    """Rename a state dict's keys under `prefix` in place, from old names to new."""
    for old, new in names.items():
        if prefix + old in state_dict and prefix + new not in state_dict:
            state_dict[prefix + new] = state_dict.pop(prefix + old)
