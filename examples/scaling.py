"""Mean-field against NTK scaling, on a teacher of three neurons. Needs matplotlib.

The student is f(x) = α Σ aⱼ relu(bⱼ·x + cⱼ), with standard normal weights. With α = 1/√m its
neurons move less and less as the width m grows. With α = 1/m they keep moving, and find the
teacher's. α is folded into the output weights, which then need a rate α² times as large.
"""

import math
import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure

import pathnet

D, WIDTHS, STEPS = 10, (64, 256, 1024, 4096), 1500
generator = torch.Generator().manual_seed(0)
teacher = pathnet.TwoLayerReLU(D, 3, generator=generator).requires_grad_(False)
x, x_test = (torch.randn(n, D, generator=generator) / math.sqrt(D) for n in (100, 2000))


def train(width: int, alpha: float) -> tuple[float, float]:
    """The test error, and how far the input weights moved."""
    layer = pathnet.TwoLayerReLU(D, width, init_scale=D / 2, bias_scale=1.0, generator=generator)
    layer.output_weight.data.normal_(std=alpha, generator=generator)
    rate = 0.3 / (alpha**2 * width)  # at which the function moves alike under both scalings
    result = pathnet.fit(
        layer,
        x,
        teacher(x),
        penalty=0,
        method="sgd",
        momentum=0.9,
        lr={"hidden_weight": rate, "hidden_bias": rate, "output_weight": rate * alpha**2},
        schedule="constant",
        batch_size=None,
        steps=STEPS,
        shrink=False,
        progress=False,
    )
    with torch.no_grad():
        error = (result.layer(x_test) - teacher(x_test)).square().mean()
        moved = (
            result.layer.hidden_weight - layer.hidden_weight
        ).norm() / layer.hidden_weight.norm()
    return error.item(), moved.item()


figure = Figure(figsize=(9, 3.4), layout="constrained")
panels = figure.subplots(1, 2)
for name, power in {"NTK": -0.5, "mean field": -1.0}.items():
    errors, moves = zip(*(train(width, width**power) for width in WIDTHS), strict=True)
    print(f"{name}, width {WIDTHS[-1]}: test error {errors[-1]:.2g}, weights moved {moves[-1]:.2g}")
    for axes, values, label in zip(
        panels, (errors, moves), ("test error", "relative move"), strict=True
    ):
        axes.loglog(WIDTHS, values, "o-", label=name)
        axes.set(xlabel="width", ylabel=label)
panels[0].legend()
figure.savefig(Path(sys.argv[1] if sys.argv[1:] else "scaling.png"))
