"""The drop-in layer against the Sequential that it replaces, over many shapes.

Writes sweep.csv and a heat map. The modes are inference, training on the loss alone, and training
with the penalty. Every result is compared with float64 before it is timed.
"""

import copy
import functools
import itertools
import math
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import pathnet
from benchmarks import measure, peers, plots
from pathnet.kernels import oracle
from pathnet.tuning import Mode

BATCHES, INPUTS, WIDTHS, OUTPUTS = (
    (1, 8, 100, 1024, 8192),
    (2, 64, 784, 3072),
    (16, 256, 10_000),
    (1, 10, 768),
)
MODES: list[Mode] = ["inference", "training", "penalised"]
TUNING_SECONDS = 3
LARGE = 5e9
"""Past this many multiply-adds, a call is long enough to need no warm-up and few rounds."""


def is_slower(ours_ms: float, eager_ms: float) -> bool:
    return ours_ms - eager_ms > max(0.05 * eager_ms, 0.02)


def run_case(
    n: int, d: int, m: int, k: int, device: torch.device, tunes: bool
) -> Iterator[measure.Row]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(d, m), nn.ReLU(), nn.Linear(m, k)).to(device)
    layer, wide = pathnet.TwoLayerReLU.from_sequential(model), copy.deepcopy(model)
    x, grad_y = torch.randn(n, d, device=device), torch.randn(n, k, device=device) + 0.5
    list(layer.parameters())[3].data += 1  # so that a lone output cannot be nearly zero
    oracle.clear_of_kink_(x, layer.weights, x.dtype)
    wide.double().load_state_dict(model.state_dict())
    if tunes:
        pathnet.tune(layer, x, modes=MODES, seconds=TUNING_SECONDS, progress=False)

    def call(mode: str, module: Any, x: Tensor, grad_y: Tensor) -> list[Tensor]:
        if mode == "inference":
            return [module(x)]
        if mode == "training":
            roots, grad_outputs = [module(x)], [grad_y]
        else:
            roots = module(x, True) if module is layer else [module(x), peers.path_norm(module)]
            grad_outputs = [grad_y, grad_y[0, 0]]
        return [*roots, *torch.autograd.grad(roots, parameters[module], grad_outputs)]

    parameters = {module: list(module.parameters()) for module in (layer, model, wide)}
    for mode in MODES:
        fused, eager = (functools.partial(call, mode, own, x, grad_y) for own in (layer, model))
        with torch.set_grad_enabled(mode != "inference"):
            contenders, chosen = (
                {"pathnet": fused, "eager": eager},
                pathnet.plan_for(layer, x, return_path_norm=mode == "penalised"),
            )
            exact, case = call(mode, wide, x.double(), grad_y.double()), f"{mode} at {n, d, m, k}"
            error = measure.verified_error(case, fused(), eager(), exact)
            del exact
            if n * m * (d + k) > LARGE and device.type == "cpu":
                ours, theirs = measure.race(contenders, device, 0, 2, warm_up=False).values()
            else:
                ours, theirs = measure.race(contenders, device, 0.08, 3).values()
            if is_slower(ours.median_ms, theirs.median_ms):  # confirm it; the longer timing stands
                ours, theirs = measure.race(contenders, device, 1.5, 3).values()
        yield {
            **{"mode": mode, "n": n, "d": d, "m": m, "k": k},
            **{"pathnet_ms": ours.median_ms, "eager_ms": theirs.median_ms},
            "speed_up": theirs.median_ms / ours.median_ms,
            **{"route": chosen.route, "tiling": chosen.tiling, "error": error},
            "slower": is_slower(ours.median_ms, theirs.median_ms),
        }


def main() -> None:
    parser = measure.arguments(__doc__)
    parser.add_argument("--tune", action="store_true", help="tune each shape first")
    parser.add_argument(
        "--most-work", type=float, default=math.inf, help="skip shapes of more multiply-adds"
    )
    options = parser.parse_args()
    shapes = itertools.product(BATCHES, INPUTS, WIDTHS, OUTPUTS)
    cases = [(n, d, m, k) for n, d, m, k in shapes if n * m * (d + k) <= options.most_work]
    cases = cases[:2] if options.quick else cases
    with tempfile.TemporaryDirectory() as os.environ["PATHNET_CACHE"]:  # apart from the user's
        runs = (run_case(*case, options.device, options.tune) for case in cases)
        rows = measure.reported(row for run in runs for row in run)
    measure.record(options.out / "sweep.csv", rows, options.device)
    plots.sweep(options.out / "sweep.csv")
    print(f"{sum(row['slower'] for row in rows)} of {len(rows)} are slower by over 5% and 20 µs")


if __name__ == "__main__":
    main()
