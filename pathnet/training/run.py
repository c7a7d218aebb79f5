"""One training run, and all the state that a checkpoint must hold."""

import dataclasses
import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from pathnet import checks, inspection
from pathnet.kernels import stored_step
from pathnet.kernels.contract import Weights
from pathnet.kernels.overrides import use_route
from pathnet.layer import TwoLayerReLU
from pathnet.optim import graph, losses
from pathnet.optim.losses import LossFunction
from pathnet.optim.penalty import Penalty
from pathnet.training.batches import Batches, Mismatch, Samples, Source, generator_for
from pathnet.training.history import History
from pathnet.training.neurons import Neurons
from pathnet.training.objective import Objective
from pathnet.training.policy import policy_for
from pathnet.training.settings import REVIEW_STEPS, Settings
from pathnet.training.stepping import Stepper


class Run:
    def __init__(
        self, layer: TwoLayerReLU, settings: Settings, source: Source, loss: LossFunction
    ) -> None:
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
            self._policy.stepping(names), loss, trainable, self._policy.centre, density
        )
        self._losses: list[Tensor] = []  # since the last review
        self._skipped_earlier = self._skipped_at_review = 0
        self._loss_values: list[float] | None = None

    def start(self) -> None:
        named = self._original.weights._asdict().items()
        neurons = Neurons({name: w.detach() for name, w in named if w is not None})
        with self._reviewing():
            self._stepper.adopt(self._policy.opening(neurons).cloned())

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
            neurons = self._stepper.neurons()
            if self.settings.shrink:
                self._finite_norm(neurons.weights)
            if (changed := self._policy.review(neurons, self.step)) is not neurons:
                self._stepper.adopt(changed)
            weights, measured = self._stepper.neurons().weights, math.nan
            norm = self._finite_norm(weights)
            if validation is not None:
                measured = float(self.objective.on(validation).data_loss(weights))
        loss = float(recent[recent.isfinite()].mean())
        self.history.add(self.step, loss, norm, self._stepper.width, measured)

    def _finite_norm(self, weights: Weights) -> float:
        if not math.isfinite(norm := float(self.objective.norm(weights))):
            raise FloatingPointError(
                f"the weights are not finite, or too large to sum, at step {self.step}; lower lr, or "
                "rescale the data"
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

    def as_checkpoint(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        self.check_finite()
        kept, course = self._policy.saved()
        return self._stepper.neurons().tensors | kept, {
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
        kinds = [_signature(w) for w in (Neurons(tensors).weights, self._original.weights)]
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
        self._stepper.adopt(Neurons(tensors))
        self.step, self.history = record["step"], History(**record["history"])
        self._losses = [like.new_tensor(record["recent_losses"])]
        self._skipped_earlier, self._skipped_at_review = record.get("skipped", (0, 0))
        self._policy.restore(kept, record.get("policy", {}))


def _signature(weights: Weights) -> tuple[object, ...]:
    sizes = weights.hidden_weight.shape[1], weights.output_weight.shape[0]
    return *sizes, *(w if w is None else w.dtype for w in weights)
