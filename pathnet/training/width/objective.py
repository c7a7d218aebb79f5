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

MOST_ACTIVATIONS, LEAST_ROWS = 2**22, 256
"""A forward runs in chunks of about `MOST_ACTIVATIONS`, and of at least `LEAST_ROWS` rows."""


@dataclass(frozen=True)
class Objective:
    """Loss + penalty on `samples`, as a function of a layer's stored weights."""

    samples: Samples
    loss: LossFunction
    penalty: Penalty
    order: int = 1
    power: int = 1
    output_scale: float = 1.0

    def on(self, samples: Samples) -> "Objective":
        return replace(self, samples=samples)

    def _forward(self, weights: Weights, order: int) -> tuple[Tensor, Tensor | None]:
        def evaluate(x: Tensor, order: int) -> tuple[Tensor, Tensor | None]:
            return functional.evaluate(
                x, weights, order, power=self.power, output_scale=self.output_scale
            )

        rows = max(LEAST_ROWS, MOST_ACTIVATIONS // max(1, len(weights.hidden_weight)))
        if len(self.samples.x) <= rows:
            return evaluate(self.samples.x, order)
        first, *others = self.samples.x.split(rows)
        y, norm = evaluate(first, order)
        return torch.cat([y, *(evaluate(x, 0)[0] for x in others)]), norm

    def output(self, weights: Weights) -> Tensor:
        return self._forward(weights, 0)[0]

    def norm(self, weights: Weights) -> Tensor:
        return functional.norm_of(weights, self.order, self.power, self.output_scale)

    def output_and_norm(self, weights: Weights) -> tuple[Tensor, Tensor]:
        y, norm = self._forward(weights, self.order)
        assert norm is not None
        return y, norm

    def mass_factors(self, weights: Weights) -> tuple[Tensor, Tensor]:
        """Return the two factors of each neuron's mass. The second is its output weights' norm."""
        incoming, outgoing = reference.neuron_norms(weights, self.order)
        return reference.raised(incoming, self.power) * self.output_scale, outgoing

    def loss_of(self, y: Tensor) -> Tensor:
        return losses.value(self.loss, y, self.samples.target, self.samples.weight)

    def value(self, y: Tensor, norm: Tensor) -> Tensor:
        return self.loss_of(y) + self.penalty.value(norm)

    def of(self, weights: Weights) -> float:
        return float(self.value(*self.output_and_norm(weights)))

    def grad_y(self, y: Tensor) -> Tensor:
        """Return the loss's gradient with respect to the output y."""
        return losses.value_and_gradient(self.loss, y, *self.samples[1:])[1]

    def grad_output_weight(self, weights: Weights, grad_y: Tensor) -> Tensor:
        """Return the loss's (k, m) gradient with respect to these neurons' output weights."""
        with torch.enable_grad():
            outputs = weights.output_weight.detach().requires_grad_()
            y = self.output(weights._replace(output_weight=outputs, output_bias=None))
            return torch.autograd.grad((y * grad_y).sum(), outputs)[0]

    def dual_norms(self, gradient: Tensor) -> Tensor:
        """For each neuron, return the most that the loss falls for a unit of its outgoing norm."""
        return gradient.abs().amax(0) if self.order == 1 else gradient.norm(dim=0)
