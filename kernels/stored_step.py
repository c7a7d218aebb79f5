"""Routes that store their gradients, and an optimiser's step on those by PyTorch's kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from pathnet.kernels import internals
from pathnet.kernels.contract import (
    Gradients,
    NeuronKernels,
    Route,
    Settings,
    Step,
    Store,
    UpdateRule,
    Weights,
    empty_gradients,
)
from pathnet.kernels.reference import scaled


class StoringRoute:
    """A route that stores its gradients, adds the norm's subgradient, and then takes any step.

    A subclass gives the output and the gradients of the matmuls. Both run outside autocast, which
    is on in a backward whenever its caller has it on, and would change their dtypes.
    """

    def __init__(self, neurons: NeuronKernels, order: int, output_scale: float = 1.0) -> None:
        self.neurons, self.order, self.output_scale = neurons, order, output_scale

    def output(
        self, x: Tensor, weights: Weights, saved: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output and the activity, if that was requested, and fill `saved`."""
        raise NotImplementedError

    def store_gradients(
        self,
        x: Tensor,
        weights: Weights,
        saved: Tensor,
        grad_y: Tensor,
        grad_activity: Tensor | None,
        grad_x: Tensor | None,
        out: Gradients,
    ) -> None:
        """Write all gradients but the output bias's. `grad_y` already includes the scale."""
        raise NotImplementedError

    def norm(self, weights: Weights) -> Tensor:
        return scaled(self.neurons.path_norm(weights, self.order), self.output_scale)

    def forward(
        self, x: Tensor, weights: Weights, saved: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        with internals.no_autocast():
            y, activity = self.output(x, weights, saved)
            return y, self.norm(weights) if self.order else activity

    def backward(
        self,
        x: Tensor,
        weights: Weights,
        saved: Tensor,
        grad_y: Tensor,
        grad_total: Tensor | None,
        grad_x: Tensor | None,
        rule: UpdateRule,
    ) -> None:
        if isinstance(rule, Step):
            return backward_then_step(self, x, weights, saved, grad_y, grad_total, grad_x, rule)
        out, scale = rule.gradients, self.output_scale
        grad_activity = None if self.order else grad_total
        with internals.no_autocast():
            grad_sum = scaled(grad_y, scale)
            self.store_gradients(x, weights, saved, grad_sum, grad_activity, grad_x, out)
            if out[3] is not None:
                torch.sum(grad_y, 0, dtype=out[3].dtype, out=out[3])
            if self.order and grad_total is not None:
                grad_norm = scaled(grad_total, scale)
                self.neurons.path_norm_backward(weights, self.order, grad_norm, out, True)


def backward_then_step(
    route: "Route | StoringRoute",
    x: Tensor,
    weights: Weights,
    saved: Tensor,
    grad_y: Tensor,
    grad_total: Tensor | None,
    grad_x: Tensor | None,
    step: Step,
) -> None:
    """Have the route store its gradients, and take the step on those."""
    stored = Store(empty_gradients(weights, step.needs_grad))
    route.backward(x, weights, saved, grad_y, grad_total, grad_x, stored)
    take(weights, stored.gradients, step, only_if_finite=[x, grad_y])


def all_finite(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack([tensor.isfinite().all() for tensor in tensors]).all()


def take(
    weights: Weights, gradients: Gradients, step: Step, only_if_finite: Sequence[Tensor]
) -> None:
    """Take the step without waiting for a GPU. The gradients may be overwritten.

    Of the settings it reads only the rates from `step.table`, so a CUDA graph holds the others.
    """
    if step.centre is None:
        return _take(weights, gradients, step, only_if_finite)
    rows, biases, *_ = gradients
    if rows is None or biases is None or weights.hidden_bias is None:
        raise ValueError("a step with a centre needs a hidden weight and a hidden bias to train")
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
        # On a GPU the fused kernels take a float32 rate. A step is proportional to its rate, so a
        # float64 parameter's step is scaled afterwards by what that rounding lost.
        is_rounded = step.table.is_cuda and weights.hidden_weight.dtype == torch.float64
        before = [(w, w.clone()) for w in columns[0]] if is_rounded else []
        (_adam if step.name == "adam" else _sgd)(columns, settings, shared)
        for weight, old in before:
            ratio = (step.table[index, 0] / lr).nan_to_num(1.0, 1.0)
            torch.where(spoiled, old, old.lerp(weight, ratio), out=weight)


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
