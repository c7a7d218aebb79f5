"""Finding a module's blocks: from its class, from its source, or by the names that a user gives."""

import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

from torch import nn

from pathnet.kernels import internals
from pathnet.modules import rewriting
from pathnet.modules.blocks import MIDDLES, Block, class_name, role_of

Named = Mapping[type[nn.Module] | str, Sequence[str]]
"""For a class of modules, or one module's name: the attributes that hold its block, in order."""

UNFUSED_CLASS = "_pathnet_unfused_class"
"""The attribute of a subclass that `fuse` has made: a function that gives the original class."""

TORCH_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
TORCH_PARTS = ("linear1", "activation", "dropout", "linear2")
ENCODER_LAYER = "torch.TransformerEncoderLayer"
T5, OPT = "transformers.T5DenseActDense", "transformers.OPTDecoderLayer"
KNOWN = {
    ENCODER_LAYER: TORCH_PARTS,
    "torch.TransformerDecoderLayer": TORCH_PARTS,
    T5: ("wi", "act", "dropout", "wo"),
    "transformers.T5DenseGatedActDense": ("wi_0", "act", "dropout", "wo"),
    OPT: ("fc1", "activation_fn", "fc2"),
}


def original_method(cls: type, name: str) -> Any:
    """Return the method that the class would have without `fuse`, or None."""
    for base in cls.__mro__:
        if name in vars(base) and UNFUSED_CLASS not in vars(base):
            return vars(base)[name]
    return None


def is_library_method(cls: type, name: str, owner: str) -> bool:
    """Return whether a method is the one that `owner`, a `class_name`, was written with.

    A patch can copy a function's name and module, but not its globals.
    """
    method, (package, _, owner_name) = original_method(cls, name), owner.partition(".")
    return (
        isinstance(method, FunctionType)
        and method.__qualname__ == f"{owner_name}.{name}"
        and method.__globals__.get("__name__", "").startswith(f"{package}.")
    )


@internals.constant_when_compiled
def known_class(cls: type) -> str | None:
    """Return the key in `KNOWN` of the class, or of one of its bases."""
    return next((name for name in map(class_name, cls.__mro__) if name in KNOWN), None)


@internals.constant_when_compiled
def block_method(cls: type) -> str:
    """Return the name of the method that would call the class's blocks."""
    if not issubclass(cls, TORCH_LAYERS):
        return "forward"
    if is_library_method(cls, "forward", ENCODER_LAYER):  # whose fast path mentions linear1
        return "_ff_block"
    return "forward" if "linear1" in _names_in(original_method(cls, "forward")) else "_ff_block"


@internals.constant_when_compiled
def has_known_code(cls: type) -> bool:
    """Return whether that method is its library's own, and no override or patch."""
    if issubclass(cls, nn.Sequential):
        return all(is_library_method(cls, n, "torch.Sequential") for n in ("forward", "__iter__"))
    known = known_class(cls)
    return known is not None and is_library_method(cls, block_method(cls), known)


@internals.constant_when_compiled
def spans_of(roles: tuple[str | None, ...]) -> tuple[tuple[int, int, bool], ...]:
    """Return (start, stop, has_relu) for each two Linears with one or two modules between them."""
    return _cached_spans(roles)


@functools.lru_cache(256)
def _cached_spans(roles: tuple[str | None, ...]) -> tuple[tuple[int, int, bool], ...]:
    spans, start = [], 0
    while start < len(roles):
        ends = [end for end in (start + 2, start + 3) if roles[end : end + 1] == ("linear",)]
        if roles[start] == "linear" and ends and roles[start + 1] != "linear":
            has_relu = roles[start + 1 : ends[0]] in MIDDLES
            spans.append((start, ends[0] + 1, has_relu))
            start = ends[0] + 1 if has_relu else ends[0]  # no Linear is in two blocks
        else:
            start += 1
    return tuple(spans)


