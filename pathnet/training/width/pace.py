"""How large the default `fit`'s steps are: their coordinates, the neurons' balance, their noise."""

from torch import Tensor

from pathnet.kernels.contract import Weights
from pathnet.training.width.objective import Objective


class Pace:
    def __init__(self, objective: Objective) -> None:
        x, self._power = objective.probe.x, objective.power
        self.centre = x.mean(0)
        self.bias_unit = max(1.0, float((x - self.centre).square().mean().sqrt()))
        """Biases take steps this many times as long, as the inputs vary this much."""

    def balancing(self, weights: Weights, lr: float) -> Tensor:
        """The factors that make output weights large and input weights small, down to one step.

        Adam moves every weight by about lr. A neuron so balanced turns quickly and dies slowly.
        """
        total, entries = weights.hidden_weight.abs().sum(1), len(self.centre) + 1
        if weights.hidden_bias is not None:
            centred = weights.hidden_bias + weights.hidden_weight @ self.centre
            total += centred.abs() / self.bias_unit
        typical, outgoing = total / entries, weights.output_weight.abs().sum(0)
        fraction = 0.6 / entries**0.3  # of ‖a‖₁, for a balanced neuron's mean input weight
        wanted = (fraction * typical**self._power * outgoing) ** (1 / (self._power + 1))
        return (wanted.clamp(min=lr) / typical).nan_to_num(1, 1).clamp(1e-2, 1e2)


def calmed(earlier: Weights, now: Weights, objective: Objective) -> tuple[Weights, float, float]:
    """The better of `now` and the point midway, its objective, and what noise adds to `now`'s.

    Midway between two iterates half of their noise cancels, which measures it.
    """
    pairs = zip(earlier, now, strict=True)
    midway = Weights._make(None if a is None or b is None else (a + b) / 2 for a, b in pairs)
    before, between, value = map(objective.of, (earlier, midway, now))
    noise = value + before - 2 * between - max(before - value, 0) / 2  # less that of progress
    return (midway, between, noise) if between < value else (now, value, noise)
