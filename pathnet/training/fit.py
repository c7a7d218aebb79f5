"""`fit` checks its arguments, and runs the training loop."""

import reprlib
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.utils.data import DataLoader

from pathnet import hooks
from pathnet.dispatch import checks, inspection, seeds
from pathnet.layer import TwoLayerReLU
from pathnet.optim import losses
from pathnet.optim.inplace import check_plain_norm, writable_weights
from pathnet.optim.losses import LossFunction
from pathnet.sharding.ranks import Ranks
from pathnet.training import starts
from pathnet.training.checkpoints import saving, storage
from pathnet.training.data import batches, loaders
from pathnet.training.history import LogSchedule, Record
from pathnet.training.interrupt import Interrupted
from pathnet.training.result import FitResult
from pathnet.training.run import Run
from pathnet.training.settings import (
    DEFAULT_BETAS,
    Method,
    RunSettings,
    Schedule,
    Shrink,
    as_betas,
    as_integer,
    as_number,
    as_rates,
    as_shrink,
)
from pathnet.training.sharded import ShardedRun

CHECKPOINT_SECONDS = 10

Callback = Callable[[FitResult], bool | None]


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
    betas: tuple[float, float] = DEFAULT_BETAS,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    sample_weight: Any = None,
    validation: tuple[Any, Any] | DataLoader | None = None,
    callback: Callback | None = None,
    checkpoint: str | Path | None = None,
    resume: bool = False,
    progress: bool = True,
    group: ProcessGroup | None = None,
    record: Record = None,
) -> FitResult:
    """Train a copy of `layer` on loss + penalty · max(path norm − allowance, 0).

    Pass `shrink=False` to train the given neurons with the plain optimiser. The default is a
    solver, which usually replaces them with fewer new ones.

    Ctrl-C ends the run, saves the checkpoint, and returns the result so far. An error during the
    run, such as a bad batch or a full disk, carries the result so far as its `result` attribute.

    Args:
        layer: the initial layer, in float32 or float64. Training runs on its device.
        x: (n, in_features) inputs, as a tensor, array, memory map or data frame. Or a DataLoader
            of (x, y) or (x, y, sample_weight) batches, which then sets the batch size.
        y: (n, out_features) targets, or (n,) for one output or for class indices. Leave it out
            with a DataLoader.
        penalty: the multiplier of the path norm. 0 trains on the loss alone.
        steps: the number of optimiser steps.
        batch_size: the rows in each step, drawn without replacement in each epoch. None uses all
            of them.
        lr: the learning rate, or a dict with one for each parameter by name.
        shrink: False trains all the given neurons. "drop" does the same, and removes neurons that
            have died. True is the solver: it chooses the initial weights, the step size and the
            width, up to the layer's own, and ends at an objective no higher than the layer's or
            the best constant's. With another method than Adam, weight decay, a learning rate for
            each parameter, or a frozen parameter, True means "drop".
        seed: fixes the batches and the solver's new neurons. None draws a seed from PyTorch's
            global generator.
        loss: "squared", "truncated_squared", "logistic", "hinge", "cross_entropy", or a callable
            `loss(output, target)` that returns the mean loss or each sample's. Its output is
            (batch, out_features). With one output its target is (batch, 1), even if y is (n,).
        allowance: the path norm up to which there is no penalty.
        method: "adam", "sgd", or "proximal" for proximal gradient descent, which gives exact zeros.
        schedule: what multiplies lr. "steps" divides it by 10 at 70% and again at 90% of the run,
            "linear" takes it to zero over the last 40%, and "constant" leaves it; or pass a
            function of the step, from 0. None means "steps", or the solver's own choice.
        betas: Adam's two decay rates, as in `torch.optim.Adam`.
        momentum: SGD's momentum, as in `torch.optim.SGD`.
        weight_decay: as in `torch.optim.AdamW` for "adam", and `torch.optim.SGD` for "sgd".
        sample_weight: (n,) weights for a weighted mean of the samples' losses.
        validation: held-out (x, y), or a DataLoader. Its loss enters the history about 20 times,
            or at every step of `record`.
        callback: called with the result so far at each entry of the history. It returns True to
            stop. Training goes on in the memory of its layer, so copy the layer to keep it.
        checkpoint: the path of a file, which is rewritten every ten seconds and at the end.
        resume: whether to continue from that file, if it exists. The result is that of an
            unbroken run.
        progress: whether to show a progress bar.
        group: a process group, over whose ranks the neurons are sharded. Each rank passes the same
            arguments and gets the whole result, or passes its layer from `shard` and gets a shard.
        record: the steps that enter the history, besides the last. An integer is their spacing,
            "log" gives ten to a decade, and a list names them and may include 0. None means 50.
            It does not affect the trained layer.

    Returns:
        A `FitResult`, with the trained copy as `layer`, and its `history`.

    Raises:
        TypeError: if an argument has the wrong type, or the layer has a forward of its own.
        ValueError: if a setting is out of range, the data have the wrong shape or are not finite,
            or the checkpoint is damaged or belongs to another run.
        FloatingPointError: if the weights, or 50 steps in a row, are not finite.
        OSError: if the checkpoint cannot be written at the end.

    >>> x, y, x_test, _ = data.load("digits")
    >>> result = fit(TwoLayerReLU(64, 1000), x, y, penalty=1e-3, steps=200, shrink=False, seed=0)
    >>> result.layer(x_test).shape
    torch.Size([397, 1])
    """
    path = saving.checked_path(checkpoint, resume)
    if callback and not callable(callback):
        raise TypeError(f"callback must be a function of the result so far, got {callback!r}")
    with torch.inference_mode(False):
        ranks = None if group is None else Ranks(group)
        _check_layer(layer, ranks, method)
        dtype = layer.hidden_weight.dtype
        if dtype.itemsize == 2:  # only the proximal method takes such a layer
            layer = inspection.with_weights(layer, layer.weights.map(lambda w: w.detach().float()))
        saved = storage.on_all(
            ranks, lambda: storage.read(path, ranks) if resume and path and path.exists() else None
        )
        function = losses.resolve(loss)
        settings = RunSettings(
            penalty=as_number("penalty", penalty),
            allowance=as_number("allowance", allowance),
            steps=as_integer("steps", steps),
            batch_size=None if batch_size is None else as_integer("batch_size", batch_size),
            lr=as_rates(lr),
            shrink=as_shrink(shrink),
            method=method,
            seed=_default_seed(saved, ranks) if seed is None else as_integer("seed", seed),
            loss=repr(function) if losses.native_form(function) else "callable",
            width=sum(ranks.from_each(layer.width)) if ranks and layer.is_shard else layer.width,
            norm=layer.norm,
            power=checks.power_of(layer.power),
            output_scale=checks.output_scale_of(layer.applied_scale),
            frozen=_frozen_names(layer, ranks),
            schedule=schedule,
            momentum=as_number("momentum", momentum),
            weight_decay=as_number("weight_decay", weight_decay),
            betas=as_betas(betas),
        )
        log = LogSchedule(record, settings.steps)
        held_out = _validation(layer, function, validation, settings.seed)
        source = _source(layer, function, (x, y, sample_weight), settings, path is not None)
        if ranks is None:
            run = Run(layer, settings, source, function)
        else:
            ranks.agree(
                {
                    "resuming at": saved and saved[1]["step"],
                    "having a checkpoint": bool(path),
                    "the steps to record": log.chosen,
                    "having validation data": held_out is not None,
                }
            )
            run = ShardedRun(layer, settings, source, function, ranks)
            progress = progress and ranks.rank == 0
        if saved:
            try:
                run.restore(*saved)
            except batches.Mismatch as error:
                raise ValueError(
                    f"{path} is another run's checkpoint: {error}; pass that run's arguments, "
                    "or name another file as checkpoint"
                ) from None
        else:
            run.start()
            _warn_of_start(run, layer)
        saver = None if path is None else saving.Saver(path, run, resumed=saved is not None)
        _train_and_save(run, saver, lambda: _train(run, saver, log, held_out, callback, progress))
        run.check_finite()
        result = run.result()
        if dtype.itemsize == 2:
            result.layer.to(dtype)
    _warn_of_result(result, settings.steps)
    return result


