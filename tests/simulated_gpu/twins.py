"""pathnet's CPU kernels, computing in the place of its Triton kernels.

The Triton back end's own method runs first. It allocates the results and makes its launches, which
are checked and counted but not executed. Its twin of the CPU back end then fills in the results.
"""

import dataclasses
import functools
import math

import torch

from pathnet.kernels import backends, passes
from pathnet.kernels.contract import Settings, Step
from pathnet.kernels.triton.backend import BACKEND
from pathnet.kernels.triton.streamed import pair_sum as streamed
from pathnet.optim import losses
from tests.simulated_gpu import runtime, tensors
from tests.simulated_gpu.machine import GPUS


def has_twins(device):
    return device.type == "cuda" and GPUS[device.index or 0].mode == "cpu"


def _with_twin(launch, compute, arguments, written=()):
    """`compute` gets the same arguments on the CPU. `written` has those that it changes."""
    inputs = tensors.leaves(arguments)
    device = inputs[0].device
    if not has_twins(device):
        return launch(*arguments)
    for tensor in inputs:
        if tensor.device != device or not tensor.is_contiguous():
            raise runtime.Fault(
                f"a kernel on {device} got a tensor on {tensor.device}, strides {tensor.stride()}"
            )
    with runtime.collecting() as names:
        result = launch(*arguments)
    is_wrong = not set(names).isdisjoint(runtime.settings.wrong)
    with tensors.unobserved():
        on_host, results, changed = tensors.mapped(tensors.alias, (arguments, result, written))
        spans = tensors.spans(inputs), tensors.spans(tensors.leaves([result, written]))

    def work():
        values = compute(*map(_as_of_now, on_host))
        for target, value in zip(tensors.leaves(results), tensors.leaves(values), strict=True):
            target.copy_(value)
        for tensor in tensors.leaves([results, changed]) if is_wrong else ():
            if tensor.is_floating_point():
                tensor += 1

    tensors.enqueue(device.index, work, *spans)
    return result


def _as_of_now(argument):
    """A kernel reads a step's settings from its table, which changes between a graph's replays."""
    if not isinstance(argument, Step):
        return argument
    return argument._replace(settings=[Settings(*row) for row in argument.table.tolist()])


def _written_by(rule, weights):
    if not isinstance(rule, Step):
        return rule.gradients
    stepped = [weight for weight, needs in zip(weights, rule.needs_grad, strict=True) if needs]
    return stepped, rule.states, rule.skipped


class TwinRoute:
    def __init__(self, route, name, request):
        fused, request = backends.load("cpu").routes[name], request._replace(device=tensors.CPU)
        self._route, self._twin = route, fused.make(request, fused.tilings(request)["default"])
        wide = request._replace(dtype=torch.float32)
        self._twin_in_float32 = fused.make(wide, fused.tilings(wide)["default"])
        self.layout = self._twin.layout

    def __getattr__(self, name):
        return getattr(self._route, name)

    def forward(self, x, weights, saved):
        return _with_twin(self._route.forward, self._twin.forward, (x, weights, saved), saved)

    def backward(self, x, weights, saved, grad_y, grad_norm, grad_x, rule):
        arguments = x, weights, saved, grad_y, grad_norm, grad_x, rule
        written = grad_x, _written_by(rule, weights)
        return _with_twin(self._route.backward, self._twin.backward, arguments, written)

    def train_step(self, x, weights, batch_loss, grad_y, grad_x, step):
        arguments = x, weights, batch_loss, grad_y, grad_x, step
        written = grad_y, grad_x, _written_by(step, weights)
        return _with_twin(self._route.train_step, self._step_on_the_cpu, arguments, written)

    def _step_on_the_cpu(self, x, weights, batch_loss, grad_y, grad_x, step):
        (code, parameter), target, sample_weight, penalty, allowance = batch_loss
        kind = losses.BUILT_IN[code]
        function = kind(parameter) if dataclasses.fields(kind) else kind()
        y, norm, saved = passes.forward(self._twin, None, x, weights)
        if y.dtype != torch.float32:  # the loss's kernel reads y before it is rounded
            y = self._twin_in_float32.forward(x.float(), weights, None)[0]
        if not target.is_floating_point():
            is_valid = ((target >= 0) & (target < y.shape[1])).all()
            y, target = y.where(is_valid, math.nan), target * is_valid
        loss, gradient = losses.value_and_gradient(function, y, target, sample_weight)
        grad_y.copy_(gradient)
        step, grad_norm = step._replace(loss=loss, norm=norm), penalty * (norm > allowance)
        self._twin.backward(x, weights, saved, grad_y, grad_norm, grad_x, step)
        return loss


def _make_route(make, name, request, tiles):
    route = make(request, tiles)
    return TwinRoute(route, name, request) if has_twins(request.device) else route


def install():
    for name, route in list(BACKEND.routes.items()):
        BACKEND.routes[name] = route._replace(make=functools.partial(_make_route, route.make, name))
    neurons, streaming = BACKEND.neurons, BACKEND.streaming
    norm, norm_backward = neurons.path_norm, neurons.path_norm_backward

    def path_norm(*arguments):
        return _with_twin(norm, backends.load("cpu").neurons.path_norm, arguments)

    def path_norm_backward(weights, order, grad_norm, out, accumulate):
        twin = backends.load("cpu").neurons.path_norm_backward
        return _with_twin(norm_backward, twin, (weights, order, grad_norm, out, accumulate), out)

    def pair_sum(*arguments):
        return _with_twin(streaming.pair_sum, backends.load("cpu").streaming.pair_sum, arguments)

    neurons.path_norm, neurons.path_norm_backward = path_norm, path_norm_backward
    streamed.pair_sum = pair_sum
    object.__setattr__(BACKEND, "streaming", streaming._replace(pair_sum=pair_sum))
