"""The built-in losses, and the scales of the paper's λ.

A built-in loss computes its own gradient, which spares a narrow layer's step the cost of autograd.
"""

import functools
import inspect
import math
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pathnet.dispatch.checks import check_count, check_nonnegative, check_positive

LossFunction = Callable[[Tensor, Tensor], Tensor]


class Loss:
    """A loss that is the mean of per-sample terms. Calling it returns that mean, differentiably."""

    def terms(self, y: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (n, k) or (n, 1) terms, and the (n, k) gradient of their sum."""
        raise NotImplementedError

    def check_targets(self, target: Tensor, outputs: int) -> None:
        """Refuse targets that this loss would misread.

        Args:
            target: (n,) or (n, k).
            outputs: the layer's `out_features`.
        """

    def __call__(self, y: Tensor, target: Tensor) -> Tensor:
        return self.terms(y, match_target(target, y.shape, y.dtype, self))[0].mean()


@dataclass(frozen=True)
class Squared(Loss):
    """The loss (y − target)²."""

    def terms(self, y: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        error = y - target
        return error * error, error + error


@dataclass(frozen=True)
class TruncatedSquared(Loss):
    """The loss min((y − target)², truncation²), of the paper's equation 6.

    Args:
        truncation: the error beyond which the loss stops growing, in the target's units.

    Raises:
        ValueError: if `truncation` is not finite and positive.

    >>> TruncatedSquared(2.0)(torch.tensor([[1.0], [5.0]]), torch.zeros(2))
    tensor(2.5000)
    """

    truncation: float = 2.0

    def __post_init__(self) -> None:
        check_positive("truncation", self.truncation)

    def terms(self, y: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return each truncated squared error, and its derivative.

        Args:
            y: the layer's outputs, (n, k).
            target: (n, k).

        Returns:
            The (n, k) terms, and their (n, k) derivatives with respect to y.
        """
        error = y - target
        grad_y = 2 * error * (error.abs() <= self.truncation)
        return error.square().clamp(max=self.truncation**2), grad_y


class BinaryLoss(Loss):
    """A loss of the margin ±y, for labels 0/1 or ±1. The decision threshold is 0."""

    def check_targets(self, target: Tensor, outputs: int) -> None:
        """Refuse labels other than 0/1 or ±1.

        Args:
            target: the labels, (n,) or (n, k).
            outputs: the layer's `out_features`.

        Raises:
            ValueError: if there is another label.
        """
        negative_label(target)

    @staticmethod
    def signs(target: Tensor) -> Tensor:
        """Convert binary labels to ±1.

        Args:
            target: labels 0/1 or ±1, of any shape.

        Returns:
            A tensor of the same shape and dtype.
        """
        return (target > 0).to(target.dtype) * 2 - 1


@dataclass(frozen=True)
class Logistic(BinaryLoss):
    """The loss ln(1 + exp(−y)) for the label 1, and ln(1 + exp(y)) for the label 0 or −1."""

    def terms(self, y: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        flip = -self.signs(target)
        return F.softplus(flip * y), flip * torch.sigmoid(flip * y)


@dataclass(frozen=True)
class Hinge(BinaryLoss):
    """The loss max(margin − y, 0) for the label 1, and max(margin + y, 0) for the label 0 or −1.

    Args:
        margin: how far past 0 an output must be to cost nothing.

    Raises:
        ValueError: if `margin` is not finite and positive.

    >>> Hinge(1.0)(torch.tensor([[0.5], [-2.0]]), torch.tensor([1, 0]))
    tensor(0.2500)
    """

    margin: float = 1.0

    def __post_init__(self) -> None:
        check_positive("margin", self.margin)

    def terms(self, y: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return each output's shortfall from the margin, and its derivative.

        Args:
            y: the layer's outputs, (n, k).
            target: (n, k) labels, 0/1 or ±1.

        Returns:
            The (n, k) terms, and their (n, k) derivatives with respect to y.
        """
        flip = -self.signs(target)
        short = (self.margin + flip * y).relu()
        return short, flip * (short > 0)


@dataclass(frozen=True)
class CrossEntropy(Loss):
    """The loss −ln softmax(y)[target], for class indices or for (n, k) probabilities."""

    def terms(self, y: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        logs = y.log_softmax(-1)
        if target.shape != y.shape:
            target = torch.zeros_like(y).scatter_(-1, target[..., None], 1.0)
        grad_y = logs.exp() * target.sum(-1, keepdim=True) - target
        return -(logs * target).sum(-1, keepdim=True), grad_y

    def check_targets(self, target: Tensor, outputs: int) -> None:
        if outputs == 1:
            raise ValueError('cross-entropy needs several outputs; with one, use loss="logistic"')
        if target.dim() == 1 and not 0 <= target.min() <= target.max() < outputs:
            raise ValueError(
                f"labels run from {target.min()} to {target.max()}; with {outputs} outputs they "
                f"must be from 0 to {outputs - 1}"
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


def has_own_gradient(loss: LossFunction) -> TypeGuard[Loss]:
    """Return whether `terms` states this loss. A subclass that overrides the call may differ."""
    return isinstance(loss, Loss) and type(loss).__call__ is Loss.__call__


def resolve(loss: str | LossFunction) -> LossFunction:
    """Return the loss that a name stands for, or the callable itself."""
    if loss is F.mse_loss:
        return LOSSES["squared"]
    if inspect.isclass(kind := loss) and issubclass(kind, Loss | nn.Module):
        name = kind.__name__
        raise TypeError(f"the loss is the class {name}; pass an instance, such as {name}()")
    if callable(loss):
        return loss
    if not isinstance(loss, str) or loss not in LOSSES:
        raise ValueError(f"unknown loss {loss!r}; give a callable or one of {', '.join(LOSSES)}")
    return LOSSES[loss]


def negative_label(labels: Tensor) -> float:
    """Return 0 for labels 0/1, and −1 for labels ±1."""
    for negative in (0.0, -1.0):
        if ((labels == 1) | (labels.float() == negative)).all():
            return negative
    raise ValueError(f"binary labels must be 0/1 or ±1; found {labels.unique()[:5].tolist()}")


def match_target(
    target: Tensor, shape: torch.Size, dtype: torch.dtype, loss: LossFunction
) -> Tensor:
    """Return the target in the output's shape and dtype, or as class indices."""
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
        "pass a target of the output's shape, or integer classes with a loss that takes them"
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
    if isinstance(loss, str) or has_own_gradient(loss):
        return False
    module = getattr(loss, "__module__", None) or ""
    return not module.startswith(("torch.nn.", "torch._C"))


def _mean(terms: Tensor, sample_weight: Tensor | None) -> Tensor:
    if sample_weight is None:
        return terms.mean()
    if terms.dim() == 0 or len(terms) != len(sample_weight):
        raise ValueError(
            "with sample weights, a callable loss must return each sample's loss, but it returned "
            f"shape {tuple(terms.shape)} for {len(sample_weight)} samples; remove its reduction"
        )
    return (terms.reshape(len(terms), -1) * sample_weight[:, None]).mean()


def terms_of(loss: LossFunction, y: Tensor, target: Tensor) -> Tensor:
    """Return each sample's loss, or whatever a callable returns."""
    if has_own_gradient(loss):
        return loss.terms(y, target)[0]
    if not isinstance(terms := loss(y, target), Tensor):
        raise TypeError(
            f"the loss returned {reprlib.repr(terms)}; it must return a tensor, with the mean loss "
            "or each sample's"
        )
    return terms


def value(loss: LossFunction, y: Tensor, target: Tensor, sample_weight: Tensor | None) -> Tensor:
    """Return the mean loss, differentiably."""
    return _mean(terms_of(loss, y, target), sample_weight)


def value_and_gradient(
    loss: LossFunction, y: Tensor, target: Tensor, sample_weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the mean loss, and its gradient with respect to y."""
    if type(loss) is Squared and sample_weight is None:  # the usual step, in one kernel less
        error = y - target
        return (error * error).mean(), error.div_(error.numel() / 2)
    if has_own_gradient(loss):
        terms, grad_y = loss.terms(y, target)
        if sample_weight is not None:
            grad_y = grad_y * sample_weight[:, None]
        return _mean(terms, sample_weight), grad_y.div_(terms.numel())
    with torch.enable_grad():
        y = y.detach().requires_grad_()
        mean = value(loss, y, target, sample_weight)
    if not mean.requires_grad:
        raise RuntimeError(
            "the loss has no gradient; compute it from its first argument, the layer's output, "
            "with differentiable PyTorch operations"
        )
    refuse_other_leaves(mean, [y])
    return mean.detach(), torch.autograd.grad(mean, y)[0]


def refuse_other_leaves(loss: Tensor, trained: Sequence[Tensor]) -> None:
    """Refuse a loss that reaches another trainable tensor, which would get no update."""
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
    """Return λ √(log₁₀(d) / n), the penalty behind the paper's Table 2.

    Args:
        lam: the paper's λ, which is 0.1 in that table.
        n: the number of training samples.
        in_features: d, the size of each input.

    Returns:
        A value for `penalty=`.

    Raises:
        ValueError: if `lam` is negative, or a count is no positive integer.

    >>> round(experiment_penalty(0.1, 60_000, 784), 6)
    0.000695
    """
    _check_scale(lam, n, in_features)
    return lam * math.sqrt(math.log10(in_features) / n)


def theorem_penalty(lam: float, n: int, in_features: int, truncation: float = 2.0) -> float:
    """Return λ B √(2 ln(2d) / n), the penalty of the paper's equation 6.

    Args:
        lam: the paper's λ. Its Theorem 5 needs 4 or more.
        n: the number of training samples.
        in_features: d, the size of each input.
        truncation: B, the error at which the loss is truncated, in the target's units.

    Returns:
        A value for `penalty=`.

    Raises:
        ValueError: if `lam` is negative, `truncation` is not positive, or a count is no positive
            integer.

    >>> round(theorem_penalty(4, 60_000, 784), 3)
    0.125
    """
    _check_scale(lam, n, in_features)
    check_positive("truncation", truncation)
    return lam * truncation * math.sqrt(2 * math.log(2 * in_features) / n)


def _check_scale(lam: float, n: int, in_features: int) -> None:
    check_nonnegative("lam (λ)", lam)
    check_count("n", n)
    check_count("in_features", in_features)
