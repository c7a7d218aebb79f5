"""Training data from a DataLoader, checked as it comes."""

import itertools
import time
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from pathnet.dispatch import seeds
from pathnet.layer import TwoLayerReLU
from pathnet.optim.losses import LossFunction
from pathnet.training.data.batches import (
    CHUNK_ELEMENTS,
    SAMPLE_ROWS,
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
from pathnet.training.settings import EVAL_STEPS, RESPONSE_SECONDS

COLUMNS = ("inputs", "targets", "sample weights")


class _RandomState:
    """The state of the generators that a loader draws on, kept apart from the caller's.

    A sampler and a dataset's transforms use PyTorch's global generator, which cannot be replaced.
    So this state is swapped in while a batch is read, and out again.
    """

    def __init__(self, loader: DataLoader, seeded: torch.Generator) -> None:
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        found = torch.default_generator, loader.generator, getattr(sampler, "generator", None)
        self._states = {g: seeded.get_state() for g in found if isinstance(g, torch.Generator)}

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        # Without the timeout, two loaders that are fed by one producer could deadlock.
        if self._states and not seeds.global_generator.acquire(timeout=seeds.LOCK_SECONDS):
            self._states = {}
            warnings.warn(
                "a DataLoader in another thread's fit is taking long to yield a batch, so seed "
                "does not fix the rest of this epoch; use processes for repeatable fits",
                stacklevel=1,
            )
        if not self._states:
            yield
            return
        callers = {}
        try:
            for generator, state in self._states.items():
                callers[generator] = generator.get_state()
                generator.set_state(state)
            yield
        finally:
            for generator, state in callers.items():
                self._states[generator] = generator.get_state()
                generator.set_state(state)
            seeds.global_generator.release()


def read_epoch(
    loader: DataLoader,
    layer: TwoLayerReLU,
    loss: LossFunction,
    seeded: torch.Generator,
    prefix: str = "a batch's ",
    warns: bool = False,
) -> Iterator[Samples]:
    """Yield a checked copy of each batch, since a loader may refill one buffer.

    The loader's random numbers start from the state of `seeded`.
    """
    batches, random_state = None, _RandomState(loader, seeded)
    # A sampler draws on the default device, with a CPU's generator. The context slows each op.
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    while True:
        with on_cpu, random_state.swapped_in():
            batches = iter(loader) if batches is None else batches
            batch = next(batches, StopIteration)
        if batch is StopIteration:
            return
        if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
            length = f" of length {len(batch)}" if isinstance(batch, tuple | list) else ""
            raise ValueError(
                "the DataLoader must yield (x, y) or (x, y, sample_weight), but yields a "
                f"{type(batch).__name__}{length}; change its dataset or its collate_fn"
            )
        yield checked(layer, loss, *batch, prefix=prefix, warns=warns).cloned()
        warns = False


def _form(batch: Samples) -> list[Any]:
    return [None if t is None else (t.shape, t.dtype, t.device) for t in batch]


class _Tally(NamedTuple):
    """How much of the first epoch was read, and a checksum of each column."""

    batches: int = 0
    rows: int = 0
    checksums: tuple[int, ...] = (0,) * len(COLUMNS)

    def with_batch(self, batch: Samples) -> "_Tally":
        pairs = zip(batch, self.checksums, strict=True)
        checksums = tuple(0 if t is None else checksum(t, earlier) for t, earlier in pairs)
        return _Tally(self.batches + 1, self.rows + len(batch.x), checksums)


class LoaderSource:
    """Streams (x, y) or (x, y, weight) batches, for ever if the loader does.

    Each epoch's shuffling and transforms are seeded. Batches are checked before they go to the
    layer's device, so the host never waits for it.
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
        self._waiting: Samples | Exception | None = None  # what ended the last call's batches
        first_epoch, head = self._epoch(0, warns=True), []
        for batch in first_epoch:
            head.append(batch)
            if len(head) == steps or sum(len(each.x) for each in head) >= SAMPLE_ROWS:
                break
        if not head:
            raise ValueError("x is a DataLoader that yields no batch; give it some rows")
        self._device = layer.hidden_weight.device
        self.fixed_sample, self._batch_rows = joined(head).to(self._device), len(head[0].x)
        self._most = max(1, CHUNK_ELEMENTS // head[0].x.numel())  # batches to hold at once
        self._recent: deque[Samples] = deque(maxlen=self._most)  # since the last evaluation
        self._first_epoch: Iterator[Samples] = itertools.chain(head, first_epoch)
        if keeps_record:
            self._first_epoch = map(self._tallied, self._first_epoch)
        # The latest epochs, each with its first step. They reach back to the last evaluation.
        self._epoch_starts = deque([(0, 0)], maxlen=2 * EVAL_STEPS)
        self._stream = self._batches_from(0, self._first_epoch)

    def _tallied(self, batch: Samples) -> Samples:
        self._tally = self._tally.with_batch(batch)
        return batch

    def _epoch(self, epoch: int, warns: bool = False) -> Iterator[Samples]:
        seeded = generator_for(self._seed, 0, epoch)
        return read_epoch(self._loader, self._layer, self._loss, seeded, warns=warns)

    def _batches_from(self, step: int, batches: Iterator[Samples]) -> Iterator[Samples]:
        """Yield the rest of the present epoch, from `step` on, and then all the later epochs."""
        while True:
            for batch in batches:
                step += 1
                yield batch
            epoch, start = self._epoch_starts[-1]
            if step == start:
                raise ValueError(
                    f"the DataLoader is exhausted after {step} batches; lower steps, or have it "
                    "yield its batches again for each epoch"
                )
            self._epoch_starts.append((epoch + 1, step))
            batches = self._epoch(epoch + 1)

    def table(self) -> Table:
        rows = joined([self.fixed_sample, *(batch.to(self._device) for batch in self._recent)])
        return Table(rows.target, rows.weight, lambda some: rows.take(sent(some, self._device)))

    def _length(self) -> int | None:
        try:
            return len(self._loader)
        except TypeError:
            return None

    def _longest_epoch(self) -> int:
        """Return the most batches that the solver's last comparison may read."""
        return max(10 * self._steps, 1000)

    def is_endless(self) -> bool:
        if self._epoch_starts[-1][0] > 0:
            return False
        length = self._length()
        return length is None or length > self._longest_epoch()

    def all_rows(self) -> Iterator[Samples]:
        """Read the first epoch again. With persistent workers, that ends the run's own stream."""
        most = self._steps if self.is_endless() else self._longest_epoch()
        return (batch.to(self._device) for batch in itertools.islice(self._epoch(0), most))

    def next_batches(self, step: int, most: int) -> Batches:
        """Return batches of one shape. If reading fails, those before it get their steps."""
        waiting, self._waiting, start = self._waiting, None, time.monotonic()
        if isinstance(waiting, Exception):
            raise waiting
        found = [waiting or next(self._stream)]
        while len(found) < min(most, self._most) and time.monotonic() - start < RESPONSE_SECONDS:
            try:
                batch = next(self._stream)
            except Exception as error:
                self._waiting = error
                break
            if _form(batch) != _form(found[0]):
                self._waiting = batch
                break
            found.append(batch)
        if step % EVAL_STEPS == 0:
            self._recent.clear()
        self._recent.extend(found)
        samples = (found[0] if len(found) == 1 else joined(found)).to(self._device)
        rows = torch.arange(len(samples.x), device=self._device).view(len(found), -1)
        return Batches(samples, rows)

    def record(self) -> dict[str, Any]:
        return {
            "data": "a DataLoader",
            "loader": {"batch size": self._batch_rows, "number of batches": self._length()},
            "read": self._tally.batches,
            "checksums": self._tally.checksums,
            "epochs": list(self._epoch_starts),
        }

    def resume(self, step: int, record: dict[str, Any]) -> bool:
        """Read the first epoch as far as the earlier run did, compare it, and go on to `step`."""
        ours = self.record()
        for name, value in record.get("loader", {}).items():
            if value != ours["loader"][name]:
                raise Mismatch.of(name, value, ours["loader"][name])
        # The next evaluation needs the batches since the last one, so those are read again too.
        first = max(step - 1, 0) // EVAL_STEPS * EVAL_STEPS
        kept = []
        for index, batch in enumerate(itertools.islice(self._first_epoch, record.get("read"))):
            if index >= first:
                kept.append(batch)
        read = self._tally.batches
        if "loader" in record:
            verified = record["checksums"] is not None and self._compare(tuple(record["checksums"]))
        elif not (verified := record["data"] == self._tally.rows):  # 0.1 kept only the rows' number
            raise Mismatch("its data is a table, or a DataLoader with another number of rows")
        if "epochs" in record:
            epoch, start = max([[0, 0], *(pair for pair in record["epochs"] if pair[1] <= first)])
        else:  # earlier versions took all epochs to be equally long
            epoch = first // read if step > read or "loader" not in record else 0
            start = epoch * read
        rest: Iterator[Samples]
        if verified and epoch == 0:  # the loader need not start again
            rest = itertools.chain(kept, self._first_epoch)
        else:
            rest = itertools.islice(self._epoch(epoch), first - start, None)
        self._epoch_starts[0] = epoch, start
        self._stream = self._batches_from(first, rest)
        self._recent.extend(itertools.islice(self._stream, step - first))
        return verified

    def _compare(self, checksums: tuple[int, ...]) -> bool:
        """Return whether the batches are the same. A column may differ if the loader varies it."""
        if checksums == self._tally.checksums:
            return True
        again = _Tally()
        for batch in itertools.islice(self._epoch(0), self._tally.batches):
            again = again.with_batch(batch)
        columns = zip(COLUMNS, checksums, self._tally.checksums, again.checksums, strict=True)
        for name, theirs, ours, repeated in columns:
            if theirs != ours == repeated:
                raise Mismatch(f"its DataLoader yielded other {name}")
        warnings.warn(
            "the DataLoader does not repeat its batches, so they cannot be compared with the "
            "checkpoint's, and the result will differ from an unbroken run's",
            stacklevel=5,
        )
        return False
