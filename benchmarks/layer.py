"""Forward plus backward of loss + penalty · norm, over n, d, m and k. Writes layer.csv and .png."""

import copy
import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import pathnet
from benchmarks import measure, peers, plots
from pathnet.kernels import oracle

# n, d, m, k
CASES = [(n, 784, 10_000, 1) for n in (16, 100, 1024, 8192, 16_384)]
CASES += [(100, d, 10_000, 1) for d in (64, 3072)]
CASES += [(100, 784, m, 1) for m in (1000, 30_000, 100_000)]
CASES += [(n, 784, 10_000, 10) for n in (100, 1024, 16_384)]
MNIST_DENSITY = 0.19
HEADLINE_CASES = [(n, 784, 10_000, 1) for n in (100, 8192)]
SPARSE_CASES = [(n, 784, 10_000, k) for k in (1, 10) for n in (100, 1024)]


def run_case(
    n: int,
    d: int,
    m: int,
    k: int,
    dtype: torch.dtype,
    density: float,
    device: torch.device,
    budget: float,
) -> Iterator[measure.Row]:
    torch.manual_seed(0)
    layer = pathnet.TwoLayerReLU(d, m, k, device=device, dtype=dtype)
    model, parameters = layer.to_sequential(), list(layer.parameters())
    x, target = (torch.randn(n, size, device=device, dtype=dtype) for size in (d, k))
    x *= torch.rand(n, d, device=device) < density
    oracle.clear_of_kink_(x, layer.weights, dtype)

    def fused(x: Tensor, target: Tensor) -> Tensor:
        y, norm = layer(x, return_path_norm=True)
        return F.mse_loss(y, target) + peers.PENALTY * norm

    objectives = {"pathnet": fused, "eager": peers.objective(model)}
    objectives["compile"] = peers.compiled(peers.objective(model))
    if peers.wants_onednn(device, dtype):
        objectives["eager-onednn"] = peers.onednn_objective(model)

    def gradients(objective: peers.Objective) -> tuple[Tensor, ...]:
        value = objective(x, target)
        return value.detach(), *torch.autograd.grad(value, parameters)

    contenders = {name: functools.partial(gradients, f) for name, f in objectives.items()}
    wide = copy.deepcopy(model).double()
    value = peers.objective(wide)(x.double(), target.double())
    exact = value.detach(), *torch.autograd.grad(value, list(wide.parameters()))
    eager, case = contenders["eager"](), f"at n={n}, d={d}, m={m}, k={k}"
    errors = {
        name: measure.verified_error(f"{name} {case}", work(), eager, exact)
        for name, work in contenders.items()
    }
    del wide, exact, eager

    product = functools.partial(torch.mm, x, layer.hidden_weight.detach().T, out=x.new_empty(n, m))
    timings = measure.race({**contenders, "product": product}, device, budget, least_rounds=3)

    moved = x.element_size() * (3 * m * d + 2 * n * d)
    for name, work in contenders.items():
        peak, _ = measure.peak_megabytes(work, device)
        yield {
            **{"n": n, "d": d, "m": m, "k": k, "dtype": str(dtype).removeprefix("torch.")},
            "density": density,
            "contender": name,
            **timings[name]._asdict(),
            "over_pathnet": timings[name].median_ms / timings["pathnet"].median_ms,
            "peak_mb": peak,
            "error": errors[name],
            "floor_ms": measure.floor_ms(4 * n * d * m, moved, device, dtype),
            "product_ms": timings["product"].median_ms,
        }


def main() -> None:
    parser = measure.arguments(__doc__)
    parser.add_argument("--headline", action="store_true", help="only the README's shapes")
    options = parser.parse_args()
    cases = [(*case, torch.float32, 1.0) for case in CASES]
    if options.device.type == "cuda":
        cases += [(*case, torch.bfloat16, 1.0) for case in HEADLINE_CASES]
    else:
        cases += [(*case, torch.float32, MNIST_DENSITY) for case in SPARSE_CASES]
    if options.headline:
        cases = [case for case in cases if case[:4] in HEADLINE_CASES and case[5] == 1]
    if options.quick:
        cases = [(128, 400, 64, 2, torch.float32, 1.0), (100, 64, 500, 1, torch.float32, 1.0)]
    budget = 0.1 if options.quick else 1.0 if options.device.type == "cuda" else 5.0
    rows = measure.reported(r for case in cases for r in run_case(*case, options.device, budget))
    measure.record(options.out / "layer.csv", rows, options.device)
    plots.layer(options.out / "layer.csv")


if __name__ == "__main__":
    main()
