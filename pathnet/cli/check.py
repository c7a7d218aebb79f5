"""List each back end, whether it runs here, and its error against float64."""

import argparse
from typing import NamedTuple

import torch
from torch import Tensor

import pathnet
from pathnet.kernels import backends, oracle
from pathnet.kernels.cpu.backend import best_instruction_set
from pathnet.kernels.native import Unavailable
from pathnet.kernels.planning.tuned import hardware
from pathnet.tuning.problem import Problem

TOLERANCE = 16
"""The largest relative error of any result, in units of its dtype's last place."""


class Case(NamedTuple):
    """The options of one problem, which has n samples, d inputs, m neurons and k outputs."""

    dtype: torch.dtype
    n: int
    d: int
    m: int
    k: int
    density: float = 1.0
    tf32: bool = False
    power: int = 1
    output_scale: float = 1.0

    def __str__(self) -> str:
        sizes = f"n={self.n:<4} d={self.d:<4} m={self.m:<4} k={self.k:<2}"
        remarks = {
            "TF32": self.tf32,
            "sparse": self.density < 1,
            f"p={self.power}": self.power > 1,
            "scaled": self.output_scale != 1,
        }
        remark = " ".join(text for text, holds in remarks.items() if holds)
        return f"{self.dtype!s:<15} {sizes} {remark:<6}"

    @property
    def last_place(self) -> float:
        """The unit of error. It is wider in float64, where the reference is no more accurate."""
        own = torch.finfo(torch.float16 if self.tf32 else self.dtype).eps
        return 16 * own if self.dtype == torch.float64 else own


SMALL = [Case(dtype, 67, 83, 301, k) for dtype in backends.KERNEL_DTYPES for k in (1, 10)]
SMALL += [Case(torch.float32, 67, 3, 131, 2, power=2), Case(torch.float64, 67, 2, 131, 1, power=3)]
SMALL += [Case(torch.float32, 67, 83, 301, k, output_scale=0.3) for k in (1, 10)]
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


def _results(problem: Problem) -> list[Tensor]:
    """Return the results of the forward, the backward, the norm alone and a step of Adam.

    At power 1 they include the proximal step, and at other powers a second derivative.
    """
    layer, x = problem.layer(), problem.x.detach().requires_grad_()
    weights, norm = list(layer.parameters())[:3], layer.path_norm()
    results = [*problem.call("penalised")(), norm, *torch.autograd.grad(norm, weights)]
    if layer.power == 1:
        results += pathnet.prox_(layer, 0.01).parameters()
    else:
        (grad_x,) = torch.autograd.grad(layer(x), x, problem.grad_y, create_graph=True)
        results += torch.autograd.grad(grad_x.square().sum(), [x, *weights])
    if x.element_size() > 2:
        results += problem.call("step", lr=0.1, betas=(0.9, 0.999), eps=1.0)()
    return [result.detach().cpu().double() for result in results]


def _problem(case: Case) -> Problem:
    generator, (dtype, n, d, m, k, density, *_) = torch.Generator().manual_seed(0), case

    def draw(*shape: int, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, generator=generator)).to(dtype)

    # With whole inputs and weights in eighths, each pre-activation has its sign in any precision.
    hidden = draw(m, d).round() / 8, draw(m).round() / 8 + 1 / 16
    layer = pathnet.TwoLayerReLU.from_weights(
        *hidden, draw(k, m, scale=0.1), draw(k), power=case.power, output_scale=case.output_scale
    )
    x = draw(n, d).round() * (torch.rand(n, d, generator=generator) < density)
    return Problem(layer, x.requires_grad_())


def error_of(name: str, case: Case) -> float:
    """Return the named back end's largest relative error, which is NaN if any error is."""
    problem, matmul = _problem(case), torch.backends.cuda.matmul
    with pathnet.use_backend("reference"):
        exact = _results(problem.to(torch.float64))
    users, matmul.fp32_precision = matmul.fp32_precision, "tf32" if case.tf32 else "ieee"
    try:
        with pathnet.use_backend(name):
            found = _results(problem.to(backends.device_type(name)))
    finally:
        matmul.fp32_precision = users
    return oracle.worst_error(found, exact[: len(found)])


def _describe(name: str) -> str:
    if name == "reference":
        return "plain PyTorch"
    if name == "cpu":
        return f"{best_instruction_set()} build, {torch.get_num_threads()} threads"
    on_gpu = backends.device_type(name) == "cuda"
    return hardware(torch.device("cuda")) if on_gpu else "in the interpreter"


def _cases(name: str) -> list[Case]:
    if name == "reference":
        return SMALL
    if name != "triton":
        return SMALL + MANY_BLOCKS
    return SMALL + TF32 if backends.interpreting() else SMALL + TF32 + MANY_BLOCKS


def _passes(name: str, case: Case) -> bool:
    """Run one case, and print its line."""
    try:
        error = error_of(name, case)
    except Unavailable as fault:
        print(f"{'':<10} {case} FAILED: {fault}", flush=True)
        return False
    is_right = error <= TOLERANCE * case.last_place
    print(f"{'':<10} {case} error {error:.1e}  {'ok' if is_right else 'MISMATCH'}", flush=True)
    return is_right


def _gpu_summary(passed: dict[str, bool]) -> str:
    """Say what this check has shown about the GPU, since lines of "ok" may all be the CPU's."""
    on_gpu = [name for name in passed if backends.device_type(name) == "cuda"]
    if on_gpu:
        verdict = "passed" if all(passed[name] for name in on_gpu) else "FAILED"
        return f"The GPU kernels {verdict} on {hardware(torch.device('cuda'))}."
    if backends.interpreting() or not torch.cuda.is_available():
        return "Nothing ran on a GPU: every result above is from the CPU."
    return (
        f"Nothing ran on the GPU ({hardware(torch.device('cuda'))}): every result above is from "
        "the CPU. On this GPU pathnet uses plain PyTorch, and not its own kernels."
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--require", nargs="+", default=[], choices=backends.LOADERS, metavar="BACKEND",
        help="also fail if one of these is unavailable",
    )  # fmt: skip


def run(options: argparse.Namespace) -> int:
    print(f"torch {torch.__version__} on {hardware(torch.device('cpu'))}")
    passed = {}
    for name in backends.LOADERS:
        if reason := backends.why_unavailable(name, torch.device(backends.device_type(name))):
            print(f"{name:<10} unavailable: {reason}")
        else:
            print(f"{name:<10} available: {_describe(name)}")
            verdicts = [_passes(name, case) for case in _cases(name)]
            passed[name] = all(verdicts)
    print(f"\n{_gpu_summary(passed)}")
    return 0 if all(passed.values()) and set(options.require) <= set(passed) else 1
