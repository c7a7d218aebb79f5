"""The sum over all paths of a deeper ReLU network.

The model runs once on a sample. Beside each tensor's memory lies, for each element, the sum over
the paths that end there, so views and in-place writes need no rules. An operation that has no
rule in `path_rules.py` is refused.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pathnet.dispatch import checks
from pathnet.kernels import internals
from pathnet.layer import TwoLayerReLU
from pathnet.modules import path_rules
from pathnet.modules.path_rules import BRANCH, CONSTANT, INPUT, Sums, Undefined


class _Memory(NamedTuple):
    """What is known of one storage."""

    source: int
    sums: Sums | Undefined  # the latter, for a branch that no rule covers, may never be needed


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in internals.leaves(tree) if isinstance(leaf, Tensor)]


def _key(value: Any) -> Any:
    is_dense = isinstance(value, Tensor) and value.layout is torch.strided
    return value.untyped_storage() if is_dense else None


class _Follower(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.differentiable = device, torch.is_grad_enabled()
        self.memory: dict[Any, _Memory] = {}
        self.busy = False

    def source(self, *values: Any) -> int:
        keys = [key for key in map(_key, internals.leaves(values)) if key in self.memory]
        return max([CONSTANT, *(self.memory[key].source for key in keys)])

    def size(self, constant: Any) -> Tensor:
        """As a weight."""
        if self.source(constant) == INPUT:
            raise Undefined("a product of two activations")
        return torch.as_tensor(constant, dtype=torch.float64, device=self.device).clone().abs()

    def sums(self, value: Any) -> Sums:
        """A constant starts paths, as a bias does."""
        if (known := self.memory.get(_key(value))) is None:
            return Sums(self.size(value)).map(lambda values: values)
        if isinstance(known.sums, Undefined):
            raise known.sums
        layout = value.shape, value.stride(), value.storage_offset()
        return Sums(known.sums.values.as_strided(*layout), known.sums.exponent)

    def whole(self, tensor: Tensor) -> Sums:
        """Those of all its storage."""
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        base = tensor if tensor._base is None else tensor._base
        return self.sums(base.as_strided((count,), (1,), 0))

    def write(self, tensor: Tensor, source: int, sums: Sums, rest: Sums | None) -> None:
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        places = torch.arange(count, device=self.device)
        places = places.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        rest = rest or Sums(sums.values.new_zeros(count), sums.exponent)
        placed = path_rules.joined(lambda v: v[0].index_put((places,), v[1]), [rest, sums])
        self.memory[_key(tensor)] = _Memory(source, placed)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Meanwhile, no operation is the model's."""
        self.busy = True
        try:
            yield
        finally:
            self.busy = False

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if self.busy:
            return function(*arguments, **(keywords or {}))
        with self.working():
            return self._follow(function, arguments, keywords or {})

    def _follow(self, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        if function in path_rules.BLIND and self.source(arguments[1:], keywords) != INPUT:
            return function(*arguments, **keywords)
        if function in path_rules.EMPTY:  # where no path starts
            return function(*arguments, **keywords).detach().zero_()
        if function in path_rules.DROPOUTS:
            p, training, inplace = (*arguments[1:], *keywords.values(), False)[:3]
            is_new = p and training and not inplace  # or a later write would reach the input
            return self._follow(Tensor.clone, arguments[:1], {}) if is_new else arguments[0]
        given = _tensors((arguments, keywords))
        source, rest = self.source(given[0] if function in path_rules.LIKE else given), None
        if source == CONSTANT and function not in path_rules.LAYERS:
            return function(*arguments, **keywords)  # a new constant, which counts by its value
        sums: Sums | Undefined
        writes = path_rules.writes(function, keywords)
        try:
            with torch.set_grad_enabled(self.differentiable):
                sums = path_rules.apply(self, function, arguments, keywords)
                rest = self.whole(arguments[0]) if writes else None
        except Undefined as error:
            if source == INPUT:
                raise
            sums = error
        result = function(*arguments, **keywords)
        source, old = max(source, BRANCH), set(map(_key, given))
        written = _tensors(keywords.get("out", arguments[:1])) if writes else []
        for tensor in written or [t for t in _tensors(result) if _key(t) not in old]:
            if isinstance(sums, Sums) and _key(tensor) is not None and tensor.is_floating_point():
                with torch.set_grad_enabled(self.differentiable):
                    self.write(tensor, source, sums, rest)
            elif source == INPUT:
                raise Undefined(f"{path_rules.name_of(function)} to {tensor.dtype}")
            else:
                reason = sums if isinstance(sums, Undefined) else Undefined("a cast to integers")
                self.memory[_key(tensor)] = _Memory(source, reason)
        return result


class _Unseen(internals.DispatchMode):
    """Notes random draws, and operations that pass Python by. TorchScript would lose an error."""

    def __init__(self, follower: _Follower) -> None:
        super().__init__()
        self.follower = follower
        self.names: list[str] = []

    def __torch_dispatch__(
        self, function: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if torch.Tag.nondeterministic_seeded in function.tags:
            self.names.append(f"{function}, which is random; call eval()")
        if self.follower.busy:
            return function(*arguments, **(keywords or {}))
        with self.follower.working():
            if not function.is_view and self.follower.source(arguments, keywords) > CONSTANT:
                self.names.append(f"{function}, called from compiled code")
            return function(*arguments, **(keywords or {}))


def network_path_norm(model: nn.Module, example: Tensor, *, log: bool = False) -> Tensor:
    """The sum over all paths, from an input or a bias to an output, of the product of |weights|.

    It is differentiable, in float64, and no rescaling of neurons that keeps the function changes
    it. It covers ReLU, Linear, convolutions, pooling, sums, concatenation, batch norm in eval mode
    and pathnet's layers. Dropout counts as absent. Any other operation raises ValueError.

    Args:
        example: an input batch. The model runs on its first sample; only the shape matters.
        log: return the natural logarithm, which no depth overflows.

    >>> layer = TwoLayerReLU(8, 100)
    >>> bool(torch.isclose(network_path_norm(layer, torch.rand(1, 8)).float(), layer.path_norm()))
    True
    """
    if (
        not isinstance(example, Tensor)
        or not example.is_floating_point()
        or example.dim() < 2
        or not len(example)
    ):
        raise ValueError("example must be a batch of one or more floating-point inputs")
    for layer in (module for module in model.modules() if isinstance(module, TwoLayerReLU)):
        checks.check_power_one(layer.power, "network_path_norm", "paths multiply in no other")
    counts = {b: b.clone() for name, b in model.named_buffers() if name.endswith("batches_tracked")}
    x, follower = example.detach()[:1].clone(), _Follower(example.device)
    follower.write(x, INPUT, Sums(x.new_ones(x.shape, dtype=torch.float64)), None)
    try:
        with internals.no_autocast(), follower, _Unseen(follower) as unseen:
            outputs = internals.leaves(model(x))
    finally:  # a batch norm in training counts the batch before it is refused
        for count, before in counts.items():
            count.copy_(before)
    if unseen.names:
        raise Undefined(unseen.names[0])
    for output in outputs:
        if not (output is None or isinstance(output, Tensor | Number | str)):
            raise Undefined(f"an output that is a {type(output).__name__}")
    if follower.source(outputs) != INPUT:
        raise ValueError("no output of the model depends on its input")
    parts = [follower.sums(y).map(Tensor.sum) for y in outputs if follower.source(y) > CONSTANT]
    total, exponent = path_rules.joined(lambda values: torch.stack(values).sum(), parts)
    if not total.isfinite():
        raise ValueError("network_path_norm needs finite weights")
    if log:
        return total.log() + exponent * math.log(2)
    if exponent > 1023:
        raise OverflowError(f"the path norm is about 2^{exponent}, past float64; pass log=True")
    return total * 2.0**exponent
