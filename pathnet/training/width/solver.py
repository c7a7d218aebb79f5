"""The default `fit`, in which each change is a trial. docs/training.md gives the reasons."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from pathnet.kernels.contract import Weights
from pathnet.training.data.batches import Source, generator_for
from pathnet.training.history import Event, Kind
from pathnet.training.settings import FULL_RATE, REVIEW_STEPS, RunSettings
from pathnet.training.width import constant, growth, pace, refit, shrink
from pathnet.training.width.judge import MOST_ROWS, Judge
from pathnet.training.width.neurons import Neurons
from pathnet.training.width.objective import Objective
from pathnet.training.width.policy import Policy

WORKING_WIDTH = 128
"""The width at first, unless the layer is narrower."""

ROUNDS = 50
"""About how many of a run's reviews try changes."""

QUIET = 0.05
"""Twice the gain is tried while the steps' noise, less their progress, makes under this fraction of
the objective.

A raised gain halves at twice that noise, and any gain where the noise exceeds the objective."""

CROWDED, CHEAP_WEIGHTS = 0.1, 2**16
"""The width doubles while its neurons stay alive and the penalty is under this fraction of the
objective: at once up to this many weights, and from there after a round without progress, once in
a tenth of the run."""

FEW_INPUTS = 8
"""With more, outputs are refitted only at the end. Earlier, that would memorise the rows with
neurons that have yet to learn, at a norm which Adam is slow to undo."""

STALLED = 0.01
"""A run has stalled if a third of it gains less than this fraction on the best constant."""

SLIGHT = 1e-3
"""A fraction of the objective that hardly counts. The last merging and pruning may cost it."""


@dataclass
class _Course:
    width: int  # to keep up
    gain: float = 1.0
    on_trial: bool = False  # whether the gain has just been doubled
    failures: int = 0  # each of them doubles the wait for the next such trial
    next_rise: int = 0
    widened_at: int = 0
    fell_back_at: int | None = None
    events: list[Event] = field(default_factory=list)


