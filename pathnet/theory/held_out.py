"""Bounds from rows that had no part in training or in any choice about the network."""

from typing import Any

from pathnet.layer import TwoLayerReLU
from pathnet.theory import binomial, bounds, exact, targets
from pathnet.theory.certificates import check_one_output
from pathnet.theory.statement import Certificate


def certify_held_out(
    layer: TwoLayerReLU, x: Any, y: Any, *, threshold: float | None = None, delta: float = 0.05
) -> Certificate:
    """Bound a classifier's error rate from held-out data, by the exact binomial tail.

    A sample counts as right only if it is right both in float64 and in the layer's own dtype. A tie
    counts as an error.

    Args:
        layer: The classifier. With several outputs, it predicts the largest.
        x: Independent inputs that had no part in training or tuning, (n, in_features).
        y: The labels, (n,): 0/1 or ±1 for one output, and class indices for several.
        threshold: With one output, the value that divides the classes. The default is midway
            between the labels.
        delta: The probability, over the draw of the data, that the bound fails.

    Returns:
        A `Certificate`, whose `bound` is on the error rate.

    Raises:
        ValueError: If the data or a setting are out of range, misshapen or not finite, or if a hook
            changes a call.
        TypeError: If the layer has its own `forward`.

    >>> x, y, x_test, y_test = data.load("digits")
    >>> layer = fit(TwoLayerReLU(64, 50), x, y, penalty=1e-3, steps=300, seed=0).layer
    >>> certify_held_out(layer, x_test, y_test).beats_a_guess
    True
    """
    bounds.check_delta(delta)
    stored, labels = exact.stored_weights(layer, "certify_held_out", x), targets.as_targets(y, x)
    classes, n = targets.as_classes(labels, layer.out_features), len(labels)
    if layer.out_features > 1 and threshold is not None:
        raise ValueError(
            f"threshold is for one output, and the layer has {layer.out_features}; "
            f"leave out threshold={threshold}"
        )
    shift = targets.threshold_for(labels, threshold) if layer.out_features == 1 else 0.0
    errors = n
    for rows, outputs in exact.outputs_both_ways(layer, stored, x):
        exactly, rounded = (targets.are_right(y - shift, classes[rows]) for y in outputs)
        errors -= int((exactly & rounded).sum())
    return Certificate(
        "classification error",
        empirical=errors / n,
        complexity=0.0,
        confidence=binomial.error_bound(errors, n, delta) - errors / n,
        trivial=1.0,
        norm=None,
        level=None,
        n=n,
        delta=delta,
        baseline=targets.largest_class_error(classes),
        loss="0/1 loss",
        plain=errors / n,
    )


def certify_held_out_regressor(
    layer: TwoLayerReLU, x: Any, y: Any, *, truncation: float = 2.0, delta: float = 0.05
) -> Certificate:
    """Bound a regressor's truncated squared error from held-out data.

    The bound is on the mean of min((layer(x) − y)², truncation²), and not on the plain MSE.

    Args:
        layer: A layer with one output.
        x: Independent inputs that had no part in training or tuning, (n, in_features).
        y: The targets, (n,) or (n, 1).
        truncation: The largest error that counts in full, in the targets' units. Choose it without
            looking at these data.
        delta: The probability, over the draw of the data, that the bound fails.

    Returns:
        A `Certificate`.

    Raises:
        ValueError: If the layer has several outputs or a hook that changes a call, or if the data
            or a setting are out of range, misshapen or not finite.
        TypeError: If the layer has its own `forward`.

    >>> x = torch.rand(1000, 3)
    >>> certify_held_out_regressor(TwoLayerReLU(3, 10), x, x[:, 0], truncation=10).vacuous
    False
    """
    bounds.check_delta(delta)
    stored = exact.stored_weights(layer, "certify_held_out_regressor", x)
    check_one_output(layer, "certify_held_out_regressor")
    outputs = exact.outputs_both_ways(layer, stored, x)
    empirical, plain, guess = targets.squared_errors(outputs, targets.as_targets(y, x), truncation)
    most = truncation**2
    return Certificate(
        f"squared error truncated at {truncation:g}²",
        empirical=empirical,
        complexity=0.0,
        confidence=most * binomial.mean_bound(empirical / most, len(x), delta) - empirical,
        trivial=most,
        norm=None,
        level=None,
        n=len(x),
        delta=delta,
        loss="truncated squared loss",
        plain=plain,
        constant_risk=guess,
    )
