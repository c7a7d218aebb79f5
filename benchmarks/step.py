"""One whole training step, and the proximal step. Writes step.csv and prox.csv."""

import copy
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import pathnet
from benchmarks import measure, peers

# n, d, m
CASES = [(100, 784, 10_000), (100, 3072, 10_000), (100, 784, 128)]


def run_step(n: int, d: int, m: int, device: torch.device, budget: float) -> Iterator[measure.Row]:
    torch.manual_seed(0)
    layer = pathnet.TwoLayerReLU(d, m, device=device)
    eager, compiled = (copy.deepcopy(layer).to_sequential() for _ in range(2))
    x, target = torch.randn(n, d, device=device), torch.randn(n, 1, device=device)
    steps: dict[str, Callable[[Tensor, Tensor], object]] = {
        "pathnet": pathnet.FusedAdam(layer, penalty=peers.PENALTY, graph=True).train_step,
        "eager": peers.stepper(eager, peers.objective(eager), fused=False),
        "compile": peers.stepper(compiled, peers.compiled(peers.objective(compiled)), fused=True),
    }
    contenders = {name: functools.partial(step, x, target) for name, step in steps.items()}
    product = functools.partial(
        torch.mm, x, torch.randn(m, d, device=device).T, out=x.new_empty(n, m)
    )
    timings = measure.race({**contenders, "product": product}, device, budget)
    for name, work in contenders.items():
        yield {
            **{"n": n, "d": d, "m": m, "contender": name},
            **timings[name]._asdict(),
            "over_pathnet": timings[name].median_ms / timings["pathnet"].median_ms,
            "peak_mb": measure.peak_megabytes(work, device)[0],
            "floor_ms": measure.floor_ms(4 * n * d * m, 7 * 4 * m * d, device, torch.float32),
            "product_ms": timings["product"].median_ms,
        }


def run_prox(d: int, m: int, k: int, device: torch.device, budget: float) -> Iterator[measure.Row]:
    layer = pathnet.TwoLayerReLU(d, m, k, device=device)
    step = 1e-3 * peers.PENALTY
    by_sorting = pathnet.use_backend("reference")(pathnet.prox_)
    contenders = {
        "pathnet": functools.partial(pathnet.prox_, layer, step),
        "torch-sort": functools.partial(by_sorting, copy.deepcopy(layer), step),
    }
    timings = measure.race(contenders, device, budget)
    for name, timing in timings.items():
        ratio = timing.median_ms / timings["pathnet"].median_ms
        yield {"d": d, "m": m, "k": k, "contender": name, **timing._asdict(), "over_pathnet": ratio}


def main() -> None:
    options = measure.arguments(__doc__).parse_args()
    device, budget = (
        options.device,
        0.1 if options.quick else 2.0 if options.device.type == "cuda" else 8.0,
    )
    cases = [(100, 64, 500)] if options.quick else CASES
    rows = measure.reported(row for case in cases for row in run_step(*case, device, budget))
    measure.write_csv(options.out / "step.csv", rows, device)
    _, d, m = cases[0]
    rows = measure.reported(row for k in (1, 10) for row in run_prox(d, m, k, device, budget / 4))
    measure.write_csv(options.out / "prox.csv", rows, device)


if __name__ == "__main__":
    main()
