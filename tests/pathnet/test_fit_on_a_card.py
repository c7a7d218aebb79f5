"""What `fit`'s steps ask of a GPU. The launches are listed, and none is compiled or run."""

from unittest import mock

import pytest

pytest.importorskip("triton")

import pathnet
from benchmarks.counts import Work, graph_nodes, launching_nothing
from pathnet.optim import graph
from pathnet.training.stepping import Stepper
from tests.pathnet.test_loaders import TASKS, loader_of


@pytest.mark.parametrize("k", [1, 3])
def test_the_default_replays_the_graph_of_a_plain_fused_step(k):
    default = graph_nodes(k)
    assert default == graph_nodes(k, shrink=False)
    assert default[-2:] == ["weight_backward_kernel", "neuron_backward_kernel"]
    assert len(default) <= 14


@pytest.mark.parametrize("loss", TASKS)
def test_a_step_on_a_loaders_batch_reads_nothing_back(loss):
    (k, y), work = TASKS[loss], Work()
    layer = pathnet.TwoLayerReLU(8, 500, k)
    with (
        launching_nothing(),
        mock.patch.object(graph, "can_replay", return_value=False),
        mock.patch.object(Stepper, "advance", work.watching(Stepper.advance)),
    ):
        pathnet.fit(layer, loader_of(y), loss=loss, penalty=1e-3, steps=4, progress=False)
    assert work.names.count("open_step_kernel") == 4
    assert work.waits == []
