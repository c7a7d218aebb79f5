"""Plans: seeing them and forcing them."""

from unittest import mock

import pytest
import torch

import pathnet
from pathnet import TwoLayerReLU
from pathnet.kernels.contract import Request
from pathnet.kernels.cpu.backend import CpuKernels
from pathnet.kernels.planning import defaults


@pytest.mark.parametrize("with_norm", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "shape", [(2, 3, 4, 1), (100, 200, 2000, 1), (100, 200, 2000, 3), (9, 600, 500, 200)]
)
def test_the_plan_names_a_back_end_only_if_its_code_runs(shape, training, with_norm):
    layer, x = TwoLayerReLU(*shape[1:]), torch.randn(shape[:2])
    spy = mock.patch.object(CpuKernels, "call", autospec=True, side_effect=CpuKernels.call)
    with torch.set_grad_enabled(training), spy as calls:
        found = pathnet.plan_for(layer, x, return_path_norm=with_norm)
        layer(x, with_norm)
    ran = {call.args[1] for call in calls.call_args_list}
    assert found.backend == ("cpu" if ran else "reference")
    assert (found.route in ("mask", "dense")) == ("pathnet_forward" in ran)
    assert found.reason in str(found)


def test_a_route_can_be_forced_and_is_refused_where_it_cannot_serve():
    layer, x = TwoLayerReLU(3, 4, 2), torch.randn(5, 3)
    for route in ("dense", "products", "formula"):
        with pathnet.use_route(route):
            assert pathnet.plan_for(layer, x).route == route
    with pathnet.use_route("mask"), pytest.raises(RuntimeError, match="cannot serve 2 outputs"):
        layer(x)
    with pathnet.use_route("dense", "huge"), pytest.raises(RuntimeError, match="huge"):
        layer(x)
    with pytest.raises(ValueError, match="unknown route 'fast'"), pathnet.use_route("fast"):
        pass


@pytest.mark.parametrize(
    ("card", "n", "options", "route"),
    [
        ((8, 9), 8192, {}, "products"),
        ((8, 6), None, {}, "products"),
        ((12, 0), 8192, {}, "products"),
        ((8, 9), 100, {}, "mask"),
        ((8, 9), 8192, {"tf32": True}, "mask"),
        ((8, 9), 8192, {"dtype": torch.bfloat16}, "mask"),
        ((9, 0), 8192, {}, "mask"),
    ],
)
def test_the_default_follows_the_cards_rates(card, n, options, route):
    request = Request(torch.device("cuda", 0), torch.float32, (), n, 784, 10_000, 1, 1, (True,) * 5)
    with mock.patch.object(torch.cuda, "get_device_capability", return_value=card):
        assert defaults.route(request._replace(**options), CpuKernels().backend())[0] == route
