"""Small research runs with `fit(shrink=False)`, beside a PyTorch loop. Writes research.csv.

Each takes full batches, so that every contender runs the same steps on the same numbers. A short
run of each is first compared with float64. Longer ones drift apart at ReLU's kink, so the whole
runs' final losses are recorded instead.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pathnet
from benchmarks import measure, peers

VERIFIED_STEPS = 3
MOMENTUM = 0.9


class Problem(NamedTuple):
    name: str
    layer: pathnet.TwoLayerReLU
    x: Tensor
    target: Tensor
    loss: str
    lr: float
    weight_decay: float


def sparse_parity(width: int, device: torch.device) -> Problem:
    """The product of three of 40 random signs."""
    x = torch.randn(1000, 40, device=device).sign()
    layer = pathnet.TwoLayerReLU(40, width, init_scale=1 / 6, bias_scale=0.1, device=device)
    return Problem("sparse parity", layer, x, x[:, :3].prod(1, keepdim=True), "hinge", 0.1, 0.01)


def mean_field(width: int, device: torch.device) -> Problem:
    """A student of three neurons, as in examples/scaling.py."""
    x = torch.randn(100, 10, device=device) / math.sqrt(10)
    target = pathnet.TwoLayerReLU(10, 3, device=device)(x).detach()
    layer = pathnet.TwoLayerReLU(10, width, output_scale=1 / width, device=device)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return Problem("mean field", layer, x, target, "squared", 0.3 * width, 0.0)


def with_fit(problem: Problem, steps: int) -> list[Tensor]:
    result = pathnet.fit(
        problem.layer,
        problem.x,
        problem.target,
        penalty=0,
        shrink=False,
        loss=problem.loss,
        method="sgd",
        lr=problem.lr,
        momentum=MOMENTUM,
        weight_decay=problem.weight_decay,
        schedule="constant",
        batch_size=None,
        steps=steps,
        progress=False,
    )
    return [parameter.detach() for parameter in result.layer.parameters()]


def loss_of(problem: Problem, weights: list[Tensor]) -> Tensor:
    y = F.linear(F.linear(problem.x, weights[0], weights[1]).relu(), weights[2])
    if problem.layer.output_scale != 1:
        y = problem.layer.output_scale * y
    if problem.loss == "hinge":
        return (1 - y * problem.target).relu().mean()
    return F.mse_loss(y, problem.target)


def with_loop(problem: Problem, loss: Callable[[list[Tensor]], Tensor], steps: int) -> list[Tensor]:
    weights = list(copy.deepcopy(problem.layer).to(problem.x.dtype).parameters())
    optimizer = torch.optim.SGD(
        weights, problem.lr, MOMENTUM, weight_decay=problem.weight_decay, fused=True
    )
    for _ in range(steps):
        optimizer.zero_grad()
        loss([*weights]).backward()
        optimizer.step()
    return [weight.detach() for weight in weights]


def race(problem: Problem, steps: int) -> Iterator[measure.Row]:
    loss = functools.partial(loss_of, problem)
    runs: dict[str, Callable[[int], list[Tensor]]] = {
        "pathnet": functools.partial(with_fit, problem),
        "eager": functools.partial(with_loop, problem, loss),
        "compile": functools.partial(with_loop, problem, peers.compiled(loss)),
    }
    wide = problem._replace(x=problem.x.double(), target=problem.target.double())
    exact = with_loop(wide, functools.partial(loss_of, wide), VERIFIED_STEPS)
    eager = runs["eager"](VERIFIED_STEPS)
    errors = {
        name: measure.verified_error(f"{name} on {problem.name}", run(VERIFIED_STEPS), eager, exact)
        for name, run in runs.items()
    }
    trained: dict[str, list[Tensor]] = {}

    def whole_run(name: str) -> None:
        trained[name] = runs[name](steps)

    contenders = {name: functools.partial(whole_run, name) for name in runs}
    timings = measure.race(contenders, problem.x.device, 0, least_rounds=3, warm_up=False)
    for name, timing in timings.items():
        yield {
            **{"problem": problem.name, "width": problem.layer.width, "steps": steps},
            "contender": name,
            **timing._asdict(),
            "over_pathnet": timing.median_ms / timings["pathnet"].median_ms,
            "error": errors[name],
            "final_loss": float(loss(trained[name])),
        }


def main() -> None:
    options = measure.arguments(__doc__).parse_args()
    torch.manual_seed(0)
    width, steps = (64, 10) if options.quick else (1000, 1000)
    problems = sparse_parity(width, options.device), mean_field(4 * width, options.device)
    rows = measure.reported(row for problem in problems for row in race(problem, steps))
    measure.record(options.out / "research.csv", rows, options.device)


if __name__ == "__main__":
    main()
