"""The first-use check's problems for a whole step with a built-in loss.

Only a squared loss can give whole numbers as its gradient, so only its update is compared. The
other losses show in their values and in the output's gradient.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from pathnet.kernels import passes, reference
from pathnet.kernels.contract import BatchLoss, Request, Route, Step, Weights
from pathnet.kernels.planning.probes import OUTPUT_SCALE, SHAPES, Draws, Probe, ProbeShape, Results

SQUARED, TRUNCATED_SQUARED, LOGISTIC, HINGE, CROSS_ENTROPY = range(5)
PARAMETER = 1.5
SMALL = ProbeShape(45, 16, 16)


class Case(NamedTuple):
    shows: Literal["update", "gradient", "labels", "skip"]
    loss: int = SQUARED
    shape: ProbeShape = SMALL
    allowance: float = 0.75  # as a fraction of the norm
    not_finite: Literal["x", "target", "norm"] | None = None


def cases(request: Request) -> list[Case]:
    found = [Case("update", allowance=1.25)]
    found += [Case("gradient", loss) for loss in range(5)]
    found += [Case("skip", not_finite="x"), Case("skip", not_finite="norm")]
    # A huge target spoils only the squared loss's value, and only the truncated one's gradient.
    found += [Case("skip", loss, not_finite="target") for loss in (SQUARED, TRUNCATED_SQUARED)]
    if request.k > 1:
        found.append(Case("labels", CROSS_ENTROPY))
    return [*found, Case("update", shape=SHAPES[0])]


def solver(
    case: Case, request: Request, device: torch.device | None, train_step: Callable[..., Tensor]
) -> Callable[[], Results]:
    """Return a function that solves the case on the device, or with None in float64."""
    probe, exact = (Probe(case.shape, request, "", on) for on in (device, None))
    for each in probe, exact:
        each.weights.output_weight.div_(8)  # so that no loss saturates
        if case.not_finite == "x":  # ReLU hides this from the loss, and the next one too
            each.x[1, -1] = -math.inf
            each.weights.hidden_weight[:, -1] = 1
        elif case.not_finite == "norm" and each.weights.hidden_bias is not None:
            each.weights.hidden_bias[1] = -math.inf
    batch_loss = _batch_loss(case, exact, probe.scalar)
    grad_x = torch.empty_like(probe.x) if request.needs_grad[0] else None

    def solve() -> Results:
        loss = train_step(probe.x, probe.weights, batch_loss, probe.grad_y, grad_x, probe.step)
        if case.shows == "update":
            return loss, probe.grad_y, grad_x, *probe.stepped()
        if case.shows == "skip":
            assert probe.step is not None
            return [probe.step.skipped]
        return loss, probe.grad_y

    return solve


def _batch_loss(case: Case, exact: Probe, penalty: Tensor) -> BatchLoss:
    draw, (n, k) = Draws(), exact.grad_y.shape
    target, sample_weight = draw((-1, 0, 1, 2), n, k), None
    if case.shows == "update":
        target = reference.output(exact.x, exact.weights, output_scale=OUTPUT_SCALE) - exact.grad_y
    if case.shows == "update" or case.loss != SQUARED:
        sample_weight = (n * k * draw((0.5, 1), n)).to(penalty)
    if case.not_finite == "target":
        huge = 2 * math.sqrt(torch.finfo(penalty.dtype).max)
        target[-1] = huge if case.loss == SQUARED else math.inf
    target = target.to(penalty)
    if case.shows == "labels":
        target = draw(range(k), n).to(penalty.device, torch.int64)
    norm = reference.path_norm(exact.weights, exact.request.order, output_scale=OUTPUT_SCALE)
    parameter = PARAMETER if case.loss in (TRUNCATED_SQUARED, HINGE) else 0.0
    return BatchLoss(
        (case.loss, parameter), target, sample_weight, penalty, case.allowance * float(norm)
    )


def exact_step(
    route: Route,
    x: Tensor,
    weights: Weights,
    batch_loss: BatchLoss,
    grad_y: Tensor,
    grad_x: Tensor | None,
    step: Step,
) -> Tensor:
    """Do what `LossRoute.train_step` does, with the loss in plain PyTorch."""
    y, norm, saved = passes.forward(route, None, x, weights)
    assert norm is not None
    terms, derivatives = _terms(*batch_loss.loss, y, batch_loss.target)
    weight = 1.0 if batch_loss.sample_weight is None else batch_loss.sample_weight[:, None]
    loss, grad_norm = (terms * weight).mean(), batch_loss.penalty * (norm > batch_loss.allowance)
    grad_y.copy_(derivatives * weight / terms.numel())
    route.backward(
        x, weights, saved, grad_y, grad_norm, grad_x, step._replace(loss=loss, norm=norm)
    )
    return loss


def _terms(loss: int, parameter: float, y: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    if target.dim() == 1:
        target = torch.zeros_like(y).scatter_(1, target[:, None], 1.0)
    error, flip, logs = y - target, torch.where(target > 0, -1.0, 1.0), y.log_softmax(1)
    hinge = (parameter + flip * y).relu()
    return {
        SQUARED: (error**2, 2 * error),
        TRUNCATED_SQUARED: (
            error.abs().clamp(max=parameter) ** 2,
            2 * error * (error.abs() <= parameter),
        ),
        LOGISTIC: (torch.logaddexp(0 * y, flip * y), flip * torch.sigmoid(flip * y)),
        HINGE: (hinge, flip * (hinge > 0)),
        CROSS_ENTROPY: (-(logs * target).sum(1, True), logs.exp() * target.sum(1, True) - target),
    }[loss]
