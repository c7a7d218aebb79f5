"""One training run, and all the state that a checkpoint must hold."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from pathnet import hooks
from pathnet.dispatch import checks, inspection
from pathnet.kernels import internals
from pathnet.kernels.contract import Weights
from pathnet.kernels.planning.overrides import use_route
from pathnet.layer import TwoLayerReLU
from pathnet.optim import graph, losses
from pathnet.optim.losses import LossFunction
from pathnet.optim.penalty import Penalty
from pathnet.sharding.ranks import Ranks
from pathnet.training.data.batches import Mismatch, Samples, Source
from pathnet.training.history import MOST_SKIPPED, Event, History, RecentLosses
from pathnet.training.interrupt import Interrupt
from pathnet.training.result import FitResult
from pathnet.training.settings import EVAL_STEPS, RunSettings
from pathnet.training.stepping import Stepper
from pathnet.training.width import constant
from pathnet.training.width.neurons import Neurons, folded, unfolded
from pathnet.training.width.objective import Objective
from pathnet.training.width.policy import Policy
from pathnet.training.width.solver import Solver

_REMEDY = "lower lr, or look for huge values in x and y, such as fill values"
_IN_WORDS = {"frozen": "list of frozen parameters", "width": "initial width"}


class Run:
    """The neurons, the optimiser's state, the position in the data and the history.

    A method that raises leaves a run that can be saved, and resumed to the same result. So an
    evaluation works on copies, and changes the run only once it is complete.
    """

    def __init__(
        self,
        layer: TwoLayerReLU,
        settings: RunSettings,
        source: Source,
        loss: LossFunction,
        ranks: Ranks | None = None,
    ) -> None:
        self.settings, self.source, self.ranks, self.original = settings, source, ranks, layer
        self.step, self.history, self.interrupt = 0, History(), Interrupt(at_once=ranks is None)
        penalty, order = Penalty(settings.penalty, settings.allowance), checks.order_of(layer.norm)
        self.objective = Objective(
            source.fixed_sample, loss, penalty, order, settings.power, settings.applied_scale
        )
        self._has_hooks = (
            inspection.has_hooks(layer)
            or inspection.has_global_hooks()
            or inspection.has_gradient_hooks(layer.weights)
        )
        like = self._like_whole_layer()
        names = [name for name, weight in like._asdict().items() if weight is not None]
        if isinstance(settings.lr, Mapping) and settings.lr.keys() != set(names):
            raise ValueError(
                f"lr has rates for {list(settings.lr)}; give one for each of {names}, and no other"
            )
        self._policy = Policy(settings, self.objective)
        if settings.mode == "solver":
            with self._evaluating():
                self._policy = Solver(settings, self.objective, source, like)
        self._stepper = Stepper(settings, loss, source, ranks)
        self._losses, self._evaluated_at = RecentLosses(), 0
        self._loss_fingerprint: tuple[Tensor, float | None] | None = None

    @property
    def solver(self) -> Solver | None:
        return self._policy if isinstance(self._policy, Solver) else None

    @property
    def events(self) -> tuple[Event, ...]:
        return tuple(self.solver.state.events) if self.solver else ()

    def result(self) -> FitResult:
        """Return the result so far. Its layer may share memory with the run."""
        layer = self._layer()
        layer.gives_scores = isinstance(self.objective.loss, losses.BinaryLoss)
        outcome = self.interrupt.pressed, self._stepper.skipped_steps, self.events
        return FitResult(layer, self.history, self.step, *outcome, self.settings.mode)

    # ---------------------------------------------------------- what a sharded run does differently

    def _like_whole_layer(self) -> Weights:
        """Return weights with the whole layer's inputs, outputs and biases."""
        return self.original.weights

    def _original_neurons(self) -> Neurons:
        weights = self.original.weights.map(Tensor.detach)
        return Neurons({}).with_weights(folded(weights, self.settings.folded_scale))

    def _own_part(self, neurons: Neurons) -> Neurons:
        """Return this rank's part of a whole layer."""
        return neurons

    def _adopt(self, neurons: Neurons) -> None:
        self._stepper.adopt(neurons)

    def _own_neurons(self) -> Neurons:
        return self._stepper.neurons()

    def _gathered(self) -> Neurons:
        return self._own_neurons()

    def _sum(self, tensor: Tensor) -> Tensor:
        """Return the sum over the ranks."""
        return tensor

    def any(self, flag: bool) -> bool:
        """Return whether the flag is set on any rank."""
        return flag

    @property
    def width(self) -> int:
        return self._stepper.width

    def _layer(self) -> TwoLayerReLU:
        return inspection.with_weights(self.original, self._unfolded(self._stepper.weights()))

    def _changed_neurons(self, policy: Policy, neurons: Neurons) -> Neurons:
        return policy.adapt(neurons, self.step)

    def _layer_kind(self, weights: Weights) -> tuple[Any, ...]:
        sizes = weights.hidden_weight.shape[1], weights.output_weight.shape[0]
        return *sizes, *(w if w is None else w.dtype for w in weights)

    def check_finite(self) -> None:
        """Raise unless the weights and the optimiser's state are fit to be saved or returned."""
        for name, tensor in self._stepper.neurons().tensors.items():
            if not torch.stack(tensor.aminmax()).isfinite().all():
                raise FloatingPointError(f"{name} is not finite at step {self.step}; {_REMEDY}")

    # ---------------------------------------------------------------------------------------- steps

    def start(self) -> None:
        """Begin from the given layer, or from the solver's new neurons if they are better."""
        neurons, solver = self._original_neurons(), self.solver
        if solver and self.settings.penalty:
            with self._evaluating():
                objective = solver.sampler.at(0)
                fresh, rows = self._own_part(solver.restart(objective)), [objective.samples]
                value = self._value(fresh, rows)
                if self.any(value < self._value(neurons, rows, value)):
                    neurons, count = fresh, solver.state.width
                    solver.note(0, "restart", f"{count} new neurons replace the given ones")
        self._begin(neurons.cloned())

    def _begin(self, neurons: Neurons) -> None:
        """Train these neurons from now on, at the policy's present learning rates."""
        self._stepper.configure(self._policy.rates(), self._policy.centre())
        self._adopt(neurons)

    def _unfolded(self, weights: Weights) -> Weights:
        """Return the weights as a layer with the original's `output_scale` stores them."""
        return unfolded(weights, self.settings.folded_scale)

    def advance(self, end: int) -> None:
        """Take some steps, but none past step `end` or the next evaluation."""
        left = min(EVAL_STEPS - self.step % EVAL_STEPS, end - self.step)
        most = 1 if self._has_hooks else min(left, self._stepper.most_steps())
        batches = self.interrupt.allow(self.source.next_batches, self.step, most)
        if self._has_hooks:
            self.interrupt.allow(self._run_hooks, batches.samples.take(batches.rows[0]))
        steps = range(self.step, self.step + len(batches.rows))
        for taken in self._stepper.steps(batches, [*map(self._policy.rate_factor, steps)]):
            self._losses.pending.append(taken)
            self.step += len(taken)
            if self.interrupt.pressed and self.interrupt.at_once:
                return

    def _run_hooks(self, batch: Samples) -> None:
        """Call the layer on this batch for its hooks, since the fused step calls no module."""
        weights = self._unfolded(self._stepper.neurons().weights).map(Tensor.contiguous)
        x = batch.x.to(weights.hidden_weight.dtype)
        hooks.show_step(self.original, weights, x, self.objective.on(batch).value, "fit")

    # ------------------------------------------------------------------------- periodic evaluations

    def _evaluating(self) -> ExitStack:
        """Return a context without autocast. On a GPU it runs plain PyTorch, to compile nothing."""
        stack = ExitStack()
        stack.enter_context(torch.no_grad())
        stack.enter_context(internals.no_autocast())
        if graph.has_graphs(self.objective.samples.x):
            stack.enter_context(use_route("formula"))
        return stack

    def evaluation_is_due(self) -> bool:
        is_due = self.step % EVAL_STEPS == 0 or self.step == self.settings.steps
        return is_due and self._evaluated_at != self.step

    def evaluate(self) -> None:
        """Check that training is finite, and let the policy change the neurons."""
        self._losses.add_up()
        skipped = self._stepper.skipped_steps
        if self._losses.skipped_in_a_row == MOST_SKIPPED or skipped == self.step:
            raise FloatingPointError(
                f"the loss or its gradient was not finite in {min(skipped, MOST_SKIPPED)} steps in "
                f"a row, by step {self.step}; {_REMEDY}"
            )
        policy, neurons = self._policy.copy(), self._own_neurons()
        with self._evaluating():
            changed = self.interrupt.allow(self._adapted, policy, neurons)
            if changed is not neurons:
                self._adopt(changed)
        self._policy, self._evaluated_at = policy, self.step
        if self.solver and self.solver.state.fell_back_at == self.step:
            self._begin(self._original_neurons().cloned())

    def _adapted(self, policy: Policy, neurons: Neurons) -> Neurons:
        self._finite_norm()
        if self.settings.shrink:
            neurons = self._changed_neurons(policy, neurons)
        if isinstance(policy, Solver) and self.step == self.settings.steps:
            neurons = self._best_of_three(policy, neurons)
        return neurons

    def _best_of_three(self, solver: Solver, trained: Neurons) -> Neurons:
        """Return the trained neurons, the given layer or the best constant, by the objective.

        An endless DataLoader is read again only if the trained neurons lose on its recent rows.
        """
        source, start = self.source, self._original_neurons()

        def as_neurons(output: Tensor) -> Neurons:
            flat = constant.as_neurons(output, solver.sampler.like)
            return self._own_part(flat if self.settings.penalty else flat.padded(self.width))

        if source.is_table:
            least = self._value(trained, source.all_rows())
            output, rows = solver.sampler.constant, len(source.table().target)
        else:
            if source.is_endless():
                recent = source.table().whole()
                rivals = [start, as_neurons(solver.sampler.best_constant(*recent[1:]))]
                if self._winner(self._value(trained, [recent]), rivals, lambda: [recent]) is None:
                    return trained
            targets = constant.StreamedTargets(self.settings.seed)
            least, rows = self._value(trained, map(targets.add, source.all_rows())), targets.rows
            if not rows:  # the loader could be read only once
                return trained
            output = solver.sampler.best_constant(*targets.joined())
        winner = self._winner(least, [start, as_neurons(output)], source.all_rows, rows)
        if winner is None:
            return trained
        if winner is start:
            solver.note(self.step, "start kept", "training did not lower the objective")
        else:
            solver.note(self.step, "constant", "no network that was found beat a constant")
        return winner.cloned()

    def _winner(
        self,
        least: float,
        rivals: list[Neurons],
        chunks: Callable[[], Iterable[Samples]],
        rows: float = math.inf,
    ) -> Neurons | None:
        """Return the best rival, if its objective is under `least`. The last one wins a tie."""
        winner = None
        for rival in rivals:
            value = self._value(rival, chunks(), least, rows)
            if self.any(value < least or (value == least < math.inf and rival is rivals[-1])):
                winner, least = rival, value
        return winner

    def _value(
        self,
        neurons: Neurons,
        chunks: Iterable[Samples],
        bound: float = math.inf,
        rows: float = math.inf,
    ) -> float:
        """Return the objective on these `rows` rows, or infinity once it must exceed `bound`.

        No built-in loss is negative, so that shows early, and spares a wide layer its pass.
        """
        weights = neurons.padded(max(1, neurons.width)).weights
        penalty = float(self.objective.penalty.value(self._sum(self.objective.norm(weights))))
        is_bounded = bound < math.inf and losses.native_form(self.objective.loss) is not None
        most = (bound - penalty) * rows if is_bounded else math.inf
        value = penalty + self._mean_loss(weights, chunks, most)
        return math.inf if math.isnan(value) else value

    def _mean_loss(
        self, weights: Weights, chunks: Iterable[Samples], most_total: float = math.inf
    ) -> float:
        """Return the mean over the rows, or infinity once the sum exceeds `most_total`."""
        total, rows = 0.0, 0
        for chunk in chunks:
            if self.any(total > most_total):
                return math.inf
            objective = self.objective.on(chunk)
            total += float(objective.loss_of(self._sum(objective.output(weights)))) * len(chunk.x)
            rows += len(chunk.x)
        return total / rows if rows else math.nan

    def _finite_norm(self) -> float:
        norm = float(self._sum(self.objective.norm(self._stepper.neurons().weights)))
        if not math.isfinite(norm):
            raise FloatingPointError(
                f"the weights are not finite, or too large to sum, at step {self.step}; {_REMEDY}"
            )
        return norm

    def record(self, validation: Samples | None) -> None:
        """Add an entry to the history."""
        weights, source, held_out_loss = self._stepper.neurons().weights, self.source, math.nan
        with self._evaluating():
            norm = self._finite_norm()
            if validation is not None:
                chunks = validation.chunks(len(weights.output_weight))
                held_out_loss = self.interrupt.allow(self._mean_loss, weights, chunks)
            if self.step == 0:
                rows = source.all_rows() if source.is_table else [source.fixed_sample]
                loss = self.interrupt.allow(self._mean_loss, weights, rows)
            else:
                loss = self._losses.take_mean()
        self.history.add(self.step, loss, norm, self.width, held_out_loss)

    # ---------------------------------------------------------------------------------- checkpoints

    def fingerprint_loss(self, outputs: Tensor | None = None) -> float | None:
        """Identify a callable loss by its value at fixed outputs: by default, the given layer's.

        Returns None for a built-in loss, and for one that is random or not finite.
        """
        if self._loss_fingerprint is None and self.settings.loss == "callable":
            with self._evaluating():
                if outputs is None:
                    outputs = self.objective.output(self.original.weights)
                first, second = (float(self.objective.loss_of(outputs.clone())) for _ in range(2))
            is_fixed = first == second and math.isfinite(first)
            self._loss_fingerprint = outputs, first if is_fixed else None
        return self._loss_fingerprint[1] if self._loss_fingerprint else None

    def as_checkpoint(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the tensors and the JSON record. A shard's run gives only its own neurons."""
        self.check_finite()
        neurons = self._own_neurons() if self.original.is_shard else self._gathered()
        tensors, policy = self._policy.as_checkpoint()
        if self._loss_fingerprint:
            tensors["loss/outputs"] = self._loss_fingerprint[0]
        return neurons.tensors | tensors, {
            "settings": self.settings.as_record() | self.source.record(),
            "folded_scale": self.settings.folded_scale,
            "step": self.step,
            "evaluated_at": self._evaluated_at,
            "history": dataclasses.asdict(self.history),
            "skipped": [self._stepper.skipped_steps] * 2,  # earlier versions read two counts
            "loss_value": self.fingerprint_loss(),
            "policy": policy,
            **self._losses.as_record(),
        }

    def restore(self, tensors: dict[str, Tensor], record: dict[str, Any]) -> None:
        """Continue from a checkpoint. Raises Mismatch if it is another run's."""
        ours = self.settings.as_record()
        theirs = RunSettings.defaults() | {"frozen": ours["frozen"]} | record["settings"]
        for name, value in ours.items():
            if theirs[name] != value:
                raise Mismatch.of(_IN_WORDS.get(name, name), theirs[name], value)
        if tensors["hidden_weight"].dtype == torch.float16:
            # Up to 0.3, the proximal method rounded such a layer's data, so the checksums differ.
            tensors = {name: tensor.float() for name, tensor in tensors.items()}
            theirs |= {"data": None, "checksums": None}
        kinds = [self._layer_kind(w) for w in (Neurons(tensors).weights, self.original.weights)]
        if kinds[0] != kinds[1]:
            raise Mismatch.of("layer's (in_features, out_features, dtypes)", *kinds)
        tensors.pop("centred_bias", None)
        # A matmul's rounding depends on its operands' alignment, which a file does not keep.
        like = self.objective.samples.x
        tensors = {name: tensor.to(like.device, copy=True) for name, tensor in tensors.items()}
        outputs = tensors.pop("loss/outputs", None)
        if self.source.resume(record["step"], theirs) and outputs is not None:
            saved, found = record["loss_value"], self.fingerprint_loss(outputs)
            if saved is not None and not math.isclose(saved, found or 0, rel_tol=1e-4):
                raise Mismatch.of("callable loss at the initial outputs", saved, found)
        kept = {name: tensors.pop(name) for name in list(tensors) if "/" in name}
        self._policy.restore(kept, record.get("policy", {}))
        self._begin(Neurons(tensors))
        self._stepper.skipped_steps = record.get("skipped", [0])[0]
        self.step, self.history = record["step"], History(**record["history"])
        self._evaluated_at = record.get("evaluated_at", self.step)
        self._losses.restore(record, like)
