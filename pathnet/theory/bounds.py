"""The bounds' terms, as functions of plain numbers."""

import math

from pathnet.dispatch.checks import check_count, check_nonnegative, check_positive

_ZETA_2 = math.pi**2 / 6  # the union over ℓ spends δ / (ζ(2) ℓ²) on each


def check_delta(delta: float) -> None:
    if not 0 < delta < 1:
        raise ValueError(f"delta is {delta}; expected a probability strictly between 0 and 1")


def rademacher_bound(norm: float, n: int, in_features: int, input_bound: float = 1.0) -> float:
    """A bound on the Rademacher complexity of all networks with at most this path norm.

    It is norm · max(r, 1) · √(2 ln(4(d + 1)) / n), for n inputs with each |xⱼ| ≤ r.
    """
    check_nonnegative("norm", norm)
    check_count("n", n)
    check_count("in_features", in_features)
    check_positive("input_bound", input_bound)
    return norm * max(input_bound, 1) * math.sqrt(2 * math.log(4 * (in_features + 1)) / n)


def confidence_term(level: int, n: int, delta: float, sides: int) -> float:
    """McDiarmid's deviation for losses in [0, 1], at the ℓ-th step of the union bound."""
    return math.sqrt((math.log(sides * _ZETA_2 / delta) + 2 * math.log(level)) / (2 * n))


def truncation_level(n: int, sigma: float = 0.0, tau0: float = 0.0) -> float:
    """Bₙ = 2 + max(τ₀, σ ln n), for noise with P(|ξ| > t) ≤ c₀ exp(−t²/σ) from t = τ₀ on."""
    check_count("n", n)
    check_nonnegative("sigma", sigma)
    check_nonnegative("tau0", tau0)
    return 2 + max(tau0, sigma * math.log(n))


def paper_gap(
    norm: float, n: int, in_features: int, truncation: float = 2.0, delta: float = 0.05
) -> float:
    """The right side of the paper's equation 5, as printed. For comparison, not for certifying."""
    check_nonnegative("norm", norm)
    check_count("n", n)
    check_count("in_features", in_features)
    check_positive("truncation", truncation)
    check_delta(delta)
    complexity = 4 * truncation * (norm + 1) * math.sqrt(2 * math.log(2 * in_features) / n)
    confidence = math.sqrt(2 * math.log(2 * _ZETA_2 * (1 + norm) ** 2 / delta) / n)
    return complexity + truncation**2 * confidence
