"""The sum over all paths of a deeper ReLU network.

The model runs once on a sample. For each element of each storage, a tracker keeps the sum over the
paths that end there, so views and in-place writes need no rules. An operation that has no rule in
`path_rules.py` is refused.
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
from pathnet.modules.blocks import check_model
from pathnet.modules.path_rules import BRANCH, CONSTANT, INPUT, Sums, Undefined


class _Storage(NamedTuple):
    """What is known of one storage."""

    source: int
    sums: Sums | Undefined  # the latter, for a branch that no rule covers, may never be needed


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in internals.leaves(tree) if isinstance(leaf, Tensor)]


def _key(value: Any) -> Any:
    is_dense = isinstance(value, Tensor) and value.layout is torch.strided
    return value.untyped_storage() if is_dense else None


class _PathTracker(TorchFunctionMode):
    """Follows each PyTorch call of a forward, and keeps the path sums of its results."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.differentiable = device, torch.is_grad_enabled()
        self.memory: dict[Any, _Storage] = {}
        self.is_paused = False

    def source(self, *values: Any) -> int:
        keys = [key for key in map(_key, internals.leaves(values)) if key in self.memory]
        return max([CONSTANT, *(self.memory[key].source for key in keys)])

    def magnitude(self, constant: Any) -> Tensor:
        """Return the absolute values of a weight, in float64."""
        if self.source(constant) == INPUT:
            raise Undefined("a product of two activations")
        return torch.as_tensor(constant, dtype=torch.float64, device=self.device).clone().abs()

    def sums(self, value: Any) -> Sums:
        """Return the path sums of a value's elements. A constant starts paths, as a bias does."""
        if (known := self.memory.get(_key(value))) is None:
            return Sums(self.magnitude(value)).map(lambda values: values)
        if isinstance(known.sums, Undefined):
            raise known.sums
        layout = value.shape, value.stride(), value.storage_offset()
        return Sums(known.sums.values.as_strided(*layout), known.sums.exponent)

    def storage_sums(self, tensor: Tensor) -> Sums:
        """Return the path sums of the tensor's whole storage."""
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        base = tensor if tensor._base is None else tensor._base
        return self.sums(base.as_strided((count,), (1,), 0))

    def write(self, tensor: Tensor, source: int, sums: Sums, rest: Sums | None) -> None:
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        places = torch.arange(count, device=self.device)
        places = places.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        rest = rest or Sums(sums.values.new_zeros(count), sums.exponent)
        placed = path_rules.joined(lambda v: v[0].index_put((places,), v[1]), [rest, sums])
        self.memory[_key(tensor)] = _Storage(source, placed)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop tracking, while the tracker runs operations of its own."""
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if self.is_paused:
            return function(*arguments, **(keywords or {}))
        with self.paused():
            return self._follow(function, arguments, keywords or {})

    def _follow(self, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        if function in path_rules.READS_NO_VALUES and self.source(arguments[1:], keywords) != INPUT:
            return function(*arguments, **keywords)
        if function in path_rules.EMPTY:  # where no path starts
            return function(*arguments, **keywords).detach().zero_()
        if function in path_rules.DROPOUTS:
            p, training, inplace = (*arguments[1:], *keywords.values(), False)[:3]
            is_new = p and training and not inplace  # or a later write would reach the input
            return self._follow(Tensor.clone, arguments[:1], {}) if is_new else arguments[0]
        given = _tensors((arguments, keywords))
        source, rest = (
            self.source(given[0] if function in path_rules.READS_FIRST_ONLY else given),
            None,
        )
        if source == CONSTANT and function not in path_rules.LAYERS:
            return function(*arguments, **keywords)  # a new constant, which counts by its value
        sums: Sums | Undefined
        writes = path_rules.writes(function, keywords)
        try:
            with torch.set_grad_enabled(self.differentiable):
                sums = path_rules.apply(self, function, arguments, keywords)
                rest = self.storage_sums(arguments[0]) if writes else None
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
                self.memory[_key(tensor)] = _Storage(source, reason)
        return result


class _UntrackedOps(internals.DispatchMode):
    """Records random draws, and operations that bypass Python. TorchScript would hide an error."""

    def __init__(self, tracker: _PathTracker) -> None:
        super().__init__()
        self.tracker = tracker
        self.names: list[str] = []

    def __torch_dispatch__(
        self, function: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if torch.Tag.nondeterministic_seeded in function.tags:
            self.names.append(f"{function}, which is random; call eval()")
        if self.tracker.is_paused:
            return function(*arguments, **(keywords or {}))
        with self.tracker.paused():
            if not function.is_view and self.tracker.source(arguments, keywords) > CONSTANT:
                self.names.append(f"{function}, called from compiled code")
            return function(*arguments, **(keywords or {}))


def network_path_norm(model: nn.Module, example: Tensor, *, log: bool = False) -> Tensor:
    """Return the sum over all paths through a ReLU network of the product of their |weights|.

    A path runs from an input or a bias to an output. No rescaling of neurons that keeps the
    function changes this sum. It covers ReLU, Linear, convolutions, pooling, sums, concatenation,
    batch norm in eval mode and pathnet's layers, with their `output_scale`. Dropout counts as
    absent.

    Args:
        model: the network, which takes one tensor.
        example: an input batch, (n, ...). The model runs on its first sample, and only the shape
            affects the result.
        log: whether to return the natural logarithm, which does not overflow at any depth.

    Returns:
        A differentiable float64 scalar.

    Raises:
        TypeError: if `model` is not an `nn.Module`.
        ValueError: if the model uses any other operation, a power above 1 or non-finite weights,
            or if `example` is not a batch of floating-point inputs.
        OverflowError: if the norm is too large for float64 and `log` is False.

    Example:
        >>> layer = TwoLayerReLU(8, 100)
        >>> norm = network_path_norm(layer, torch.rand(1, 8))
        >>> torch.allclose(norm.float(), layer.path_norm())
        True
    """
    check_model(model)
    if not isinstance(example, Tensor):
        raise ValueError(f"example must be a tensor, not a {type(example).__name__}")
    if not example.is_floating_point() or example.dim() < 2 or not len(example):
        raise ValueError(
            f"example is {example.dtype} of shape {tuple(example.shape)}; it must be a batch of "
            "one or more floating-point inputs"
        )
    for layer in (module for module in model.modules() if isinstance(module, TwoLayerReLU)):
        checks.check_power_one(
            layer.power,
            "network_path_norm",
            "at a higher power the output is not a sum over paths; total_path_norm sums the "
            "layers' own norms at any power",
        )
    counts = {b: b.clone() for name, b in model.named_buffers() if name.endswith("batches_tracked")}
    x, tracker = example.detach()[:1].clone(), _PathTracker(example.device)
    tracker.write(x, INPUT, Sums(x.new_ones(x.shape, dtype=torch.float64)), None)
    try:
        with internals.no_autocast(), tracker, _UntrackedOps(tracker) as untracked:
            outputs = internals.leaves(model(x))
    finally:  # a batch norm in training counts the batch before it is refused
        for count, before in counts.items():
            count.copy_(before)
    if untracked.names:
        raise Undefined(untracked.names[0])
    for output in outputs:
        if not (output is None or isinstance(output, Tensor | Number | str)):
            raise Undefined(f"an output that is a {type(output).__name__}")
    if tracker.source(outputs) != INPUT:
        raise ValueError("no output of the model depends on its input, so it has no path norm")
    parts = [tracker.sums(y).map(Tensor.sum) for y in outputs if tracker.source(y) > CONSTANT]
    total, exponent = path_rules.joined(lambda values: torch.stack(values).sum(), parts)
    if not total.isfinite():
        raise ValueError(
            "the model has NaN or inf in its weights; network_path_norm needs finite ones"
        )
    if log:
        return total.log() + exponent * math.log(2)
    if exponent > 1023:
        raise OverflowError(f"the path norm is about 2^{exponent}, past float64; pass log=True")
    return total * 2.0**exponent
