"""Speeding up a model in place. Each block's owner gets a forward; nothing else changes."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from pathnet import functional
from pathnet.dispatch import checks, inspection
from pathnet.kernels import internals
from pathnet.kernels.contract import Weights
from pathnet.modules import pending
from pathnet.modules.blocks import TORCH_LAYERS, Block, Named, blocks_in, runs_in


@dataclass
class FuseReport:
    """The blocks that were fused, and why each other was not, by their first Linears' names."""

    fused: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"fused    {name}" for name in self.fused]
        lines += [f"skipped  {name}: {reason}" for name, reason in self.skipped.items()]
        return "\n".join(lines) or "no block was found"


def _run(x: Tensor, weights: Weights, dropout: float) -> Tensor:
    if dropout:
        return functional.evaluate(x, weights, 0, dropout)[0]
    return functional.evaluate(x, weights, 0)[0]


def _may_run(block: Block, x: object = None) -> bool:
    plain = x is None or (isinstance(x, Tensor) and checks.are_plain(x) and not x.is_nested)
    exporting = torch.compiler._is_exporting_flag
    return plain and not exporting and not inspection.has_global_hooks() and not block.why_not_now()


class _Fusion:
    """Stands in for a method of its owner. A class, so that it is copied and pickled with it."""

    method = "forward"

    def __init__(self, block: Block) -> None:
        self.owner, self.names = block
        self.fused = [block.names]  # a Sequential may have several blocks

    def original(self, *arguments: Any, **keywords: Any) -> Any:
        return getattr(type(self.owner), self.method)(self.owner, *arguments, **keywords)

    @property
    def __wrapped__(self) -> Any:
        """For `inspect.signature`."""
        return getattr(type(self.owner), self.method).__get__(self.owner)

    @property
    def __code__(self) -> Any:
        """For `torch.export`."""
        return self.__wrapped__.__code__


class _InSequential(_Fusion):
    def __call__(self, input: Any) -> Any:
        assert isinstance(self.owner, nn.Sequential)
        starts, skipped = {block.names[0]: block for block in runs_in(self.owner)}, 0
        for name, module in self.owner._modules.items():
            if skipped:
                skipped -= 1
            elif (block := starts.get(name)) is not None and _may_run(block, input):
                input, skipped = _run(input, block.weights, block.dropout), len(block.names) - 1
            else:
                input = module(input)
        return input


class _WholeModule(_Fusion):
    def __call__(self, hidden_states: Tensor) -> Tensor:
        block = Block(self.owner, self.names)
        if not _may_run(block, hidden_states):
            return self.original(hidden_states)
        return self.after(_run(hidden_states, block.weights, block.dropout))

    def after(self, y: Tensor) -> Tensor:
        return y


class _InTransformerLayer(_WholeModule):
    method = "_ff_block"

    def after(self, y: Tensor) -> Tensor:
        is_decoder = isinstance(self.owner, nn.TransformerDecoderLayer)
        return self.owner.get_submodule("dropout3" if is_decoder else "dropout2")(y)


class _Anywhere(_Fusion):
    @property
    def named_block(self) -> Block:
        return Block(self.owner, self.names)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        block = self.named_block
        if torch.compiler.is_compiling() or internals.is_transformed() or not _may_run(block):
            return self.original(*arguments, **keywords)
        with pending.Deferring(block.weights, _run):
            result = self.original(*arguments, **keywords)
        return (
            pending.computed(result)
            if isinstance(result, pending.Pending | tuple | list)
            else result
        )


def _fusion_for(block: Block, is_named: bool) -> _Fusion | str:
    """What would run the block, or why nothing can."""
    owner, kind = block.owner, type(block.owner)
    fusion: _Fusion = _Anywhere(block)
    if isinstance(owner, nn.Sequential) and not is_named:
        if kind.forward is not nn.Sequential.forward:
            return f"{kind.__name__} has a forward of its own"
        fusion = _InSequential(block)
    elif isinstance(owner, TORCH_LAYERS):
        if kind._ff_block in [layer._ff_block for layer in TORCH_LAYERS]:  # type: ignore[attr-defined]
            fusion = _InTransformerLayer(block)
    elif kind.forward.__qualname__ == "T5DenseActDense.forward":
        fusion = _WholeModule(block)
    if not isinstance(owner.__dict__.get(fusion.method, fusion), _Fusion):
        return f"{kind.__name__}'s {fusion.method} has been replaced"
    return block.why_not_now() or fusion


def fuse(model: nn.Module, *, blocks: Named | None = None) -> FuseReport:
    """Run a model's Linear, ReLU, Linear blocks on the fused kernels, in place.

    Its modules, parameters and state-dict keys stay. It finds blocks, with or without Dropout, in
    Sequentials, in PyTorch's transformer layers, and in Hugging Face's T5 and OPT. A block runs its
    original code whenever one of its parts has a hook, an adapter or quantised weights.

    Args:
        blocks: further ones, as {class or module name: attribute names}. The names are those of the
            first Linear, of the ReLU and the Dropout if they are attributes, and of the second.

    >>> model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))
    >>> fuse(model).fused
    ['0']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse takes an nn.Module, not a {type(model).__name__}")
    report, named = FuseReport(), blocks or {}
    known = dict(blocks_in(model, {}))
    for name, block in list(blocks_in(model, named)):
        fusion = _fusion_for(block, known.get(name) != block)
        if isinstance(fusion, str):
            report.skipped[name] = fusion
        else:
            fusion = block.owner.__dict__.setdefault(fusion.method, fusion)
            fusion.fused += [block.names] * (block.names not in fusion.fused)
            report.fused.append(name)
    if not report.fused:
        warnings.warn(f"fuse changed nothing: {report}", stacklevel=2)
    return report


def _fusions(model: nn.Module) -> Iterator[tuple[nn.Module, str, _Fusion]]:
    """Accelerate keeps a forward that it wraps as `_old_forward`."""
    for module in model.modules():
        for name in ("forward", "_old_forward", "_ff_block"):
            if isinstance(fusion := module.__dict__.get(name), _Fusion):
                yield module, name, fusion


def unfuse(model: nn.Module) -> nn.Module:
    """Undo `fuse`, in place, and return the model."""
    for module, name, fusion in list(_fusions(model)):
        if name == fusion.method:
            del module.__dict__[name]
        else:
            module.__dict__[name] = fusion.__wrapped__
    return model


def fused_blocks(model: nn.Module) -> Iterator[Block]:
    """With any that an adapter has changed since."""
    return (Block(own.owner, names) for _, _, own in _fusions(model) for names in own.fused)
