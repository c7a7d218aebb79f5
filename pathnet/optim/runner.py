"""Running training steps: each kind of batch is checked and planned once, and may get a graph."""

import inspect
import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from pathnet.dispatch import checks
from pathnet.kernels import internals
from pathnet.kernels.contract import Plan
from pathnet.kernels.planning import plan
from pathnet.kernels.planning.overrides import forced
from pathnet.optim import graph, losses
from pathnet.optim.batch import Batch
from pathnet.optim.losses import LossFunction
from pathnet.optim.step import TrainingStep
from pathnet.optim.update import Update
from pathnet.sharding.ranks import Ranks

MOST_GRAPHS = 8
"""Each graph keeps a step's scratch memory. Further kinds of batch take plain steps."""

MOST_PREPARED = 2 * MOST_GRAPHS

IDLE_STEPS = 1000
"""A graph gives way to another only after this many steps without a replay.

A capture waits for the whole GPU, so kinds of batch that take turns must not evict each other.
"""

_NEW_WEIGHTS = (
    "the weights or the optimiser's state are in other memory at each step; keep them contiguous, "
    "and change them in place"
)
_NEW_LOSS = "loss_fn is a new object at each step; create it once, outside the loop"
_NEW_SETTINGS = (
    "a setting that the graph holds changes at each step: the allowance, or on the products route "
    "any setting but lr and the penalty"
)
_NEW_SHAPES = f"the batches have more than {MOST_GRAPHS} shapes; pad them to a few"
_PATIENCE = {_NEW_WEIGHTS: 8, _NEW_LOSS: 8, _NEW_SETTINGS: 8, _NEW_SHAPES: 100}
"""After how many plain steps without a replay each reason is worth reporting."""


@dataclass
class _Prepared:
    step: TrainingStep
    plan: Plan
    loss_fn: str | LossFunction  # kept alive, since the cache's key may hold its address
    why_new: str
    constants: Hashable = None  # the step's at its last run, and None before the first
    captured: graph.Graph | None = None
    replayed_at: int = 0


