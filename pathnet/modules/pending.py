"""Fusing a block whose Linears are called somewhere inside a longer forward.

While that forward runs, the first Linear gives a stand-in and computes nothing. The stand-in notes
a ReLU and a dropout, and the second Linear then runs the fused layer. Any other use computes the
real tensor, so the result never depends on what the forward does.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from pathnet.kernels.contract import Weights

Fused = Callable[[Tensor, Weights, float], Tensor]


class Pending:
    def __init__(self, compute: Callable[[], Tensor], mode: "Deferring", x: Tensor) -> None:
        self._compute, self._mode, self._x = compute, mode, x
        self._value: Tensor | None = None
        self._rectified, self._dropout, self._grad = False, 0.0, torch.is_grad_enabled()
        self._source: Pending | None = None

    def value(self) -> Tensor:
        if self._value is None:
            with torch.set_grad_enabled(self._grad), torch._C.DisableTorchFunction():
                self._value = self._compute()
        return self._value

    def _is_unseen(self) -> bool:
        return self._value is None and (self._source is None or self._source._is_unseen())

    def _then(self, step: Callable[[Tensor], Tensor], in_place: bool, **notes: Any) -> "Pending":
        before = self._compute if in_place else self.value
        after = self if in_place else Pending(self._compute, self._mode, self._x)
        if not in_place:
            after._rectified, after._dropout, after._source = self._rectified, self._dropout, self
        after._compute = lambda: step(before())
        after.__dict__.update(notes)
        return after

    def relu(self, inplace: bool = False) -> Any:
        if not self._is_unseen():
            return F.relu(self.value(), inplace)
        return self._then(torch.relu, inplace, _rectified=True)

    @classmethod
    def __torch_function__(
        cls, function: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords, own = keywords or {}, arguments[0] if arguments else None
        if isinstance(own, Pending) and own._is_unseen():
            weights = own._mode.weights
            if function in (F.relu, torch.relu) and keywords.keys() <= {"inplace"}:
                return own.relu(**keywords)
            if function is F.dropout and not own._dropout:
                share = keywords["p"] * keywords["training"]
                return own._then(lambda h: F.dropout(h, share), keywords["inplace"], _dropout=share)
            if (
                function is F.linear
                and own._rectified
                and _are(arguments[1:], weights[2:])
                and not own._dropout
            ):
                return own._mode.fused(own._x, weights, 0.0)
            if function is F.linear and own._rectified and _are(arguments[1:], weights[2:]):
                own._compute = _used_twice
                return own._mode.fused(own._x, weights, own._dropout)
        return function(*computed(arguments), **computed(keywords))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value(), name)


def _used_twice() -> Tensor:
    raise RuntimeError("a fused block's activations were used again after dropout; unfuse it")


def _forwarding(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.value(), name)(*computed(others))


for _name in ["add", "sub", "mul", "truediv", "matmul", "pow"]:
    for _form in ("", "r", "i"):
        setattr(Pending, f"__{_form}{_name}__", _forwarding(f"__{_form}{_name}__"))
for _name in [
    "neg",
    "abs",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "getitem",
    "setitem",
    "len",
    "iter",
]:
    setattr(Pending, f"__{_name}__", _forwarding(f"__{_name}__"))


def computed(tree: Any) -> Any:
    return tree_map_only(Pending, Pending.value, tree)


def _are(given: Any, expected: Any) -> bool:
    return len(given) == 2 and given[0] is expected[0] and given[1] is expected[1]


class Deferring(TorchFunctionMode):
    def __init__(self, weights: Weights, fused: Fused) -> None:
        super().__init__()
        self.weights, self.fused = weights, fused

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if (
            function is F.linear
            and _are(arguments[1:], self.weights[:2])
            and type(arguments[0]) is Tensor
        ):
            x = arguments[0].clone()  # the forward may write to its own before the second Linear
            return Pending(lambda: F.linear(x, *self.weights[:2]), self, x)
        return function(*arguments, **(keywords or {}))