def _check_layer(layer: TwoLayerReLU, ranks: Ranks | None, method: Method) -> None:
    like = writable_weights(layer, "fit").hidden_weight
    if like.element_size() == 2 and method != "proximal":
        raise TypeError(
            f"the layer is {like.dtype}, in which fit's updates would vanish; keep the layer in "
            "float32, and call fit under torch.autocast"
        )
    check_plain_norm(layer, "fit")
    if method == "proximal":
        checks.check_power_one(layer.power, 'method="proximal"', 'use method="adam" or "sgd"')
    hooks.check_own_forward(layer, "fit")
    if any(weight._post_accumulate_grad_hooks for weight in layer.parameters()):
        raise ValueError(
            "the layer has a post-accumulate-grad hook, which fit cannot run since it stores no "
            "gradient; remove the hook, or write a training loop with backward()"
        )
    if ranks is not None and method == "proximal":
        raise ValueError('group= needs method="adam" or "sgd", got "proximal"')
    if ranks is None and layer.is_shard:
        raise ValueError("this layer is one rank's shard; pass its group= to fit")
    if ranks is None and checks.has_other_ranks():
        warnings.warn(
            "fit exchanges nothing with the other ranks, so their layers will drift apart; "
            "pass group=",
            stacklevel=3,
        )


def _default_seed(saved: storage.Content | None, ranks: Ranks | None) -> int:
    seed = saved[1]["settings"]["seed"] if saved else seeds.drawn()
    return ranks.from_each(seed)[0] if ranks else seed


