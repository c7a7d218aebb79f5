"""The first-use check: what it lets pass, what it catches, and what happens then."""

import copy
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import pathnet
from pathnet.dispatch import autograd
from pathnet.kernels.planning import first_use
from tests import simulated_gpu as sim
from tests.oracle import assert_equal, eager, fused, integer_problem, layer_of, run
from tests.routes import prefer
from tests.simulated_gpu.twins import TwinRoute

pytestmark = [pytest.mark.simulated, pytest.mark.usefixtures("unchecked_kernels")]
each_fault = pytest.mark.parametrize(
    ("planted", "report"), [(sim.wrong, "wrong result"), (sim.failing, "planted failure")]
)


@pytest.fixture(autouse=True)
def fused_by_default(monkeypatch):
    """Small calls take the kernels, and their backward asks which gradients are used."""
    prefer(monkeypatch, "mask", "dense")
    monkeypatch.setattr(autograd, "ASKING_WORK", 0)


@pytest.fixture
def route_of_a_call():
    layer, x = pathnet.TwoLayerReLU(1, 1, device="cuda"), torch.ones(4, 1, device="cuda")
    return lambda: pathnet.plan_for(layer, x).route


def own_launches(counts):
    return [name for name in counts.names if not name.startswith("aten::")]


@pytest.mark.filterwarnings("error:pathnet runs")
@pytest.mark.parametrize(
    ("k", "dtype", "step"), [(1, torch.float32, True), (3, torch.bfloat16, False)]
)
def test_right_kernels_pass_once_and_touch_nothing(k, dtype, step):
    layer = pathnet.TwoLayerReLU(1, 9, k, norm="l2").to("cuda", dtype)
    x, before = torch.ones(4, 1).to("cuda", dtype), copy.deepcopy(layer)
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    with sim.counting() as first:
        assert pathnet.plan_for(layer, x, return_path_norm=True, step=step).backend == "triton"
    with sim.counting() as second:
        assert pathnet.plan_for(layer, x[:3], return_path_norm=True, step=step).backend == "triton"
    assert "weight_backward_kernel" in first.names
    assert (second.names, second.waits) == ([], 0)
    assert_equal(layer.weights, before.weights)
    assert_equal([torch.get_rng_state(), torch.cuda.get_rng_state()], states)


@each_fault
@pytest.mark.parametrize("kernel", ["forward_kernel", "neuron_backward_kernel"])
def test_a_faulty_kernel_warns_once_and_leaves_right_results(planted, report, kernel):
    tensors, grad_y = integer_problem(9, 1, 11, device="cuda")
    with planted(kernel), pytest.warns(RuntimeWarning, match=report) as caught:
        results = [run(fused, [tensors[0][:n], *tensors[1:]], grad_y[:n]) for n in (7, 8, 9)]
    assert sum(report in str(warning.message) for warning in caught) == 1
    assert_equal(results[-1], run(eager, tensors, grad_y))
    found = pathnet.plan_for(layer_of(tensors), tensors[0].requires_grad_(), return_path_norm=True)
    assert (found.backend, found.route) == ("reference", "products")
    assert report in found.reason
    with pathnet.use_backend("triton"), pytest.raises(RuntimeError, match=report):
        run(fused, tensors, grad_y)


def of_x_alone(y, norm, leaves):
    return torch.autograd.grad(y.sum(), leaves[0])


def of_the_hidden_weights_alone(y, norm, leaves):
    return torch.autograd.grad(y.sum() + norm, leaves[1])


def of_the_norm_alone(y, norm, leaves):
    return torch.autograd.grad(norm, leaves[1:4])


def of_a_gradient(y, norm, leaves):
    (grad_x,) = torch.autograd.grad(y.sum(), leaves[0], create_graph=True)
    return grad_x, *torch.autograd.grad(grad_x.square().sum(), [leaves[1], leaves[3]])


