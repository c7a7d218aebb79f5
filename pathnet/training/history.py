"""The course of a training run."""

import bisect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pathnet.dispatch import checks
from pathnet.training.settings import REVIEW_STEPS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

VALIDATIONS = 20
PER_DECADE = 10

Kind = Literal["restart", "growth", "undoing", "fallback", "start kept", "constant"]
Record = int | Literal["log"] | Iterable[int] | None


@dataclass
class History:
    """Lists of equal length, with an entry for each step that `fit` records.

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


class Event(NamedTuple):
    """Something that the default `fit` did. docs/training.md lists the kinds."""

    step: int
    kind: Kind
    detail: str


class Calendar:
    """The steps at which the history grows and the callback runs. The last is always one."""

    def __init__(self, record: Record, steps: int) -> None:
        self._steps, self._between_validations = steps, 1
        if record is None:
            record = REVIEW_STEPS
            self._between_validations = record * max(1, steps // (record * VALIDATIONS))
        self.chosen: Sequence[int]
        if isinstance(record, str):
            if record != "log":
                raise ValueError(f'record is {record!r}; expected a number, "log" or some steps')
            count = math.ceil(PER_DECADE * math.log10(steps))
            self.chosen = sorted({round(10 ** (i / PER_DECADE)) for i in range(count)})
        elif isinstance(record, Iterable):
            self.chosen = sorted(set(map(_whole_step, record)))
            if self.chosen and self.chosen[-1] > steps:
                raise ValueError(f"record has step {self.chosen[-1]}, and the run has {steps}")
        else:
            checks.check_count("record", record)
            self.chosen = range(record, steps, record)

    def after(self, step: int) -> int:
        index = bisect.bisect_right(self.chosen, step)
        return min(self.chosen[index], self._steps) if index < len(self.chosen) else self._steps

    def validates(self, step: int) -> bool:
        return step % self._between_validations == 0 or step == self._steps


def _whole_step(step: Any) -> int:
    step = step.item() if hasattr(step, "item") else step
    checks.check_count("a step in record", step)
    return step
