"""How large the default `fit`'s steps are: each neuron's balance, and a gain on the rate."""

import torch

from pathnet.kernels.contract import Weights
from pathnet.training.width.neurons import Neurons
from pathnet.training.width.objective import Objective

NOISE = 0.2
"""The fraction of the objective that the steps' own noise should make, at the full rate."""

LONGEST_STEP = 0.3
"""The gain takes no step past this fraction of a typical input weight."""

RISE, FALL = 3.0, 0.5
"""The most that one review changes the gain."""


def _balance(inputs: int) -> float:
    """A balanced neuron's mean input weight, as a fraction of its ‖a‖₁."""
    return 0.22 / (inputs + 1) ** 0.3


class Pace:
    def __init__(self, objective: Objective) -> None:
        x, self.objective = objective.probe.x, objective
        self.centre = x.mean(0)
        self.bias_unit = max(1.0, float((x - self.centre).square().mean().sqrt()))
        """Biases take steps this many times as long, as the inputs vary this much."""

    def _sizes(self, weights: Weights) -> tuple[torch.Tensor, torch.Tensor]:
        """Each neuron's mean input weight, in the coordinates of the steps, and its ‖a‖₁."""
        total, d = weights.hidden_weight.abs().sum(1), weights.hidden_weight.shape[1]
        if weights.hidden_bias is not None:
            total += (
                weights.hidden_bias + weights.hidden_weight @ self.centre
            ).abs() / self.bias_unit
        return total / (d + 1), weights.output_weight.abs().sum(0)

    def rebalance_(self, neurons: Neurons, lr: float) -> None:
        """Make output weights large and input weights small, but no smaller than one step.

        Adam moves every weight by about lr. A neuron so balanced turns quickly and dies slowly.
        """
        typical, outgoing = self._sizes(neurons.weights)
        wanted = (_balance(len(self.centre)) * typical * outgoing).sqrt().clamp(min=lr)
        neurons.rescale_((wanted / typical).nan_to_num(1, 1).clamp(1e-2, 1e2))

    def longest_rate(self, weights: Weights) -> float:
        masses = torch.mul(*self._sizes(weights)).cpu().double()
        heavy = float((masses.square().sum() / masses.sum()).nan_to_num())
        return LONGEST_STEP * (_balance(len(self.centre)) * heavy) ** 0.5

    def change_of_gain(
        self, earlier: Weights, now: Weights, value: float, rate_factor: float
    ) -> float:
        """Midway between two iterates half of their noise cancels, which measures it."""
        pairs = zip(earlier, now, strict=True)
        midway = Weights._make(None if a is None or b is None else (a + b) / 2 for a, b in pairs)
        before, between = float(self.objective.of(earlier)), float(self.objective.of(midway))
        excess = value + before - 2 * between - max(before - value, 0) / 2  # less that of progress
        if not excess > 0:
            return RISE
        return min(RISE, max(FALL, (NOISE * rate_factor * abs(between) / excess) ** 0.5))
