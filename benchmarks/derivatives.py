"""Losses that hold derivatives, with their weight gradients. Writes derivatives.csv.

The peers are eager autograd, and `torch.compile` of the same formula with its inner derivatives
worked out by hand. `torch.compile` cannot differentiate twice by itself. The tangent kernel's
peer is the product of the Jacobians, by `torch.func`.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import grad

import pathnet
from benchmarks import measure
from pathnet.kernels import oracle, reference

F32, F64 = torch.float32, torch.float64
Network = Callable[[Tensor], Tensor]
Results = Sequence[Tensor]


class Case(NamedTuple):
    job: str
    n: int
    d: int
    power: int
    dtype: torch.dtype = F32
    m: int = 10_000
    k: int = 1


GROUPS = {
    "few": [
        *(Case("ritz", 2048, 2, power, dtype) for dtype in (F32, F64) for power in (1, 2)),
        Case("laplacian", 2048, 2, 3, F64),
        Case("ritz", 2048, 10, 2),
        Case("squared", 2048, 2, 2),
    ],
    "many": [
        Case(job, *shape, 1) for shape in ((2048, 100), (100, 784)) for job in ("ritz", "hessian")
    ],
    "other": [
        Case("ritz", 2048, 3, 2, k=3),
        Case("ritz", 2048, 40, 2),
        Case("ritz", 512, 100, 2),
        Case("ritz", 256, 2, 2, m=512),
        Case("ritz", 64, 20, 2, m=256),
        Case("hessian", 512, 64, 1, m=2000, k=40),
        Case("ritz", 100, 784, 1, k=10),
        Case("hessian", 100, 784, 1, k=10),
    ],
    "long": [Case("ritz", 100_000, 2, 2, F64)],
    "tangent": [Case("tangent", 512, 2, 2), Case("tangent", 512, 100, 1, m=2000)],
}
MOST_PAIRS = 2**26
"""Past this many the peers are not timed, since each of their arrays holds all pairs."""


def input_gradient(u: Tensor, x: Tensor) -> Tensor:
    return grad(u.sum(), x, create_graph=True)[0]


def by_autograd(job: str, network: Network, x: Tensor, weights: Results) -> Results:
    """Compute the job as a user writes it, for any network."""
    x = x.detach().requires_grad_(job in ("ritz", "laplacian"))
    u = network(x)
    if job == "ritz":
        loss = (input_gradient(u, x).square().sum(1) / 2 - u.sum(1)).mean()
    elif job == "laplacian":
        first = input_gradient(u, x)
        second = [input_gradient(first[:, i], x)[:, i] for i in range(x.shape[1])]
        loss = (sum(second, x.new_ones(())) ** 2).mean()
    else:
        loss = (u - 1).square().mean()
    found = grad(loss, weights, create_graph=job == "hessian")
    if job == "hessian":  # the vector is the weights themselves
        found = grad(found, weights, [w.detach() for w in weights])
    return loss.detach(), *found


def loss_by_hand(job: str, power: int, x: Tensor, b: Tensor, c: Tensor, a: Tensor) -> Tensor:
    hidden = F.linear(x, b, c).relu()
    if job == "laplacian":
        curvatures = power * (power - 1) * a.sum(0) * b.square().sum(1)
        return (reference.raised(hidden, power - 2) @ curvatures + 1).square().mean()
    u = F.linear(reference.raised(hidden, power), a)
    if job == "squared":
        return (u - 1).square().mean()
    lower = (hidden > 0).to(x.dtype) if power == 1 else reference.raised(hidden, power - 1)
    gradients = lower @ (power * a.sum(0)[:, None] * b)
    return (gradients.square().sum(1) / 2 - u.sum(1)).mean()


def hessian_by_hand(x: Tensor, weights: Results, vector: Results) -> Results:
    """The squared loss, and its Hessian times a vector, for ReLU itself."""
    (b, c, a), (db, dc, da) = weights, vector
    hidden = F.linear(x, b, c).relu()
    change = F.linear(x, db, dc).where(hidden > 0, 0)
    residual = F.linear(hidden, a) - 1
    g = 2 * residual / residual.numel()
    dg = 2 * (F.linear(change, a) + F.linear(hidden, da)) / residual.numel()
    dz = (dg @ a + g @ da).where(hidden > 0, 0)
    return residual.square().mean(), dz.T @ x, dz.sum(0), dg.T @ hidden + g.T @ change


def compiled_by_hand(case: Case, x: Tensor, weights: Results) -> Callable[[], Results]:
    torch.compiler.reset()
    if case.job == "hessian":
        fixed = [w.detach() for w in weights]
        function = torch.compile(hessian_by_hand, dynamic=False, fullgraph=True)
        return functools.partial(function, x, fixed, [w.clone() for w in fixed])
    loss_of = torch.compile(loss_by_hand, dynamic=False, fullgraph=True)

    def work() -> Results:
        loss = loss_of(case.job, case.power, x, *weights)
        return loss.detach(), *grad(loss, weights)

    return work


def eager(case: Case, x: Tensor, weights: Results) -> Results:
    def network(x: Tensor) -> Tensor:
        hidden = F.linear(x, *weights[:2]).relu()
        return F.linear(reference.raised(hidden, case.power), weights[2])

    return by_autograd(case.job, network, x, weights)


def eager_by_chunks(case: Case, x: Tensor, weights: Results, dtype: torch.dtype) -> Results:
    """Each loss is a mean over the samples."""
    wide = [w.detach().to(dtype).requires_grad_() for w in weights]
    totals = [x.new_zeros((), dtype=dtype)] * 4
    for rows in x.to(dtype).split(max(64, 2**19 // case.m)):
        parts = zip(totals, eager(case, rows, wide), strict=True)
        totals = [total + part * (len(rows) / len(x)) for total, part in parts]
    return totals


def by_jacobians(power: int, x: Tensor, weights: Results) -> Results:
    def output(weights: Results, row: Tensor) -> Tensor:
        return reference.raised(F.linear(row, *weights[:2]).relu(), power) @ weights[2][0]

    fixed = [w.detach().to(x.dtype) for w in weights]
    jacobians = [j.flatten(1) for j in torch.vmap(torch.func.grad(output), (None, 0))(fixed, x)]
    return [torch.stack([j @ j.T for j in jacobians]).sum(0)]


def contenders_of(
    case: Case, layer: pathnet.TwoLayerReLU, x: Tensor
) -> tuple[dict[str, Callable[[], Results]], Results]:
    """Return each contender's call, and the results in float64."""
    weights = list(layer.parameters())
    if case.job == "tangent":
        return {
            "pathnet": lambda: [pathnet.tangent_kernel(layer, x)],
            "eager": functools.partial(by_jacobians, case.power, x, weights),
        }, by_jacobians(case.power, x.double(), weights)
    found: dict[str, Callable[[], Results]]
    found = {"pathnet": functools.partial(by_autograd, case.job, layer, x, weights)}
    if case.n * case.m <= MOST_PAIRS:
        found["eager"] = functools.partial(eager, case, x, weights)
        found["compile"] = compiled_by_hand(case, x, weights)
    return found, eager_by_chunks(case, x, weights, F64)


