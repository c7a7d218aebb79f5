"""Plans: seeing them and forcing them."""

from unittest import mock

import pytest
import torch

import pathnet
from pathnet import TwoLayerReLU
from pathnet.kernels.cpu.backend import CpuKernels
from pathnet.kernels.planning import plan, tuned
from pathnet.kernels.planning.overrides import Choice
from tests.routes import ZEN_4, planning_for, request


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


@pytest.mark.parametrize("asked", [{"activity": True}, {"dropout": 0.5}])
@pytest.mark.parametrize(("route", "k"), [("mask", 1), ("dense", 3)])
def test_a_route_without_dropout_or_activity_is_refused(route, k, asked):
    weights, x = TwoLayerReLU(3, 4, k).weights, torch.randn(5, 3)
    with pathnet.use_route(route), pytest.raises(RuntimeError, match=f"with {next(iter(asked))}"):
        pathnet.functional.evaluate(x, weights, 0, **asked)


@pytest.mark.parametrize(
    ("options", "measured", "expected"),
    [
        ({}, ("formula", None), ("sparse", "default", "dense")),
        ({}, ("dense", "small"), ("sparse", "small", "dense")),
        ({}, ("products", None), ("sparse", "products", "products")),
        ({"k": 300}, ("products", None), ("sparse", "default", "products")),
        ({"order": 0, "dropout": 0.1}, ("dense", "small"), ("sparse", "default", "products")),
    ],
)
def test_tuning_chooses_only_what_stands_behind_the_sparse_route(options, measured, expected):
    with planning_for(ZEN_4):
        tuned.entries_of_this_process[tuned.key(request(**options))] = measured
        found = plan.make(request(**options), Choice())
    assert (found.route, found.tiling, found.tiles.behind) == expected


@pytest.mark.parametrize(
    ("options", "forced", "measured", "expected"),
    [
        ({}, Choice(), None, ("dense", "default", True)),
        ({"k": 1, "m": 2}, Choice(), None, ("mask", "default", True)),
        ({}, Choice(), ("dense", "large"), ("dense", "large", True)),
        ({}, Choice(), ("products", None), ("dense", "default", True)),
        ({}, Choice("cpu"), None, ("dense", "default", True)),
        ({}, Choice(route="products"), None, ("products", None, False)),
        ({}, Choice("reference"), None, ("products", None, False)),
        ({"k": 300}, Choice(), None, ("sparse", "default", False)),
        ({"dtype": torch.bfloat16}, Choice("cpu"), None, ("dense", "default", False)),
    ],
)
def test_the_native_loop_is_planned(options, forced, measured, expected):
    asked = request(rule="adam", looped=True, **options)
    with planning_for(ZEN_4):
        if measured:
            tuned.entries_of_this_process[tuned.key(asked)] = measured
        found = plan.make(asked, forced)
    assert (found.route, found.tiling, found.request.looped) == expected


def test_a_forced_back_end_says_when_it_has_no_kernels_for_a_call():
    with pathnet.use_backend("cpu"):
        found = pathnet.plan_for(TwoLayerReLU(300, 4).double(), torch.ones(2, 300).double())
    assert (found.backend, "has no fused kernels" in found.reason) == ("reference", True)


def test_the_profiler_names_each_kernel_call():
    layer, x = TwoLayerReLU(8, 20), torch.randn(16, 8)

    def names(call):
        with torch.profiler.profile() as profiler:
            call()
        return {e.name.removeprefix("pathnet::") for e in profiler.events() if "pathnet" in e.name}

    with pathnet.use_backend("cpu"):
        assert names(torch.no_grad()(lambda: layer(x))) == {"layer"}
        assert names(lambda: layer(x).sum().backward()) == {"layer", "layer_backward"}
        assert names(lambda: layer.path_norm().backward()) == {"path_norm", "path_norm_backward"}
        assert names(lambda: pathnet.FusedAdam(layer).train_step(x, x[:, 0])) == {"layer", "step"}
        assert names(lambda: pathnet.prox_(layer, 0.1)) == {"prox"}
        options = {"penalty": 0.1, "steps": 2, "shrink": False, "progress": False}
        assert "steps" in names(lambda: pathnet.fit(layer, x, x[:, 0], **options))
