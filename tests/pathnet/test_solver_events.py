"""What the solver guarantees, and what it says of its run."""

import copy
import math
import pickle
import shutil
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import pathnet
from benchmarks import reliability
from pathnet import TwoLayerReLU
from pathnet.optim import losses
from pathnet.optim.penalty import Penalty
from pathnet.training.checkpoints import checkpoint
from pathnet.training.data.batches import TableSource
from pathnet.training.width.objective import Objective
from pathnet.training.width.sampler import EvalSampler
from pathnet.training.width.solver import Solver
from tests.oracle import assert_equal
from tests.pathnet.test_fit import FIXTURES, PENALTY, X, Y, fit, objective


def kinds(result):
    return [event.kind for event in result.events]


@torch.no_grad()
def value(layer, x, y, penalty, loss="squared", weight=None):
    (output, norm), loss = layer(x, True), losses.resolve(loss)
    target = losses.match_target(y, output.shape, output.dtype, loss)
    return float(losses.value(loss, output, target, weight) + penalty * norm)


def rare_class(n):
    x = torch.randn(n, 4)
    y = torch.zeros(n).index_fill_(0, x[:, :2].norm(dim=1).topk(12).indices, 1)
    return x, y, torch.where(y > 0, n / 24, n / (2 * n - 24))


@pytest.mark.parametrize("seed", [0, 40, 69, 106, 115, 222, 900_254])
def test_generated_problems_end_near_the_plain_recipe_or_under_it(seed):
    row = reliability.judged(seed, torch.device("cpu"))
    assert row["ratio"] <= 1.15
    assert row["default"] < row["start"]


@pytest.mark.parametrize("power", [1, 2])
def test_a_chirp_is_fitted(power):
    x = 2 * torch.rand(2000, 1) - 1
    y, layer = (12 * x**2).sin(), TwoLayerReLU(1, 128, power=power)
    default, plain = (
        value(fit(layer, x, y, penalty=1e-7, lr=0.01, steps=500, shrink=mode).layer, x, y, 1e-7)
        for mode in (True, False)
    )
    assert default < (y.var() / 20 if power == 1 else plain)


@pytest.mark.parametrize("form", ["table", "loader"])
def test_a_rare_weighted_class_is_found(form):
    x, y, weight = rare_class(12_000)
    data = {"x": x, "y": y, "sample_weight": weight}
    if form == "loader":
        batches = list(zip(x.split(200), y.split(200), weight.split(200), strict=True))
        data = {"x": DataLoader(batches, batch_size=None), "y": None}
    layer = TwoLayerReLU(4, 32, output_bias=True)
    layer = fit(layer, **data, loss="logistic", penalty=1e-3, lr=0.01, steps=600).layer
    assert value(layer, x, y, 1e-3, "logistic", weight) < math.log(2) / 4


@pytest.mark.parametrize("weighted", [False, True])
def test_drawn_rows_are_fresh_and_unbiased_and_hold_the_rare_class(weighted):
    x, y, weight = rare_class(40_000)
    layer, loss = TwoLayerReLU(4, 8, output_bias=True).requires_grad_(False), losses.Logistic()
    weight = weight if weighted else None
    source = TableSource(layer, loss, (x, y, weight), 100, 0)
    sampler = EvalSampler(
        source, Objective(source.fixed_sample, loss, Penalty(0.01)), layer.weights, 0
    )
    draws = [sampler.at(step) for step in range(5)]
    assert not torch.equal(draws[0].samples.x, draws[1].samples.x)
    for draw in draws:
        assert len(draw.samples.x[draw.samples.target[:, 0] > 0].unique(dim=0)) == 12
        assert draw.of(layer.weights) == pytest.approx(value(layer, x, y, 0.01, loss, weight), 0.05)