def _frozen_names(layer: TwoLayerReLU, ranks: Ranks | None) -> tuple[str, ...]:
    """Return the frozen parameters' names. Rank 0 decides, since only it has the output bias."""
    named = layer.weights._asdict().items()
    frozen = tuple(name for name, w in named if w is not None and not w.requires_grad)
    return ranks.from_each(frozen)[0] if ranks else frozen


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
            raise ValueError(
                "x is a DataLoader, so y and sample_weight must be None; "
                "have it yield (x, y) or (x, y, sample_weight) batches"
            )
        return loaders.LoaderSource(x, layer, loss, settings.steps, settings.seed, keeps_record)
    if y is None:
        raise ValueError("y is missing; pass the targets, or pass a DataLoader of (x, y) as x")
    if isinstance(x, torch.Tensor) and x.requires_grad:
        warnings.warn("x needs a gradient, and fit computes none for it; detach it", stacklevel=3)
    by_weight = settings.mode == "solver"
    return batches.TableSource(layer, loss, columns, settings.batch_size, settings.seed, by_weight)


def _validation(
    layer: TwoLayerReLU, loss: LossFunction, validation: Any, seed: int
) -> batches.Samples | None:
    if validation is None:
        return None
    if isinstance(validation, DataLoader):
        generator = batches.generator_for(seed, 5)
        found = list(loaders.read_epoch(validation, layer, loss, generator, "validation "))
        if not found:
            raise TypeError("validation is a DataLoader that yields no batch; give it some rows")
        samples = batches.joined(found)
    else:
        is_sequence = isinstance(validation, Iterable) and not isinstance(validation, Mapping | str)
        columns = [*islice(validation, 4)] if is_sequence else []
        if len(columns) not in (2, 3) or columns[1] is None:
            raise TypeError(
                f"validation must be a pair (x, y) or a DataLoader, got {reprlib.repr(validation)}"
            )
        samples = batches.checked(layer, loss, *columns, prefix="validation ")
    return samples.to(layer.hidden_weight.device)


def _warn_of_start(run: Run, layer: TwoLayerReLU) -> None:
    if run.events:
        if run.any(starts.was_chosen(layer, run.settings.width)):
            warnings.warn(starts.REPLACED, stacklevel=3)
    elif not (run.solver and run.settings.penalty) and starts.has_one_kink(layer):
        warnings.warn(starts.ONE_KINK, stacklevel=3)


def _warn_of_result(result: FitResult, steps: int) -> None:
    if result.interrupted:
        warnings.warn(f"interrupted at step {result.steps} of {steps}", stacklevel=3)
    if result.skipped_steps:
        warnings.warn(
            f"{result.skipped_steps} of {result.steps} steps were skipped, because the loss or its "
            "gradient was not finite; lower lr, or look for huge values in the data",
            stacklevel=3,
        )
    if any(event.kind == "constant" for event in result.events):
        warnings.warn(
            "fit found no network with a lower objective than a constant's, and returns that "
            "constant; lower the penalty, or look for huge or wrong values in the data",
            stacklevel=3,
        )


def _train_and_save(run: Run, saver: saving.Saver | None, train: Callable[[], None]) -> None:
    """Train, and keep the work however that ends.

    An error on one rank keeps nothing, since saving needs them all. The exception is a failed
    write, which every rank raises together.
    """
    with run.interrupt.handling():
        try:
            try:
                train()
            except Interrupted:
                if run.ranks is not None:
                    raise
            except Exception:
                if saver and run.step and run.ranks is None:
                    with suppress(OSError, FloatingPointError):
                        saver.save()
                raise
            if saver:
                saver.save()
        except Exception as error:
            if run.ranks is None or isinstance(error, OSError):
                _attach_result(error, run)
            raise


def _attach_result(error: Exception, run: Run) -> None:
    with suppress(FloatingPointError):
        run.check_finite()
        note = f"This error's `result` holds the layer as trained to step {run.step}."
        vars(error).update(result=run.result(), __notes__=[*getattr(error, "__notes__", ()), note])


def _train(
    run: Run,
    saver: saving.Saver | None,
    log: LogSchedule,
    held_out: batches.Samples | None,
    callback: Callback | None,
    progress: bool,
) -> None:
    """Run the loop. Only the run's state says what is due, so a resumed run does what was left."""
    from tqdm.auto import tqdm

    steps, history, has_callback = run.settings.steps, run.history, run.any(callback is not None)
    with tqdm(
        total=steps, initial=run.step, unit="step", disable=not progress, mininterval=0.5
    ) as bar:
        while True:
            step, evaluates = run.step, run.evaluation_is_due()
            records = step in log and history.step[-1:] != [step]
            if evaluates:
                run.evaluate()
            if records:
                run.record(held_out if log.validates(step) else None)
            if records and progress:
                latest = {name: getattr(history, name)[-1] for name in ("loss", "norm", "width")}
                bar.set_postfix(latest, refresh=False)
            if evaluates or records:  # all ranks come here at the same steps
                if saver:
                    saver.save_if_older(CHECKPOINT_SECONDS)
                stops = records and has_callback and _call_back(run, callback)
                if run.any(run.interrupt.pressed):
                    run.interrupt.pressed = True
                    return
                if run.any(stops):
                    return
            if step == steps:
                return
            run.advance(log.after(step))
            bar.update(run.step - step)


def _call_back(run: Run, callback: Callback | None) -> bool:
    """Return whether the callback asks to stop. Every rank builds the result, even without one."""
    so_far = run.result()
    with suppress(Interrupted):
        return bool(callback and run.interrupt.allow(callback, so_far))
    return False
