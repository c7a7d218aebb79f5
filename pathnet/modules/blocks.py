"""A block is Linear, ReLU, Linear, with or without dropout. This file inspects one."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn import Dropout, Linear, ReLU

from pathnet.dispatch import checks, inspection, patches
from pathnet.kernels import internals
from pathnet.kernels.contract import Weights
from pathnet.layer import TwoLayerReLU

RELU, DROPOUT = "relu()", "dropout()"
"""Among the names of a block's parts, these stand for calls of the functions."""

MIDDLES = (("relu",), ("relu", "dropout"), ("dropout", "relu"))
"""The roles that may lie between a block's two Linears."""

PLAIN_ROLES: dict[type, str] = {Linear: "linear", ReLU: "relu", Dropout: "dropout"}
_FUNCTIONS = {RELU: ReLU(), DROPOUT: Dropout(0.0)}
"""Stand-ins for those calls. The caller of `F.dropout` adds its own rate."""


def check_model(model: object) -> None:
    """Raise TypeError unless the argument is an `nn.Module`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}")


def role_of(part: object) -> str | None:
    """Return "linear", "relu", "dropout" or None. Adapters and quantised Linears are "linear"."""
    if role := PLAIN_ROLES.get(type(part)):
        return role
    if part is F.relu or part is torch.relu or part is torch.relu_:
        return "relu"
    if part is F.dropout:
        return "dropout"
    is_linear = isinstance(part, Linear) or (
        not isinstance(part, TwoLayerReLU)
        and hasattr(part, "in_features")
        and hasattr(part, "out_features")
    )
    return "linear" if is_linear else None


def class_name(cls: type) -> str:
    """Return a class's package and name, which identify it without importing the package."""
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"


def full_name(cls: type) -> str:
    """Return a class's module and name, since adapters are often named Linear too."""
    return f"{cls.__module__}.{cls.__name__}"


def parts_of(owner: nn.Module, names: Sequence[str]) -> list[Any]:
    """Return the modules or functions that the names of a block's parts now stand for."""
    modules = owner._modules
    return [
        modules[name] if name in modules else _FUNCTIONS.get(name) or getattr(owner, name, None)
        for name in names
    ]


def layer_call(parts: Sequence[Any], x: Any) -> tuple[Weights, float] | None:
    """Return the weights and dropout rate of a block's call, or None if its parts must run."""
    if type(x) not in checks.PLAIN or x.is_nested:
        return None
    is_traced = not torch.compiler.is_compiling() and internals.is_transformed()
    if is_traced or internals.is_exporting() or inspection.has_global_hooks():
        return None
    has_relu, dropout = False, 0.0
    for part in parts[1:-1]:
        if type(part) is Dropout:
            dropout = part.p if part.training else 0.0
        elif role_of(part) == "relu":
            has_relu = True
        else:
            return None
    if not has_relu or _why_not_linear(parts[0]) or _why_not_linear(parts[-1]):
        return None
    if any(map(_is_hooked, parts)) or patches.patched_torch_code():
        return None
    weights = _weights_of(parts)
    return (weights, dropout) if _are_ordinary(weights) else None


def _why_not_linear(part: Any) -> str | None:
    """Return why the part's own parameters do not describe it, as the end of a sentence."""
    if type(part) is not Linear:
        return f"is a {full_name(type(part))}, and no plain Linear"
    if "weight" not in part._parameters or "bias" not in part._parameters:
        return "has weights that a mask or a hook computes"
    if "weight" in part.__dict__ or "bias" in part.__dict__:
        return "has an attribute that hides its parameter"
    return None


def _is_hooked(part: Any) -> bool:
    return type(part) in PLAIN_ROLES and (inspection.has_hooks(part) or inspection.is_patched(part))


def _weights_of(parts: Sequence[Any]) -> Weights:
    first, last = parts[0]._parameters, parts[-1]._parameters
    return Weights(first["weight"], first["bias"], last["weight"], last["bias"])


def _are_ordinary(weights: Weights) -> bool:
    dtype = weights.hidden_weight.dtype
    for weight in weights:
        if weight is not None and (type(weight) not in checks.PLAIN or weight.dtype != dtype):
            return False
    return dtype in checks.FLOAT_DTYPES


class Block:
    """The attributes of a module that may form a block, as they are now. Make one for each use.

    Attributes:
        skip_reason: why the owner's code is not known to call these parts in a row, or None.
    """

    def __init__(
        self, owner: nn.Module, names: tuple[str, ...], skip_reason: str | None = None
    ) -> None:
        self.owner, self.names, self.skip_reason = owner, names, skip_reason
        self.parts = parts_of(owner, names)

    def why_no_relu(self) -> str | None:
        """Return why the activation is not a ReLU, in which case the parts have no path norm."""
        if self.names[0] == "wi_0" and "Gated" in type(self.owner).__name__:
            return "it is gated"
        roles = tuple([role_of(part) for part in self.parts[1:-1]])
        # A user who names a block need not name a ReLU that is a function.
        if roles in MIDDLES or (self.skip_reason and roles in ((), ("dropout",))):
            return None
        found = (getattr(part, "__name__", type(part).__name__) for part in self.parts[1:-1])
        return f"it has {', '.join(found)} between its Linears, and no plain ReLU"

    def why_not_plain(self) -> str | None:
        """Return why the Linears' own parameters do not describe this block."""
        if reason := self.why_no_relu():
            return reason
        for name, part in ((self.names[0], self.parts[0]), (self.names[-1], self.parts[-1])):
            if reason := _why_not_linear(part):
                return f"{name} {reason}"
        if self.parts[0].weight.shape[0] != self.parts[-1].weight.shape[-1]:
            return f"{self.names[0]} and {self.names[-1]} differ in width"
        return None

    def why_not_fusable(self) -> str | None:
        """Return why a call must run the original code."""
        if reason := self.why_not_plain():
            return reason
        if patched := patches.patched_torch_code():
            return f"{patched} has been patched"
        for name, part in zip(self.names, self.parts, strict=True):
            if _is_hooked(part):
                return f"{name} has a hook"
        if not _are_ordinary(_weights_of(self.parts)):
            return "its weights are quantised, complex, sharded or of mixed dtypes"
        return None
