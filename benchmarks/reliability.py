"""The default `fit` beside the plain recipe, on generated problems. Writes reliability.csv.

The targets for the ratio of their objectives are 1.15 on 99% of the problems, and 1.5 on all.
"""

import statistics
import time
import warnings
from collections import Counter
from collections.abc import Sequence

import torch

import pathnet
from benchmarks import generated, measure


def judged(seed: int, device: torch.device) -> measure.Row:
    problem, found = generated.draw(seed), {}
    layer, x, y, options, description = problem
    for name, shrink in (("plain", False), ("default", True)):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fit set|fit found|every hidden bias")
            start = time.process_time()
            result = pathnet.fit(layer.to(device), x, y, shrink=shrink, progress=False, **options)
            found[f"{name}_seconds"] = time.process_time() - start
        found[name] = problem.objective(result.layer)
    kinds = Counter(event.kind for event in result.events)
    return {
        **{"seed": seed, "ratio": found["default"] / found["plain"], **found},
        **{"start": problem.objective(layer), "final_width": result.layer.width},
        **{kind: kinds[kind] for kind in ("restart", "growth", "undoing", "fallback", "constant")},
        **description,
    }


def summary(rows: Sequence[measure.Row]) -> str:
    ratios = sorted(row["ratio"] for row in rows)
    over = ", ".join(f"{sum(r > most for r in ratios)} over {most}" for most in (1, 1.15, 1.5))
    median, mean = statistics.median(ratios), statistics.geometric_mean(ratios)
    return (
        f"{len(rows)} problems: median {median:.2f}, geometric mean {mean:.2f}, "
        f"worst {ratios[-1]:.2f}; {over}"
    )


def main() -> None:
    parser = measure.arguments(__doc__)
    parser.add_argument("--first", type=int, default=generated.FIRST_UNSEEN, help="the first seed")
    parser.add_argument("--count", type=int, default=200, help="how many problems")
    options = parser.parse_args()
    seeds = range(3) if options.quick else range(options.first, options.first + options.count)
    rows = measure.reported(judged(seed, options.device) for seed in seeds)
    measure.record(options.out / "reliability.csv", rows, options.device)
    print(summary(rows))


if __name__ == "__main__":
    main()
