"""List each back end, whether it runs here, and its error against float64."""

import argparse
import copy
from typing import NamedTuple

import torch
from torch import Tensor

import pathnet
from pathnet.kernels import backends, oracle
from pathnet.kernels.cpu.backend import best_instruction_set
from pathnet.kernels.native import Unavailable
from pathnet.kernels.planning.tuned import hardware

TOLERANCE = 16
"""On the relative error of each result, in units of its dtype's last place."""


class Case(NamedTuple):
    dtype: torch.dtype
    n: int
    d: int
    m: int
    k: int
    density: float = 1.0
    tf32: bool = False
    power: int = 1

    def __str__(self) -> str:
        sizes = f"n={self.n:<4} d={self.d:<4} m={self.m:<4} k={self.k:<2}"
        remark = "TF32" if self.tf32 else "sparse" if self.density < 1 else ""
        remark = f"p={self.power}" if self.power > 1 else remark
        return f"{self.dtype!s:<15} {sizes} {remark:<6}"

    @property
    def last_place(self) -> float:
        """In float64 the measure has an error of its own."""
        own = torch.finfo(torch.float16 if self.tf32 else self.dtype).eps
        return 16 * own if self.dtype == torch.float64 else own


SMALL = [Case(dtype, 67, 83, 301, k) for dtype in backends.KERNEL_DTYPES for k in (1, 10)]
SMALL += [Case(torch.float32, 67, 3, 131, 2, power=2), Case(torch.float64, 67, 2, 131, 1, power=3)]
TF32 = [Case(torch.float32, 67, 80, 304, k, tf32=True) for k in (1, 10)]
MANY_BLOCKS = [
    Case(torch.float32, *shape, k, density)
    for shape, density in (
        ((128, 784, 512), 1.0),
        ((531, 1249, 787), 1.0),
        ((256, 784, 1024), 0.05),
    )
    for k in (1, 10)
]


def _results(layer: pathnet.TwoLayerReLU, x: Tensor, grad_y: Tensor) -> list[Tensor]:
    """What each operation gives: forward, backward, the norm alone and Adam's step.

    At power 1 there is also prox, and at another a second derivative.
    """
    x, parameters = x.clone().requires_grad_(), list(layer.parameters())
    y, norm = layer(x, return_path_norm=True)
    results = [y, norm, *torch.autograd.grad([y, norm / 8], [x, *parameters], [grad_y, None])]
    results += [layer.path_norm(), *torch.autograd.grad(layer.path_norm(), parameters[:3])]
    if layer.power == 1:
        results += pathnet.prox_(copy.deepcopy(layer), 0.01).parameters()
    else:
        (slope,) = torch.autograd.grad(layer(x), x, grad_y, create_graph=True)
        results += torch.autograd.grad(slope.square().sum(), [x, *parameters[:3]])
    if x.element_size() > 2:
        optimizer = pathnet.FusedAdam(layer, lr=0.1, penalty=0.01, eps=1.0)
        optimizer.train_step(x.detach(), grad_y)
        results += [*parameters, *(optimizer.state[p]["exp_avg"] for p in parameters)]
    return [result.detach().cpu().double() for result in results]


def error_of(name: str, case: Case) -> float:
    """The largest relative error, which is NaN if any is."""
    generator, (dtype, n, d, m, k, density, tf32, power) = torch.Generator().manual_seed(0), case

    def draw(*shape: int, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, generator=generator)).to(dtype)

    # Whole inputs, weights in eighths and biases in between keep clear of ReLU's kink.
    hidden = draw(m, d).round() / 8, draw(m).round() / 8 + 1 / 16
    layer = pathnet.TwoLayerReLU.from_weights(*hidden, draw(k, m, scale=0.1), draw(k), power=power)
    x = draw(n, d).round() * (torch.rand(n, d, generator=generator) < density)
    grad_y = draw(n, k) + 1
    with pathnet.use_backend("reference"):
        exact = _results(copy.deepcopy(layer).double(), x.double(), grad_y.double())
    device, matmul = backends.device_type(name), torch.backends.cuda.matmul
    users, matmul.fp32_precision = matmul.fp32_precision, "tf32" if tf32 else "ieee"
    try:
        with pathnet.use_backend(name):
            found = _results(layer.to(device), x.to(device), grad_y.to(device))
    finally:
        matmul.fp32_precision = users
    return oracle.worst_error(found, exact[: len(found)])


def _describe(name: str) -> str:
    if name == "reference":
        return "plain PyTorch"
    if name == "cpu":
        return f"{best_instruction_set()} build, {torch.get_num_threads()} threads"
    on_card = backends.device_type(name) == "cuda"
    return hardware(torch.device("cuda")) if on_card else "in the interpreter"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--require", nargs="+", default=[], choices=backends.LOADERS, metavar="BACKEND",
        help="also fail if one of these is unavailable",
    )  # fmt: skip


def run(options: argparse.Namespace) -> int:
    print(f"torch {torch.__version__} on {hardware(torch.device('cpu'))}")
    failed = False
    for name in backends.LOADERS:
        if reason := backends.why_unavailable(name, torch.device(backends.device_type(name))):
            print(f"{name:<10} unavailable: {reason}")
            failed |= name in options.require
            continue
        print(f"{name:<10} available: {_describe(name)}")
        has_blocks = name != "reference" and not (name == "triton" and backends.interpreting())
        for case in SMALL + TF32 * (name == "triton") + MANY_BLOCKS * has_blocks:
            try:
                error = error_of(name, case)
            except Unavailable as fault:
                print(f"{'':<10} {case} FAILED: {fault}")
                failed = True
                continue
            right = error <= TOLERANCE * case.last_place
            print(f"{'':<10} {case} error {error:.1e}  {'ok' if right else 'MISMATCH'}", flush=True)
            failed |= not right
    return int(failed)
