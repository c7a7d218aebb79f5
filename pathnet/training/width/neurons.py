"""Changing a layer's neurons, with the optimiser's state kept in step."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pathnet.kernels.contract import Weights
from pathnet.sharding.state import AXES

POWERS = {"": 1, "exp_avg": -1, "exp_avg_sq": -2, "momentum_buffer": -1}
"""If a parameter is multiplied by c, each part of its state is multiplied by c to this power."""


def key_of(name: str, part: str) -> str:
    return f"adam.{name}.{part}" if part else name


def folded(weights: Weights, scale: float) -> Weights:
    """Multiply the output weights by a layer's `output_scale`."""
    return weights if scale == 1 else weights._replace(output_weight=weights.output_weight * scale)


def unfolded(weights: Weights, scale: float) -> Weights:
    """Undo `folded`."""
    return weights if scale == 1 else weights._replace(output_weight=weights.output_weight / scale)


@dataclass
class Neurons:
    """A layer and its optimiser's state, as "<parameter>" and "adam.<parameter>.<name>"."""

    tensors: dict[str, Tensor]

    @property
    def weights(self) -> Weights:
        return Weights._make(map(self.tensors.get, Weights._fields))

    @property
    def width(self) -> int:
        return len(self.tensors["hidden_weight"])

    @property
    def axes(self) -> dict[str, int]:
        """The neuron axis of each tensor that has one."""
        keys = ((key_of(name, part), axis) for name, axis in AXES.items() for part in POWERS)
        return {key: axis for key, axis in keys if key in self.tensors}

    def state(self, name: str) -> dict[str, Tensor]:
        prefix = f"adam.{name}."
        return {
            key.removeprefix(prefix): t for key, t in self.tensors.items() if key.startswith(prefix)
        }

    def map(self, function: Callable[[Tensor, int], Tensor]) -> "Neurons":
        """Apply function(tensor, axis) to each tensor that has a neuron axis."""
        changed = {key: function(self.tensors[key], axis) for key, axis in self.axes.items()}
        return Neurons(self.tensors | changed)

    def select(self, indices: Tensor) -> "Neurons":
        """Return a copy of the neurons at these indices, which may repeat."""
        return self.map(lambda tensor, axis: tensor.index_select(axis, indices))

    def cloned(self) -> "Neurons":
        copies = {
            key: t.clone(memory_format=torch.contiguous_format) for key, t in self.tensors.items()
        }
        return Neurons(copies)

    def with_weights(self, weights: Weights) -> "Neurons":
        return Neurons(self.tensors | {k: w for k, w in weights._asdict().items() if w is not None})

    def without_state(self) -> "Neurons":
        return Neurons({key: t for key, t in self.tensors.items() if key in Weights._fields})

    def first(self, count: int) -> "Neurons":
        return self if count == self.width else self.map(lambda t, axis: t.narrow(axis, 0, count))

    def padded(self, width: int) -> "Neurons":
        """Return contiguous tensors, with neurons of zeros added up to this width."""
        spare = width - self.width
        if not spare:
            return self.map(lambda tensor, _: tensor.contiguous())
        return self.map(lambda t, axis: F.pad(t, [0, 0] * (t.dim() - 1 - axis) + [0, spare]))

    def rescaled(self, factors: Tensor, power: int) -> "Neurons":
        """Multiply each neuron's inputs by a factor, and divide its outputs by that to the power.

        The function and the path norm stay as they are, and each gradient scales inversely.
        """
        tensors = dict(self.tensors)
        for name, scale in zip(AXES, (factors[:, None], factors, factors**-power), strict=True):
            for part, exponent in POWERS.items():
                if (key := key_of(name, part)) in tensors:
                    tensors[key] = tensors[key] * scale**exponent
        return Neurons(tensors)
