"""The bounds' terms, as functions of plain numbers."""

import math

from pathnet.dispatch.checks import check_count, check_nonnegative, check_number, check_positive

_ZETA_2 = math.pi**2 / 6  # the union over ℓ spends δ / (ζ(2) ℓ²) on each


def check_delta(delta: float) -> None:
    """Raise unless `delta` is a probability strictly between 0 and 1."""
    check_number("delta", delta)
    if not 0 < delta < 1:
        raise ValueError(f"delta is {delta}; it must be a probability strictly between 0 and 1")


def rademacher_bound(norm: float, n: int, in_features: int, input_bound: float = 1.0) -> float:
    """Bound the Rademacher complexity of all networks with at most this path norm.

    Args:
        norm: The largest ℓ₁ path norm in the class.
        n: The number of samples.
        in_features: d, the size of each input.
        input_bound: r, the largest absolute value of an entry of an input.

    Returns:
        norm · max(r, 1) · √(2 ln(4(d + 1)) / n).

    Raises:
        ValueError: If an argument is out of range.
        TypeError: If an argument is not a number.

    >>> round(rademacher_bound(10.0, 60_000, 784), 3)
    0.164
    """
    check_nonnegative("norm", norm)
    check_count("n", n)
    check_count("in_features", in_features)
    check_positive("input_bound", input_bound)
    return norm * max(input_bound, 1) * math.sqrt(2 * math.log(4 * (in_features + 1)) / n)


def confidence_term(level: int, n: int, delta: float, sides: int) -> float:
    """Return McDiarmid's deviation for losses in [0, 1], at step `level` of the union bound."""
    return math.sqrt((math.log(sides * _ZETA_2 / delta) + 2 * math.log(level)) / (2 * n))


def truncation_level(n: int, sigma: float = 0.0, tau0: float = 0.0) -> float:
    """Return the paper's truncation Bₙ, for noise ξ with P(|ξ| > t) ≤ c₀ exp(−t²/σ) at t ≥ τ₀.

    Args:
        n: The number of samples.
        sigma: σ, in the targets' squared units. It is 0 for bounded noise.
        tau0: τ₀, in the targets' units.

    Returns:
        2 + max(τ₀, σ ln n).

    Raises:
        ValueError: If an argument is out of range.
        TypeError: If an argument is not a number.

    >>> truncation_level(1000, tau0=0.5)
    2.5
    """
    check_count("n", n)
    check_nonnegative("sigma", sigma)
    check_nonnegative("tau0", tau0)
    return 2 + max(tau0, sigma * math.log(n))


def paper_gap(
    norm: float, n: int, in_features: int, truncation: float = 2.0, delta: float = 0.05
) -> float:
    """Return the right side of the paper's equation 5, as printed.

    Use it for comparison, and `certify_regressor` for a bound that is proved.

    Args:
        norm: P, the network's ℓ₁ path norm.
        n: The number of samples.
        in_features: d, the size of each input.
        truncation: B. The squared loss is cut off at B².
        delta: δ, the probability that the bound fails.

    Returns:
        4B(P + 1) √(2 ln(2d) / n) + B² √(2 ln(2c(1 + P)² / δ) / n), with c = π²/6.

    Raises:
        ValueError: If an argument is out of range.
        TypeError: If an argument is not a number.

    >>> round(paper_gap(10.0, 60_000, 784), 2)
    1.45
    """
    check_nonnegative("norm", norm)
    check_count("n", n)
    check_count("in_features", in_features)
    check_positive("truncation", truncation)
    check_delta(delta)
    complexity = 4 * truncation * (norm + 1) * math.sqrt(2 * math.log(2 * in_features) / n)
    confidence = math.sqrt(2 * math.log(2 * _ZETA_2 * (1 + norm) ** 2 / delta) / n)
    return complexity + truncation**2 * confidence
