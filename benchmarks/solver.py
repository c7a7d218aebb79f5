"""The default `fit` beside the plain recipe, from a wide and a narrow start. Writes solver.csv.

Objectives are on all the data, in float64, and are geometric means over the seeds.
"""

import statistics
from collections.abc import Iterator

import torch

import pathnet
from benchmarks import measure
from benchmarks.problems import HALVES, Maker, Problem
from pathnet.optim import losses

WIDE, NARROW = 2048, 128


def solve(
    problem: Problem, width: int, shrink: bool, seed: int, device: torch.device
) -> tuple[float, ...]:
    """The objective, and the final width."""
    x, y, penalty, options, outputs = problem
    generator = torch.Generator().manual_seed(seed)
    layer = pathnet.TwoLayerReLU(x.shape[1], width, outputs, generator=generator, device=device)
    result = pathnet.fit(
        layer, x, y, penalty=penalty, shrink=shrink, seed=seed, progress=False, **options
    )
    layer = result.layer.cpu().double()
    with torch.no_grad():
        output, norm = layer(x.double(), return_path_norm=True)
    loss = losses.resolve(options.get("loss", "squared"))(output, y)
    return float(loss + penalty * norm), layer.width


def run(half: str, make: Maker, seeds: int, device: torch.device) -> Iterator[measure.Row]:
    torch.manual_seed(0)
    problem = make()
    row: dict[str, float] = {}
    for name, width, shrink in [
        ("wide", WIDE, True), ("narrow", NARROW, True),
        ("plain_wide", WIDE, False), ("plain_narrow", NARROW, False),
    ]:  # fmt: skip
        found = [solve(problem, width, shrink, seed, device) for seed in range(seeds)]
        means = map(statistics.geometric_mean, zip(*found, strict=True))
        row.update(zip((name, f"{name}_width"), means, strict=True))
    yield {
        **{"half": half, "problem": make.__name__.replace("_", " "), "penalty": problem.penalty},
        "wide_over_plain": row["wide"] / row["plain_wide"],
        "narrow_over_plain": row["narrow"] / row["plain_narrow"],
        "wide_over_narrow": row["wide"] / row["narrow"],
        **row,
    }


def main() -> None:
    options = measure.arguments(__doc__).parse_args()
    chosen = [(half, make) for half, makers in HALVES.items() for make in makers]
    chosen, seeds = (chosen[4:7], 1) if options.quick else (chosen, 3)
    rows = measure.reported(row for each in chosen for row in run(*each, seeds, options.device))
    measure.record(options.out / "solver.csv", rows, options.device)


if __name__ == "__main__":
    main()
