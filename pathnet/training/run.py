"""One training run, and all the state that a checkpoint must hold."""

import dataclasses
import math
from collections.abc import Callable, Iterable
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
from pathnet.optim import graph, losses
from pathnet.optim.losses import LossFunction
from pathnet.optim.penalty import Penalty
from pathnet.sharding.ranks import Ranks
from pathnet.training.data.batches import Batches, Mismatch, Samples, Source
from pathnet.training.history import Event, History
from pathnet.training.settings import REVIEW_STEPS, RunSettings
from pathnet.training.stepping import Stepper
from pathnet.training.width.neurons import Neurons
from pathnet.training.width.objective import Objective
from pathnet.training.width.policy import Policy
from pathnet.training.width.solver import Solver


class Run:
    """`solver` is None in the modes that keep the optimiser's own dynamics."""

    def __init__(
        self,
        layer: TwoLayerReLU,
        settings: RunSettings,
        source: Source,
        loss: LossFunction,
        ranks: Ranks | None = None,
    ) -> None:
        self.ranks, self.is_share, self._original = ranks, layer.is_share, layer
        self.settings, self.source, self.step, self.history = settings, source, 0, History()
        penalty, order = Penalty(settings.penalty, settings.allowance), checks.order_of(layer.norm)
        self.objective = Objective(source.probe, loss, penalty, order, settings.power)
        self._observed = (
            inspection.has_hooks(layer)
            or inspection.has_global_hooks()
            or inspection.has_gradient_hooks(layer.weights)
        )
        self.solver: Solver | None = None
        if settings.solves(layer):
            with self._reviewing():
                self.solver = Solver(settings, self.objective, source, self._whole_kind())
        self._policy = self.solver or Policy(settings, self.objective)
        self._losses: list[Tensor] = []  # since the last review or entry in the history
        self._loss_sum, self._loss_count = 0.0, 0  # of the finite ones before, since that entry
        self._skipped_earlier = self._skipped_at_review = 0
        self._loss_outputs: Tensor | None = None

    # ---------------------------------------------------------- what a sharded run does differently

    def _whole_kind(self) -> Weights:
        """Weights that show the whole layer's inputs, outputs and biases."""
        return self._original.weights

    def _original_neurons(self) -> Neurons:
        named = self._original.weights._asdict().items()
        return Neurons({name: w.detach() for name, w in named if w is not None})

    def _spread(self, neurons: Neurons) -> Neurons:
        """This rank's part of a whole layer."""
        return neurons

    def _adopt(self, neurons: Neurons) -> None:
        self._stepper.adopt(neurons)

    def _own(self) -> Neurons:
        return self._stepper.neurons()

    def gathered(self) -> Neurons:
        return self._own()

    def _sum(self, tensor: Tensor) -> Tensor:
        """Over the ranks."""
        return tensor

    def any(self, flag: bool) -> bool:
        """Whether it is set on any rank."""
        return flag

    @property
    def width(self) -> int:
        return self._stepper.width

    def layer(self) -> TwoLayerReLU:
        """The layer so far, of the original's class and with its hooks. It may share memory."""
        return inspection.with_weights(self._original, self._stepper.weights())

    def _change_neurons(self) -> None:
        neurons = self._stepper.neurons()
        if (changed := self._policy.review(neurons, self.step)) is not neurons:
            self._adopt(changed)

    # ------------------------------------------------------------------------ the start and the end

    def start(self) -> None:
        """The solver's own start is a trial against the layer."""
        neurons, solver = self._original_neurons(), self.solver
        if solver and self.settings.penalty:
            with self._reviewing():
                objective = solver.judge.at(0)
                fresh, rows = self._spread(solver.restart(objective)), [objective.probe]
                value = self._value(fresh, rows)
                if self.any(value < self._value(neurons, rows, value)):
                    neurons = fresh
                    solver.note(0, "restart", f"{solver.course.width} new neurons beat the layer")
        self._begin(neurons.cloned())

    def _begin(self, neurons: Neurons) -> None:
        """With a new optimiser, as the policy now wants it."""
        weights, x = self._original.weights, self.source.probe.x
        names = [name for name, w in weights._asdict().items() if w is not None]
        settings, centre = self._policy.stepping(names)
        self._stepper = Stepper(
            settings,
            self.objective.loss,
            [w is not None and w.requires_grad for w in weights],
            centre,
            int(x.count_nonzero()) / x.numel(),
            self.ranks,
            not self.source.is_table,
        )
        self._adopt(neurons)

    def _guarantee(self, solver: Solver) -> None:
        """The start or the best constant takes the result's place, if it is better on all rows.

        A stream is read again for that only if one of them is better on the rows at hand.
        """
        start, source = self._original_neurons(), self.source
        if not source.is_table:
            solver.judge.fit_constant()
        flat = solver.judge.constant_layer()
        if not self.settings.penalty:  # so the width stays
            flat = flat.padded(self.settings.width)
        rivals = [self._own(), start, self._spread(flat)]
        if not source.is_table:
            at_hand = [solver.judge.at(self.step).probe]
            if not self._winner(rivals, lambda: at_hand):
                return
        winner = self._winner(rivals, source.everything)
        if winner == 1:
            solver.note(self.step, "start kept", "training did not lower the objective")
        elif winner == 2:
            solver.note(self.step, "constant", "no network that was found beat a constant")
        if winner:
            self._adopt(rivals[winner].cloned())

    def _winner(self, rivals: list[Neurons], chunks: Callable[[], Iterable[Samples]]) -> int:
        """The first stays unless another is better. The last wins a tie."""
        winner, least = 0, self._value(rivals[0], chunks())
        for index, rival in enumerate(rivals[1:], 1):
            value = self._value(rival, chunks(), least)
            if self.any(value < least or (value == least < math.inf and rival is rivals[-1])):
                winner, least = index, value
        return winner

    def _value(self, neurons: Neurons, chunks: Iterable[Samples], bound: float = math.inf) -> float:
        """The objective on these rows, or infinity as soon as it is sure to exceed `bound`.

        That shows early where no loss is negative, which spares a wide start its pass over a table.
        """
        weights = neurons.padded(max(1, neurons.width)).weights
        penalty = float(self.objective.penalty.value(self._sum(self.objective.norm(weights))))
        bounded = bound < math.inf and losses.native_form(self.objective.loss) is not None
        most = len(self.source.table().target) if self.source.is_table else math.inf
        total, rows = 0.0, 0
        for chunk in chunks:
            if self.any(bounded and penalty + total / most > bound):
                return math.inf
            total += self._data_loss(weights, chunk) * len(chunk.x)
            rows += len(chunk.x)
        value = penalty + total / rows if rows else math.nan
        return math.inf if math.isnan(value) else value

    # ---------------------------------------------------------------------------- steps and reviews

    @property
    def skipped_steps(self) -> int:
        return self._skipped_earlier + self._stepper.skipped_steps

    @property
    def events(self) -> tuple[Event, ...]:
        return tuple(self.solver.course.events) if self.solver else ()

    def next_batches(self, end: int) -> Batches:
        """They reach no further than that step, or the next review."""
        left = min(REVIEW_STEPS - self.step % REVIEW_STEPS, end - self.step)
        most = 1 if self._observed else min(left, self._stepper.most_steps())
        return self.source.next_batches(self.step, most)

    def advance(self, batches: Batches, stops: Callable[[], bool]) -> None:
        def taken(losses: Tensor) -> bool:
            self._losses.append(losses)
            self.step += len(losses)
            return stops()

        if self._observed:
            self._show(batches.samples.take(batches.rows[0]))
        steps = range(self.step, self.step + len(batches.rows))
        self._stepper.advance(batches, [*map(self._policy.rate_factor, steps)], taken)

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

    def review(self) -> None:
        """Change the neurons, if that is due."""
        self._add_up_losses()
        total, solver = self.skipped_steps, self.solver
        skipped, self._skipped_at_review = total - self._skipped_at_review, total
        if skipped == min(REVIEW_STEPS, self.step):
            raise FloatingPointError(
                f"the loss or its gradient is not finite in any of the {skipped} steps up to step "
                f"{self.step}; lower lr, or rescale the data"
            )
        with self._reviewing():
            self._finite_norm()
            if self.settings.shrink:
                self._change_neurons()
            if solver and solver.course.fell_back_at == self.step:
                self._skipped_earlier = total
                self._begin(self._original_neurons().cloned())
            if solver and self.step == self.settings.steps:
                self._guarantee(solver)

    def _add_up_losses(self) -> None:
        if self._losses:
            finite = [loss for loss in torch.cat(self._losses).tolist() if math.isfinite(loss)]
            self._loss_sum += math.fsum(finite)
            self._losses, self._loss_count = [], self._loss_count + len(finite)

    def record(self, validation: Samples | None) -> None:
        """Add to the history."""
        self._add_up_losses()
        loss = self._loss_sum / self._loss_count if self._loss_count else math.nan
        self._loss_sum, self._loss_count = 0.0, 0
        with self._reviewing():
            weights, norm = self._stepper.neurons().weights, self._finite_norm()
            measured = math.nan if validation is None else self._data_loss(weights, validation)
        self.history.add(self.step, loss, norm, self.width, measured)

    def _data_loss(self, weights: Weights, samples: Samples) -> float:
        objective = self.objective.on(samples)
        return float(objective.loss_of(self._sum(objective.output(weights))))

    def _finite_norm(self) -> float:
        norm = float(self._sum(self.objective.norm(self._stepper.neurons().weights)))
        if not math.isfinite(norm):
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

    # ---------------------------------------------------------------------------------- checkpoints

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
            "recent_losses": [loss for some in self._losses for loss in some.tolist()],
            "earlier_losses": [self._loss_sum, self._loss_count],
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
        self._policy.restore(kept, record.get("policy", {}))
        self._begin(Neurons(tensors))
        self.step, self.history = record["step"], History(**record["history"])
        self._losses = [like.new_tensor(record["recent_losses"])]
        self._skipped_earlier, self._skipped_at_review = record.get("skipped", (0, 0))
        self._loss_sum, self._loss_count = record.get("earlier_losses", (0.0, 0))

    def _layer_kind(self, weights: Weights) -> tuple[Any, ...]:
        sizes = weights.hidden_weight.shape[1], weights.output_weight.shape[0]
        return *sizes, *(w if w is None else w.dtype for w in weights)
