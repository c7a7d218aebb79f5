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

SAMPLE_ROWS = 1024
"""The size of a source's fixed sample."""

CHUNK_ELEMENTS = 2**21
"""A pass over all the rows takes about this many numbers at a time."""

IN_PLACE = (torch.uint8, torch.float32, torch.float64)
"""The dtypes that the CPU kernels gather rows from."""


class Samples(NamedTuple):
    """Rows of data: (n, d) inputs, their targets, and their (n,) weights if they have any."""

    x: Tensor
    target: Tensor
    weight: Tensor | None = None

    def take(self, rows: Tensor) -> "Samples":
        return Samples._make(t if t is None else t.index_select(0, rows) for t in self)

    def chunks(self, outputs: int) -> Iterator["Samples"]:
        """Yield as many rows at a time as give `CHUNK_ELEMENTS` outputs."""
        count = max(1, CHUNK_ELEMENTS // outputs)
        for first in range(0, len(self.x), count):
            yield Samples._make(t if t is None else t[first : first + count] for t in self)

    def cloned(self) -> "Samples":
        return Samples._make(t if t is None else t.clone() for t in self)

    def to(self, device: torch.device) -> "Samples":
        return Samples._make(t if t is None else sent(t, device) for t in self)


class Batches(NamedTuple):
    """The batches of several steps. Each row of `rows` holds one step's indices into `samples`.

    x may be in any dtype of IN_PLACE.
    """

    samples: Samples
    rows: Tensor


class Table(NamedTuple):
    """Rows to draw from. `take` reads their inputs, which may be on disk until then."""

    target: Tensor
    weight: Tensor | None
    take: Callable[[Tensor], Samples]

    def whole(self) -> Samples:
        return self.take(torch.arange(len(self.target), device="cpu"))


class Source(Protocol):
    """The training data, from a table or from a DataLoader."""

    fixed_sample: Samples
    """About `SAMPLE_ROWS` rows, which stay the same for the whole run."""
    is_table: bool

    def table(self) -> Table:
        """Return all of a table's rows, or a DataLoader's fixed sample and latest batches."""

    def is_endless(self) -> bool:
        """Return whether an epoch is so long that `all_rows` gives only those of the run."""

    def all_rows(self) -> Iterator[Samples]:
        """Make one pass over the training rows, in chunks."""

    def next_batches(self, step: int, most: int) -> Batches:
        """Return the batches of up to `most` steps from `step` on, which follows the last call."""

    def record(self) -> dict[str, Any]:
        """Return what tells a resumed run whether it has the same data."""

    def resume(self, step: int, record: dict[str, Any]) -> bool:
        """Go to `step`. Raise Mismatch for other data, and return False if that cannot be told."""


class Mismatch(ValueError):
    """A checkpoint differs from the run that would resume it."""

    @classmethod
    def of(cls, name: str, theirs: object, ours: object) -> "Mismatch":
        return cls(f"its {name} is {theirs!r}, and this run's is {ours!r}")


def generator_for(*numbers: int) -> torch.Generator:
    """Return an independent generator for each tuple, so that resuming needs no saved state."""
    return torch.Generator().manual_seed(int(np.random.SeedSequence(numbers).generate_state(1)[0]))


def drawn_rows(cumulative: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Draw row indices by these cumulative chances, one from each of `count` equal strata."""
    places = torch.rand(count, generator=generator, dtype=torch.float64, device="cpu")
    places = (places + torch.arange(count, device="cpu")) * (cumulative[-1] / count)
    return torch.searchsorted(cumulative, places.clamp_(1e-300, float(cumulative[-1])))


def checksum(tensor: Tensor, earlier: int = 0) -> int:
    return zlib.crc32(tensor.cpu().contiguous().numpy().data, earlier)


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor on `device`. The host does not wait for a copy to a GPU."""
    if not tensor.is_cpu or device.type != "cuda":
        return tensor.to(device)
    # Even a pinned tensor is staged, since its owner may refill it before the GPU has read it.
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)


def joined(batches: Iterable[Samples]) -> Samples:
    """Concatenate batches. If only some have weights, the others' rows get a weight of 1."""
    xs, targets, weights = zip(*batches, strict=True)
    if all(weight is None for weight in weights):
        return Samples(torch.cat(xs), torch.cat(targets))
    filled = [x.new_ones(len(x)) if w is None else w for x, w in zip(xs, weights, strict=True)]
    return Samples(torch.cat(xs), torch.cat(targets), torch.cat(filled))


def checked(
    layer: TwoLayerReLU,
    loss: LossFunction,
    x: Any,
    y: Any,
    weight: Any = None,
    *,
    prefix: str = "",
    warns: bool = False,
) -> Samples:
    """Check and convert one batch. It stays on its device, so on the host no GPU is waited for."""
    x = _finite(f"{prefix}x", x, layer.hidden_weight.dtype)
    return Samples(x, *_checked_columns(layer, loss, x.shape, y, weight, prefix, warns))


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
    warns: bool,
) -> tuple[Tensor, Tensor | None]:
    """Check the targets and weights for an x of this shape. `warns` reports a reshaped target."""
    dtype, k = layer.hidden_weight.dtype, layer.out_features
    y = _finite(f"{prefix}y", y, dtype, keep_integers=True)
    if len(shape) != 2 or shape[1] != layer.in_features or shape[0] == 0:
        raise ValueError(
            f"{prefix}x has shape {tuple(shape)}; expected (n, {layer.in_features}) with n ≥ 1"
        )
    n = shape[0]
    if y.shape[:1] != (n,):
        raise ValueError(
            f"{prefix}x has {n} rows, but y has shape {tuple(y.shape)}; "
            "pass one target for each row"
        )
    if isinstance(loss, losses.CrossEntropy) and k > 1 and y.numel() == n and (y == y.long()).all():
        y = y.long().flatten()  # classes from a table's column
    if warns and (message := losses.reshape_warning(y, (n, k), loss)):
        warnings.warn(message, stacklevel=7 if prefix else 5)
    y = losses.match_target(y, torch.Size([n, k]), dtype, loss)
    if isinstance(loss, losses.Loss):
        loss.check_targets(y, k)
    if weight is not None:
        name = f"{prefix}sample_weight"
        weight = _finite(name, weight, dtype)
        if weight.shape != (n,):
            raise ValueError(f"{name} has shape {tuple(weight.shape)}; expected ({n},)")
        if weight.min() < 0:
            raise ValueError(
                f"{name} has the negative entry {float(weight.min()):g}; "
                "expected weights of 0 or more"
            )
    return y, weight


