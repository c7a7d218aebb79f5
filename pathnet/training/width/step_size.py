"""The size of the solver's steps: Adam's coordinates, the neurons' balance, and the noise."""

import math

from torch import Tensor

from pathnet.kernels.contract import Weights
from pathnet.training.width.objective import Objective

OUTLIER = 1e4
"""A row with an entry this many times the usual largest one says nothing of the inputs' scale."""


class Preconditioner:
    """The coordinates in which the solver runs Adam.

    Attributes:
        centre: the (d,) mean of the inputs.
        bias_unit: their standard deviation, or 1 if that is more. Biases take steps this many
            times as long as weights do.
    """

    def __init__(self, objective: Objective) -> None:
        x, self._power = objective.samples.x, objective.power
        sizes = x.abs().amax(1)
        if sizes.any():
            x = x[sizes / OUTLIER <= sizes[sizes > 0].sort().values[(sizes > 0).sum() // 2]]
        self.centre = x.mean(0)
        deviation = float((x - self.centre).square().mean().sqrt())
        if not math.isfinite(deviation):
            raise ValueError(
                f"x has values up to {float(sizes.max()):.3g}, whose squares overflow {x.dtype}; "
                "rescale x, or replace its fill values"
            )
        self.bias_unit = max(1.0, deviation)

    def balancing(self, weights: Weights, lr: float) -> Tensor:
        """Return factors that make output weights large and input weights small, down to one step.

        Adam moves every weight by about lr. A neuron so balanced turns quickly and dies slowly.
        """
        total, entries = weights.hidden_weight.abs().sum(1), len(self.centre) + 1
        if weights.hidden_bias is not None:
            centred = weights.hidden_bias + weights.hidden_weight @ self.centre
            total += centred.abs() / self.bias_unit
        typical, outgoing = total / entries, weights.output_weight.abs().sum(0)
        fraction = 0.6 / entries**0.3  # of ‖a‖₁, for a balanced neuron's mean input weight
        balanced = (fraction * typical**self._power * outgoing) ** (1 / (self._power + 1))
        return (balanced.clamp(min=lr) / typical).nan_to_num(1, 1).clamp(1e-2, 1e2)


Pace = Preconditioner  # its name in 0.3


def averaged(earlier: Weights, now: Weights, objective: Objective) -> tuple[Weights, float, float]:
    """Return the better of `now` and the midpoint, its objective, and what noise adds to `now`'s.

    Midway between two iterates half of their noise cancels, which measures it.
    """
    pairs = zip(earlier, now, strict=True)
    midway = Weights._make(None if a is None or b is None else (a + b) / 2 for a, b in pairs)
    before, between, value = map(objective.of, (earlier, midway, now))
    noise = value + before - 2 * between - max(before - value, 0) / 2  # less that of progress
    return (midway, between, noise) if between < value else (now, value, noise)
