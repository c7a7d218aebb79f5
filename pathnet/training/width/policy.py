"""What a periodic evaluation does in the modes that keep the optimiser's own dynamics."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from pathnet.kernels.contract import Weights
from pathnet.training.settings import RunSettings
from pathnet.training.width import shrink
from pathnet.training.width.neurons import Neurons
from pathnet.training.width.objective import Objective


class Policy:
    """Follows the user's learning rates and schedule, and drops dead neurons."""

    def __init__(self, settings: RunSettings, objective: Objective) -> None:
        self.settings, self.objective = settings, objective

    def copy(self) -> "Policy":
        """Return a policy whose `adapt` leaves this one as it is."""
        return self

    def rates(self) -> list[float]:
        """Return each parameter's learning rate, in the order of `Weights`."""
        lr = self.settings.lr
        if isinstance(lr, Mapping):
            return [lr.get(name, lr["hidden_weight"]) for name in Weights._fields]
        return [lr] * len(Weights._fields)

    def centre(self) -> Tensor | None:
        """Return the point around which Adam sees the inputs, or None for the origin."""
        return None

    def rate_factor(self, step: int) -> float:
        return self.settings.rate_factor(step)

    def objective_at(self, step: int) -> Objective:
        """Return the objective on the rows on which changes are evaluated at this step."""
        return self.objective

    def adapt(self, neurons: Neurons, step: int) -> Neurons:
        """Return the neurons to go on with. The given ones are never changed in place."""
        return self._living(neurons, self.objective_at(step), step)

    def jitter(self, step: int) -> float:
        """Return how far a dead weight strays from zero. The proximal step leaves exact zeros."""
        if self.settings.method == "proximal":
            return 0.0
        return max(self.settings.rates) * self.rate_factor(step - 1)

    def _living(self, neurons: Neurons, objective: Objective, step: int) -> Neurons:
        dead = shrink.dead_neurons(neurons.weights, objective, self.jitter(step))
        return shrink.without(neurons, dead) if len(dead) else neurons

    def as_checkpoint(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the policy's tensors, each with a "/" in its name, and its JSON record."""
        return {}, {}

    def restore(self, tensors: dict[str, Tensor], record: dict[str, Any]) -> None:
        pass
