"""Upper confidence bounds on a mean, from independent samples."""

import math
from collections.abc import Callable

import torch

SLACK = 1e-9
"""Added to each bound. It exceeds what rounding in the logarithms can take away."""


def error_bound(errors: int, n: int, delta: float, bits: int = 0) -> float:
    """Return the rate U with P(Binomial(n, U) ≤ errors) = δ 2⁻ᵇⁱᵗˢ, rounded up."""
    counts = torch.arange(errors + 1, dtype=torch.float64, device="cpu")
    ways = math.lgamma(n + 1) - (counts + 1).lgamma() - (n - counts + 1).lgamma()
    level = math.log(delta) - bits * math.log(2)

    def is_refuted(rate: float) -> bool:
        terms = ways + counts * math.log(rate) + (n - counts) * math.log1p(-rate)
        return float(terms.logsumexp(0)) <= level

    return _least_refuted(is_refuted, 0.0) if errors < n else 1.0


def mean_bound(mean: float, n: int, delta: float) -> float:
    """Return the U ≥ mean with n kl(mean, U) = ln(1/δ), rounded up, for losses in [0, 1]."""

    def is_refuted(rate: float) -> bool:
        sides = (mean, rate), (1 - mean, 1 - rate)
        return n * sum(p * math.log(p / q) for p, q in sides if p > 0) >= -math.log(delta)

    return _least_refuted(is_refuted, mean) if mean < 1 - SLACK else 1.0


def _least_refuted(is_refuted: Callable[[float], bool], low: float) -> float:
    """Find by bisection the smallest rate from `low` to 1 that the data refute."""
    high = 1.0
    while high - low > SLACK / 10:
        middle = (low + high) / 2
        if is_refuted(middle):
            high = middle
        else:
            low = middle
    return min(1.0, high + SLACK)
