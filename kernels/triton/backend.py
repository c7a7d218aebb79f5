"""The Triton back end, with its mask and dense routes as sequences of launches."""

import functools

import torch
from torch import Tensor

from pathnet.kernels.contract import (
    Backend,
    FusedRoute,
    Packed,
    Request,
    Streaming,
    UpdateRule,
    Weights,
)
from pathnet.kernels.triton import (
    costs,
    epilogue,
    hidden,
    input_backward,
    launch,
    neuron_backward,
    path_norm,
    rules,
)
from pathnet.kernels.triton.arithmetic import OUTPUTS
from pathnet.kernels.triton.call import Backward
from pathnet.kernels.triton.dense import forward as dense_forward
from pathnet.kernels.triton.dense import input_backward as dense_input
from pathnet.kernels.triton.dense import weight_backward as dense_weights
from pathnet.kernels.triton.dense.hidden_backward import hidden_backward
from pathnet.kernels.triton.mask import forward as mask_forward
from pathnet.kernels.triton.mask import input_backward as mask_input
from pathnet.kernels.triton.mask import weight_backward as mask_weights
from pathnet.kernels.triton.operand import operand
from pathnet.kernels.triton.streamed import pair_sum
from pathnet.kernels.triton.tiles import Tiling, tilings


class _Route:
    forward_kernel: launch.Kernel

    def __init__(self, request: Request, tiling: Tiling, layout: Packed) -> None:
        self.order, self.tiling, self.layout = request.order, tiling, layout

    def forward(
        self, x: Tensor, weights: Weights, saved: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        return hidden.forward(self.forward_kernel, self.tiling, self.order, x, weights, saved)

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
        if self.order and grad_norm is None:  # one compiled kernel serves, used norm or not
            grad_norm = x.new_zeros((), dtype=torch.float32)
        targets = rules.targets_of(rule, x, weights, grad_y)
        shifts = None
        if targets.centre is not None:
            shifts = epilogue.empty_shifts(self.tiling, weights.hidden_weight)
        given = x, weights, saved, grad_y, grad_norm
        call = Backward(self.tiling, self.order, *given, targets, shifts)
        sums = self.products(call, grad_x)
        if sums is not None and neuron_backward.is_wanted(targets):
            neuron_backward.neuron_backward(call, sums)

    def products(self, call: Backward, grad_x: Tensor | None) -> Tensor | None:
        """Finish x's and the hidden weights' gradients, and return the sums of the others."""
        raise NotImplementedError


class MaskRoute(_Route):
    forward_kernel = mask_forward.forward_kernel

    def __init__(self, request: Request, tiling: Tiling) -> None:
        super().__init__(request, tiling, Packed(bits=1, group=32))

    def products(self, call: Backward, grad_x: Tensor | None) -> Tensor | None:
        hidden_weight, _, output_weight, _ = call.weights
        if grad_x is not None:
            right = operand(hidden_weight, call.tiling.precision, output_weight)
            left = call.saved, output_weight, call.grad_y
            input_backward.run(mask_input.input_backward_kernel, call, right, grad_x, *left)
        if call.targets.hidden_weight.rule or neuron_backward.is_wanted(call.targets):
            return mask_weights.weight_backward(call)
        return None


class DenseRoute(_Route):
    forward_kernel = dense_forward.forward_kernel

    def __init__(self, request: Request, tiling: Tiling) -> None:
        super().__init__(request, tiling, Packed(bits=8 * request.dtype.itemsize, group=1))

    def products(self, call: Backward, grad_x: Tensor | None) -> Tensor | None:
        wants_weights = bool(call.targets.hidden_weight.rule)
        grad_hidden, sums = hidden_backward(call, wants_weights or grad_x is not None)
        if grad_hidden is not None and grad_x is not None:
            right = operand(call.weights.hidden_weight, call.tiling.precision)
            input_backward.run(dense_input.input_backward_kernel, call, right, grad_x, grad_hidden)
        if grad_hidden is not None and wants_weights:
            dense_weights.weight_backward(call, grad_hidden, sums)
        return sums


BACKEND = Backend(
    "triton",
    path_norm,
    {
        "mask": FusedRoute(1, functools.partial(tilings, dense=False), MaskRoute),
        "dense": FusedRoute(OUTPUTS.value, functools.partial(tilings, dense=True), DenseRoute),
    },
    Streaming(pair_sum.pair_sum, pair_sum.MOST_FEATURES),
    costs,
)
