"""`fuse` and `unfuse`, and the report of what was fused."""

import inspect
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from pathnet.dispatch import checks, inspection
from pathnet.functional import NormName
from pathnet.modules import adapters, finding, rewriting
from pathnet.modules.adapters import Mark, mark_of
from pathnet.modules.blocks import DROPOUT, RELU, Block, check_model, role_of
from pathnet.modules.finding import Named

_IN_NO_BLOCK = "in no block, so not in total_path_norm"
_HOW_TO_NAME = (
    "If a module computes exactly second(relu(first(x))), with no scale or other step in between, "
    'blocks={its class: ("first", "second")} adds those Linears to total_path_norm.'
)


@dataclass
class FuseReport:
    """What `fuse` did with each of a model's Linears. Print it for a summary.

    Attributes:
        fused: the name of the first Linear of each block that was fused.
        skipped: a reason for each block that was not fused, under its first Linear's name, and for
            each Linear that is in no block. `total_path_norm` leaves the latter out.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 8), nn.Linear(8, 2))
        >>> report = fuse(model)
        >>> report.fused, report.skipped
        (['0'], {'3': 'in no block, so not in total_path_norm'})
    """

    fused: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"fused    {name}" for name in self.fused]
        lines += [f"skipped  {name}: {reason}" for name, reason in self.skipped.items()]
        if any(reason.startswith(_IN_NO_BLOCK) for reason in self.skipped.values()):
            lines.append(_HOW_TO_NAME)
        return "\n".join(lines) or "the model has no Linear"


def fuse(model: nn.Module, *, blocks: Named | None = None, norm: NormName = "l1") -> FuseReport:
    """Run a model's Linear, ReLU, Linear blocks on the fused kernels, in place.

    It knows Sequentials, PyTorch's transformer layers, and Hugging Face's T5 and OPT. In any other
    module it finds blocks in the source of `forward`. The model keeps its modules, parameters and
    state-dict keys, and each block's owner becomes an instance of a subclass of its class. A block
    runs its original code whenever a part of it has a hook, a patch, an adapter or quantised
    weights.

    Args:
        model: the model to change.
        blocks: further blocks, as {module class or module name: attribute names}. The attributes
            are the first Linear, the ReLU and the Dropout if the module holds them, and the second
            Linear. A named block counts in `total_path_norm` as exactly Linear, ReLU, Linear. It is
            fused only if its source shows that.
        norm: "l1" or "l2", the norm of the model's blocks in `total_path_norm`.

    Returns:
        A report of the fused blocks and of every other Linear. If none was fused, it also warns.

    Raises:
        TypeError: if `model` is not an `nn.Module`.
        ValueError: if `norm` is unknown, or `blocks` names something that the model lacks.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))
        >>> fuse(model).fused
        ['0']
    """
    check_model(model)
    checks.order_of(norm)
    report, in_blocks = FuseReport(), set()
    notes: dict[str, str] = {}
    for prefix, module, named in list(finding.named_modules(model, blocks or {})):
        named = named or mark_of(module).named
        candidates = finding.blocks_of(module, named)
        found = [block for block in candidates if not block.why_no_relu()]
        if candidates or mark_of(module).norm or module is model:
            names, roles = tuple(block.names for block in found), finding.roles_in(module, named)
            module.__dict__["_pathnet"] = Mark(norm, names, named, roles)
        for block in found:
            in_blocks |= {id(block.parts[0]), id(block.parts[-1])}
            if reason := _why_skipped(block, named) or _fuse_owner(block):
                report.skipped[prefix + block.names[0]] = reason
            else:
                report.fused.append(prefix + block.names[0])
        notes |= _notes(module, prefix, candidates)
    for name, linear in _linears(model):
        if id(linear) not in in_blocks:
            note = notes.get(name)
            report.skipped[name] = f"{_IN_NO_BLOCK}: {note}" if note else _IN_NO_BLOCK
    if not report.fused:
        summary = str(report).splitlines()[0]
        warnings.warn(
            f"fuse changed nothing: {summary}. Print the returned report to see each Linear's "
            "reason, and how to name a block with blocks=.",
            stacklevel=2,
        )
    return report


def _why_skipped(block: Block, named: tuple[str, ...] | None) -> str | None:
    owner, cls = block.owner, type(block.owner)
    method = finding.block_method(cls)
    if block.skip_reason:
        return f"it counts in the norm, but runs its own code: {block.skip_reason}"
    if reason := block.why_not_fusable():
        return reason
    if inspection.is_patched(owner, method) and not adapters.is_fused(owner):
        return f"{cls.__name__}'s {method} has been replaced"
    if not finding.has_known_code(cls) and finding.rewrite_of(owner, named).reads_class:
        return f"{cls.__name__}'s {method} uses the module's class, which fusing would change"
    return None


def _fuse_owner(block: Block) -> str | None:
    """Fuse the block's owner, or return why its class does not allow that."""
    try:
        adapters.fuse_module(block.owner)
    except Exception as error:  # from the class's __init_subclass__ or metaclass
        return f"{type(block.owner).__name__} cannot be subclassed: {error}"
    return None


def _notes(module: nn.Module, prefix: str, candidates: list[Block]) -> dict[str, str]:
    """Return what is known of why some of the module's Linears are in no block, by their names."""
    if candidates:
        return {prefix + block.names[0]: block.why_no_relu() or "" for block in candidates}
    roles = finding.roles_in(module)
    if not roles:
        return {}
    method = finding.original_method(type(module), finding.block_method(type(module)))
    note = rewriting.rewrite(method, roles).skip_reason
    # Code is suggested only for a block that the source shows, under a decorator.
    match rewriting.rewrite(inspect.unwrap(method), roles).blocks:
        case [names]:
            named = {prefix[:-1]: tuple(name for name in names if name not in (RELU, DROPOUT))}
            return {prefix + names[0]: f"{note}; if it is a block, name it with blocks={named}"}
    return {prefix + name: note for name, role in roles if role == "linear"}


def _linears(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the model's Linears by name, apart from those inside an adapter such as LoRA."""
    inner: set[int] = set()
    for name, module in model.named_modules():
        # A whole MLP may have `in_features` too, but then it has no weight.
        is_linear = isinstance(module, nn.Linear) or (
            role_of(module) == "linear" and hasattr(module, "weight")
        )
        if is_linear and id(module) not in inner:
            inner.update(map(id, module.modules()))
            yield name, module


def unfuse(model: nn.Module) -> nn.Module:
    """Undo `fuse`, in place.

    Args:
        model: a model that was given to `fuse`, or that holds one. Any other stays as it is.

    Returns:
        The same model, whose modules have their own classes again.

    Raises:
        TypeError: if `model` is not an `nn.Module`.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))
        >>> report = fuse(model)
        >>> type(unfuse(model)) is nn.Sequential
        True
    """
    check_model(model)
    for module in model.modules():
        adapters.unfuse_module(module)
    return model


class _InSequential(adapters.StoredMethod):
    """This class and the next three are named in the pickles of release 0.2, which had no mark."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "fused" in state:
            named = state["names"] if type(self) is _Anywhere else None
            state["owner"].__dict__["_pathnet"] = Mark("l1", tuple(state["fused"]), named)
        method = "_ff_block" if type(self) is _InTransformerLayer else "forward"
        super().__setstate__({"owner": state["owner"], "method": method})


class _WholeModule(_InSequential): ...


class _InTransformerLayer(_InSequential): ...


class _Anywhere(_InSequential): ...
