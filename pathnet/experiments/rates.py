"""Theorem 5: the estimator's error against n and m, and Proposition 7's bound on its norm."""

import itertools
from typing import TYPE_CHECKING

import torch

import pathnet
from pathnet.experiments.approximation import fixed_target, uniform_inputs
from pathnet.experiments.runner import Context, Experiment
from pathnet.experiments.summary import curve, markdown, slope
from pathnet.io.tables import Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

D = 2
LAMBDAS = (4, 0.01)  # the theorem's least, and a practical one
NOISES = (0, 0.3)


def _grid(quick: bool) -> list[Row]:
    """Return the runs. Those at λ = 4 have more rows, or their best network would be zero."""
    runs = []
    for lam, noise in itertools.product(LAMBDAS, NOISES):
        sizes = [4**power for power in (range(8, 12) if lam == 4 else range(3, 8))]
        widths, steps = [4, 8, 16, 32, 64], 10_000
        if quick:
            sizes, widths, steps = sizes[:2], widths[:2], 500
        shared = {"lam": lam, "noise": noise, "steps": steps}
        runs += [{"varied": "n", "n": n, "width": 256, **shared} for n in sizes]
        runs += [{"varied": "width", "n": sizes[-1], "width": m, **shared} for m in widths]
    return runs


def _measure(run: Row, context: Context) -> Row:
    target, n = fixed_target(D), run["n"]
    x, x_test = uniform_inputs(n, D), uniform_inputs(20_000, D)
    y = target(x) + run["noise"] * torch.randn(n, 1)
    # Normal noise of deviation s has P(|ξ| > t) ≤ 2 exp(−t²/σ) with σ = 2s².
    truncation = pathnet.truncation_level(n, sigma=2 * run["noise"] ** 2)
    loss = pathnet.TruncatedSquared(truncation)
    penalty = pathnet.theorem_penalty(run["lam"], n, D, truncation)
    options = {
        "penalty": penalty,
        "loss": loss,
        "lr": 1e-2,
        "steps": run["steps"],
        "seed": run["seed"],
    }
    layer = context.fit(pathnet.TwoLayerReLU(D, run["width"]), x, y, **options).cpu()

    @torch.no_grad()
    def objective(network: pathnet.TwoLayerReLU) -> float:
        output, norm = network(x, return_path_norm=True)
        return float(loss(output, y) + penalty * (1 + norm))

    return {
        "error": float((layer(x_test).clamp(-1, 1) - target(x_test)).square().mean()),
        "norm": float(layer.path_norm()),
        "norm_bound": objective(target.to_network(max(1, run["width"] - 3))) / penalty,
    }


def _table(rows: "DataFrame") -> str:
    lines = []
    for (varied, lam, noise), group in rows.groupby(["varied", "lam", "noise"]):
        sizes, fraction = group[varied], (group["norm"] / group["norm_bound"]).max()
        found, paper = slope(group, varied, "error"), -0.5 if varied == "n" else -1
        lines.append(
            [
                f"{varied}, {min(sizes):.0f} to {max(sizes):.0f}",
                lam,
                noise,
                f"{found:.2f}",
                paper,
                f"{fraction:.2f}",
            ]
        )
    header = [
        "Against",
        "λ",
        "Noise",
        "Slope of the error",
        "Theorem 5's",
        "Largest P over Proposition 7's bound",
    ]
    return markdown(header, lines)


def _plot(rows: "DataFrame", figure: "Figure") -> None:
    panels = figure.subplot_mosaic([["n", "width", "norm"]])
    for index, ((lam, noise), group) in enumerate(rows.groupby(["lam", "noise"])):
        style = {"color": f"C{index}", "label": f"λ = {lam:g}, noise {noise:g}"}
        for varied, line in group.groupby("varied"):
            curve(panels[varied], line, varied, "error", **style)
            if varied == "n":
                curve(panels["norm"], line, "n", "norm", **style)
                curve(
                    panels["norm"],
                    line,
                    "n",
                    "norm_bound",
                    color=f"C{index}",
                    marker="",
                    linestyle="--",
                )
    for name in ("n", "width"):
        panels[name].set(xscale="log", yscale="log", xlabel=name, ylabel="squared error")
    panels["norm"].set(
        xscale="log", yscale="log", xlabel="n", ylabel="path norm (dashed: its bound)"
    )
    panels["width"].set_xscale("log", base=2)
    figure.legend(*panels["n"].get_legend_handles_labels(), loc="outside upper center", ncols=4)


EXPERIMENT = Experiment(_grid, _measure, _table, _plot)
