"""One whole training step, and the proximal step. Writes step.csv and prox.csv."""

import copy
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import pathnet
from benchmarks import floors, measure, peers
from pathnet.kernels import oracle

# n, d, m
CASES = [(100, 784, 10_000), (100, 3072, 10_000), (100, 784, 128)]
VARIANTS = {"pathnet": ("adam", "l1"), "pathnet, l2": ("adam", "l2"), "pathnet, sgd": ("sgd", "l1")}
TWINS: dict[str, Any] = {
    "adam": (pathnet.FusedAdam, torch.optim.Adam),
    "sgd": (pathnet.FusedSGD, torch.optim.SGD),
}
RATES = {"adam": 1e-3, "sgd": 1e-4}


class Trainer(NamedTuple):
    optimizer: torch.optim.Optimizer
    step: measure.Work

    def first_step(self) -> list[Tensor]:
        """The weights after it, and Adam's first moments, which are the gradients."""
        self.step()
        means = [state["exp_avg"] for state in self.optimizer.state.values() if "exp_avg" in state]
        return [t.detach().clone() for t in (*self.optimizer.param_groups[0]["params"], *means)]


def run_step(n: int, d: int, m: int, device: torch.device, budget: float) -> Iterator[measure.Row]:
    torch.manual_seed(0)
    layer = pathnet.TwoLayerReLU(d, m, bias_scale=0.1, device=device)
    x, target = torch.randn(n, d, device=device), torch.randn(n, 1, device=device)
    oracle.clear_of_kink_(x, layer.weights, x.dtype)

    def plain(
        rule: str, norm: str, dtype: torch.dtype = x.dtype, compiles: bool = False
    ) -> Trainer:
        model = copy.deepcopy(layer).to(dtype).to_sequential()
        objective, kind = peers.objective(model, norm=norm), TWINS[rule][1]
        optimizer = kind(model.parameters(), RATES[rule], fused=True)
        step = peers.steps_of(optimizer, peers.compiled(objective) if compiles else objective)
        return Trainer(optimizer, functools.partial(step, x.to(dtype), target.to(dtype)))

    def fused(rule: str, norm: Any) -> Trainer:
        own = copy.deepcopy(layer)
        own.norm = norm
        optimizer = TWINS[rule][0](own, RATES[rule], penalty=peers.PENALTY, graph=True)
        return Trainer(optimizer, functools.partial(optimizer.train_step, x, target))

    contenders, errors = {}, {}
    for name, (rule, norm) in VARIANTS.items():
        exact, eager = plain(rule, norm, torch.float64).first_step(), plain(rule, norm)
        theirs, own = eager.first_step(), {name: fused(rule, norm)}
        if name == "pathnet":
            own["compile"] = plain(rule, norm, compiles=True)
            contenders["eager"], errors["eager"] = eager.step, oracle.worst_error(theirs, exact)
        for each, trainer in own.items():
            errors[each] = measure.verified_error(each, trainer.first_step(), theirs, exact)
            contenders[each] = trainer.step

    arrays = [torch.randn(m, d, device=device) for _ in range(3)]
    yardsticks = {
        "forward": functools.partial(torch.no_grad()(layer), x, True),
        "pass": functools.partial(torch._foreach_neg_, arrays),
    }
    timings = measure.race({**contenders, **yardsticks}, device, budget)
    # The forward reads the weights, and the rest reads and writes them with their moments.
    passes = [floors.Pass(n * d * m, 4 * m * d)]
    passes += [floors.Pass(floors.backward_part(1, 0.5, device) * n * d * m, 6 * 4 * m * d)]
    for name, work in contenders.items():
        yield {
            **{"n": n, "d": d, "m": m, "contender": name},
            **timings[name]._asdict(),
            "over_pathnet": timings[name].median_ms / timings["pathnet"].median_ms,
            "peak_mb": measure.peak_megabytes(work, device)[0],
            "error": errors[name],
            **floors.distance(timings[name].median_ms, passes, device, x.dtype),
            **{f"{each}_ms": timings[each].median_ms for each in yardsticks},
        }


def run_prox(d: int, m: int, k: int, device: torch.device, budget: float) -> Iterator[measure.Row]:
    layer = pathnet.TwoLayerReLU(d, m, k, device=device)
    step = 1e-3 * peers.PENALTY
    by_sorting = pathnet.use_backend("reference")(pathnet.prox_)
    contenders = {
        "pathnet": functools.partial(pathnet.prox_, layer, step),
        "torch-sort": functools.partial(by_sorting, copy.deepcopy(layer), step),
    }
    exact = list(by_sorting(copy.deepcopy(layer).double(), step).parameters())
    ours, theirs = (list(work().parameters()) for work in contenders.values())
    errors = [measure.verified_error("prox_", found, theirs, exact) for found in (ours, theirs)]
    timings = measure.race(contenders, device, budget)
    for (name, timing), error in zip(timings.items(), errors, strict=True):
        ratio = timing.median_ms / timings["pathnet"].median_ms
        yield {
            "d": d,
            "m": m,
            "k": k,
            "contender": name,
            **timing._asdict(),
            "over_pathnet": ratio,
            "error": error,
        }


def main() -> None:
    parser = measure.arguments(__doc__)
    parser.add_argument("--headline", action="store_true", help="only the paper's shape")
    options = parser.parse_args()
    device, budget = (
        options.device,
        0.1 if options.quick else 2.0 if options.device.type == "cuda" else 8.0,
    )
    cases = [(100, 64, 500)] if options.quick else CASES[:1] if options.headline else CASES
    rows = measure.reported(row for case in cases for row in run_step(*case, device, budget))
    measure.record(options.out / "step.csv", rows, device)
    _, d, m = cases[0]
    rows = measure.reported(row for k in (1, 10) for row in run_prox(d, m, k, device, budget / 4))
    measure.record(options.out / "prox.csv", rows, device)


if __name__ == "__main__":
    main()
