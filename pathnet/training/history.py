"""The course of a training run."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass
class History:
    """Lists of equal length, with an entry for every 50th step and for the last.

    `loss` is the mean data loss of the batches since the entry before. `validation_loss` is NaN
    where it was not measured.
    """

    step: list[int] = field(default_factory=list)
    loss: list[float] = field(default_factory=list)
    norm: list[float] = field(default_factory=list)
    width: list[int] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)

    def add(
        self, step: int, loss: float, norm: float, width: int, validation_loss: float = math.nan
    ) -> None:
        self.step.append(step)
        self.loss.append(loss)
        self.norm.append(norm)
        self.width.append(width)
        self.validation_loss.append(validation_loss)

    def plot(self) -> "Figure":
        """Loss, path norm and width against the step. Needs matplotlib.

        >>> x, y, _, _ = data.load("digits")
        >>> result = fit(TwoLayerReLU(64, 100), x, y, penalty=1e-3, steps=500)
        >>> result.history.plot().savefig("history.png")
        """
        from matplotlib import pyplot

        figure, panels = pyplot.subplots(1, 3, figsize=(11, 3), layout="constrained")
        series = {"loss": self.loss, "path norm": self.norm, "width": self.width}
        for axes, (title, values) in zip(panels, series.items(), strict=True):
            axes.plot(self.step, values, label="training")
            axes.set(title=title, xlabel="step", yscale="log")
        measured = [
            p for p in zip(self.step, self.validation_loss, strict=True) if not math.isnan(p[1])
        ]
        if measured:
            panels[0].plot(*zip(*measured, strict=True), "o-", markersize=3, label="validation")
            panels[0].legend()
        return figure
