"""A run whose neurons are sharded over ranks. Every rank calls each method at the same time."""

from typing import Any

import torch
from torch import Tensor

from pathnet.dispatch import inspection
from pathnet.kernels.contract import Weights
from pathnet.layer import TwoLayerReLU
from pathnet.optim.losses import LossFunction
from pathnet.sharding.ranks import Ranks, ranges_of
from pathnet.sharding.state import set_place
from pathnet.training.data.batches import Source, checksum
from pathnet.training.run import Run
from pathnet.training.settings import RunSettings
from pathnet.training.width import shrink
from pathnet.training.width.neurons import Neurons
from pathnet.training.width.policy import Policy
from pathnet.training.width.solver import Solver

GATHERED_WEIGHTS = 2**23
"""The most weights that rank 0 gathers for the solver. A larger layer only drops dead neurons."""


class ShardedRun(Run):
    """A run on several ranks. The given layer is whole on each, or is this rank's shard."""

    ranks: Ranks

    def __init__(
        self,
        layer: TwoLayerReLU,
        settings: RunSettings,
        source: Source,
        loss: LossFunction,
        ranks: Ranks,
    ) -> None:
        facts = settings.as_record() | {
            "the data": source.record(),
            "the first rows": checksum(source.fixed_sample.x),
        }
        if not layer.is_shard:
            facts["the weights"] = [checksum(p.detach()) for p in layer.parameters()]
        facts["the layer"] = (
            layer.is_shard,
            layer.in_features,
            layer.out_features,
            layer.hidden_bias is None,
        )
        ranks.agree(facts)
        super().__init__(layer, settings, source, loss, ranks)
        if self._has_hooks:
            raise ValueError(
                "fit with a group cannot run hooks, since no rank has the whole output; "
                "remove the layer's hooks, or leave out group="
            )
        self._most_gathered = GATHERED_WEIGHTS // (layer.in_features + layer.out_features)
        if solver := self.solver:
            solver.widest = min(solver.widest, max(self._most_gathered, solver.state.width))

    def any(self, flag: bool) -> bool:
        return bool(self.ranks.sum_(self.objective.samples.x.new_tensor(float(flag))))

    def _held(self, neurons: Neurons) -> list[range]:
        return ranges_of(self.ranks.from_each(neurons.width))

    def _moved(self, neurons: Neurons, held: list[range], needed: list[range]) -> Neurons:
        """Exchange neurons between the ranks. The output bias stays with rank 0."""
        return neurons.map(lambda tensor, axis: self.ranks.exchange(tensor, axis, held, needed))

    def _on_first(self, width: int) -> list[range]:
        return [range(width), *[range(0)] * (self.ranks.size - 1)]

    def _own_neurons(self) -> Neurons:
        return self._stepper.neurons().first(len(self._ranges[self.ranks.rank]))

    def _gathered(self) -> Neurons:
        """Return all the neurons on rank 0, and none on the others."""
        return self._moved(self._own_neurons(), self._ranges, self._on_first(self.width))

    def _evened(self, neurons: Neurons) -> Neurons:
        held = self._held(neurons)
        return self._moved(neurons, held, self.ranks.even(held[-1].stop))

    def _adopt(self, neurons: Neurons) -> None:
        """Train these neurons. A rank with none trains a zero one that is no part of the layer."""
        self._ranges = self._held(neurons)
        self._stepper.adopt(self._with_one_output_bias(neurons).padded(max(1, neurons.width)))

    @property
    def width(self) -> int:
        return self._ranges[-1].stop

    def _with_one_output_bias(self, neurons: Neurons) -> Neurons:
        named = neurons.tensors.items()
        return Neurons({k: t for k, t in named if not (self.ranks.rank and "output_bias" in k)})

    def _like_whole_layer(self) -> Weights:
        weights = self.original.weights
        if not self.ranks.from_each(weights.output_bias is not None)[0]:
            return weights
        return weights._replace(output_bias=weights.output_weight[:, 0])

    def _original_neurons(self) -> Neurons:
        neurons = super()._original_neurons()
        if not self.original.is_shard:
            own = self.ranks.even(neurons.width)[self.ranks.rank]
            neurons = neurons.map(lambda tensor, axis: tensor.narrow(axis, own.start, len(own)))
        return self._with_one_output_bias(neurons)

    def _own_part(self, neurons: Neurons) -> Neurons:
        """Return this rank's shard of rank 0's copy, since the others' may round differently."""
        sent = neurons.first(0 if self.ranks.rank else neurons.width)
        return self._with_one_output_bias(self._evened(sent))

    def _sum(self, tensor: Tensor) -> Tensor:
        return self.ranks.sum_(tensor.clone())

    def _changed_neurons(self, policy: Policy, neurons: Neurons) -> Neurons:
        if not isinstance(policy, Solver) or self.width > self._most_gathered:
            return self._without_dead(policy, neurons)
        neurons = self._gathered()
        if self.ranks.rank == 0:
            neurons = policy.adapt(neurons, self.step)
        policy.state = self.ranks.from_each(policy.state)[0]
        return self._evened(neurons)

    def _without_dead(self, policy: Policy, own: Neurons) -> Neurons:
        """Drop each rank's dead neurons, if the objective is no worse without all of them."""
        neurons, objective = self._stepper.neurons(), policy.objective_at(self.step)
        whole = self.ranks.add_up(*objective.output_and_norm(neurons.weights))
        dead = shrink.dead_neurons(neurons.weights, objective, policy.jitter(self.step), whole)
        if self.any(len(dead) > 0):
            living, before = shrink.without(neurons, dead), float(objective.value(*whole))
            if self.any(self._value(living, [objective.samples]) <= before + 1e-4 * abs(before)):
                return self._evened(living if len(dead) else own)
        return own

    def _layer(self) -> TwoLayerReLU:
        """Return the whole layer on every rank, unless the original was a shard."""
        if self.original.is_shard:
            held = ranges_of([max(1, len(own)) for own in self._ranges])
            return set_place(super()._layer(), held[self.ranks.rank], held[-1].stop)
        own = self._own_neurons().without_state()
        weights = self._moved(own, self._ranges, [range(self.width)] * self.ranks.size).weights
        if (like := self.original.output_bias) is not None:
            bias = (
                torch.zeros_like(like)
                if weights.output_bias is None
                else weights.output_bias.clone()
            )
            weights = weights._replace(output_bias=self.ranks.sum_(bias))
        return inspection.with_weights(self.original, self._unfolded(weights))

    def check_finite(self) -> None:
        try:
            super().check_finite()
            problem = None
        except FloatingPointError as error:
            problem = error
        for found in filter(None, self.ranks.from_each(problem)):
            raise found

    def _layer_kind(self, weights: Weights) -> tuple[Any, ...]:
        return super()._layer_kind(
            weights if self.ranks.rank == 0 else weights._replace(output_bias=None)
        )
