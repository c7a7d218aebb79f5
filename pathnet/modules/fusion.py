"""Speeding up a model in place. Each block's owner gets a method; nothing else changes."""

import itertools
import warnings
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from pathnet.dispatch import checks, inspection
from pathnet.functional import NormName
from pathnet.modules import adapters, finding
from pathnet.modules.adapters import Adapter, InProvedCode, Mark, adapters_for, is_adapted, mark_of
from pathnet.modules.blocks import Block
from pathnet.modules.finding import Named


@dataclass
class FuseReport:
    """The blocks that were fused, and why each other was not, by their first Linears' names."""

    fused: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"fused    {name}" for name in self.fused]
        lines += [f"skipped  {name}: {reason}" for name, reason in self.skipped.items()]
        return "\n".join(lines) or 'no block was found; name one with blocks={Net: ("up", "down")}'


def fuse(model: nn.Module, *, blocks: Named | None = None, norm: NormName = "l1") -> FuseReport:
    """Run a model's Linear, ReLU, Linear blocks on the fused kernels, in place.

    Its modules, parameters and state-dict keys stay. It knows Sequentials, PyTorch's transformer
    layers, and Hugging Face's T5 and OPT. In any other module it fuses what the source of the
    forward proves to be a block. A block runs its original code whenever one of its parts has a
    hook, an adapter or quantised weights.

    Args:
        blocks: further ones, as {class or module name: attribute names}. The names are those of the
            first Linear, of the ReLU and the Dropout if they are attributes, and of the second.
            They count in `total_path_norm`, and are fused if they can be proved.
        norm: "l1" or "l2", for these blocks in `total_path_norm`.

    >>> model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))
    >>> fuse(model).fused
    ['0']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse takes an nn.Module, not a {type(model).__name__}")
    checks.order_of(norm)
    report = FuseReport()
    for prefix, module, named in list(finding.named_modules(model, blocks or {})):
        named = named or mark_of(module).named
        found = finding.blocks_of(module, named)
        if found or mark_of(module).norm or module is model:
            names = tuple(block.names for block in found if not block.why_no_relu())
            module.__dict__["_pathnet"] = Mark(norm, names, named)
        for block in found:
            if reason := _why_not(block):
                report.skipped[prefix + block.names[0]] = reason
            else:
                _adapt(module)
                report.fused.append(prefix + block.names[0])
        if not found:
            report.skipped |= {prefix + name: hint for name, hint in _hints(module).items()}
    if not report.fused:
        warnings.warn(f"fuse changed nothing: {report}", stacklevel=2)
    return report


def _why_not(block: Block) -> str | None:
    owner, method = block.owner, finding.method_of(block.owner)
    if reason := block.why_not_now():
        return reason
    if block.doubt:
        return f"it counts in the norm, but runs its own code: {block.doubt}"
    if inspection.is_patched(owner, method) and not is_adapted(owner):
        return f"{type(owner).__name__}'s {method} has been replaced"
    return None


def _adapt(module: nn.Module) -> None:
    for method, kind in adapters_for(module).items():
        if not inspection.is_patched(module, method):
            module.__dict__[method] = kind(module, method)


def _hints(module: nn.Module) -> dict[str, str]:
    """For Linears that look like a block, in code that does not prove it."""
    if isinstance(module, nn.Sequential) and not finding.has_known_code(module):
        pairs = [block.names for block in finding.runs_in(module) if not block.why_no_relu()]
        doubt = f"{type(module).__name__} has a forward of its own"
    else:
        roles = dict(finding.roles_in(module))
        linears = [name for name, _ in module.named_children() if roles.get(name) == "linear"]
        pairs = [
            (first, last)
            for first, last in itertools.pairwise(linears)
            if getattr(module, first).out_features == getattr(module, last).in_features
        ]
        doubt = finding.proof_for(module).doubt
    kind = type(module).__name__
    return {
        names[0]: f"{doubt}; if it is a block, name it with blocks={{{kind}: {names}}}"
        for names in pairs
    }


def unfuse(model: nn.Module) -> nn.Module:
    """Undo `fuse`, in place, and return the model."""
    for module in model.modules():
        for name, value in list(module.__dict__.items()):
            if isinstance(value, Adapter) and name != value.method:
                module.__dict__[name] = value.__wrapped__
            elif isinstance(value, Adapter) or name in ("_pathnet", *adapters.REFUSED):
                del module.__dict__[name]
    return model


class _InSequential(Adapter):
    """This and the next three are named in older pickles. Each turns into today's adapter."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        owner, named = state["owner"], state["names"] if type(self) is _Anywhere else None
        owner.__dict__["_pathnet"] = Mark("l1", tuple(state["fused"]), named)
        Adapter.__init__(
            self, owner, "_ff_block" if type(self) is _InTransformerLayer else "forward"
        )
        self.__class__ = adapters_for(owner).get(self.method, InProvedCode)  # type: ignore[assignment]


class _WholeModule(_InSequential): ...


class _InTransformerLayer(_InSequential): ...


class _Anywhere(_InSequential): ...
