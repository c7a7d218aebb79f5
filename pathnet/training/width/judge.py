"""The rows on which changes are tried: all where that is cheap, and else a fresh draw."""

import math

import torch
from torch import Tensor

from pathnet.kernels.contract import Weights
from pathnet.optim import losses
from pathnet.training.data.batches import PROBE_SIZE, Source, Table, drawn_rows, generator_for
from pathnet.training.width import constant
from pathnet.training.width.neurons import Neurons
from pathnet.training.width.objective import Objective

CHEAP_ENTRIES, MOST_ROWS = 2**18, 4096
"""A review takes as many rows as have this many entries, from `PROBE_SIZE` up to that many."""


class Judge:
    def __init__(self, source: Source, objective: Objective, like: Weights, seed: int) -> None:
        self._source, self._objective, self._seed = source, objective, seed
        self._like, self.constant = like, like.output_weight.new_zeros(len(like.output_weight))
        if source.is_table:  # the first rows of a stream may be unlike the rest
            self.fit_constant()
        features = like.hidden_weight.shape[1] + len(like.output_weight)
        self._size = min(MOST_ROWS, max(PROBE_SIZE, CHEAP_ENTRIES // features))
        self.rows: float = math.inf
        """How many the table has. Those of a stream are never all at hand."""
        if source.is_table:
            self.rows = len(source.table().target)
        drawn = self._size < self.rows < math.inf
        self._chances = self._cumulative_chances(source.table()) if drawn else None

    def fit_constant(self) -> None:
        target, weight, _ = self._source.table()
        self.constant = constant.best_constant(self._objective, target, weight, self._like)

    def constant_layer(self) -> Neurons:
        return constant.as_neurons(self.constant, self._like)

    def at(self, step: int, size: int | None = None) -> Objective:
        """The drawn rows' weights make it an unbiased estimate of the objective on all."""
        table, size = self._source.table(), size or self._size
        if (n := len(table.target)) <= size:
            return self._objective.on(table.take(torch.arange(n, device="cpu")))
        generator = generator_for(self._seed, 3, step)
        chances = self._chances if self._source.is_table else self._cumulative_chances(table)
        if chances is None:
            rows = torch.randint(n, (size,), generator=generator, device="cpu")
            return self._objective.on(table.take(rows))
        rows = drawn_rows(chances[1:], size, generator)
        samples, each = table.take(rows), (chances[rows + 1] - chances[rows]) / chances[-1]
        weight = (1 / (n * each)).to(samples.x.dtype).to(samples.x.device)
        weight = weight if samples.weight is None else weight * samples.weight
        return self._objective.on(samples._replace(weight=weight))

    def _cumulative_chances(self, table: Table) -> Tensor | None:
        """Half go by weight, and half by weighted loss under the constant, for rare targets.

        None if the loss gives only its mean, so that no row can be weighted.
        """
        n, loss = len(table.target), self._objective.loss
        y = self.constant.expand(n, -1).contiguous()
        terms = losses.terms_of(loss, y, table.target)
        if terms.dim() == 0 or len(terms) != n:
            return None
        sizes = terms.reshape(n, -1).sum(1).cpu().double().abs().nan_to_num(0, 0)
        weight = torch.ones_like(sizes) if table.weight is None else table.weight.cpu().double()
        if not weight.any():
            return None
        chances = weight / weight.sum() + (weight * sizes / (weight @ sizes)).nan_to_num(0)
        return torch.cat([chances.new_zeros(1), chances.cumsum(0)])
