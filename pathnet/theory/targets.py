"""Checked targets and labels, and a network's errors against them."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from pathnet.dispatch import checks
from pathnet.optim.losses import negative_label
from pathnet.theory import exact


def as_targets(y: Any, x: Any) -> Tensor:
    """Return y as finite float64 of shape (n,), with one value for each row of x."""
    targets = checks.as_finite_tensor("y", y, exact.FLOAT64)
    if len(x) == 0 or targets.shape not in ((len(x),), (len(x), 1)):
        raise ValueError(
            f"y has shape {tuple(targets.shape)} for {len(x)} rows of x; expected (n,), n ≥ 1"
        )
    return targets.flatten()


def as_classes(labels: Tensor, outputs: int) -> Tensor:
    """Return class indices. One output stands for two classes, whose labels are 0/1 or ±1."""
    if outputs == 1:
        negative_label(labels)  # raises for any other labels
        return (labels > 0).long()
    wrong = (labels != labels.round()) | (labels < 0) | (labels >= outputs)
    if wrong.any():
        raise ValueError(
            f"y has the label {labels[wrong][0]:g}; expected whole numbers from 0 to {outputs - 1}"
        )
    return labels.long()


def threshold_for(labels: Tensor, threshold: float | None) -> float:
    """Check a threshold. In place of None, return the value midway between the two labels."""
    midway = (negative_label(labels) + 1) / 2
    if threshold is None:
        return midway
    checks.check_number("threshold", threshold)
    if not math.isfinite(threshold):
        raise ValueError(f"threshold is {threshold}; it must be a finite number")
    return float(threshold)


def largest_class_error(classes: Tensor) -> float:
    """Return the error rate of always predicting the largest class."""
    return 1 - int(classes.bincount().max()) / len(classes)


def count_errors(output: Tensor, classes: Tensor, rounding: Tensor | float = 0.0) -> int:
    """Count the rows that are wrong or tied, or would be if each output moved by `rounding`."""
    return len(output) - int(are_right(output, classes, rounding).sum())


def are_right(output: Tensor, classes: Tensor, rounding: Tensor | float = 0.0) -> Tensor:
    """Return whether each row is right by more than `rounding`. One output decides by its sign."""
    if output.shape[1] == 1:
        return (output * (2 * classes[:, None] - 1) > rounding)[:, 0]
    own = (output - rounding).gather(1, classes[:, None])[:, 0]
    return own > (output + rounding).scatter(1, classes[:, None], -math.inf).amax(1)


def squared_errors(
    outputs: Iterable[tuple[slice, Tensor]], targets: Tensor, truncation: float
) -> tuple[float, float, float]:
    """Return the truncated MSE, the plain MSE, and the truncated MSE of the targets' mean.

    Where the outputs are stacked in several precisions, each row counts with its worst.
    """
    checks.check_positive("truncation", truncation)
    gaps = (torch.atleast_2d(output[..., 0] - targets[rows]) for rows, output in outputs)
    squares = torch.cat([gap.square().amax(0) for gap in gaps])
    most, guessed = truncation**2, (targets - targets.mean()).square()
    means = squares.clamp(max=most).mean(), squares.mean(), guessed.clamp(max=most).mean()
    return float(means[0]), float(means[1]), float(means[2])
