"""One training run, and all the state that a checkpoint must hold."""

import dataclasses
import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from pathnet import hooks
from pathnet.dispatch import checks, inspection
from pathnet.kernels import internals, stored_step
from pathnet.kernels.contract import Weights
from pathnet.kernels.planning.overrides import use_route
from pathnet.layer import TwoLayerReLU
from pathnet.optim import graph
from pathnet.optim.losses import LossFunction
from pathnet.optim.penalty import Penalty
from pathnet.sharding.ranks import Ranks
from pathnet.training.data.batches import (
    Batches,
    Mismatch,
    Samples,
    Source,
    TableSource,
)
from pathnet.training.history import History
from pathnet.training.settings import REVIEW_STEPS, RunSettings
from pathnet.training.stepping import Stepper
from pathnet.training.width.neurons import Neurons
from pathnet.training.width.objective import Objective
from pathnet.training.width.policy import policy_for


class Run:
    def __init__(
        self,
        layer: TwoLayerReLU,
        settings: RunSettings,
        source: Source,
        loss: LossFunction,
        ranks: Ranks | None = None,
    ) -> None:
        self.ranks, self.is_share = ranks, layer.is_share
        self.settings, self.source, self.step, self.history = settings, source, 0, History()
        penalty, order = Penalty(settings.penalty, settings.allowance), checks.order_of(layer.norm)
        self.objective = Objective(source.probe, loss, penalty, order)
        self._original, x = layer, source.probe.x
        self._observed = (
            inspection.has_hooks(layer)
            or inspection.has_global_hooks()
            or inspection.has_gradient_hooks(layer.weights)
        )
        trainable = [w is not None and w.requires_grad for w in layer.weights]
        self._policy = policy_for(settings, self.objective, layer.weights)
        names = [name for name, w in layer.weights._asdict().items() if w is not None]
        density = int(x.count_nonzero()) / x.numel()
        self._stepper = Stepper(
            self._policy.stepping(names),
            loss,
            trainable,
            self._policy.centre,
            density,
            ranks,
            not isinstance(source, TableSource),
        )
        self._losses: list[Tensor] = []  # since the last review
        self._skipped_earlier = self._skipped_at_review = 0
        self._loss_outputs: Tensor | None = None

    def _original_neurons(self) -> Neurons:
        named = self._original.weights._asdict().items()
        return Neurons({name: w.detach() for name, w in named if w is not None})

    def start(self) -> None:
        with self._reviewing():
            self._adopt(self._policy.opening(self._original_neurons()).cloned())

    def _adopt(self, neurons: Neurons) -> None:
        self._stepper.adopt(neurons)

    def _own(self) -> Neurons:
        return self._stepper.neurons()

    def gathered(self) -> Neurons:
        return self._own()

    def any(self, flag: bool) -> bool:
        """Whether it is set on any rank."""
        return flag

    @property
    def width(self) -> int:
        return self._stepper.width

    @property
    def skipped_steps(self) -> int:
        return self._skipped_earlier + self._stepper.skipped_steps

    def layer(self) -> TwoLayerReLU:
        """The layer so far, of the original's class and with its hooks. It may share memory."""
        return inspection.with_weights(self._original, self._stepper.weights())

    def next_batches(self) -> Batches:
        left = min(REVIEW_STEPS - self.step % REVIEW_STEPS, self.settings.steps - self.step)
        most = 1 if self._observed else min(left, self._stepper.most_steps())
        return self.source.next_batches(self.step, most)

    def advance(self, batches: Batches) -> None:
        if self._observed:
            self._show(batches.samples.take(batches.rows[0]))
        steps = range(self.step, self.step + len(batches.rows))
        factors = [self.settings.rate_factor(step) * self._policy.gain for step in steps]
        self._losses.append(self._stepper.advance(batches, factors))
        self.step = steps.stop

    def _show(self, batch: Samples) -> None:
        """The fused step calls no module, so hooks that observe get a call of their own."""
        weights = self._stepper.neurons().weights.map(Tensor.contiguous)
        x = batch.x.to(weights.hidden_weight.dtype)
        hooks.show_step(self._original, weights, x, self.objective.on(batch).value, "fit")

    def review_is_due(self) -> bool:
        return self.step % REVIEW_STEPS == 0 or self.step == self.settings.steps

    def _reviewing(self) -> ExitStack:
        """At full precision. On a GPU it is on PyTorch, so that no further kernel is compiled."""
        stack = ExitStack()
        stack.enter_context(torch.no_grad())
        stack.enter_context(internals.no_autocast())
        if graph.has_graphs(self.objective.probe.x):
            stack.enter_context(use_route("formula"))
        return stack

    def review(self, validation: Samples | None) -> None:
        """Change the neurons if that is due, and add to the history."""
        recent, self._losses = torch.cat(self._losses), []
        skipped, self._skipped_at_review = (
            self.skipped_steps - self._skipped_at_review,
            self.skipped_steps,
        )
        if skipped == len(recent) and len(recent) in (REVIEW_STEPS, self.step):
            raise FloatingPointError(
                f"the loss or its gradient is not finite in any of the {skipped} steps up to step "
                f"{self.step}; lower lr, or rescale the data"
            )
        with self._reviewing():
            norm = self._finite_norm()
            if self.settings.shrink:
                self._change_neurons()
                norm = self._finite_norm()
            measured = (
                math.nan
                if validation is None
                else float(self._data_loss(self.objective.on(validation)))
            )
        loss = float(recent[recent.isfinite()].mean())
        self.history.add(self.step, loss, norm, self.width, measured)

    def _change_neurons(self) -> None:
        neurons = self._stepper.neurons()
        if (changed := self._policy.review(neurons, self.step)) is not neurons:
            self._adopt(changed)

    def _data_loss(self, objective: Objective) -> Tensor:
        return objective.loss_of(objective.output(self._stepper.neurons().weights))

    def _norm(self) -> Tensor:
        return self.objective.norm(self._stepper.neurons().weights)

    def _finite_norm(self) -> float:
        if not math.isfinite(norm := float(self._norm())):
            raise FloatingPointError(
                f"the weights are not finite, or too large to sum, at step {self.step}; "
                "lower lr, or rescale the data"
            )
        return norm

    def check_finite(self) -> None:
        """Nothing that is not finite may be saved or returned."""
        for name, tensor in self._stepper.neurons().tensors.items():
            if not stored_step.all_finite([torch.stack(tensor.aminmax())]):
                raise FloatingPointError(
                    f"{name} is not finite at step {self.step}; lower lr, or rescale the data"
                )

    def _loss_fingerprint(self) -> tuple[dict[str, Tensor], float | None]:
        """A callable is known by its value at the first layer's outputs, unless that is random."""
        if self.settings.loss != "callable":
            return {}, None
        with self._reviewing(), torch.random.fork_rng(devices=[]):
            if self._loss_outputs is None:
                self._loss_outputs = self.objective.output(self._original.weights)
            a, b = (float(self.objective.loss_of(self._loss_outputs.clone())) for _ in "ab")
        return {"loss/outputs": self._loss_outputs}, a if a == b and math.isfinite(a) else None

    def as_checkpoint(self, whole: bool = True) -> tuple[dict[str, Tensor], dict[str, Any]]:
        self.check_finite()
        neurons = self.gathered() if whole else self._own()
        kept, course = self._policy.saved()
        outputs, loss_value = self._loss_fingerprint()
        return neurons.tensors | kept | outputs, {
            "settings": self.settings.as_record() | self.source.record(),
            "step": self.step,
            "history": dataclasses.asdict(self.history),
            "recent_losses": [loss for losses in self._losses for loss in losses.tolist()],
            "skipped": [self.skipped_steps, self._skipped_at_review],
            "loss_value": loss_value,
            "policy": course,
        }

    def restore(self, tensors: dict[str, Tensor], record: dict[str, Any]) -> None:
        """Raises Mismatch if the checkpoint is another run's."""
        theirs = RunSettings.defaults() | record["settings"]
        for name, value in self.settings.as_record().items():
            if theirs[name] != value:
                raise Mismatch(name, theirs[name], value)
        kinds = [self._layer_kind(w) for w in (Neurons(tensors).weights, self._original.weights)]
        if kinds[0] != kinds[1]:
            raise Mismatch("layer, by its inputs, outputs and dtypes,", *kinds)
        tensors.pop("centred_bias", None)
        like = self.objective.probe.x
        tensors = {name: tensor.to(like.device) for name, tensor in tensors.items()}
        outputs = tensors.pop("loss/outputs", None)
        if self.source.resume(record["step"], theirs) and outputs is not None:
            self._loss_outputs = outputs
            saved, ours = record["loss_value"], self._loss_fingerprint()[1]
            if saved is not None and not math.isclose(saved, ours or 0, rel_tol=1e-4):
                raise Mismatch("loss, on fixed outputs,", saved, ours)
        kept = {name: tensors.pop(name) for name in list(tensors) if "/" in name}
        self._adopt(Neurons(tensors))
        self.step, self.history = record["step"], History(**record["history"])
        self._losses = [like.new_tensor(record["recent_losses"])]
        self._skipped_earlier, self._skipped_at_review = record.get("skipped", (0, 0))
        self._policy.restore(kept, record.get("policy", {}))

    def _layer_kind(self, weights: Weights) -> tuple[Any, ...]:
        sizes = weights.hidden_weight.shape[1], weights.output_weight.shape[0]
        return *sizes, *(w if w is None else w.dtype for w in weights)
