"""The mask and the dense route, whose kernels are in csrc/cpu/mask and csrc/cpu/dense."""

from typing import Protocol

import torch
from torch import Tensor

from pathnet.kernels import native, stored_step
from pathnet.kernels.contract import (
    NeuronKernels,
    Packed,
    Request,
    Step,
    StepRun,
    Store,
    UpdateRule,
    Weights,
    cast,
)
from pathnet.kernels.native import address, addresses, as_float32

LAYOUTS = {"mask": Packed(bits=1, group=16), "dense": Packed(bits=32, group=16)}


class Library(NeuronKernels, Protocol):
    """One build of the CPU library."""

    def call(self, function: str, *arguments: object) -> int: ...


def is_float32(request: Request) -> bool:
    """Return whether x and all the weights are float32."""
    return {request.dtype, *request.weight_dtypes} <= {torch.float32, None}


def make_route(
    library: Library, name: str, request: Request, blocks: native.CacheBlocks
) -> "CpuRoute":
    """Return the route named "mask" or "dense", for the request's dtypes."""
    kind = CpuRoute if is_float32(request) else WideningRoute
    return kind(library, name, request, blocks)


class CpuRoute:
    """The mask or the dense route, on float32 tensors.

    It holds the sizes, the cache blocks and the output scale in one C struct, so a call only passes
    addresses and the batch size. No call writes to a route, and threads may share one.
    """

    def __init__(
        self, library: Library, name: str, request: Request, blocks: native.CacheBlocks
    ) -> None:
        self.library, self.layout = library, LAYOUTS[name]
        self.k, self.order = request.k, request.order
        self.spec = native.route_spec(name, request, blocks)

    def forward(
        self, x: Tensor, weights: Weights, saved: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        n = x.shape[0]
        y, norm = x.new_empty(n, self.k), x.new_empty(()) if self.order else None
        x_address, *outputs = addresses((x, saved, y, norm))
        parameters = native.parameters(weights)
        self.library.call("pathnet_forward", self.spec, parameters, x_address, n, *outputs)
        return y, norm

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
        x_address, *others = addresses((x, saved, grad_y, grad_norm, grad_x))
        batch = self.spec, native.parameters(weights), x_address, x.shape[0], *others
        if isinstance(rule, Store):
            self.library.call("pathnet_backward", *batch, native.parameters(rule.gradients))
        elif _steps_natively(weights, rule):
            loss = as_float32(rule.loss)
            step = native.step(rule), address(loss), address(rule.norm)
            self.library.call("pathnet_step", *batch, *step)
        else:
            stored_step.backward_then_step(self, x, weights, saved, grad_y, grad_norm, grad_x, rule)

    def run_steps(self, weights: Weights, step: Step, run: StepRun) -> Tensor:
        x, target, sample_weights, rows, factors, loss, *numbers = run
        rates, losses = x.new_tensor(factors, dtype=torch.float64), step.norm.new_empty(len(rows))
        targets = (target, None) if target.is_floating_point() else (None, target)
        arrays = map(address, (x, *targets, sample_weights, rows, rates, losses))
        packed = native.StepRun(*arrays, x.element_size(), len(x), *rows.shape, *loss, *numbers)
        parameters = native.parameters(weights)
        self.library.call("pathnet_run_steps", self.spec, parameters, native.step(step), packed)
        return losses


class WideningRoute(CpuRoute):
    """The same for 16-bit tensors, which are copied to float32. A step's weights are float32."""

    def forward(
        self, x: Tensor, weights: Weights, saved: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        y, norm = super().forward(as_float32(x), cast(weights, torch.float32), saved)
        return y.to(x.dtype), norm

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
        batch = as_float32(x), cast(weights, torch.float32), saved, as_float32(grad_y), grad_norm
        out = rule.gradients if isinstance(rule, Store) else ()
        with native.float32_outputs([grad_x, *out], read=False) as (wide_grad_x, *wide):
            super().backward(*batch, wide_grad_x, Store(wide) if isinstance(rule, Store) else rule)


def _steps_natively(weights: Weights, step: Step) -> bool:
    """Return whether the kernels take this step. A centre needs Adam on every parameter."""
    if step.centre is None:
        return True
    has_states = [state is not None for state in step.states]
    trains_all = has_states == [weight is not None for weight in weights]
    return step.name == "adam" and weights.hidden_bias is not None and trains_all
