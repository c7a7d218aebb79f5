"""The operations that a back end provides.

n samples, d inputs, m neurons, k outputs. Callers have checked shapes, dtypes and devices; every
tensor is contiguous and none is empty. The products run in x's dtype or wider. The weights have
that dtype too, except under autocast. Each gradient has its parameter's dtype.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

FUSED_OUTPUTS = 16
"""The fused kernels serve k up to this. Past it, library products are the right tool."""


class Weights(NamedTuple):
    hidden_weight: Tensor  # (m, d)
    hidden_bias: Tensor | None  # (m,)
    output_weight: Tensor  # (k, m)
    output_bias: Tensor | None  # (k,)

    def neurons(self, indices: Tensor) -> "Weights":
        """A copy of these neurons alone, without the output bias."""
        bias = None if self.hidden_bias is None else self.hidden_bias[indices]
        return Weights(self.hidden_weight[indices], bias, self.output_weight[:, indices], None)


Gradients = Sequence[Tensor | None]
"""In the order of `Weights`. None marks one that is not wanted."""


class Moments(NamedTuple):
    """`torch.optim.Adam`'s state for one parameter, on that parameter's device."""

    step: Tensor
    mean: Tensor
    square: Tensor


class AdamStep(NamedTuple):
    """An Adam update on loss + penalty * max(norm - allowance, 0)."""

    moments: Sequence[Moments | None]  # in the order of `Weights`; None leaves a parameter as is
    lr: Tensor  # on the device, so that a CUDA graph sees it change
    betas: tuple[float, float]
    eps: float
    penalty: float
    allowance: float


class NeuronKernels(Protocol):
    """Work on each neuron's own weights."""

    def path_norm(self, weights: Weights) -> Tensor:
        """The path norm, in float32 or wider."""

    def path_norm_backward(
        self, weights: Weights, grad_norm: Tensor, out: Gradients, accumulate: bool
    ) -> None:
        """Write grad_norm times the subgradient to `out`, or add it. Skips the output bias."""

    def prox_(self, weights: Weights, step: float) -> None:
        """The exact proximal step of step * norm, in place."""


class LayerKernels(Protocol):
    """Work on a batch."""

    def saves_mask(self, weights: Weights) -> bool:
        """Whether the forward saves one bit for each activation, and not the activation."""

    def empty_saved(self, x: Tensor, rows: int, weights: Weights) -> Tensor:
        """Room for what the forward saves about `rows` samples, in a layout of its own.

        A mask is flat: torch.compile would recompile when a leading size of 1 became 2.
        """

    def forward(
        self, x: Tensor, weights: Weights, saved: Tensor | None, with_norm: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The (n, k) output and, if asked for, the path norm. Fills `saved`."""

    def backward(
        self,
        x: Tensor,
        weights: Weights,
        saved: Tensor,
        grad_y: Tensor,
        grad_norm: Tensor | None,
        grad_x: Tensor | None,
        out: Gradients,
    ) -> None:
        """Write the gradients of <grad_y, y> + grad_norm * norm to `grad_x` and `out`."""

    def adam_step(
        self,
        x: Tensor,
        weights: Weights,
        saved: Tensor,
        grad_y: Tensor,
        loss: Tensor,
        norm: Tensor,
        step: AdamStep,
    ) -> None:
        """Update in place, unless x, grad_y, the loss or the norm is not finite."""


@dataclass(frozen=True, eq=False)
class Backend:
    name: str
    layer: LayerKernels
    neurons: NeuronKernels


def norm_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def padded(rows: int, unit: int) -> int:
    return (rows + (unit - 1)) // unit * unit


def cast(weights: Weights, dtype: torch.dtype) -> Weights:
    return Weights._make(w if w is None or w.dtype == dtype else w.to(dtype) for w in weights)


def empty_gradients(weights: Weights, wanted: Sequence[bool]) -> list[Tensor | None]:
    return [
        w.new_empty(w.shape) if want and w is not None else None
        for w, want in zip(weights, wanted, strict=True)
    ]
