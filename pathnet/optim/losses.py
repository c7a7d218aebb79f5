"""The built-in losses, and the scales of the paper's λ.

A built-in loss knows its own slope, which spares a narrow layer's step the cost of autograd.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pathnet.dispatch.checks import check_count, check_nonnegative, check_positive

LossFunction = Callable[[Tensor, Tensor], Tensor]


class Loss:
    """The mean of some terms. Calling it gives that mean, differentiably."""

    def terms(self, y: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The (n, 1) or (n, k) terms, and their (n, k) derivatives in y."""
        raise NotImplementedError

    def check_targets(self, target: Tensor, outputs: int) -> None:
        """Refuse targets that this loss would misread."""

    def __call__(self, y: Tensor, target: Tensor) -> Tensor:
        return self.terms(y, match_target(target, y.shape, y.dtype, self))[0].mean()


@dataclass(frozen=True)
class Squared(Loss):
    """(y − target)²"""

    def terms(self, y: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        error = y - target
        return error * error, error + error


@dataclass(frozen=True)
class TruncatedSquared(Loss):
    """min((y − target)², truncation²): the loss of the paper's equation 6."""

    truncation: float = 2.0

    def __post_init__(self) -> None:
        check_positive("truncation", self.truncation)

    def terms(self, y: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        error = y - target
        slope = 2 * error * (error.abs() <= self.truncation)
        return error.square().clamp(max=self.truncation**2), slope


class BinaryLoss(Loss):
    """A loss of the margin ±y, for labels 0/1 or ±1. The decision threshold is 0."""

    def check_targets(self, target: Tensor, outputs: int) -> None:
        negative_label(target)

    @staticmethod
    def signs(target: Tensor) -> Tensor:
        return (target > 0).to(target.dtype) * 2 - 1


@dataclass(frozen=True)
class Logistic(BinaryLoss):
    """ln(1 + exp(∓y))"""

    def terms(self, y: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        flip = -self.signs(target)
        return F.softplus(flip * y), flip * torch.sigmoid(flip * y)


@dataclass(frozen=True)
class Hinge(BinaryLoss):
    """max(margin ∓ y, 0)"""

    margin: float = 1.0

    def __post_init__(self) -> None:
        check_positive("margin", self.margin)

    def terms(self, y: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        flip = -self.signs(target)
        short = (self.margin + flip * y).relu()
        return short, flip * (short > 0)


@dataclass(frozen=True)
class CrossEntropy(Loss):
    """−ln softmax(y)[target], for class indices or for (n, k) probabilities."""

    def terms(self, y: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        logs = y.log_softmax(-1)
        if target.shape != y.shape:
            target = torch.zeros_like(y).scatter_(-1, target[..., None], 1.0)
        slope = logs.exp() * target.sum(-1, keepdim=True) - target
        return -(logs * target).sum(-1, keepdim=True), slope

    def check_targets(self, target: Tensor, outputs: int) -> None:
        if outputs == 1:
            raise ValueError('cross-entropy needs several outputs; with one, use loss="logistic"')
        if target.dim() == 1 and not 0 <= target.min() <= target.max() < outputs:
            raise ValueError(
                f"labels run from {target.min()} to {target.max()}; expected 0 to {outputs - 1}"
            )


LOSSES: dict[str, Loss] = {
    "squared": Squared(),
    "truncated_squared": TruncatedSquared(),
    "logistic": Logistic(),
    "hinge": Hinge(),
    "cross_entropy": CrossEntropy(),
}


BUILT_IN: tuple[type[Loss], ...] = (Squared, TruncatedSquared, Logistic, Hinge, CrossEntropy)
"""The losses that the kernels compute themselves. Each one's index is its code in csrc/abi.h."""


def native_form(loss: LossFunction) -> tuple[int, float] | None:
    """Return a built-in loss's code and its parameter (0 if it has none), or else None."""
    kind: Any = type(loss)
    if kind not in BUILT_IN:
        return None
    return BUILT_IN.index(kind), float(next(iter(vars(loss).values()), 0))


def knows_its_slope(loss: LossFunction) -> TypeGuard[Loss]:
    """A subclass that redefines the call is a plain callable."""
    return isinstance(loss, Loss) and type(loss).__call__ is Loss.__call__


def resolve(loss: str | LossFunction) -> LossFunction:
    if loss is F.mse_loss:
        return LOSSES["squared"]
    if callable(loss):
        return loss
    if not isinstance(loss, str) or loss not in LOSSES:
        raise ValueError(f"unknown loss {loss!r}; give a callable or one of {', '.join(LOSSES)}")
    return LOSSES[loss]


def negative_label(labels: Tensor) -> float:
    """0 for labels 0/1, and −1 for labels ±1."""
    for negative in (0.0, -1.0):
        if ((labels == 1) | (labels.float() == negative)).all():
            return negative
    raise ValueError(f"binary labels must be 0/1 or ±1; found {labels.unique()[:5].tolist()}")


def match_target(
    target: Tensor, shape: torch.Size, dtype: torch.dtype, loss: LossFunction
) -> Tensor:
    """The target in the output's shape, or as class indices. Nothing is left to broadcast."""
    if target.shape == shape:
        return target if target.dtype == dtype else target.to(dtype)
    if target.shape == shape[:-1]:
        if shape[-1] == 1:
            return target.unsqueeze(-1).to(dtype)
        elementwise = isinstance(loss, Loss | nn.MSELoss) and not isinstance(loss, CrossEntropy)
        if not target.is_floating_point() and not elementwise:
            return target.long()
    raise ValueError(
        f"the target is {tuple(target.shape)} of {target.dtype} and the output is {tuple(shape)}; "
        "expected the output's shape, or integer classes with a loss that takes them"
    )


def reshape_warning(target: Tensor, shape: tuple[int, ...], loss: str | LossFunction) -> str | None:
    """Return a warning if `match_target` would add an axis to the target of a user's own loss.

    `shape` is the output's. A loss that was written for an (n,) target may broadcast silently.
    """
    if shape[-1] != 1 or target.shape != shape[:-1] or not is_users_own(loss):
        return None
    return (
        f"the loss gets its target reshaped from {tuple(target.shape)} to {tuple(shape)}, the "
        "output's shape, so `output.squeeze(-1) * target` would broadcast to a matrix; write the "
        "loss for two tensors of the output's shape, and pass the target as `target[..., None]` "
        "to silence this warning"
    )


def is_users_own(loss: str | LossFunction) -> bool:
    """Return False for pathnet's and PyTorch's losses, which expect the output's shape."""
    if isinstance(loss, functools.partial):
        return is_users_own(loss.func)
    if isinstance(loss, str) or knows_its_slope(loss):
        return False
    module = getattr(loss, "__module__", None) or ""
    return not module.startswith(("torch.nn.", "torch._C"))


def _mean(terms: Tensor, sample_weight: Tensor | None) -> Tensor:
    if sample_weight is None:
        return terms.mean()
    if terms.dim() == 0 or len(terms) != len(sample_weight):
        raise ValueError("with sample weights, a callable loss must return each sample's loss")
    return (terms.reshape(len(terms), -1) * sample_weight[:, None]).mean()


def terms_of(loss: LossFunction, y: Tensor, target: Tensor) -> Tensor:
    """Each sample's loss, or whatever a callable gives."""
    return loss.terms(y, target)[0] if knows_its_slope(loss) else loss(y, target)


def value(loss: LossFunction, y: Tensor, target: Tensor, sample_weight: Tensor | None) -> Tensor:
    return _mean(terms_of(loss, y, target), sample_weight)


def value_and_gradient(
    loss: LossFunction, y: Tensor, target: Tensor, sample_weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    if type(loss) is Squared and sample_weight is None:  # the usual step, in one kernel less
        error = y - target
        return (error * error).mean(), error.div_(error.numel() / 2)
    if knows_its_slope(loss):
        terms, slopes = loss.terms(y, target)
        if sample_weight is not None:
            slopes = slopes * sample_weight[:, None]
        return _mean(terms, sample_weight), slopes.div_(terms.numel())
    with torch.enable_grad():
        y = y.detach().requires_grad_()
        mean = value(loss, y, target, sample_weight)
    refuse_other_leaves(mean, [y])
    return mean.detach(), torch.autograd.grad(mean, y)[0]


def refuse_other_leaves(loss: Tensor, trained: Sequence[Tensor]) -> None:
    """A loss term that reaches any other tensor would silently train nothing."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        pending += [before for before, _ in node.next_functions]
        leaf = getattr(node, "variable", None)
        if leaf is not None and not any(leaf is tensor for tensor in trained):
            raise ValueError(
                f"the loss also depends on a {type(leaf).__name__} of shape {tuple(leaf.shape)} "
                "that needs a gradient, which this step would not follow; freeze or detach it, "
                "or call backward() and then each optimiser's step()"
            )


def experiment_penalty(lam: float, n: int, in_features: int) -> float:
    """λ √(log₁₀(d) / n): the penalty behind the paper's Table 2.

    >>> round(experiment_penalty(0.1, 60_000, 784), 6)
    0.000695
    """
    _check_scale(lam, n, in_features)
    return lam * math.sqrt(math.log10(in_features) / n)


def theorem_penalty(lam: float, n: int, in_features: int, truncation: float = 2.0) -> float:
    """λ B √(2 ln(2d) / n): the penalty of equation 6. Theorem 5 needs λ ≥ 4."""
    _check_scale(lam, n, in_features)
    check_positive("truncation", truncation)
    return lam * truncation * math.sqrt(2 * math.log(2 * in_features) / n)


def _check_scale(lam: float, n: int, in_features: int) -> None:
    check_nonnegative("λ", lam)
    check_count("n", n)
    check_count("in_features", in_features)
