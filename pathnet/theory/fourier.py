"""Targets with a known spectral norm, and the networks that approximate them (Theorem 2)."""

import math
from typing import Any

import torch
from torch import Tensor

from pathnet.dispatch.checks import as_finite_tensor, check_count, check_generator
from pathnet.layer import TwoLayerReLU
from pathnet.theory.exact import FLOAT64


class FourierTarget:
    """A target function f(x) = Σⱼ Aⱼ cos(ωⱼ·x + φⱼ) on [−1, 1]ᵈ, with a known spectral norm.

    Calling it maps (..., d) inputs to (..., 1) values, the shape of a layer's output.

    Args:
        frequencies: The vectors ωⱼ, (J, d).
        amplitudes: The amplitudes Aⱼ, (J,).
        phases: The phases φⱼ in radians, (J,).

    Raises:
        ValueError: If the shapes do not match, or a value is not finite.
        TypeError: If an argument does not hold numbers.

    >>> target = FourierTarget([[1.0, -2.0]], [0.5], [0.3])
    >>> target.spectral_norm
    4.5
    """

    def __init__(self, frequencies: Any, amplitudes: Any, phases: Any) -> None:
        self.frequencies = as_finite_tensor("frequencies", frequencies, FLOAT64)
        given = torch.as_tensor(frequencies)
        self._like = given.new_empty(0, dtype=torch.result_type(given, 1.0))
        self.amplitudes = as_finite_tensor("amplitudes", amplitudes, FLOAT64)
        self.phases = as_finite_tensor("phases", phases, FLOAT64)
        shapes = [tuple(t.shape) for t in (self.frequencies, self.amplitudes, self.phases)]
        if len(shapes[0]) != 2 or 0 in shapes[0] or shapes[1:] != [shapes[0][:1]] * 2:
            raise ValueError(
                f"the shapes are {shapes}; frequencies, amplitudes and phases must be "
                "(J, d), (J,) and (J,), with J and d at least 1"
            )

    def __call__(self, x: Tensor) -> Tensor:
        """Map (..., d) to (..., 1), the shape of a layer's output."""
        d = self.frequencies.shape[1]
        if not isinstance(x, Tensor):
            raise TypeError(f"x is a {type(x).__name__}; expected a tensor of shape (..., {d})")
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
        """Sample a network that approximates the target, as in the paper's Theorem 2.

        With γ the `spectral_norm`, the expected squared error is at most 4γ²/width at each x in the
        cube. The sampled neurons have a path norm of at most 4γ. Three more neurons make the affine
        part f(0) + x·∇f(0), and add 2‖∇f(0)‖₁ + |f(0)| to the norm.

        Args:
            width: The number of neurons to sample.
            generator: A random generator on the CPU. The default is PyTorch's global one.

        Returns:
            A layer of `width` + 3 neurons, with the dtype and device of `frequencies`.

        Raises:
            ValueError: If `width` is not a positive integer.
            TypeError: If `generator` is not a `torch.Generator`.

        >>> FourierTarget([[1.0, -2.0]], [0.5], [0.3]).to_network(100).width
        103
        """
        check_count("width", width)
        check_generator(generator)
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
    """Return ∫ |cos| from 0 to the angle. Each half turn adds 2."""
    half_turns = (angle / math.pi).round()
    return 2 * half_turns + (angle - math.pi * half_turns).sin()


def _angle(area: Tensor) -> Tensor:
    """Return the inverse of `_area`."""
    half_turns = (area / 2).round()
    return math.pi * half_turns + (area - 2 * half_turns).clamp(-1, 1).asin()
