"""The launches of each pass on the mask and dense routes, in order.

Each public function describes a pass to a `Launcher`. Its first six pointers are a `Layer`.
"""

from typing import Any

from pathnet.kernels.triton import hidden, input_backward, loss, neuron_backward, operand, rules
from pathnet.kernels.triton.call import Backward, Layer, Parts, Setup, Sizes
from pathnet.kernels.triton.dense import forward as dense_forward
from pathnet.kernels.triton.dense import input_backward as dense_input
from pathnet.kernels.triton.dense import weight_backward as dense_weights
from pathnet.kernels.triton.dense.hidden_backward import hidden_backward
from pathnet.kernels.triton.launch import Launches, Pointer, alignment
from pathnet.kernels.triton.mask import forward as mask_forward
from pathnet.kernels.triton.mask import input_backward as mask_input
from pathnet.kernels.triton.mask import samples
from pathnet.kernels.triton.mask import weight_backward as mask_weights
from pathnet.kernels.triton.reduce import reduce


def forward(setup: Setup, launches: Launches, numbers: Any, *pointers: Any) -> None:
    sizes, layer, (y, norm) = Sizes(*numbers), Layer(*pointers[:6]), pointers[6:]
    partial, _ = _partial_outputs(setup, launches, sizes, layer)
    reduce(launches, partial, y, sizes.n, sizes.k, setup.output_scale, layer.output_bias, norm)


def store(setup: Setup, launches: Launches, numbers: Any, *pointers: Any) -> None:
    """Describe a backward that writes the gradients to memory."""
    layer, (grad_y, grad_norm, grad_x, *gradients) = Layer(*pointers[:6]), pointers[6:]
    targets = rules.store_targets(gradients)
    _backward(Backward(launches, setup, Sizes(*numbers), layer, grad_y, grad_norm, targets), grad_x)


def step(setup: Setup, launches: Launches, numbers: Any, *pointers: Any) -> None:
    """Describe a backward that updates the weights, after a loss that PyTorch has computed."""
    (sizes, codes), layer = numbers, Layer(*pointers[:6])
    grad_y, grad_norm, grad_x, x_peak, grad_y_peak, value, norm, *of_step = pointers[6:]
    targets = rules.step_targets(launches, codes, layer[1:5], None, *of_step)
    rules.open_step(launches, targets, x_peak, grad_y_peak, value, norm)
    _backward(Backward(launches, setup, Sizes(*sizes), layer, grad_y, grad_norm, targets), grad_x)


def train_step(setup: Setup, launches: Launches, numbers: Any, *pointers: Any) -> None:
    """Describe a whole step with a built-in loss."""
    (sizes, codes, kind, allowance), layer = numbers, Layer(*pointers[:6])
    grad_y, grad_x, value, target, sample_weight, penalty, *of_step = pointers[6:]
    targets = rules.step_targets(launches, codes, layer[1:5], value, *of_step)
    grad_norm = launches.empty("grad_norm", 1)
    call = Backward(launches, setup, Sizes(*sizes), layer, grad_y, grad_norm, targets)
    partial, forward_x = _partial_outputs(setup, launches, call.sizes, layer)
    batch_loss = loss.BatchLoss(kind, target, sample_weight, penalty, allowance)
    if setup.dense:
        loss.loss(call, partial, batch_loss, samples.Operands())
        # Only TF32 needs x in another layout for the backward.
        _dense_backward(call, grad_x, None if setup.tiling.precision == "tf32" else forward_x)
    else:
        operands = samples.empty(call)
        loss.loss(call, partial, batch_loss, operands)
        _mask_backward(call, grad_x, operands)


def _partial_outputs(
    setup: Setup, launches: Launches, sizes: Sizes, layer: Layer
) -> tuple[Parts, Pointer]:
    if setup.dense:
        kernel = dense_forward.forward_kernel
        return hidden.forward(kernel, launches, setup, sizes, layer, M_ALIGN=alignment(sizes.m))
    return hidden.forward(mask_forward.forward_kernel, launches, setup, sizes, layer)


def _backward(call: Backward, grad_x: Pointer | None) -> None:
    if call.setup.dense:
        _dense_backward(call, grad_x, None)
    else:
        _mask_backward(call, grad_x, None)


def _mask_backward(
    call: Backward, grad_x: Pointer | None, operands: samples.Operands | None
) -> None:
    """`operands` is given if the loss's kernel has written them already."""
    (_, d, m, _), layer, precision = call.sizes, call.layer, call.setup.tiling.precision
    if grad_x is not None:
        right = operand.for_row_sums(
            call.launches, layer.hidden_weight, m, d, precision, layer.output_weight
        )
        left = layer.saved, layer.output_weight, call.grad_y
        input_backward.input_backward(mask_input.input_backward_kernel, call, left, right, grad_x)
    if call.targets.hidden_weight.rule or call.targets.needs_sums:
        sums, grid = mask_weights.weight_backward(call, operands or samples.prepare(call))
        neuron_backward.neuron_backward(call, sums, grid.partial, grid.shifts)
    else:
        neuron_backward.neuron_backward(call, Parts(), Parts(), Parts())


def _dense_backward(call: Backward, grad_x: Pointer | None, x: Pointer | None) -> None:
    """`x` is the operand of the weights' backward, if the forward has made it already."""
    (n, d, m, _), layer, precision = call.sizes, call.layer, call.setup.tiling.precision
    needs_weights = bool(call.targets.hidden_weight.rule)
    grad_hidden, sums = hidden_backward(call, needs_weights or grad_x is not None)
    if grad_x is not None:
        right = operand.for_row_sums(call.launches, layer.hidden_weight, m, d, precision)
        kernel = dense_input.input_backward_kernel
        input_backward.input_backward(kernel, call, [grad_hidden], right, grad_x)
    if needs_weights:
        x = x or operand.for_row_sums(call.launches, layer.x, n, d, precision)
        grid = dense_weights.weight_backward(call, grad_hidden, x, sums)
        neuron_backward.neuron_backward(call, sums, grid.partial, grid.shifts)
    else:
        neuron_backward.neuron_backward(call, sums, Parts(), Parts())
