"""The drop-in layer against the Sequential that it replaces, over many shapes.

Writes sweep.csv and a heat map. The modes are inference, training on the loss alone, and training
with the penalty.
"""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pathnet
from benchmarks import measure, peers, plots

BATCHES, INPUTS, WIDTHS, OUTPUTS = (
    (1, 8, 100, 1024, 8192),
    (2, 64, 784, 3072),
    (16, 256, 10_000),
    (1, 10, 768),
)
LARGE = 5e9
"""Past this many multiply-adds, a call is long enough to need no warm-up and few rounds."""


def is_slower(ours_ms: float, eager_ms: float) -> bool:
    return ours_ms - eager_ms > max(0.05 * eager_ms, 0.02)


def run_case(n: int, d: int, m: int, k: int, device: torch.device) -> Iterator[measure.Row]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(d, m), nn.ReLU(), nn.Linear(m, k)).to(device)
    layer, parameters = pathnet.TwoLayerReLU.from_sequential(model), list(model.parameters())
    x, target = torch.randn(n, d, device=device), torch.randn(n, k, device=device)

    def train(y: Tensor, norm: Tensor | None = None) -> object:
        loss = F.mse_loss(y, target)
        return torch.autograd.grad(
            loss if norm is None else loss + peers.PENALTY * norm, parameters
        )

    modes: dict[str, tuple[measure.Work, measure.Work]] = {
        "inference": (lambda: layer(x), lambda: model(x)),
        "training": (lambda: train(layer(x)), lambda: train(model(x))),
        "penalised": (
            lambda: train(*layer(x, True)),
            lambda: train(model(x), peers.path_norm(model)),
        ),
    }
    for mode, (fused, eager) in modes.items():
        with torch.set_grad_enabled(mode != "inference"):
            contenders = {"pathnet": fused, "eager": eager}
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
            "slower": is_slower(ours.median_ms, theirs.median_ms),
        }


def main() -> None:
    options = measure.arguments(__doc__).parse_args()
    cases = list(itertools.product(BATCHES, INPUTS, WIDTHS, OUTPUTS))
    cases = cases[:2] if options.quick else cases
    rows = measure.reported(row for case in cases for row in run_case(*case, options.device))
    measure.write_csv(options.out / "sweep.csv", rows, options.device)
    plots.sweep(options.out / "sweep.csv")
    print(f"{sum(row['slower'] for row in rows)} of {len(rows)} are slower by over 5% and 20 µs")


if __name__ == "__main__":
    main()
