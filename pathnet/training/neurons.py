"""Changing a layer's neurons, with the optimiser's moments kept in step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pathnet.kernels.contract import Weights
from pathnet.layer import TwoLayerReLU

AXES = {"hidden_weight": 0, "hidden_bias": 0, "output_weight": 1}
"""The axis along which each parameter lists its neurons."""


@dataclass
class Neurons:
    """A layer and Adam's state as named tensors: "<parameter>" and "adam.<parameter>.<name>"."""

    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, layer: TwoLayerReLU, optimizer: torch.optim.Optimizer) -> "Neurons":
        """Shares their memory."""
        tensors = {}
        for name, parameter in layer.weights._asdict().items():
            if parameter is not None:
                tensors[name] = parameter.detach()
                state = optimizer.state.get(parameter, {})
                tensors.update({f"adam.{name}.{key}": value for key, value in state.items()})
        return cls(tensors)

    @property
    def weights(self) -> Weights:
        return Weights._make(map(self.tensors.get, Weights._fields))

    def state(self, name: str) -> dict[str, Tensor]:
        prefix = f"adam.{name}."
        return {
            key.removeprefix(prefix): t for key, t in self.tensors.items() if key.startswith(prefix)
        }

    def _with_moments(self, name: str) -> list[str]:
        keys = name, f"adam.{name}.exp_avg", f"adam.{name}.exp_avg_sq"
        return [key for key in keys if key in self.tensors]

    def select(self, indices: Tensor) -> "Neurons":
        """A copy of these neurons, which may repeat."""
        chosen = {
            key: self.tensors[key].index_select(axis, indices)
            for name, axis in AXES.items()
            for key in self._with_moments(name)
        }
        return Neurons({**self.tensors, **chosen})

    def rescale_(self, factors: Tensor) -> None:
        """Multiply each neuron's inputs by a factor and divide its outputs by it.

        The function and the path norm stay as they are, and each gradient scales inversely.
        """
        for name, scale in zip(AXES, (factors[:, None], factors, 1 / factors), strict=True):
            for key, power in zip(self._with_moments(name), (1, -1, -2), strict=False):
                self.tensors[key].mul_(scale**power)
