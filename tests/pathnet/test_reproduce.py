"""`pathnet reproduce`, on its quick grids. The small digits stand in for MNIST and CIFAR-10."""

from pathlib import Path

import pytest

import pathnet
from pathnet.cli.main import main
from pathnet.experiments import EXPERIMENTS, classification
from pathnet.io import tables


@pytest.fixture
def reproduce(tmp_path, monkeypatch):
    def digits(name, folder, n):
        return pathnet.data.load("digits", n=min(n, 1400))

    def run(name, *flags):
        code = main(["reproduce", name, "--quick", "--out", str(tmp_path), *flags])
        if code:
            return code
        assert (tmp_path / f"{name}-quick.png").stat().st_size > 5000
        assert (tmp_path / f"{name}-quick.md").read_text().startswith("| ")
        assert not list(tmp_path.glob("*.safetensors"))
        return tables.read(tmp_path / f"{name}-quick.csv")

    monkeypatch.setattr(classification, "_load", digits)
    return run


def test_table2_stands_beside_the_paper(reproduce, capsys):
    rows = reproduce("table2")
    assert len(rows) == 9
    assert all(row["test_accuracy"] > 65 for row in rows)
    assert "87.4 / 86.9 / 0.14" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["width", "init"])
def test_the_unpenalised_norm_grows(reproduce, name):
    norms = [row["norm_over_root_n"] for row in reproduce(name, "--only", "data=mnist", "lam=0")]
    assert len(norms) == 3
    assert norms == sorted(norms)


def test_approximation_meets_its_bounds(reproduce):
    assert all(
        r["error"] < r["bound"] and r["norm_over_gamma"] <= 4 for r in reproduce("approximation")
    )


def test_rates_meet_proposition_7(reproduce):
    assert all(row["norm"] < row["norm_bound"] for row in reproduce("rates", "--only", "noise=0.3"))


def test_a_second_call_runs_only_what_is_missing(reproduce, monkeypatch):
    first, seeds, fit = reproduce("rates", "--only", "n=64"), [], pathnet.fit
    monkeypatch.setattr(pathnet, "fit", lambda *a, **k: seeds.append(k["seed"]) or fit(*a, **k))
    assert reproduce("rates", "--only", "n=64", "--seeds", "2")[:2] == first
    assert seeds == [1, 1]


def test_no_shrink_keeps_the_width_and_a_file_of_its_own(reproduce, tmp_path):
    flags = ["--only", "data=mnist", "n=100", "lam=0.1"]
    (dropped,) = reproduce("table2", *flags)
    assert dropped["final_width"] < 256
    assert reproduce("table2", "--no-shrink", *flags) == [dropped]
    (kept,) = tables.read(tmp_path / "table2-quick-no-shrink.csv")
    assert kept["final_width"] == 256


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_the_published_results_give_the_published_tables(name):
    for path in (Path(__file__).parents[2] / "docs/results").glob(f"{name}*.csv"):
        table = EXPERIMENTS[name].table(tables.frame(path))
        assert f"{table}\n" == path.with_suffix(".md").read_text()


def test_a_filter_that_matches_nothing_is_named(reproduce, capsys):
    assert reproduce("width", "--only", "colour=red") == 2
    assert "no run has colour=red" in capsys.readouterr().err
    assert reproduce("width", "--width", "8") == 2
    assert "varies the width" in capsys.readouterr().err
