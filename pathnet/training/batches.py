"""Checked training data, as a stream of batches that can start at any step."""

import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from pathnet.checks import as_finite_tensor
from pathnet.layer import TwoLayerReLU
from pathnet.training import losses
from pathnet.training.losses import LossFunction

PROBE_SIZE = 1024


class Samples(NamedTuple):
    x: Tensor
    target: Tensor
    weight: Tensor | None = None

    def take(self, rows: Tensor) -> "Samples":
        return Samples._make(t if t is None else t.index_select(0, rows) for t in self)


def generator_for(*numbers: int) -> torch.Generator:
    """An independent random stream for each tuple, so that a resumed run needs no saved state."""
    return torch.Generator().manual_seed(int(np.random.SeedSequence(numbers).generate_state(1)[0]))


def checked(
    layer: TwoLayerReLU, loss: LossFunction, x: Any, y: Any, weight: Any = None, *, prefix: str = ""
) -> Samples:
    like = layer.hidden_weight
    x = as_finite_tensor(f"{prefix}x", x, like)
    y = as_finite_tensor(f"{prefix}y", y, like, keep_integers=True)
    if x.dim() != 2 or x.shape[1] != layer.in_features or len(x) == 0:
        raise ValueError(
            f"{prefix}x has shape {tuple(x.shape)}; expected (n, {layer.in_features}) with n ≥ 1"
        )
    if y.shape[:1] != x.shape[:1]:
        raise ValueError(f"{prefix}x has {len(x)} rows, but y has shape {tuple(y.shape)}")
    y = losses.match_target(y, torch.Size([len(x), layer.out_features]), like.dtype, loss)
    if isinstance(loss, losses.Loss):
        loss.check_targets(y, layer.out_features)
    if weight is not None:
        weight = as_finite_tensor("sample_weight", weight, like)
        if weight.shape != (len(x),):
            raise ValueError(f"sample_weight has shape {tuple(weight.shape)}; expected ({len(x)},)")
        if weight.min() < 0:
            raise ValueError("sample_weight has a negative entry")
    return Samples(x, y, weight)


class Source(Protocol):
    probe: Samples
    """A fixed sample of the data, on which changes to the network are tried."""

    def fingerprint(self) -> int:
        """Tells a resumed run whether it has the same data."""

    def batches(self, first_step: int) -> Iterator[Samples]: ...


class TensorSource:
    """Reshuffles for each epoch. Rows that do not fill a last batch sit that epoch out."""

    def __init__(self, samples: Samples, batch_size: int, seed: int) -> None:
        if samples.weight is not None:
            if not samples.weight.any():
                raise ValueError("sample_weight is zero everywhere")
            scaled = samples.weight / samples.weight.max()
            samples = samples._replace(weight=scaled / scaled.mean())
        self.samples, self.batch_size, self.seed = samples, batch_size, seed
        self.probe = samples.take(self._order(0)[:PROBE_SIZE])

    def _order(self, epoch: int) -> Tensor:
        x = self.samples.x
        return torch.randperm(len(x), generator=generator_for(self.seed, 0, epoch)).to(x.device)

    def fingerprint(self) -> int:
        checksum = 0
        for tensor in self.samples:
            if tensor is not None:
                checksum = zlib.crc32(tensor.cpu().numpy().data, checksum)
        return checksum

    def batches(self, first_step: int) -> Iterator[Samples]:
        if len(self.samples.x) <= self.batch_size:
            yield from itertools.repeat(self.samples)
        per_epoch = len(self.samples.x) // self.batch_size
        first_epoch, skipped = divmod(first_step, per_epoch)
        for epoch in itertools.count(first_epoch):
            order = self._order(epoch)[: per_epoch * self.batch_size].view(per_epoch, -1)
            yield from map(self.samples.take, order[skipped:])
            skipped = 0


class LoaderSource:
    """Streams (x, y) or (x, y, weight) batches. One first pass checks and counts them.

    Shuffling and transforms draw on PyTorch's generator, which is seeded for each epoch.
    """

    def __init__(
        self, loader: DataLoader, layer: TwoLayerReLU, loss: LossFunction, seed: int
    ) -> None:
        self.loader, self.layer, self.loss, self.seed = loader, layer, loss, seed
        head: list[Samples] = []
        self.per_epoch = self.rows = 0
        for batch in self._epoch(0):
            if self.rows < PROBE_SIZE:
                head.append(batch)
            self.per_epoch += 1
            self.rows += len(batch.x)
        if not head:
            raise ValueError("the DataLoader yields no batch")
        self.probe = joined(head)

    def _epoch(self, epoch: int) -> Iterator[Samples]:
        state = generator_for(self.seed, 0, epoch).get_state()
        for generator in (
            torch.default_generator,
            self.loader.generator,
            getattr(self.loader.sampler, "generator", None),
        ):
            if generator is not None:
                generator.set_state(state)
        return loader_batches(self.loader, self.layer, self.loss)

    def fingerprint(self) -> int:
        return self.rows

    def batches(self, first_step: int) -> Iterator[Samples]:
        first_epoch, skipped = divmod(first_step, self.per_epoch)
        for epoch in itertools.count(first_epoch):
            count = 0
            for count, batch in enumerate(self._epoch(epoch), 1):
                if count > skipped:
                    yield batch
            if not count:
                raise ValueError(
                    "the DataLoader is exhausted; it must yield its batches each epoch"
                )
            skipped = 0


def loader_batches(
    loader: DataLoader, layer: TwoLayerReLU, loss: LossFunction, prefix: str = "a batch's "
) -> Iterator[Samples]:
    for batch in loader:
        if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
            raise ValueError("the DataLoader must yield (x, y) or (x, y, sample_weight)")
        yield checked(layer, loss, *batch, prefix=prefix)


def joined(batches: Iterable[Samples]) -> Samples:
    columns = zip(*batches, strict=True)
    return Samples._make(None if column[0] is None else torch.cat(column) for column in columns)
