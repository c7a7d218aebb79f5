"""Plots, drawn from the benchmarks' CSV files and saved beside them."""

from pathlib import Path

from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from pathnet.io import tables

PAPER = {"n": 100, "d": 784, "m": 10_000}
AXES = {"n": "batch size", "d": "inputs", "m": "width"}
COLOURS = {
    "pathnet": "#c0392b",
    "eager": "#7f8c8d",
    "compile": "#2471a3",
    "eager-onednn": "#229954",
}


def layer(path: Path) -> None:
    """Time against each size, with the other two at the paper's values."""
    rows = tables.frame(path).query("k == 1 and dtype == 'float32' and density == 1")
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    panels = figure.subplots(1, 3)
    for axes, (varied, label) in zip(panels, AXES.items(), strict=True):
        line = rows.query(" and ".join(f"{s} == {v}" for s, v in PAPER.items() if s != varied))
        for name, own in (line if len(line) else rows).sort_values(varied).groupby("contender"):
            sizes, colour = own[varied], COLOURS[name]
            axes.plot(sizes, own.median_ms, "o-", color=colour, label=name, markersize=4)
            axes.fill_between(sizes, own.q20_ms, own.q80_ms, color=colour, alpha=0.2, linewidth=0)
        fixed = ", ".join(
            f"{AXES[size]} {value}" for size, value in PAPER.items() if size != varied
        )
        axes.set(xscale="log", yscale="log", xlabel=f"{label}  ({fixed})")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("milliseconds")
    panels[0].legend()
    figure.suptitle(f"Forward and backward with the path norm, float32: {rows.hardware.iloc[0]}")
    figure.savefig(path.with_suffix(".png"), dpi=110)


def sweep(path: Path) -> None:
    """A heat map of the speed-up over eager. A star marks a case past the allowed slow-down."""
    rows = tables.frame(path)
    modes = rows.groupby("mode", sort=False)
    figure = Figure(figsize=(10, 4 * len(modes)), layout="constrained")
    panels = figure.subplots(len(modes), squeeze=False)[:, 0]
    for axes, (mode, own) in zip(panels, modes, strict=True):
        grid = own.pivot_table("speed_up", ["m", "d"], ["k", "n"])
        for row in own.itertuples():
            place = grid.columns.get_loc((row.k, row.n)), grid.index.get_loc((row.m, row.d))
            text = f"{row.speed_up:.2f}"[:4] + ("*" if row.slower else "")
            colour = "white" if row.speed_up > 4 else "black"
            axes.annotate(text, place, ha="center", va="center", size=8, color=colour)
        axes.imshow(grid, cmap="RdBu", norm=LogNorm(1 / 8, 8), aspect="auto")
        axes.set_xticks(range(grid.shape[1]), [f"k={k}\nn={n}" for k, n in grid.columns], size=7)
        axes.set_yticks(range(len(grid)), [f"m={m}, d={d}" for m, d in grid.index], size=8)
        axes.set_title(mode)
    figure.suptitle(f"Speed-up over eager: {rows.hardware.iloc[0]}\n* slower by over 5% and 20 µs")
    figure.savefig(path.with_suffix(".png"), dpi=100)


def certificate(path: Path) -> None:
    rows = tables.frame(path)
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for row in rows.itertuples():
        point = 100 * row.test_accuracy, row.certified_error
        axes.plot(*point, "o", color=COLOURS["compile" if "hinge" in row.method else "pathnet"])
        axes.annotate(row.method, point, (5, 4), textcoords="offset points", size=8)
    baseline = rows.larger_class_error.iloc[0]
    axes.axhline(baseline, color="k", linestyle="--", linewidth=1, label="always the larger class")
    axes.set(xlabel="test accuracy, %", ylabel="certified error, δ = 0.05")
    axes.margins(x=0.22, y=0.1)
    axes.legend()
    axes.grid(alpha=0.3)
    figure.savefig(path.with_suffix(".png"), dpi=100)


def curves(path: Path) -> None:
    rows = tables.frame(path)
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for name, own in rows.groupby("contender", sort=False):
        axes.plot(own.seconds, own.objective, "o-", markersize=3, label=name)
    axes.set(
        xscale="log",
        yscale="log",
        xlabel="seconds",
        ylabel="objective",
        title=rows.hardware.iloc[0],
    )
    axes.legend()
    axes.grid(alpha=0.3, which="both")
    figure.savefig(path.with_suffix(".png"), dpi=100)