def _names_in(method: Any) -> tuple[str, ...]:
    """Return the globals and attributes that a method mentions, under its decorators."""
    if hasattr(method, "__wrapped__"):
        method = inspect.unwrap(method)
    return method.__code__.co_names if isinstance(method, FunctionType) else ()


@internals.constant_when_compiled
def _mentioned_by(cls: type) -> tuple[str, ...]:
    return _names_in(original_method(cls, block_method(cls)))


def roles_in(module: nn.Module, named: tuple[str, ...] | None = None) -> rewriting.Roles:
    """Return the roles of the attributes that `block_method` mentions, if they can form a block."""
    mentioned, roles = _mentioned_by(type(module)), []
    for name in mentioned:
        part = module._modules[name] if name in module._modules else module.__dict__.get(name)
        role = role_of(part) if callable(part) else None
        if role == "dropout" and not isinstance(part, nn.Module):
            continue
        if role and not (role == "linear" and named and name not in (named[0], named[-1])):
            roles.append((name, role))
    found = [role for _, role in roles]
    has_relu = "relu" in found or "relu" in mentioned or "relu_" in mentioned
    return tuple(roles) if has_relu and found.count("linear") > 1 else ()


def rewrite_of(module: nn.Module, named: tuple[str, ...] | None = None) -> rewriting.Rewrite:
    """Return the rewrite of the module's `block_method`."""
    method = original_method(type(module), block_method(type(module)))
    return rewriting.rewrite(method, roles_in(module, named))


@internals.constant_when_compiled
def _blocks_in_source(cls: type, roles: rewriting.Roles) -> tuple[Any, str]:
    found = rewriting.rewrite(original_method(cls, block_method(cls)), roles)
    return found.blocks, found.skip_reason


def blocks_of(module: nn.Module, named: tuple[str, ...] | None) -> list[Block]:
    """Return the module's own candidates for blocks, or only the one that `named` gives."""
    if not module._modules:
        return []
    cls = type(module)
    known = known_class(cls)
    if has_known_code(cls):
        names = tuple(module._modules)
        spans = spans_of(tuple([role_of(part) for part in module._modules.values()]))
        listed = [KNOWN[known]] if known else [names[start:stop] for start, stop, _ in spans]
        if not named or (named[0], named[-1]) in [(each[0], each[-1]) for each in listed]:
            return [Block(module, each) for each in listed]
    named = named or (KNOWN[known] if known else None)
    in_source, skip_reason = _blocks_in_source(cls, roles_in(module, named))
    if named and not in_source:
        return [Block(module, named, skip_reason)]
    return [Block(module, each) for each in in_source]


def named_modules(
    model: nn.Module, named: Named
) -> Iterator[tuple[str, nn.Module, tuple[str, ...] | None]]:
    """Yield each module with the prefix of its parts' names, and the block that `named` gives."""
    if not isinstance(named, Mapping) or not all(isinstance(key, type | str) for key in named):
        raise ValueError(
            f"blocks must map module classes or module names to attribute names, got {named!r}"
        )
    unused = set(named)
    for name, module in model.named_modules():
        keys = [k for k in named if (k == name if isinstance(k, str) else isinstance(module, k))]
        unused -= set(keys)
        names = named[keys[0]] if keys else None
        if names is not None and not _are_parts(module, names):
            raise ValueError(
                f"blocks gives {names!r} for {type(module).__name__}; expected its attributes for "
                "the first Linear, the ReLU and the Dropout if it holds them, and the second Linear"
            )
        yield f"{name}.".lstrip("."), module, None if names is None else tuple(names)
    if unused:
        raise ValueError(
            f"blocks names {unused.pop()!r}, which is not in the model; give a module's class, or "
            "its name in model.named_modules()"
        )


def _are_parts(module: nn.Module, names: Any) -> bool:
    if isinstance(names, str) or not hasattr(names, "__len__") or not 2 <= len(names) <= 4:
        return False
    return all(isinstance(name, str) and hasattr(module, name) for name in names)
