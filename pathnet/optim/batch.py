"""A training step's arguments, their checks, and their gradients by autograd."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from pathnet.dispatch import checks, planning
from pathnet.layer import TwoLayerReLU
from pathnet.optim import losses
from pathnet.optim.losses import LossFunction
from pathnet.optim.penalty import Penalty

_UNCHANGED = nullcontext()


class Batch(NamedTuple):
    """The arguments of `train_step`."""

    x: Tensor
    target: Tensor
    loss_fn: str | LossFunction
    sample_weight: Tensor | None
    backpropagate: bool = False

    def detached(self, warn: Callable[[str], None]) -> "Batch":
        """Detach each tensor that the step sends no gradient to, and warn about it."""
        batch = self
        x, target, _, sample_weight, backpropagate = self
        for name, tensor in (("x", x), ("target", target), ("sample_weight", sample_weight)):
            if tensor is None and name == "sample_weight":
                continue
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} is a {type(tensor).__name__}; convert it to a tensor")
            if tensor.requires_grad and not (backpropagate and name == "x"):
                if torch.is_grad_enabled():
                    remedy = "pass backpropagate=True, or detach it" if name == "x" else "detach it"
                    warn(f"{name} needs a gradient, and train_step sends none; {remedy}")
                batch = batch._replace(**{name: tensor.detach()})  # type: ignore[arg-type]
        if backpropagate and not x.requires_grad:
            warn("backpropagate=True does nothing, since x needs no gradient")
            batch = batch._replace(backpropagate=False)
        return batch

    def check(self) -> None:
        """Refuse tensors that the kernels cannot read, and sample weights of the wrong shape."""
        x, target, _, sample_weight, _ = self
        for name, tensor in (("x", x), ("target", target), ("sample_weight", sample_weight)):
            if tensor is not None and not checks.are_plain(tensor):
                raise ValueError(
                    f"{name} is a {type(tensor).__name__} of layout {tensor.layout}; train_step "
                    "needs ordinary dense tensors, so convert it first"
                )
        if x.numel() == 0:
            raise ValueError(f"x has shape {tuple(x.shape)}; train_step needs one sample or more")
        if sample_weight is not None and (x.dim() != 2 or sample_weight.shape != x.shape[:1]):
            raise ValueError(
                f"sample_weight has shape {tuple(sample_weight.shape)} and x {tuple(x.shape)}; "
                "they must be (n,) and (n, in_features)"
            )

    def rows(self) -> Tensor:
        """Return x as a detached, contiguous (n, d) matrix, in the dtype of the step's matmuls."""
        x = self.x.detach() if self.x.requires_grad else self.x
        rows, dtype = x if x.dim() == 2 else x.reshape(-1, x.shape[-1]), planning.step_dtype(x)
        return checks.contiguous(rows if dtype is None else rows.to(dtype))

    def precision(self) -> AbstractContextManager[object]:
        """Return a step's autocast context, in which float16 gives way to a wider range."""
        dtype = checks.autocast_dtype(self.x)
        if dtype is None or dtype == (own := planning.step_dtype(self.x)):
            return _UNCHANGED
        if own == torch.float32:
            return torch.autocast(self.x.device.type, enabled=False)
        return torch.autocast(self.x.device.type, own, cache_enabled=False)

    def backward(
        self, layer: TwoLayerReLU, penalty: Penalty | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Call the layer under autograd, and add to its weights' `.grad`.

        Returns the loss, the objective and x's gradient.
        """
        function, x = losses.resolve(self.loss_fn), self.x.detach()
        widens = planning.step_dtype(x) == torch.float32 and x.is_floating_point()
        with self.precision():
            with torch.enable_grad():
                x.requires_grad_(self.backpropagate)
                y = layer(x.float() if widens else x).to(layer.hidden_weight.dtype)
                target = losses.match_target(self.target, y.shape, y.dtype, function)
                loss = losses.value(function, y, target, self.sample_weight)
                objective = loss if penalty is None else loss + penalty.value(layer.path_norm())
            losses.refuse_other_leaves(objective, [x, *(w for w in layer.weights if w is not None)])
            if objective.requires_grad:
                objective.backward()
        return loss.detach(), objective.detach(), x.grad
