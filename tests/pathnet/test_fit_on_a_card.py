"""What `fit`'s steps ask of a GPU. The launches are listed, and none is compiled or run."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

import pathnet
from benchmarks import absent_card
from pathnet.kernels.triton import launch
from pathnet.optim import graph
from pathnet.training.stepping import Stepper
from tests.pathnet.test_loaders import TASKS, X, loader_of


class Work(TorchDispatchMode):
    """Lists PyTorch's operations, but for views and allocations, and Triton's launches."""

    def __init__(self):
        super().__init__()
        self.names, self.waits = [], []
        self._launches = mock.patch.object(
            launch.Kernel,
            "__call__",
            lambda kernel, *_, **__: self.names.append(kernel.jit.__name__),
        )

    def watching(self, function):
        def watched(*arguments):
            with self, self._launches:
                return function(*arguments)

        return watched

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        name = function.overloadpacket.__name__
        if not function.is_view and "empty" not in name:
            self.names.append(name)
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags):
            self.waits.append(name)
        return function(*arguments, **keywords or {})


def fit(k, *data, **options):
    with mock.patch.object(launch.Kernel, "__call__"):
        layer = pathnet.TwoLayerReLU(8, 500, k)
        pathnet.fit(layer, *data, penalty=1e-3, steps=4, progress=False, **options)


@pytest.mark.parametrize("k", [1, 3])
def test_the_default_replays_the_graph_of_a_plain_fused_step(k):
    def nodes(shrink):
        work = Work()
        with absent_card.as_if_on_an_h100(computes=False) as card:
            capture = graph.capture
            with mock.patch.object(graph, "capture", work.watching(capture)):
                fit(k, X, X[:, :k], shrink=shrink)
        assert card.captures == 1
        return work.names

    default = nodes(True)
    assert default == nodes(False)
    assert default[-2:] == ["weight_backward_kernel", "neuron_backward_kernel"]
    assert len(default) <= 14


@pytest.mark.parametrize("loss", TASKS)
def test_a_step_on_a_loaders_batch_reads_nothing_back(loss):
    (k, y), work = TASKS[loss], Work()
    with (
        absent_card.as_if_on_an_h100(computes=False),
        mock.patch.object(graph, "can_replay", return_value=False),
        mock.patch.object(Stepper, "advance", work.watching(Stepper.advance)),
    ):
        fit(k, loader_of(y), loss=loss)
    assert work.names.count("open_step_kernel") == 4
    assert work.waits == []
