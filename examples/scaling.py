"""Mean-field against NTK scaling, on a teacher of three neurons. Needs matplotlib.

The student is f(x) = s Σ aⱼ relu(bⱼ·x + cⱼ), with standard normal weights. With s = 1/√m, its
neurons move less and less as the width m grows. With s = 1/m they keep moving at any width.

Usage: python examples/scaling.py [PLOT.png]
"""

import math
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure

import pathnet

IN_FEATURES, WIDTHS, STEPS = 10, (64, 256, 1024, 4096), 1500
RECORDED_STEPS = [0, 1, 3, 10, 30, 100, 300, 1000, STEPS]

generator = torch.Generator().manual_seed(0)
teacher = pathnet.TwoLayerReLU(IN_FEATURES, 3, generator=generator).requires_grad_(False)
x = torch.randn(100, IN_FEATURES, generator=generator) / math.sqrt(IN_FEATURES)
x_test = torch.randn(2000, IN_FEATURES, generator=generator) / math.sqrt(IN_FEATURES)


class Run(NamedTuple):
    """Each list has a value for each recorded step."""

    test_error: list[float]
    movement: list[float]  # of the hidden weights, relative to their initial norm


def train(width: int, output_scale: float) -> Run:
    student = pathnet.TwoLayerReLU(IN_FEATURES, width, output_scale=output_scale)
    for parameter in student.parameters():
        torch.nn.init.normal_(parameter, generator=generator)
    start = student.hidden_weight.detach()  # `fit` trains a copy, so this stays as it is
    movement = []

    def note_movement(result: pathnet.FitResult) -> None:
        change = result.layer.hidden_weight.detach() - start
        movement.append(float(change.norm() / start.norm()))

    result = pathnet.fit(
        student,
        x,
        teacher(x),
        penalty=0,
        shrink=False,  # train these very neurons, by the optimiser alone
        method="sgd",
        momentum=0.9,
        lr=0.3 / (output_scale**2 * width),  # the function then moves alike under both scalings
        schedule="constant",
        batch_size=None,
        steps=STEPS,
        validation=(x_test, teacher(x_test)),
        record=RECORDED_STEPS,
        callback=note_movement,
        progress=False,
    )
    return Run(result.history.validation_loss, movement)


figure = Figure(figsize=(11, 3.3), layout="constrained")
by_step, error_by_width, movement_by_width = figure.subplots(1, 3)
for name, exponent in {"NTK": -0.5, "mean field": -1.0}.items():
    runs = [train(width, width**exponent) for width in WIDTHS]
    errors, movements = [run.test_error[-1] for run in runs], [run.movement[-1] for run in runs]
    print(f"{name}, width {WIDTHS[-1]}: test error {errors[-1]:.2g}, moved {movements[-1]:.2g}")
    by_step.plot(RECORDED_STEPS, runs[-1].test_error, "o-", label=name)
    error_by_width.loglog(WIDTHS, errors, "o-")
    movement_by_width.loglog(WIDTHS, movements, "o-")

by_step.set(xscale="symlog", yscale="log", xlabel=f"step, at width {WIDTHS[-1]}", xlim=(0, None))
by_step.set(ylabel="test error")
by_step.legend()
error_by_width.set(xlabel="width", ylabel="final test error")
movement_by_width.set(xlabel="width", ylabel="movement of the hidden weights")
figure.savefig(Path(sys.argv[1] if sys.argv[1:] else "scaling.png"))
