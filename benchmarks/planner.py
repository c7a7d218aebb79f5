"""Fit the rates of the CPU's estimates, and judge the planner on shapes that they never saw.

    python -m benchmarks.planner --seed 1 --cases 900 --wide    time routes for a fit
    python -m benchmarks.planner --fit results/planner-1.csv    print rates for kernels/cpu/costs.py
    python -m benchmarks.planner --seed 2 --cases 300           time and judge fresh shapes
    python -m benchmarks.planner --judge results/planner-2.csv  judge today's rates on stored times

Each case is a random shape, on which every route that can be forced races the default. A result
is compared with float64 before it is timed. A run adds to planner-SEED.csv, so it can be resumed.
"""

import itertools
import json
import math
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import pathnet
from benchmarks import measure
from pathnet.io import tables
from pathnet.kernels import backends
from pathnet.kernels.contract import Request, RuleName
from pathnet.kernels.cpu import costs
from pathnet.kernels.planning import defaults, plan
from pathnet.kernels.planning.overrides import ROUTES, Choice, forced
from pathnet.tuning.problem import CPU_WORK, MODES, Mode, Problem

CPU = torch.device("cpu")
SLOW = 1.25
"""A default that takes this many times as long as the best route is a miss."""

MOST_WIDE_WORK = 2e9
"""A fit skips shapes of more multiply-adds, whose time is linear."""


class Case(NamedTuple):
    n: int
    d: int
    m: int
    k: int
    density: float
    mode: Mode
    input_gradient: int = 0
    power: int = 1
    dtype: str = "float32"

    def request(self) -> Request:
        dtype, training = getattr(torch, self.dtype), self.mode != "inference"
        needs_grad = bool(self.input_gradient), *[training] * 4
        sizes = self.n, self.d, self.m, self.k
        order = int(self.mode in ("penalised", "step"))
        rule: RuleName = "adam" if self.mode == "step" else "store"
        request = Request(CPU, dtype, (dtype,) * 4, *sizes, order, needs_grad, rule)
        return request._replace(power=self.power, density=self.density)


def cases(seed: int, wide: bool) -> Iterator[Case]:
    """Sizes are log-uniform. A wide draw also has steps, x's gradient, powers and other dtypes."""
    draw = random.Random(seed)

    def size(least: int, most: int) -> int:
        return round(least * (most / least) ** draw.random())

    while True:
        sizes = size(4, 2048), size(2, 2048), size(32, 8192), draw.choice([1, size(2, 40)])
        case = Case(*sizes, draw.choice([1.0, 0.2]), draw.choice(MODES[:3]))
        if wide and draw.random() < 0.4:
            mode, dtype = draw.choice(MODES), "float32"
            if draw.random() < 0.25:
                dtype = "float64" if mode == "step" else draw.choice(["float64", "bfloat16"])
            case = case._replace(
                n=size(1, 4096),
                m=size(4, 16384),
                k=draw.choice([1, size(2, 128)]),
                mode=mode,
                input_gradient=int(mode in ("training", "penalised") and draw.random() < 0.6),
                power=2 if draw.random() < 0.15 else 1,
                dtype=dtype,
            )
        if not wide or case.n * case.m * (case.d + case.k + 32) <= MOST_WIDE_WORK:
            yield case


def timed(case: Case, for_fit: bool) -> measure.Row:
    """Return the case, with each route's median time in milliseconds.

    A fit needs only the routes that the planner compares. A judgement takes all, and the default.
    """
    torch.manual_seed(0)
    n, d, m, k, density, mode, input_gradient, power, dtype_name = case
    dtype = getattr(torch, dtype_name)
    n = min(n, max(256, int(CPU_WORK / (m * (d + k)))))
    layer = pathnet.TwoLayerReLU(d, m, k, output_bias=True, bias_scale=0.1, power=power)
    assert layer.output_bias is not None
    torch.nn.init.ones_(layer.output_bias)  # so that a lone output cannot be nearly zero
    x = (torch.randn(n, d) * (torch.rand(n, d) < density)).to(dtype)
    problem = Problem(layer.to(dtype), x.requires_grad_(bool(input_gradient)))
    is_right, request = problem.checker(mode), problem.request(mode)
    backend, contenders = backends.select(None, CPU, dtype), {}
    names = [*dict(plan.candidates(request, backend)), "default"]
    for name in defaults.estimates(request, backend) if for_fit else names:
        choice, work = Choice() if name == "default" else Choice(route=name), problem.work(mode)

        def call(choice: Choice = choice, work: measure.Work = work) -> object:
            forced.choice = choice  # `use_route` would add to the time of a small call
            return work()

        if not is_right(call()):  # type: ignore[arg-type]
            raise SystemExit(f"the {name} route does not match float64 in {case}")
        contenders[name] = call
    timings = measure.race(contenders, CPU, 0, least_rounds=7, warm_up=False, drop_at=1.5)
    forced.choice = Choice()
    row = case._replace(n=n, density=request.density)._asdict()
    return row | {name: timing.median_ms for name, timing in timings.items()}


