"""Choosing the penalty on held-out data, along a warm-started path."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from pathnet.layer import TwoLayerReLU
from pathnet.optim import losses
from pathnet.training.data.batches import Samples
from pathnet.training.fit import fit
from pathnet.training.settings import Shrink

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PATIENCE = 2
"""The path may end after this many penalties in a row that bring no improvement."""

IMPROVEMENT = 0.02
"""The fraction by which the held-out loss must fall to count as an improvement."""

CLEAR_CHANGE = 0.05
"""The fraction by which a loss must change to show that the network has learned something."""

FRESH_LENGTH = 0.3
"""The length of a new neuron's input weights. Longer ones linger, as false feature importance."""

FINAL_LENGTH = 8
"""The last run takes this many times the steps of a run on the path."""


@dataclass
class PenaltyPath:
    """What an estimator measured at each penalty that it tried, from the largest down.

    Each list has one entry for each penalty. The losses and the norm are those of the standardised
    data that training sees.

    Attributes:
        penalty: the multiplier of the path norm.
        training_loss: the mean loss on the training rows.
        validation_loss: the mean loss on the held-out rows.
        norm: the layer's path norm.
        width: the layer's number of neurons.

    >>> PenaltyPath(penalty=[0.1, 0.01], validation_loss=[0.5, 0.2]).best
    1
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
        """Plot the losses and the path norm against the penalty. This needs matplotlib.

        Returns:
            The matplotlib figure.

        Raises:
            ValueError: if the path is empty, since no penalty was chosen on held-out rows.

        >>> from pathnet.sklearn import PathNormRegressor
        >>> X = np.random.default_rng(0).random((200, 3))
        >>> PathNormRegressor(steps=20).fit(X, X[:, 0]).path_.plot().savefig("path.png")
        """
        from matplotlib import pyplot

        if not self.penalty:
            raise ValueError(
                "the path is empty: there was one penalty, or no row to hold out; fit with "
                'penalty="auto" and enough rows'
            )
        figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
        # One place for each penalty: they usually fall by a constant factor, and may be 0.
        left.plot(self.training_loss, "o-", label="training")
        left.plot(self.validation_loss, "o-", label="held out")
        right.plot(self.norm, "o-")
        places = range(0, len(self.penalty), math.ceil(len(self.penalty) / 5))
        for axes, name in ((left, "loss"), (right, "path norm")):
            axes.axvline(self.best, color="k", linestyle=":", label="chosen")
            axes.set(xlabel="penalty", ylabel=name)
            axes.set_xticks(places, [f"{self.penalty[place]:.2g}" for place in places])
        left.legend()
        return figure


def default_penalties(n: int, in_features: int) -> list[float]:
    """Return eight penalties, falling threefold from about where the best network is a constant."""
    largest = 0.6 * math.sqrt(math.log(2 * in_features) / n)
    return [largest / 3**index for index in range(8)]


@dataclass(frozen=True)
class Trainer:
    """Calls `fit` on scaled samples. All its runs take their seeds from one generator."""

    loss: str
    outputs: int
    width: int
    steps: int
    batch_size: int
    lr: float
    generator: np.random.Generator

    def follow(
        self, penalties: Sequence[float], training: Samples, held_out: Samples
    ) -> PenaltyPath:
        """Train at each penalty in turn, from the layer that the last one left."""
        path, layer, improved_at = PenaltyPath(), self._without_neurons(training.x), 0
        for index, penalty in enumerate(penalties):
            layer = self._continue(layer, training, penalty, self.steps, "drop")
            path.penalty.append(penalty)
            path.training_loss.append(self._mean_loss(layer, training))
            path.validation_loss.append(self._mean_loss(layer, held_out))
            path.norm.append(layer.path_norm().item())
            path.width.append(layer.width)
            held_out_loss, training_loss = path.validation_loss, path.training_loss
            if held_out_loss[-1] < (1 - IMPROVEMENT) * held_out_loss[improved_at]:
                improved_at = index
            # Penalties that are all far too large leave every run alike. That is no minimum.
            fits_closer = training_loss[-1] < (1 - CLEAR_CHANGE) * training_loss[improved_at]
            has_learned = held_out_loss[improved_at] < (1 - CLEAR_CHANGE) * held_out_loss[0]
            overfits = held_out_loss[-1] > (1 + 2 * CLEAR_CHANGE) * held_out_loss[improved_at]
            if index - improved_at >= PATIENCE and fits_closer and (has_learned or overfits):
                break
        return path

    def final_layer(self, samples: Samples, penalty: float) -> TwoLayerReLU:
        """Train long from fresh weights, which scores better than going on from the path's."""
        start = self._without_neurons(samples.x)
        with warnings.catch_warnings():  # the start is not the user's, and a constant may be right
            warnings.filterwarnings("ignore", "fit set this layer's|fit found no network")
            return self._continue(start, samples, penalty, FINAL_LENGTH * self.steps, True)

    def _without_neurons(self, x: Tensor) -> TwoLayerReLU:
        d, k = x.shape[1], self.outputs
        return TwoLayerReLU.from_weights(*map(x.new_zeros, [(0, d), (0,), (k, 0), (k,)]))

    def _refilled(self, layer: TwoLayerReLU) -> TwoLayerReLU:
        """Return the layer at full width again. Its new neurons add nothing to the output yet."""
        rows, biases, columns, offsets = (p.detach() for p in layer.parameters())
        count, d = self.width - layer.width, layer.in_features
        fresh = rows.new_tensor(
            self.generator.normal(0, FRESH_LENGTH / math.sqrt(d + 1), (count, d + 1))
        )
        return TwoLayerReLU.from_weights(
            torch.cat([rows, fresh[:, :d]]),
            torch.cat([biases, fresh[:, d]]),
            torch.cat([columns, columns.new_zeros(len(columns), count)], 1),
            offsets,
        )

    def _continue(
        self, layer: TwoLayerReLU, samples: Samples, penalty: float, steps: int, shrink: Shrink
    ) -> TwoLayerReLU:
        result = fit(
            self._refilled(layer),
            samples.x,
            samples.target,
            sample_weight=samples.weight,
            penalty=penalty,
            loss=self.loss,
            steps=steps,
            batch_size=self.batch_size,
            lr=self.lr,
            shrink=shrink,
            seed=int(self.generator.integers(2**31)),
            progress=False,
        )
        if result.interrupted:
            raise KeyboardInterrupt
        return result.layer

    @torch.no_grad()
    def _mean_loss(self, layer: TwoLayerReLU, samples: Samples) -> float:
        assert samples.weight is not None
        function, total = losses.resolve(self.loss), 0.0
        samples = samples._replace(weight=samples.weight / samples.weight.mean())
        for x, target, weight in samples.chunks(max(layer.width, self.outputs)):
            total += float(losses.value(function, layer(x), target, weight)) * len(x)
        return total / len(samples.x)
