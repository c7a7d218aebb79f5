"""A block is Linear, ReLU, Linear, with or without dropout. This file checks and runs one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn import Dropout, Linear, ReLU

from pathnet import functional
from pathnet.dispatch import checks, inspection, patches
from pathnet.kernels import internals
from pathnet.kernels.contract import Weights
from pathnet.layer import TwoLayerReLU

RELU, DROPOUT = "relu()", "dropout()"
"""Among the names of a block's parts, these stand for calls of the functions."""

MIDDLES = (("relu",), ("relu", "dropout"), ("dropout", "relu"))
"""The roles that may lie between a block's two Linears."""

_ROLES: dict[type, str] = {Linear: "linear", ReLU: "relu", Dropout: "dropout"}
_FUNCTIONS = {RELU: torch.relu, DROPOUT: F.dropout}
_ONE_DTYPE = [{dtype} for dtype in checks.FLOAT_DTYPES]


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}")


def role_of(part: object) -> str | None:
    """Return "linear", "relu", "dropout" or None. Adapters and quantised Linears are "linear"."""
    if role := _ROLES.get(type(part)):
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


class Block:
    """The attributes of a module that may form a block, as they are now. Make one for each use.

    Attributes:
        skip_reason: why the owner's code is not known to call these parts in a row, or None.
    """

    def __init__(
        self, owner: nn.Module, names: tuple[str, ...], skip_reason: str | None = None
    ) -> None:
        self.owner, self.names, self.skip_reason = owner, names, skip_reason
        modules = owner._modules
        self.parts: list[Any] = [
            modules[name] if name in modules else _FUNCTIONS.get(name) or getattr(owner, name, None)
            for name in names
        ]

    def __call__(self, x: Any, dropout: float = 0.0) -> Any:
        """Return what calling the parts in a row gives. `dropout` is the rate of `F.dropout`."""
        if (call := self.as_layer(x, dropout)) is not None:
            return functional.evaluate(x, call[0], 0, call[1])[0]
        for name, part in zip(self.names, self.parts, strict=True):
            x = F.dropout(x, dropout) if name == DROPOUT else part(x)
        return x

    def as_layer(self, x: Any, dropout: float = 0.0) -> tuple[Weights, float] | None:
        """Return the weights and dropout rate of this call, or None if the parts must be called."""
        if not isinstance(x, Tensor) or x.is_nested or not checks.are_plain(x):
            return None
        is_traced = not torch.compiler.is_compiling() and internals.is_transformed()
        if is_traced or internals.is_exporting():
            return None
        if inspection.has_global_hooks() or self.why_not_fusable():
            return None
        for part in self.parts:
            if type(part) is Dropout and part.training:
                dropout += part.p
        return self._weights(), dropout

    def _weights(self) -> Weights:
        first, last = self.parts[0]._parameters, self.parts[-1]._parameters
        return Weights(first["weight"], first["bias"], last["weight"], last["bias"])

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
        weights = self._weights()
        if weights.hidden_weight.shape[0] != weights.output_weight.shape[-1]:
            return f"{self.names[0]} and {self.names[-1]} differ in width"
        return None

    def why_not_fusable(self) -> str | None:
        """Return why a call must run the original code."""
        if reason := self.why_not_plain():
            return reason
        if patched := patches.patched_torch_code():
            return f"{patched} has been patched"
        for name, part in zip(self.names, self.parts, strict=True):
            if isinstance(part, nn.Module) and (
                inspection.has_hooks(part) or inspection.is_patched(part)
            ):
                return f"{name} has a hook"
        weights = self._weights()
        dtypes = {weight.dtype for weight in weights if weight is not None}
        if not checks.are_plain(*weights) or dtypes not in _ONE_DTYPE:
            return "its weights are quantised, complex, sharded or of mixed dtypes"
        return None
