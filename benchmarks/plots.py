"""Plots, drawn from the benchmarks' CSV files and saved beside them."""

from pathlib import Path

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from benchmarks.measure import read_csv

PAPER = {"n": "100", "d": "784", "m": "10000"}
AXES = {"n": "batch size", "d": "inputs", "m": "width"}
COLOURS = {
    "pathnet": "#c0392b",
    "eager": "#7f8c8d",
    "compile": "#2471a3",
    "eager-onednn": "#229954",
}


def layer(path: Path) -> None:
    """Time against each size, with the other two at the paper's values."""
    shown = {"k": "1", "dtype": "float32", "density": "1"}
    rows = [row for row in read_csv(path) if shown.items() <= row.items()]
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    panels = figure.subplots(1, 3)
    for axes, (varied, label) in zip(panels, AXES.items(), strict=True):
        line = [row for row in rows if all(row[s] == v for s, v in PAPER.items() if s != varied)]
        line = sorted(line or rows, key=lambda row: int(row[varied]))
        for name, colour in COLOURS.items():
            if own := [row for row in line if row["contender"] == name]:
                sizes = [int(row[varied]) for row in own]
                median, low, high = (
                    [float(r[f"{q}_ms"]) for r in own] for q in ("median", "q20", "q80")
                )
                axes.plot(sizes, median, "o-", color=colour, label=name, markersize=4)
                axes.fill_between(sizes, low, high, color=colour, alpha=0.2, linewidth=0)
        fixed = ", ".join(
            f"{AXES[size]} {value}" for size, value in PAPER.items() if size != varied
        )
        axes.set(xscale="log", yscale="log", xlabel=f"{label}  ({fixed})")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("milliseconds")
    panels[0].legend()
    figure.suptitle(f"Forward and backward with the path norm, float32: {rows[0]['hardware']}")
    figure.savefig(path.with_suffix(".png"), dpi=110)


def sweep(path: Path) -> None:
    """A heat map of the speed-up over eager. A star marks a case past the allowed slow-down."""
    rows = read_csv(path)
    modes = list(dict.fromkeys(row["mode"] for row in rows))
    down = sorted({(int(row["m"]), int(row["d"])) for row in rows})
    across = sorted({(int(row["k"]), int(row["n"])) for row in rows})
    figure = Figure(figsize=(10, 4 * len(modes)), layout="constrained")
    for axes, mode in zip(figure.subplots(len(modes), squeeze=False)[:, 0], modes, strict=True):
        grid = np.full((len(down), len(across)), np.nan)
        for row in (row for row in rows if row["mode"] == mode):
            i = down.index((int(row["m"]), int(row["d"])))
            j = across.index((int(row["k"]), int(row["n"])))
            grid[i, j] = float(row["speed_up"])
            text = f"{grid[i, j]:.2f}"[:4] + "*" * (row["slower"] == "True")
            axes.text(
                j, i, text, ha="center", va="center", size=8, color="w" if grid[i, j] > 4 else "k"
            )
        axes.imshow(grid, cmap="RdBu", norm=LogNorm(1 / 8, 8), aspect="auto")
        axes.set_xticks(range(len(across)), [f"k={k}\nn={n}" for k, n in across], size=7)
        axes.set_yticks(range(len(down)), [f"m={m}, d={d}" for m, d in down], size=8)
        axes.set_title(mode)
    figure.suptitle(f"Speed-up over eager: {rows[0]['hardware']}\n* slower by over 5% and 20 µs")
    figure.savefig(path.with_suffix(".png"), dpi=100)


def certificate(path: Path) -> None:
    rows = read_csv(path)
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for row in rows:
        point = 100 * float(row["test_accuracy"]), float(row["certified_error"])
        axes.plot(*point, "o", color=COLOURS["compile" if "hinge" in row["method"] else "pathnet"])
        axes.annotate(row["method"], point, (5, 4), textcoords="offset points", size=8)
    baseline = float(rows[0]["larger_class_error"])
    axes.axhline(baseline, color="k", linestyle="--", linewidth=1, label="always the larger class")
    axes.set(xlabel="test accuracy, %", ylabel="certified error, δ = 0.05")
    axes.margins(x=0.22, y=0.1)
    axes.legend()
    axes.grid(alpha=0.3)
    figure.savefig(path.with_suffix(".png"), dpi=100)


def curves(path: Path) -> None:
    rows = read_csv(path)
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(row["contender"] for row in rows):
        points = [
            (float(r["seconds"]), float(r["objective"])) for r in rows if r["contender"] == name
        ]
        axes.plot(*zip(*points, strict=True), "o-", markersize=3, label=name)
    axes.set(
        xscale="log", yscale="log", xlabel="seconds", ylabel="objective", title=rows[0]["hardware"]
    )
    axes.legend()
    axes.grid(alpha=0.3, which="both")
    figure.savefig(path.with_suffix(".png"), dpi=100)
