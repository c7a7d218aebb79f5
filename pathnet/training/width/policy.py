"""What a review does to the neurons and to the step size, in the modes that keep the dynamics."""

from typing import Any

from torch import Tensor

from pathnet.training.settings import RunSettings
from pathnet.training.width import shrink
from pathnet.training.width.neurons import Neurons
from pathnet.training.width.objective import Objective


class Policy:
    """Changes nothing, or with `shrink` drops dead neurons."""

    def __init__(self, settings: RunSettings, objective: Objective) -> None:
        self.settings, self.objective = settings, objective

    def stepping(self, names: list[str]) -> tuple[RunSettings, Tensor | None]:
        """The optimiser's settings for parameters of these names, and the centre of its inputs."""
        return self.settings, None

    def rate_factor(self, step: int) -> float:
        return self.settings.rate_factor(step)

    def objective_at(self, step: int) -> Objective:
        """That on which this step's review tries its changes."""
        return self.objective

    def review(self, neurons: Neurons, step: int) -> Neurons:
        """It may also change them in place."""
        return self._living(neurons, self.objective_at(step), step)

    def jitter(self, step: int) -> float:
        """How far a dead weight strays from zero. The proximal step leaves exact zeros."""
        s = self.settings
        return max(s.rates) * self.rate_factor(step - 1) * (s.method != "proximal")

    def _living(self, neurons: Neurons, objective: Objective, step: int) -> Neurons:
        dead = shrink.dead_neurons(neurons.weights, objective, self.jitter(step))
        return shrink.without(neurons, dead) if len(dead) else neurons

    def saved(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Its part of a checkpoint."""
        return {}, {}

    def restore(self, tensors: dict[str, Tensor], record: dict[str, Any]) -> None:
        pass
