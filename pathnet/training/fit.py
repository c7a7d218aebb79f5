"""The training loop."""

import operator
import signal
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.utils.data import DataLoader

from pathnet import hooks
from pathnet.dispatch import checks
from pathnet.layer import TwoLayerReLU
from pathnet.optim import losses
from pathnet.optim.inplace import check_plain_norm, writable_weights
from pathnet.optim.losses import LossFunction
from pathnet.sharding.ranks import Ranks
from pathnet.training import starts
from pathnet.training.checkpoints import saving, storage
from pathnet.training.data import batches, loaders
from pathnet.training.history import Calendar, Event, History, Record
from pathnet.training.run import Run
from pathnet.training.settings import Method, RunSettings, Schedule, Shrink
from pathnet.training.sharded import ShardedRun

CHECKPOINT_SECONDS = 10


@dataclass
class FitResult:
    """A trained layer and how it came about.

    Attributes:
        steps: how far the run got.
        interrupted: whether Ctrl-C ended it.
        skipped_steps: those of the steps that changed nothing, as they were not finite.
        events: what the default did, each with its `step`, `kind` and `detail`.
    """

    layer: TwoLayerReLU
    history: History
    steps: int
    interrupted: bool = False
    skipped_steps: int = 0
    events: tuple[Event, ...] = ()

    def __repr__(self) -> str:
        parts = [f"width {self.layer.width} after {self.steps} steps"]
        if self.history.step:
            parts += [f"loss {self.history.loss[-1]:.4g}", f"norm {self.history.norm[-1]:.4g}"]
        parts += ["interrupted"] * self.interrupted
        parts += [f"{self.skipped_steps} skipped"] * bool(self.skipped_steps)
        counts = Counter(event.kind for event in self.events).items()
        events = ", ".join(kind + f" ({count} times)" * (count > 1) for kind, count in counts)
        return f"<FitResult: {', '.join(parts)}{events and '; '}{events}>"


