"""Bounds on a trained network's risk, from its training data alone.

They hold with probability 1 − δ over independent samples, for all networks at once. The input
bound, the truncation and any preprocessing must be fixed before the data are seen.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pathnet import checks, exact
from pathnet.kernels import reference
from pathnet.kernels.contract import Weights
from pathnet.layer import TwoLayerReLU
from pathnet.optim.losses import negative_label
from pathnet.theory import bounds


@dataclass(frozen=True)
class Certificate:
    """A bound on the risk, as the sum of three terms. It prints as a table.

    Attributes:
        risk: what is bounded.
        empirical: the loss on the data.
        complexity: the price of the path norm.
        confidence: the price of 1 − δ.
        trivial: the risk that no network can exceed.
        norm: the path norm, with the output bias and the threshold as one more neuron.
        level: the whole number ℓ at which the bound was taken.
        baseline: for a classifier, the error on the data of always answering the larger class.
    """

    risk: str
    empirical: float
    complexity: float
    confidence: float
    trivial: float
    norm: float
    level: int
    n: int
    delta: float
    baseline: float | None = None

    @property
    def bound(self) -> float:
        return self.empirical + self.complexity + self.confidence

    @property
    def vacuous(self) -> bool:
        return self.bound >= self.trivial

    @property
    def beats_baseline(self) -> bool | None:
        return None if self.baseline is None else self.bound < self.baseline

    def __str__(self) -> str:
        rows = {
            "empirical": f"{self.empirical:.4f}",
            "complexity": f"{self.complexity:.4f}  (path norm {self.norm:.4g}, ℓ = {self.level})",
            "confidence": f"{self.confidence:.4f}  (n = {self.n})",
            "bound": f"{math.ceil(self.bound * 1e4) / 1e4:.4f}",
            "vacuous": f"{'yes' if self.vacuous else 'no'}  (trivial from {self.trivial:g} up)",
        }
        if self.baseline is not None:
            verdict = "yes" if self.beats_baseline else "no"
            rows["beats larger class"] = f"{verdict}  (which errs on {self.baseline:.4f})"
        title = f"Certified {self.risk}, with probability {1 - self.delta:.10g}"
        return "\n".join([title, *(f"  {name:<20}{text}" for name, text in rows.items())])


def certify_classifier(
    layer: TwoLayerReLU,
    x: Any,
    y: Any,
    *,
    threshold: float | None = None,
    input_bound: float = 1.0,
    delta: float = 0.05,
) -> Certificate:
    """Bound the probability that `layer(x) > threshold` gives the wrong class. A tie is an error.

    Args:
        x: (n, in_features), with no entry beyond ±input_bound. A memory map is read by chunks.
        y: (n,) or (n, 1) labels, 0/1 or ±1.
        threshold: by default, midway between the two labels.

    >>> x, y, _, _ = data.load("digits")
    >>> certify_classifier(TwoLayerReLU(64, 100), x, y).vacuous
    True
    """
    bounds.check_delta(delta)
    weights, labels = _exact_weights(layer, "certify_classifier", x), _targets(y, x)
    midway = (negative_label(labels) + 1) / 2
    threshold = midway if threshold is None else float(threshold)
    if not math.isfinite(threshold):
        raise ValueError(f"threshold is {threshold}; expected a finite number")
    n, norm = len(labels), _norm(weights, threshold)
    rho = bounds.rademacher_bound(1, n, layer.in_features, input_bound)

    # At any higher level, the complexity term alone exceeds the bound at level 1.
    levels = torch.arange(1, 2 + int(1 / (2 * rho)) + 1, device="cpu")
    ramps = exact.FLOAT64.new_zeros(len(levels))
    for rows, output in exact.outputs(weights, x, input_bound, len(levels)):
        margins = (output[:, 0] - threshold) * torch.where(labels[rows] > 0, 1, -1)
        margins = margins / norm if norm else 0 * margins
        ramps += (1 - levels[:, None] * margins).clamp(0, 1).sum(1)

    positive = float((labels > 0).double().mean())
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
            baseline=min(positive, 1 - positive),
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
    """Bound E min((layer(x) − y)², truncation²), by the paper's Theorem 4. It is not the plain MSE.

    x is (n, in_features), with no entry beyond ±input_bound, and y is (n,) or (n, 1).

    >>> x, y, _, _ = data.load("digits")
    >>> certify_regressor(TwoLayerReLU(64, 100), x, y).trivial
    4.0
    """
    bounds.check_delta(delta)
    checks.check_positive("input_bound", input_bound)
    weights = _exact_weights(layer, "certify_regressor", x)
    empirical = _truncated_risk(weights, x, y, truncation, input_bound)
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
    )


def truncated_risk(layer: TwoLayerReLU, x: Any, y: Any, truncation: float = 2.0) -> float:
    """The mean of min((layer(x) − y)², truncation²), in float64."""
    return _truncated_risk(_exact_weights(layer, "truncated_risk", x), x, y, truncation, math.inf)


def _truncated_risk(
    weights: Weights, x: Any, y: Any, truncation: float, input_bound: float
) -> float:
    checks.check_positive("truncation", truncation)
    targets = _targets(y, x)
    return math.fsum(
        float((output[:, 0] - targets[rows]).square().clamp(max=truncation**2).sum())
        for rows, output in exact.outputs(weights, x, input_bound)
    ) / len(targets)


def _exact_weights(layer: TwoLayerReLU, user: str, x: Any) -> Weights:
    weights = exact.weights(layer, user, x)
    if layer.out_features != 1:
        raise ValueError(f"the bounds are for one output, and the layer has {layer.out_features}")
    return weights


def _norm(weights: Weights, threshold: float) -> float:
    bias = 0.0 if weights.output_bias is None else float(weights.output_bias)
    norm = float(reference.path_norm(weights)) + abs(bias - threshold)
    checks.check_nonnegative("the path norm", norm)
    return norm


def _targets(y: Any, x: Any) -> Tensor:
    targets = checks.as_finite_tensor("y", y, exact.FLOAT64)
    if len(x) == 0 or targets.shape not in ((len(x),), (len(x), 1)):
        raise ValueError(
            f"y has shape {tuple(targets.shape)} for {len(x)} rows of x; expected (n,), n ≥ 1"
        )
    return targets.flatten()
