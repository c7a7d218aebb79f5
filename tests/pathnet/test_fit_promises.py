"""What docs/training.md promises of `fit`, on generated problems."""

import copy
import dataclasses
import itertools
import math
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import pathnet
from pathnet import TwoLayerReLU
from pathnet.optim import losses
from pathnet.sklearn import PathNormClassifier
from pathnet.training import stepping
from pathnet.training.data import batches, loaders
from pathnet.training.width import constant, objective
from pathnet.training.width.objective import Objective
from tests.oracle import assert_equal, threads

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LOSSES = [*losses.LOSSES, "callable"]
FORMS = ["table", "shuffled", "sorted", "augmented", "ragged", "table"]
STORAGES = [
    torch.clone,
    lambda x: x.double().numpy(),  # read in place, and converted for each batch
    lambda x: np.asfortranarray(x.numpy()),  # gathered batch by batch
]
"""The forms in which a table's inputs are passed."""


def seeds(quick, full):
    return [*range(quick), *(pytest.param(s, marks=pytest.mark.full) for s in range(quick, full))]


@pytest.fixture(autouse=True)
def one_thread():
    with threads(1):
        yield


class Augmented(Dataset):
    """Batches whose noise comes from the global generator, as a transform's does."""

    def __init__(self, parts, noise):
        self.parts, self.noise = parts, noise

    def __len__(self):
        return len(self.parts)

    def __getitem__(self, index):
        x, *rest = self.parts[index]
        return x + self.noise * torch.randn_like(x), *rest


class Ragged(IterableDataset):
    """It has no length, and each epoch is cut into another number of batches."""

    def __init__(self, columns):
        self.columns = columns

    def __iter__(self):
        count = int(torch.randint(5, 12, ()))
        return zip(*(column.tensor_split(count) for column in self.columns), strict=True)


