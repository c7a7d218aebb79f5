"""The training loop: the paper's recipe, shrinking, checkpoints and bad input."""

import copy
import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import pathnet
from pathnet.kernels.contract import Weights
from pathnet.optim.losses import Squared
from pathnet.optim.penalty import Penalty
from pathnet.training.checkpoints import checkpoint
from pathnet.training.data.batches import Samples
from pathnet.training.width import growth, shrink
from pathnet.training.width.neurons import Neurons
from pathnet.training.width.objective import Objective
from pathnet.training.width.step_size import Preconditioner
from tests.oracle import assert_equal, eager

X, Y, X_TEST, Y_TEST = pathnet.data.load("digits")
FIXTURES = Path(__file__).parents[1] / "fixtures"
PENALTY = pathnet.experiment_penalty(0.1, *X.shape)


def fit(layer=None, x=X, y=Y, **options):
    torch.manual_seed(1)
    options = {"penalty": PENALTY, "steps": 200, "seed": 0, "progress": False, **options}
    return pathnet.fit(layer or pathnet.TwoLayerReLU(64, 60), x, y, **options)


def objective(layer, x=X, penalty=PENALTY):
    y, norm = layer(x, return_path_norm=True)
    return (F.mse_loss(y[:, 0], Y) + penalty * norm).item()


def test_without_shrinking_it_is_the_papers_recipe():
    layer = pathnet.TwoLayerReLU(64, 30, dtype=torch.float64)
    untouched, expected = copy.deepcopy(layer), copy.deepcopy(layer)
    result = fit(layer, X[:80], Y[:80], steps=100, shrink=False)
    optimizer = torch.optim.Adam(expected.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [70, 90], 0.1)
    for _ in range(100):
        optimizer.zero_grad()
        y, norm = eager(X[:80].double(), *expected.weights)
        (F.mse_loss(y[:, 0], Y[:80].double()) + PENALTY * norm).backward()
        optimizer.step()
        schedule.step()
    assert_close(result.layer.weights, expected.weights)
    assert_equal(layer.weights, untouched.weights)
    assert (result.history.step, result.history.width) == ([50, 100], [30, 30])


def test_a_seed_fixes_the_result_for_any_form_of_the_data():
    expected = fit().layer.weights
    columns = np.asfortranarray(X.double().numpy())
    assert_equal(fit(x=columns, y=Y.bool().numpy()[:, None]).layer.weights, expected)
    assert not torch.equal(fit(seed=1).layer.hidden_bias[:5], expected.hidden_bias[:5])


@pytest.mark.parametrize("loss", ["truncated_squared", "logistic", "hinge", F.smooth_l1_loss])
def test_each_loss_learns(loss):
    layer = fit(y=2 * Y - 1, loss=loss, steps=500).layer
    assert ((layer(X_TEST)[:, 0] > 0) == Y_TEST).float().mean() > 0.85


def test_ten_classes():
    x, y, x_test, y_test = pathnet.data.load("digits", classes=10)
    layer = fit(pathnet.TwoLayerReLU(64, 100, 10), x, y, loss="cross_entropy", steps=600).layer
    assert (layer(x_test).argmax(1) == y_test).float().mean() > 0.85


def test_a_weight_of_two_counts_a_sample_twice():
    options = {"steps": 20, "shrink": False}
    weighted = fit(x=X[:30], y=Y[:30], sample_weight=[2] * 10 + [1] * 10 + [0] * 10, **options)
    rows = [*range(10), *range(20)]
    assert_close(weighted.layer.weights, fit(x=X[rows], y=Y[rows], **options).layer.weights)


def test_validation_callback_and_plot():
    seen = []
    result = fit(
        validation=(X_TEST, Y_TEST), callback=lambda r: seen.append(r.steps) or r.steps == 150
    )
    assert seen == result.history.step == [50, 100, 150]
    expected = F.mse_loss(result.layer(X_TEST)[:, 0], Y_TEST).item()
    assert result.history.validation_loss[-1] == pytest.approx(expected)
    assert result.history.norm[-1] == pytest.approx(result.layer.path_norm().item())
    assert [len(axes.lines) for axes in result.history.plot().axes] == [2, 1, 1]


def test_proximal_training_gives_exact_zeros():
    layer = fit(method="proximal", lr=0.05, steps=1500, penalty=0.01).layer
    assert layer.width < 30
    assert (layer.hidden_weight == 0).float().mean() > 0.1
    assert objective(layer, penalty=0.01) < 0.25


def test_the_norm_settles_at_the_allowance():
    norm = fit(penalty=0.1, allowance=20.0, steps=1500).layer.path_norm()
    assert 19 < norm < 20.2


