"""The layer and its steps on CUDA tensors, on a real GPU or the simulated one."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pathnet
from tests import simulated_gpu as sim
from tests.conftest import FULL_IF_SIMULATED
from tests.kernels.test_cpu import assert_serves_more_than_two_to_the_31_activations
from tests.oracle import (
    DTYPES,
    assert_equal,
    assert_matches_eager,
    eager,
    fused,
    integer_problem,
    layer_of,
    problem,
    run,
)
from tests.routes import prefer

pytestmark = pytest.mark.gpu
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
each_backend = pytest.mark.parametrize("backend", ["triton", "cuda"])
each_route = pytest.mark.parametrize("k", [1, 3], ids=["mask", "dense"])


def large(*values):
    return pytest.param(*values, marks=FULL_IF_SIMULATED)


@pytest.fixture
def fused_at_any_size(monkeypatch):
    """The planner leaves small calls to PyTorch, and they would test none of the kernels."""
    prefer(monkeypatch, "mask", "dense")


def test_the_papers_shape_takes_the_triton_kernels():
    layer, x = pathnet.TwoLayerReLU(784, 10_000, device="cuda"), torch.ones(100, 784, device="cuda")
    for options in ({"return_path_norm": True}, {"step": True}):
        found = pathnet.plan_for(layer, x, **options)
        assert (found.backend, found.route) == ("triton", "mask")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape",
    [large((100, 784, 10_000, 1)), large((8192, 784, 4096, 1)), large((500, 784, 10_000, 10))],
    ids=str,
)
def test_the_papers_sizes(shape, dtype):
    with pathnet.use_route("mask" if shape[-1] == 1 else "dense"):
        assert_matches_eager(*problem(*shape, dtype=dtype, device="cuda"))


@pytest.mark.parametrize("k", [large(1), large(2)])
def test_more_than_two_to_the_31_activations(k):
    assert_serves_more_than_two_to_the_31_activations("cuda", k)


def every_operation(tensors, grad_y):
    """The layer, its gradients, the norm alone, the proximal step and a step of Adam."""
    layer = layer_of(tensors)
    norm = layer.path_norm()
    results = [*run(fused, tensors, grad_y), norm, *torch.autograd.grad(norm, layer.weights[:3])]
    pathnet.prox_(layer, 0.01)
    loss = pathnet.FusedAdam(layer, penalty=0.01, eps=1.0).train_step(tensors[0], grad_y)
    return [result.detach() for result in (*results, loss, *layer.weights)]


@each_backend
@each_route
def test_a_side_stream(backend, k):
    tensors, grad_y = problem(100, 64, 500, k, device="cuda")
    with pathnet.use_backend(backend):
        expected = every_operation(tensors, grad_y)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            late = [torch.zeros_like(tensor) for tensor in tensors]
            torch.cuda._sleep(10**8)  # a launch on the default stream would read the zeros
            torch._foreach_copy_(late, tensors)
            results = every_operation(late, grad_y)
    torch.cuda.synchronize()
    assert_equal(results, expected)


@two_gpus
@each_backend
@each_route
def test_a_second_gpu_that_is_not_the_current_one(backend, k):
    expected = every_operation(*problem(50, 33, 70, k))
    with pathnet.use_backend(backend):
        results = every_operation(*problem(50, 33, 70, k, device="cuda:1"))
    assert {result.device.index for result in results} == {1}
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close([result.cpu() for result in results], expected, atol=1e-4, rtol=1e-5)


@two_gpus
def test_tensors_on_two_gpus_are_refused():
    layer = pathnet.TwoLayerReLU(8, 20, device="cuda:1")
    for where in ("cuda:0", "cpu"):
        x = torch.ones(4, 8, device=where)
        with pytest.raises((RuntimeError, ValueError), match="cuda:1"):
            layer(x, return_path_norm=True)
        with pytest.raises((RuntimeError, ValueError), match="cuda:1"):
            pathnet.FusedAdam(layer).train_step(x.to("cuda:1"), x[:, :1])


@each_route
def test_threads_share_a_plan_on_their_own_streams(fused_at_any_size, k):
    """The batch size changes at each call, and x starts at any alignment."""
    (x, *weights), grad_y = integer_problem(40, 17, 48, k, device="cuda")
    torch.cuda.synchronize()

    def calls(first):
        with torch.cuda.stream(torch.cuda.Stream()):
            for last in range(30, 36):
                batch = [x[first:last], *weights], grad_y[first:last]
                assert_equal(run(fused, *batch), run(eager, *batch))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(calls, range(3)))
    torch.cuda.synchronize()


@each_route
def test_a_users_graph_of_the_forward_and_backward(fused_at_any_size, k):
    tensors, grad_y = problem(100, 64, 500, k, device="cuda")
    run(fused, tensors, grad_y)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run(fused, tensors, grad_y)
    tensors[0].mul_(2)
    graph.replay()
    assert_equal(captured, run(fused, tensors, grad_y))


@pytest.mark.parametrize("k", [1, 10])
def test_a_replayed_step_follows_the_batch_and_the_learning_rate(fused_at_any_size, k):
    layer = pathnet.TwoLayerReLU(64, 500, k, device="cuda")
    optimizers = [
        pathnet.FusedAdam(copy.deepcopy(layer), penalty=0.01, graph=graph)
        for graph in (False, True)
    ]
    for step in range(6):
        x, target = torch.randn(100, 64, device="cuda"), torch.randn(100, k, device="cuda")
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 1e-3 / (1 + step)
        plain, replayed = (optimizer.train_step(x, target) for optimizer in optimizers)
        assert plain == replayed
    assert_equal(*(optimizer.layer.weights for optimizer in optimizers))


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        functools.partial(pathnet.FusedAdam, weight_decay=0.3),
        functools.partial(pathnet.FusedSGD, weight_decay=0.3),
        functools.partial(pathnet.FusedSGD, momentum=0.9),
    ],
    ids=["adam", "sgd", "momentum"],
)
def test_a_float64_step_has_float64_accuracy(make, graph):
    """None of these settings is exact in float32."""

    def trained(device):
        tensors, target = problem(20, 5, 30, dtype=torch.float64, device=device)
        optimizer = make(layer_of(tensors), lr=0.1, penalty=0.013, graph=graph and device == "cuda")
        for rate in (0.1, 0.03, 0.0, 0.007):
            optimizer.param_groups[0]["lr"] = rate
            optimizer.train_step(tensors[0], target)
        return [weight.detach().cpu() for weight in optimizer.layer.weights]

    torch.testing.assert_close(trained("cuda"), trained("cpu"), rtol=0, atol=1e-13)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("route", "k"), [("mask", 1), ("dense", 3), ("products", 3)])
def test_cuda_autocast(route, k, dtype):
    """The backward runs inside it too. Small integers are exact in both dtypes."""
    tensors, grad_y = integer_problem(5, 3, 9, k, device="cuda")
    with torch.autocast("cuda", dtype):
        expected = run(eager, tensors, grad_y)
        with pathnet.use_route(route):
            results = run(fused, tensors, grad_y)
    assert [result.dtype for result in results] == [dtype, *[torch.float32] * 6]
    assert_equal(results, expected)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_step_never_waits_for_the_gpu(fused_at_any_size):
    tensors, target = problem(100, 64, 500, device="cuda")
    optimizer = pathnet.FusedAdam(layer_of(tensors), penalty=0.01)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [optimizer.train_step(tensors[0], target) for _ in range(3)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses[2] < losses[0]


@pytest.mark.simulated
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("order", "k"), [("l1", 1), ("l2", 3)])
def test_the_cuda_librarys_host_code_launches_a_warp_for_each_neuron(order, k, dtype):
    def results(device):
        layer = layer_of(problem(1, 5, 17, k, dtype=dtype, device=device)[0], order)
        norm = layer.path_norm()
        found = [norm, *torch.autograd.grad(norm, layer.weights[:3])]
        return [t.detach().cpu() for t in (*found, *pathnet.prox_(layer, 0.01).weights)]

    with pathnet.use_backend("cuda"):
        results("cuda:1")  # with the first-use check
        with sim.counting() as counts, torch.cuda.stream(stream := torch.cuda.Stream(1)):
            found = results("cuda:1")
    torch.cuda.synchronize(1)
    torch.testing.assert_close(found, results("cpu"))
    own = [launch for launch in counts.launches if launch.blocks]
    prox = "prox_kernel" if order == "l1" else "prox_l2_kernel"
    assert [launch.name for launch in own] == ["masses_kernel", "subgradient_kernel", prox]
    assert {(each.device, each.stream, each.blocks) for each in own} == {(1, stream.cuda_stream, 3)}


@pytest.mark.parametrize("steps", [large(3000)])
def test_fit_learns_and_shrinks(steps):
    x, y, x_test, y_test = pathnet.data.load("digits")
    layer = pathnet.TwoLayerReLU(64, 2000, device="cuda")
    layer = pathnet.fit(layer, x, y, penalty=3e-3, steps=steps, seed=0).layer.cpu()
    assert layer.width < 1000
    assert ((layer(x_test)[:, 0] > 0.5) == y_test).float().mean() > 0.88
