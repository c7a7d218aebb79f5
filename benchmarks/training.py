"""The paper's whole run, at λ=0.1 from width 10,000. Writes training.csv.

pathnet's runs are whole. The peers' times are scaled from 200 steps, taken between those runs.
"""

import copy
import functools
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import pathnet
from benchmarks import measure, peers
from pathnet.data import accuracy

SCALED_FROM = 200


def run_peers(
    data: pathnet.data.Dataset, width: int, steps: int, penalty: float
) -> dict[str, float]:
    """Seconds for the whole run, without compilation."""
    x, y, device = data.x_train, data.y_train[:, None], data.x_train.device
    layer = pathnet.TwoLayerReLU(x.shape[1], width, device=device)
    eager, compiled = (copy.deepcopy(layer).to_sequential() for _ in range(2))
    narrow = pathnet.TwoLayerReLU(x.shape[1], 128, device=device).to_sequential()
    steppers = {
        "eager": peers.stepper(eager, peers.objective(eager, penalty), fused=False),
        "compile": peers.stepper(
            compiled, peers.compiled(peers.objective(compiled, penalty)), True
        ),
        "eager, width 128": peers.stepper(narrow, peers.objective(narrow, penalty), fused=False),
    }

    def ten_steps(name: str) -> None:
        for rows in torch.randint(len(x), (10, 100), device=device):
            steppers[name](x[rows], y[rows])

    contenders = {name: functools.partial(ten_steps, name) for name in steppers}
    timings = measure.race(contenders, device, 0, min(SCALED_FROM, steps) // 10)
    return {name: timing.median_ms / 1e4 * steps for name, timing in timings.items()}


def run_fit(data: pathnet.data.Dataset, width: int, seed: int, **options: Any) -> measure.Row:
    x, y, x_test, y_test = data
    torch.manual_seed(seed)
    layer = pathnet.TwoLayerReLU(x.shape[1], width, device=x.device)
    start = time.perf_counter()
    layer = pathnet.fit(layer, x, y, seed=seed, progress=False, **options).layer
    seconds = time.perf_counter() - start
    with torch.no_grad():
        output, norm = layer(x, return_path_norm=True)
    return {
        "seed": seed,
        "seconds": seconds,
        "objective": float(F.mse_loss(output[:, 0], y) + options["penalty"] * norm),
        "test_accuracy": accuracy(layer, x_test, y_test),
        "norm_over_root_n": float(norm) / math.sqrt(len(x)),
        "width": layer.width,
    }


def run_data(
    name: str, folder: Path | None, device: torch.device, quick: bool
) -> Iterator[measure.Row]:
    data = pathnet.data.Dataset._make(t.to(device) for t in pathnet.data.load(name, folder))
    width, steps = (300, 100) if quick else (10_000, 10_000)
    penalty = pathnet.experiment_penalty(0.1, *data.x_train.shape)
    runs: list[tuple[str, Any, int]] = [("pathnet", True, seed) for seed in range(3)]
    if name != "cifar10":
        runs += [("pathnet, drop only", "drop", 0), ("pathnet, full width", False, 0)]
    for index, (contender, shrink, seed) in enumerate(runs):
        row = run_fit(data, width, seed, penalty=penalty, steps=steps, shrink=shrink)
        yield {"data": name, "contender": contender, **row}
        if index == 1 and name != "cifar10":
            for peer, seconds in run_peers(data, width, steps, penalty).items():
                yield {"data": name, "contender": f"{peer} (scaled)", "seconds": seconds}


def main() -> None:
    parser = measure.arguments(__doc__)
    parser.add_argument("--data-dir", type=Path, help="the data's folder (default: download)")
    options = parser.parse_args()
    names = ["digits"] if options.quick else ["mnist", "cifar10"]
    runs = (run_data(name, options.data_dir, options.device, options.quick) for name in names)
    rows = measure.reported(row for run in runs for row in run)
    measure.write_csv(options.out / "training.csv", rows, options.device)


if __name__ == "__main__":
    main()
