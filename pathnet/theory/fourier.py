"""Targets with a known spectral norm, and the networks that approximate them (Theorem 2)."""

import math
from typing import Any

import torch
from torch import Tensor

from pathnet.dispatch.checks import as_finite_tensor, check_count
from pathnet.layer import TwoLayerReLU
from pathnet.theory.exact import FLOAT64


class FourierTarget:
    """f(x) = Σⱼ Aⱼ cos(ωⱼ·x + φⱼ) on [−1, 1]ᵈ.

    Args:
        frequencies: (J, d).
        amplitudes: (J,).
        phases: (J,).

    >>> target = FourierTarget([[1.0, -2.0]], [0.5], [0.3])
    >>> target.spectral_norm
    4.5
    """

    def __init__(self, frequencies: Any, amplitudes: Any, phases: Any) -> None:
        given = torch.as_tensor(frequencies)
        self._like = given.new_empty(0, dtype=torch.result_type(given, 1.0))
        self.frequencies = as_finite_tensor("frequencies", frequencies, FLOAT64)
        self.amplitudes = as_finite_tensor("amplitudes", amplitudes, FLOAT64)
        self.phases = as_finite_tensor("phases", phases, FLOAT64)
        shapes = [tuple(t.shape) for t in (self.frequencies, self.amplitudes, self.phases)]
        if len(shapes[0]) != 2 or 0 in shapes[0] or shapes[1:] != [shapes[0][:1]] * 2:
            raise ValueError(f"the shapes are {shapes}; expected (J, d), (J,) and (J,)")

    def __call__(self, x: Tensor) -> Tensor:
        """Map (..., d) to (..., 1), the shape of a layer's output."""
        d = self.frequencies.shape[1]
        if x.shape[-1:] != (d,):
            raise ValueError(f"x has shape {tuple(x.shape)}; expected (..., {d})")
        x = x.to(torch.result_type(x, 1.0))
        return (
            torch.cos(x @ self.frequencies.T.to(x) + self.phases.to(x))
            @ self.amplitudes.to(x)[:, None]
        )

    @property
    def spectral_norm(self) -> float:
        """γ = Σⱼ |Aⱼ| ‖ωⱼ‖₁², which bounds the paper's spectral norm."""
        return float(self.amplitudes.abs() @ self.frequencies.abs().sum(1).square())

    def to_network(self, width: int, generator: torch.Generator | None = None) -> TwoLayerReLU:
        """`width` sampled neurons, and then three for the affine part f(0) + x·∇f(0).

        The expected squared error is at most 4γ²/width at each x in the cube. The sampled neurons'
        path norm is at most 4γ, and the others add 2‖∇f(0)‖₁ + |f(0)|. The layer has the
        frequencies' dtype and device.
        """
        check_count("width", width)
        rows, biases, outputs = self._sample(width, generator)
        value = self.amplitudes @ self.phases.cos()
        gradient = -(self.amplitudes * self.phases.sin()) @ self.frequencies
        return TwoLayerReLU.from_weights(
            torch.cat([rows, torch.stack([gradient, -gradient, 0 * gradient])]).to(self._like),
            torch.cat([biases, biases.new_tensor([0, 0, 1])]).to(self._like),
            torch.cat([outputs, outputs.new_tensor([1, -1, float(value)])])[None].to(self._like),
        )

    def _sample(
        self, width: int, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Draw (j, z, t) in proportion to |Aⱼ| Lⱼ² |cos(Lⱼ t + z φⱼ)|, by inversion."""
        frequencies = torch.cat([self.frequencies, -self.frequencies])  # z = +1, then z = −1
        amplitudes, phases = self.amplitudes.repeat(2), torch.cat([self.phases, -self.phases])
        lengths = frequencies.abs().sum(1)
        start = _area(phases)
        areas = (_area(phases + lengths) - start).clamp(min=0)
        masses = amplitudes.abs() * lengths * areas
        if not masses.any():  # f is constant
            zeros = masses.new_zeros(width)
            return zeros.outer(frequencies[0]), zeros, zeros

        j = torch.multinomial(masses, width, replacement=True, generator=generator)
        uniform = torch.rand(width, dtype=torch.float64, device="cpu", generator=generator)
        angles = _angle(start[j] + uniform * areas[j])
        t = ((angles - phases[j]) / lengths[j]).clamp(0, 1)
        outputs = -(amplitudes[j] * angles.cos()).sign() * masses.sum() / width
        return frequencies[j] / lengths[j, None], -t, outputs


def _area(angle: Tensor) -> Tensor:
    """∫ |cos| from 0 to the angle. Each half turn adds 2."""
    half_turns = (angle / math.pi).round()
    return 2 * half_turns + (angle - math.pi * half_turns).sin()


def _angle(area: Tensor) -> Tensor:
    """The inverse of `_area`."""
    half_turns = (area / 2).round()
    return math.pi * half_turns + (area - 2 * half_turns).clamp(-1, 1).asin()