class Problem:
    def __init__(self, seed, outliers=False):
        self.draw = draw = random.Random(seed)
        torch.manual_seed(seed)
        name, self.form = LOSSES[seed % 6], FORMS[(seed + seed // 6) % 6]
        n, d, dtype = draw.choice([150, 500, 1500]), draw.choice([1, 3, 13]), torch.float32
        dtype = draw.choice([torch.float32, torch.float32, torch.float64])
        k = 3 if name == "cross_entropy" else draw.choice([1, 1, 2])
        x = torch.rand(n, d, dtype=dtype)
        x = x[x[:, 0].argsort()]
        y = (4 * x[:, :1] + torch.arange(k)).sin() + draw.choice([0, 0.1, 3]) * torch.randn(n, k)
        if name == "cross_entropy":
            y = y.argmax(1)
        elif name in ("logistic", "hinge"):
            y = (y > 0).to(dtype)
        elif outliers:
            y += draw.choice([0, 0, 30])
            y[draw.randrange(n)] = draw.choice([1, 1e4, 1e8])
        if outliers:
            x[draw.randrange(n), 0] = draw.choice([1, 1, 1e3, 1e10, 9.97e36])
        self.columns = [x, y, *draw.choice([[], [], [torch.rand(n, dtype=dtype)]])]
        if len(self.columns) == 3:
            self.columns[2] /= self.columns[2].mean()
        self.layer = TwoLayerReLU(
            d,
            draw.choice([9, 40, 200]),
            k,
            bias=draw.random() < 0.9,
            output_bias=draw.random() < 0.5,
            norm=draw.choice(["l1", "l2"]),
            power=draw.choice([1, 1, 2, 3]),
            output_scale=draw.choice([1, 1, 0.3]),
            dtype=dtype,
        )
        self.loss = losses.LOSSES.get(name, lambda f, t: F.huber_loss(f, t, reduction="none"))
        self.batch, self.noise = draw.choice([7, 25, 50]), 0.0 if outliers else 0.01
        self.stored_as = STORAGES[seed // 3 % len(STORAGES)]
        self.options = {
            "loss": self.loss,
            "penalty": draw.choice([0, 1e-4, 1e-2, 1]),
            "lr": draw.choice([1e-3, 3e-2]),
            "steps": draw.choice([60, 130, 200]),
            "seed": seed,
            "progress": False,
        }

    def data(self):
        x, y, *weight = self.columns
        if self.form == "table":
            x = self.stored_as(x)
            return {"x": x, "y": y, "sample_weight": (*weight, None)[0], "batch_size": self.batch}
        if self.form == "ragged":
            return {"x": DataLoader(Ragged(self.columns), None)}
        parts = list(zip(*(column.split(self.batch) for column in self.columns), strict=True))
        if self.form == "augmented":
            return {"x": DataLoader(Augmented(parts, self.noise), None, shuffle=True)}
        return {"x": DataLoader(parts, None, shuffle=self.form == "shuffled")}

    def fit(self, layer=None, **options):
        return pathnet.fit(layer or self.layer, **self.data() | self.options | options)

    def draw_mode(self):
        """Return the options of the solver in half of the draws, and else of another optimiser."""
        others = [
            {"shrink": "drop"},
            {"shrink": False, "betas": (0.8, 0.9), "weight_decay": 0.1},
            {"shrink": False, "method": "sgd", "momentum": 0.9, "lr": 1e-4},
            {"method": "proximal" if self.layer.power == 1 else "sgd", "lr": 1e-4},
        ]
        return self.draw.choice([{}, self.draw.choice(others)])

    def value(self, output, norm):
        _, y, *weight = (c.double() if c.is_floating_point() else c for c in self.columns)
        loss = losses.value(self.loss, output, y, (*weight, None)[0])
        return float((loss + self.options["penalty"] * norm).nan_to_num(torch.inf, torch.inf))

    @torch.no_grad()
    def objective(self, layer):
        return self.value(*copy.deepcopy(layer).double()(self.columns[0].double(), True))

    def scanned_constant(self):
        """Scan each output in turn, over a grid and some of the targets."""
        layer, y = self.layer, self.columns[1].double()
        best = torch.zeros(layer.out_features, dtype=torch.float64)

        def value(c):
            norm = c.norm(1 if layer.norm == "l1" else 2) if layer.output_bias is None else 0
            return self.value(c.expand(len(y), -1), norm)

        if layer.hidden_bias is not None or layer.output_bias is not None:
            grid = [*torch.linspace(-2, 2, 21), *y.flatten()[:: y.numel() // 20], y.mean()]
            for unit in torch.eye(len(best), dtype=torch.float64):
                best = min([best, *(best * (1 - unit) + c * unit for c in grid)], key=value)
        return value(best)


def assert_same_run(found, expected):
    assert_equal(found.layer.weights, expected.layer.weights)
    assert repr(dataclasses.asdict(found.history)) == repr(dataclasses.asdict(expected.history))
    assert (found.events, found.skipped_steps) == (expected.events, expected.skipped_steps)


@pytest.mark.parametrize("seed", seeds(18, 150))
def test_the_solver_ends_no_worse_than_the_start_or_a_constant(seed):
    problem = Problem(seed, outliers=True)
    if problem.form == "ragged" and problem.columns[0].max() > 1e9:
        problem.form = "sorted"  # or a tenth of all steps would be skipped
    trained = problem.fit().layer
    least = min(problem.objective(problem.layer), problem.scanned_constant())
    assert problem.objective(trained) <= least * 1.001
    if problem.columns[0].max() > 1e30:
        return  # a second run may overflow, as the next test shows
    again = problem.fit(trained, lr=problem.draw.choice([1e-3, 0.1]), steps=23).layer
    assert problem.objective(again) <= problem.objective(trained) * 1.001


@pytest.mark.parametrize("shrink", [False, "drop"])
def test_a_fill_value_that_overflows_only_a_weights_gradient_is_blamed_on_x(shrink):
    """The layer is a constant, so the loss stays finite."""
    layer = TwoLayerReLU.from_weights(torch.zeros(1, 2), torch.ones(1), torch.ones(1, 1))
    x = torch.rand(100, 2)
    x[7, 0] = 9.97e36
    options = {"penalty": 0, "steps": 1, "batch_size": None, "progress": False}
    with pytest.raises(FloatingPointError, match="huge values in x"):
        pathnet.fit(layer, x, -x[:, 1], shrink=shrink, **options)


@pytest.mark.parametrize("seed", seeds(4, 30))
def test_on_an_endless_loader_the_rows_that_count_are_the_documented_ones(seed):
    problem, steps, size = Problem(seed, outliers=True), 130, 9
    problem.columns[0].clamp_(max=1e3)
    columns = problem.columns
    rows = (torch.arange(steps * size) % len(columns[0])).view(steps, size)

    class Endless(IterableDataset):
        def __iter__(self):
            return ([column[each] for column in columns] for each in itertools.cycle(rows))

    options = problem.options | {"steps": steps}
    trained = pathnet.fit(problem.layer, DataLoader(Endless(), None), **options).layer

    def wins_on(batches):
        problem.columns = [column[batches.flatten()] for column in columns]
        least = min(problem.objective(problem.layer), problem.scanned_constant())
        return problem.objective(trained) <= least * 1.001

    assert wins_on(torch.cat([rows[: math.ceil(1024 / size)], rows[100:]])) or wins_on(rows)


def test_a_long_loaders_constant_is_fitted_to_a_sample_of_its_targets(monkeypatch):
    monkeypatch.setattr(constant, "MOST_TARGETS", 2000)
    targets, y = constant.StreamedTargets(0), torch.linspace(0, 1, 50_000)[:, None]
    for part in y.split(100):
        targets.add(batches.Samples(part, part))
    kept = targets.joined()[0]
    assert (targets.rows, 900 < len(kept) <= 2000) == (50_000, True)
    assert kept.mean().item() == pytest.approx(0.5, abs=0.03)


class Failure(Exception):
    pass


def fail():
    raise Failure


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


PLACES = [
    (Objective, "_forward"),
    (Objective, "loss_of"),
    (Objective, "norm"),
    (stepping.Stepper, "_set_rates"),
    (loaders, "checked"),
]
"""Functions that evaluations, steps and a loader's reads go through."""


def calling(place, number, action):
    """Patch a function, so that its call of this number does `action` first."""
    function, count = getattr(*place), itertools.count(1)

    def patched(*arguments, **options):
        if next(count) == number:
            action()
        return function(*arguments, **options)

    return mock.patch.object(*place, autospec=True, side_effect=patched)


@pytest.mark.parametrize("seed", seeds(10, 72))
def test_a_run_that_stops_anywhere_resumes_to_the_same_bits(seed, tmp_path):
    problem = Problem(seed)
    draw, x = problem.draw, problem.columns[0]
    problem.options |= {
        **problem.draw_mode(),
        "record": draw.choice([None, 35, [0, 50, 51]]),
        "validation": (x[:40], problem.columns[1][:40]),
    }
    places = draw.sample(PLACES[: 4 if problem.form == "table" else 5], 2)
    with calling(places[0], 0, None) as first, calling(places[1], 0, None) as second:
        unbroken = problem.fit()
    for index, spy in enumerate([first, second]):
        saving = {"checkpoint": tmp_path / f"{index}", "resume": True}
        # The first stop is anywhere, or among the last calls. The resumed run stops again.
        last = spy.call_count
        for number in (draw.choice([draw.randint(1, last), last - draw.randrange(4)]), last // 4):
            stop = calling(places[index], number, draw.choice([fail, press_ctrl_c]))
            with stop, suppress(Failure, KeyboardInterrupt):
                problem.fit(**saving)
        assert_same_run(problem.fit(**saving), unbroken)


@pytest.mark.parametrize("seed", seeds(8, 60))
def test_recording_changes_nothing_and_the_caller_is_left_alone(seed):
    problem = Problem(seed + 100)
    problem.options |= problem.draw_mode()
    before, columns = copy.deepcopy(problem.layer), copy.deepcopy(problem.columns)
    state = torch.get_rng_state()
    plain = problem.fit()
    assert torch.equal(torch.get_rng_state(), state)
    recorded = problem.fit(
        record=problem.draw.choice(["log", 7, [0, 3, 49]]),
        validation=DataLoader(TensorDataset(*problem.columns), 500, shuffle=True),
        callback=lambda _: bool(torch.rand(()) > 1),
    )
    assert_equal(recorded.layer.weights, plain.layer.weights)
    assert recorded.events == plain.events
    assert_equal([*problem.layer.weights, *problem.columns], [*before.weights, *columns])
    assert all(weight.grad is None for weight in problem.layer.parameters())


@pytest.mark.parametrize("seed", seeds(6, 36))
def test_after_ctrl_c_nothing_more_is_read_or_evaluated(seed):
    problem = Problem(seed)
    place, other = PLACES[0], PLACES[4]
    if problem.form != "table":
        place, other = other, place
    with calling(place, 0, None) as spy:
        problem.fit()
    number, others = spy.call_count - problem.draw.randrange(2), []

    def press():
        others.append(bystander.call_count)
        press_ctrl_c()

    with calling(place, number, press) as spy, calling(other, 0, None) as bystander:
        result = problem.fit()
    assert result.interrupted
    assert (spy.call_count, [bystander.call_count]) == (number, others)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_raises():
    def loss(output, target):
        press_ctrl_c()
        press_ctrl_c()

    with pytest.raises(KeyboardInterrupt):
        Problem(0).fit(loss=loss, shrink=False)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


class LargestTensor(torch.overrides.TorchFunctionMode):
    nbytes = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if isinstance(result, torch.Tensor):
            self.nbytes = max(self.nbytes, result.untyped_storage().nbytes())
        return result


@pytest.fixture
def small_chunks(monkeypatch):
    for module, name, value in [
        (batches, "CHUNK_ELEMENTS", 2**17),
        (objective, "MOST_ACTIVATIONS", 2**17),
        (constant, "MOST_ITERATIONS", 1),
    ]:
        monkeypatch.setattr(module, name, value)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("form", ["table", "loader"])
@pytest.mark.parametrize(("loss", "penalty"), [("cross_entropy", 1e-3), (F.cross_entropy, 0)])
def test_memory_does_not_grow_with_rows_times_classes_or_neurons(form, loss, penalty):
    n, wide = 20_000, 48
    x, y = torch.rand(n, 2, dtype=torch.float64), torch.randint(wide, (n,))
    data = [x, y]
    if form == "loader":
        data = [DataLoader(list(zip(x.split(500), y.split(500), strict=True)), None)]
    layer = TwoLayerReLU(2, wide, wide, dtype=torch.float64)
    with LargestTensor() as largest:
        pathnet.fit(
            layer,
            *data,
            loss=loss,
            penalty=penalty,
            steps=2,
            validation=(x, y),
            record=[0],
            progress=False,
        )
    assert largest.nbytes < n * wide * 8 / 4


@pytest.mark.usefixtures("small_chunks")
def test_an_estimators_memory_does_not_grow_with_rows_times_classes_or_neurons():
    n, wide = 20_000, 48
    x, y = torch.rand(n, 2).numpy(), torch.randint(wide, (n,)).numpy()
    with LargestTensor() as largest:
        PathNormClassifier([0.1, 0.01], width=wide, steps=1).fit(x, y)
    assert largest.nbytes < n * wide * 4 / 4


@pytest.mark.parametrize("form", ["table", "augmented"])
def test_fits_in_threads_give_what_they_give_in_turn(form):
    problem = Problem(0)
    problem.form, problem.options["steps"] = form, 60

    def weights(seed):
        return problem.fit(seed=seed).layer.hidden_weight

    state = torch.get_rng_state()
    with ThreadPoolExecutor(2) as pool:
        assert_equal(list(pool.map(weights, range(4))), list(map(weights, range(4))))
        assert torch.equal(torch.get_rng_state(), state)
        unseeded = pool.map(weights, [None] * 6)
        assert len({found.sum().item() for found in unseeded}) == 6


@pytest.mark.parametrize("form", ["table", "augmented"])
def test_what_is_drawn_during_a_fit_is_not_drawn_again(form):
    problem, drawn = Problem(0), []
    problem.form, state = form, torch.get_rng_state()

    def draw_in_another_thread(_):
        thread = threading.Thread(target=lambda: drawn.append(torch.rand(())))
        thread.start()
        thread.join()

    problem.fit(callback=draw_in_another_thread)
    drawn.append(torch.rand(()))
    torch.set_rng_state(state)
    assert drawn == [torch.rand(()) for _ in drawn]


def test_loaders_in_two_threads_that_wait_for_each_other_do_not_deadlock(monkeypatch):
    monkeypatch.setattr("pathnet.dispatch.seeds.LOCK_SECONDS", 0.05)
    both = threading.Barrier(2, timeout=60)

    class Paired(IterableDataset):
        def __iter__(self):
            while True:
                both.wait()
                yield torch.ones(400, 3), torch.ones(400)

    def steps(_):
        options = {"penalty": 0, "steps": 5, "shrink": False, "progress": False}
        return pathnet.fit(TwoLayerReLU(3, 4), DataLoader(Paired(), None), **options).steps

    with pytest.warns(UserWarning, match="another thread"), ThreadPoolExecutor(2) as pool:
        assert list(pool.map(steps, range(2))) == [5, 5]


@pytest.mark.parametrize("first", [0, 1, 49, 51, 77, 100])
@pytest.mark.parametrize("spoiled", ["loss", "gradient"])
def test_fifty_skipped_steps_in_a_row_raise_wherever_they_begin(first, spoiled, tmp_path):
    x, y = torch.rand(20, 3), torch.ones(20, 1)

    def fit(count, **options):
        bad = (1e30 * x, y) if spoiled == "loss" else (x, 0 * y)
        parts = [bad if first <= step < first + count else (x, y) for step in range(150)]
        loss = "squared" if spoiled == "loss" else lambda f, t: (f * t).square().sqrt().mean()
        options |= {"loss": loss, "penalty": 0, "steps": 150, "shrink": False, "progress": False}
        return pathnet.fit(TwoLayerReLU(3, 40), DataLoader(parts, None), **options)

    assert fit(49).skipped_steps == 49
    saving = {"checkpoint": tmp_path / "run", "resume": True, "record": [first + 30]}
    fit(50, callback=lambda _: True, **saving)
    with pytest.raises(FloatingPointError, match="50 steps in a row"):
        fit(50, **saving)
