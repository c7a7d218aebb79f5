"""`fit` when things go wrong: no failure passes for success, and no work is lost."""

import itertools
import os
import signal
import time

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import pathnet
from pathnet.io import files
from tests.oracle import assert_equal
from tests.pathnet.test_fit import FIXTURES, X, Y, fit


def loader(y=Y, size=96, x=X):
    return {"x": DataLoader(TensorDataset(x, y), size, shuffle=True), "y": None}


@pytest.mark.parametrize(
    "options", [{}, {"loss": F.huber_loss}, {"method": "proximal", "lr": 1e-3}]
)
def test_skipped_steps_are_counted_and_reported(options):
    """One row in 1,400 spoils one step in each of ten epochs."""
    spoiled = Y.clone()
    spoiled[7] = 3e38
    options = (
        {**options, "loss": lambda y, t: (y - t).square().mean()} if "loss" in options else options
    )
    with pytest.warns(UserWarning, match="10 of 140 steps were skipped"):
        result = fit(y=spoiled, steps=140, shrink=False, **options)
    assert result.skipped_steps == 10
    assert all(p.isfinite().all() for p in result.layer.parameters())


@pytest.mark.filterwarnings("ignore:.*steps were skipped")
@pytest.mark.parametrize("method", ["adam", "sgd", "proximal"])
def test_weights_that_are_not_finite_are_never_a_result(method, tmp_path):
    with pytest.raises(FloatingPointError, match="not finite"):
        fit(lr=3e38, steps=3, y=1e3 * Y, method=method, checkpoint=tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_failed_write_leaves_the_layer_on_the_error(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", full_disk)
    monkeypatch.setitem(pathnet.fit.__globals__, "CHECKPOINT_SECONDS", 0)
    with (
        pytest.warns(UserWarning, match="training goes on"),
        pytest.raises(OSError, match="no space") as caught,
    ):
        fit(checkpoint=tmp_path / "run")
    assert_equal(caught.value.result.layer.weights, fit().layer.weights)


def test_a_new_run_keeps_the_file_that_it_would_replace(tmp_path):
    path = tmp_path / "run"
    fit(steps=2, checkpoint=path)
    first = path.read_bytes()
    for copy in ("run.1.old", "run.2.old", "run.2.old"):
        with pytest.warns(UserWarning, match=f"kept as {copy}"):
            fit(steps=1, checkpoint=path)
    assert (tmp_path / "run.1.old").read_bytes() == first
    assert len(list(tmp_path.iterdir())) == 3


def test_a_killed_writers_draft_is_removed_and_a_live_one_is_not(tmp_path):
    path = tmp_path / "run[1]"
    (tmp_path / ".run[1].99999.partial").write_bytes(b"half")
    fit(steps=1, checkpoint=path, resume=True)
    assert list(tmp_path.iterdir()) == [path]
    files.write_atomically(path, b"mine", lambda: files.write_atomically(path, b"other"))
    assert path.read_bytes() == b"mine"


class Interrupting(Dataset):
    """A terminal's Ctrl-C, while the main process waits for this worker."""

    def __init__(self, flag):
        self.flag, self.parent = flag, os.getpid()

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if self.flag.exists():
            self.flag.unlink()
            time.sleep(0.3)
            os.kill(self.parent, signal.SIGINT)
            raise KeyboardInterrupt
        return X[index], Y[index]


def test_ctrl_c_with_workers_keeps_the_work(tmp_path):
    data = DataLoader(
        Interrupting(tmp_path / "flag"),
        10,
        num_workers=1,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    with pytest.warns(UserWarning, match="interrupted"):
        result = fit(
            x=data,
            y=None,
            checkpoint=tmp_path / "run",
            callback=lambda _: (tmp_path / "flag").touch(),
        )
    assert 50 <= result.steps < 100
    assert_equal(pathnet.load_layer(tmp_path / "run").weights, result.layer.weights)


@pytest.mark.parametrize(
    ("first", "second", "name"),
    [
        (loader(), loader(1 - Y), "targets"),
        (loader(), loader(x=X / 2), "inputs"),
        (loader(), loader(size=50), "batch size"),
        (loader(), {}, "data"),
        ({}, loader(), "data"),
        ({"loss": F.l1_loss}, {"loss": F.huber_loss}, "loss"),
        ({"schedule": lambda step: 1}, {"schedule": lambda step: 1 / (1 + step)}, "schedule"),
    ],
)
def test_resuming_refuses_another_loader_loss_or_schedule(tmp_path, first, second, name):
    fit(steps=30, checkpoint=tmp_path / "run", **first)
    fit(steps=30, checkpoint=tmp_path / "run", resume=True, **first)
    with pytest.raises(ValueError, match=f"another run's checkpoint: its.* {name}"):
        fit(steps=30, checkpoint=tmp_path / "run", resume=True, **second)


class Stream(IterableDataset):
    def __init__(self, bad_at=None, generator=None):
        self.bad_at, self.generator, self.read = bad_at, generator, 0

    def __iter__(self):
        for index in itertools.count():
            self.read += 1
            rows = torch.randint(len(X), (100,), generator=self.generator)
            yield X[rows], Y[rows] / (index != self.bad_at)


def stream(**options):
    return {"x": DataLoader(Stream(**options), batch_size=None), "y": None}


def test_an_endless_stream_trains_and_resumes(tmp_path):
    data, saving = stream(), {"checkpoint": tmp_path / "run", "resume": True}
    unbroken = fit(**data)
    assert data["x"].dataset.read == 200
    fit(**stream(), **saving, callback=lambda result: result.steps == 100)
    assert_equal(fit(**stream(), **saving).layer.weights, unbroken.layer.weights)


def test_a_loader_with_randomness_of_its_own_resumes_with_a_warning(tmp_path):
    data = {**stream(generator=torch.Generator()), "checkpoint": tmp_path / "run", "resume": True}
    fit(**data, callback=lambda result: True)
    with pytest.warns(UserWarning, match="does not repeat"):
        assert fit(**data).steps == 200


def test_a_bad_batch_keeps_the_work(tmp_path):
    with pytest.raises(ValueError, match="batch's y has NaN") as caught:
        fit(**stream(bad_at=73), checkpoint=tmp_path / "run")
    assert caught.value.result.steps == 73
    assert_equal(pathnet.load_layer(tmp_path / "run").weights, caught.value.result.layer.weights)


def test_format_1_with_a_loader_still_resumes(tmp_path):
    (tmp_path / "run").write_bytes((FIXTURES / "format_1_loader.safetensors").read_bytes())
    options = {"layer": pathnet.TwoLayerReLU(64, 4), "checkpoint": tmp_path / "run", "resume": True}
    with pytest.raises(ValueError, match="its data"):
        fit(**loader(Y[:-1], x=X[:-1]), **options)
    assert fit(**loader(), **options).history.step == [50, 100, 150, 200]


@pytest.mark.parametrize("method", ["adam", "proximal"])
def test_autocast_does_not_keep_stale_weights(method):
    options = {"method": method, "lr": 0.01, "steps": 300}
    with torch.autocast("cpu", torch.bfloat16):
        mixed = fit(**options)
    assert mixed.history.loss[-1] == pytest.approx(fit(**options).history.loss[-1], rel=0.3)


@pytest.mark.parametrize(
    "mode", [lambda: torch.device("meta"), torch.inference_mode, torch.no_grad]
)
def test_the_default_device_and_the_grad_mode_do_not_matter(mode, tmp_path):
    layer, data, target = (
        pathnet.TwoLayerReLU(64, 40),
        loader(),
        pathnet.FourierTarget([[1.0]], [1.0], [0.0]),
    )

    def results(name):
        torch.manual_seed(0)
        trained = fit(
            layer, seed=None, steps=400, checkpoint=tmp_path / name, validation=(X, Y)
        ).layer
        return [
            *pathnet.load_layer(tmp_path / name).weights,
            fit(layer, **data, loss=F.huber_loss).layer(X),
            fit(layer, method="proximal", steps=5).layer(X),
            pathnet.fit_for_certificate(X, Y, steps=8, progress=False).layer(X),
            pathnet.subsample(pathnet.prune(trained, 0.1), 5)(X),
            pathnet.certified_radius(trained, X, threshold=0.5),
            pathnet.certify_classifier(trained, X, Y).bound + X[0],
            pathnet.data.load("digits").x_test,
            target(X[:, :1]),
        ]

    expected = results("plain")
    with mode():
        found = results("changed")
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_any_table_of_numbers_is_taken():
    numbers = (X[:200, :4] * 16).long().numpy()
    numbers[:, 0] = numbers[:, 2] > 5
    frame = pd.DataFrame(numbers).astype({0: bool, 1: "Int64", 2: "Float32", 3: "category"})
    layer, labels = pathnet.TwoLayerReLU(4, 9, 3), numbers[:, 1] % 3

    def results(x, y):
        trained = fit(layer, x, y, loss="cross_entropy", steps=20).layer
        return [
            trained.hidden_weight,
            pathnet.certified_radius(trained, x),
            X[0] + pathnet.data.accuracy(trained, x, y),
        ]

    expected = results(torch.tensor(numbers).float(), torch.tensor(labels))
    tables = (
        frame,
        numbers.tolist(),
        numbers.astype(np.longdouble),
        numbers.astype(">u2"),
        numbers.astype(np.uint8),
    )
    for table, column in zip(tables, itertools.cycle([pd.DataFrame(labels), labels.astype(float)])):
        assert_equal(results(table, column), expected)
    frame.iloc[3, 1] = pd.NA
    with pytest.raises(TypeError, match="other than numbers"):
        results(frame, labels)
