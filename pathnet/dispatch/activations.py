"""The layer with more done to its activations: dropout on them, or their sums for each neuron.

Both run on the active pairs where those are few, and as plain PyTorch where not.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pathnet import functional
from pathnet.dispatch import autograd, checks, planning
from pathnet.kernels import backends, native
from pathnet.kernels.contract import Weights, empty_gradients
from pathnet.kernels.cpu import backend as cpu
from pathnet.kernels.cpu import sparse
from pathnet.kernels.planning import defaults
from pathnet.kernels.planning.overrides import forced


def evaluate(x: Tensor, weights: Weights, dropout: float = 0.0) -> tuple[Tensor, Tensor]:
    """The output, and each neuron's activations summed over the samples, in float32 or wider."""
    checks.check_call(x, weights)
    if pairs := _pairs_for(x, weights, dropout):
        rows, dense = checks.dense(functional.as_rows(x)), checks.dense_weights(weights)
        most = 1.0 if forced.choice.route else sparse.MOST_ACTIVE["products"]
        if (capacity := sparse.capacity_for(rows, dense, most)) is not None:
            y, activity = _OnPairs.apply(pairs, capacity, rows, *dense)
            if y is not None:
                return y.view(*x.shape[:-1], -1), activity
    hidden = F.linear(x, weights.hidden_weight, weights.hidden_bias).relu()
    return _finish(F.dropout(hidden, dropout) if dropout else hidden, weights)


def _finish(hidden: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(hidden.dtype, torch.float32)
    activity = hidden.reshape(-1, hidden.shape[-1]).sum(0, dtype=wide)
    return F.linear(hidden, weights.output_weight, weights.output_bias), activity


def _pairs_for(x: Tensor, weights: Weights, dropout: float) -> sparse.Pairs | None:
    if torch.compiler.is_compiling() or planning.why_formula(x, weights) or dropout == 1:
        return None
    request = planning.request_for(x, weights, 0, planning.wanted_gradients(x, weights))
    library = backends.select(forced.choice.backend, request.device, request.dtype).neurons
    if not isinstance(library, cpu.CpuKernels) or not cpu.sparse_tilings(request):
        return None
    if forced.choice.route != "sparse" and (
        forced.choice.route or not defaults.may_be_sparse(request)
    ):
        return None
    seed = int(torch.randint(2**62, (), device="cpu")) if dropout else 0
    return sparse.Pairs(library, cpu.TILINGS["default"], native.Dropout(dropout, seed))


class _OnPairs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pairs: sparse.Pairs, capacity: int, x: Tensor, *tensors: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        weights = Weights._make(tensors)
        m = len(weights.hidden_weight)
        saved, activity = (
            x.new_empty(sparse.words_for(m, capacity), dtype=torch.int32),
            x.new_empty(m),
        )
        if (y := pairs.forward(x, weights, saved, activity)) is None:
            return None, None
        ctx.pairs = pairs
        autograd.save(
            ctx, saved[: sparse.words_for(m, sparse.count_of(saved, m))].clone(), x, *tensors
        )
        return y, activity

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, grad_activity: Tensor) -> tuple[Tensor | None, ...]:
        saved, x, *tensors = autograd.saved(ctx)
        weights, wanted = Weights._make(tensors), ctx.needs_input_grad[2:]
        if not autograd.needs_formula(grad_y, grad_activity):
            grad_x, out = (
                x.new_empty(x.shape) if wanted[0] else None,
                empty_gradients(weights, wanted[1:]),
            )
            dense_x, *rest = map(checks.dense, (x, saved, grad_y, grad_activity))
            if ctx.pairs.backward(dense_x, checks.dense_weights(weights), *rest, grad_x, out):
                return None, None, grad_x, *out

        def roots(x: Tensor, weights: Weights) -> list[tuple[Tensor, Tensor]]:
            z = F.linear(x, weights.hidden_weight, weights.hidden_bias)
            hidden = z.where(sparse.as_mask(checks.dense(saved), *z.shape), 0) / (
                1 - ctx.pairs.dropout.share
            )
            return list(zip(_finish(hidden, weights), (grad_y, grad_activity), strict=True))

        return None, None, *autograd.by_formula(roots, x, weights, wanted)