@pytest.mark.parametrize("output_bias", [True, False])
@pytest.mark.parametrize("loss", ["squared", "logistic", "hinge", "cross_entropy", F.l1_loss])
def test_a_constant_that_wins_is_the_best_one_and_gets_a_warning(loss, output_bias):
    """The inputs say nothing, and the steps are so long that they spoil whatever they touch."""
    x, k = torch.zeros(300, 3), 2 if loss == "cross_entropy" else 1
    y = (torch.arange(300) < 220).float() * (1 if loss in ("logistic", "hinge") or k > 1 else 40)
    layer = TwoLayerReLU(3, 4, k, output_bias=output_bias)
    with (
        mock.patch.object(Solver, "adapt", lambda _, neurons, step: neurons),
        pytest.warns(UserWarning, match="returns that constant"),
    ):
        result = fit(layer, x, y, loss=loss, penalty=0.05, lr=10.0, steps=2)
    assert (kinds(result)[-1], result.layer.width) == ("constant", 1)
    function, target = losses.resolve(loss), y.long() if k > 1 else y[:, None]
    scanned = min(
        function(F.pad(c.expand(300, 1), (k - 1, 0)), target) + 0.05 * c * (not output_bias)
        for c in torch.cat([torch.linspace(0, 2, 41), torch.linspace(28, 41, 53)])
    )
    assert value(result.layer, x, y.long() if k > 1 else y, 0.05, loss) <= scanned * (1 + 1e-4)


@pytest.mark.parametrize("form", ["table", "loader"])
def test_a_trained_layer_comes_back_no_worse(form):
    trained = fit(steps=500).layer
    data = {"x": DataLoader(TensorDataset(X, Y), 350), "y": None} if form == "loader" else {}
    result = fit(trained, lr=3.0, steps=10, **data)
    assert kinds(result) == ["start kept"]
    assert_equal(result.layer.weights, trained.weights)


def test_a_sorted_loader_does_not_hand_the_win_to_a_constant():
    """Its first rows and its last batches all have one label."""
    x = torch.rand(6000, 3)
    x = x[(x[:, 0] - 0.5).abs().argsort(descending=True)]
    y = ((x[:, 0] - 0.5).abs() < 0.2).float()
    trained = fit(TwoLayerReLU(3, 16, output_bias=True), x, y, penalty=1e-5).layer
    loader = DataLoader(list(zip(x.split(200), y.split(200), strict=True)), batch_size=None)
    result = fit(trained, loader, None, penalty=1e-5, lr=1e-5, steps=35)
    assert "constant" not in kinds(result)
    assert value(result.layer, x, y, 1e-5) < y.var() / 2


def test_a_spoiled_round_is_undone(monkeypatch):
    right = Solver.adapt

    def spoiling(self, neurons, step):
        neurons = right(self, neurons, step)
        neurons.weights.output_weight.mul_(1000 if step == 300 else 1)
        return neurons

    expected = objective(fit(steps=500).layer)
    monkeypatch.setattr(Solver, "adapt", spoiling)
    result = fit(steps=500)
    assert objective(result.layer) < 1.3 * expected
    assert (350, "undoing") in [event[:2] for event in result.events]


@pytest.mark.filterwarnings("ignore:fit found no network")
def test_a_stalled_run_falls_back_to_the_plain_recipe_and_resumes_there(tmp_path):
    layer, x, y = TwoLayerReLU(5, 200, output_bias=True), torch.rand(3000, 5), torch.randn(3000)
    options, seen = {"penalty": 0.1, "steps": 300, "batch_size": None}, {}

    def keep(result):
        seen[result.steps] = copy.deepcopy(result.layer)

    result = fit(layer, x, y, callback=keep, **options)
    assert (100, "fallback") in [event[:2] for event in result.events]
    plain = fit(layer, x, y, shrink="drop", callback=lambda _: True, **options | {"steps": 200})
    assert_close(seen[150](x), plain.layer(x))
    options |= {"checkpoint": tmp_path / "run", "resume": True}
    fit(layer, x, y, callback=lambda result: result.steps == 150, **options)
    resumed = fit(layer, x, y, **options)
    assert_equal(resumed.layer.weights, result.layer.weights)
    assert resumed.events == result.events


