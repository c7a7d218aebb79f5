"""Forward plus backward of loss + penalty · norm, over n, d, m and k. Writes layer.csv and .png."""

import copy
import functools
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import pathnet
from benchmarks import floors, measure, peers, plots
from pathnet.kernels import oracle


class Case(NamedTuple):
    n: int
    d: int = 784
    m: int = 10_000
    k: int = 1
    density: float = 1.0  # of x's nonzeros
    active: float = 0.5  # about this fraction of the pairs
    dtype: torch.dtype = torch.float32


CASES = [Case(n) for n in (16, 100, 1024, 8192)]
CASES += [Case(100, d) for d in (64, 3072)]
CASES += [Case(2048, 10), Case(2048, 40), Case(2048, 40, k=10)]
CASES += [Case(100, m=m) for m in (1000, 100_000)]
CASES += [Case(100, k=10), Case(1024, k=10), Case(1024, k=10, active=0.25)]
HEADLINE_CASES = [Case(100), Case(8192)]
MNIST_CASES = [Case(n, k=k, density=0.19) for k in (1, 10) for n in (100, 1024)]


def least_work(case: Case, device: torch.device) -> list[floors.Pass]:
    """The forward reads the weights, and the backward reads them and writes their gradient."""
    n, d, m, k, density, active, dtype = case
    density = density if device.type == "cpu" else 1.0
    weights, inputs = dtype.itemsize * m * d, dtype.itemsize * n * d
    part = min(density, floors.backward_part(k, active, device))
    return [
        floors.Pass(n * m * (density * d + k), weights + inputs),
        floors.Pass(n * m * (part * d + 2 * k * (k > 1)), 2 * weights + inputs),
    ]


def run_case(case: Case, device: torch.device, budget: float) -> Iterator[measure.Row]:
    n, d, m, k, density, active, dtype = case
    torch.manual_seed(0)
    layer = pathnet.TwoLayerReLU(d, m, k, device=device, dtype=dtype)
    list(layer.parameters())[1].data += 2**0.5 * statistics.NormalDist().inv_cdf(active)
    model, parameters = layer.to_sequential(), list(layer.parameters())
    x, target = (torch.randn(n, size, device=device, dtype=dtype) for size in (d, k))
    x *= torch.rand(n, d, device=device) < density
    oracle.clear_of_kink_(x, layer.weights, dtype)

    def fused(x: Tensor, target: Tensor) -> Tensor:
        y, norm = layer(x, return_path_norm=True)
        return F.mse_loss(y, target) + peers.PENALTY * norm

    objectives = {"pathnet": fused, "eager": peers.objective(model)}
    objectives["compile"] = peers.compiled(peers.objective(model))
    if peers.wants_onednn(device, dtype):
        objectives["eager-onednn"] = peers.onednn_objective(model)

    def gradients(objective: peers.Objective) -> tuple[Tensor, ...]:
        value = objective(x, target)
        return value.detach(), *torch.autograd.grad(value, parameters)

    contenders = {name: functools.partial(gradients, f) for name, f in objectives.items()}
    wide = copy.deepcopy(model).double()
    value = peers.objective(wide)(x.double(), target.double())
    exact = value.detach(), *torch.autograd.grad(value, list(wide.parameters()))
    eager = contenders["eager"]()
    errors = {
        name: measure.verified_error(f"{name} at {case}", work(), eager, exact)
        for name, work in contenders.items()
    }
    del wide, exact, eager

    timings = measure.race(contenders, device, budget, least_rounds=3)
    for name, work in contenders.items():
        peak, _ = measure.peak_megabytes(work, device)
        yield {
            **case._asdict(),
            "dtype": str(dtype).removeprefix("torch."),
            "contender": name,
            **timings[name]._asdict(),
            "over_pathnet": timings[name].median_ms / timings["pathnet"].median_ms,
            "peak_mb": peak,
            "error": errors[name],
            **floors.distance(timings[name].median_ms, least_work(case, device), device, dtype),
        }


def main() -> None:
    parser = measure.arguments(__doc__)
    parser.add_argument("--headline", action="store_true", help="only the README's shapes")
    options = parser.parse_args()
    cases = HEADLINE_CASES if options.headline else CASES
    if options.device.type == "cuda":
        cases = cases + [case._replace(dtype=torch.bfloat16) for case in HEADLINE_CASES]
    elif not options.headline:
        cases = cases + MNIST_CASES
    if options.quick:
        cases = [Case(128, 400, 64, 2), Case(100, 64, 500)]
    budget = 0.1 if options.quick else 1.0 if options.device.type == "cuda" else 5.0
    rows = measure.reported(r for case in cases for r in run_case(case, options.device, budget))
    measure.record(options.out / "layer.csv", rows, options.device)
    plots.layer(options.out / "layer.csv")


if __name__ == "__main__":
    main()