def fit(
    layer: TwoLayerReLU,
    x: Any,
    y: Any = None,
    *,
    penalty: float,
    steps: int = 10_000,
    batch_size: int | None = 100,
    lr: float | Mapping[str, float] = 1e-3,
    shrink: Shrink = True,
    seed: int | None = None,
    loss: str | LossFunction = "squared",
    allowance: float = 0.0,
    method: Method = "adam",
    schedule: Schedule = None,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    sample_weight: Any = None,
    validation: tuple[Any, Any] | DataLoader | None = None,
    callback: Callable[[FitResult], bool | None] | None = None,
    checkpoint: str | Path | None = None,
    resume: bool = False,
    progress: bool = True,
    group: ProcessGroup | None = None,
    record: Record = None,
) -> FitResult:
    """Train a copy of `layer` on loss + penalty · max(path norm − allowance, 0).

    Ctrl-C ends the run, saves the checkpoint, and returns the work so far. An error during the
    run, such as a bad batch or a full disk, carries that work as its `result`.

    Args:
        x, y: (n, in_features) inputs with (n, out_features) targets, or (n,) for one output or for
            classes: tensors, arrays, memory maps or data frames. Or x is a DataLoader of (x, y) or
            (x, y, weight) batches, which then sets the batch size.
        batch_size: None takes all the data in each step.
        lr: one rate, or one for each parameter by name.
        shrink: False is the paper's recipe. "drop" also drops dead neurons. Both keep the
            optimiser's own dynamics. True is a solver: the start, the step size and the width, up
            to the layer's own, follow the objective, which ends no higher than the layer's or the
            best constant's.
        seed: fixes the result. Without it, one is drawn from PyTorch's generator.
        loss: "squared", "truncated_squared", "logistic", "hinge", "cross_entropy", or a callable
            (output, target) that gives the mean loss or each sample's.
        method: "proximal" is proximal gradient descent, which gives exact zeros.
        schedule: what multiplies lr. "steps" is the paper's two tenfold drops, "linear" falls to
            zero over the last 40%, and "constant" is 1; or a function of the step.
        momentum, weight_decay: as in `FusedSGD` and `FusedAdam`.
        sample_weight: (n,) weights of a weighted mean of the losses.
        validation: (x, y) or a DataLoader. Its loss enters the history about 20 times, or at
            each step of `record`.
        callback: gets the result so far at each entry of the history, and returns True to stop.
            Copy its layer to keep it.
        checkpoint: a file, rewritten atomically every ten seconds and at the end.
        resume: continue from that file, if it exists, to the result of an unbroken run.
        group: shard the neurons over these ranks. Each passes the same arguments, and gets the
            whole result; or each passes its share from `shard`, and gets its share.
        record: the steps that enter the history, besides the last. A number is their spacing,
            which is 50 by default; "log" gives ten to a decade; or list them. It changes no result.

    >>> x, y, x_test, _ = data.load("digits")
    >>> result = fit(TwoLayerReLU(64, 1000), x, y, penalty=1e-3, steps=500, seed=0)
    >>> result.layer(x_test).shape
    torch.Size([397, 1])
    """
    path = saving.checked_path(checkpoint, resume)
    with torch.inference_mode(False):
        ranks = None if group is None else Ranks(group)
        _check_layer(layer, ranks, method)
        saved = storage.on_all(
            ranks, lambda: storage.read(path, ranks) if resume and path and path.exists() else None
        )
        if seed is None:
            seed = (
                saved[1]["settings"]["seed"]
                if saved
                else int(torch.randint(2**31, (), device="cpu"))
            )
            seed = ranks.from_each(seed)[0] if ranks else seed
        function = losses.resolve(loss)
        settings = RunSettings(
            penalty=float(penalty),
            allowance=float(allowance),
            steps=operator.index(steps),
            batch_size=None if batch_size is None else operator.index(batch_size),
            lr={name: float(v) for name, v in lr.items()} if isinstance(lr, Mapping) else float(lr),
            shrink=shrink,
            method=method,
            seed=operator.index(seed),
            loss=repr(function) if losses.native_form(function) else "callable",
            width=sum(ranks.from_each(layer.width)) if ranks and layer.is_share else layer.width,
            norm=layer.norm,
            power=checks.power_of(layer.power),
            schedule=schedule,
            momentum=float(momentum),
            weight_decay=float(weight_decay),
        )
        calendar = Calendar(record, settings.steps)
        with torch.random.fork_rng(devices=[]):  # through which a DataLoader is seeded
            held_out = _validation(layer, function, validation)
            source = _source(layer, function, (x, y, sample_weight), settings, path is not None)
            if ranks is None:
                run = Run(layer, settings, source, function)
            else:
                facts = {
                    "resuming at": saved and saved[1]["step"],
                    "having a checkpoint": bool(path),
                    "the steps to record": calendar.chosen,
                }
                ranks.agree(facts | {"having validation data": held_out is not None})
                run, progress = (
                    ShardedRun(layer, settings, source, function, ranks),
                    progress and not ranks.rank,
                )
            try:
                run.restore(*saved) if saved else run.start()
            except batches.Mismatch as error:
                raise ValueError(f"{path} is another run's checkpoint: {error}") from None
            if not saved:
                _warn_of_start(run, layer)
            saver = None if path is None else saving.Saver(path, run, resumed=saved is not None)
            interrupted = _train_keeping_work(run, saver, calendar, held_out, callback, progress)
            result = _result(run, interrupted)
    if interrupted:
        warnings.warn(f"interrupted at step {run.step} of {steps}", stacklevel=2)
    if result.skipped_steps:
        warnings.warn(
            f"{result.skipped_steps} of {run.step} steps were skipped, because the loss or its "
            "gradient was not finite; lower lr, or look for huge values in the data",
            stacklevel=2,
        )
    if any(event.kind == "constant" for event in result.events):
        warnings.warn(
            "fit found no network with a lower objective than a constant's, and returns that "
            "constant; lower the penalty, or check the targets",
            stacklevel=2,
        )
    return result


def _warn_of_start(run: Run, layer: TwoLayerReLU) -> None:
    if run.events:
        if run.any(starts.was_chosen(layer, run.settings.width)):
            warnings.warn(starts.SET_ASIDE, stacklevel=3)
    elif not (run.solver and run.settings.penalty) and starts.has_one_kink(layer):
        warnings.warn(starts.ONE_KINK, stacklevel=3)


def _check_layer(layer: TwoLayerReLU, ranks: Ranks | None, method: Method) -> None:
    writable_weights(layer, "fit")
    check_plain_norm(layer, "fit")
    if method == "proximal":
        checks.check_power_one(
            layer.power, 'method="proximal"', '"adam" and "sgd" train the others'
        )
    hooks.check_own_forward(layer, "fit")
    if any(weight._post_accumulate_grad_hooks for weight in layer.parameters()):
        raise ValueError("fit stores no gradient, so it cannot run a post-accumulate-grad hook")
    if ranks is not None and method == "proximal":
        raise ValueError('group= needs method="adam" or "sgd"')
    if ranks is None and layer.is_share:
        raise ValueError("this layer is one rank's share; pass its group=")
    if ranks is None and checks.has_other_ranks():
        warnings.warn(
            "fit exchanges nothing with the other ranks, so their layers will drift apart; "
            "pass group=",
            stacklevel=3,
        )


