"""Small training problems, each drawn from a seed.

The default `fit` was developed on seeds under `FIRST_UNSEEN`: those under 400, and from 900,000.
"""

import math
import random
from typing import Any, NamedTuple

import torch
from torch import Tensor

import pathnet
from pathnet.optim import losses

FIRST_UNSEEN = 900_400
KINDS = ("smooth", "oscillating", "stepped", "rare class", "classes")
INPUTS = ("plain", "plain", "shifted", "scaled", "shifted and scaled", "columns scaled")


class Problem(NamedTuple):
    layer: pathnet.TwoLayerReLU
    x: Tensor
    y: Tensor
    options: dict[str, Any]  # of `fit`
    description: dict[str, Any]

    def objective(self, layer: pathnet.TwoLayerReLU) -> float:
        """On all rows, in float64, and by plain PyTorch."""
        b, c, a, offset = layer.weights.map(lambda w: w.detach().cpu().double())
        assert c is not None
        parts = [torch.addmm(c, x, b.T).relu_() @ a.T for x in self.x.double().split(256)]
        output = torch.cat(parts) + (0 if offset is None else offset)
        loss, weight = losses.resolve(self.options["loss"]), self.options["sample_weight"]
        target = losses.match_target(self.y, output.shape, output.dtype, loss)
        weight = None if weight is None else weight.double() / weight.double().mean()
        norm = a.abs().sum(0) @ (b.abs().sum(1) + c.abs())
        return float(losses.value(loss, output, target, weight) + self.options["penalty"] * norm)


def draw(seed: int) -> Problem:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return _draw(random.Random(seed), seed)


def _between(dice: random.Random, low: float, high: float) -> float:
    """Uniform in the logarithm."""
    return math.exp(dice.uniform(math.log(low), math.log(high)))


def _draw(dice: random.Random, seed: int) -> Problem:
    kind, inputs = dice.choices(KINDS, (3, 3, 2, 2, 1))[0], dice.choice(INPUTS)
    d = round(_between(dice, 0.7, 100))
    n = round(_between(dice, *(2000, 30_000) if kind == "rare class" else (200, 8000)))
    x = torch.randn(n, d) / math.sqrt(3) if dice.random() < 0.5 else 2 * torch.rand(n, d) - 1
    directions = torch.randn(d, min(d, dice.randint(1, 4)))
    if dice.random() < 0.5:  # only a few inputs matter
        directions = torch.eye(*directions.shape)
    u = x @ (directions / directions.norm(dim=0))

    weight = (dice.uniform(0.5, 2) * torch.randn(n)).exp() if dice.random() < 0.25 else None
    loss, outputs = "squared", 1
    if kind == "rare class":
        score = u.norm(dim=1) if dice.random() < 0.5 else -(u - u[0]).norm(dim=1)
        rare = max(8, round(n * _between(dice, 5e-4, 5e-2)))
        y, loss = (score >= score.topk(rare).values[-1]).float(), dice.choice(["logistic", "hinge"])
        if dice.random() < 0.6:
            weight = torch.where(y > 0, 1 / rare, 1 / (n - rare))
    elif kind == "classes":
        outputs, loss = dice.randint(3, 10), "cross_entropy"
        y = torch.cdist(u + dice.choice([0, 0.1]) * torch.randn_like(u), u[:outputs]).argmin(1)
    else:
        y = _curve(dice, kind, u)
        y = (y + dice.choice([0, 0, 0.03, 0.3]) * y.std() * torch.randn(n)) / y.std()
        y = (y + dice.choice([0, 0, 3])) * dice.choice([1, 1, _between(dice, 0.1, 10)])

    if "shifted" in inputs:
        x = x + _between(dice, 0.5, 10) * torch.randn(d)
    if inputs == "columns scaled":
        x = x * torch.randn(d).exp()
    elif "scaled" in inputs:
        x = x * _between(dice, 0.03, 30)

    width, bias_scale = dice.choice([32, 64, 128, 256, 512, 1024]), dice.choice([0, 0, 1.0])
    layer = pathnet.TwoLayerReLU(
        d, width, outputs, output_bias=dice.random() < 0.5, bias_scale=bias_scale
    )
    numbers = {
        "penalty": _between(dice, 1e-7, 1e-2),
        "lr": _between(dice, 1e-3, 3e-2),
        "steps": 100 * round(_between(dice, 5, 60)),
    }
    options = numbers | {"loss": loss, "sample_weight": weight, "seed": seed}
    facts = {"kind": kind, "inputs": inputs, "weighted": weight is not None, "loss": loss}
    return Problem(layer, x, y, options, facts | {"n": n, "d": d, "width": width} | numbers)


def _curve(dice: random.Random, kind: str, u: Tensor) -> Tensor:
    first, frequency = u[:, 0], _between(dice, 3, 20)
    curves = {
        "smooth": [
            u.norm(dim=1),
            (-3 * u.square().sum(1)).exp(),
            (2 * u).tanh().prod(1),
            (u @ torch.randn(u.shape[1], 8) + torch.randn(8) / 3).relu() @ torch.randn(8),
        ],
        "oscillating": [
            (frequency * first).sin(),
            (frequency * first**2).sin(),
            (frequency / 2 * u[:, :2]).cos().prod(1),
            (frequency * u.norm(dim=1)).sin(),
        ],
        "stepped": [
            first.sign(),
            (frequency / 3 * first).floor(),
            (1.5 * u[:, :2]).round().sum(1) % 2,
            (u.norm(dim=1) > u.norm(dim=1).median()).float(),
        ],
    }
    return dice.choice(curves[kind])
