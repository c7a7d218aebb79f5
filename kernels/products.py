"""The products route: PyTorch's own matmuls, with a back end's kernels for the norm."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pathnet.kernels import reference
from pathnet.kernels.contract import (
    Gradients,
    Matrix,
    NeuronKernels,
    Packed,
    Request,
    Route,
    SavedLayout,
    Weights,
    cast,
)
from pathnet.kernels.stored_step import StoringRoute


def chunk_rows(x: Tensor, width: int) -> int:
    """Return how many samples' activations to handle at once, when they need not all be kept.

    On a CPU a chunk stays under 32 MiB, so that malloc reuses it with no page faults.
    """
    return max(256, (2**25 if x.is_cuda else 7 * 2**20) // width // 16 * 16)


class LibraryProducts(StoringRoute):
    """The route saves relu(z). A power above 1 goes with neither dropout nor activity."""

    layout: SavedLayout = Matrix()

    def __init__(
        self,
        neurons: NeuronKernels,
        order: int,
        dropout: float = 0.0,
        activity: bool = False,
        power: int = 1,
        output_scale: float = 1.0,
    ) -> None:
        super().__init__(neurons, order, output_scale)
        self.dropout, self.activity, self.power = dropout, activity, power

    def activations(self, saved: Tensor, n: int, m: int) -> Tensor:
        return saved

    def output(
        self, x: Tensor, weights: Weights, saved: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        weights = cast(weights, x.dtype)
        hidden_weight, hidden_bias, _, _ = weights

        def output_of(hidden: Tensor) -> Tensor:
            hidden = reference.raised(hidden, self.power)
            return reference.output_of(hidden, weights, self.output_scale)

        if saved is None and (self.dropout or self.activity):
            saved = x.new_empty(len(x), len(hidden_weight))
        if saved is not None:
            if hidden_bias is None:
                torch.mm(x, hidden_weight.T, out=saved)
            else:
                torch.addmm(hidden_bias, x, hidden_weight.T, out=saved)
            saved.relu_()
            if self.dropout:
                F.dropout(saved, self.dropout, inplace=True)
            return output_of(saved), reference.activity_of(saved) if self.activity else None

        most = chunk_rows(x, hidden_weight.shape[0])
        if x.shape[0] <= most:
            return output_of(F.linear(x, hidden_weight, hidden_bias).relu_()), None
        chunks = x.tensor_split(-(-len(x) // most))
        outputs = [output_of(F.linear(rows, hidden_weight, hidden_bias).relu_()) for rows in chunks]
        return torch.cat(outputs), None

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
        grad_hidden_weight, grad_hidden_bias, grad_output_weight, _ = out
        if grad_output_weight is not None:
            _matmul(grad_y.T, reference.raised(saved, self.power), grad_output_weight)
        if grad_x is None and grad_hidden_weight is None and grad_hidden_bias is None:
            return
        hidden = torch.mm(grad_y, weights.output_weight.to(x.dtype))
        if self.power > 1:
            hidden.mul_(reference.raised(saved, self.power - 1)).mul_(self.power)
        if grad_activity is not None:
            hidden += grad_activity
        if self.dropout:
            hidden /= 1 - self.dropout
        torch.ops.aten.threshold_backward.grad_input(hidden, saved, 0, grad_input=hidden)
        if grad_x is not None:
            torch.mm(hidden, weights.hidden_weight.to(x.dtype), out=grad_x)
        if grad_hidden_weight is not None:
            _matmul(hidden.T, x, grad_hidden_weight)
        if grad_hidden_bias is not None:
            torch.sum(hidden, 0, dtype=grad_hidden_bias.dtype, out=grad_hidden_bias)


class FallbackBackward(LibraryProducts):
    """A mask or dense route whose backward is PyTorch's matmuls, on what its own forward saved."""

    layout: Packed

    def __init__(self, route: Route, request: Request) -> None:
        super().__init__(reference, request.order, output_scale=request.output_scale)
        assert isinstance(route.layout, Packed)
        self.route, self.layout = route, route.layout

    def forward(
        self, x: Tensor, weights: Weights, saved: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        return self.route.forward(x, weights, saved)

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
        unpacked = self.layout.activations(saved, len(x), len(weights.hidden_weight), x.dtype)
        if self.layout.bits == 1 and out[2] is not None:
            # Higher derivatives pass other tensors than the forward saw, so z's sign is no mask.
            z = F.linear(x, *cast(weights, x.dtype)[:2])
            _matmul(grad_y.T, z.where(unpacked != 0, 0), out[2])
            out = *out[:2], None, None
        super().store_gradients(x, weights, unpacked, grad_y, None, grad_x, out)


def _matmul(left: Tensor, right: Tensor, out: Tensor) -> None:
    if out.dtype == left.dtype:
        torch.mm(left, right, out=out)
    else:
        out.copy_(left @ right)
