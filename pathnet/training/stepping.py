"""A run's optimiser steps: in the CPU's native loop, as CUDA graphs, or one by one."""

import math
import time
from collections.abc import Iterator, Sequence

from torch import Tensor

from pathnet.dispatch import checks
from pathnet.kernels.contract import RuleName, Settings, StepRun, Weights
from pathnet.optim import graph, losses
from pathnet.optim.batch import Batch
from pathnet.optim.losses import LossFunction
from pathnet.optim.penalty import Penalty
from pathnet.optim.proximal import prox_weights_
from pathnet.optim.runner import StepRunner
from pathnet.optim.update import DeviceSettings, Update, state_of
from pathnet.sharding.ranks import Ranks
from pathnet.training.data.batches import Batches, Samples, Source
from pathnet.training.settings import EVAL_STEPS, RESPONSE_SECONDS, RunSettings
from pathnet.training.width.neurons import Neurons, key_of

LEAST_CAPACITY = 256
ADAM_EPS = 1e-8


def capacity(width: int, most: int) -> int:
    """Return the padded width of a layer in a CUDA graph: a power of two, so few graphs are needed.

    The spare neurons are all zeros, and so get no gradient.
    """
    return max(width, min(most, max(LEAST_CAPACITY, 1 << (width - 1).bit_length())))


class Stepper:
    """Holds the neurons that are being trained, and takes steps on them.

    A step's route depends only on the width, the batch's shape and the source's fixed sample. So
    it is the same wherever the run was resumed or recorded.
    """

    _padded: Neurons

    def __init__(
        self, settings: RunSettings, loss: LossFunction, source: Source, ranks: Ranks | None
    ) -> None:
        self._settings, self._loss, x = settings, loss, source.fixed_sample.x
        self._density = int(x.count_nonzero()) / x.numel()
        # The native loop and graphs need a built-in loss, and no work on the host between steps.
        self._is_proximal = settings.method == "proximal"
        self._native_loss = None if ranks or self._is_proximal else losses.native_form(loss)
        replays = self._native_loss is not None and graph.has_graphs(x)
        self._runner = StepRunner(replays, ranks, compares_batches=not source.is_table)
        self._device_settings = DeviceSettings(x, skipped=0)
        # The proximal step takes the penalty's place in the gradient.
        self._penalty = Penalty(0.0 if self._is_proximal else settings.penalty, settings.allowance)
        self._rule: RuleName = "momentum" if settings.momentum else "sgd"
        if settings.method == "adam":
            self._rule = "adam"
        self._seconds = math.inf  # for each neuron and step, in the last run of steps

    @property
    def skipped_steps(self) -> int:
        return int(self._device_settings.skipped)

    @skipped_steps.setter
    def skipped_steps(self, count: int) -> None:
        self._device_settings.skipped.fill_(count)

    def neurons(self) -> Neurons:
        """Return the neurons, in the memory that the steps write to."""
        return self._padded.first(self.width)

    def weights(self) -> Weights:
        """Return weights that each fill their storage. They are copies if the layer is padded."""
        if self.width == self._padded.width:
            return self._padded.weights
        return self.neurons().without_state().cloned().weights

    def configure(self, rates: Sequence[float], centre: Tensor | None) -> None:
        """Set each parameter's learning rate and the inputs' centre. `adopt` must follow."""
        s, self._centre, self._factor = self._settings, centre, math.nan
        if s.method == "adam":
            shared = Settings(0.0, *s.betas, ADAM_EPS, decoupled_decay=s.weight_decay)
        else:
            shared = Settings(0.0, beta1=s.momentum, coupled_decay=s.weight_decay)
        self._rates, self._other_settings, self._room = rates, shared[1:], 0

    def adopt(self, neurons: Neurons) -> None:
        """Train these neurons from now on, in their own memory. Missing state starts at zero."""
        settings, width = self._settings, neurons.width
        room = capacity(width, settings.width) if self._runner.replays else width
        neurons, states = neurons.padded(room), []
        for name, weight in neurons.weights._asdict().items():
            entry = neurons.state(name)
            is_trained = weight is not None and name not in settings.frozen
            states.append(state_of(self._rule, weight, entry) if is_trained else None)
            neurons.tensors.update({key_of(name, part): t for part, t in entry.items()})
        if room == self._room:  # the prepared steps and their graphs stay valid
            for key, tensor in self._padded.tensors.items():
                tensor.copy_(neurons.tensors[key])
        else:
            self._runner.clear()
            self._padded, self._room = neurons, room
            self._update = Update(
                weights=neurons.weights,
                order=checks.order_of(settings.norm),
                rule=self._rule,
                states=states,
                settings=self._device_settings,
                centre=self._centre,
                power=settings.power,
                output_scale=settings.applied_scale,
                density=self._density,
            )
        self.width = width

    def most_steps(self) -> int:
        """Return how many steps to ask batches for. The native loop cannot stop between them."""
        if not self._seconds:
            return EVAL_STEPS
        return max(1, int(RESPONSE_SECONDS / (self._seconds * max(self.width, 64))))

    def steps(self, batches: Batches, factors: Sequence[float]) -> Iterator[Tensor]:
        """Step on each batch, with lr times its factor. Yield the losses wherever it can stop.

        Nothing waits for a GPU, except under the proximal method.
        """
        start = time.perf_counter()
        if (found := self._native_steps(batches, factors)) is not None:
            self._seconds = (time.perf_counter() - start) / (len(found) * max(self.width, 64))
            yield found
            return
        self._seconds = 0.0
        # Each batch gets memory of its own, since a matmul's rounding depends on its alignment.
        for rows, factor in zip(batches.rows, factors, strict=True):
            self._set_rates(factor)
            yield self._step(batches.samples.take(rows))[None]

    def _set_rates(self, factor: float) -> None:
        if factor != self._factor:
            rows = [Settings(rate * factor, *self._other_settings) for rate in self._rates]
            self._device_settings.set(rows, self._penalty)
            self._factor = factor

    def _native_steps(self, batches: Batches, factors: Sequence[float]) -> Tensor | None:
        if self._native_loss is None or not batches.rows.is_cpu:
            return None
        self._set_rates(1.0)
        numbers = self._settings.penalty, self._settings.allowance, self._density
        steps = StepRun(*batches.samples, batches.rows, factors, self._native_loss, *numbers)
        return self._update.run_native_loop(steps)

    def _step(self, samples: Samples) -> Tensor:
        """Return the step's loss, which is not finite if the step was skipped."""
        update, skipped = self._update, self._device_settings.skipped
        x = samples.x.to(update.weights.hidden_weight.dtype)
        batch = Batch(x, samples.target, self._loss, samples.weight)
        if self._native_loss is not None:
            return self._runner.step(update, batch)[0]
        before = skipped.clone()  # a user's loss can be finite where its gradient is not
        loss = self._runner.step(update, batch)[0].where(skipped == before, math.nan)
        if self._is_proximal and math.isfinite(loss):
            step = self._device_settings.rows[0].lr * self._settings.penalty * update.output_scale
            if step > 0:
                prox_weights_(update.weights, update.order, step)
        return loss