@each_fault
@pytest.mark.parametrize(
    ("gradients", "k", "kernel"),
    [
        (of_x_alone, 1, "input_backward_kernel"),
        (of_x_alone, 3, "input_backward_kernel"),
        (of_the_hidden_weights_alone, 1, "weight_backward_kernel"),
        (of_the_hidden_weights_alone, 3, "weight_backward_kernel"),
        (of_the_norm_alone, 1, "subgradient_kernel"),
        (of_a_gradient, 1, "input_backward_kernel"),
        (of_a_gradient, 1, "weight_backward_kernel"),
    ],
)
def test_a_kernel_that_only_the_backward_needs_falls_back(planted, report, gradients, k, kernel):
    """The forward's plan has passed, and the backward asks for another variant of its kernels."""
    leaves = [t.requires_grad_() for t in integer_problem(9, 40, 11, k, device="cuda")[0]]
    outputs = fused(*leaves)
    with planted(kernel), pytest.warns(RuntimeWarning, match=report):
        found = gradients(*outputs, leaves)
    assert_equal(found, gradients(*eager(*leaves), leaves))


@pytest.mark.slow
@pytest.mark.parametrize("k", [1, 3])
def test_the_fallback_reads_what_tritons_own_forward_has_saved(k):
    fault = first_use.Fault("a planted fault", lasting=True)
    with sim.using(90, "emulate"), sim.counting() as counts:
        leaves = [t.requires_grad_() for t in integer_problem(37, 16, 48, k, device="cuda")[0]]
        with mock.patch.object(first_use, "_verdict", return_value=None):
            outputs = fused(*leaves)
        with (
            mock.patch.object(first_use, "_verdict", return_value=fault),
            pytest.warns(RuntimeWarning, match="planted"),
        ):
            found = of_x_alone(*outputs, leaves)
        assert_equal(found, of_x_alone(*eager(*leaves), leaves))
    assert "forward_kernel" in counts.names
    assert "input_backward_kernel" not in counts.names


@each_fault
@pytest.mark.parametrize("k", [1, 3])
def test_a_faulty_step_falls_back(planted, report, k):
    def trained(device):
        tensors, target = integer_problem(9, 4, 11, k, device=device)
        optimizer = pathnet.FusedSGD(
            layer_of(tensors), lr=1e-3, penalty=0.25, graph=device != "cpu"
        )
        losses = [optimizer.train_step(tensors[0], target) for _ in range(5)]
        return [tensor.detach().cpu() for tensor in (*losses, *optimizer.layer.weights)]

    with planted("weight_backward_kernel"), pytest.warns(RuntimeWarning, match=report):
        found = trained("cuda")
    torch.testing.assert_close(found, trained("cpu"))


@pytest.mark.parametrize("count", [first_use.ATTEMPTS - 1, first_use.ATTEMPTS])
def test_only_an_error_that_stays_is_a_verdict(route_of_a_call, count):
    with sim.failing("forward_kernel"), pytest.warns(RuntimeWarning, match="planted failure"):
        assert [route_of_a_call() for _ in range(count)] == ["products"] * count
    assert route_of_a_call() == ("mask" if count < first_use.ATTEMPTS else "products")


def test_a_full_gpu_and_the_checks_own_errors_are_no_verdict(route_of_a_call):
    def allocate_too_much(*_):
        torch.empty(2**40, device="cuda")

    full = mock.patch.object(TwinRoute, "forward", allocate_too_much)
    with full, pytest.raises(torch.OutOfMemoryError):
        route_of_a_call()
    refusal = RuntimeError("called a synchronizing CUDA operation")
    with mock.patch.object(first_use, "_equal", side_effect=refusal), pytest.raises(RuntimeError):
        route_of_a_call()
    assert not first_use.errors
    assert route_of_a_call() == "mask"


def test_no_check_runs_inside_a_capture():
    tensors, grad_y = integer_problem(9, 4, 11, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with sim.counting() as counts, torch.cuda.graph(graph):
        results = run(fused, tensors, grad_y)
    assert (own_launches(counts), first_use.faults) == ([], {})
    graph.replay()
    assert_equal(results, run(eager, tensors, grad_y))
    with sim.counting() as counts:
        run(fused, tensors, grad_y)
    assert "forward_kernel" in counts.names


@each_fault
@pytest.mark.parametrize("kernel", ["masses_kernel", "subgradient_kernel", "prox_kernel"])
def test_the_norms_kernels_are_checked_too(planted, report, kernel):
    def results(device):
        layer = layer_of(integer_problem(1, 1, 7, device=device)[0])
        norm = layer.path_norm()
        found = [norm, *torch.autograd.grad(norm, layer.weights[:3])]
        return [t.detach().cpu() for t in (*found, *pathnet.prox_(layer, 0.1).weights)]

    with planted(kernel), pytest.warns(RuntimeWarning, match=report):
        found = results("cuda")
    torch.testing.assert_close(found, results("cpu"))
