"""`tune`, and the cache of its choices."""

import collections
import contextlib
import copy
import functools
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pathnet
from pathnet import TwoLayerReLU
from pathnet.cli.main import main
from pathnet.kernels.contract import Request
from pathnet.kernels.cpu import sparse
from pathnet.kernels.cpu.route import CpuRoute
from pathnet.kernels.planning import plan, tuned
from pathnet.kernels.planning.overrides import forced
from pathnet.tuning import problem, timing, tuner
from tests.conftest import ROOT
from tests.oracle import assert_equal
from tests.routes import prefer


def tune(layer, x, *modes):
    return pathnet.tune(layer, x, modes=modes or ["training"], seconds=0.4, progress=False).trials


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


@pytest.mark.parametrize("bias", [0, -4], ids=["fresh", "sparse"])
def test_tuning_times_what_stands_behind_the_sparse_route_and_leaves_that_on(monkeypatch, bias):
    prefer(monkeypatch, "sparse")
    on_pairs, real = [], sparse.Pairs.forward
    monkeypatch.setattr(sparse.Pairs, "forward", lambda *a: on_pairs.append(True) or real(*a))
    layer, x = TwoLayerReLU(16, 200, 20), torch.randn(50, 16)
    layer.hidden_bias.data.fill_(bias)
    trials = tune(layer, x, "inference", "training", "step")
    assert {trial.route for trial in trials} == {"sparse"}
    assert {trial.verdict for trial in trials} <= {"kept", "slower", "no time left"}
    assert not on_pairs
    layer.hidden_bias.data.fill_(-4)
    layer(x)
    assert on_pairs
    assert "tune" in pathnet.plan_for(layer, x).reason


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
        lambda text: re.sub(r"\[[^]]*]", '["mask", "a tiling that is gone"]', text),
        lambda text: re.sub(r"\[[^]]*]", '["a route that is gone", null]', text),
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


def brief_race(race, contenders, device, budget, *rest, **options):
    return race(contenders, device, 0, *rest, **options)


@pytest.mark.simulated
def test_a_gpu_step_is_timed_as_a_replayed_graph(monkeypatch):
    from tests import simulated_gpu as sim

    timed, seconds = [], timing.seconds

    def counted(work, device, calls=1):
        with sim.counting() as counts:
            result = seconds(work, device, calls)
        timed.append((counts.captures, counts.replays - calls))
        return result

    monkeypatch.setattr(timing, "seconds", counted)
    monkeypatch.setattr(timing, "race", functools.partial(brief_race, timing.race))
    layer, x = TwoLayerReLU(16, 32, device="cuda"), torch.randn(8, 16, device="cuda")
    trials = pathnet.tune(layer, x, modes=["step"], seconds=100, progress=False).trials
    assert {trial.verdict for trial in trials} == {"kept", "slower"}
    assert {trial.route for trial in trials} == {"mask", "dense", "products"}
    assert set(timed) == {(0, 0)}
    assert "tune" in pathnet.plan_for(layer, x, step=True).reason


