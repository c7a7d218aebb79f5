"""Training data from a DataLoader, checked as it comes."""

import itertools
import time
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.data import DataLoader

from pathnet.layer import TwoLayerReLU
from pathnet.optim.losses import LossFunction
from pathnet.training.data.batches import (
    CHUNK_ELEMENTS,
    PROBE_SIZE,
    Batches,
    Mismatch,
    Samples,
    Table,
    checked,
    checksum,
    generator_for,
    joined,
    sent,
)
from pathnet.training.settings import PATIENCE_SECONDS, REVIEW_STEPS

COLUMNS = ("inputs", "targets", "sample weights")


def loader_batches(
    loader: DataLoader, layer: TwoLayerReLU, loss: LossFunction, prefix: str = "a batch's "
) -> Iterator[Samples]:
    """Each is a copy, since a loader may refill one buffer."""
    batches = None
    # A sampler draws on the default device, with a CPU's generator. The context slows each op.
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    while True:
        with on_cpu:
            batches = iter(loader) if batches is None else batches
            batch = next(batches, StopIteration)
        if batch is StopIteration:
            return
        if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
            raise ValueError("the DataLoader must yield (x, y) or (x, y, sample_weight)")
        yield checked(layer, loss, *batch, prefix=prefix).cloned()


def _form(batch: Samples) -> list[Any]:
    return [None if t is None else (t.shape, t.dtype, t.device) for t in batch]


class _Tally:
    """How much of the first epoch was read, and a checksum of each column."""

    def __init__(self) -> None:
        self.batches = self.rows = 0
        self.checksums = [0] * len(COLUMNS)

    def add(self, batch: Samples) -> Samples:
        self.batches, self.rows = self.batches + 1, self.rows + len(batch.x)
        pairs = zip(batch, self.checksums, strict=True)
        self.checksums = [0 if t is None else checksum(t, earlier) for t, earlier in pairs]
        return batch


class LoaderSource:
    """Streams (x, y) or (x, y, weight) batches, for ever if the loader does.

    Shuffling and transforms draw on PyTorch's generator, which is seeded for each epoch. Batches
    are checked and summed before they go to the layer's device, so the host never waits for it.
    """

    is_table = False

    def __init__(
        self,
        loader: DataLoader,
        layer: TwoLayerReLU,
        loss: LossFunction,
        steps: int,
        seed: int,
        keeps_record: bool,
    ) -> None:
        self._loader, self._layer, self._loss, self._seed = loader, layer, loss, seed
        self._steps, self._tally = steps, _Tally()
        self._waiting: Samples | BaseException | None = None  # what ended the last stretch
        first_epoch, head = self._epoch(0), []
        for batch in first_epoch:
            head.append(batch)
            if len(head) == steps or sum(len(each.x) for each in head) >= PROBE_SIZE:
                break
        if not head:
            raise ValueError("the DataLoader yields no batch")
        self._device = layer.hidden_weight.device
        self.probe, self._batch_rows = joined(head).to(self._device), len(head[0].x)
        self._most = max(1, CHUNK_ELEMENTS // head[0].x.numel())  # batches to hold at once
        self._recent: deque[Samples] = deque(maxlen=self._most)  # since the last review
        self._first_epoch: Iterator[Samples] = itertools.chain(head, first_epoch)
        if keeps_record:
            self._first_epoch = map(self._tally.add, self._first_epoch)
        self._stream: Iterator[Samples] = itertools.chain(self._first_epoch, self._epochs_from(1))

    def _epoch(self, epoch: int) -> Iterator[Samples]:
        state, loader = generator_for(self._seed, 0, epoch).get_state(), self._loader
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        for generator in (
            torch.default_generator,
            loader.generator,
            getattr(sampler, "generator", None),
        ):
            if isinstance(generator, torch.Generator):
                generator.set_state(state)
        return loader_batches(loader, self._layer, self._loss)

    def _epochs_from(self, first: int) -> Iterator[Samples]:
        for epoch in itertools.count(first):
            batch = None
            for batch in self._epoch(epoch):
                yield batch
            if batch is None:
                raise ValueError(
                    "the DataLoader is exhausted; it must yield its batches each epoch"
                )

    def table(self) -> Table:
        rows = joined([self.probe, *(batch.to(self._device) for batch in self._recent)])
        return Table(rows.target, rows.weight, lambda some: rows.take(sent(some, self._device)))

    def everything(self) -> Iterator[Samples]:
        """The first epoch again, as far as the run reads. The run's stream ends with this."""
        again = itertools.islice(self._epoch(0), self._steps)
        return (batch.to(self._device) for batch in again)

    def next_batches(self, step: int, most: int) -> Batches:
        """Batches of one form. If reading fails, those that came before it get their steps."""
        waiting, self._waiting, start = self._waiting, None, time.monotonic()
        if isinstance(waiting, BaseException):
            raise waiting
        found = [waiting or next(self._stream)]
        while len(found) < min(most, self._most) and time.monotonic() - start < PATIENCE_SECONDS:
            try:
                batch = next(self._stream)
            except BaseException as error:
                self._waiting = error
                break
            if _form(batch) != _form(found[0]):
                self._waiting = batch
                break
            found.append(batch)
        if step % REVIEW_STEPS == 0:
            self._recent.clear()
        self._recent.extend(found)
        samples = (found[0] if len(found) == 1 else joined(found)).to(self._device)
        rows = torch.arange(len(samples.x), device=self._device).view(len(found), -1)
        return Batches(samples, rows)

    def record(self) -> dict[str, Any]:
        try:
            length = len(self._loader)
        except TypeError:
            length = None
        return {
            "data": "a DataLoader",
            "loader": {"batch size": self._batch_rows, "number of batches": length},
            "read": self._tally.batches,
            "checksums": self._tally.checksums,
        }

    def resume(self, step: int, record: dict[str, Any]) -> bool:
        """It reads the first epoch again, as far as the earlier run did."""
        ours = self.record()
        for name, value in record.get("loader", {}).items():
            if value != ours["loader"][name]:
                raise Mismatch(name, value, ours["loader"][name])
        # The batches since the last review are read again too, since the next one needs them.
        first, again = step - step % REVIEW_STEPS, []
        for index, batch in enumerate(itertools.islice(self._first_epoch, record.get("read"))):
            if index >= first and "loader" in record:
                again.append(batch)
        if "loader" in record:
            verified = self._compare(record["checksums"])
        elif not (verified := record["data"] == self._tally.rows):  # it has only the rows' number
            raise Mismatch("data", record["data"], self._tally.rows)
        if (ended := step > self._tally.batches or "loader" not in record) or not verified:
            epoch, done = divmod(first, self._tally.batches) if ended else (0, first)
            self._stream = itertools.islice(self._epochs_from(epoch), done, None)
        else:
            self._stream = itertools.chain(again, self._stream)
        self._recent.extend(itertools.islice(self._stream, step - first))
        return verified

    def _compare(self, checksums: list[int]) -> bool:
        """A column may differ only if this loader does not even repeat it itself."""
        if checksums == self._tally.checksums:
            return True
        again = _Tally()
        for batch in itertools.islice(self._epoch(0), self._tally.batches):
            again.add(batch)
        columns = zip(COLUMNS, checksums, self._tally.checksums, again.checksums, strict=True)
        for name, theirs, ours, repeated in columns:
            if theirs != ours == repeated:
                raise Mismatch(f"checksum of the {name}", theirs, ours)
        warnings.warn(
            "the DataLoader does not repeat its batches, so they cannot be compared with the "
            "checkpoint's",
            stacklevel=5,
        )
        return False
