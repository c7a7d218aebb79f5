"""The products route: PyTorch's own matrix products, with a back end's kernels for the norm."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pathnet.kernels import reference, stored_step
from pathnet.kernels.contract import (
    Matrix,
    NeuronKernels,
    Step,
    UpdateRule,
    Weights,
    cast,
    empty_gradients,
)


def chunk_rows(x: Tensor, width: int) -> int:
    """Samples whose activations are handled at once, when they need not all be kept.

    On a CPU a chunk stays under 32 MiB, so that malloc reuses it with no page faults.
    """
    return max(256, (2**25 if x.is_cuda else 7 * 2**20) // width // 16 * 16)


class LibraryProducts(stored_step.StoringRoute):
    """It saves relu(z). A power above 1 goes with neither dropout nor activity."""

    layout = Matrix()

    def __init__(
        self,
        neurons: NeuronKernels,
        order: int,
        dropout: float = 0.0,
        activity: bool = False,
        power: int = 1,
    ) -> None:
        self.neurons, self.order, self.dropout, self.activity = neurons, order, dropout, activity
        self.power = power

    def activations(self, saved: Tensor, n: int, m: int) -> Tensor:
        return saved

    def forward(
        self, x: Tensor, weights: Weights, saved: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        norm = self.neurons.path_norm(weights, self.order) if self.order else None
        hidden_weight, hidden_bias, output_weight, output_bias = cast(weights, x.dtype)
        if saved is None and (self.dropout or self.activity):
            saved = self.layout.empty(x, len(x), len(hidden_weight))
        if saved is not None:
            if hidden_bias is None:
                torch.mm(x, hidden_weight.T, out=saved)
            else:
                torch.addmm(hidden_bias, x, hidden_weight.T, out=saved)
            F.dropout(saved.relu_(), self.dropout, inplace=True)
            total = reference.activity_of(saved) if self.activity else norm
            return F.linear(reference.raised(saved, self.power), output_weight, output_bias), total

        def output(rows: Tensor) -> Tensor:
            hidden = F.linear(rows, hidden_weight, hidden_bias).relu_()
            return F.linear(reference.raised(hidden, self.power), output_weight, output_bias)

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
        grad_total: Tensor | None,
        grad_x: Tensor | None,
        rule: UpdateRule,
    ) -> None:
        out = empty_gradients(weights, rule.wanted) if isinstance(rule, Step) else rule.gradients
        grad_hidden_weight, grad_hidden_bias, grad_output_weight, grad_output_bias = out
        if grad_output_weight is not None:
            _multiply(grad_y.T, reference.raised(saved, self.power), grad_output_weight)
        if grad_output_bias is not None:
            torch.sum(grad_y, 0, dtype=grad_output_bias.dtype, out=grad_output_bias)
        if grad_x is not None or grad_hidden_weight is not None or grad_hidden_bias is not None:
            hidden = torch.empty_like(saved)
            torch.mm(grad_y, weights.output_weight.to(x.dtype), out=hidden)
            if self.power > 1:
                hidden.mul_(reference.raised(saved, self.power - 1)).mul_(self.power)
            if self.activity and grad_total is not None:
                hidden += grad_total
            if self.dropout:
                hidden /= 1 - self.dropout
            torch.ops.aten.threshold_backward.grad_input(hidden, saved, 0, grad_input=hidden)
            if grad_x is not None:
                torch.mm(hidden, weights.hidden_weight.to(x.dtype), out=grad_x)
            if grad_hidden_weight is not None:
                _multiply(hidden.T, x, grad_hidden_weight)
            if grad_hidden_bias is not None:
                torch.sum(hidden, 0, dtype=grad_hidden_bias.dtype, out=grad_hidden_bias)
        if self.order and grad_total is not None:
            self.neurons.path_norm_backward(weights, self.order, grad_total, out, True)
        if isinstance(rule, Step):
            stored_step.take(weights, out, rule, only_if_finite=[x, grad_y])


def _multiply(left: Tensor, right: Tensor, out: Tensor) -> None:
    if out.dtype == left.dtype:
        torch.mm(left, right, out=out)
    else:
        out.copy_(left @ right)
