"""One training run, and all the state that a checkpoint must hold."""

import dataclasses
import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from pathnet.dispatch import checks, inspection
from pathnet.kernels import stored_step
from pathnet.kernels.contract import Weights
from pathnet.kernels.planning.overrides import use_route
from pathnet.layer import TwoLayerReLU
from pathnet.optim import graph, losses
from pathnet.optim.losses import LossFunction
from pathnet.optim.penalty import Penalty
from pathnet.sharding.ranks import Ranks
from pathnet.training.data.batches import (
    Batches,
    Mismatch,
    Samples,
    Source,
    TableSource,
    generator_for,
)
from pathnet.training.history import History
from pathnet.training.settings import REVIEW_STEPS, Settings
from pathnet.training.stepping import Stepper
from pathnet.training.width.neurons import Neurons
from pathnet.training.width.objective import Objective
from pathnet.training.width.policy import policy_for


class Run:
    def __init__(
        self,
        layer: TwoLayerReLU,
        settings: Settings,
        source: Source,
        loss: LossFunction,
        ranks: Ranks | None = None,
    ) -> None:
        self.ranks, self.is_share = ranks, layer.is_share
        self.settings, self.source, self.step, self.history = settings, source, 0, History()
        penalty, order = Penalty(settings.penalty, settings.allowance), checks.order_of(layer.norm)
        self.objective = Objective(source.probe, loss, penalty, order)
        self._original, x = layer, source.probe.x
        self._observed = inspection.has_hooks(layer) or inspection.has_gradient_hooks(layer.weights)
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
        self._loss_values: list[float] | None = None

    def _original_neurons(self) -> Neurons:
        named = self._original.weights._asdict().items()
        return Neurons({name: w.detach() for name, w in named if w is not None})

    def start(self) -> None:
        with self._reviewing():
            self._adopt(self._policy.opening(self._original_neurons()).cloned())

    def _adopt(self, neurons: Neurons) -> None:
        self._stepper.adopt(neurons)

    def gathered(self) -> Neurons:
        return self._stepper.neurons()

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
        weights = self._stepper.neurons().weights.map(Tensor.contiguous)
        return inspection.with_weights(self._original, weights)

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
        layer = self.layer()
        for mine, original in zip(layer.weights, self._original.weights, strict=True):
            for hook in (getattr(original, "_backward_hooks", None) or {}).values():
                if mine is not None and mine.requires_grad:
                    mine.register_hook(hook)
        backward = layer._backward_hooks or layer._backward_pre_hooks
        with torch.set_grad_enabled(bool(backward or inspection.has_gradient_hooks(layer.weights))):
            y = layer(batch.x.to(layer.hidden_weight.dtype))
            if y.requires_grad:
                loss = losses.value(self.objective.loss, y, batch.target, batch.weight)
                (loss + self.objective.penalty.value(layer.path_norm())).backward()

    def review_is_due(self) -> bool:
        return self.step % REVIEW_STEPS == 0 or self.step == self.settings.steps

    def _reviewing(self) -> ExitStack:
        """At full precision. On a GPU it is on PyTorch, so that no further kernel is compiled."""
        stack = ExitStack()
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch._C._DisableAutocast())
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

    def _loss_fingerprint(self) -> list[float]:
        """A callable is known by its values on the probe. There are none if they are random."""
        if self._loss_values is None:
            probe, k = self.objective.probe, self._original.out_features
            noise = torch.rand(len(probe.x), k, generator=generator_for(0), device="cpu").to(
                probe.x
            )
            outputs = (noise, 8 * noise - 4) if self.settings.loss == "callable" else ()
            with self._reviewing(), torch.random.fork_rng(devices=[]):
                first, second = ([float(self.objective.loss_of(y)) for y in outputs] for _ in "ab")
            pairs = zip(first, second, strict=True)
            self._loss_values = [a if a == b and math.isfinite(a) else 0.0 for a, b in pairs]
        return self._loss_values

    def as_checkpoint(self, whole: bool = True) -> tuple[dict[str, Tensor], dict[str, Any]]:
        self.check_finite()
        neurons = self.gathered() if whole else self._stepper.neurons()
        kept, course = self._policy.saved()
        return neurons.tensors | kept, {
            "settings": self.settings.as_record() | self.source.record(),
            "step": self.step,
            "history": dataclasses.asdict(self.history),
            "recent_losses": [loss for losses in self._losses for loss in losses.tolist()],
            "skipped": [self.skipped_steps, self._skipped_at_review],
            "loss_values": self._loss_fingerprint(),
            "policy": course,
        }

    def restore(self, tensors: dict[str, Tensor], record: dict[str, Any]) -> None:
        """Raises Mismatch if the checkpoint is another run's."""
        theirs = Settings.defaults() | record["settings"]
        for name, value in self.settings.as_record().items():
            if theirs[name] != value:
                raise Mismatch(name, theirs[name], value)
        kinds = [self._layer_kind(w) for w in (Neurons(tensors).weights, self._original.weights)]
        if kinds[0] != kinds[1]:
            raise Mismatch("layer, by its inputs, outputs and dtypes,", *kinds)
        if self.source.resume(record["step"], theirs):
            saved, ours = record.get("loss_values", ()), self._loss_fingerprint()
            if not all(math.isclose(a, b, rel_tol=1e-4) for a, b in zip(saved, ours, strict=False)):
                raise Mismatch("loss, on fixed outputs,", saved, ours)
        tensors.pop("centred_bias", None)
        like = self.objective.probe.x
        tensors = {name: tensor.to(like.device) for name, tensor in tensors.items()}
        kept = {name: tensors.pop(name) for name in list(tensors) if "/" in name}
        self._adopt(Neurons(tensors))
        self.step, self.history = record["step"], History(**record["history"])
        self._losses = [like.new_tensor(record["recent_losses"])]
        self._skipped_earlier, self._skipped_at_review = record.get("skipped", (0, 0))
        self._policy.restore(kept, record.get("policy", {}))

    def _layer_kind(self, weights: Weights) -> tuple[Any, ...]:
        sizes = weights.hidden_weight.shape[1], weights.output_weight.shape[0]
        return *sizes, *(w if w is None else w.dtype for w in weights)
