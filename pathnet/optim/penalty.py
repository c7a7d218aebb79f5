"""The term that training adds to the loss."""

from typing import NamedTuple

from torch import Tensor


class Penalty(NamedTuple):
    """The term strength · max(norm − allowance, 0). The strength may be a tensor on the device."""

    strength: float | Tensor
    allowance: float = 0.0

    def value(self, norm: Tensor) -> Tensor:
        return self.strength * (norm - self.allowance).relu()

    def gradient(self, norm: Tensor) -> Tensor:
        """Return the derivative of `value` with respect to the norm."""
        # At a norm of zero the subgradient is zero too, so with no allowance there is no test.
        if not self.allowance and isinstance(self.strength, Tensor):
            return self.strength
        return (norm > self.allowance).to(norm.dtype) * self.strength
