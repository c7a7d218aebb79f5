"""The training objective on some rows of the data, where changes to the network are tried."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pathnet import functional
from pathnet.kernels import reference
from pathnet.kernels.contract import Weights
from pathnet.optim import losses
from pathnet.optim.losses import LossFunction
from pathnet.optim.penalty import Penalty
from pathnet.training.data.batches import Samples


@dataclass(frozen=True)
class Objective:
    probe: Samples
    loss: LossFunction
    penalty: Penalty
    order: int = 1
    power: int = 1

    def on(self, samples: Samples) -> "Objective":
        return replace(self, probe=samples)

    def output(self, weights: Weights) -> Tensor:
        return functional.evaluate(self.probe.x, weights, 0, power=self.power)[0]

    def norm(self, weights: Weights) -> Tensor:
        return functional.norm_of(weights, self.order, self.power)

    def sides(self, weights: Weights) -> tuple[Tensor, Tensor]:
        """The two factors of each neuron's mass: the incoming and the outgoing."""
        incoming, outgoing = reference.neuron_norms(weights, self.order)
        return reference.raised(incoming, self.power), outgoing

    def loss_of(self, y: Tensor) -> Tensor:
        return losses.value(self.loss, y, self.probe.target, self.probe.weight)

    def value(self, y: Tensor, norm: Tensor) -> Tensor:
        return self.loss_of(y) + self.penalty.value(norm)

    def output_and_norm(self, weights: Weights) -> tuple[Tensor, Tensor]:
        y, norm = functional.evaluate(self.probe.x, weights, self.order, power=self.power)
        assert norm is not None
        return y, norm

    def of(self, weights: Weights) -> float:
        return float(self.value(*self.output_and_norm(weights)))

    def slopes(self, y: Tensor) -> Tensor:
        """The loss's gradient in y."""
        return losses.value_and_gradient(self.loss, y, *self.probe[1:])[1]

    def pulls(self, weights: Weights, slopes: Tensor) -> Tensor:
        """The loss's (k, m) gradient in these neurons' output weights."""
        with torch.enable_grad():
            outputs = weights.output_weight.detach().requires_grad_()
            y = self.output(weights._replace(output_weight=outputs, output_bias=None))
            return torch.autograd.grad((y * slopes).sum(), outputs)[0]

    def dual_norms(self, pulls: Tensor) -> Tensor:
        """For each neuron, the most that the loss falls for a unit of its outgoing norm."""
        return pulls.abs().amax(0) if self.order == 1 else pulls.norm(dim=0)
