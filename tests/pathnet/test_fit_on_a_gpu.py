"""What `fit` asks of a GPU, counted on the simulated one."""

import pytest
import torch

import pathnet
from tests import simulated_gpu as sim
from tests.pathnet.test_loaders import TASKS, loader_of

pytestmark = pytest.mark.simulated
QUIET = {"penalty": 1e-3, "progress": False, "seed": 0}


def counted(layer, *data, **options):
    """The second of two fits, since the first one checks the kernels."""
    pathnet.fit(layer, *data, **QUIET | options)
    with sim.counting() as counts:
        pathnet.fit(layer, *data, **QUIET | options)
    return counts


@pytest.mark.parametrize("k", [1, 3])
def test_the_default_replays_the_graph_of_a_plain_fused_step(k):
    layer, x = pathnet.TwoLayerReLU(8, 500, k, device="cuda"), torch.rand(400, 8)
    default, plain = (counted(layer, x, x[:, :k], steps=4, shrink=s) for s in (True, False))
    assert (default.captures, default.replays) == (plain.captures, plain.replays) == (1, 3)
    assert default.captured == plain.captured
    assert default.captured[-2:] == ["weight_backward_kernel", "neuron_backward_kernel"]


@pytest.mark.parametrize("loss", TASKS)
def test_a_step_on_a_loaders_batch_never_waits_for_the_gpu(loss):
    """Both fits make the same evaluations, which do wait."""
    k, y = TASKS[loss]
    layer = pathnet.TwoLayerReLU(8, 500, k, device="cuda")
    short, long = (
        counted(layer, loader_of(y), loss=loss, steps=steps, shrink=False, record=[steps])
        for steps in (4, 12)
    )
    assert long.replays - short.replays >= 7
    assert long.waits == short.waits


@pytest.mark.parametrize("shrink", [False, "drop"])
def test_a_fit_on_another_gpu_and_a_side_stream_follows_the_cpus(shrink):
    layer, x = pathnet.TwoLayerReLU(8, 300), torch.rand(400, 8)
    options = {"steps": 12, "shrink": shrink, "record": range(1, 13), **QUIET}
    expected = pathnet.fit(layer, x, x[:, 0], **options)
    with torch.cuda.stream(torch.cuda.Stream(1)), torch.cuda.device(0), sim.counting() as counts:
        found = pathnet.fit(layer.to("cuda:1"), x, x[:, 0], **options)
    torch.cuda.synchronize(1)
    assert {launch.device for launch in counts.launches} == {1}
    assert counts.replays == 11
    torch.testing.assert_close(found.history.loss, expected.history.loss, rtol=1e-4, atol=0)
