"""Theorem 2: sampled networks approach a Fourier target as 1/m, in any dimension."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

import pathnet
from pathnet.experiments.runner import Context, Experiment
from pathnet.experiments.summary import cell, curve, markdown, slope
from pathnet.io.tables import Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


def fixed_target(d: int) -> pathnet.FourierTarget:
    """Return four waves with ‖ω‖₁ = 3 on at most two inputs each. Then |f| ≤ 1 and γ = 9."""
    generator = torch.Generator().manual_seed(0)
    frequencies = torch.zeros(4, d)
    for row in frequencies:
        row[torch.randperm(d, generator=generator)[:2]] = torch.randn(
            min(2, d), generator=generator
        )
    frequencies *= 3 / frequencies.abs().sum(1, keepdim=True)
    return pathnet.FourierTarget(frequencies, [0.25] * 4, [0.3, -0.6, 2.8, 0.9])


def uniform_inputs(n: int, d: int) -> Tensor:
    return 2 * torch.rand(n, d) - 1


def _grid(quick: bool) -> list[Row]:
    return [
        {"d": d, "width": 4**power} for d in (2, 10, 100) for power in range(2, 6 if quick else 9)
    ]


@torch.no_grad()
def _measure(run: Row, context: Context) -> Row:
    target, x = fixed_target(run["d"]), uniform_inputs(4096, run["d"]).to(context.device)
    layer = target.to_network(run["width"]).to(context.device)
    sampled = (w[..., :-3] for w in (layer.hidden_bias, layer.output_weight) if w is not None)
    return {
        "error": float((layer(x) - target(x)).square().mean()),
        "bound": 4 * target.spectral_norm**2 / run["width"],
        "norm_over_gamma": float(pathnet.functional.path_norm(layer.hidden_weight[:-3], *sampled))
        / target.spectral_norm,
    }


def _table(rows: "DataFrame") -> str:
    lines = [
        [
            d,
            f"{slope(group, 'width', 'error'):.2f}",
            cell(group["error"] / group["bound"], ".2g"),
            f"{group['norm_over_gamma'].max():.2f}",
        ]
        for d, group in rows.groupby("d")
    ]
    header = ["d", "Slope of the error in m", "Error over 4γ²/m", "Largest P/γ"]
    return markdown(header, [*lines, ["Theorem 2", "-1", "at most 1 (as printed, 4)", "at most 4"]])


def _plot(rows: "DataFrame", figure: "Figure") -> None:
    errors, norms = figure.subplots(1, 2)
    for d, group in rows.groupby("d"):
        curve(errors, group, "width", "error", label=f"d = {d:g}", elinewidth=0, capsize=0)
        curve(norms, group, "width", "norm_over_gamma")
    curve(errors, rows, "width", "bound", label="4γ²/m", color="k", marker="", linestyle="--")
    norms.axhline(4, color="k", linestyle="--")
    errors.set(xscale="log", yscale="log", xlabel="width m", ylabel="mean squared error")
    norms.set(xscale="log", xlabel="width m", ylabel="P/γ of the sampled neurons", ylim=(0, 4.3))
    errors.legend()


EXPERIMENT = Experiment(_grid, _measure, _table, _plot)