@pytest.mark.parametrize(
    ("lr", "scale", "strength"),
    [(1e-3, 1, 1), (1e-2, 1, 1), (1e-3, 255, 1), (1e-2, 0.05, 1), (3e-3, 1, 10)],
)
@pytest.mark.slow
def test_shrinking_costs_nothing_at_any_scale(lr, scale, strength):
    options = {"x": X * scale, "penalty": PENALTY * scale * strength}
    layers = {
        mode: fit(pathnet.TwoLayerReLU(64, 300), lr=lr, steps=2000, shrink=mode, **options).layer
        for mode in (False, "drop", True)
    }
    assert layers["drop"].width < 280
    for mode in ("drop", True):
        assert objective(layers[mode], **options) < 1.05 * objective(layers[False], **options)


@pytest.mark.parametrize("lr", [1e-3, 0.1])
def test_with_no_penalty_nothing_is_dropped(lr):
    assert fit(penalty=0.0, lr=lr).layer.width == 60


@pytest.mark.parametrize("output", [2.0, 0.0], ids=["it is the model", "its gradient is large"])
def test_a_light_neuron_that_the_data_needs_stays(output):
    """All are within the jitter. Only the second is ever active, and the heaviest always stays."""
    unit = 2.0**-13
    rows, outputs = torch.tensor([[-1.0], [1], [-1]]), torch.tensor([[1, output, 9]])
    weights, x = Weights(unit * rows, None, unit * outputs, None), torch.rand(50, 1) / unit**2
    goal = Objective(Samples(x, 2 * unit**2 * x), Squared(), Penalty(1.0))
    assert shrink.dead_neurons(weights, goal, lr=1.0).tolist() == [0]


def test_growth_adds_neurons_where_the_gradient_is_large():
    """The one neuron is never active."""
    x = torch.rand(200, 2)
    old = {"hidden_weight": -x[:1], "hidden_bias": -x[0, :1], "output_weight": x[:1, :1]}
    goal = Objective(Samples(x, x[:, :1]), Squared(), Penalty(1e-4))
    wider = growth.grown(Neurons(old), 9, goal, torch.Generator().manual_seed(0)).weights
    assert len(wider.hidden_weight) > 1
    assert F.linear(x, *wider[:2]).relu().any(0)[1:].all()
    assert goal.of(wider) < goal.of(Neurons(old).weights)


@pytest.mark.parametrize("power", [1, 3])
def test_rebalancing_keeps_the_function_and_the_norm(power):
    layer = pathnet.TwoLayerReLU(64, 20, 3, power=power)
    layer.hidden_weight.data[0] = layer.output_weight.data[:, 1] = 0
    objective = Objective(Samples(X, Y), Squared(), Penalty(1.0), power=power)
    neurons = Neurons({}).with_weights(layer.weights)
    balanced = neurons.rescaled(Preconditioner(objective).balancing(layer.weights, 1e-3), power)
    assert_close(objective.output_and_norm(balanced.weights), layer(X, return_path_norm=True))
    assert not torch.equal(balanced.weights.output_weight, layer.output_weight)


def interrupt_at(step):
    calls = iter(range(1, 10**6))

    def loss(y, target):
        if 1 < len(y) <= 100 and next(calls) == step:
            signal.raise_signal(signal.SIGINT)
        return F.mse_loss(y, target)

    return loss


@pytest.mark.parametrize("form", ["tensors", "loader"])
@pytest.mark.parametrize("mode", [True, False])
def test_ctrl_c_keeps_the_work_and_resuming_gives_the_same_bits(tmp_path, form, mode):
    options = {"steps": 400, "shrink": mode}
    if form == "loader":
        options.update(x=DataLoader(TensorDataset(X, Y), 96, shuffle=True), y=None)
    unbroken = fit(loss=interrupt_at(0), **options)
    options.update(checkpoint=tmp_path / "run", resume=True)
    with pytest.warns(UserWarning, match="interrupted at step 223"):
        partial = fit(loss=interrupt_at(223), **options)
    assert partial.interrupted
    assert_equal(pathnet.load_layer(tmp_path / "run").weights, partial.layer.weights)
    resumed = fit(loss=interrupt_at(0), **{**options, "seed": None})
    assert_equal(resumed.layer.weights, unbroken.layer.weights)
    assert resumed.history.loss == unbroken.history.loss
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_killed_run_resumes(tmp_path):
    script = f"""
import os, sys, torch, pathnet
from tests.pathnet.test_fit import fit
torch.set_num_threads({torch.get_num_threads()})
pathnet.fit.__globals__["CHECKPOINT_SECONDS"] = 0
fit(checkpoint=sys.argv[1], callback=lambda result: result.steps == 100 and os.kill(os.getpid(), 9))
"""
    command = [sys.executable, "-c", script, tmp_path / "run"]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -9
    assert checkpoint.read(tmp_path / "run")[1]["step"] == 100
    assert_equal(fit(checkpoint=tmp_path / "run", resume=True).layer.weights, fit().layer.weights)


