"""Bounds on a trained network's risk, from its training data alone.

They hold with probability 1 − δ over independent samples, for all networks at once. The input
bound, the truncation and any preprocessing must be fixed before the data are seen.
"""

import math
from typing import Any

import torch

from pathnet.dispatch import checks
from pathnet.kernels import reference
from pathnet.kernels.contract import Weights
from pathnet.layer import TwoLayerReLU
from pathnet.theory import bounds, exact, targets
from pathnet.theory.statement import Certificate


def certify_classifier(
    layer: TwoLayerReLU,
    x: Any,
    y: Any,
    *,
    threshold: float | None = None,
    input_bound: float = 1.0,
    delta: float = 0.05,
) -> Certificate:
    """Bound a classifier's error rate on new data, from its path norm and its training data.

    The layer predicts the positive class where `layer(x) > threshold`. A tie counts as an error.

    Args:
        layer: A layer with one output, in float32 or float64.
        x: The inputs, (n, in_features), as a tensor, array, memory map or data frame.
        y: The labels, (n,) or (n, 1), as 0/1 or ±1.
        threshold: The output that divides the classes. The default is midway between the labels.
        input_bound: No entry of any possible input may lie beyond ±input_bound.
        delta: The probability, over the draw of the data, that the bound fails.

    Returns:
        A `Certificate`, whose `bound` is on the error rate.

    Raises:
        ValueError: If the layer has several outputs, a power above 1 or a hook that changes a call,
            or if the data or a setting are out of range, misshapen or not finite.
        TypeError: If the layer is in 16 bits, or has its own `forward`.

    >>> x, y, _, _ = data.load("digits")
    >>> certify_classifier(TwoLayerReLU(64, 100), x, y).vacuous
    True
    """
    bounds.check_delta(delta)
    weights, labels = exact.weights(layer, "certify_classifier", x), targets.as_targets(y, x)
    check_one_output(layer, "certify_classifier")
    exact.check_certifiable(layer, "certify_classifier")
    threshold, classes = targets.threshold_for(labels, threshold), targets.as_classes(labels, 1)
    n, norm = len(labels), _norm(weights, threshold)
    rho = bounds.rademacher_bound(1, n, layer.in_features, input_bound)

    # At any higher level, the complexity term alone exceeds the bound at level 1.
    levels = torch.arange(1, 2 + int(1 / (2 * rho)) + 1, device="cpu")
    ramps, errors = exact.FLOAT64.new_zeros(len(levels)), 0
    for rows, output in exact.outputs(weights, x, input_bound, len(levels)):
        errors += targets.count_errors(output - threshold, classes[rows])
        margins = (output[:, 0] - threshold) * torch.where(labels[rows] > 0, 1, -1)
        margins = margins / norm if norm else torch.zeros_like(margins)
        ramps += (1 - levels[:, None] * margins).clamp(0, 1).sum(1)

    baseline = targets.largest_class_error(classes)
    candidates = (
        Certificate(
            "classification error",
            empirical=ramp / n,
            complexity=2 * level * rho,
            confidence=bounds.confidence_term(level, n, delta, sides=1),
            trivial=1.0,
            norm=norm,
            level=level,
            n=n,
            delta=delta,
            baseline=baseline,
            loss="ramp loss",
            plain=errors / n,
        )
        for level, ramp in zip(levels.tolist(), ramps.tolist(), strict=True)
    )
    return min(candidates, key=lambda certificate: certificate.bound)


def certify_regressor(
    layer: TwoLayerReLU,
    x: Any,
    y: Any,
    *,
    truncation: float = 2.0,
    input_bound: float = 1.0,
    delta: float = 0.05,
) -> Certificate:
    """Bound a regressor's truncated squared error on new data, by the paper's Theorem 4.

    The bound is on the mean of min((layer(x) − y)², truncation²), and not on the plain MSE.

    Args:
        layer: A layer with one output, in float32 or float64.
        x: The inputs, (n, in_features), as a tensor, array, memory map or data frame.
        y: The targets, (n,) or (n, 1).
        truncation: The largest error that counts in full, in the targets' units.
        input_bound: No entry of any possible input may lie beyond ±input_bound.
        delta: The probability, over the draw of the data, that the bound fails.

    Returns:
        A `Certificate`.

    Raises:
        ValueError: If the layer has several outputs, a power above 1 or a hook that changes a call,
            or if the data or a setting are out of range, misshapen or not finite.
        TypeError: If the layer is in 16 bits, or has its own `forward`.

    >>> x, y, _, _ = data.load("digits")
    >>> certify_regressor(TwoLayerReLU(64, 100), x, y).trivial
    4.0
    """
    bounds.check_delta(delta)
    checks.check_positive("input_bound", input_bound)
    weights = exact.weights(layer, "certify_regressor", x)
    check_one_output(layer, "certify_regressor")
    exact.check_certifiable(layer, "certify_regressor")
    outputs = exact.outputs(weights, x, input_bound)
    empirical, plain, guess = targets.squared_errors(outputs, targets.as_targets(y, x), truncation)
    n, norm = len(x), _norm(weights, 0.0)
    level = max(1, math.ceil(norm))
    rademacher = bounds.rademacher_bound(level, n, layer.in_features, input_bound)
    return Certificate(
        f"squared error truncated at {truncation:g}²",
        empirical=empirical,
        complexity=4 * truncation * rademacher,
        confidence=truncation**2 * bounds.confidence_term(level, n, delta, sides=2),
        trivial=truncation**2,
        norm=norm,
        level=level,
        n=n,
        delta=delta,
        loss="truncated squared loss",
        plain=plain,
        constant_risk=guess,
    )


def truncated_risk(layer: TwoLayerReLU, x: Any, y: Any, truncation: float = 2.0) -> float:
    """Compute the mean of min((layer(x) − y)², truncation²), in float64.

    Args:
        layer: A layer with one output.
        x: The inputs, (n, in_features), as a tensor, array, memory map or data frame.
        y: The targets, (n,) or (n, 1).
        truncation: The largest error that counts in full, in the targets' units.

    Returns:
        The mean, from 0 to truncation².

    Raises:
        ValueError: If the layer has several outputs or a hook that changes a call, or if the data
            are misshapen or not finite.
        TypeError: If the layer has its own `forward`.

    >>> truncated_risk(TwoLayerReLU(3, 10), torch.rand(5, 3), torch.full((5,), 100.0))
    4.0
    """
    weights = exact.weights(layer, "truncated_risk", x)
    check_one_output(layer, "truncated_risk")
    outputs = exact.outputs(weights, x, power=layer.power)
    return targets.squared_errors(outputs, targets.as_targets(y, x), truncation)[0]


def check_one_output(layer: TwoLayerReLU, user: str) -> None:
    """Raise ValueError for the function named `user`, unless the layer has one output."""
    if layer.out_features != 1:
        raise ValueError(
            f"{user} is for one output, and the layer has {layer.out_features}; "
            "for several classes, use certify_held_out"
        )


def _norm(weights: Weights, threshold: float) -> float:
    """Return the path norm, with the output bias less the threshold as one more neuron."""
    bias = 0.0 if weights.output_bias is None else float(weights.output_bias)
    norm = float(reference.path_norm(weights)) + abs(bias - threshold)
    checks.check_nonnegative("the path norm", norm)
    return norm
