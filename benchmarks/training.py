"""The paper's whole run, at λ=0.1. Writes training.csv, and the objective against time.

pathnet's runs and eager's at width 128 are whole. The wide peers' times are scaled from 200 steps.
Objectives are on all the data, and the clock stops while they are taken.
"""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import pathnet
from benchmarks import measure, peers, plots
from pathnet.data import accuracy

SCALED_FROM = 200
NARROW = 128
POINTS = 20


class Race:
    def __init__(self, name: str, folder: Path | None, device: torch.device, steps: int) -> None:
        self.data = pathnet.data.Dataset._make(
            t.to(device) for t in pathnet.data.load(name, folder)
        )
        self.name, self.steps = name, steps
        self.penalty = pathnet.experiment_penalty(0.1, *self.data.x_train.shape)
        self.curves: list[measure.Row] = []

    def fresh(self, width: int, seed: int = 0) -> pathnet.TwoLayerReLU:
        torch.manual_seed(seed)
        return pathnet.TwoLayerReLU(self.data.x_train.shape[1], width).to(self.data.x_train.device)

    @torch.no_grad()
    def objective(
        self, layer: pathnet.TwoLayerReLU, contender: str = "", seconds: float = 0
    ) -> float:
        output, norm = layer(self.data.x_train, return_path_norm=True)
        value = float(F.mse_loss(output[:, 0], self.data.y_train) + self.penalty * norm)
        if contender:
            self.curves.append({"contender": contender, "seconds": seconds, "objective": value})
        return value

    def row(
        self, contender: str, layer: pathnet.TwoLayerReLU, seconds: float, steps: int
    ) -> measure.Row:
        x, _, x_test, y_test = self.data
        return {
            **{"data": self.name, "contender": contender, "steps": steps, "seconds": seconds},
            "objective": self.objective(layer),
            "test_accuracy": accuracy(layer, x_test, y_test),
            "norm_over_root_n": layer.path_norm().item() / math.sqrt(len(x)),
            "width": layer.width,
        }

    def peer(self, contender: str, width: int, compiles: bool, steps: int) -> measure.Row:
        layer, (x, y, _, _) = self.fresh(width), self.data
        model = layer.to_sequential()
        function = peers.objective(model, self.penalty)
        function = peers.compiled(function) if compiles else function
        function(x[:100], y[:100, None]).backward()  # which compiles
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.MultiStepLR(
            optimizer, [self.steps * i // 10 for i in (7, 9)]
        )
        step, seconds, parts = (
            peers.steps_of(optimizer, function),
            0.0,
            POINTS if width <= NARROW else 2,
        )

        def some_steps() -> None:
            for rows in torch.randint(len(x), (steps // parts, 100), device=x.device):
                step(x[rows], y[rows, None])
                schedule.step()

        for _ in range(parts):
            seconds += measure.seconds(some_steps, x.device)
            self.objective(layer, contender, seconds)
        if steps == self.steps:
            return self.row(contender, layer, seconds, steps)
        scaled = seconds * self.steps / steps
        return {"data": self.name, "contender": f"{contender} (scaled)", "seconds": scaled}

    def fit(self, contender: str, width: int, seed: int = 0, **options: Any) -> measure.Row:
        layer, options = self.fresh(width, seed), {"steps": self.steps, **options}
        drawn = seed == 0 and options["steps"] == self.steps
        start, every = (
            time.perf_counter(),
            max(50, self.steps // (POINTS if options.get("shrink", 1) else 5)),
        )

        def note(result: pathnet.FitResult) -> None:
            nonlocal start
            if drawn and result.steps % every == 0:
                now = time.perf_counter()
                self.objective(result.layer, contender, now - start)
                start += time.perf_counter() - now

        options |= {"penalty": self.penalty, "seed": seed, "progress": False, "callback": note}
        layer = pathnet.fit(layer, *self.data[:2], **options).layer
        return self.row(contender, layer, time.perf_counter() - start, options["steps"])

    def pathnet_alone(self, width: int) -> Iterator[measure.Row]:
        return (self.fit("pathnet", width, seed) for seed in range(3))

    def everyone(self, width: int) -> Iterator[measure.Row]:
        yield self.peer("eager", width, False, min(SCALED_FROM, self.steps))
        yield from self.pathnet_alone(width)
        yield (narrow := self.peer("eager, width 128", NARROW, False, self.steps))
        for steps in (self.steps * part // 20 for part in (1, 2, 3, 4, 6, 8, 12, 20)):
            short = self.fit("pathnet, width 128, to eager's objective", NARROW, steps=steps)
            if short["objective"] <= narrow["objective"]:
                yield short
                break
        yield self.peer("compile", width, True, min(SCALED_FROM, self.steps))
        yield self.fit("pathnet, drop only", width, shrink="drop")
        yield self.fit("pathnet, full width", width, shrink=False)


def main() -> None:
    parser = measure.arguments(__doc__)
    parser.add_argument("--data-dir", type=Path, help="the data's folder (default: download)")
    options = parser.parse_args()
    place = options.data_dir, options.device
    if options.quick:
        race = Race("digits", *place, 100)
        rows = measure.reported(race.everyone(300))
    else:
        race = Race("mnist", *place, 10_000)
        rows = measure.reported(race.everyone(10_000))
        rows += measure.reported(Race("cifar10", *place, 10_000).pathnet_alone(10_000))
    measure.record(options.out / "training.csv", rows, options.device)
    measure.record(options.out / "curves.csv", race.curves, options.device)
    plots.curves(options.out / "curves.csv")


if __name__ == "__main__":
    main()
