"""What a certificate holds, and how it prints."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Certificate:
    """A bound on the risk, as the sum of three terms. It prints as a table.

    Attributes:
        risk: The name of what is bounded.
        empirical: The first term: the mean of `loss` on the data.
        complexity: The second: the cost of the path norm, or of a code's bits. Held-out data add 0.
        confidence: The third: the cost of holding with probability 1 − δ.
        trivial: The risk that no network can exceed.
        norm: The path norm, with the output bias and the threshold as one more neuron, or None if
            the bound does not use it.
        level: The integer ℓ at which a path norm's bound was taken, or None.
        n: The number of samples.
        delta: δ, the probability that the bound fails.
        baseline: For a classifier, the error on the data of always predicting the largest class.
        loss: The name of the loss that stands in for the risk on the data.
        plain: The error rate on the data, or the mean squared error without truncation.
        constant_risk: For a regressor, the risk on the data of always predicting the mean.
        bits: The length of a short code, or None.

    >>> x = torch.rand(1000, 3)
    >>> found = certify_held_out(TwoLayerReLU(3, 10), x, x[:, 0] > 0.5)
    >>> found.n, found.bound >= found.empirical
    (1000, True)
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
        """The bound on the risk: the sum of the three terms."""
        return self.empirical + self.complexity + self.confidence

    @property
    def vacuous(self) -> bool:
        """Whether the bound says nothing, since it is not below `trivial`."""
        return self.bound >= self.trivial

    @property
    def beats_baseline(self) -> bool | None:
        """Whether the bound is below `baseline`, or None for a regressor."""
        return None if self.baseline is None else self.bound < self.baseline

    @property
    def beats_a_guess(self) -> bool:
        """Whether the bound is below the risk, on the data, of a constant prediction."""
        limits = self.trivial, self.baseline, self.constant_risk
        return all(limit is None or self.bound < limit for limit in limits)

    def __str__(self) -> str:
        source, cost = "held-out rows", ""
        if self.bits is not None:
            source, cost = "its code's length", f"{self.bits} bits"
        elif self.norm is not None:
            source, cost = "its path norm", f"path norm {self.norm:.4g}, ℓ = {self.level}"
        plain = "" if self.plain is None else f"; the plain error is {self.plain:.4f}"
        rows = {
            "empirical": f"{self.empirical:.4f}  ({self.loss}{plain})",
            "complexity": f"{self.complexity:.4f}  ({cost})" if cost else None,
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
    """Round up to four decimals, so that the printed bound still holds."""
    return math.ceil(bound * 1e4) / 1e4
