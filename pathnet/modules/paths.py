"""The sum over all paths of a deeper ReLU network.

The model runs once on a tensor that carries, for each of its elements, the sum over the paths that
end there. Each operation has a rule for those sums, or is refused.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from pathnet.dispatch import checks
from pathnet.layer import TwoLayerReLU


class _Sums(NamedTuple):
    """values · 2^exponent, with the largest value near 1, so that no depth overflows."""

    values: Tensor
    exponent: int = 0

    def map(self, function: Callable[[Tensor], Tensor]) -> "_Sums":
        values = function(self.values)
        top = float(values.detach().max()) if values.numel() else 0.0
        if not math.isfinite(top):
            raise ValueError("network_path_norm needs finite weights")
        shift = math.frexp(top)[1]
        return (
            _Sums(values * 2.0**-shift, self.exponent + shift) if top else _Sums(values, -(2**40))
        )


def _joined(function: Callable[[list[Tensor]], Tensor], parts: list[_Sums]) -> _Sums:
    top = max(part.exponent for part in parts)
    scaled = [part.values * 2.0 ** (part.exponent - top) for part in parts]
    return _Sums(function(scaled), top).map(lambda values: values)


def _plus(*parts: _Sums) -> _Sums:
    return _joined(lambda values: values[0] + values[1], list(parts))


class _Traced(Tensor):
    sums: _Sums
    is_view = False  # of another, whose sums a write to this one would leave stale

    @classmethod
    def __torch_function__(
        cls, function: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords, name = keywords or {}, function.__name__.strip("_")
        with torch._C.DisableTorchFunctionSubclass():
            if name in QUESTIONS and not isinstance(
                answer := function(*arguments, **keywords), Tensor
            ):
                return answer
            if name not in RULES:
                raise ValueError(f"the path norm is not defined for {name}")
            if name.startswith(("dropout", "alpha_dropout")):
                return arguments[0]
            sums = RULES[name](function, *arguments, **keywords)
            with torch.no_grad():
                result = function(*arguments, **keywords)
            if isinstance(result, _Traced) and result.is_view and name in ARITHMETIC:
                raise ValueError(f"network_path_norm cannot follow an in-place {name} on a view")
            traced = result
            if not isinstance(result, _Traced):
                traced = result.as_subclass(_Traced)
                traced.is_view = result._base is not None
        traced.sums = sums
        return traced


def _size(constant: Any, like: Tensor) -> Tensor:
    if isinstance(constant, _Traced):
        raise ValueError("the path norm is not defined for a product of two activations")
    return (
        constant.to(like).abs() if isinstance(constant, Tensor) else like.new_tensor(abs(constant))
    )


def _sums(value: Any, like: _Traced) -> _Sums:
    """A constant starts paths, as a bias does."""
    return (
        value.sums
        if isinstance(value, _Traced)
        else _Sums(_size(value, like.sums.values)).map(Tensor.clone)
    )


def _unchanged(_: Any, x: _Traced, *rest: Any, **keywords: Any) -> _Sums:
    return x.sums


def _as_it_is(function: Any, x: _Traced, *rest: Any, **keywords: Any) -> _Sums:
    """For an operation that moves, adds or averages elements."""
    if any(isinstance(leaf, _Traced) for leaf in tree_leaves((rest, keywords))):
        raise ValueError(f"the path norm is not defined for {function.__name__} by an activation")
    return x.sums.map(lambda values: function(values.contiguous(), *rest, **keywords))


def _pad(function: Any, x: _Traced, pad: Any, mode: str = "constant", value: Any = None) -> _Sums:
    if value:
        raise ValueError("the path norm is not defined for padding with a value other than 0")
    return _as_it_is(function, x, pad, mode)


def _affine(
    function: Any, x: _Traced, weight: Tensor, bias: Any = None, *rest: Any, **keywords: Any
) -> _Sums:
    weight = _size(weight, x.sums.values)
    result = x.sums.map(lambda values: function(values, weight, None, *rest, **keywords))
    if bias is None:
        return result
    spatial = 0 if function is F.linear else weight.dim() - 2
    return _plus(result, _sums(bias.view(-1, *[1] * spatial), x))


def _batch_norm(
    _: Any,
    x: _Traced,
    mean: Any,
    variance: Any,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> _Sums:
    if training:
        raise ValueError(
            "the path norm is not defined for batch_norm on a batch's statistics; call eval()"
        )
    scale, shape = (
        (variance.double() + eps).rsqrt() * (1 if weight is None else weight),
        (-1, *[1] * (x.dim() - 2)),
    )
    shift = (0 if bias is None else bias) - scale * mean
    return _plus(
        x.sums.map(lambda values: values * scale.abs().view(shape)), _sums(shift.view(shape), x)
    )


def _add(_: Any, left: Any, right: Any, alpha: float = 1) -> _Sums:
    like = left if isinstance(left, _Traced) else right
    return _plus(_sums(left, like), _sums(right, like).map(lambda values: abs(alpha) * values))


def _multiply(_: Any, left: Any, right: Any) -> _Sums:
    x, factor = (left, right) if isinstance(left, _Traced) else (right, left)
    return x.sums.map(lambda values: values * _size(factor, values))


def _by_constant(function: Any, x: Any, other: Any) -> _Sums:
    if not isinstance(x, _Traced):
        raise ValueError(f"the path norm is not defined for {function.__name__} by an activation")
    operation = torch.matmul if "matmul" in function.__name__ else torch.div
    return x.sums.map(lambda values: operation(values, _size(other, values)))


def _join(function: Any, parts: Any, *rest: Any, **keywords: Any) -> _Sums:
    like = next(part for part in parts if isinstance(part, _Traced))
    return _joined(
        lambda values: function(values, *rest, **keywords), [_sums(part, like) for part in parts]
    )


def _max_pool(function: Any, x: _Traced, *rest: Any, **keywords: Any) -> _Sums:
    """A path goes through every element of a window."""
    axes = int(function.__name__[-2])
    shape, values = function(x, *rest, **keywords).shape, x.sums.values
    given = (
        dict(zip(("kernel_size", "stride", "padding", "dilation"), rest, strict=False)) | keywords
    )

    def setting(name: str, axis: int, default: Any) -> int:
        value = given.get(name) or default
        return value if isinstance(value, int) else value[axis if len(value) > 1 else 0]

    for axis in range(-axes, 0):
        size, count = values.shape[axis], shape[axis]
        inputs, windows = (
            torch.arange(size, device=x.device)[:, None],
            torch.arange(count, device=x.device),
        )
        if "adaptive" in function.__name__:
            inside = (inputs >= windows * size // count) & (inputs * count < (windows + 1) * size)
        else:
            length, step = setting("kernel_size", axis, 1), setting("dilation", axis, 1)
            place = inputs + setting("padding", axis, 0) - windows * setting("stride", axis, length)
            inside = (place >= 0) & (place < length * step) & (place % step == 0)
        values = (values.movedim(axis, -1) @ inside.to(values)).movedim(-1, axis)
    return x.sums.map(lambda _: values)


def _each(rule: Callable[..., _Sums], names: str) -> dict[str, Callable[..., _Sums]]:
    """A name with {} stands for its forms in one, two and three dimensions."""
    return {name.format(f"{axes}d"): rule for name in names.split() for axes in (1, 2, 3)}


QUESTIONS = {"get", "size", "dim", "numel", "len", "is_floating_point", "is_contiguous", "stride"}
ARITHMETIC = {
    **_each(_add, "add radd iadd sub rsub isub"),
    **_each(_multiply, "mul rmul imul"),
    **_each(_by_constant, "div truediv itruediv matmul"),
}
RULES: dict[str, Callable[..., _Sums]] = {
    **ARITHMETIC,
    **_each(_unchanged, "relu neg contiguous clone to float double dropout dropout{}"),
    **_each(
        _as_it_is, "view reshape flatten unflatten permute transpose squeeze unsqueeze getitem"
    ),
    **_each(_as_it_is, "mean sum avg_pool{} adaptive_avg_pool{}"),
    **_each(_affine, "linear conv{} conv_transpose{}"),
    **_each(_max_pool, "max_pool{} adaptive_max_pool{}"),
    **_each(_join, "cat concat stack"),
    "batch_norm": _batch_norm,
    "pad": _pad,
}


def network_path_norm(model: nn.Module, example: Tensor, *, log: bool = False) -> Tensor:
    """The sum over all paths, from an input or a bias to an output, of the product of |weights|.

    It is differentiable, in float64, and no rescaling of neurons that keeps the function changes
    it. It covers ReLU, Linear, convolutions, pooling, sums, concatenation, batch norm in eval mode
    and pathnet's layers. Dropout counts as absent. Any other operation raises ValueError.

    Args:
        example: an input batch. Only the shape of one sample matters.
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
    x = example.detach()[:1].clone().as_subclass(_Traced)
    x.sums = _Sums(example.new_ones(x.shape, dtype=torch.float64))
    try:
        with torch._C._DisableAutocast():
            outputs = tree_leaves(
                tree_map_only(_Traced, lambda y: [y.sums.map(Tensor.sum)], model(x)),
                lambda leaf: isinstance(leaf, _Sums),
            )
    finally:
        for (
            count,
            before,
        ) in counts.items():  # a batch norm in training counts a batch before it is refused
            count.copy_(before)
    if not (parts := [part for part in outputs if isinstance(part, _Sums)]):
        raise ValueError("no output of the model depends on its input")
    total, exponent = _joined(lambda values: torch.stack(values).sum(), parts)
    if log:
        return total.log() + exponent * math.log(2)
    if exponent > 1023:
        raise OverflowError(f"the path norm is about 2^{exponent}, past float64; pass log=True")
    return total * 2.0**exponent
