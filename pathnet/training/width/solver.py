"""The solver, which is `fit`'s default mode. docs/solver.md explains it."""

import copy
import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from pathnet.kernels.contract import Weights
from pathnet.training.data.batches import Source, generator_for
from pathnet.training.history import Event, Kind
from pathnet.training.settings import EVAL_STEPS, FULL_RATE, RunSettings
from pathnet.training.width import constant, growth, refit, shrink, step_size
from pathnet.training.width.neurons import Neurons
from pathnet.training.width.objective import Objective
from pathnet.training.width.policy import Policy
from pathnet.training.width.sampler import MOST_ROWS, EvalSampler

WORKING_WIDTH = 128
"""The width at first, unless the layer is narrower."""

ROUNDS = 50
"""About how many of a run's evaluations try changes."""

QUIET = 0.05
"""The learning rate may double while the steps' noise, less their progress, is under this fraction
of the objective. A raised rate halves at twice that noise, and any rate where the noise exceeds the
objective."""

CROWDED, CHEAP_WEIGHTS = 0.1, 2**16
"""The width doubles while its neurons stay alive and the penalty is under this fraction of the
objective. Up to this many weights it does so at once. Past that it waits for a round without
progress, and for a tenth of the run."""

FEW_INPUTS = 8
"""With more inputs, the output weights are refitted only at the end. Earlier, that would memorise
the rows with neurons that have yet to learn, at a norm which Adam is slow to undo."""

STALLED = 0.01
"""A run has stalled if its first third improves on the best constant by less than this fraction."""

SLIGHT = 1e-3
"""A fraction of the objective that hardly counts. The last merging and pruning may cost it."""

_STORED_NAMES = {"lr_scale": "gain", "lr_just_doubled": "on_trial", "next_doubling": "next_rise"}
"""The fields of `SolverState` that have other names in a checkpoint."""


@dataclass
class SolverState:
    width: int  # dead neurons are replaced up to this width
    lr_scale: float = 1.0
    lr_just_doubled: bool = False
    failures: int = 0  # each doubles the wait before the learning rate may double again
    next_doubling: int = 0
    widened_at: int = 0
    fell_back_at: int | None = None
    events: list[Event] = field(default_factory=list)


