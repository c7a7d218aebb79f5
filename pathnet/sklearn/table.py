"""A user's table, made ready for training: its rows, its units and its held-out part."""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pathnet.layer import TwoLayerReLU
from pathnet.theory import exact

Array = NDArray[np.float64]

CHUNK_ELEMENTS = 2**16

MANY_COPIES = 5
"""From this many copies, a row is a common case and may be both trained on and held out."""

MOST_DEVIATIONS = 5
"""No scaled value is larger. By its deviation alone, a rare feature would be huge, and cheap."""


class Rows(NamedTuple):
    """Some rows of a table, which is read by chunks and never copied whole."""

    table: NDArray[Any]
    indices: NDArray[np.intp]

    def chunks(self) -> Iterator[tuple[slice, Array]]:
        """Yield each chunk's place among the rows, and a float64 copy of it."""
        count = max(1, CHUNK_ELEMENTS // self.table.shape[1])
        for first in range(0, len(self.indices), count):
            part = slice(first, first + count)
            yield part, self.table[self.indices[part]].astype(np.float64, order="C", copy=False)


def canonical_rows(x: NDArray[Any], y: Array, weight: Array) -> tuple[NDArray[np.intp], Array]:
    """Return row indices and weights in a fixed order, with a few copies of a row merged into one.

    A weight of 2 then trains exactly as two copies do, and no copy leaks into the held-out part.
    """
    used, digests = np.flatnonzero(weight), []
    for part, chunk in Rows(x, used).chunks():
        rows = np.hstack([chunk, y[used[part]]])
        digests += [hashlib.sha1(row, usedforsecurity=False).digest() for row in rows]
    _, first, group, copies = np.unique(np.array(digests, "S20"), True, True, True)
    copies[copies < MANY_COPIES] = 1
    merged = (np.bincount(group, weight[used]) / copies).repeat(copies)
    return used[first].repeat(copies), merged / merged.max()


def held_out(y: Array, fraction: float, generator: np.random.Generator) -> NDArray[np.bool_]:
    """Return a random mask that takes this fraction evenly from each class or range of y."""
    order = np.lexsort([generator.random(len(y)), y[:, 0]])
    taken = np.floor(generator.random() + fraction * np.arange(len(y) + 1))
    mask = np.empty(len(y), bool)
    mask[order] = np.diff(taken) > 0
    return mask


class Scaling(NamedTuple):
    """Each column as (value − centre) / unit. A unit of 0 marks a constant, which becomes 0."""

    centre: Array
    unit: Array

    @classmethod
    def standard(cls, rows: Rows, weight: Array) -> "Scaling":
        """Scale by the weighted mean and deviation, so that no value passes `MOST_DEVIATIONS`."""
        fractions, centre = weight / weight.sum(), np.zeros(rows.table.shape[1])
        low, high, variance = centre + np.inf, centre - np.inf, np.zeros_like(centre)
        for part, chunk in rows.chunks():
            low, high = np.minimum(low, chunk.min(0)), np.maximum(high, chunk.max(0))
            centre += np.einsum("i,ij->j", fractions[part], chunk)
        centre = centre.clip(low, high)
        bounded = cls(centre, np.maximum(high - centre, centre - low))
        for part, chunk in rows.chunks():
            scaled = bounded.apply(chunk)
            variance += np.einsum("i,ij->j", fractions[part], np.square(scaled, out=scaled))
        return cls(centre, bounded.unit * np.maximum(np.sqrt(variance), 1 / MOST_DEVIATIONS))

    @classmethod
    def onto_cube(cls, low: Array, high: Array) -> "Scaling":
        return cls(low / 2 + high / 2, high / 2 - low / 2)

    @classmethod
    def identity(cls, columns: int) -> "Scaling":
        return cls(np.zeros(columns), np.ones(columns))

    @property
    def factor(self) -> Array:
        return np.divide(1, self.unit, out=np.zeros_like(self.unit), where=self.unit > 0)

    def apply(self, values: Array) -> Array:
        shifted = values - self.centre
        return np.multiply(shifted, self.factor, out=shifted)

    def as_float32(self, rows: Rows) -> torch.Tensor:
        out = np.empty((len(rows.indices), len(self.unit)), np.float32)
        for part, chunk in rows.chunks():
            out[part] = self.apply(chunk)
        return torch.from_numpy(out)

    def inverse(self) -> "Scaling":
        return Scaling(-self.centre * self.factor, self.factor)


def in_raw_units(layer: TwoLayerReLU, inputs: Scaling, outputs: Scaling) -> TwoLayerReLU:
    """Turn a layer of scaled values into the same function of raw ones, in float64 on the CPU."""
    found = exact.weights(layer, "certify")
    rows, biases, columns, offsets = (w.cpu().numpy() for w in found if w is not None)
    rows = rows * inputs.factor
    weights = (
        rows,
        biases - rows @ inputs.centre,
        columns * outputs.unit[:, None],
        offsets * outputs.unit + outputs.centre,
    )
    return TwoLayerReLU.from_weights(*map(torch.from_numpy, weights)).requires_grad_(False)