def case_of(row: measure.Row) -> Case:
    kinds = int, int, int, int, float, str, int, int, str
    return Case._make(kind(row[name]) for kind, name in zip(kinds, Case._fields, strict=True))


def times_of(row: measure.Row) -> dict[str, float]:
    return {route: row[route] for route in ROUTES if row.get(route)}


def fit(rows: Sequence[measure.Row]) -> dict[str, float]:
    """Find the rates by robust least squares on the logarithms of the times.

    Routes near the best count most. An error that all of a case's routes share counts less, since
    it changes no choice, and since the machine's speed drifts. A kind of work that never occurred
    gets no rate.
    """
    from scipy.optimize import least_squares, nnls  # type: ignore[import-untyped]

    counter, timed_routes = costs.Costs("avx2"), []
    for index, row in enumerate(rows):
        request, times = case_of(row).request(), times_of(row)
        for route in times.keys() - {"sparse"}:
            work = counter.work(route, request, int(row["threads"]))
            timed_routes.append(
                (index, work, 1e6 * times[route], min(times.values()) / times[route])
            )
    kinds = [kind for kind in costs.RATES if any(entry[1][kind] for entry in timed_routes)]
    owners, weights = (np.array([entry[i] for entry in timed_routes]) for i in (0, 3))
    fractions = np.array([[work[kind] / ns for kind in kinds] for _, work, ns, _ in timed_routes])
    units = fractions.max(0).clip(1e-12)
    fractions /= units
    means = (owners == np.arange(len(rows))[:, None]) * weights
    means /= means.sum(1, keepdims=True)

    def weighted(errors: np.ndarray) -> np.ndarray:
        return (weights * (errors - 0.6 * (means @ errors)[owners]).T).T

    found = least_squares(
        lambda rates: weighted(np.log(fractions @ rates)),
        nnls(fractions * weights[:, None], weights)[0] + 1e-3,
        lambda rates: weighted(fractions / (fractions @ rates)[:, None]),
        bounds=(0, np.inf),
        loss="soft_l1",
        f_scale=0.1,
        max_nfev=50,
    )
    return {kind: float(f"{rate:.3g}") for kind, rate in zip(kinds, found.x / units, strict=True)}


def summary(ratios: Sequence[float]) -> str:
    misses = sum(ratio > SLOW for ratio in ratios)
    return (
        f"{statistics.geometric_mean(ratios):.3f} times the best route's time in the geometric "
        f"mean; {misses} of {len(ratios)} over {SLOW}; the worst is {max(ratios):.2f}"
    )


def judge(rows: Sequence[measure.Row]) -> None:
    ratios = []
    for row in rows:
        request, times = case_of(row).request(), times_of(row)
        torch.set_num_threads(int(row["threads"]))
        route, _ = defaults.route(request, backends.select(None, CPU, request.dtype))
        ratios.append(times[route] / min(times.values()))
        if ratios[-1] > SLOW:
            print(f"{ratios[-1]:.2f} on {route} in {case_of(row)}: {times}")
    print(f"The route that the planner now takes: {summary(ratios)}")
    if own := [row["default"] / min(times_of(row).values()) for row in rows if row.get("default")]:
        print(f"The default, as it was timed: {summary(own)}")


def main() -> None:
    parser = measure.arguments(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=300)
    parser.add_argument("--wide", action="store_true", help="draw more kinds of call, for a fit")
    parser.add_argument("--seconds", type=float, default=math.inf, help="pause after this long")
    parser.add_argument("--fit", type=Path, nargs="+", metavar="CSV")
    parser.add_argument("--judge", type=Path, nargs="+", metavar="CSV")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["PATHNET_CACHE"]:  # apart from the user's
        if stored := options.fit or options.judge:
            rows = [row for path in stored for row in tables.read(path)]
            return print(json.dumps(fit(rows), indent=4)) if options.fit else judge(rows)
        path, end = options.out / f"planner-{options.seed}.csv", time.monotonic() + options.seconds
        rows = tables.read(path) if path.exists() else []
        count = 3 if options.quick else options.cases
        for case in itertools.islice(cases(options.seed, options.wide), len(rows), count):
            if time.monotonic() > end:
                break
            rows.append(timed(case, for_fit=options.wide))
        measure.record(path, rows, CPU)
        judge(tables.read(path))


if __name__ == "__main__":
    main()
