"""An optimiser's step on stored gradients, by PyTorch's own fused kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from pathnet.kernels import internals
from pathnet.kernels.contract import Gradients, Settings, Step, Weights


class StoringRoute:
    """A route whose steps are those of `take`."""


def all_finite(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack([tensor.isfinite().all() for tensor in tensors]).all()


def take(
    weights: Weights, gradients: Gradients, step: Step, only_if_finite: Sequence[Tensor]
) -> None:
    """It never waits for a CUDA device, and it may overwrite the gradients.

    Of the settings it reads only the rates from `step.table`, so a CUDA graph holds the others.
    """
    if step.centre is None:
        return _take(weights, gradients, step, only_if_finite)
    rows, biases, *_ = gradients
    if rows is None or biases is None or weights.hidden_bias is None:
        raise ValueError("a centre needs hidden weights and biases that are trained")
    with internals.no_autocast():
        rows.addr_(biases, step.centre, alpha=-1)
        before = weights.hidden_weight.clone()
        _take(weights, gradients, step, only_if_finite)
        weights.hidden_bias.add_(before.sub_(weights.hidden_weight).mul_(step.centre).sum(1))


def _take(
    weights: Weights, gradients: Gradients, step: Step, only_if_finite: Sequence[Tensor]
) -> None:
    spoiled = ~all_finite([*only_if_finite, step.loss, step.norm])
    step.skipped.add_(spoiled)
    # On MPS, fused Adam has ignored `found_inf` and fused SGD has refused it.
    found_inf = spoiled.float() if spoiled.is_cpu or spoiled.is_cuda else None
    if found_inf is None and spoiled:
        return
    groups: dict[int, list[tuple[Any, ...]]] = {}
    for index, state in enumerate(step.states):
        if state is not None:
            # A replayed graph must read each parameter's own rate, which may come to differ.
            first = index if step.table.is_cuda else step.settings.index(step.settings[index])
            groups.setdefault(first, []).append((weights[index], gradients[index], *state))
    for index, members in groups.items():
        settings = step.settings[index]
        lr = step.table[index, 0].float() if step.table.is_cuda else settings.lr
        shared = {"lr": lr, "fused": True, "found_inf": found_inf, "maximize": False}
        columns = [list(column) for column in zip(*members, strict=True)]
        (_adam if step.name == "adam" else _sgd)(columns, settings, shared)


def _adam(columns: list[list[Any]], settings: Settings, shared: dict[str, Any]) -> None:
    parameters, gradients, steps, means, squares = columns
    adam(
        *(parameters, gradients, means, squares, [], steps),
        amsgrad=False,
        beta1=settings.beta1,
        beta2=settings.beta2,
        eps=settings.eps,
        weight_decay=settings.coupled_decay or settings.decoupled_decay,
        decoupled_weight_decay=bool(settings.decoupled_decay),
        **shared,
    )


def _sgd(columns: list[list[Any]], settings: Settings, shared: dict[str, Any]) -> None:
    parameters, gradients, _, velocities, _ = columns
    sgd(
        *(parameters, gradients, velocities if settings.beta1 else [None] * len(parameters)),
        weight_decay=settings.coupled_decay,
        momentum=settings.beta1,
        dampening=0,
        nesterov=False,
        **shared,
    )
