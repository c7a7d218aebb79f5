"""A user's table, made ready for training: its rows, its units and its held-out part."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pathnet import exact
from pathnet.layer import TwoLayerReLU

Array = NDArray[np.float64]

MANY_COPIES = 5
"""From this many copies, a row is a common case and may be both trained on and held out."""

MOST_DEVIATIONS = 5
"""No scaled value is larger. By its deviation alone, a rare feature would be huge, and cheap."""


def canonical_rows(x: Array, y: Array, weight: Array) -> tuple[Array, Array, Array]:
    """The same weighted data, whatever the rows' order, with a few copies of a row merged into one.

    A weight of 2 then trains exactly as two copies do, and no copy leaks into the held-out part.
    """
    rows, used = np.ascontiguousarray(np.hstack([x, y])), np.flatnonzero(weight)
    keys = rows.view(np.dtype((np.void, rows[0].nbytes)))[:, 0]
    # Equal rows get equal ranks. `np.unique` on the keys themselves would copy the table thrice.
    ranks = keys.searchsorted(keys, sorter=keys.argsort())
    _, first, group, copies = np.unique(ranks[used], True, True, True)
    copies[copies < MANY_COPIES] = 1
    rows = rows[used[first].repeat(copies)]
    merged = (np.bincount(group, weight[used]) / copies).repeat(copies)
    return rows[:, : x.shape[1]], rows[:, x.shape[1] :], merged / merged.max()


def held_out(y: Array, fraction: float, generator: np.random.Generator) -> NDArray[np.bool_]:
    """A random mask that takes this fraction evenly from every class, or range of the target."""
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
    def standard(cls, values: Array, weight: Array) -> "Scaling":
        low, high = values.min(0), values.max(0)
        centre = (weight / weight.sum() @ values).clip(low, high)
        reach = np.maximum(high - centre, centre - low)
        scaled = cls(centre, reach).apply(values)
        variance = weight / weight.sum() @ np.square(scaled, out=scaled)
        return cls(centre, reach * np.maximum(np.sqrt(variance), 1 / MOST_DEVIATIONS))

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

    def inverse(self) -> "Scaling":
        return Scaling(-self.centre * self.factor, self.factor)


def in_raw_units(layer: TwoLayerReLU, inputs: Scaling, outputs: Scaling) -> TwoLayerReLU:
    """From a layer of scaled values, the same function of the raw ones, in float64 on the CPU."""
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
