"""Solves −Δu = f on [−1, 1]², with u = 0 on the edge, by the Deep Ritz method with the path norm.

The solution minimises the mean of ½|∇u|² − f u. The same training then runs in plain PyTorch.
"""

import argparse
import copy
import math
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

import pathnet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--width", type=int, default=2000)
parser.add_argument("--steps", type=int, default=800)
parser.add_argument("--out", type=Path, default=Path("deep_ritz.png"), help="the plot")
options = parser.parse_args()

BATCH, PENALTY, SIDE = 1024, 1e-5, 101
Network = Callable[[pathnet.TwoLayerReLU, Tensor], tuple[Tensor, Tensor]]


def solution(x: Tensor) -> Tensor:
    return torch.sin(math.pi * x).prod(1)


def source(x: Tensor) -> Tensor:
    return 2 * math.pi**2 * solution(x)


def fused(layer: pathnet.TwoLayerReLU, x: Tensor) -> tuple[Tensor, Tensor]:
    return layer(x, return_path_norm=True)


def plain(layer: pathnet.TwoLayerReLU, x: Tensor) -> tuple[Tensor, Tensor]:
    b, c, a = layer.hidden_weight, layer.hidden_bias, layer.output_weight
    assert c is not None
    norm = a[0].abs() @ (b.abs().sum(1) + c.abs()).square()
    return F.linear(F.linear(x, b, c).relu().square(), a), norm


def zero_on_the_edge(y: Tensor, x: Tensor) -> Tensor:
    return y[:, 0] * (1 - x[:, 0].square()) * (1 - x[:, 1].square())


torch.manual_seed(0)
start = pathnet.TwoLayerReLU(2, options.width, power=2, bias_scale=1.0, init_scale=0.5)
grid = torch.cartesian_prod(*[torch.linspace(-1, 1, SIDE)] * 2)


def solve(name: str, network: Network) -> Tensor:
    """The trained u on the grid."""
    layer, points = copy.deepcopy(start), torch.quasirandom.SobolEngine(2, scramble=True, seed=1)
    optimizer = torch.optim.Adam(layer.parameters(), 0.02, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    began = time.perf_counter()
    for _ in range(options.steps):
        x = (2 * points.draw(BATCH) - 1).requires_grad_()
        y, norm = network(layer, x)
        u = zero_on_the_edge(y, x)
        (gradient,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        energy = (gradient.square().sum(1) / 2 - source(x.detach()) * u).mean()
        optimizer.zero_grad()
        (energy + PENALTY * norm).backward(inputs=list(layer.parameters()))
        optimizer.step()
        schedule.step()
    seconds = time.perf_counter() - began

    with torch.no_grad():
        y, norm = network(layer, grid)
    u = zero_on_the_edge(y, grid)
    error = (u - solution(grid)).norm() / solution(grid).norm()
    print(f"{name:>7}: {seconds:5.1f} s, relative error {error:.2%}, path norm {norm:.0f}")
    return u


found = solve("pathnet", fused)
figure = Figure(figsize=(9, 3.8), layout="constrained")
panels = {"Deep Ritz solution": found, "Its error": found - solution(grid)}
for axes, (title, values) in zip(figure.subplots(1, 2), panels.items(), strict=True):
    image, limit = values.view(SIDE, SIDE).T, float(values.abs().max())
    drawn = axes.imshow(
        image, "RdBu_r", vmin=-limit, vmax=limit, origin="lower", extent=(-1, 1, -1, 1)
    )
    axes.set(title=title, xlabel="x₁", ylabel="x₂")
    figure.colorbar(drawn)
figure.savefig(options.out)
solve("eager", plain)
