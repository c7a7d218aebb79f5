"""Linear, ReLU, Linear, with or without dropout: what such a block is, and how it runs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pathnet import functional
from pathnet.dispatch import checks, inspection
from pathnet.kernels import internals
from pathnet.kernels.contract import Weights
from pathnet.layer import TwoLayerReLU

RELU, DROPOUT = "relu()", "dropout()"
"""Among the names of a block's parts, these stand for calls of the functions."""

MIDDLES = (["relu"], ["relu", "dropout"], ["dropout", "relu"])

_FUNCTIONS = {RELU: torch.relu, DROPOUT: F.dropout}
_ONE_DTYPE = [{dtype} for dtype in checks.FLOAT_DTYPES]


def role_of(part: object) -> str | None:
    """An adapter, or a quantised Linear, is a "linear" too."""
    if type(part) is nn.ReLU or part is F.relu or part is torch.relu:
        return "relu"
    if type(part) is nn.Dropout or part is F.dropout:
        return "dropout"
    is_linear = isinstance(part, nn.Linear) or (
        not isinstance(part, TwoLayerReLU)
        and hasattr(part, "in_features")
        and hasattr(part, "out_features")
    )
    return "linear" if is_linear else None


def kind_of(kind: type) -> str:
    """A class's package and name, which identify it with no import."""
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


class Block:
    """Some of a module's attributes, as they are now. Make it afresh for each use.

    Attributes:
        doubt: why its owner's code is not known to call these parts in a row.
    """

    def __init__(self, owner: nn.Module, names: tuple[str, ...], doubt: str | None = None) -> None:
        self.owner, self.names, self.doubt = owner, names, doubt
        self.parts: list[Any] = [_FUNCTIONS.get(n) or getattr(owner, n, None) for n in names]

    def __call__(self, x: Any, rate: float = 0.0) -> Any:
        """What calling the parts in a row gives. `rate` is for a part that is `F.dropout`."""
        if (call := self.as_layer(x, rate)) is not None:
            return functional.evaluate(x, call[0], 0, call[1])[0]
        for part in self.parts:
            x = F.dropout(x, rate) if part is F.dropout else part(x)
        return x

    def as_layer(self, x: Any, rate: float = 0.0) -> tuple[Weights, float] | None:
        """The weights and the dropout of a layer that can take this call."""
        if not isinstance(x, Tensor) or x.is_nested or not checks.are_plain(x):
            return None
        is_traced = not torch.compiler.is_compiling() and internals.is_transformed()
        if is_traced or internals.is_exporting():
            return None
        if inspection.has_global_hooks() or self.why_not_now():
            return None
        rate += sum([part.p for part in self.parts if type(part) is nn.Dropout and part.training])
        return self._weights(), rate

    def _weights(self) -> Weights:
        first, last = self.parts[0]._parameters, self.parts[-1]._parameters
        return Weights(first["weight"], first["bias"], last["weight"], last["bias"])

    def why_no_relu(self) -> str | None:
        if self.names[0] == "wi_0" and "Gated" in type(self.owner).__name__:
            return "it is gated"
        roles = [role_of(part) for part in self.parts[1:-1]]
        if roles in MIDDLES or (self.doubt and roles in ([], ["dropout"])):
            return None
        found = (getattr(part, "__name__", type(part).__name__) for part in self.parts[1:-1])
        return f"it has {', '.join(found)} between its Linears, and no plain ReLU"

    def why_not_plain(self) -> str | None:
        """Why these parts are not the network that their parameters make."""
        if reason := self.why_no_relu():
            return reason
        for name, part in ((self.names[0], self.parts[0]), (self.names[-1], self.parts[-1])):
            if type(part) is not nn.Linear:
                return f"{name} is a {kind_of(type(part))}, and no plain Linear"
            if "weight" not in part._parameters or "bias" not in part._parameters:
                return f"{name} has a weight that is no parameter"
        weights = self._weights()
        if weights.hidden_weight.shape[0] != weights.output_weight.shape[-1]:
            return f"{self.names[0]} and {self.names[-1]} differ in width"
        return None

    def why_not_now(self) -> str | None:
        """Why a call must run the original code."""
        if reason := self.why_not_plain():
            return reason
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
