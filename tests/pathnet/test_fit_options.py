"""`output_scale`, `betas`, step 0 in the history, the modes, and errors that name the argument."""

import copy
import math
import shutil
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import pathnet
from pathnet import TwoLayerReLU
from pathnet.training.checkpoints import checkpoint
from pathnet.training.history import Event
from tests.oracle import assert_equal, eager
from tests.pathnet.test_fit import FIXTURES, X, Y, fit, objective

pytestmark = pytest.mark.filterwarnings("ignore:fit set this layer's weights aside")


def folded(layer):
    return TwoLayerReLU.from_weights(*layer.function_weights.map(lambda w: w.detach().clone()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("loss", ["squared", F.smooth_l1_loss])
@pytest.mark.parametrize(
    ("options", "peer"),
    [
        ({"betas": (0.8, 0.9), "weight_decay": 0.1}, torch.optim.AdamW),
        ({"momentum": 0.9, "weight_decay": 0.1}, torch.optim.SGD),
    ],
)
def test_a_scaled_layer_trains_as_in_a_plain_loop(dtype, loss, options, peer):
    layer = TwoLayerReLU(64, 30, output_bias=True, output_scale=0.3, dtype=dtype)
    x, y, expected = X[:80].to(dtype), Y[:80, None].to(dtype), copy.deepcopy(layer)
    optimizer = peer(expected.parameters(), 0.01, **options)
    function = F.mse_loss if loss == "squared" else loss
    for _ in range(10):
        optimizer.zero_grad()
        output, norm = eager(x, *expected.function_weights)
        (function(output, y) + 0.01 * norm).backward()
        optimizer.step()
    options = options | {"method": "sgd" if peer is torch.optim.SGD else "adam", "loss": loss}
    result = fit(
        layer, x, y, penalty=0.01, lr=0.01, steps=10, schedule="constant", shrink=False, **options
    )
    assert_close(result.layer(x), expected(x), rtol=1e-4, atol=1e-4)
    assert result.history.norm[-1] == pytest.approx(expected.path_norm().item(), rel=1e-4)


@pytest.mark.parametrize("scale", [1.0, 0.3])
def test_the_proximal_method_is_proximal_sgd(scale):
    layer = TwoLayerReLU(64, 30, output_bias=True, output_scale=scale)
    optimizer = pathnet.ProximalSGD(expected := copy.deepcopy(layer), lr=0.02, penalty=0.1)
    for _ in range(10):
        optimizer.zero_grad()
        F.mse_loss(expected(X)[:, 0], Y).backward()
        optimizer.step()
    options = {"method": "proximal", "schedule": "constant", "batch_size": None, "shrink": False}
    assert_close(
        fit(layer, lr=0.02, penalty=0.1, steps=10, **options).layer.weights, expected.weights
    )


def test_the_solver_depends_only_on_the_function():
    layer = TwoLayerReLU(64, 60, output_scale=1 / 60)
    scaled, plain = (fit(start, validation=(X, Y)) for start in (layer, folded(layer)))
    assert scaled.layer.output_scale == 1 / 60
    assert_close(scaled.layer(X, True), plain.layer(X, True))
    assert scaled.history.norm == plain.history.norm


@pytest.mark.parametrize("scale", [0.05, 20.0])
def test_dropping_costs_a_scaled_layer_nothing(scale):
    layer = TwoLayerReLU(64, 200, output_scale=scale, init_scale=min(1, 1 / scale))
    options = {"penalty": 0.02, "lr": 0.01 / max(1, scale) ** 0.5, "steps": 600}
    dropped, whole = (fit(layer, shrink=mode, **options).layer for mode in ("drop", False))
    assert dropped.width < 150
    assert objective(dropped, penalty=0.02) < 1.02 * objective(whole, penalty=0.02)


@pytest.mark.parametrize("mode", [False, True])
@pytest.mark.parametrize(("scale", "betas"), [(0.3, (0.9, 0.999)), (1.0, (0.8, 0.9))])
def test_a_scale_and_betas_need_format_4(tmp_path, monkeypatch, mode, scale, betas):
    layer, options = TwoLayerReLU(64, 16, output_scale=scale), {"shrink": mode, "betas": betas}
    saving = {"checkpoint": tmp_path / "run", "resume": True}
    fit(layer, callback=lambda _: True, **options, **saving)
    with pytest.raises(ValueError, match=r"its (output_scale|betas) is"):
        fit(TwoLayerReLU(64, 16), shrink=mode, **saving)
    result, loaded = fit(layer, **options, **saving), pathnet.load_layer(tmp_path / "run")
    assert_equal(result.layer.weights, fit(layer, **options).layer.weights)
    assert_equal(loaded.weights, result.layer.weights)
    assert loaded.output_scale == scale
    monkeypatch.setattr(checkpoint, "FORMATS", ("1", "2", "3"))
    with pytest.raises(ValueError, match="upgrade pathnet"):
        pathnet.load_layer(tmp_path / "run")


@pytest.mark.parametrize(
    ("name", "built", "options"),
    [
        ("format_1_0.3", {}, {}),
        ("format_3", {"power": 2}, {}),
        ("format_4", {"output_scale": 0.25}, {"betas": (0.9, 0.98)}),
    ],
)
def test_stored_runs_open_and_resume(tmp_path, name, built, options):
    """Each file is `fit(TwoLayerReLU(64, 4, **built), **options)`, stopped at step 100."""
    path = shutil.copy(FIXTURES / f"{name}.safetensors", tmp_path / "run")
    before, run = pathnet.load_layer(path), checkpoint.record(tmp_path / "run")
    assert before.path_norm().item() == pytest.approx(run["history"]["norm"][-1])
    result = fit(TwoLayerReLU(64, 4, **built), checkpoint=path, resume=True, **options)
    assert result.history.step == [50, 100, 150, 200]
    assert objective(result.layer) < objective(before)
    assert checkpoint.record(tmp_path / "run")["policy"].keys() == run["policy"].keys()


@pytest.mark.parametrize("form", ["table", "loader"])
def test_step_0_shows_the_layer_before_training(tmp_path, form):
    layer, seen = TwoLayerReLU(64, 20), []
    options = {"layer": layer, "shrink": False, "steps": 20, "validation": (X[:9], Y[:9])}
    rows = len(X)
    if form == "loader":
        rows = 1024
        options |= {"x": DataLoader(TensorDataset(X, Y), 128), "y": None}
    usual = fit(**options)
    options |= {"record": [0, 10], "checkpoint": tmp_path / "run", "resume": True}
    assert fit(**options, callback=lambda r: seen.append(r.layer(X)) or True).steps == 0
    result = fit(**options)
    assert_equal(seen[0], layer(X))
    assert_equal(result.layer.weights, usual.layer.weights)
    history, errors = result.history, (layer(X)[:, 0] - Y).square().detach().numpy()
    assert history.step == [0, 10, 20]
    assert [history.loss[0], history.validation_loss[0], history.norm[0]] == pytest.approx(
        [errors[:rows].mean(), errors[:9].mean(), layer.path_norm().item()], rel=1e-5
    )


@pytest.mark.parametrize(
    ("options", "mode", "replaced"),
    [
        ({}, "solver", True),
        ({"penalty": 0}, "solver", False),
        ({"shrink": "drop"}, "drop", False),
        ({"method": "sgd"}, "drop", False),
        ({"shrink": False}, "full width", False),
    ],
)
def test_the_result_says_what_was_trained(options, mode, replaced):
    result = fit(steps=5, **options)
    assert (result.mode, result.neurons_replaced) == (mode, replaced)
    assert f"mode: {mode}" in repr(result)
    assert ("neurons were replaced" in repr(result)) == replaced


@pytest.mark.parametrize(
    ("kinds", "replaced"),
    [
        (["restart", "undoing", "fallback"], False),
        (["restart", "fallback", "growth"], False),
        (["restart", "fallback", "undoing"], True),
        (["restart", "start kept"], False),
        (["fallback", "constant"], True),
    ],
)
def test_after_a_fallback_the_neurons_are_the_given_ones(kinds, replaced):
    events = tuple(Event(0, kind, "") for kind in kinds)
    result = pathnet.FitResult(TwoLayerReLU(1, 1), pathnet.History(), 1, events=events)
    assert result.neurons_replaced == replaced


def test_unusual_forms_of_an_argument_are_taken(tmp_path):
    usual = fit(shrink=False, steps=4, record=2)
    odd = fit(
        shrink=np.False_,
        steps=np.int64(4),
        record=torch.tensor(2),
        callback=False,
        checkpoint=tmp_path / "run",
    )
    assert_equal(odd.layer.weights, usual.layer.weights)
    assert odd.history.step == [2, 4]


def test_the_proximal_method_trains_a_bfloat16_layer_in_float32():
    layer, options = TwoLayerReLU(64, 30).bfloat16(), {"method": "proximal", "lr": 0.03}
    rounded, exact = fit(layer, **options), fit(copy.deepcopy(layer).float(), **options)
    assert rounded.layer.hidden_weight.dtype == layer.hidden_weight.dtype == torch.bfloat16
    assert_equal(rounded.layer.weights, exact.layer.bfloat16().weights)


@pytest.mark.parametrize("name", ["hidden_weight", "hidden_bias", "output_weight"])
def test_with_a_frozen_parameter_the_default_only_drops(name, tmp_path):
    layer = TwoLayerReLU(64, 20)
    getattr(layer, name).requires_grad_(False)
    default = fit(layer, checkpoint=tmp_path / "run")
    assert default.mode == "drop"
    assert_equal(default.layer.weights, fit(layer, shrink="drop").layer.weights)
    assert_equal(getattr(fit(layer, shrink=False).layer, name), getattr(layer, name))
    with pytest.raises(ValueError, match="its list of frozen parameters is"):
        fit(TwoLayerReLU(64, 20), checkpoint=tmp_path / "run", resume=True)


@pytest.mark.parametrize("form", ["table", "loader"])
def test_a_target_that_is_reshaped_for_a_users_loss_warns_once(form):
    def warned(y):
        data = {"y": y}
        if form == "loader":
            data = {"x": DataLoader(TensorDataset(X, y), 700), "y": None}
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            fit(loss=lambda f, target: (f - target).square().mean(), steps=5, shrink=False, **data)
        return [(each.filename, "reshaped" in str(each.message)) for each in said]

    assert warned(Y) == [(fit.__code__.co_filename, True)]
    assert warned(Y[:, None]) == []


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"steps": 1e4}, TypeError, "steps must be an integer, got 10000.0"),
        ({"batch_size": 0.5}, TypeError, "batch_size must be an integer, got 0.5"),
        ({"seed": "a"}, TypeError, "seed must be an integer, got 'a'"),
        ({"weight_decay": {"hidden_weight": 1}}, TypeError, "weight_decay must be a number"),
        ({"penalty": None}, TypeError, "penalty must be a number, got None"),
        ({"lr": {"hidden_weight": None}}, TypeError, r"lr\['hidden_weight'\] must be a number"),
        ({"lr": {"hidden_weight": 1}}, ValueError, "lr has rates for"),
        ({"lr": {"hidden_weight": -1}}, ValueError, r"lr\['hidden_weight'\] is -1"),
        ({"lr": {}}, ValueError, "lr is {}"),
        ({"lr": math.nan}, ValueError, "lr"),
        ({"shrink": np.ones(2)}, ValueError, "shrink is array"),
        ({"schedule": np.ones(2)}, ValueError, "schedule is array"),
        ({"record": np.array(0)}, ValueError, "record is 0"),
        ({"validation": {"x": X, "y": Y}}, TypeError, "validation must be a pair"),
        ({"validation": (X, None)}, TypeError, "validation must be a pair"),
        ({"validation": (X, Y, -Y)}, ValueError, "validation sample_weight has the negative"),
        ({"x": X.to_sparse()}, TypeError, "x is complex or sparse"),
        ({"x": DataLoader([{"x": 1}]), "y": None}, ValueError, "but yields a dict"),
        ({"checkpoint": f"{__file__}/run"}, OSError, "checkpoint's folder .* cannot be created"),
        ({"betas": 0.9}, TypeError, "betas must be a pair"),
        ({"betas": (0.9, 1)}, ValueError, "betas is"),
        ({"betas": (0.5, 0.5), "method": "sgd"}, ValueError, 'betas=.* needs method="adam"'),
        ({"schedule": lambda step: None}, TypeError, r"schedule\(0\) must be a number"),
        ({"validation": X}, TypeError, "validation must be a pair"),
        ({"callback": 3}, TypeError, "callback must be a function"),
        ({"checkpoint": 3}, TypeError, "checkpoint must be a file's path"),
        ({"x": 1e30 * X}, ValueError, "x has values up to"),
        ({"layer": TwoLayerReLU(64, 4).bfloat16()}, TypeError, "keep the layer in float32"),
    ],
)
def test_an_error_names_the_argument(options, kind, message):
    with pytest.raises(kind, match=message):
        fit(**options)