class Solver(Policy):
    """Chooses the initial neurons, the width and the step size, by what lowers the objective.

    `kept` holds the neurons with the "best" objective so far, the weights of the "earlier"
    evaluation, and the factors of the last "balance", in case it must be undone.
    """

    def __init__(
        self, settings: RunSettings, objective: Objective, source: Source, like: Weights
    ) -> None:
        super().__init__(settings, objective)
        self._preconditioner = step_size.Preconditioner(objective)
        self.sampler = EvalSampler(source, objective, like, settings.seed)
        self.widest = width = settings.width
        self.state = SolverState(min(WORKING_WIDTH, width) if settings.penalty else width)
        self.kept: dict[str, Neurons] = {}
        self._round_steps = EVAL_STEPS * max(1, settings.steps // (EVAL_STEPS * ROUNDS))

    def copy(self) -> "Solver":
        twin = copy.copy(self)
        twin.state = dataclasses.replace(self.state, events=list(self.state.events))
        twin.kept = dict(self.kept)
        return twin

    def note(self, step: int, kind: Kind, detail: str) -> None:
        self.state.events.append(Event(step, kind, detail))

    def rates(self) -> list[float]:
        if self.state.fell_back_at is not None:
            return super().rates()
        lr, unit = self.settings.rates[0], self._preconditioner.bias_unit
        return [lr * unit if name.endswith("bias") else lr for name in Weights._fields]

    def centre(self) -> Tensor | None:
        if self.state.fell_back_at is not None or self.sampler.like.hidden_bias is None:
            return None
        return self._preconditioner.centre

    def rate_factor(self, step: int) -> float:
        return self.settings.rate_factor(step, self.state.fell_back_at) * self.state.lr_scale

    def objective_at(self, step: int) -> Objective:
        return self.sampler.at(step)

    def restart(self, objective: Objective) -> Neurons:
        """Return the best constant, and new neurons beside it.

        If they add nothing to it, it is a saddle that they might never leave, so they start alone.
        """
        flat, generator = self.sampler.constant_layer(), generator_for(self.settings.seed, 2)
        neurons = growth.grown(flat, self.state.width, objective, generator, fills=True)
        level = objective.of(flat.weights)
        if not objective.of(neurons.weights) < level - SLIGHT * abs(level):
            zero = constant.as_neurons(0 * self.sampler.constant, flat.weights)
            neurons = growth.grown(zero, self.state.width, objective, generator, fills=True)
        return neurons.rescaled(self._balancing(neurons), objective.power)

    def adapt(self, neurons: Neurons, step: int) -> Neurons:
        if step == self.settings.steps:
            return self._finish(neurons, self.sampler.at(step, MOST_ROWS), step)
        if self.state.fell_back_at is not None:
            return super().adapt(neurons, step)
        if step % self._round_steps == 0:
            neurons = self._round(neurons, self.sampler.at(step), step)
        self.kept.pop("earlier", None)
        if (step + EVAL_STEPS) % self._round_steps == 0:
            self.kept["earlier"] = neurons.without_state().cloned()
        return neurons

    def _round(self, neurons: Neurons, objective: Objective, step: int) -> Neurons:
        """Keep or undo the last round's changes, and make new ones."""
        settings, number = self.settings, step // self._round_steps
        neurons, improved = self._keep_or_undo(neurons, objective, step)
        if number % 2 and neurons.weights.hidden_weight.shape[1] <= FEW_INPUTS:
            neurons = self._refitted(neurons, objective, step)
        if settings.penalty:
            if 3 * (step - self._round_steps) < settings.steps <= 3 * step:
                self._fall_back_if_stalled(neurons, objective, step)
            neurons = self._living(neurons, objective, step)
            if number % 4 == 0:
                neurons = shrink.merged(neurons, objective, slack=0)
            if step <= FULL_RATE * settings.steps:
                if number % 2:
                    self._widen_if_crowded(neurons, objective, step, improved)
                generator = generator_for(settings.seed, 1, step)
                neurons = growth.grown(neurons, self.state.width, objective, generator)
        if improved:
            factors = self._balancing(neurons)
            self.kept["balance"] = Neurons({"factors": factors})
            neurons = neurons.rescaled(factors, objective.power)
        return neurons

    def _keep_or_undo(
        self, neurons: Neurons, objective: Objective, step: int
    ) -> tuple[Neurons, bool]:
        """Return the neurons to go on from, and whether they beat the best before them."""
        state, kept, weights = self.state, self.kept, neurons.weights
        if "earlier" in kept:
            weights, value, noise = step_size.averaged(kept["earlier"].weights, weights, objective)
        else:
            value, noise = objective.of(weights), 0.0
        best = objective.of(kept["best"].weights) if "best" in kept else math.inf
        had_doubled, state.lr_just_doubled = state.lr_just_doubled, False
        balance = kept.pop("balance", None)
        if improved := value < best:
            kept["best"] = neurons.with_weights(weights).cloned()
            if had_doubled:
                state.failures = 0
            if best < math.inf:
                noise -= best - value  # that much of the noise has paid for itself
        elif "best" in kept and (had_doubled or not value <= best + abs(best)):
            cause = "doubling lr did not help" if had_doubled else "the objective doubled"
            return self._back_to_best(step, cause), False
        elif balance and len(balance.tensors["factors"]) == neurons.width:
            neurons = neurons.rescaled(1 / balance.tensors["factors"], objective.power)
        if self.settings.schedule is None:
            self._adapt_lr(noise, abs(value), step)
        return neurons, improved

    def _back_to_best(self, step: int, cause: str) -> Neurons:
        state = self.state
        if self.settings.schedule is None:
            state.lr_scale /= 2
        state.failures += 1
        state.next_doubling = step + self._round_steps * 2**state.failures
        self.note(step, "undoing", f"{cause}; back to the best state, at {state.lr_scale:.3g} × lr")
        return self.kept["best"].cloned()

    def _adapt_lr(self, noise: float, value: float, step: int) -> None:
        state, settings = self.state, self.settings
        tolerated = 2 * QUIET * settings.rate_factor(step) if state.lr_scale > 1 else 1
        if noise > tolerated * value:
            state.lr_scale /= 2
        elif noise < QUIET * value and state.next_doubling <= step < FULL_RATE * settings.steps:
            state.lr_scale, state.lr_just_doubled = 2 * state.lr_scale, True

    def _balancing(self, neurons: Neurons) -> Tensor:
        lr = self.settings.rates[0] * self.state.lr_scale
        return self._preconditioner.balancing(neurons.weights, lr)

    def _refitted(self, neurons: Neurons, objective: Objective, step: int) -> Neurons:
        """Refit the output weights. On drawn rows, the fit must also win on a second draw."""
        if len(objective.samples.x) < min(MOST_ROWS, self.sampler.rows):
            return neurons
        changed = refit.refitted(neurons, objective, generator_for(self.settings.seed, 4, step))
        if changed is neurons or self.sampler.rows <= MOST_ROWS:
            return changed
        other = self.sampler.at(step + 1, MOST_ROWS)
        return changed if other.of(changed.weights) < other.of(neurons.weights) else neurons

    def _widen_if_crowded(
        self, neurons: Neurons, objective: Objective, step: int, improved: bool
    ) -> None:
        state, weights = self.state, neurons.weights
        count = state.width * (weights.hidden_weight.shape[1] + len(weights.output_weight))
        has_waited = 10 * (step - state.widened_at) >= self.settings.steps
        is_due = count <= CHEAP_WEIGHTS or (has_waited and not improved)
        if is_due and state.width < self.widest and neurons.width >= 0.9 * state.width:
            y, norm = objective.output_and_norm(weights)
            if objective.penalty.value(norm) < CROWDED * objective.value(y, norm):
                state.width, state.widened_at = min(self.widest, 2 * state.width), step
                self.note(step, "growth", f"up to width {state.width}")

    def _fall_back_if_stalled(self, neurons: Neurons, objective: Objective, step: int) -> None:
        """If the run has stalled, have it begin again from the given layer, and keep the best."""
        flat = objective.of(self.sampler.constant_layer().weights)
        best, value = self._better(neurons, objective)
        if not value < flat - STALLED * abs(flat):
            self.state.fell_back_at, self.state.lr_scale = step, 1.0
            self.kept["best"] = best.cloned()
            self.note(step, "fallback", "no better than a constant; training the given layer")

    def _better(self, neurons: Neurons, objective: Objective) -> tuple[Neurons, float]:
        """Return the better of these neurons and the best that are kept, and its objective."""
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

    def as_checkpoint(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        kept, fields = self.kept.items(), dataclasses.asdict(self.state).items()
        tensors = {f"{name}/{key}": t for name, own in kept for key, t in own.tensors.items()}
        return tensors, {_STORED_NAMES.get(name, name): value for name, value in fields}

    def restore(self, tensors: dict[str, Tensor], record: dict[str, Any]) -> None:
        """An earlier version's record lacks some entries, and has some that are no longer used."""
        for name, default in vars(self.state).items():
            setattr(self.state, name, record.get(_STORED_NAMES.get(name, name), default))
        self.state.events = [Event(*event) for event in self.state.events]
        for key, tensor in tensors.items():
            name, own = key.split("/")
            self.kept.setdefault(name, Neurons({})).tensors[own] = tensor
