"""The first-use check: what it lets pass, what it catches, and what happens then."""

import copy
from collections import Counter
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import pathnet
from pathnet.kernels import backends
from pathnet.kernels.planning import first_use, plan, trials
from pathnet.kernels.triton import backend, path_norm
from tests.conftest import INTERPRETING
from tests.oracle import assert_equal, eager, fused, integer_problem, layer_of, run

DEVICE = "cpu" if INTERPRETING else "cuda"
pytestmark = [] if INTERPRETING else pytest.mark.gpu


@pytest.fixture(autouse=True)
def by_default(monkeypatch):
    """Triton is the default for DEVICE, and has passed no check yet."""
    monkeypatch.setitem(backends.DEFAULTS, DEVICE, "triton")
    monkeypatch.setattr(plan.defaults, "_fusion_pays", lambda *_: True)
    monkeypatch.setattr(first_use, "faults", {})
    monkeypatch.setattr(first_use, "errors", Counter())
    backends.select.cache_clear()
    backends.warn_once.cache_clear()
    yield
    backends.select.cache_clear()


@pytest.fixture
def quickly(monkeypatch):
    """For tests of what follows a verdict."""
    monkeypatch.setattr(first_use, "TRIALS", [trials.Trial(9, 16, 16, False)])


def route_of_a_call():
    layer, x = pathnet.TwoLayerReLU(1, 1, device=DEVICE), torch.ones(4, 1, device=DEVICE)
    return pathnet.plan_for(layer, x).route


def failing_launches(*errors):
    """The forward raises each of these in turn, and then works."""
    right, pending = backend.hidden.forward, list(errors)

    def forward(*arguments):
        if pending:
            raise pending.pop(0)
        return right(*arguments)

    return mock.patch.object(backend.hidden, "forward", forward)


@pytest.mark.filterwarnings("error:pathnet runs")
@pytest.mark.parametrize(
    ("k", "dtype", "step"), [(1, torch.float32, True), (3, torch.bfloat16, False)]
)
def test_right_kernels_pass_once_and_touch_nothing(quickly, k, dtype, step):
    layer = pathnet.TwoLayerReLU(1, 9, k, norm="l2").to(DEVICE, dtype)
    x, before, state = (
        torch.ones(4, 1).to(DEVICE, dtype),
        copy.deepcopy(layer),
        torch.get_rng_state(),
    )
    assert pathnet.plan_for(layer, x, return_path_norm=True, step=step).backend == "triton"
    with mock.patch.object(first_use, "Problem", side_effect=AssertionError):
        assert pathnet.plan_for(layer, x[:3], return_path_norm=True, step=step).backend == "triton"
    assert_equal([*layer.weights, torch.get_rng_state()], [*before.weights, state])


def test_a_wrong_result_warns_once_and_leaves_right_ones(quickly, monkeypatch):
    right = backend.neuron_backward.neuron_backward
    monkeypatch.setattr(
        backend.neuron_backward, "neuron_backward", lambda call, sums: right(call, sums + 1)
    )
    tensors, grad_y = integer_problem(9, 1, 11, device=DEVICE)
    with pytest.warns(RuntimeWarning, match="wrong result") as caught:
        results = [run(fused, [tensors[0][:n], *tensors[1:]], grad_y[:n]) for n in (8, 9)]
    assert sum("wrong result" in str(warning.message) for warning in caught) == 1
    assert_equal(results[1], run(eager, tensors, grad_y))
    found = pathnet.plan_for(layer_of(tensors), tensors[0].requires_grad_(), return_path_norm=True)
    assert (found.backend, found.route) == ("reference", "products")
    assert "wrong result" in found.reason


@pytest.mark.parametrize("count", [first_use.ATTEMPTS - 1, first_use.ATTEMPTS])
def test_only_an_error_that_stays_is_a_verdict(quickly, count):
    errors = [RuntimeError("out of resource: shared memory")] * count
    with failing_launches(*errors), pytest.warns(RuntimeWarning, match="shared memory"):
        routes = [route_of_a_call() for _ in range(count + 1)]
    assert routes == ["products"] * count + ["mask" if count < first_use.ATTEMPTS else "products"]


def test_a_full_card_and_the_checks_own_errors_are_no_verdict(quickly):
    with failing_launches(torch.OutOfMemoryError("full")), pytest.raises(torch.OutOfMemoryError):
        route_of_a_call()
    refusal = RuntimeError("called a synchronizing CUDA operation")
    with mock.patch.object(first_use, "_equal", side_effect=refusal), pytest.raises(RuntimeError):
        route_of_a_call()
    assert not first_use.errors
    assert route_of_a_call() == "mask"


def test_no_check_runs_inside_a_capture(quickly):
    with mock.patch.object(first_use, "is_capturing", return_value=True):
        assert route_of_a_call() == "products"
    assert not first_use.faults
    assert route_of_a_call() == "mask"


def test_the_norms_kernels_are_checked_too(monkeypatch):
    weights = layer_of(integer_problem(1, 1, 7, device=DEVICE)[0]).weights.map(torch.detach)
    neurons, expected = first_use.CheckedNeurons(backend.BACKEND), eager(weights[0], *weights)[1]
    gradients = weights.map(torch.zeros_like)
    neurons.path_norm_backward(weights, 1, torch.ones_like(expected), gradients, True)
    assert list(first_use.faults.values()) == [None]
    right = path_norm.path_norm
    monkeypatch.setattr(path_norm, "path_norm", lambda *arguments: right(*arguments) + 1)
    with pytest.warns(RuntimeWarning, match="norm kernels gave a wrong result"):
        assert neurons.path_norm(weights, 1) == expected
