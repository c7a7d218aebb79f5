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

_NOT_PLAIN = "its parts are no plain Linears and ReLU"

Call = tuple[Weights, float]
"""The weights and the dropout rate with which the layer computes a block."""


def check_model(model: object) -> None:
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


def parts_of(owner: nn.Module, names: Sequence[str]) -> list[Any]:
    modules = owner._modules
    return [
        modules[name] if name in modules else _FUNCTIONS.get(name) or getattr(owner, name, None)
        for name in names
    ]


def layer_call(parts: Sequence[Any], x: Any) -> Call | None:
    """Return how the layer computes these parts on x, or None if the parts must be called."""
    if type(x) not in checks.PLAIN or x.is_nested:
        return None
    is_traced = not torch.compiler.is_compiling() and internals.is_transformed()
    if is_traced or internals.is_exporting() or inspection.has_global_hooks():
        return None
    call = _read(parts)
    return None if isinstance(call, str) else call


def _read(parts: Sequence[Any], names: Sequence[str] = ()) -> Call | str:
    """Return the parts' weights and dropout rate, or why the layer cannot stand in for them."""
    first, *middle, last = parts
    if type(first) is not Linear or type(last) is not Linear:
        return _NOT_PLAIN
    has_relu, dropout = False, 0.0
    for part in middle:
        if type(part) is ReLU or role_of(part) == "relu":
            has_relu = True
        elif type(part) is Dropout:
            dropout = part.p if part.training else 0.0
        else:
            return _NOT_PLAIN
    hidden, output = first._parameters, last._parameters
    if not (has_relu and "weight" in hidden and "weight" in output):
        return _NOT_PLAIN
    if not ("bias" in hidden and "bias" in output):
        return _NOT_PLAIN
    for part in parts:
        if type(part) in PLAIN_ROLES and (
            inspection.has_hooks(part) or inspection.is_patched(part)
        ):
            return f"{names[parts.index(part)] if names else 'a part'} has a hook"
    weights = Weights(hidden["weight"], hidden["bias"], output["weight"], output["bias"])
    dtype = weights[0].dtype
    for weight in weights:
        if weight is not None and (type(weight) not in checks.PLAIN or weight.dtype != dtype):
            return "its weights are quantised, sharded or of mixed dtypes"
    if dtype not in checks.FLOAT_DTYPES:
        return f"its weights are {dtype}"
    if patched := patches.patched_torch_code():
        return f"{patched} has been patched"
    return weights, dropout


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
        """Return why the activation is no ReLU. Such parts are no block, and have no path norm."""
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
            if type(part) is not Linear:
                return f"{name} is a {class_name(type(part))}, and no plain Linear"
            if "weight" not in part._parameters or "bias" not in part._parameters:
                return f"{name} has weights that a mask or a hook computes"
        if self.parts[0].weight.shape[0] != self.parts[-1].weight.shape[-1]:
            return f"{self.names[0]} and {self.names[-1]} differ in width"
        return None

    def why_not_fusable(self) -> str | None:
        """Return why a call must run the original code."""
        call = self.why_not_plain() or _read(self.parts, self.names)
        return call if isinstance(call, str) else None
