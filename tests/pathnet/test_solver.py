"""The default `fit` as a solver, and its native loop."""

import copy

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import pathnet
from benchmarks import problems, solver
from pathnet import TwoLayerReLU
from pathnet.training import stepping
from pathnet.training.width.solver import WORKING_WIDTH
from tests.oracle import assert_equal, threads
from tests.pathnet.test_fit import X, Y, fit, objective

CLASSES = pathnet.data.load("digits", classes=10).y_train
TASKS = {
    "squared": (3, X[:, 20:23], "squared"),
    "truncated": (1, 3 * Y, pathnet.TruncatedSquared(1.5)),
    "logistic": (1, Y, "logistic"),
    "hinge": (1, 2 * Y - 1, pathnet.Hinge(0.5)),
    "classes": (10, CLASSES, "cross_entropy"),
    "probabilities": (20, X[:, 20:40].softmax(1), "cross_entropy"),
}
RECIPES = [
    {},
    {"shrink": False, "allowance": 100.0, "weight_decay": 0.1, "batch_size": 33},
    {"method": "sgd", "momentum": 0.9, "schedule": lambda step: 1 / (1 + step), "batch_size": None},
]


@pytest.mark.parametrize("task", TASKS)
def test_the_native_loop_matches_single_steps(build, task, monkeypatch):
    k, y, loss = TASKS[task]
    layer = TwoLayerReLU(64, 70, k, output_bias=True, bias_scale=0.1, norm="l2" if k == 3 else "l1")
    options = {"layer": layer, "y": y, "loss": loss, "steps": 4, "sample_weight": X[:, 30] + 0.1}
    with threads(3):
        with monkeypatch.context() as patch:
            patch.setattr(stepping.Stepper, "_step", None)
            native = [fit(**options, **recipe) for recipe in RECIPES]
        monkeypatch.setattr(stepping.Stepper, "_native_steps", lambda *_: None)
        for found, recipe in zip(native, RECIPES, strict=True):
            expected = fit(**options, **recipe)
            assert_close(found.layer(X), expected.layer(X), rtol=1e-4, atol=1e-4)
            assert found.history.loss == pytest.approx(expected.history.loss, rel=1e-5)


def test_the_bits_do_not_depend_on_where_a_run_of_steps_ends(monkeypatch, tmp_path):
    expected = fit(steps=600).layer.weights
    monkeypatch.setattr(stepping.Stepper, "most_steps", lambda _: 7)
    saving = {"steps": 600, "checkpoint": tmp_path / "run", "resume": True}
    fit(**saving, callback=lambda result: result.steps == 250)
    assert_equal(fit(**saving).layer.weights, expected)


def test_sgd_with_full_batches_and_a_constant_rate_is_gradient_descent():
    layer, rates = (
        TwoLayerReLU(64, 20),
        {"hidden_weight": 0.01, "hidden_bias": 0.0, "output_weight": 0.02},
    )
    optimizer = pathnet.FusedSGD(copy.deepcopy(layer), rates, 1e-3)
    for _ in range(10):
        optimizer.train_step(X, Y)
    options = {"method": "sgd", "batch_size": None, "schedule": "constant", "shrink": False}
    assert_close(
        fit(layer, lr=rates, penalty=1e-3, steps=10, **options).layer.weights,
        optimizer.layer.weights,
    )


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8"])
def test_a_memory_map_is_read_in_place(tmp_path, dtype, monkeypatch):
    monkeypatch.setattr(pathnet.training.data.batches, "CHUNK_ELEMENTS", 20_000)
    x = (16 * X).repeat(20, 1)
    x.numpy().astype(dtype).tofile(tmp_path / "x")
    mapped, options = (
        np.memmap(tmp_path / "x", dtype, "r", shape=x.shape),
        {"y": Y.repeat(20), "steps": 60},
    )
    with torch.profiler.profile(profile_memory=True) as profiler:
        result = fit(x=mapped, checkpoint=tmp_path / "run", **options)
    assert max(event.self_cpu_memory_usage for event in profiler.events()) < x.nbytes / 3
    assert_equal(result.layer.weights, fit(x=x, **options).layer.weights)


@pytest.mark.parametrize(
    "make",
    [problems.offset_inputs, problems.short_run, problems.large_inputs, problems.small_target],
)
def test_it_beats_plain_adam_and_stays_near_a_narrow_start(make):
    problem, cpu = make(), torch.device("cpu")
    problem.options["steps"] = min(1000, problem.options["steps"])
    wide, narrow, plain = (
        solver.solve(problem, *run, 0, cpu)[0] for run in ((512, True), (128, True), (512, False))
    )
    assert wide <= plain
    assert wide <= 1.1 * narrow  # widening early costs up to 8% where no more neurons are needed


def test_one_neuron_comes_back_as_few():
    x = 2 * torch.rand(1000, 10) - 1
    layer = fit(TwoLayerReLU(10, 1000), x, x[:, 0].relu(), penalty=1e-3, steps=3000).layer
    assert layer.width <= 8
    assert (layer(x)[:, 0] - x[:, 0].relu()).square().mean() < 1e-3


def test_the_width_grows_where_the_task_needs_it():
    x, y, penalty, options, _ = problems.waves()
    widths = fit(
        TwoLayerReLU(2, 1000), x, y, penalty=penalty, record="log", **options
    ).history.width
    assert widths[0] <= 128 < max(widths) <= 1000


def test_a_trained_layer_is_not_thrown_away():
    trained = fit(TwoLayerReLU(64, 300), steps=1000, shrink=False).layer
    assert objective(fit(trained, steps=20, lr=1e-5).layer) < 1.02 * objective(trained)


def test_a_fresh_layer_starts_narrow():
    torch.manual_seed(0)
    x, y, penalty, *_ = problems.small_rate()
    for seed in range(3):
        layer = TwoLayerReLU(x.shape[1], 2048, generator=torch.Generator().manual_seed(seed))
        assert fit(layer, x=x, y=y, penalty=penalty, steps=1).layer.width <= WORKING_WIDTH


def test_the_l2_norm_goes_through_shrinking_and_checkpoints(tmp_path):
    result = fit(
        TwoLayerReLU(64, 300, norm="l2"), penalty=0.02, steps=1000, checkpoint=tmp_path / "run"
    )
    loaded = pathnet.load_layer(tmp_path / "run")
    assert (loaded.norm, loaded.width < 128) == ("l2", True)
    assert pathnet.neuron_masses(loaded).sum().item() == pytest.approx(
        result.history.norm[-1], rel=1e-5
    )
    as_l1 = TwoLayerReLU.from_weights(*loaded.weights)
    assert pathnet.certify_classifier(loaded, X, Y) == pathnet.certify_classifier(as_l1, X, Y)
    assert pathnet.prune(loaded, 0.5).width == pathnet.prune(as_l1, 0.5).width


def test_random_biases_let_frozen_features_fit_a_wave():
    x = torch.linspace(-1, 1, 200)[:, None].double()

    def error(**options):
        layer = TwoLayerReLU(1, 200, generator=torch.Generator().manual_seed(0), **options).double()
        features, y = (
            torch.nn.functional.linear(x, *layer.weights[:2]).relu().detach(),
            (6 * x).sin(),
        )
        return (
            (features @ torch.linalg.lstsq(features, y, driver="gelsd").solution - y)
            .square()
            .mean()
        )

    state = torch.get_rng_state()
    assert error(bias_scale=1.0) < 1e-3 < 0.3 < error()
    assert torch.equal(torch.get_rng_state(), state)
