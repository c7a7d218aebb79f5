"""What `fuse` leaves on a module: a mark, and a method for each kind of code that it knows."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pathnet import functional
from pathnet.dispatch import planning
from pathnet.functional import NormName
from pathnet.kernels.contract import Plan
from pathnet.modules import finding
from pathnet.modules.blocks import DROPOUT, Block
from pathnet.modules.finding import KNOWN, OPT, T5, TORCH_PARTS

REFUSED = ("__prepare_scriptable__", "_replicate_for_data_parallel")
"""The methods that TorchScript and `nn.DataParallel` call on each module before they copy it."""


class Mark(NamedTuple):
    """The attribute `_pathnet` of a model that was given to `fuse`, and of each block's owner."""

    norm: NormName | None = None
    blocks: tuple[tuple[str, ...], ...] = ()  # those that it had then
    named: tuple[str, ...] | None = None

    @staticmethod
    def plan_for(model: nn.Module, x: Tensor, compiled: bool) -> Plan:
        """That of the first fused block, for `pathnet.plan_for`."""
        for owner in filter(is_adapted, model.modules()):
            for block in finding.blocks_of(owner, mark_of(owner).named):
                if not block.why_no_relu():
                    return _plan_of(block, x, compiled)
        raise ValueError("the model has no fused block; the report of pathnet.fuse says why")


def mark_of(module: nn.Module) -> Mark:
    return module.__dict__.get("_pathnet", Mark())


def is_adapted(module: nn.Module) -> bool:
    """Accelerate keeps a method that it wraps under another name."""
    return any(isinstance(value, Adapter) for value in module.__dict__.values())


def _plan_of(block: Block, x: Tensor, compiled: bool) -> Plan:
    if compiled and {InOpt, InProvedCode} & {*adapters_for(block.owner).values()}:
        return Plan("reference", "formula", "torch.compile gets this block's own code")
    if DROPOUT in block.names:
        raise TypeError("plan_for cannot know the rate that a forward will give to F.dropout")
    if (call := block.as_layer(x)) is None:
        return Plan("reference", "formula", block.why_not_now() or "its modules must be called")
    if compiled:
        return Plan(*planning.traced_plan(x, call[0], 0, call[1]))
    return planning.eager_plan(x, call[0], 0, call[1])


class Adapter:
    """Stands in for a method of its owner, and is copied and pickled with it.

    A bound method among its owner's attributes would keep the weights until a full garbage
    collection. So this holds the attributes in place of the owner, and leaves them when that goes.
    """

    def __init__(self, owner: nn.Module, method: str) -> None:
        self.method, self._kind, self._attributes = method, type(owner), owner.__dict__
        attributes = owner.__dict__
        attributes.update(dict.fromkeys(REFUSED, _refuse))
        self._owner = weakref.ref(owner, lambda _: attributes.pop(method, None))

    @property
    def owner(self) -> Any:
        owner = self._owner()
        if owner is None:  # its method was kept for longer
            owner = object.__new__(self._kind)
            object.__setattr__(owner, "__dict__", self._attributes)
        return owner

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        owner = self.owner
        if "_pathnet" not in owner.__dict__:  # unfused, under another library's wrapper
            return getattr(type(owner), self.method)(owner, *arguments, **keywords)
        return self.run(owner, *arguments, **keywords)

    def run(self, owner: Any, /, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return {"owner": self.owner, "method": self.method}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Adapter.__init__(self, state["owner"], state["method"])

    @property
    def __wrapped__(self) -> Any:
        owner = self.owner
        return getattr(type(owner), self.method).__get__(owner)

    @property
    def __code__(self) -> Any:
        """For `torch.export`."""
        return self.__wrapped__.__code__


def _refuse() -> None:
    raise TypeError("TorchScript and DataParallel cannot copy a fused model; pathnet.unfuse it")


def _with(owner: nn.Module, **attributes: Any) -> Any:
    """The owner with some attributes replaced, for a known method that stores to none."""
    view = object.__new__(type(owner))
    view.__dict__.update(owner.__dict__, **attributes)
    return view


class InSequential(Adapter):
    def run(self, owner: nn.Sequential, /, input: Any) -> Any:
        starts, skipped = {block.names[0]: block for block in finding.runs_in(owner)}, 0
        for name, module in owner._modules.items():
            if skipped:
                skipped -= 1
            elif name in starts and (call := starts[name].as_layer(input)) is not None:
                input = functional.evaluate(input, call[0], 0, call[1])[0]
                skipped = len(starts[name].names) - 1
            else:
                input = module(input)
        return input


class InT5(Adapter):
    def run(self, owner: Any, /, hidden_states: Tensor) -> Tensor:
        if (call := Block(owner, KNOWN[T5]).as_layer(hidden_states)) is None:
            return type(owner).forward(owner, hidden_states)
        return functional.evaluate(hidden_states, call[0], 0, call[1])[0]


class InOpt(Adapter):
    """Its forward calls the three parts in a row, so the block can take the first one's place."""

    def run(self, owner: Any, /, *arguments: Any, **keywords: Any) -> Any:
        forward = type(owner).forward
        if not torch.compiler.is_compiling():
            block = Block(owner, KNOWN[OPT])
            owner = _with(owner, fc1=block, activation_fn=lambda y: y, fc2=lambda y: y)
        return forward(owner, *arguments, **keywords)


class InTorchLayer(Adapter):
    def run(self, owner: Any, /, x: Tensor) -> Tensor:
        y = Block(owner, TORCH_PARTS)(x)
        is_decoder = isinstance(owner, nn.TransformerDecoderLayer)
        return owner.dropout3(y) if is_decoder else owner.dropout2(y)


class AroundEncoderLayer(Adapter):
    """For inference PyTorch has an operator for the whole layer, which stays if no kernel runs."""

    def run(self, owner: Any, /, src: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        forward = type(owner).forward
        if not (owner.training or torch.compiler.is_compiling()):
            call = Block(owner, TORCH_PARTS).as_layer(src)
            if call and planning.eager_plan(src, call[0], 0).backend != "reference":
                owner = _with(owner, activation_relu_or_gelu=0)  # PyTorch's own switch
        return forward(owner, src, *arguments, **keywords)


class InProvedCode(Adapter):
    def run(self, owner: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_compiling() and self.method == finding.method_of(owner):
            proof = finding.proof_for(owner, owner._pathnet.named)
            if proof.blocks:
                return proof.function(owner, *arguments, **keywords, pathnet_block=Block)
        return getattr(type(owner), self.method)(owner, *arguments, **keywords)


def adapters_for(owner: nn.Module) -> dict[str, type[Adapter]]:
    """By the names of the methods that they stand in for."""
    if not finding.has_known_code(owner):
        return {finding.method_of(owner): InProvedCode}
    if isinstance(owner, nn.Sequential):
        return {"forward": InSequential}
    if type(owner).forward is nn.TransformerEncoderLayer.forward:
        return {"_ff_block": InTorchLayer, "forward": AroundEncoderLayer}
    if isinstance(owner, finding.TORCH_LAYERS):
        return {"_ff_block": InTorchLayer}
    return {"forward": InOpt if finding.known_kind(owner) == OPT else InT5}