def test_the_output_scale_is_tuned_with_and_shares_the_choice():
    layer, x = TwoLayerReLU(8, 20, 3, output_scale=0.05), torch.randn(5, 8)
    assert "wrong" not in {trial.verdict for trial in tune(layer, x, "penalised", "step")}
    assert "tune" in pathnet.plan_for(TwoLayerReLU(8, 20, 3), x, return_path_norm=True).reason


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"modes": "step"}, ValueError, "modes is 'step'"),
        ({"modes": 3}, ValueError, "modes is 3"),
        ({"modes": [["step"]]}, ValueError, "modes is"),
        ({"seconds": "1"}, TypeError, "seconds"),
        ({"x": torch.full((2, 3), torch.nan)}, ValueError, "x holds inf or NaN"),
        ({"layer": torch.nn.Linear(3, 4)}, TypeError, "tune takes a TwoLayerReLU, not a Linear"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        pathnet.tune(**{"layer": TwoLayerReLU(3, 4), "x": torch.ones(2, 3)} | options)


def test_a_released_cache_of_format_1_still_decides():
    """Its entries are filed under this machine and these versions, and read as they were."""
    layer, x = TwoLayerReLU(8, 20), torch.randn(5, 8)
    device, versions, _ = tuned.key(problem.Problem(layer, x).request("inference"))
    content = json.loads((ROOT / "tests/fixtures/tuned-1.json").read_text())
    ((shapes,),) = (builds.values() for builds in content["machines"].values())
    tuned.path().write_text(json.dumps(content | {"machines": {device: {versions: shapes}}}))
    reopened()
    for asked, route in [
        ({}, "formula"),
        ({"return_path_norm": True}, "mask"),
        ({"step": True}, "mask"),
    ]:
        found = pathnet.plan_for(layer, x, **asked)
        assert (found.route, "`tune`" in found.reason) == (route, True)


def test_the_command(capsys):
    assert main(["tune", "--width", "50", "--in-features", "9", "--seconds", "0.2"]) == 0
    assert capsys.readouterr().out.count("kept") == 4
    assert json.loads(tuned.path().read_text())["format"] == 1
    flags = "--width 50 --in-features 2 --power 3 --dtype float64 --modes step --seconds 0.1"
    assert main(["tune", *flags.split()]) == 0
    assert "float64 on float64, step, power 3" in tuned.path().read_text()


def test_a_tiling_that_is_gone_leaves_steps_and_fits_as_they_were():
    layer, x, y = TwoLayerReLU(8, 20), torch.randn(5, 8), torch.randn(5, 1)

    def train():
        stepped = copy.deepcopy(layer)
        pathnet.FusedAdam(stepped, penalty=0.01).train_step(x, y)
        fitted = pathnet.fit(layer, x, y, penalty=0.01, steps=2, shrink=False, progress=False)
        return [*stepped.weights, *fitted.layer.weights]

    expected = train()
    tune(layer, x, "step")
    tuned.path().write_text(re.sub(r"\[[^]]*]", '["mask", "gone"]', tuned.path().read_text()))
    reopened()
    assert_equal(train(), expected)


def test_tunes_at_the_same_time_keep_each_others_choices(monkeypatch):
    """The lock is a file's, so threads meet it as processes do."""
    both_writing = threading.Barrier(2)

    def slow_disk(_):
        with contextlib.suppress(threading.BrokenBarrierError):
            both_writing.wait(0.3)

    monkeypatch.setattr(os, "fsync", slow_disk)
    entries = {("a GPU", "any versions", shape): ("mask", "default") for shape in "ab"}
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(tuner._keep, entries, entries.values()))
    assert tuned.read(tuned.path()) == entries


@pytest.fixture
def simulated(monkeypatch):
    """A clock on which only the tuner's calls take time, as `costs` says for each candidate."""
    state = types.SimpleNamespace(now=0.0, compiling=0.0, costs={}, calls=collections.Counter())
    clock = types.SimpleNamespace(monotonic=lambda: state.now, perf_counter=lambda: state.now)
    real = problem.Problem.work

    def work(*arguments, **options):
        call = real(*arguments, **options)

        def timed():
            entry = forced.choice.route, forced.choice.tiling
            compiles = entry[1] is not None and not state.calls[entry]
            state.now += state.costs.get(entry, 0.01) + state.compiling * compiles
            state.calls[entry] += 1
            return call()

        return timed

    monkeypatch.setattr(tuner, "time", clock)
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(problem.Problem, "work", work)
    return state


def winner(seconds):
    layer, x = TwoLayerReLU(8, 20), torch.randn(5, 8)
    trials = pathnet.tune(layer, x, modes=["penalised"], seconds=seconds, progress=False).trials
    (kept,) = (trial[1:3] for trial in trials if trial.verdict == "kept")
    return kept, [trial for trial in trials if trial.verdict == "no time left"]


def test_compiling_uses_none_of_the_time(simulated):
    simulated.compiling, simulated.costs = 4.0, {("dense", "large"): 0.008}
    assert winner(seconds=1) == (("dense", "large"), [])


def test_with_no_time_the_winner_is_still_timed_again_beside_a_rival(simulated):
    kept, untried = winner(seconds=1e-6)
    assert untried
    timed_again = [entry for entry, calls in simulated.calls.items() if calls >= 4]
    assert kept in timed_again
    assert len(timed_again) == 2


def test_a_hasty_tuning_does_not_undo_a_thorough_one(simulated):
    simulated.costs = {("dense", "large"): 0.008}
    assert winner(seconds=10)[0] == winner(seconds=1e-6)[0] == ("dense", "large")


@pytest.mark.parametrize(("triton", "version"), [(None, "unknown"), ("3.8.0", "3.8.0")])
def test_a_gpus_key_needs_no_distribution_named_triton(monkeypatch, triton, version):
    monkeypatch.delattr(importlib.metadata, "version")
    monkeypatch.setitem(sys.modules, "triton", triton and types.SimpleNamespace(__version__=triton))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a GPU")
    dtypes, wanted = (torch.float32,) * 4, (False,) * 5
    request = Request(torch.device("cuda", 0), torch.float32, dtypes, 100, 784, 9, 1, 0, wanted)
    tuned.entries_of_this_process[tuned.key(request)] = "mask", "default"
    assert tuned.key(request)[1].endswith(f", triton {version}")
    assert tuned.look_up(request) == ("mask", "default")
