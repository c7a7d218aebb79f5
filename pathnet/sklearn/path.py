"""Choosing the penalty on held-out data, along a warm-started path."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch

from pathnet.layer import TwoLayerReLU
from pathnet.training import losses
from pathnet.training.batches import Samples
from pathnet.training.fit import fit

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PATIENCE = 2
"""The path ends after this many penalties in a row that are no better than the best."""


@dataclass
class PenaltyPath:
    """Lists of equal length, with an entry for each penalty tried, from the largest down.

    The losses and the norm are in the scaled units that training sees.
    """

    penalty: list[float] = field(default_factory=list)
    training_loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    norm: list[float] = field(default_factory=list)
    width: list[int] = field(default_factory=list)

    @property
    def best(self) -> int:
        """The index of the least validation loss."""
        return int(np.argmin(self.validation_loss))

    def plot(self) -> "Figure":
        """The losses and the path norm against the penalty. Needs matplotlib.

        >>> model.path_.plot().savefig("path.png")
        """
        from matplotlib import pyplot

        if not self.penalty:
            raise ValueError("the path is empty: there was one penalty, or no row to hold out")
        figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
        left.plot(self.penalty, self.training_loss, "o-", label="training")
        left.plot(self.penalty, self.validation_loss, "o-", label="held out")
        right.plot(self.penalty, self.norm, "o-")
        for axes, name in ((left, "loss"), (right, "path norm")):
            axes.axvline(self.penalty[self.best], color="k", linestyle=":", label="chosen")
            axes.set(xlabel="penalty", ylabel=name, xscale="log")
            axes.invert_xaxis()
        left.legend()
        return figure


def default_penalties(n: int, in_features: int) -> list[float]:
    """Falling threefold, from about where the best network is a constant."""
    return [math.sqrt(math.log(2 * in_features) / n) * TOP / RATIO**index for index in range(COUNT)]


TOP, RATIO, COUNT, FINAL, SHRINK = 0.6, 3, 8, 3, True


@dataclass(frozen=True)
class Trainer:
    """Runs of `fit` that each continue from an earlier layer."""

    loss: str
    width: int
    steps: int
    batch_size: int
    lr: float
    generator: np.random.Generator

    def start(self, samples: Samples, outputs: int) -> TwoLayerReLU:
        x = samples.x
        rows, biases, columns = x.new_empty(0, x.shape[1]), x.new_empty(0), x.new_empty(outputs, 0)
        return TwoLayerReLU.from_weights(rows, biases, columns, x.new_zeros(outputs))

    def _refilled(self, layer: TwoLayerReLU) -> TwoLayerReLU:
        """Fresh neurons take the places of the dead. They add nothing to the output yet."""
        rows, biases, columns, offsets = (p.detach() for p in layer.parameters())
        count, d = self.width - layer.width, layer.in_features
        fresh = rows.new_tensor(self.generator.normal(0, (d + 1) ** -0.5, (count, d + 1)))
        return TwoLayerReLU.from_weights(
            torch.cat([rows, fresh[:, :d]]),
            torch.cat([biases, fresh[:, d]]),
            torch.cat([columns, columns.new_zeros(len(columns), count)], 1),
            offsets,
        )

    def train(
        self, layer: TwoLayerReLU, samples: Samples, penalty: float, length: int = 1
    ) -> TwoLayerReLU:
        result = fit(
            self._refilled(layer),
            samples.x,
            samples.target,
            sample_weight=samples.weight,
            penalty=penalty,
            loss=self.loss,
            steps=length * self.steps,
            batch_size=self.batch_size,
            lr=self.lr,
            seed=int(self.generator.integers(2**31)),
            progress=False,
            shrink=SHRINK,
        )
        if result.interrupted:
            raise KeyboardInterrupt
        return result.layer

    @torch.no_grad()
    def mean_loss(self, layer: TwoLayerReLU, samples: Samples) -> float:
        assert samples.weight is not None
        function, output = losses.resolve(self.loss), layer(samples.x)
        return float(
            losses.value(function, output, samples.target, samples.weight / samples.weight.mean())
        )

    def follow(
        self, layer: TwoLayerReLU, penalties: Sequence[float], training: Samples, held_out: Samples
    ) -> tuple[PenaltyPath, TwoLayerReLU]:
        """The path, and its best layer."""
        path, best = PenaltyPath(), layer
        for index, penalty in enumerate(penalties):
            layer = self.train(layer, training, penalty)
            path.penalty.append(penalty)
            path.training_loss.append(self.mean_loss(layer, training))
            path.validation_loss.append(self.mean_loss(layer, held_out))
            path.norm.append(layer.path_norm().item())
            path.width.append(layer.width)
            if path.best == index:
                best = layer
            elif index - path.best >= PATIENCE:
                break
        return path, best
