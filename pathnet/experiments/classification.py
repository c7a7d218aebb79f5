"""Table 2, Figure 1 (width) and Figure 2 (initial scale), on MNIST and CIFAR-10."""

import functools
import itertools
import math
from typing import TYPE_CHECKING

import pathnet
from pathnet.data import accuracy
from pathnet.experiments.runner import Context, Experiment
from pathnet.experiments.summary import cell, curve, markdown
from pathnet.io.tables import Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

# (data, n, λ): training accuracy, test accuracy and P/√n.
PAPER = {
    ("mnist", 60_000, 0.1): (98.1, 97.8, 0.27),
    ("mnist", 100, 0.1): (100, 74.9, 0.41),
    ("cifar10", 10_000, 0.1): (87.4, 86.9, 0.14),
    ("cifar10", 100, 0.1): (91.0, 72.0, 0.43),
    ("mnist", 60_000, 0): (100, 98.8, 58),
    ("mnist", 100, 0): (100, 78.7, 162),
    ("cifar10", 10_000, 0): (100, 84.5, 58),
    ("cifar10", 100, 0): (100, 70.5, 507),
}
SIZES = {"mnist": 60_000, "cifar10": 10_000}
LAMBDAS = (0.1, 0)

_load = functools.lru_cache(maxsize=1)(pathnet.data.load)


def _settings(data: str, n: int, lam: float, quick: bool, **changes: float) -> Row:
    width, steps = (256, 500) if quick else (10_000, 10_000)
    return {"data": data, "n": n, "lam": lam, "width": width, "kappa": 1, "steps": steps, **changes}


def _measure(run: Row, context: Context) -> Row:
    x, y, x_test, y_test = _load(run["data"], context.data_dir, n=run["n"])
    n, d = x.shape
    layer = pathnet.TwoLayerReLU(d, run["width"], init_scale=run["kappa"])
    penalty = pathnet.experiment_penalty(run["lam"], n, d)
    layer = context.fit(layer, x, y, penalty=penalty, steps=run["steps"], seed=run["seed"])
    norm = float(layer.path_norm())
    return {
        "train_accuracy": 100 * accuracy(layer, x, y, threshold=0.5),
        "test_accuracy": 100 * accuracy(layer, x_test, y_test, threshold=0.5),
        "norm_over_root_n": norm / math.sqrt(n),
        "equation_5_gap": pathnet.paper_gap(norm, n, d),
        "regression_bound": pathnet.certify_regressor(layer, x, y).bound,
        "final_width": layer.width,
    }


def _table_2_grid(quick: bool) -> list[Row]:
    return [_settings(*row, quick) for row in [*PAPER, ("mnist", 60_000, 0.03)]]


def _table_2(rows: "DataFrame") -> str:
    header = [
        "Data",
        "n",
        "λ",
        "Seeds",
        "Train %",
        "Test %",
        "P/√n",
        "Paper",
        "Eq. 5 gap",
        "Theorem 4 bound",
    ]
    lines = [
        [
            *key,
            len(group),
            *(cell(group[f"{split}_accuracy"], ".1f") for split in ("train", "test")),
            cell(group["norm_over_root_n"]),
            " / ".join(map(str, PAPER.get(key, ()))),
            *(f"{group[name].mean():.1f}" for name in ("equation_5_gap", "regression_bound")),
        ]
        for key, group in rows.groupby(["data", "n", "lam"])
    ]
    return markdown(header, lines)


def _plot_table_2(rows: "DataFrame", figure: "Figure") -> None:
    found = rows.groupby(["data", "n", "lam"])
    labels = [f"{data}, n={n:g}, λ={lam:g}" for data, n, lam in found.groups]
    panels = figure.subplots(1, 2, sharey=True)
    for column, axes, name in zip(
        (1, 2), panels, ("test_accuracy", "norm_over_root_n"), strict=True
    ):
        means, spreads = found[name].mean(), found[name].std().fillna(0)
        axes.errorbar(means, labels, xerr=spreads, fmt="o", label="pathnet")
        paper = [PAPER[key][column] if key in PAPER else math.nan for key in means.index]
        axes.plot(paper, labels, "x", label="paper", zorder=3)
        axes.grid(alpha=0.3)
    panels[0].set(xlabel="test accuracy, %")
    panels[1].set(xlabel="P/√n", xscale="log")
    panels[0].legend()


def _width_grid(quick: bool) -> list[Row]:
    widths = [4**power for power in range(2, 5 if quick else 9)]
    cases = itertools.product(SIZES.items(), LAMBDAS, widths)
    return [_settings(data, n, lam, quick, width=width) for (data, n), lam, width in cases]


def _init_grid(quick: bool) -> list[Row]:
    cases = itertools.product(
        SIZES, LAMBDAS, (0.01, 1, 50) if quick else (0.01, 0.1, 1, 5, 10, 30, 50)
    )
    return [_settings(data, 100, lam, quick, kappa=kappa) for data, lam, kappa in cases]


def _figure_table(claim: str, rows: "DataFrame") -> str:
    lines = [
        [*key, len(group), cell(group["test_accuracy"], ".1f"), cell(group["norm_over_root_n"])]
        for key, group in rows.groupby(["data", "lam", "width", "kappa"])
    ]
    table = markdown(["Data", "λ", "Width", "κ", "Seeds", "Test %", "P/√n"], lines)
    return f"{table}\n\nThe paper: {claim}"


def _plot_figure(
    across: str, name: str, style: dict[str, str], rows: "DataFrame", figure: "Figure"
) -> None:
    found = rows.groupby("data")
    for axes, (data, own) in zip(
        figure.subplots(1, len(found), squeeze=False)[0], found, strict=True
    ):
        for lam, line in own.groupby("lam"):
            curve(axes, line, across, name, label=f"λ = {lam:g}")
        axes.set(title=data, xscale="log", **style)
        axes.legend()


TABLE_2 = Experiment(_table_2_grid, _measure, _table_2, _plot_table_2)
WIDTH = Experiment(
    _width_grid,
    _measure,
    functools.partial(
        _figure_table, "P/√n is almost constant with the penalty, and grows with the width without."
    ),
    functools.partial(
        _plot_figure,
        "width",
        "norm_over_root_n",
        {"xlabel": "width", "ylabel": "P/√n", "yscale": "log"},
    ),
)
INIT = Experiment(
    _init_grid,
    _measure,
    functools.partial(
        _figure_table, "with the penalty, accuracy is steadier, and better at large κ."
    ),
    functools.partial(
        _plot_figure, "kappa", "test_accuracy", {"xlabel": "κ", "ylabel": "test accuracy, %"}
    ),
)