class Solver(Policy):
    """Lets the start, the width and the step size follow the objective.

    `kept` has the neurons of the "best" objective, the weights of the "earlier" review, and the
    factors of the "balance" that is on trial.
    """

    def __init__(
        self, settings: RunSettings, objective: Objective, source: Source, like: Weights
    ) -> None:
        super().__init__(settings, objective)
        self.judge, self._pace = Judge(source, objective, like, settings.seed), pace.Pace(objective)
        self.widest = settings.width
        self.course = _Course(min(WORKING_WIDTH, self.widest) if settings.penalty else self.widest)
        self.kept: dict[str, Neurons] = {}
        self._every = REVIEW_STEPS * max(1, settings.steps // (REVIEW_STEPS * ROUNDS))

    def note(self, step: int, kind: Kind, detail: str) -> None:
        self.course.events.append(Event(step, kind, detail))

    def stepping(self, names: list[str]) -> tuple[RunSettings, Tensor | None]:
        if self.course.fell_back_at is not None:
            return self.settings, None
        lr, unit = self.settings.rates[0], self._pace.bias_unit
        rates = {name: lr * (unit if name.endswith("bias") else 1) for name in names}
        settings = self.settings if unit == 1 else dataclasses.replace(self.settings, lr=rates)
        return settings, self._pace.centre if "hidden_bias" in names else None

    def rate_factor(self, step: int) -> float:
        return self.settings.rate_factor(step, self.course.fell_back_at) * self.course.gain

    def objective_at(self, step: int) -> Objective:
        return self.judge.at(step)

    def restart(self, objective: Objective) -> Neurons:
        """The best constant, and new neurons beside it.

        If they add nothing to it, it is a saddle that they might never leave, so they start alone.
        """
        flat, generator = self.judge.constant_layer(), generator_for(self.settings.seed, 2)
        neurons = growth.grown(flat, self.course.width, objective, generator, fills=True)
        level = objective.of(flat.weights)
        if not objective.of(neurons.weights) < level - SLIGHT * abs(level):
            zero = constant.as_neurons(0 * self.judge.constant, flat.weights)
            neurons = growth.grown(zero, self.course.width, objective, generator, fills=True)
        self._rebalance_(neurons)
        return neurons

    def review(self, neurons: Neurons, step: int) -> Neurons:
        if step == self.settings.steps:
            return self._finish(neurons, self.judge.at(step, MOST_ROWS), step)
        if self.course.fell_back_at is not None:
            return super().review(neurons, step)
        if step % self._every == 0:
            neurons = self._round(neurons, self.judge.at(step), step)
        self.kept.pop("earlier", None)
        if (step + REVIEW_STEPS) % self._every == 0:
            self.kept["earlier"] = neurons.without_state().cloned()
        return neurons

    def _round(self, neurons: Neurons, objective: Objective, step: int) -> Neurons:
        """Give the verdict on the last round's trials, and begin new ones."""
        settings, number = self.settings, step // self._every
        neurons, gained = self._verdict(neurons, objective, step)
        if number % 2 and neurons.weights.hidden_weight.shape[1] <= FEW_INPUTS:
            neurons = self._refitted(neurons, objective, step)
        if settings.penalty:
            if 3 * (step - self._every) < settings.steps <= 3 * step:
                self._fall_back_if_stalled(neurons, objective, step)
            neurons = self._living(neurons, objective, step)
            if number % 4 == 0:
                neurons = shrink.merged(neurons, objective, slack=0)
            if step <= FULL_RATE * settings.steps:
                if number % 2:
                    self._widen_if_crowded(neurons, objective, step, gained)
                generator = generator_for(settings.seed, 1, step)
                neurons = growth.grown(neurons, self.course.width, objective, generator)
        if gained:
            self.kept["balance"] = Neurons({"factors": self._rebalance_(neurons)})
        return neurons

    def _verdict(self, neurons: Neurons, objective: Objective, step: int) -> tuple[Neurons, bool]:
        """The neurons to go on from, and whether the round has beaten the best before it."""
        course, kept, adapts = self.course, self.kept, self.settings.schedule is None
        if "earlier" in kept:
            calm, value, noise = pace.calmed(kept["earlier"].weights, neurons.weights, objective)
        else:
            calm, value, noise = neurons.weights, objective.of(neurons.weights), 0.0
        best = objective.of(kept["best"].weights) if "best" in kept else math.inf
        was_on_trial, course.on_trial, balance = course.on_trial, False, kept.pop("balance", None)
        if gained := value < best:
            kept["best"] = neurons.with_weights(calm).cloned()
            course.failures *= not was_on_trial
            noise -= best - value if best < math.inf else 0  # that much of it has paid its way
        elif "best" in kept and (was_on_trial or not value <= best + abs(best)):
            course.gain /= 2 if adapts else 1
            course.failures += 1
            course.next_rise = step + self._every * 2**course.failures
            cause = "twice the gain did not help" if was_on_trial else "the objective doubled"
            self.note(
                step, "undoing", f"{cause}; back to the best state, at gain {course.gain:.3g}"
            )
            return kept["best"].cloned(), False
        elif balance and len(balance.tensors["factors"]) == neurons.width:
            neurons.rescale_(1 / balance.tensors["factors"], objective.power)
        bearable = 2 * QUIET * self.settings.rate_factor(step) if course.gain > 1 else 1
        if adapts and noise > bearable * abs(value):
            course.gain /= 2
        elif adapts and noise < QUIET * abs(value):
            course.on_trial = course.next_rise <= step < FULL_RATE * self.settings.steps
            course.gain *= 2 if course.on_trial else 1
        return neurons, gained

    def _rebalance_(self, neurons: Neurons) -> Tensor:
        factors = self._pace.balancing(neurons.weights, self.settings.rates[0] * self.course.gain)
        neurons.rescale_(factors, self.objective.power)
        return factors

    def _refitted(self, neurons: Neurons, objective: Objective, step: int) -> Neurons:
        """A fit to drawn rows needs many of them, and must also be better on a second draw."""
        if len(objective.probe.x) < min(MOST_ROWS, self.judge.rows):
            return neurons
        changed = refit.refitted(neurons, objective, generator_for(self.settings.seed, 4, step))
        if changed is neurons or self.judge.rows <= MOST_ROWS:
            return changed
        other = self.judge.at(step + 1, MOST_ROWS)
        return changed if other.of(changed.weights) < other.of(neurons.weights) else neurons

    def _widen_if_crowded(
        self, neurons: Neurons, objective: Objective, step: int, gained: bool
    ) -> None:
        course, weights = self.course, neurons.weights
        count = course.width * (weights.hidden_weight.shape[1] + len(weights.output_weight))
        has_waited = 10 * (step - course.widened_at) >= self.settings.steps
        is_due = count <= CHEAP_WEIGHTS or (has_waited and not gained)
        if is_due and course.width < self.widest and neurons.width >= 0.9 * course.width:
            y, norm = objective.output_and_norm(weights)
            if objective.penalty.value(norm) < CROWDED * objective.value(y, norm):
                course.width, course.widened_at = min(self.widest, 2 * course.width), step
                self.note(step, "growth", f"up to width {course.width}")

    def _fall_back_if_stalled(self, neurons: Neurons, objective: Objective, step: int) -> None:
        """The run then begins again. The best state so far stays, as a rival at the end."""
        flat = objective.of(self.judge.constant_layer().weights)
        best, value = self._better(neurons, objective)
        if not value < flat - STALLED * abs(flat):
            self.course.fell_back_at, self.course.gain, self.kept["best"] = step, 1.0, best.cloned()
            self.note(step, "fallback", "no gain on a constant; the plain recipe takes the rest")

    def _better(self, neurons: Neurons, objective: Objective) -> tuple[Neurons, float]:
        """Of these and the best that are kept, with their objective."""
        value, best = objective.of(neurons.weights), self.kept.get("best")
        if best and not value <= (least := objective.of(best.weights)):
            return best, least
        return neurons, value

    def _finish(self, last: Neurons, objective: Objective, step: int) -> Neurons:
        neurons = self._better(last, objective)[0]
        if neurons is not last:
            self.note(step, "undoing", "back to the best state, which beats the last")
        self.kept.clear()
        neurons = self._refitted(neurons, objective, step)
        if not self.settings.penalty:
            return neurons
        value = objective.of(neurons.weights)
        neurons = shrink.merged(neurons, objective, SLIGHT / 2)
        return shrink.pruned(neurons, objective, value + SLIGHT * abs(value))

    def saved(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        kept = self.kept.items()
        tensors = {f"{name}/{key}": t for name, own in kept for key, t in own.tensors.items()}
        return tensors, dataclasses.asdict(self.course)

    def restore(self, tensors: dict[str, Tensor], record: dict[str, Any]) -> None:
        """A release's record has fewer entries, and some that are no longer needed."""
        known = {name: value for name, value in record.items() if name in vars(self.course)}
        self.course = dataclasses.replace(self.course, **known)
        self.course.events = [Event(*event) for event in self.course.events]
        for key, tensor in tensors.items():
            name, own = key.split("/")
            self.kept.setdefault(name, Neurons({})).tensors[own] = tensor
