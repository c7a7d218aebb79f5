"""Plans: seeing them, forcing them, and tuning them."""

import copy
import json
import subprocess
import sys
from unittest import mock

import pytest
import torch

import pathnet
from pathnet import TwoLayerReLU
from pathnet.cli.main import main
from pathnet.kernels import backends
from pathnet.kernels.contract import Request
from pathnet.kernels.cpu.backend import CpuKernels, CpuRoute
from pathnet.kernels.planning import defaults, plan, tuned
from tests.oracle import assert_equal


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


def test_rocm_is_told_the_truth(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(RuntimeError, match="ROCm"):
        backends.LOADERS["triton"]()


def tune(layer, x, *modes):
    return pathnet.tune(layer, x, modes=modes or ["training"], seconds=2, progress=False).trials


def test_tuning_works_on_copies_and_holds_in_a_new_process():
    layer, x = TwoLayerReLU(64, 300, 3), torch.randn(50, 64)
    before = copy.deepcopy(layer), x.clone(), torch.get_rng_state()
    pathnet.plan_for(layer, x)
    assert not tuned.path().exists()
    trials = tune(layer, x, "inference", "training", "penalised", "step")
    assert_equal([*layer.weights, x, torch.get_rng_state()], [*before[0].weights, *before[1:]])
    assert all(p.grad is None for p in layer.parameters())
    assert {trial.verdict for trial in trials} <= {"kept", "slower", "no time left"}
    kept = {trial.mode: trial[1:3] for trial in trials if trial.verdict == "kept"}
    for mode, options in [
        ("training", {}),
        ("penalised", {"return_path_norm": True}),
        ("step", {"step": True}),
    ]:
        found = pathnet.plan_for(layer, x[:40], **options)
        assert ((found.route, found.tiling), "tune" in found.reason) == (kept[mode], True)
    assert "tune" not in pathnet.plan_for(layer, x[:5]).reason
    script = f"import torch, pathnet as p; torch.set_num_threads({torch.get_num_threads()})\n"
    script += "print(p.plan_for(p.TwoLayerReLU(64, 300, 3), torch.ones(50, 64)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == str(
        pathnet.plan_for(layer, x)
    )


def test_a_wrong_candidate_is_never_kept(monkeypatch):
    monkeypatch.setattr(CpuRoute, "backward", lambda *arguments: None)
    trials = tune(TwoLayerReLU(64, 300), torch.randn(50, 64))
    assert {t.verdict for t in trials if t.tiling} - {"no time left"} == {"wrong"}
    assert [t.tiling for t in trials if t.verdict == "kept"] == [None]


def test_tuning_under_autocast():
    layer, x = TwoLayerReLU(64, 300), torch.randn(50, 64, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert "wrong" not in {trial.verdict for trial in tune(layer, x, "penalised", "step")}
        assert "tune" in pathnet.plan_for(layer, x, return_path_norm=True).reason
    assert "tune" not in pathnet.plan_for(layer, x, return_path_norm=True).reason


def reopened():
    tuned.entries_of_this_process.clear()
    tuned._stored.cache_clear()
    plan.forget()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-20],
        lambda text: "[1]",
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace("torch ", "torch 0"),
        lambda text: text.replace("[\n", '[\n"warp", [1]], "x": [\n'),
    ],
)
def test_a_damaged_or_stale_cache_is_harmless(damage):
    layer, x = TwoLayerReLU(8, 20), torch.randn(5, 8)
    tune(layer, x)
    tuned.path().write_text(damage(tuned.path().read_text()))
    reopened()
    assert "tune" not in pathnet.plan_for(layer, x).reason
    tune(layer, x)
    reopened()
    assert "tune" in pathnet.plan_for(layer, x).reason


def test_a_cache_that_cannot_be_written_serves_this_process(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PATHNET_CACHE", str(tmp_path / "file" / "cache"))
    layer, x = TwoLayerReLU(8, 20), torch.randn(5, 8)
    with pytest.warns(UserWarning, match="only in this process"):
        tune(layer, x)
    assert "tune" in pathnet.plan_for(layer, x).reason


def test_a_shipped_table_holds_for_any_versions(tmp_path, monkeypatch):
    layer, x = TwoLayerReLU(8, 20), torch.randn(5, 8)
    tune(layer, x)
    (tmp_path / "card.json").write_text(tuned.path().read_text().replace("torch ", "torch 0"))
    tuned.path().unlink()
    monkeypatch.setattr(tuned, "SHIPPED", tmp_path)
    reopened()
    assert "tune" in pathnet.plan_for(layer, x).reason


def test_the_command(capsys):
    assert main(["tune", "--width", "50", "--in-features", "9", "--seconds", "1"]) == 0
    assert capsys.readouterr().out.count("kept") == 4
    assert json.loads(tuned.path().read_text())["format"] == 1
