"""The operations that `network_path_norm` knows, and what each does to the sums over paths."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

CONSTANT, BRANCH, INPUT = range(3)
"""Where a tensor comes from: arithmetic on constants, a layer applied to those, or the input."""


class Undefined(ValueError):
    """The model uses an operation with no sum over paths. Takes "cause" or "cause; remedy"."""

    def __str__(self) -> str:
        cause, _, remedy = self.args[0].partition("; ")
        remedy = remedy or "for the sum of the blocks' own norms, use total_path_norm"
        return f"the path norm is not defined for {cause}; {remedy}"


class Sums(NamedTuple):
    """Path sums as values · 2^exponent, with the largest value near 1 so that none overflows."""

    values: Tensor
    exponent: int = 0

    def map(self, function: Callable[[Tensor], Tensor]) -> "Sums":
        values = function(self.values)
        top = float(values.detach().max()) if values.numel() else 0.0
        shift = max(math.frexp(top)[1], -1000)
        return Sums(values * 2.0**-shift, self.exponent + shift if top else min(self.exponent, 0))


def joined(function: Callable[[list[Tensor]], Tensor], parts: list[Sums]) -> Sums:
    """Apply a function that adds or rearranges elements to several sums, at a common exponent."""
    top = max([part.exponent for part in parts if part.values.any()], default=0)
    scaled = [part.values * 2.0 ** min(part.exponent - top, 0) for part in parts]
    return Sums(function(scaled), top).map(lambda values: values)


def _plus(*parts: Sums) -> Sums:
    return joined(lambda values: values[0] + values[1], list(parts))


class Tracker(Protocol):
    """What a rule may ask of the tracker in `paths.py`."""

    def source(self, *values: Any) -> int: ...
    def magnitude(self, constant: Any) -> Tensor: ...
    def sums(self, value: Any) -> Sums: ...


def _unchanged(tracker: Tracker, _: Any, input: Tensor, *rest: Any, **keywords: Any) -> Sums:
    return tracker.sums(input)


def _apply_to_sums(
    tracker: Tracker, function: Any, input: Tensor, *rest: Any, **keywords: Any
) -> Sums:
    """Apply an operation that moves, adds or averages elements to the sums themselves."""
    if function not in READS_FIRST_ONLY and tracker.source(rest, keywords) == INPUT:
        raise Undefined(f"{name_of(function)} by an activation")
    if any(isinstance(each, torch.dtype) for each in (*rest, *keywords.values())):
        raise Undefined(f"{name_of(function)} to another dtype")
    return tracker.sums(input).map(lambda values: function(values, *rest, **keywords))


def _pad(
    tracker: Tracker,
    function: Any,
    input: Tensor,
    pad: Any,
    mode: str = "constant",
    value: Any = None,
) -> Sums:
    if value:
        raise Undefined("padding with a value other than 0")
    return _apply_to_sums(tracker, function, input, pad, mode)


def _assign(tracker: Tracker, _: Any, input: Tensor, index: Any, value: Any) -> Sums:
    def assigned(values: list[Tensor]) -> Tensor:
        values[0][index] = values[1]
        return values[0]

    if tracker.source(index) == INPUT:
        raise Undefined("setitem by an activation")
    return joined(assigned, [tracker.sums(input), tracker.sums(value)])


def _copy(tracker: Tracker, _: Any, input: Tensor, src: Tensor, non_blocking: bool = False) -> Sums:
    return tracker.sums(src)


def _add(tracker: Tracker, _: Any, input: Any, other: Any, *, alpha: float = 1) -> Sums:
    return _plus(tracker.sums(input), tracker.sums(other).map(lambda values: abs(alpha) * values))


def _product(tracker: Tracker, function: Any, *factors: Any) -> Sums:
    """Follow the factor that is nearest to the input, and take the others as weights."""
    sources = [-1 if not isinstance(each, Tensor) else tracker.source(each) for each in factors]
    if max(sources) > CONSTANT and sources.count(max(sources)) > 1:
        raise Undefined("a product of two activations")
    place = sources.index(max(sources))
    sizes = [None if i == place else tracker.magnitude(each) for i, each in enumerate(factors)]
    return tracker.sums(factors[place]).map(
        lambda values: function(*[values if size is None else size for size in sizes])
    )


def _multiply(tracker: Tracker, _: Any, input: Any, other: Any) -> Sums:
    return _product(tracker, torch.mul, input, other)


def _matmul(tracker: Tracker, _: Any, input: Any, other: Any) -> Sums:
    return _product(tracker, torch.matmul, input, other)


def _einsum(tracker: Tracker, _: Any, equation: str, *factors: Any) -> Sums:
    factors = tuple(factors[0]) if isinstance(factors[0], list | tuple) else factors
    return _product(tracker, lambda *each: torch.einsum(equation, *each), *factors)


def _divide(tracker: Tracker, _: Any, input: Any, other: Any) -> Sums:
    if tracker.source(other) == INPUT:
        raise Undefined("a division by an activation")
    return tracker.sums(input).map(lambda values: values / tracker.magnitude(other))


def _power(tracker: Tracker, function: Any, *rest: Any, **keywords: Any) -> Sums:
    raise Undefined(f"{name_of(function)}: a power of an activation is not a sum over paths")


def _affine(
    tracker: Tracker,
    function: Any,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    *rest: Any,
    **keywords: Any,
) -> Sums:
    size = tracker.magnitude(weight)
    result = tracker.sums(input).map(lambda values: function(values, size, None, *rest, **keywords))
    if bias is None:
        return result
    spatial = [] if function is F.linear else [1] * (weight.dim() - 2)
    return _plus(result, tracker.sums(bias).map(lambda sums: sums.reshape(*bias.shape, *spatial)))


def _batch_norm(
    tracker: Tracker,
    _: Any,
    input: Tensor,
    mean: Any,
    variance: Any,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Sums:
    if training:
        raise Undefined("batch_norm on a batch's statistics; call eval()")
    if tracker.source(mean, variance, weight, bias) == INPUT:
        raise Undefined("batch_norm by an activation")
    scale = (variance.double() + eps).rsqrt() * (1 if weight is None else weight)
    shift, shape = (0 if bias is None else bias) - scale * mean, (-1, *[1] * (input.dim() - 2))
    scaled = tracker.sums(input).map(lambda values: values * scale.abs().view(shape))
    return _plus(scaled, tracker.sums(shift.view(shape)))


def _join(tracker: Tracker, function: Any, tensors: Any, *rest: Any, **keywords: Any) -> Sums:
    parts = [tracker.sums(part) for part in tensors]
    return joined(lambda values: function(values, *rest, **keywords), parts)


def _max_pool(tracker: Tracker, function: Any, input: Tensor, *rest: Any, **keywords: Any) -> Sums:
    """Sum over each window, since a path goes through every element of it."""
    name, sums = name_of(function), tracker.sums(input)
    shape, values = function(input, *rest, **keywords).shape, sums.values
    names = "kernel_size", "stride", "padding", "dilation"
    given = dict(zip(names, rest, strict=False)) | keywords

    def setting(name: str, axis: int, default: Any) -> int:
        value = given.get(name) or default
        return value if isinstance(value, int) else value[axis if len(value) > 1 else 0]

    for axis in range(-int(name[-2]), 0):
        size, count = values.shape[axis], shape[axis]
        inputs = torch.arange(size, device=values.device)[:, None]
        windows = torch.arange(count, device=values.device)
        if "adaptive" in name:
            inside = (inputs >= windows * size // count) & (inputs * count < (windows + 1) * size)
        else:
            length, step = setting("kernel_size", axis, 1), setting("dilation", axis, 1)
            place = inputs + setting("padding", axis, 0) - windows * setting("stride", axis, length)
            inside = (place >= 0) & (place < length * step) & (place % step == 0)
        values = (values.movedim(axis, -1) @ inside.to(values)).movedim(-1, axis)
    return sums.map(lambda _: values)


def _functions(names: str, *spaces: Any) -> set[Any]:
    """Return PyTorch's functions of these names. In a name, {} stands for 1d, 2d and 3d."""
    forms = {name.format(f"{axes}d") for name in names.split() for axes in (1, 2, 3)}
    found = [getattr(space, name, None) for name in forms for space in spaces or (torch, Tensor, F)]
    return {
        each.__get__ if inspect.isdatadescriptor(each) else each  # type: ignore[union-attr]
        for each in found
        if callable(each) or inspect.isdatadescriptor(each)
    }


