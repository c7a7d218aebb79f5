"""What a review does to the neurons and to the step size. docs/training.md gives the reasons."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pathnet.kernels.contract import Weights
from pathnet.training.data.batches import generator_for
from pathnet.training.settings import REVIEW_STEPS, RunSettings
from pathnet.training.width import growth, shrink
from pathnet.training.width.neurons import Neurons
from pathnet.training.width.objective import Objective
from pathnet.training.width.pace import Pace

WORKING_WIDTH = 128
"""The width at first, unless the layer is narrower."""

CHANGES = 50
"""About how many of a run's reviews change anything."""

STALLED, CROWDED = 0.7, 0.1
"""The width doubles if a tenth of the run leaves this fraction of the objective, its neurons stay
alive, and the penalty is under that fraction."""

LIGHT = 0.03
"""Neurons under this fraction of the mean mass are tried for dropping."""

RELAPSE = 3.0
"""An objective this many times its best takes the run back there."""

WIDEST_MERGE = 4096

# The fractions of the run at which each kind of change ends.
LAST_RISE, LAST_GROWTH, LAST_BALANCE = 0.6, 0.7, 0.85


class Policy:
    """Changes nothing, or with `shrink` drops dead neurons."""

    gain = 1.0
    centre: Tensor | None = None

    def __init__(self, settings: RunSettings, objective: Objective) -> None:
        self.settings, self.objective = settings, objective

    def stepping(self, names: list[str]) -> RunSettings:
        """The settings of the optimiser, for parameters of these names."""
        return self.settings

    def opening(self, neurons: Neurons) -> Neurons:
        """The neurons that the first step gets. Those that are passed in stay as they are."""
        return neurons

    def review(self, neurons: Neurons, step: int) -> Neurons:
        """It may also change them in place."""
        return self._living(neurons, step) if self.settings.shrink else neurons

    def jitter(self, step: int) -> float:
        """How far a dead weight strays from zero. The proximal step leaves exact zeros."""
        s = self.settings
        return max(s.rates) * s.rate_factor(step - 1) * self.gain * (s.method != "proximal")

    def _living(self, neurons: Neurons, step: int, light: float = 0.0) -> Neurons:
        dead = shrink.dead_neurons(neurons.weights, self.objective, self.jitter(step), light)
        return shrink.without(neurons, dead) if len(dead) else neurons

    def saved(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Its part of a checkpoint."""
        return {}, {}

    def restore(self, tensors: dict[str, Tensor], record: dict[str, Any]) -> None:
        pass


@dataclass
class _Course:
    width: int  # to keep up
    gain: float = 1.0
    best: float | None = None  # the least objective so far
    judged_at: int = 0  # the step at which the width was last judged
    best_then: float | None = None


class Solver(Policy):
    """Lets the width and the step size follow the objective."""

    def __init__(self, settings: RunSettings, objective: Objective, has_bias: bool) -> None:
        super().__init__(settings, objective)
        self.pace, self.widest = Pace(objective), settings.width
        self.centre = self.pace.centre if has_bias else None
        self.course = _Course(
            min(WORKING_WIDTH, settings.width) if settings.penalty else settings.width
        )
        self.every = REVIEW_STEPS * max(1, settings.steps // (REVIEW_STEPS * CHANGES))
        self.kept: dict[
            str, Neurons
        ] = {}  # those of the "best" objective, and the "earlier" review

    @property
    def gain(self) -> float:  # type: ignore[override]
        return self.course.gain

    @property
    def _lr(self) -> float:
        return self.settings.rates[0] * self.gain

    def stepping(self, names: list[str]) -> RunSettings:
        lr, unit = self.settings.rates[0], self.pace.bias_unit
        if unit == 1:
            return self.settings
        rates = {name: lr * (unit if name.endswith("bias") else 1) for name in names}
        return dataclasses.replace(self.settings, lr=rates)

    def opening(self, neurons: Neurons) -> Neurons:
        if not self.settings.penalty:
            return neurons
        first = torch.arange(self.course.width, device=neurons.weights.hidden_weight.device)
        whole = self.objective.output(neurons.weights), self.objective.norm(neurons.weights)
        return self.restarted(neurons.select(first), *whole) or neurons

    def restarted(self, narrow: Neurons, y: Tensor, norm: Tensor) -> Neurons | None:
        """These neurons with small, random outputs, if the whole layer, of y and norm, is fresh.

        It is if they beat its objective, or if it is wider and does worse than its own mean output.
        """
        whole, flat = float(self.objective.value(y, norm)), y.mean(0).expand_as(y)
        if narrow.width < self.widest and whole > self.objective.value(flat.contiguous(), norm):
            whole = math.inf
        weights, generator = narrow.weights, generator_for(self.settings.seed, 2)
        noise = torch.randn(weights.output_weight.shape, generator=generator, device="cpu")
        noise = noise.to(weights.output_weight) * (2 / narrow.width) ** 0.5

        def gains(value: float, over: float) -> bool:
            return value < over - 0.03 * abs(over)

        least, chosen = math.inf, noise
        for outputs in (scale * noise for scale in (1, 0.1, 0.01, 0.001)):
            value = float(self.objective.of(weights._replace(output_weight=outputs)))
            if least == math.inf or gains(value, least):
                least, chosen = value, outputs
        if not gains(least, whole) and whole != math.inf:
            return None
        weights.output_weight.copy_(chosen)
        self.pace.rebalance_(narrow, self._lr)
        return narrow

    def review(self, neurons: Neurons, step: int) -> Neurons:
        if step % self.every == 0 or step == self.settings.steps:
            neurons = self._change(neurons, step)
        self.kept.pop("earlier", None)
        if (step + REVIEW_STEPS) % self.every == 0 and step < self.settings.steps:
            self.kept["earlier"] = neurons.without_state().cloned()
        return neurons

    def _change(self, neurons: Neurons, step: int) -> Neurons:
        settings, objective, course = self.settings, self.objective, self.course
        value, done = float(objective.of(neurons.weights)), step / settings.steps
        if course.best is not None and course.best > 0 and not value <= RELAPSE * course.best:
            neurons, value = self.kept["best"].cloned(), course.best
            course.gain /= 4 if settings.schedule is None else 1
        elif "earlier" in self.kept and settings.schedule is None:
            weights, factor = neurons.weights, settings.rate_factor(step)
            change = self.pace.change_of_gain(self.kept["earlier"].weights, weights, value, factor)
            # Long steps would bounce off the kink that an allowance makes.
            longest = 0 if settings.allowance else self.pace.longest_rate(weights)
            longest = max(1.0, longest / settings.rates[0])
            course.gain = min(
                course.gain * (change if done < LAST_RISE else min(change, 1)), longest
            )
        if done == 1:
            self.kept.clear()
            course.best = None
        elif math.isfinite(value) and (course.best is None or value < course.best):
            course.best, self.kept["best"] = value, neurons.cloned()

        if settings.penalty:
            neurons = self._living(neurons, step, LIGHT)
            if neurons.width <= WIDEST_MERGE and (done == 1 or step // self.every % 4 == 0):
                neurons = shrink.merged(neurons, objective, slack=1e-3 * (done == 1))
            if done < LAST_GROWTH:
                self._widen_if_crowded(neurons, step, value)
                generator = generator_for(settings.seed, 1, step)
                neurons = growth.grown(neurons, course.width, objective, generator)
        if done < LAST_BALANCE:
            self.pace.rebalance_(neurons, self._lr)
        return neurons

    def _widen_if_crowded(self, neurons: Neurons, step: int, value: float) -> None:
        course, objective = self.course, self.objective
        if course.best is None or 10 * (step - course.judged_at) < self.settings.steps:
            return
        stalls = course.best_then is not None and course.best > STALLED * course.best_then
        course.judged_at, course.best_then = step, course.best
        penalty = objective.penalty.value(objective.norm(neurons.weights))
        if stalls and neurons.width >= 0.9 * course.width and penalty < CROWDED * value:
            course.width = min(self.widest, 2 * course.width)

    def saved(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        kept = self.kept.items()
        tensors = {f"{name}/{key}": t for name, own in kept for key, t in own.tensors.items()}
        return tensors, dataclasses.asdict(self.course)

    def restore(self, tensors: dict[str, Tensor], record: dict[str, Any]) -> None:
        self.course = dataclasses.replace(self.course, **record)
        for key, tensor in tensors.items():
            name, own = key.split("/")
            self.kept.setdefault(name, Neurons({})).tensors[own] = tensor


def policy_for(settings: RunSettings, objective: Objective, weights: Weights) -> Policy:
    if settings.refines and all(w is None or w.requires_grad for w in weights):
        return Solver(settings, objective, weights.hidden_bias is not None)
    return Policy(settings, objective)