def test_a_failed_write_keeps_the_old_checkpoint(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("no space left")

    fit(steps=1, checkpoint=tmp_path / "run")
    before = (tmp_path / "run").read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        fit(steps=2, checkpoint=tmp_path / "run")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-9], "damaged"),
        (lambda content: b"", "damaged"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        (lambda content: content.replace(b'format":"1"', b'format":"7"'), "format 7"),
    ],
)
def test_a_damaged_checkpoint_is_refused(tmp_path, damage, message):
    path = tmp_path / "run"
    fit(steps=1, checkpoint=path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        fit(steps=1, checkpoint=path, resume=True)


def test_a_foreign_file_is_refused_from_its_header(tmp_path):
    """It claims a terabyte, which a sparse file does not take up."""
    header = json.dumps({"w": {"dtype": "U8", "shape": [2**40], "data_offsets": [0, 2**40]}})
    with (tmp_path / "model").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.truncate(8 + len(header) + (2**40 if sys.platform == "linux" else 0))
    with pytest.raises(ValueError, match=r"no pathnet checkpoint|damaged"):
        pathnet.load_layer(tmp_path / "model")
    (tmp_path / "model").unlink()


@pytest.mark.parametrize(("change", "name"), [({"lr": 0.1}, "lr"), ({"y": 1 - Y}, "data")])
def test_another_runs_checkpoint_is_refused(tmp_path, change, name):
    fit(steps=1, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match=f"its {name} is"):
        fit(steps=1, checkpoint=tmp_path / "run", resume=True, **change)


def test_format_1_still_opens():
    """The file is `fit(TwoLayerReLU(64, 4), ...)` of this module, stopped at step 100."""
    path = FIXTURES / "format_1.safetensors"
    layer, (_, run) = pathnet.load_layer(path), checkpoint.read(path)
    assert (layer.in_features, run["step"]) == (64, 100)
    assert layer.path_norm().item() == pytest.approx(run["history"]["norm"][-1])


def test_format_1_still_resumes(tmp_path):
    (tmp_path / "run").write_bytes((FIXTURES / "format_1.safetensors").read_bytes())
    result = fit(pathnet.TwoLayerReLU(64, 4), checkpoint=tmp_path / "run", resume=True)
    assert result.history.step == [50, 100, 150, 200]


@pytest.mark.parametrize("kind", ["table", "loader"])
def test_a_float16_proximal_run_of_0_3_resumes(kind, tmp_path):
    path = tmp_path / "run"
    path.write_bytes((FIXTURES / f"format_1_float16_{kind}.safetensors").read_bytes())
    data = [X, Y] if kind == "table" else [DataLoader(TensorDataset(X, Y), 100), None]
    layer, halfway = pathnet.TwoLayerReLU(64, 4).half(), pathnet.load_layer(path).float()
    result = fit(layer, *data, method="proximal", lr=0.01, checkpoint=path, resume=True)
    assert result.history.step == [50, 100, 150, 200]
    assert result.layer.hidden_weight.dtype == torch.float16
    assert objective(result.layer.float()) < objective(halfway)


def spoiled(tensor, value):
    tensor = tensor.clone()
    tensor[7] = value
    return tensor


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": spoiled(X, math.nan)}, "x has NaN or inf in row 7"),
        ({"y": spoiled(Y, math.inf)}, "y has NaN or inf in row 7"),
        ({"x": spoiled(X.double(), 1e300)}, "row 7 .as torch.float32"),
        (
            {"x": DataLoader(TensorDataset(X, spoiled(Y, math.nan)), 5), "y": None},
            "batch's y has NaN",
        ),
        ({"validation": (spoiled(X, math.nan), Y)}, "validation x has NaN"),
        ({"y": Y[:-1]}, "1400 rows, but y"),
        ({"y": None}, "y is missing"),
        ({"x": X[:, :5]}, r"expected \(n, 64\)"),
        ({"x": X[:0], "y": Y[:0]}, "n ≥ 1"),
        ({"y": X[:, :2]}, "the target is"),
        ({"penalty": -0.1}, "penalty is -0.1"),
        ({"steps": 0}, "steps is 0"),
        ({"shrink": "yes"}, "shrink is 'yes'"),
        ({"loss": "cubic"}, "unknown loss"),
        ({"loss": "hinge", "y": 3 * Y}, "binary labels"),
        ({"loss": "cross_entropy"}, "several outputs"),
        ({"sample_weight": -Y}, "negative"),
        ({"sample_weight": 0 * Y}, "zero everywhere"),
        ({"resume": True}, "needs checkpoint"),
    ],
)
def test_bad_input_is_named_before_training(options, message):
    with pytest.raises(ValueError, match=message):
        fit(**options, callback=lambda _: pytest.fail("training started"))


def test_a_loss_that_overflows_raises():
    with pytest.raises(FloatingPointError, match="not finite"):
        fit(y=1e30 * Y)
