"""Replacing a model's blocks by `TwoLayerReLU` layers."""

import warnings
from dataclasses import dataclass
from typing import Any

from torch import nn

from pathnet.dispatch.checks import order_of
from pathnet.dispatch.inspection import has_own_forward, why_not_replaceable
from pathnet.dispatch.sequentials import rename_keys, why_not_convertible
from pathnet.functional import NormName
from pathnet.kernels.contract import Weights
from pathnet.layer import TwoLayerReLU
from pathnet.modules.adapters import is_fused
from pathnet.modules.blocks import check_model
from pathnet.modules.finding import has_known_code


@dataclass
class _OldKeys:
    """A load hook that maps a block's old keys to its layer's. A class, so that it pickles."""

    names: dict[str, str]

    def __call__(self, _: nn.Module, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        rename_keys(state_dict, prefix, self.names)


def convert(model: nn.Module, *, norm: NormName = "l1") -> nn.Module:
    """Replace each Linear, ReLU, Linear in a model's Sequentials by a `TwoLayerReLU`.

    The layers share the Linears' parameters, and the model's earlier state dicts still load. Inside
    a longer Sequential, or a subclass of it, two `nn.Identity` keep the other modules' positions. A
    block that cannot be replaced exactly stays as it is. If none was replaced, a warning says why.

    Args:
        model: the model to change in place.
        norm: "l1" or "l2", the norm of the new layers.

    Returns:
        The model, or a new layer if the model is such a block itself. So always use the result.

    Raises:
        TypeError: if `model` is not an `nn.Module`.
        ValueError: if `norm` is unknown.

    Example:
        >>> model = nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.ReLU(), nn.Linear(9, 2))
        >>> [type(module).__name__ for module in convert(model)]
        ['Flatten', 'TwoLayerReLU', 'Identity', 'Identity']
    """
    check_model(model)
    order_of(norm)
    conversion = _Conversion(norm)
    result = conversion.visit(model)
    if not conversion.replaced:
        found = conversion.obstacles or [
            "no Sequential holds Linear, ReLU, Linear in a row; pathnet.fuse finds other blocks"
        ]
        warnings.warn(f"convert replaced nothing: {'; '.join(dict.fromkeys(found))}", stacklevel=2)
    return result


def _own_attribute(module: nn.Module) -> str | None:
    known = {"training", "forward", *getattr(module, "__constants__", ())}
    extra = [name for name in vars(module) if name not in known and not name.startswith("_")]
    return f"{type(module).__name__} has the attribute {extra[0]}" if extra else None


class _Conversion:
    def __init__(self, norm: NormName) -> None:
        self.norm = norm
        self.done: dict[int, tuple[nn.Module, nn.Module]] = {}
        self.obstacles: list[str] = []
        self.replaced = 0

    def visit(self, module: nn.Module) -> nn.Module:
        """Return the module or its replacement. A shared one gets the same answer each time."""
        if id(module) not in self.done:
            self.done[id(module)] = module, module
            self.done[id(module)] = module, self._convert(module)
        return self.done[id(module)][1]

    def _convert(self, module: nn.Module) -> nn.Module:
        if isinstance(module, nn.Sequential) and is_fused(module):
            self.obstacles.append("a Sequential is fused; call pathnet.unfuse(model) first")
        elif isinstance(module, nn.Sequential) and (
            has_own_forward(module, nn.Sequential) or not has_known_code(type(module))
        ):
            self.obstacles.append(f"{type(module).__name__} has a forward of its own")
        elif isinstance(module, nn.Sequential):
            whole = type(module) is nn.Sequential and list(module._modules) == ["0", "1", "2"]
            bare = not why_not_replaceable(module, nn.Sequential) and not _own_attribute(module)
            if whole and bare and (layer := self._layer_of(list(module))):
                return layer.train(module.training)
            self._convert_runs(module)
        # Not named_children(), which lists a shared module only once.
        for name, child in list(module._modules.items()):
            if child is not None and (new := self.visit(child)) is not child:
                module._modules[name] = new
        return module

    def _layer_of(self, block: list[Any]) -> TwoLayerReLU | None:
        if not (isinstance(block[0], nn.Linear) and isinstance(block[2], nn.Linear)):
            return None
        reason = why_not_convertible(block)
        if reason := reason or next(filter(None, map(_own_attribute, block)), None):
            self.obstacles.append(reason)
            return None
        self.replaced += 1
        layer = TwoLayerReLU.from_sequential(nn.Sequential(*block))
        layer.norm = self.norm
        return layer

    def _convert_runs(self, sequential: nn.Sequential) -> None:
        modules, names = sequential._modules, list(sequential._modules)
        for first, middle, last in zip(names, names[1:], names[2:], strict=False):
            if (layer := self._layer_of([modules[first], modules[middle], modules[last]])) is None:
                continue
            for name, new in ((first, layer), (middle, nn.Identity()), (last, nn.Identity())):
                modules[name] = new.train(sequential.training)
            old = [f"{name}.{key}" for name in (first, last) for key in ("weight", "bias")]
            keys = dict(zip(old, (f"{first}.{field}" for field in Weights._fields), strict=True))
            sequential.register_load_state_dict_pre_hook(_OldKeys(keys))
