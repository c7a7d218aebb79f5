"""What only a real GPU can show."""

import copy

import pytest
import torch

import pathnet
from tests.kernels.test_cpu import assert_serves_more_than_two_to_the_31_activations
from tests.oracle import DTYPES, assert_equal, assert_matches_eager, fused, layer_of, problem, run

pytestmark = pytest.mark.gpu


def test_triton_is_the_default():
    assert pathnet.backend_for(torch.zeros(1, 3, device="cuda")) == "triton"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape", [(100, 784, 10_000, 1), (8192, 784, 4096, 1), (500, 784, 10_000, 10)]
)
def test_the_papers_sizes(shape, dtype):
    assert_matches_eager(*problem(*shape, dtype=dtype, device="cuda"))


@pytest.mark.parametrize("k", [1, 2])
def test_more_than_two_to_the_31_activations(k):
    assert_serves_more_than_two_to_the_31_activations("cuda", k)


def test_a_side_stream(device):
    if device != "cuda":
        pytest.skip("streams are CUDA's")
    tensors, grad_y = problem(100, 64, 500, device="cuda")
    expected = [*run(fused, tensors, grad_y), layer_of(tensors).path_norm()]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = [torch.zeros_like(tensor) for tensor in tensors]
        torch.cuda._sleep(10**8)  # a launch on the default stream would read the zeros
        torch._foreach_copy_(late, tensors)
        results = [*run(fused, late, grad_y), layer_of(late).path_norm()]
    torch.cuda.synchronize()
    assert_equal(results, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("backend", ["triton", "cuda"])
def test_a_second_gpu(backend):
    tensors, grad_y = problem(50, 33, 70, device="cuda:1")
    with pathnet.use_backend(backend):
        assert_matches_eager(tensors, grad_y)
        assert pathnet.prox_(layer_of(tensors), 0.01).path_norm() < fused(*tensors)[1]
    assert torch.cuda.current_device() == 0


def test_graph_capture():
    tensors, grad_y = problem(100, 64, 500, device="cuda")
    run(fused, tensors, grad_y)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run(fused, tensors, grad_y)
    tensors[0].mul_(2)
    graph.replay()
    assert_equal(captured, run(fused, tensors, grad_y))


@pytest.mark.parametrize("k", [1, 10])
def test_a_replayed_step_follows_the_batch_and_the_learning_rate(k):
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


def test_a_step_never_synchronises():
    tensors, target = problem(100, 64, 500, device="cuda")
    optimizer = pathnet.FusedAdam(layer_of(tensors), penalty=0.01)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [optimizer.train_step(tensors[0], target) for _ in range(3)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses[2] < losses[0]


def test_fit_learns_and_shrinks():
    x, y, x_test, y_test = pathnet.data.load("digits")
    layer = pathnet.TwoLayerReLU(64, 2000, device="cuda")
    layer = pathnet.fit(layer, x, y, penalty=3e-3, steps=3000, seed=0).layer.cpu()
    assert layer.width < 1000
    assert ((layer(x_test)[:, 0] > 0.5) == y_test).float().mean() > 0.88
