"""List each back end, whether it runs here, and its error against float64."""

import argparse
import copy
import itertools
import platform

import torch
from torch import Tensor

import pathnet
from pathnet.kernels import dispatch
from pathnet.kernels.cpu import best_instruction_set
from pathnet.kernels.native import Unavailable

TOLERANCE = 16
"""On the relative error of each result, in units of its dtype's last place."""


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def _results(layer: pathnet.TwoLayerReLU, x: Tensor, grad_y: Tensor) -> list[Tensor]:
    """What each operation gives: forward, backward, the norm alone, Adam's step and prox."""
    x, parameters = x.clone().requires_grad_(), list(layer.parameters())
    y, norm = layer(x, return_path_norm=True)
    results = [y, norm, *torch.autograd.grad([y, norm / 8], [x, *parameters], [grad_y, None])]
    results += [layer.path_norm(), *torch.autograd.grad(layer.path_norm(), parameters[:3])]
    results += pathnet.prox_(copy.deepcopy(layer), 0.01).parameters()
    if x.element_size() > 2:
        pathnet.FusedAdam(layer, lr=0.1, penalty=0.01, eps=1.0).train_step(x.detach(), grad_y)
        results += parameters
    return [result.detach().cpu().double() for result in results]


def error_of(name: str, dtype: torch.dtype, outputs: int) -> float:
    """The largest relative error, which is NaN if any is."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, generator=generator)).to(dtype)

    # Whole inputs, weights in eighths and biases in between keep clear of ReLU's kink.
    hidden = draw(301, 83).round() / 8, draw(301).round() / 8 + 1 / 16
    layer = pathnet.TwoLayerReLU.from_weights(*hidden, draw(outputs, 301, scale=0.1), draw(outputs))
    x, grad_y = draw(67, 83).round(), draw(67, outputs) + 1
    with pathnet.use_backend("reference"):
        exact = _results(copy.deepcopy(layer).double(), x.double(), grad_y.double())
    device = "cpu" if name == "reference" else dispatch.device_type(name)
    with pathnet.use_backend(name):
        found = _results(layer.to(device), x.to(device), grad_y.to(device))
    return float(
        torch.stack([(a - b).norm() / b.norm() for a, b in zip(found, exact, strict=False)]).max()
    )


def _describe(name: str) -> str:
    if name == "reference":
        return "plain PyTorch"
    if name == "cpu":
        return f"{best_instruction_set()} build, {torch.get_num_threads()} threads"
    return "in the interpreter" if dispatch.interpreting() else hardware(torch.device("cuda"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--require", nargs="+", default=[], choices=dispatch.LOADERS, metavar="BACKEND",
        help="also fail if one of these is unavailable",
    )  # fmt: skip


def run(options: argparse.Namespace) -> int:
    print(f"torch {torch.__version__} on {hardware(torch.device('cpu'))}")
    failed = False
    for name in dispatch.LOADERS:
        try:
            dispatch.load(name)
            errors = {
                (dtype, k): error_of(name, dtype, k)
                for dtype, k in itertools.product(dispatch.KERNEL_DTYPES, (1, 10))
            }
        except Unavailable as reason:
            print(f"{name:<10} unavailable: {str(reason).split(' is unavailable: ')[-1]}")
            failed |= name in options.require
            continue
        print(f"{name:<10} available: {_describe(name)}")
        for (dtype, k), error in errors.items():
            right = error <= TOLERANCE * torch.finfo(dtype).eps
            verdict = "ok" if right else "MISMATCH"
            print(f"{'':<10} {dtype!s:<15} k={k:<3} error {error:.1e}  {verdict}")
            failed |= not right
    return int(failed)