READS_NO_VALUES = _functions(
    "shape ndim dtype device layout requires_grad grad_fn is_cpu is_cuda is_meta is_nested"
    " is_sparse size dim ndimension numel __len__ stride is_contiguous is_floating_point is_complex"
    " zeros_like ones_like full_like new_zeros new_ones new_full"
)
"""Functions that read no values, and return either no tensor or a constant."""

EMPTY = _functions("empty empty_like new_empty")
"""Functions that return uninitialised memory."""

READS_FIRST_ONLY = _functions("to type_as view_as reshape_as expand_as")
"""Functions that read the values of their first argument only."""

DROPOUTS = _functions("dropout dropout{}", F, torch)

_AFFINE = _functions("linear conv{} conv_transpose{}")
_MATMUL = _functions("matmul __matmul__ mm bmm")
LAYERS = _AFFINE | _MATMUL | _functions("einsum batch_norm relu relu_")

_TABLE: dict[Callable[..., Sums], set[Any]] = {
    _unchanged: _functions(
        "relu relu_ neg neg_ __neg__ contiguous clone to type_as float double half bfloat16"
        # These give views, which share the input's sums.
        " detach data T mT t split chunk unbind narrow select requires_grad_"
    ),
    _apply_to_sums: _functions(
        "view view_as reshape reshape_as flatten unflatten permute transpose movedim squeeze"
        " unsqueeze expand expand_as repeat flip roll __getitem__ index_select"
        " mean sum avg_pool{} adaptive_avg_pool{}"
    ),
    _pad: _functions("pad"),
    _assign: _functions("__setitem__"),
    _copy: _functions("copy_"),
    _add: _functions("add add_ __add__ __radd__ __iadd__ sub sub_ __sub__ __rsub__ __isub__"),
    _multiply: _functions("mul mul_ __mul__ __rmul__ __imul__"),
    _divide: _functions("div div_ __truediv__ __itruediv__"),
    _power: _functions("pow pow_ __pow__ __ipow__"),
    _matmul: _MATMUL,
    _einsum: _functions("einsum"),
    _affine: _AFFINE,
    _batch_norm: _functions("batch_norm", F),
    _join: _functions("cat concat concatenate stack"),
    _max_pool: _functions("max_pool{}") | _functions("adaptive_max_pool{}", F),
}
_RULES = {function: rule for rule, functions in _TABLE.items() for function in functions}


def name_of(function: Any) -> str:
    named = function.__self__ if function.__name__ in ("__get__", "__set__") else function
    return str(getattr(named, "__name__", named)).strip("_")


def writes(function: Any, keywords: dict[str, Any]) -> bool:
    """Return whether the call writes to its first argument or to `out`, judging by its name."""
    name = function.__name__
    in_place = name in ("__setitem__", "__set__") or (name.endswith("_") and name[0] != "_")
    operator = name.startswith("__i") and hasattr(Tensor, name.replace("__i", "__", 1))
    return in_place or operator or bool(keywords.get("inplace")) or keywords.get("out") is not None


def apply(tracker: Tracker, function: Any, arguments: Any, keywords: dict[str, Any]) -> Sums:
    """Return the path sums of a call's result, or raise Undefined if no rule covers the call."""
    rule = _RULES.get(function)
    if rule is None or keywords.get("out") is not None:
        raise Undefined(name_of(function))
    try:
        inspect.signature(rule).bind(tracker, function, *arguments, **keywords)
    except TypeError:
        raise Undefined(
            f"{name_of(function)} with {', '.join(keywords) or 'these arguments'}"
        ) from None
    return rule(tracker, function, *arguments, **keywords)