def test_the_result_sums_up_its_events():
    result = fit(TwoLayerReLU(64, 300), penalty=1e-6)
    assert kinds(result)[:2] == ["restart", "growth"]
    assert repr(result).startswith(f"<FitResult: width {result.layer.width} after 200 steps, loss")
    assert "; restart, growth" in repr(result)
    assert pickle.loads(pickle.dumps(result)).events == result.events
    assert fit(shrink="drop", steps=1).events == ()


def test_only_a_chosen_start_is_set_aside_with_a_warning():
    scaled, usual = TwoLayerReLU(64, 50), [nn.Linear(64, 50), nn.ReLU(), nn.Linear(50, 1)]
    scaled.hidden_weight.data *= 2
    chosen = [TwoLayerReLU(64, 50, init_scale=50), TwoLayerReLU(64, 50, bias_scale=1.0), scaled]
    for layer in [*chosen, TwoLayerReLU.from_sequential(nn.Sequential(*usual))]:
        with pytest.warns(UserWarning, match='shrink="drop"'):
            fit(layer, steps=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for width in (2, 5, 50, 500):
            assert kinds(fit(TwoLayerReLU(64, width), steps=1))[0] == "restart"
        fit(scaled, steps=1, shrink="drop")


def test_kinks_that_all_start_at_the_origin_get_a_warning():
    with pytest.warns(UserWarning, match="bias_scale"):
        fit(TwoLayerReLU(1, 9), X[:, 20:21], steps=1, shrink=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fit(TwoLayerReLU(1, 9, bias_scale=1.0), X[:, 20:21], steps=1, shrink=False)


def test_no_light_neuron_is_left():
    layer = fit(TwoLayerReLU(64, 128), steps=1000).layer
    heavy = pathnet.neuron_masses(layer).argsort(descending=True)[: layer.width * 4 // 5]
    assert layer.width < 100
    assert objective(TwoLayerReLU.from_weights(*layer.weights.neurons(heavy))) > objective(layer)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (70, [70, 120]),
        ("log", [1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20, 25, 32, 40, 50, 63, 79, 100, 120]),
        (torch.tensor([99, 7, 7]), [7, 99, 120]),
        ([], [120]),
    ],
)
def test_the_recorded_steps_are_the_users_and_change_nothing(record, expected):
    seen, usual = [], fit(steps=120)
    result = fit(
        steps=120, record=record, validation=(X, Y), callback=lambda r: seen.append(r.steps)
    )
    assert seen == result.history.step == expected
    assert not any(map(math.isnan, result.history.validation_loss))
    assert_equal(result.layer.weights, usual.layer.weights)
    totals = [
        torch.tensor([0, *h.step]).diff().float() @ torch.tensor(h.loss)
        for h in (result.history, usual.history)
    ]
    assert_close(*totals)


@pytest.mark.parametrize("record", [0, 2.5, "linear", [-1], [1.5], [201]])
def test_bad_steps_to_record_are_refused(record):
    with pytest.raises(ValueError, match="record"):
        fit(record=record)


def test_a_loaders_batches_are_taken_in_order():
    """The last batch of each epoch is shorter."""
    layer, batches = TwoLayerReLU(64, 20), list(zip(X.split(96), Y.split(96), strict=True))
    optimizer = pathnet.FusedAdam(copy.deepcopy(layer), penalty=PENALTY)
    for x, y in 4 * batches:
        optimizer.train_step(x, y)
    loader = DataLoader(batches, batch_size=None)
    result = fit(layer, loader, None, steps=60, shrink=False, schedule="constant")
    assert_close(result.layer(X), optimizer.layer(X), rtol=1e-3, atol=1e-3)


def test_a_loader_resumes_from_between_two_evaluations(tmp_path):
    batches = list(zip(X.split(16), Y.split(16), strict=True))
    options = {"x": DataLoader(batches, batch_size=None, shuffle=True), "y": None, "record": 35}
    saving = {"checkpoint": tmp_path / "run", "resume": True}
    for _ in range(3):  # within the first epoch, and past it
        fit(**options, **saving, callback=lambda _: True)
    resumed, unbroken = fit(**options, **saving), fit(**options)
    assert_equal(resumed.layer.weights, unbroken.layer.weights)
    assert resumed.history.loss == unbroken.history.loss


def test_a_power_is_kept_in_a_format_that_older_readers_refuse(tmp_path, monkeypatch):
    options = {"checkpoint": tmp_path / "run", "resume": True, "steps": 100}
    layer = TwoLayerReLU(64, 16, power=2)
    fit(layer, callback=lambda _: True, **options)
    with pytest.raises(ValueError, match="its power is 2"):
        fit(TwoLayerReLU(64, 16), **options)
    result = fit(layer, **options)
    assert_equal(result.layer.weights, fit(layer, steps=100).layer.weights)
    assert objective(result.layer) < 0.2
    assert_equal(pathnet.load_layer(tmp_path / "run")(X, True), result.layer(X, True))
    with pytest.raises(ValueError, match="power"):
        fit(layer, method="proximal")
    monkeypatch.setattr(checkpoint, "FORMATS", ("1", "2"))
    with pytest.raises(ValueError, match="upgrade pathnet"):
        pathnet.load_layer(tmp_path / "run")


def test_format_3_still_opens():
    """The file is `fit(TwoLayerReLU(64, 4, power=2), ...)`, stopped at step 100."""
    path = FIXTURES / "format_3.safetensors"
    layer, (_, run) = pathnet.load_layer(path), checkpoint.read(path)
    assert layer.power == 2
    assert layer.path_norm().item() == pytest.approx(run["history"]["norm"][-1])


def test_a_default_run_of_0_2_dev0_resumes(tmp_path):
    """It has that release's best state and course, from step 100."""
    path = shutil.copy(FIXTURES / "format_1_0.2.dev0.safetensors", tmp_path / "run")
    before = objective(pathnet.load_layer(path))
    result = fit(TwoLayerReLU(64, 4), checkpoint=path, resume=True)
    assert result.history.step == [50, 100, 150, 200]
    assert objective(result.layer) < before


@pytest.mark.parametrize("labels", [Y, 2 * Y - 1], ids=["0/1", "±1"])
def test_accuracy_knows_where_scores_decide(labels, tmp_path):
    layer = fit(y=labels, loss="hinge", penalty=0.02, checkpoint=tmp_path / "run").layer
    right = ((layer(X)[:, 0] > 0) == Y).double().mean().item()
    for trained in (layer, pathnet.load_layer(tmp_path / "run")):
        assert pathnet.data.accuracy(trained, X, labels) == right
    bare = TwoLayerReLU.from_weights(*layer.weights)
    assert pathnet.data.accuracy(bare, X, labels, threshold=0) == right
    bare.output_weight.data /= 4
    with pytest.warns(UserWarning, match="threshold="):
        pathnet.data.accuracy(bare, X, Y)


@pytest.mark.parametrize(
    ("search", "run"),
    [
        ("fit_short_code", "pathnet.theory.codes.training.train"),
        ("fit_for_certificate", "pathnet.theory.certified_fit._train"),
    ],
)
def test_ctrl_c_keeps_the_best_of_a_search(search, run):
    search, x = getattr(pathnet, search), 2 * torch.rand(300, 3) - 1
    patch = mock.patch(run)
    real, calls = patch.get_original()[0], iter([True])

    def once(*arguments):
        if not next(calls, False):
            raise KeyboardInterrupt
        return real(*arguments)

    with mock.patch(run, once):
        with pytest.warns(UserWarning, match="interrupted"):
            result = search(x, x[:, 0] > 0, steps=40, seed=0, progress=False)
        assert result.interrupted
        assert result.layer(x).shape == (300, 1)
        with pytest.raises(KeyboardInterrupt):  # with nothing to keep
            search(x, x[:, 0] > 0, steps=40, seed=0, progress=False)
