"""The routes that store their gradients: the output scale, autocast, and the fallback backward."""

import functools

import pytest
import torch
from torch.testing import assert_close

import pathnet
from pathnet.dispatch import planning
from pathnet.kernels import passes, reference
from pathnet.kernels.contract import Weights
from pathnet.kernels.planning import first_use, plan
from pathnet.kernels.planning.overrides import Choice
from tests.oracle import assert_equal, fused, integer_problem, problem, run, to
from tests.pathnet.test_powers import eager
from tests.routes import prefer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def scaled_eager(x, hidden_weight, hidden_bias, output_weight, output_bias, **options):
    return eager(x, hidden_weight, hidden_bias, 0.3 * output_weight, output_bias, **options)


@pytest.mark.parametrize("norm", ["l1", "l2"])
@pytest.mark.parametrize(("k", "power"), [(1, 1), (3, 1), (1, 2), (3, 3)])
@pytest.mark.parametrize("route", ["products", "streamed", "formula"])
def test_the_output_scale_is_in_the_output_the_norm_and_every_gradient(route, k, power, norm):
    tensors, grad_y = problem(40, 3, 21, k, dtype=torch.float64)
    x, weights, order = tensors[0], Weights(*tensors[1:]), {"l1": 1, "l2": 2}[norm]
    expected = run(functools.partial(scaled_eager, power=power, norm=norm), tensors, grad_y)
    if route == "formula":
        y = reference.output(x, weights, power, 0.3)
        assert_close([y, reference.path_norm(weights, order, power, 0.3)], expected[:2])
        return
    request = planning.request_for(x, weights, order, [True] * 5, "store", power, 0.3)
    kernels = plan.make(request, Choice(route=route)).kernels
    assert_close(list(kernels.forward(x, weights, None)), expected[:2])
    for most_kept in (None, 16):
        y, total, saved = passes.forward(kernels, most_kept, x, weights)
        given = x, weights, saved, grad_y, x.new_tensor(0.25), [True] * 5
        assert_close([y, total, *passes.backward(kernels, most_kept, *given)], expected)


def test_a_small_scale_does_not_underflow_the_float16_weights():
    tensors = torch.ones(2, 1), torch.full((64, 1), 100.0), None, torch.full((1, 64), 2**-10), None
    x, *weights = to(tensors, torch.float16)
    y = reference.output(x, Weights(*weights), output_scale=2**-16)
    assert y.tolist() == [[100 * 2**-20]] * 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("forward_too", [False, True], ids=["backward", "both"])
@pytest.mark.parametrize("power", [1, 2, 3])
@pytest.mark.parametrize(
    ("route", "dtype"),
    [("products", torch.bfloat16), ("products", torch.float32), ("streamed", torch.float64)],
    ids=str,
)
def test_autocast_around_a_backward_changes_nothing(route, dtype, power, forward_too, device):
    """CUDA's autocast runs `pow` and `sum` in float32, and either autocast narrows a matmul."""
    tensors, grad_y = problem(10, 4, 24, 2, dtype=dtype, device=device)

    def gradients(in_backward):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        with pathnet.use_route(route), torch.autocast(device, torch.bfloat16, forward_too):
            y, norm = fused(*leaves, power=power)
        with torch.autocast(device, torch.bfloat16, in_backward):
            return torch.autograd.grad([y, norm], leaves, [grad_y.to(y.dtype), None])

    assert_equal(gradients(True), gradients(False))


@pytest.fixture
def faulty_variants(monkeypatch):
    """Only the kernels of the forward's own request pass their first-use check."""

    def fault_in_route(request, *_):
        return None if all(request.needs_grad) else first_use.Fault("a variant was wrong", True)

    monkeypatch.setattr(first_use, "applies", lambda *_: True)
    monkeypatch.setattr(first_use, "must_wait", lambda *_: False)
    monkeypatch.setattr(first_use, "fault_in_route", fault_in_route)
    pathnet.kernels.backends.warn_once.cache_clear()
    prefer(monkeypatch, "mask", "dense")


def second_order(function, tensors, grad_y):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    y, _ = function(*leaves)
    first = torch.autograd.grad(y, leaves[:4], grad_y, create_graph=True)
    second = torch.autograd.grad(
        sum(g.square().sum() for g in first), leaves[:4], retain_graph=True
    )
    return [*first, *second, *torch.autograd.grad(y, leaves[0], grad_y)]


@pytest.mark.parametrize("k", [1, 3])
def test_a_backward_whose_kernels_fail_their_check_falls_back(faulty_variants, k):
    tensors, grad_y = integer_problem(37, 5, 19, k)
    with pytest.warns(RuntimeWarning, match="a variant was wrong"):
        found = second_order(fused, tensors, grad_y)
    assert_equal(found, second_order(eager, tensors, grad_y))


def test_a_forced_backward_whose_kernels_fail_their_check_raises(faulty_variants):
    tensors, grad_y = integer_problem(37, 5, 19)
    with pathnet.use_route("mask"), pytest.raises(RuntimeError, match="a variant was wrong"):
        second_order(fused, tensors, grad_y)
