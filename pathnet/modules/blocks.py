"""Finding Linear, ReLU, Linear in a model, with or without Dropout before the second Linear."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from pathnet.dispatch import checks, inspection
from pathnet.kernels.contract import Weights

Named = Mapping[type[nn.Module] | str, Sequence[str]]
"""For a class of modules, or one module's name: the attributes that hold its block, in order."""

TORCH_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
HUGGING_FACE = {
    "T5DenseActDense": ("wi", "act", "dropout", "wo"),
    "T5DenseGatedActDense": ("wi_0", "act", "dropout", "wo"),
    "OPTDecoderLayer": ("fc1", "activation_fn", "fc2"),
}


class Block(NamedTuple):
    """Its parts are looked up at each use, since an adapter may have taken one's place."""

    owner: nn.Module
    names: tuple[str, ...]

    @property
    def parts(self) -> list[Any]:
        return [getattr(self.owner, name, None) for name in self.names]

    @property
    def weights(self) -> Weights:
        first, *_, last = self.parts
        return Weights(first.weight, first.bias, last.weight, last.bias)

    @property
    def dropout(self) -> float:
        return sum(p.p for p in self.parts if isinstance(p, nn.Dropout) and p.training)

    def why_no_block(self) -> str | None:
        """Why these parts are not the plain network that their weights make."""
        first, *middle, last = self.parts
        if "Gated" in type(self.owner).__name__:
            return "it is gated"
        for name, part in ((self.names[0], first), (self.names[-1], last)):
            if type(part) is not nn.Linear or not isinstance(part.weight, nn.Parameter):
                return f"{name} is a {type(part).__name__}, and no plain Linear"
        kinds = [nn.ReLU if part in (F.relu, torch.relu) else type(part) for part in middle]
        if kinds not in ([], [nn.ReLU], [nn.ReLU, nn.Dropout], [nn.Dropout, nn.ReLU]):
            found = (getattr(part, "__name__", type(part).__name__) for part in middle)
            return f"it has {', '.join(found)} between its Linears, and no plain ReLU"
        if first.weight.shape[0] != last.weight.shape[-1]:
            return f"{self.names[0]} and {self.names[-1]} differ in width"
        return None

    def why_not_now(self) -> str | None:
        """Why a call must run the original code."""
        if reason := self.why_no_block():
            return reason
        for name, part in zip(self.names, self.parts, strict=True):
            if isinstance(part, nn.Module) and (
                inspection.has_hooks(part) or "forward" in part.__dict__
            ):
                return f"{name} has a hook"
        weights = self.weights
        if (
            not checks.are_plain(*weights)
            or weights.hidden_weight.dtype != weights.output_weight.dtype
        ):
            return "its weights are quantised, sharded or of mixed dtypes"
        return None


def runs_in(sequential: nn.Sequential) -> Iterator[Block]:
    """From each Linear to the next, where one or two modules lie between. No two overlap."""
    names, modules, start = list(sequential._modules), list(sequential._modules.values()), 0
    while start < len(names):
        ends = [
            end
            for end in (start + 2, start + 3)
            if end < len(names) and isinstance(modules[end], nn.Linear)
        ]
        if isinstance(modules[start], nn.Linear) and ends:
            block = Block(sequential, tuple(names[start : ends[0] + 1]))
            yield block
            start = ends[0] + (block.why_no_block() is None)
        else:
            start += 1


def blocks_in(model: nn.Module, named: Named) -> Iterator[tuple[str, Block]]:
    """Each candidate, under the name of its first Linear."""
    unused = set(named)
    for name, module in model.named_modules():
        keys = [
            key
            for key in named
            if (key == name if isinstance(key, str) else isinstance(module, key))
        ]
        unused -= set(keys)
        for block in [_named_block(module, named[keys[0]])] if keys else _known_blocks(module):
            yield f"{name}.{block.names[0]}".lstrip("."), block
    if unused:
        raise ValueError(f"blocks names {unused.pop()!r}, which is not in the model")


def _named_block(module: nn.Module, names: Sequence[str]) -> Block:
    if (
        isinstance(names, str)
        or not 2 <= len(names) <= 4
        or not all(hasattr(module, n) for n in names)
    ):
        raise ValueError(
            f"blocks gives {names!r} for {type(module).__name__}; expected its attributes for the "
            "first Linear, the ReLU and the Dropout if it holds them, and the second Linear"
        )
    return Block(module, tuple(names))


def _known_blocks(module: nn.Module) -> list[Block]:
    if (fused := getattr(module.__dict__.get("forward"), "named_block", None)) is not None:
        return [fused]
    if isinstance(module, nn.Sequential):
        return list(runs_in(module))
    if isinstance(module, TORCH_LAYERS):
        return [Block(module, ("linear1", "activation", "dropout", "linear2"))]
    for kind in type(module).__mro__:
        if kind.__name__ in HUGGING_FACE and kind.__module__.startswith("transformers."):
            return [Block(module, HUGGING_FACE[kind.__name__])]
    return []
