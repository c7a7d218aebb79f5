"""Whole models: converting their blocks, and adding up their path norms."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pathnet.kernels.contract import Weights
from pathnet.layer import TwoLayerReLU, rename_keys, why_not_fusable, why_not_plain


@dataclass
class _OldKeys:
    """A load hook that maps a block's old keys to its layer's. A class, so that it pickles."""

    names: dict[str, str]

    def __call__(self, _: nn.Module, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        rename_keys(state_dict, prefix, self.names)


def convert(model: nn.Module) -> nn.Module:
    """Replace each Linear, ReLU, Linear in a model's Sequentials by a `TwoLayerReLU`.

    The model is changed in place and returned; use the result, since the model may be such a block
    itself. Parameters are shared, and the model's earlier state dicts still load. Inside a longer
    Sequential, two `nn.Identity` keep the other modules' positions. Blocks with hooks or
    subclassed modules stay as they are.

    >>> model = convert(nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.ReLU(), nn.Linear(9, 2)))
    """
    return _convert(model, {})


def _convert(module: nn.Module, done: dict[nn.Module, nn.Module]) -> nn.Module:
    if module in done:
        return done[module]
    done[module] = module
    # Not named_children(), which lists a shared module only once.
    children = {name: child for name, child in module._modules.items() if child is not None}
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        whole = list(children) == ["0", "1", "2"] and not why_not_plain(module, nn.Sequential)
        if whole and not why_not_fusable(list(module)):
            done[module] = TwoLayerReLU.from_sequential(module)
            return done[module]
        _convert_runs(module, list(children))
    for name in children:
        module.register_module(name, _convert(module.get_submodule(name), done))
    return module


def _convert_runs(sequential: nn.Sequential, names: list[str]) -> None:
    for first, middle, last in zip(names, names[1:], names[2:], strict=False):
        block = [sequential.get_submodule(name) for name in (first, middle, last)]
        if why_not_fusable(block):
            continue
        layer = TwoLayerReLU.from_sequential(nn.Sequential(*block)).train(sequential.training)
        sequential.register_module(first, layer)
        sequential.register_module(middle, nn.Identity())
        sequential.register_module(last, nn.Identity())
        old = [f"{name}.{key}" for name in (first, last) for key in ("weight", "bias")]
        new = [f"{first}.{field}" for field in Weights._fields]
        sequential.register_load_state_dict_pre_hook(_OldKeys(dict(zip(old, new, strict=True))))


def total_path_norm(model: nn.Module) -> Tensor:
    """The sum of the path norms of a model's `TwoLayerReLU` layers, each counted once.

    >>> loss = F.cross_entropy(model(x), labels) + 1e-4 * total_path_norm(model)
    """
    norms = [layer.path_norm() for layer in model.modules() if isinstance(layer, TwoLayerReLU)]
    if not norms:
        raise ValueError("the model has no TwoLayerReLU; pass it through pathnet.convert first")
    return torch.stack([norm.to(norms[0].device) for norm in norms]).sum()
