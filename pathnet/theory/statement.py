"""What a certificate holds, and how it prints."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Certificate:
    """A bound on the risk, as the sum of three terms. It prints as a table.

    Attributes:
        risk: what is bounded.
        empirical: the mean of `loss` on the data.
        complexity: the price of the path norm, or of a code's bits. Held-out rows have none.
        confidence: the price of 1 − δ.
        trivial: the risk that no network can exceed.
        norm: the path norm, with the output bias and the threshold as one more neuron.
        level: the whole number ℓ at which the bound was taken. Only a path norm's bound has these.
        baseline: for a classifier, the error on the data of always answering the largest class.
        loss: the name of the loss that stands in for the risk on the data.
        plain: the error rate on the data, or the mean squared error with no truncation.
        constant_risk: for a regressor, the risk on the data of always answering the mean.
        bits: the length of a short code.
    """

    risk: str
    empirical: float
    complexity: float
    confidence: float
    trivial: float
    norm: float | None
    level: int | None
    n: int
    delta: float
    baseline: float | None = None
    loss: str = "loss"
    plain: float | None = None
    constant_risk: float | None = None
    bits: int | None = None

    @property
    def bound(self) -> float:
        return self.empirical + self.complexity + self.confidence

    @property
    def vacuous(self) -> bool:
        return self.bound >= self.trivial

    @property
    def beats_baseline(self) -> bool | None:
        return None if self.baseline is None else self.bound < self.baseline

    @property
    def beats_a_guess(self) -> bool:
        """Whether the bound is under the risk, on the data, of a constant answer."""
        limits = self.trivial, self.baseline, self.constant_risk
        return all(limit is None or self.bound < limit for limit in limits)

    def __str__(self) -> str:
        source, price = "held-out rows", ""
        if self.bits is not None:
            source, price = "its code's length", f"{self.bits} bits"
        elif self.norm is not None:
            source, price = "its path norm", f"path norm {self.norm:.4g}, ℓ = {self.level}"
        plain = "" if self.plain is None else f"; the plain error is {self.plain:.4f}"
        rows = {
            "empirical": f"{self.empirical:.4f}  ({self.loss}{plain})",
            "complexity": price and f"{self.complexity:.4f}  ({price})",
            "confidence": f"{self.confidence:.4f}  (n = {self.n})",
            "bound": f"{rounded_up(self.bound):.4f}",
            "vacuous": f"{'yes' if self.vacuous else 'no'}  (trivial from {self.trivial:g} up)",
        }
        if self.baseline is not None:
            verdict = "yes" if self.beats_baseline else "no"
            rows["beats larger class"] = f"{verdict}  (which errs on {self.baseline:.4f})"
        lines = [f"Certified {self.risk}, with probability {1 - self.delta:.10g}, from {source}"]
        lines += [f"  {name:<20}{text}" for name, text in rows.items() if text]
        if not self.beats_a_guess:
            lines.append("This bound is no better than a guess. The network itself may be.")
        return "\n".join(lines)


def rounded_up(bound: float) -> float:
    """To four decimals, so that what is printed still holds."""
    return math.ceil(bound * 1e4) / 1e4
