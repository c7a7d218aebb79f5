"""The training loop."""

import operator
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader

from pathnet.layer import TwoLayerReLU
from pathnet.training import batches, losses
from pathnet.training.checkpoint import read
from pathnet.training.history import History
from pathnet.training.inplace import writable_weights
from pathnet.training.losses import LossFunction
from pathnet.training.run import REVIEW_STEPS, Run, Settings
from pathnet.training.shrink import Objective

CHECKPOINT_SECONDS = 10
VALIDATIONS = 20


@dataclass
class FitResult:
    """A trained layer, its history, the steps taken, and whether Ctrl-C ended the run."""

    layer: TwoLayerReLU
    history: History
    steps: int
    interrupted: bool = False


def fit(
    layer: TwoLayerReLU,
    x: Any,
    y: Any = None,
    *,
    penalty: float,
    steps: int = 10_000,
    batch_size: int = 100,
    lr: float = 1e-3,
    shrink: bool | Literal["drop"] = True,
    seed: int | None = None,
    loss: str | LossFunction = "squared",
    allowance: float = 0.0,
    method: Literal["adam", "proximal"] = "adam",
    sample_weight: Any = None,
    validation: tuple[Any, Any] | DataLoader | None = None,
    callback: Callable[[FitResult], bool | None] | None = None,
    checkpoint: str | Path | None = None,
    resume: bool = False,
    progress: bool = True,
) -> FitResult:
    """Train a copy of `layer` on loss + penalty · max(path norm − allowance, 0).

    Ctrl-C ends the run after the current step, saves the checkpoint, and returns the work so far.

    Args:
        x, y: (n, in_features) inputs with (n, out_features) targets, or (n,) for one output or for
            classes: tensors or arrays. Or x is a DataLoader of (x, y) or (x, y, weight) batches.
        shrink: False is the paper's recipe. "drop" also drops dead neurons. True also refines the
            narrow layer that is left, and lets the learning rate fall linearly.
        seed: fixes the result. Without it, one is drawn from PyTorch's generator.
        loss: "squared", "truncated_squared", "logistic", "hinge", "cross_entropy", or a callable
            (output, target) that gives the mean loss or each sample's.
        method: "proximal" is proximal gradient descent, which gives exact zeros.
        sample_weight: (n,) weights of a weighted mean of the losses.
        validation: (x, y) or a DataLoader. Its loss enters the history about 20 times.
        callback: gets the result so far every 50 steps, and returns True to stop. Copy its layer
            to keep it.
        checkpoint: a file, rewritten atomically every ten seconds and at the end.
        resume: continue from that file, if it exists, to the result of an unbroken run.

    >>> result = fit(TwoLayerReLU(64, 1000), x, y, penalty=1e-3, seed=0)
    >>> result.layer(x_test), result.history.width[-1]
    """
    from tqdm.auto import tqdm

    writable_weights(layer, "fit")
    path = _checkpoint_path(checkpoint, resume)
    resumed = path if resume and path is not None and path.exists() else None
    if seed is None:
        seed = read(resumed)[1]["settings"]["seed"] if resumed else int(torch.randint(2**31, ()))
    function = losses.resolve(loss)
    name = repr(function) if isinstance(function, losses.Loss) else "callable"
    steps, batch_size, seed = map(operator.index, (steps, batch_size, seed))
    settings = Settings(
        float(penalty),
        float(allowance),
        steps,
        batch_size,
        float(lr),
        shrink,
        method,
        seed,
        name,
        layer.width,
    )

    with torch.random.fork_rng(devices=[]):  # a DataLoader is seeded through the global generator
        source = _source(layer, function, x, y, sample_weight, settings)
        held_out = _validation(layer, function, validation)
        run = Run(
            layer, settings, Objective(source.probe, function, settings.penalty, settings.allowance)
        )
        fingerprint = source.fingerprint() if path else 0
        if resumed:
            run.restore(resumed, fingerprint)
        stream, saved_at = source.batches(run.step), time.monotonic()
        between_validations = REVIEW_STEPS * max(1, steps // (REVIEW_STEPS * VALIDATIONS))

        bar = tqdm(
            total=steps, initial=run.step, unit="step", disable=not progress, mininterval=0.5
        )
        with bar, _deferred_interrupt() as interrupt:
            while run.step < steps and not interrupt.is_set():
                run.advance(next(stream))
                bar.update()
                if not run.review_is_due():
                    continue
                validate = run.step % between_validations == 0 or run.step == steps
                run.review(held_out if validate else None)
                history = run.history
                bar.set_postfix(
                    loss=history.loss[-1],
                    norm=history.norm[-1],
                    width=history.width[-1],
                    refresh=False,
                )
                if path and time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
                    run.save(path, fingerprint)
                    saved_at = time.monotonic()
                try:
                    if callback and callback(FitResult(run.layer(), history, run.step)):
                        break
                except KeyboardInterrupt:
                    interrupt.set()
            if path:
                run.save(path, fingerprint)
    if interrupt.is_set():
        warnings.warn(f"interrupted at step {run.step} of {steps}", stacklevel=2)
    return FitResult(run.layer(), run.history, run.step, interrupt.is_set())


def _checkpoint_path(checkpoint: str | Path | None, resume: bool) -> Path | None:
    if checkpoint is None:
        if resume:
            raise ValueError("resume=True needs checkpoint=")
        return None
    path = Path(checkpoint).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"the checkpoint {path} is a folder; name a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"the checkpoint's folder {path.parent} is not writable")
    return path


def _source(
    layer: TwoLayerReLU, loss: LossFunction, x: Any, y: Any, sample_weight: Any, settings: Settings
) -> batches.Source:
    if isinstance(x, DataLoader):
        if y is not None or sample_weight is not None:
            raise ValueError("with a DataLoader, y and sample weights come in its batches")
        return batches.LoaderSource(x, layer, loss, settings.seed)
    if y is None:
        raise ValueError("y is missing; only a DataLoader brings its own targets")
    samples = batches.checked(layer, loss, x, y, sample_weight)
    return batches.TensorSource(samples, settings.batch_size, settings.seed)


def _validation(
    layer: TwoLayerReLU, loss: LossFunction, validation: tuple[Any, Any] | DataLoader | None
) -> batches.Samples | None:
    if isinstance(validation, DataLoader):
        return batches.joined(batches.loader_batches(validation, layer, loss, "validation "))
    if validation is None:
        return None
    return batches.checked(layer, loss, *validation, prefix="validation ")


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
