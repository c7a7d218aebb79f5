"""The rows on which the solver evaluates its changes: all if they are few, or else a fresh draw."""

import math

import torch
from torch import Tensor

from pathnet.kernels.contract import Weights
from pathnet.optim import losses
from pathnet.training.data.batches import SAMPLE_ROWS, Source, Table, drawn_rows, generator_for
from pathnet.training.width import constant
from pathnet.training.width.neurons import Neurons
from pathnet.training.width.objective import Objective

CHEAP_ENTRIES, MOST_ROWS = 2**18, 4096
"""An evaluation takes about `CHEAP_ENTRIES` numbers, in `SAMPLE_ROWS` to `MOST_ROWS` rows."""


class EvalSampler:
    """Draws the rows for each of the solver's evaluations.

    Attributes:
        like: weights with the layer's inputs, outputs and biases.
        rows: how many rows the table has, or infinity for a DataLoader.
        constant: the best constant output for a table. It is zero for a DataLoader, whose first
            rows may be unlike the rest.
    """

    def __init__(self, source: Source, objective: Objective, like: Weights, seed: int) -> None:
        self._source, self._objective, self._seed, self.like = source, objective, seed, like
        outputs = len(like.output_weight)
        features = like.hidden_weight.shape[1] + outputs
        self._size = min(MOST_ROWS, max(SAMPLE_ROWS, CHEAP_ENTRIES // features))
        self.rows, self.constant = math.inf, like.output_weight.new_zeros(outputs)
        self._chances = None
        if source.is_table:
            table = source.table()
            self.rows = len(table.target)
            self.constant = self.best_constant(table.target, table.weight)
            if self.rows > self._size:
                self._chances = self._cumulative_chances(table)

    def best_constant(self, target: Tensor, weight: Tensor | None) -> Tensor:
        return constant.best_constant(self._objective, target, weight, self.like)

    def constant_layer(self) -> Neurons:
        return constant.as_neurons(self.constant, self.like)

    def at(self, step: int, size: int | None = None) -> Objective:
        """Return the objective on this step's rows, weighted to be unbiased for that on all."""
        table, size = self._source.table(), size or self._size
        if (n := len(table.target)) <= size:
            return self._objective.on(table.whole())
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
        """Give half the chances by weight, and half by weighted loss under the constant.

        The second half finds rare targets. Returns None if the loss gives only its mean, since no
        row can then be weighted.
        """
        parts = []
        for y, target, _ in constant.in_chunks(self.constant, table.target, None):
            terms = losses.terms_of(self._objective.loss, y, target)
            if terms.dim() == 0 or len(terms) != len(y):
                return None
            parts.append(terms.reshape(len(y), -1).sum(1))
        sizes = torch.cat(parts).cpu().double().abs().nan_to_num(0, 0)
        weight = torch.ones_like(sizes) if table.weight is None else table.weight.cpu().double()
        if not weight.any():
            return None
        chances = weight / weight.sum() + (weight * sizes / (weight @ sizes)).nan_to_num(0)
        return torch.cat([chances.new_zeros(1), chances.cumsum(0)])


Judge = EvalSampler  # its name in 0.3
