"""Varied training problems. The default `fit` was developed with both halves in view."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import pathnet


class Problem(NamedTuple):
    x: Tensor
    y: Tensor
    penalty: float
    options: dict[str, Any]
    outputs: int = 1


def _cube(n: int, d: int) -> Tensor:
    return 2 * torch.rand(n, d) - 1


def _teacher(x: Tensor, width: int) -> Tensor:
    layer = pathnet.TwoLayerReLU(x.shape[1], width, bias_scale=0.5)
    return layer(x).detach()[:, 0]


def _problem(x: Tensor, y: Tensor, penalty: float, outputs: int = 1, **options: Any) -> Problem:
    return Problem(x, y, penalty, {"steps": 3000, **options}, outputs)


def offset_inputs() -> Problem:
    x = torch.rand(2000, 300)
    return _problem(x, (x[:, 0] - x[:, 1]).abs(), 1e-5)


def digits() -> Problem:
    return _problem(*pathnet.data.load("digits")[:2], 3e-3)


def tiny_penalty() -> Problem:
    x = torch.randn(4000, 20)
    return _problem(x, _teacher(x, 8), 1e-8)


def large_target() -> Problem:
    x = torch.rand(3000, 10)
    y = 10 * (math.pi * x[:, 0] * x[:, 1]).sin() + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3]
    return _problem(x, 100 * y, 0.1)


def waves() -> Problem:
    x = _cube(4000, 2)
    return _problem(x, (6 * x[:, 0]).sin() * (5 * x[:, 1]).cos(), 1e-6)


def parity() -> Problem:
    x = _cube(4000, 20).sign()
    return _problem(x, x[:, :4].prod(1), 1e-4, loss="logistic")


def short_run() -> Problem:
    x, y, _, _ = pathnet.data.load("digits", classes=10)
    return _problem(x, y, 1e-4, 10, loss="cross_entropy", steps=200)


def large_rate() -> Problem:
    x = torch.randn(3000, 30)
    return _problem(x, _teacher(x, 30) + 0.1 * torch.randn(3000), 1e-4, lr=0.03)


def large_inputs() -> Problem:
    x, y, _, _ = pathnet.data.load("digits")
    return _problem(255 * x, y, 0.1)


def small_target() -> Problem:
    x = _cube(3000, 15)
    return _problem(x, 1e-3 * _teacher(x, 5), 1e-7)


def rare_class() -> Problem:
    x = torch.randn(10_000, 10)
    return _problem(x, (x[:, :3].norm(dim=1) > 3.2).float(), 1e-4, loss="logistic")


def many_classes() -> Problem:
    labels = torch.arange(4000) % 40
    x = torch.randn(40, 25)[labels] + torch.randn(4000, 25)
    return _problem(x, labels, 1e-4, 40, loss="cross_entropy", steps=1500)


def high_frequency() -> Problem:
    x = _cube(2000, 1)
    return _problem(x, (20 * x[:, 0]).sin(), 1e-7)


def small_rate() -> Problem:
    x = _cube(3000, 40)
    return _problem(x, x[:, :20].norm(dim=1), 1e-5, lr=1e-4)


def far_offset() -> Problem:
    x = 0.1 * torch.randn(2000, 50)
    return _problem(x + 10, 10 * x[:, :5].sum(1) + torch.randn(2000), 1e-3)


def short_checkerboard() -> Problem:
    x = _cube(3000, 2)
    return _problem(x, (1.5 * x).round().sum(1) % 2, 1e-5, loss="hinge", steps=400, lr=0.01)


Maker = Callable[[], Problem]
HALVES: dict[str, list[Maker]] = {
    "first": [
        *(offset_inputs, digits, tiny_penalty, large_target),
        *(waves, parity, short_run, large_rate),
    ],
    "second": [
        *(large_inputs, small_target, rare_class, many_classes),
        *(high_frequency, small_rate, far_offset, short_checkerboard),
    ],
}