class TableSource:
    """Batches from a table, reshuffled for each epoch. Rows that fill no batch skip that epoch.

    With `by_weight`, rows are drawn in proportion to their weights, and then count equally.
    x is read in place, unless the layer is on a GPU and x is no memory map.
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
        is_sparse = isinstance(x, Tensor) and x.layout != torch.strided
        if is_sparse or not (like.is_cpu or isinstance(x, np.memmap)):
            x = as_finite_tensor("x", x, like)
        self._x = x.detach() if isinstance(x, Tensor) else as_numbers("x", x)
        target, weight = _checked_columns(layer, loss, self._x.shape, y, weight, "", warns=True)
        target = sent(target, like.device)
        if weight is not None:
            weight = sent(weight, like.device)
            if not weight.any():
                raise ValueError(
                    "sample_weight is zero everywhere; give some rows a positive weight"
                )
            scaled = weight / weight.max()
            weight = scaled / scaled.mean()
        self._like, self._seed, self._columns = like, seed, (target, weight)
        self._batch_size = min(batch_size or len(target), len(target))
        self._epoch, self._checksum = (-1, target), -1
        self._chances, self._outputs = None, layer.out_features
        self._whole = _as_tensor_in_place(self._x, like.device)
        if self._whole is None or self._whole.is_floating_point():
            for _ in self._chunks():  # which checks them
                pass
        self.fixed_sample = self._gathered(self._order(0)[:SAMPLE_ROWS])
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

    def is_endless(self) -> bool:
        return False

    def all_rows(self) -> Iterator[Samples]:
        count = max(1, CHUNK_ELEMENTS // max(self._x.shape[1], self._outputs))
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
        if record["data"] is None:
            return False
        if record["data"] != self.record()["data"]:
            raise Mismatch("its data is not this x, y and sample_weight")
        return True


def _as_tensor_in_place(x: Tensor | np.ndarray, device: torch.device) -> Tensor | None:
    """Return x as a tensor in the same memory, if the kernels can gather rows from it."""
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
