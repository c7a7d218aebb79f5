"""Adam in the coordinates of x − centre, where a neuron's bias is c + b·centre.

That conditions it much better on inputs with an offset. The weights, and so the objective, stay in
their own coordinates. csrc/cpu/stretch/share.h has the same step for the native loop.
"""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from pathnet.kernels import stored_step
from pathnet.kernels.contract import (
    Request,
    Route,
    SavedLayout,
    Step,
    Store,
    UpdateRule,
    Weights,
    empty_gradients,
)
from pathnet.kernels.planning import plan
from pathnet.kernels.planning.overrides import forced, use_route
from pathnet.optim.adam import FusedAdam


class _CentredRoute(NamedTuple):
    inner: Route
    centre: Tensor

    @property
    def layout(self) -> SavedLayout:
        return self.inner.layout

    def forward(
        self, x: Tensor, weights: Weights, saved: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        return self.inner.forward(x, weights, saved)

    def backward(
        self,
        x: Tensor,
        weights: Weights,
        saved: Tensor,
        grad_y: Tensor,
        grad_norm: Tensor | None,
        grad_x: Tensor | None,
        rule: UpdateRule,
    ) -> None:
        rows, biases, *_ = gradients = empty_gradients(weights, rule.wanted)
        assert isinstance(rule, Step)
        if rows is None or biases is None or weights.hidden_bias is None:
            raise ValueError("centring needs hidden weights and biases that are trained")
        self.inner.backward(x, weights, saved, grad_y, grad_norm, grad_x, Store(gradients))
        with torch._C._DisableAutocast():
            rows.addr_(biases, self.centre, alpha=-1)
            before = weights.hidden_weight.clone()
            stored_step.take(weights, gradients, rule, [grad_y])
            weights.hidden_bias.add_(before.sub_(weights.hidden_weight).mul_(self.centre).sum(1))


class CentredAdam(FusedAdam):
    centre: Tensor

    def _route(self, request: Request) -> tuple[Route, bool]:
        request = request._replace(rule="store")
        is_formula = plan.make(request, forced.choice).kernels is None
        with use_route("products") if is_formula else nullcontext():
            inner, lasting = super()._route(request)
        return _CentredRoute(inner, self.centre), lasting