def _result(run: Run, interrupted: bool) -> FitResult:
    run.check_finite()
    return _so_far(run, interrupted)


def _so_far(run: Run, interrupted: bool = False) -> FitResult:
    layer = run.layer()
    layer.gives_scores = isinstance(run.objective.loss, losses.BinaryLoss)
    return FitResult(layer, run.history, run.step, interrupted, run.skipped_steps, run.events)


def _train_keeping_work(
    run: Run,
    saver: saving.Saver | None,
    calendar: Calendar,
    held_out: batches.Samples | None,
    callback: Callable[[FitResult], bool | None] | None,
    progress: bool,
) -> bool:
    """Returns whether Ctrl-C ended the run."""
    with _deferred_interrupt() as interrupt:
        try:
            try:
                _train(run, saver, calendar, held_out, callback, progress, interrupt)
            except Exception:
                if saver and run.step and run.ranks is None:  # the others may not be here
                    with suppress(OSError, FloatingPointError):
                        saver.save()
                raise
            if saver:
                saver.save()
        except Exception as error:
            if run.ranks is not None and not isinstance(error, OSError):
                raise
            with suppress(FloatingPointError):
                error.result = _result(run, interrupt.is_set())  # type: ignore[attr-defined]
                vars(error)["__notes__"] = [
                    *getattr(error, "__notes__", ()),
                    f"This error's `result` holds the layer as trained to step {run.step}.",
                ]
            raise
    return interrupt.is_set()


def _train(
    run: Run,
    saver: saving.Saver | None,
    calendar: Calendar,
    held_out: batches.Samples | None,
    callback: Callable[[FitResult], bool | None] | None,
    progress: bool,
    interrupt: threading.Event,
) -> None:
    from tqdm.auto import tqdm

    steps, history, calls_back = run.settings.steps, run.history, run.any(callback is not None)

    def stops() -> bool:
        """Ranks stop together, at a review."""
        return run.ranks is None and interrupt.is_set()

    with tqdm(
        total=steps, initial=run.step, unit="step", disable=not progress, mininterval=0.5
    ) as bar:
        while run.step < steps and not stops():
            before, entry = run.step, calendar.after(run.step)
            try:
                coming = run.next_batches(entry)
            except KeyboardInterrupt:  # no step is under way
                interrupt.set()
                return
            except RuntimeError:
                if interrupt.is_set():  # a terminal's Ctrl-C also ends a loader's workers
                    return
                raise
            run.advance(coming, stops)
            bar.update(run.step - before)
            if run.review_is_due():
                run.review()
            elif run.step != entry:
                continue
            if run.step == entry:
                run.record(held_out if calendar.validates(entry) else None)
                latest = {name: getattr(history, name)[-1] for name in ("loss", "norm", "width")}
                if progress:
                    bar.set_postfix(latest, refresh=False)
            if saver:
                saver.save_if_older(CHECKPOINT_SECONDS)
            stop = False
            if calls_back and run.step == entry:
                so_far = _so_far(run)
                try:
                    stop = bool(callback and callback(so_far))
                except KeyboardInterrupt:
                    interrupt.set()
            if run.any(interrupt.is_set()):
                return interrupt.set()
            if run.any(stop):
                return


def _source(
    layer: TwoLayerReLU,
    loss: LossFunction,
    columns: tuple[Any, Any, Any],
    settings: RunSettings,
    keeps_record: bool,
) -> batches.Source:
    x, y, sample_weight = columns
    if isinstance(x, DataLoader):
        if y is not None or sample_weight is not None:
            raise ValueError("with a DataLoader, y and sample weights come in its batches")
        return loaders.LoaderSource(x, layer, loss, settings.steps, settings.seed, keeps_record)
    if y is None:
        raise ValueError("y is missing; only a DataLoader brings its own targets")
    if isinstance(x, torch.Tensor) and x.requires_grad:
        warnings.warn("x needs a gradient, and fit sends none; detach it", stacklevel=3)
    solves = settings.solves(layer)
    return batches.TableSource(layer, loss, columns, settings.batch_size, settings.seed, solves)


def _validation(
    layer: TwoLayerReLU, loss: LossFunction, validation: tuple[Any, Any] | DataLoader | None
) -> batches.Samples | None:
    if isinstance(validation, DataLoader):
        stream = loaders.loader_batches(validation, layer, loss, "validation ")
        samples = batches.joined(batch.cloned() for batch in stream)
    elif validation is None:
        return None
    else:
        samples = batches.checked(layer, loss, *validation, prefix="validation ")
    return samples.to(layer.hidden_weight.device)


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, so that no step is cut in half. A second one raises."""
    event = threading.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield event
        return

    def defer(*_: object) -> None:
        event.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, defer)
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
