"""Checked training data, as a stream of batches that can start at any step."""

import math
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from pathnet.dispatch.checks import as_finite_tensor, as_numbers
from pathnet.layer import TwoLayerReLU
from pathnet.optim import losses
from pathnet.optim.losses import LossFunction

PROBE_SIZE = 1024
CHUNK_ELEMENTS = 2**21
GATHERED_ELEMENTS = 2**16
IN_PLACE = (torch.uint8, torch.float32, torch.float64)
"""The dtypes that the CPU kernels gather rows from."""


class Samples(NamedTuple):
    x: Tensor
    target: Tensor
    weight: Tensor | None = None

    def take(self, rows: Tensor) -> "Samples":
        return Samples._make(t if t is None else t.index_select(0, rows) for t in self)

    def cloned(self) -> "Samples":
        return Samples._make(t if t is None else t.clone() for t in self)

    def to(self, device: torch.device) -> "Samples":
        return Samples._make(t if t is None else sent(t, device) for t in self)


class Batches(NamedTuple):
    """Each row of `rows` lists one step's samples. Their x may be in any dtype of IN_PLACE."""

    samples: Samples
    rows: Tensor

    def each(self) -> Iterator[Samples]:
        """Each step's samples, gathered for many steps at once."""
        size = self.rows.shape[1]
        for rows in self.rows.split(max(1, GATHERED_ELEMENTS // (size * self.samples.x.shape[1]))):
            x, target, weight = self.samples.take(rows.flatten())
            weights = [None] * len(rows) if weight is None else weight.split(size)
            yield from map(Samples, x.split(size), target.split(size), weights)


class Table(NamedTuple):
    """Rows to draw from. Only their targets and weights need be in memory."""

    target: Tensor
    weight: Tensor | None
    take: Callable[[Tensor], Samples]


class Source(Protocol):
    probe: Samples
    """A fixed sample of the data."""
    is_table: bool
    """Whether `table` has all the rows."""

    def table(self) -> Table:
        """All the rows, or those of a stream that are at hand."""

    def everything(self) -> Iterator[Samples]:
        """One pass over the training rows."""

    def next_batches(self, step: int, most: int) -> Batches:
        """Those of one or more steps from `step` on, which follows the last call's."""

    def record(self) -> dict[str, Any]:
        """What tells a resumed run whether it has the same data."""

    def resume(self, step: int, record: dict[str, Any]) -> bool:
        """Go to `step`. Raises Mismatch for other data, and gives False if it cannot tell."""


class Mismatch(ValueError):
    def __init__(self, name: str, theirs: object, ours: object) -> None:
        super().__init__(f"its {name} is {theirs!r}, and this run's is {ours!r}")


def generator_for(*numbers: int) -> torch.Generator:
    """An independent random stream for each tuple, so that a resumed run needs no saved state."""
    return torch.Generator().manual_seed(int(np.random.SeedSequence(numbers).generate_state(1)[0]))


def drawn_rows(cumulative: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """By these summed chances: one from each of `count` equal parts, which varies little."""
    places = torch.rand(count, generator=generator, dtype=torch.float64, device="cpu")
    places = (places + torch.arange(count, device="cpu")) * (cumulative[-1] / count)
    return torch.searchsorted(cumulative, places.clamp_(1e-300, float(cumulative[-1])))


def checksum(tensor: Tensor, earlier: int = 0) -> int:
    return zlib.crc32(tensor.cpu().contiguous().numpy().data, earlier)


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on `device`. The host does not wait for a copy to a GPU."""
    if not tensor.is_cpu or device.type != "cuda":
        return tensor.to(device)
    # Even a pinned tensor is staged, since its owner may refill it before the GPU has read it.
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)


def joined(batches: Iterable[Samples]) -> Samples:
    columns = zip(*batches, strict=True)
    return Samples._make(
        None if any(part is None for part in column) else torch.cat(column) for column in columns
    )


def checked(
    layer: TwoLayerReLU, loss: LossFunction, x: Any, y: Any, weight: Any = None, *, prefix: str = ""
) -> Samples:
    """In the layer's dtype, but where they lay: on the host, a check waits for no device."""
    x = _finite(f"{prefix}x", x, layer.hidden_weight.dtype)
    return Samples(x, *_checked_columns(layer, loss, x.shape, y, weight, prefix))


def _finite(name: str, values: Any, dtype: torch.dtype, **options: Any) -> Tensor:
    is_ready = type(values) is Tensor and values.dtype == dtype and values.layout == torch.strided
    if is_ready and values.is_cpu and math.isfinite((values := values.detach()).sum().item()):
        return values.contiguous()  # a loader's usual batch, at less cost
    device = values.device if isinstance(values, Tensor) else "cpu"
    return as_finite_tensor(name, values, torch.empty(0, dtype=dtype, device=device), **options)


def _checked_columns(
    layer: TwoLayerReLU,
    loss: LossFunction,
    shape: tuple[int, ...],
    y: Any,
    weight: Any,
    prefix: str,
) -> tuple[Tensor, Tensor | None]:
    """The targets and the weights, for an x of this shape."""
    dtype, k = layer.hidden_weight.dtype, layer.out_features
    y = _finite(f"{prefix}y", y, dtype, keep_integers=True)
    if len(shape) != 2 or shape[1] != layer.in_features or shape[0] == 0:
        raise ValueError(
            f"{prefix}x has shape {tuple(shape)}; expected (n, {layer.in_features}) with n ≥ 1"
        )
    n = shape[0]
    if y.shape[:1] != (n,):
        raise ValueError(f"{prefix}x has {n} rows, but y has shape {tuple(y.shape)}")
    if isinstance(loss, losses.CrossEntropy) and k > 1 and y.numel() == n and (y == y.long()).all():
        y = y.long().flatten()  # classes from a table's column
    y = losses.match_target(y, torch.Size([n, k]), dtype, loss)
    if isinstance(loss, losses.Loss):
        loss.check_targets(y, k)
    if weight is not None:
        weight = _finite("sample_weight", weight, dtype)
        if weight.shape != (n,):
            raise ValueError(f"sample_weight has shape {tuple(weight.shape)}; expected ({n},)")
        if weight.min() < 0:
            raise ValueError("sample_weight has a negative entry")
    return y, weight


class TableSource:
    """Reshuffles for each epoch. Rows that do not fill a last batch sit that epoch out.

    With `by_weight`, a row comes as often as its weight says, and then counts as any other.

    x is read where it lies, unless it is an ordinary table that belongs on another device.
    """

    is_table = True

    def __init__(
        self,
        layer: TwoLayerReLU,
        loss: LossFunction,
        columns: tuple[Any, Any, Any],
        batch_size: int | None,
        seed: int,
        by_weight: bool = False,
    ) -> None:
        (x, y, weight), like = columns, layer.hidden_weight.detach()
        if not like.is_cpu and not isinstance(x, np.memmap):
            x = as_finite_tensor("x", x, like)
        self._x = x.detach() if isinstance(x, Tensor) else as_numbers("x", x)
        target, weight = _checked_columns(layer, loss, self._x.shape, y, weight, "")
        target = sent(target, like.device)
        if weight is not None:
            weight = sent(weight, like.device)
            if not weight.any():
                raise ValueError("sample_weight is zero everywhere")
            scaled = weight / weight.max()
            weight = scaled / scaled.mean()
        self._like, self._seed, self._columns = like, seed, (target, weight)
        self._batch_size = min(batch_size or len(target), len(target))
        self._epoch, self._checksum = (-1, target), -1
        self._chances = None
        self._whole = _as_tensor_in_place(self._x, like.device)
        if self._whole is None or self._whole.is_floating_point():
            for _ in self._chunks():
                pass
        self.probe = self._gathered(self._order(0)[:PROBE_SIZE])
        if by_weight and weight is not None and self._batch_size < len(target):
            self._chances, self._epoch = weight.cpu().double().cumsum(0), (-1, target)

    def _chunks(self) -> Iterator[Tensor]:
        count = max(1, CHUNK_ELEMENTS // self._x.shape[1])
        for first in range(0, len(self._x), count):
            yield _finite("x", self._x[first : first + count], self._like.dtype, first_row=first)

    def _order(self, epoch: int) -> Tensor:
        if self._epoch[0] != epoch:
            generator = generator_for(self._seed, 0, epoch)
            order = torch.randperm(len(self._x), generator=generator, device="cpu")
            if self._chances is not None:
                order = drawn_rows(self._chances, len(order), generator)[order]
            self._epoch = epoch, order if self._whole is None else sent(order, self._whole.device)
        return self._epoch[1]

    def _gathered(self, rows: Tensor | slice) -> Samples:
        def of(column: Tensor | np.ndarray) -> Any:
            if isinstance(rows, slice):
                return column[rows]
            if isinstance(column, Tensor):
                return column.index_select(0, sent(rows, column.device))
            return column[rows.cpu().numpy()]

        if self._whole is None:
            x = _finite("x", of(self._x), self._like.dtype)
        else:
            x = of(self._whole).to(self._like.dtype)
        rest = (t if t is None else of(t) for t in self._columns)
        return Samples._make([x, *rest]).to(self._like.device)

    def table(self) -> Table:
        return Table(*self._columns, self._gathered)

    def everything(self) -> Iterator[Samples]:
        count = max(1, CHUNK_ELEMENTS // self._x.shape[1])
        for first in range(0, len(self._x), count):
            yield self._gathered(slice(first, first + count))

    def next_batches(self, step: int, most: int) -> Batches:
        n, size, device = len(self._x), self._batch_size, self._like.device
        if self._whole is None and size < n:
            most = max(1, min(most, CHUNK_ELEMENTS // (size * self._x.shape[1])))
        most = max(1, min(most, CHUNK_ELEMENTS // size))
        if size == n:
            if self._whole is None:  # one batch is the whole table
                self._whole = as_finite_tensor("x", self._x, self._like)
            rows = torch.arange(n, device=device).repeat(most, 1)
        else:
            parts, end = [], step + most
            while step < end:
                epoch, first = divmod(step, n // size)
                count = min(end - step, n // size - first)
                parts.append(self._order(epoch)[first * size : (first + count) * size])
                step += count
            rows = torch.cat(parts).view(most, size)
        if self._whole is not None:
            samples = Samples(self._whole, *self._columns)
        else:
            samples = self._gathered(rows.flatten())
            rows = torch.arange(rows.numel(), device=device).view(rows.shape)
        return Batches(samples if self._chances is None else samples._replace(weight=None), rows)

    def record(self) -> dict[str, Any]:
        if self._checksum < 0:
            self._checksum = 0
            for tensors in (self._chunks(), (t for t in self._columns if t is not None)):
                for tensor in tensors:
                    self._checksum = checksum(tensor, self._checksum)
        return {"data": self._checksum}

    def resume(self, step: int, record: dict[str, Any]) -> bool:
        if record["data"] != self.record()["data"]:
            raise Mismatch("data", record["data"], self._checksum)
        return True


def _as_tensor_in_place(x: Tensor | np.ndarray, device: torch.device) -> Tensor | None:
    """x itself, if the kernels can gather rows from it."""
    if isinstance(x, np.ndarray):
        if x.dtype not in (np.uint8, np.float32, np.float64) or not x.flags.c_contiguous:
            return None
        if not x.flags.aligned:
            return None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            x = torch.from_numpy(x)
    usable = type(x) is Tensor and x.layout == torch.strided and x.dtype in IN_PLACE
    return x if usable and x.device == device and x.is_contiguous() and not x.is_neg() else None