class StepRunner:
    """Takes training steps for the fused optimisers and for `fit`.

    With `replays`, a kind of batch runs as a plain step at first, which compiles its kernels. It
    is captured when it comes again.

    Attributes:
        replays: whether steps on a GPU are replayed as CUDA graphs.
        capture_failed: whether a capture has failed. All later steps are then plain ones.
        why_not_replayed: the reason and the remedy, if many steps in a row were not replayed.
    """

    def __init__(
        self, replays: bool, ranks: Ranks | None = None, compares_batches: bool = True
    ) -> None:
        """With `compares_batches`, every step checks that all ranks have the same batch."""
        self.replays, self.capture_failed = replays, False
        self.why_not_replayed: str | None = None
        self._ranks, self._compares_batches = ranks, compares_batches
        self._agreed_shape: torch.Size | None = None
        self._prepared: dict[Hashable, _Prepared] = {}
        self._steps = 0
        self._plain_steps: Counter[str] = Counter()  # by reason, since the last replay

    def clear(self) -> None:
        """Drop the prepared steps and their graphs, which keep their `Update` alive."""
        self._prepared.clear()

    def step(self, update: Update, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Step on `update`'s weights. Return the loss and, with `backpropagate`, x's gradient."""
        x, target, _, sample_weight, _ = batch
        if self._ranks is not None and self._compares_batches and x.shape != self._agreed_shape:
            self._ranks.agree({"their batch's shape": tuple(x.shape)})
            self._agreed_shape = x.shape
        key = _cache_key(update, batch)
        prepared = self._prepared.get(key)
        if prepared is None:
            checks.check_call(x, update.weights)
            batch.check()
        rows = batch.rows()
        with batch.precision():
            if prepared is None:
                chosen = update.plan(rows, backpropagate=batch.backpropagate)
                prepared = self._prepare(key, chosen, update, batch)
            if prepared.plan.for_input is not None and update.density is None:
                chosen = prepared.plan.for_input(rows)  # its zeros may favour another route
                key = key, chosen.route, chosen.tiling
                prepared = self._prepared.get(key) or self._prepare(key, chosen, update, batch)
            step = prepared.step
            dtype = update.weights.hidden_weight.dtype
            inputs = [rows, losses.match_target(target, step.output_shape, dtype, step.loss)]
            if sample_weight is not None:
                inputs.append(sample_weight)
            if self.replays and not self.capture_failed and graph.can_replay(rows):
                results = self._replay(prepared, inputs)
            else:
                results = step(*inputs)
        if batch.backpropagate:
            return results[0], results[1].view(x.shape).to(x.dtype)
        return results[0], None

    def _prepare(self, key: Hashable, chosen: Plan, update: Update, batch: Batch) -> _Prepared:
        assert chosen.kernels is not None
        step = TrainingStep(
            chosen.kernels,
            update,
            losses.resolve(batch.loss_fn),
            batch.x.shape[:-1] + update.weights.output_weight.shape[:1],
            batch.backpropagate,
            self._ranks,
            self._compares_batches,
        )
        prepared = _Prepared(step, chosen, batch.loss_fn, self._why_new(update, batch.loss_fn))
        if chosen.lasting:
            if len(self._prepared) == MOST_PREPARED:
                oldest = next(k for k, old in self._prepared.items() if old.captured is None)
                del self._prepared[oldest]
            self._prepared[key] = prepared
        return prepared

    def _why_new(self, update: Update, loss_fn: str | LossFunction) -> str:
        known = [old.loss_fn for old in self._prepared.values() if old.step.update is update]
        if not known:
            return _NEW_WEIGHTS
        return _NEW_SHAPES if _loss_key(loss_fn) in map(_loss_key, known) else _NEW_LOSS

    def _replay(self, prepared: _Prepared, inputs: list[Tensor]) -> Sequence[Tensor]:
        """Replay the step's graph, or take a plain step if it can have none yet."""
        self._steps += 1
        constants = (prepared.step.constants(),)
        if constants != prepared.constants:
            self._count_plain_step(_NEW_SETTINGS if prepared.constants else prepared.why_new)
            results = prepared.step(*inputs)
            prepared.constants, prepared.captured = constants, None
            return results
        if prepared.captured is None:
            if self._make_room_for_graph():
                prepared.captured = self._capture(prepared.step, inputs)
            if prepared.captured is None:
                self._count_plain_step(_NEW_SHAPES)
                return prepared.step(*inputs)
        prepared.replayed_at = self._steps
        self._plain_steps.clear()
        return prepared.captured.replay(inputs)

    def _count_plain_step(self, reason: str) -> None:
        self._plain_steps[reason] += 1
        if self._plain_steps[reason] == _PATIENCE[reason]:
            self.why_not_replayed = reason

    def _make_room_for_graph(self) -> bool:
        with_graph = [old for old in self._prepared.values() if old.captured is not None]
        if len(with_graph) < MOST_GRAPHS:
            return True
        idlest = min(with_graph, key=lambda old: old.replayed_at)
        if self._steps - idlest.replayed_at <= IDLE_STEPS:
            return False
        idlest.captured = None
        return True

    def _capture(self, step: TrainingStep, inputs: list[Tensor]) -> graph.Graph | None:
        try:
            return graph.Graph(step, inputs)
        except RuntimeError as error:  # CUDA's, Triton's and running out of memory
            # Ending a broken capture raises an error of its own, which hides the first.
            first = error.__context__ if isinstance(error.__context__, RuntimeError) else error
            cause = str(first).partition("\n")[0]
        self.capture_failed = True
        for prepared in self._prepared.values():
            prepared.captured = None
        warn_user(
            f"the training step could not be captured in a CUDA graph ({cause}); training goes on "
            "with plain steps, which give the same results and cost the host more time"
        )
        return None


def warn_user(message: str) -> None:
    """Warn at the user's own line, past pathnet's frames and PyTorch's wrappers of `step`."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("pathnet.", "torch.")):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def _loss_key(loss_fn: str | LossFunction) -> Hashable:
    """Return what identifies a loss, without calling a user's own `__eq__`."""
    if isinstance(loss_fn, str):
        return loss_fn
    if isinstance(loss_fn, MethodType):  # `task.loss` is a new object each time it is read
        return id(loss_fn.__self__), id(loss_fn.__func__)
    return loss_fn if type(loss_fn) in losses.BUILT_IN else id(loss_fn)


def _cache_key(update: Update, batch: Batch) -> Hashable:
    """Return all that the checks and the plan of a step depend on."""
    x, target, loss_fn, sample_weight, backpropagate = batch
    key: list[Any] = [id(update), _loss_key(loss_fn), backpropagate]
    key += forced.choice, plan.generation, torch.get_num_threads()
    key += checks.autocast_dtype(x), internals.allows_tf32()
    for tensor in (x, target, sample_weight):
        if tensor is not None:
            key += type(tensor), tensor.layout, tensor.shape, tensor.dtype, tensor.device
    return tuple(key)
