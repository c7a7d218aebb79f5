"""A module's blocks: those that its class is known or proved to have, or one that a user names."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

import torch.nn.functional as F
from torch import nn

from pathnet.kernels import internals
from pathnet.modules import proofs
from pathnet.modules.blocks import Block, kind_of, role_of

Named = Mapping[type[nn.Module] | str, Sequence[str]]
"""For a class of modules, or one module's name: the attributes that hold its block, in order."""

TORCH_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
TORCH_PARTS = ("linear1", "activation", "dropout", "linear2")
T5, OPT = "transformers.T5DenseActDense", "transformers.OPTDecoderLayer"
KNOWN = {
    "torch.TransformerEncoderLayer": TORCH_PARTS,
    "torch.TransformerDecoderLayer": TORCH_PARTS,
    T5: ("wi", "act", "dropout", "wo"),
    "transformers.T5DenseGatedActDense": ("wi_0", "act", "dropout", "wo"),
    OPT: ("fc1", "activation_fn", "fc2"),
}


def known_kind(module: nn.Module) -> str | None:
    return next((kind for kind in map(kind_of, type(module).__mro__) if kind in KNOWN), None)


def method_of(module: nn.Module) -> str:
    """The name of the method that would hold its blocks."""
    if not isinstance(module, TORCH_LAYERS):
        return "forward"
    forward = type(module).forward
    is_own = forward not in [kind.forward for kind in TORCH_LAYERS]
    return "forward" if is_own and "linear1" in forward.__code__.co_names else "_ff_block"


def has_known_code(module: nn.Module) -> bool:
    """Whether that method is its library's own: no subclass's, and no other library's patch."""
    if isinstance(module, nn.Sequential):
        return type(module).forward is nn.Sequential.forward
    if (kind := known_kind(module)) is None:
        return False
    base = next(base for base in type(module).__mro__ if kind_of(base) == kind)
    method = getattr(type(module), method_of(module))
    home = getattr(method, "__globals__", {}).get("__name__", "")
    return method is getattr(base, method_of(module)) and home.split(".")[0] == kind.split(".")[0]


def runs_in(sequential: nn.Module) -> list[Block]:
    """From each Linear to the next, where one or two modules lie between. No two overlap."""
    names, start, runs = tuple(sequential._modules), 0, []
    linear = [role_of(module) == "linear" for module in sequential._modules.values()]
    while start < len(names):
        ends = [end for end in (start + 2, start + 3) if end < len(names) and linear[end]]
        if linear[start] and ends and not linear[start + 1]:
            runs.append(Block(sequential, names[start : ends[0] + 1]))
            start = ends[0] + (runs[-1].why_no_relu() is None)
        else:
            start += 1
    return runs


@internals.constant_when_compiled
def _words_in(kind: type, name: str) -> tuple[str, ...]:
    """A scripted module's class has no such method."""
    method = inspect.unwrap(getattr(kind, name, len))
    return method.__code__.co_names if isinstance(method, FunctionType) else ()


def roles_in(module: nn.Module, named: tuple[str, ...] | None = None) -> proofs.Roles:
    """Those of the attributes that its method mentions, if they can make a block."""
    words, roles = _words_in(type(module), method_of(module)), []
    for name in words:
        part = module._modules[name] if name in module._modules else module.__dict__.get(name)
        role = role_of(part) if callable(part) and part is not F.dropout else None
        if role and not (role == "linear" and named and name not in (named[0], named[-1])):
            roles.append((name, role))
    kinds = [role for _, role in roles]
    has_relu = "relu" in kinds or "relu" in words or "relu_" in words
    return tuple(roles) if has_relu and kinds.count("linear") > 1 else ()


def proof_for(module: nn.Module, named: tuple[str, ...] | None = None) -> proofs.Proof:
    return proofs.prove(type(module), method_of(module), roles_in(module, named))


@internals.constant_when_compiled
def _proved(kind: type, name: str, roles: proofs.Roles) -> tuple[Any, str]:
    proof = proofs.prove(kind, name, roles)
    return proof.blocks, proof.doubt


def blocks_of(module: nn.Module, named: tuple[str, ...] | None) -> list[Block]:
    """Its own candidates, and not its children's. A name confines them to that block."""
    if not module._modules:
        return []
    kind = known_kind(module)
    if has_known_code(module):
        known = [Block(module, KNOWN[kind])] if kind else runs_in(module)
        if not named or (named[0], named[-1]) in [(b.names[0], b.names[-1]) for b in known]:
            return known
    named = named or (KNOWN[kind] if kind else None)
    proved, doubt = _proved(type(module), method_of(module), roles_in(module, named))
    found = [Block(module, names) for names in proved]
    return [Block(module, named, doubt)] if named and not found else found


def named_modules(
    model: nn.Module, named: Named
) -> Iterator[tuple[str, nn.Module, tuple[str, ...] | None]]:
    """Each module with the prefix of its parts' names, and the block that `named` gives it."""
    unused = set(named)
    for name, module in model.named_modules():
        keys = [k for k in named if (k == name if isinstance(k, str) else isinstance(module, k))]
        unused -= set(keys)
        names = named[keys[0]] if keys else None
        if names is not None and (
            isinstance(names, str)
            or not 2 <= len(names) <= 4
            or not all(hasattr(module, part) for part in names)
        ):
            raise ValueError(
                f"blocks gives {names!r} for {type(module).__name__}; expected its attributes for "
                "the first Linear, the ReLU and the Dropout if it holds them, and the second Linear"
            )
        yield f"{name}.".lstrip("."), module, None if names is None else tuple(names)
    if unused:
        raise ValueError(f"blocks names {unused.pop()!r}, which is not in the model")
