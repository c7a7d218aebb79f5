"""The contract's operations, as sequences of Triton launches."""

import torch
from torch import Tensor

from pathnet.kernels.contract import AdamStep, Gradients, Weights, padded
from pathnet.kernels.reference import prox_
from pathnet.kernels.triton import update
from pathnet.kernels.triton.forward import forward
from pathnet.kernels.triton.hidden_backward import hidden_backward
from pathnet.kernels.triton.input_backward import input_backward
from pathnet.kernels.triton.neuron_backward import neuron_backward
from pathnet.kernels.triton.path_norm import path_norm, path_norm_backward
from pathnet.kernels.triton.weight_backward import weight_backward

__all__ = [
    "adam_step",
    "backward",
    "empty_saved",
    "forward",
    "path_norm",
    "path_norm_backward",
    "prox_",
    "saves_mask",
]


def saves_mask(weights: Weights) -> bool:
    return weights.output_weight.shape[0] == 1


def empty_saved(x: Tensor, rows: int, weights: Weights) -> Tensor:
    m = weights.hidden_weight.shape[0]
    if saves_mask(weights):
        return x.new_empty(padded(rows, 32) // 32 * m, dtype=torch.int32)
    return x.new_empty(rows, m)


def backward(
    x: Tensor,
    weights: Weights,
    saved: Tensor,
    grad_y: Tensor,
    grad_norm: Tensor | None,
    grad_x: Tensor | None,
    out: Gradients,
) -> None:
    _backward(x, weights, saved, grad_y, grad_x, update.store_gradients(out, grad_norm))


def adam_step(
    x: Tensor,
    weights: Weights,
    saved: Tensor,
    grad_y: Tensor,
    loss: Tensor,
    norm: Tensor,
    step: AdamStep,
) -> None:
    _backward(x, weights, saved, grad_y, None, update.open_step(x, grad_y, loss, norm, step))


def _backward(
    x: Tensor,
    weights: Weights,
    saved: Tensor,
    grad_y: Tensor,
    grad_x: Tensor | None,
    targets: update.Targets,
) -> None:
    left: Tensor | None
    if saves_mask(weights):
        left = data = saved
    else:
        wants = grad_x is not None or targets.wanted(0), targets.wanted(1), targets.wanted(2)
        left, data = hidden_backward(saved, weights, grad_y, *wants)
    if grad_x is not None:
        assert left is not None
        input_backward(weights, left, grad_y, grad_x)
    shares = weight_backward(x, weights, left, grad_y, targets)
    neuron_backward(weights, data, shares, grad_y, targets)
