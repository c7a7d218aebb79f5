"""The record of a training run: its history, its events, and the steps at which it is logged."""

import bisect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

from pathnet.dispatch import checks
from pathnet.training.settings import EVAL_STEPS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

VALIDATIONS = 20
PER_DECADE = 10
MOST_SKIPPED = 50
"""A run ends once this many steps in a row were not finite."""

Kind = Literal["restart", "growth", "undoing", "fallback", "start kept", "constant"]
Record = int | Literal["log"] | Iterable[int] | None


@dataclass
class History:
    """Lists of equal length, with an entry for each step that `fit` records.

    Attributes:
        step: the number of steps taken.
        loss: the mean loss of the batches since the entry before, without the penalty. At step 0
            it is the loss on all the rows of a table, or on a DataLoader's first 1,024 or so.
        norm: the path norm at that step.
        width: the number of neurons at that step.
        validation_loss: the loss on the validation data at that step, or NaN if not measured.

    >>> x = torch.randn(200, 8)
    >>> y = x[:, 0].abs()
    >>> fit(TwoLayerReLU(8, 20), x, y, penalty=0, steps=30, record=[0, 10]).history.step
    [0, 10, 30]
    """

    step: list[int] = field(default_factory=list)
    loss: list[float] = field(default_factory=list)
    norm: list[float] = field(default_factory=list)
    width: list[int] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)

    def add(
        self, step: int, loss: float, norm: float, width: int, validation_loss: float = math.nan
    ) -> None:
        """Append one entry to each list.

        Args:
            step: the number of steps taken.
            loss: the training loss.
            norm: the path norm.
            width: the number of neurons.
            validation_loss: the validation loss, or NaN.

        >>> History().add(step=50, loss=0.2, norm=3.0, width=100)
        """
        self.step.append(step)
        self.loss.append(loss)
        self.norm.append(norm)
        self.width.append(width)
        self.validation_loss.append(validation_loss)

    def plot(self) -> "Figure":
        """Plot the loss, the path norm and the width against the step.

        Returns:
            A matplotlib figure with three panels.

        Raises:
            ImportError: if matplotlib is not installed.

        >>> x = torch.randn(200, 8)
        >>> y = x[:, 0].abs()
        >>> result = fit(TwoLayerReLU(8, 20), x, y, penalty=1e-3, steps=200)
        >>> result.history.plot().savefig("history.png")
        """
        from matplotlib import pyplot

        figure, panels = pyplot.subplots(1, 3, figsize=(11, 3), layout="constrained")
        series = {"loss": self.loss, "path norm": self.norm, "width": self.width}
        for axes, (title, values) in zip(panels, series.items(), strict=True):
            axes.plot(self.step, values, label="training")
            axes.set(title=title, xlabel="step", yscale="log")
        points = zip(self.step, self.validation_loss, strict=True)
        if measured := [(step, loss) for step, loss in points if not math.isnan(loss)]:
            panels[0].plot(*zip(*measured, strict=True), "o-", markersize=3, label="validation")
            panels[0].legend()
        return figure


class Event(NamedTuple):
    """Something that the solver did. docs/solver.md lists the kinds."""

    step: int
    kind: Kind
    detail: str


class RecentLosses:
    """The batches' losses since the last history entry. They stay on the device until `add_up`.

    A loss that is not finite marks a skipped step.
    """

    def __init__(self) -> None:
        self.pending: list[Tensor] = []
        self.total, self.count = 0.0, 0  # of the finite ones
        self.skipped_in_a_row = 0  # it stays at MOST_SKIPPED once it gets there

    def add_up(self) -> None:
        losses = torch.cat(self.pending).tolist() if self.pending else []
        finite = [loss for loss in losses if math.isfinite(loss)]
        self.total += math.fsum(finite)
        self.pending, self.count = [], self.count + len(finite)
        for loss in losses:
            if self.skipped_in_a_row < MOST_SKIPPED:
                self.skipped_in_a_row = 0 if math.isfinite(loss) else self.skipped_in_a_row + 1

    def take_mean(self) -> float:
        """Return the mean of the finite losses, and start again from none."""
        self.add_up()
        mean = self.total / self.count if self.count else math.nan
        self.total, self.count = 0.0, 0
        return mean

    def as_record(self) -> dict[str, Any]:
        return {
            "recent_losses": [loss for some in self.pending for loss in some.tolist()],
            "earlier_losses": [self.total, self.count],
            "skipped_in_a_row": self.skipped_in_a_row,
        }

    def restore(self, record: dict[str, Any], like: Tensor) -> None:
        self.pending = [like.new_tensor(record["recent_losses"])]
        self.total, self.count = record.get("earlier_losses", (0.0, 0))
        self.skipped_in_a_row = record.get("skipped_in_a_row", 0)


class LogSchedule:
    """The steps at which the history grows and the callback runs. The last step is always one."""

    def __init__(self, record: Record, steps: int) -> None:
        self._steps, self._between_validations = steps, 1
        if record is None:
            record = EVAL_STEPS
            self._between_validations = record * max(1, steps // (record * VALIDATIONS))
        self.chosen: Sequence[int]
        if isinstance(record, str):
            if record != "log":
                raise ValueError(
                    f'record is {record!r}; expected an integer, "log" or a list of steps'
                )
            count = math.ceil(PER_DECADE * math.log10(steps))
            self.chosen = sorted({round(10 ** (i / PER_DECADE)) for i in range(count)})
        elif isinstance(record, Iterable) and getattr(record, "ndim", None) != 0:
            self.chosen = sorted({_checked_integer("a step in record", step, 0) for step in record})
            if self.chosen and self.chosen[-1] > steps:
                raise ValueError(
                    f"record has step {self.chosen[-1]}, but steps is {steps}; "
                    f"list only steps from 0 to {steps}"
                )
        else:
            spacing = _checked_integer("record", record, least=1)
            self.chosen = range(spacing, steps, spacing)

    def __contains__(self, step: int) -> bool:
        return self.after(step - 1) == step

    def after(self, step: int) -> int:
        index = bisect.bisect_right(self.chosen, step)
        return min(self.chosen[index], self._steps) if index < len(self.chosen) else self._steps

    def validates(self, step: int) -> bool:
        return step % self._between_validations == 0 or step == self._steps


def _checked_integer(name: str, value: Any, least: int) -> int:
    value = value.item() if hasattr(value, "item") else value
    checks.check_count(name, value, least)
    return value
