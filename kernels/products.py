"""The layer on PyTorch's own matrix products, with a back end's kernels for the norm.

This is the reference back end's way. The others take it where their fused kernels would not win,
as `crossovers` decides.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adam import adam

from pathnet.kernels.contract import (
    AdamStep,
    Gradients,
    NeuronKernels,
    Weights,
    cast,
    empty_gradients,
)


def chunk_rows(x: Tensor, width: int) -> int:
    """Samples whose activations are handled at once, when they need not all be kept.

    On a CPU a chunk stays under 32 MiB, so that malloc reuses it with no page faults.
    """
    return max(256, (2**25 if x.is_cuda else 7 * 2**20) // width)


class LibraryProducts:
    def __init__(self, neurons: NeuronKernels) -> None:
        self.neurons = neurons

    def saves_mask(self, weights: Weights) -> bool:
        return False

    def empty_saved(self, x: Tensor, rows: int, weights: Weights) -> Tensor:
        return x.new_empty(rows, weights.hidden_weight.shape[0])

    def forward(
        self, x: Tensor, weights: Weights, saved: Tensor | None, with_norm: bool
    ) -> tuple[Tensor, Tensor | None]:
        norm = self.neurons.path_norm(weights) if with_norm else None
        hidden_weight, hidden_bias, output_weight, output_bias = cast(weights, x.dtype)
        if saved is not None:
            if hidden_bias is None:
                torch.mm(x, hidden_weight.T, out=saved)
            else:
                torch.addmm(hidden_bias, x, hidden_weight.T, out=saved)
            return F.linear(saved.relu_(), output_weight, output_bias), norm

        def output(rows: Tensor) -> Tensor:
            hidden = F.linear(rows, hidden_weight, hidden_bias).relu_()
            return F.linear(hidden, output_weight, output_bias)

        most = chunk_rows(x, hidden_weight.shape[0])
        if x.shape[0] <= most:
            return output(x), norm
        return torch.cat([output(rows) for rows in x.tensor_split(-(-len(x) // most))]), norm

    def backward(
        self,
        x: Tensor,
        weights: Weights,
        saved: Tensor,
        grad_y: Tensor,
        grad_norm: Tensor | None,
        grad_x: Tensor | None,
        out: Gradients,
    ) -> None:
        grad_hidden_weight, grad_hidden_bias, grad_output_weight, grad_output_bias = out
        if grad_output_weight is not None:
            _multiply(grad_y.T, saved, grad_output_weight)
        if grad_output_bias is not None:
            torch.sum(grad_y, 0, dtype=grad_output_bias.dtype, out=grad_output_bias)
        if grad_x is not None or grad_hidden_weight is not None or grad_hidden_bias is not None:
            hidden = torch.empty_like(saved)
            torch.mm(grad_y, weights.output_weight.to(x.dtype), out=hidden)
            torch.ops.aten.threshold_backward.grad_input(hidden, saved, 0, grad_input=hidden)
            if grad_x is not None:
                torch.mm(hidden, weights.hidden_weight.to(x.dtype), out=grad_x)
            if grad_hidden_weight is not None:
                _multiply(hidden.T, x, grad_hidden_weight)
            if grad_hidden_bias is not None:
                torch.sum(hidden, 0, dtype=grad_hidden_bias.dtype, out=grad_hidden_bias)
        if grad_norm is not None:
            self.neurons.path_norm_backward(weights, grad_norm, out, True)

    def adam_step(
        self,
        x: Tensor,
        weights: Weights,
        saved: Tensor,
        grad_y: Tensor,
        loss: Tensor,
        norm: Tensor,
        step: AdamStep,
    ) -> None:
        gradients = empty_gradients(weights, [moments is not None for moments in step.moments])
        self.backward(x, weights, saved, grad_y, penalty_slope(norm, step), None, gradients)
        apply_adam(weights, gradients, step, only_if_finite=[x, grad_y, loss, norm])


def penalty_slope(norm: Tensor, step: AdamStep) -> Tensor:
    """The derivative of penalty * max(norm - allowance, 0)."""
    return (norm > step.allowance).to(norm.dtype) * step.penalty


def apply_adam(
    weights: Weights, gradients: Gradients, step: AdamStep, only_if_finite: list[Tensor]
) -> None:
    """Adam on stored gradients."""
    live = [
        (weight, gradient, *moments)
        for weight, gradient, moments in zip(weights, gradients, step.moments, strict=True)
        if moments is not None
    ]
    if not live:
        return
    parameters, grads, steps, means, squares = map(list, zip(*live, strict=True))
    finite = torch.stack([tensor.isfinite().all() for tensor in only_if_finite]).all()
    adam(
        parameters,
        grads,
        means,
        squares,
        [],
        steps,
        fused=True,
        found_inf=(~finite).float(),
        amsgrad=False,
        beta1=step.betas[0],
        beta2=step.betas[1],
        lr=step.lr,
        weight_decay=0,
        eps=step.eps,
        maximize=False,
    )


def _multiply(left: Tensor, right: Tensor, out: Tensor) -> None:
    if out.dtype == left.dtype:
        torch.mm(left, right, out=out)
    else:
        out.copy_(left @ right)