def run_case(case: Case, device: torch.device, budget: float) -> Iterator[measure.Row]:
    torch.manual_seed(0)
    job, n, d, power, dtype, m, k = case
    layer = pathnet.TwoLayerReLU(d, m, k, bias_scale=1.0, power=power, device=device, dtype=dtype)
    x = torch.randn(n, d, device=device, dtype=dtype)
    if dtype == F32:
        oracle.clear_of_kink_(x, layer.weights, dtype)
    contenders, exact = contenders_of(case, layer, x)
    plain = contenders["eager"]() if "eager" in contenders else exact
    # Inductor's long sums lose more digits than eager's, so its results get a looser bound.
    rough = [(e * (1 + torch.finfo(dtype).eps ** 0.5 / 10)).to(dtype) for e in exact]
    errors = {
        name: measure.verified_error(
            f"{name} on {case}", work(), rough if name == "compile" else plain, exact
        )
        for name, work in contenders.items()
    }
    timings = measure.race(contenders, device, budget)
    route = pathnet.plan_for(layer, x.requires_grad_(job in ("ritz", "laplacian"))).route
    x.requires_grad_(False)
    for name, work in contenders.items():
        yield {
            **case._asdict() | {"dtype": str(dtype).removeprefix("torch.")},
            **{"route": "" if job == "tangent" else route, "contender": name},
            **timings[name]._asdict(),
            "over_pathnet": timings[name].median_ms / timings["pathnet"].median_ms,
            "peak_mb": measure.peak_megabytes(work, device)[0],
            "error": errors[name],
        }


def main() -> None:
    parser = measure.arguments(__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    options = parser.parse_args()
    cases = [case for group in options.only for case in GROUPS[group]]
    if options.quick:
        cases = [Case("laplacian", 300, 2, 3, F64, 500), Case("hessian", 300, 100, 1, F32, 500)]
    budget = 0.1 if options.quick else 3.0
    rows = measure.reported(r for case in cases for r in run_case(case, options.device, budget))
    measure.record(options.out / "derivatives.csv", rows, options.device)


if __name__ == "__main__":
    main()
