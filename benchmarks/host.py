"""What a call costs the host, beside eager PyTorch. Writes host.csv.

Each figure is the process's CPU time for one call, with one thread and tiny tensors. The GPU's rows
come from the simulated GPU, where nothing is computed: PyTorch's CUDA operators, its allocator and
Triton's launcher run as they would, but a launch and a call of cuBLAS return at once. So they leave
out the driver's cost for each launch, and they are not GPU timings.
"""

import contextlib
import copy
import io
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pathnet
from benchmarks import measure, peers
from pathnet.cli.main import main as command_line
from tests import simulated_gpu

TINY, PAPER = (4, 16, 16), (100, 784, 10_000)  # n, d and m
BURST = 20

Pair = tuple[measure.Work, measure.Work]  # pathnet's call, and eager PyTorch's


def compared(what: str, pair: Pair, rounds: int) -> measure.Row:
    """Time short bursts of both calls, in a new order each round."""
    for work in pair * 5:  # which plans, compiles and captures
        work()
    seconds: tuple[list[float], list[float]] = [], []
    shuffler = random.Random(0)
    for _ in range(rounds):
        for side in shuffler.sample(range(2), 2):
            work, start = pair[side], time.process_time()
            for _ in range(BURST):
                work()
            seconds[side].append((time.process_time() - start) / BURST)
    ours, eager = (1e6 * statistics.median(side) for side in seconds)
    return {"what": f"{what}, µs", "pathnet": ours, "eager": eager, "over_eager": ours / eager}


class Calls:
    """One layer's calls, each beside the same computation on an `nn.Sequential`."""

    def __init__(self, shape: tuple[int, int, int], device: str) -> None:
        n, d, m = shape
        self.layer = pathnet.TwoLayerReLU(d, m, device=device)
        self.x, self.target = torch.randn(n, d, device=device), torch.randn(n, 1, device=device)

    def _eager(self, with_norm: bool) -> tuple[peers.Objective, list[nn.Parameter]]:
        model = copy.deepcopy(self.layer).to_sequential()
        w, c, a, *_ = parameters = list(model.parameters())

        def objective(x: Tensor, target: Tensor) -> Tensor:
            loss = F.mse_loss(model(x), target)
            if with_norm:
                return loss + peers.PENALTY * (a.abs().sum(0) * (w.abs().sum(1) + c.abs())).sum()
            return loss

        return objective, parameters

    def forward_and_backward(self, with_norm: bool) -> Pair:
        layer, x, target, own = self.layer, self.x, self.target, list(self.layer.parameters())
        objective, parameters = self._eager(with_norm)

        def fused() -> object:
            if with_norm:
                y, norm = layer(x, return_path_norm=True)
                return torch.autograd.grad(F.mse_loss(y, target) + peers.PENALTY * norm, own)
            return torch.autograd.grad(F.mse_loss(layer(x), target), own)

        return fused, lambda: torch.autograd.grad(objective(x, target), parameters)

    def inference(self) -> Pair:
        layer, model, x = self.layer, self.layer.to_sequential(), self.x
        return lambda: layer(x), lambda: model(x)

    def step(self, graph: bool) -> Pair:
        x, target, (objective, parameters) = self.x, self.target, self._eager(with_norm=True)
        ours = pathnet.FusedAdam(copy.deepcopy(self.layer), penalty=peers.PENALTY, graph=graph)
        eager = peers.steps_of(
            torch.optim.Adam(parameters, fused=True, capturable=graph), objective
        )
        if graph:
            eager = _replayed(eager, x, target)
        return lambda: ours.train_step(x, target), lambda: eager(x, target)


def _replayed(
    step: Callable[[Tensor, Tensor], None], x: Tensor, target: Tensor
) -> Callable[[Tensor, Tensor], None]:
    """The step as a CUDA graph, as a user would capture it."""
    static_x, static_target, graph = x.clone(), target.clone(), torch.cuda.CUDAGraph()
    step(static_x, static_target)
    with torch.cuda.graph(graph):
        step(static_x, static_target)

    def replay(x: Tensor, target: Tensor) -> None:
        static_x.copy_(x)
        static_target.copy_(target)
        graph.replay()

    return replay


def on_the_gpu(rounds: int) -> Iterator[measure.Row]:
    calls = Calls(TINY, "cuda")
    with pathnet.use_route("mask"):
        yield compared("forward and backward", calls.forward_and_backward(True), rounds)
        without = calls.forward_and_backward(False)
        yield compared("forward and backward without the norm", without, rounds)
        with torch.no_grad():
            yield compared("inference", calls.inference(), rounds)
        yield compared("step", calls.step(graph=False), rounds)
        yield compared("replayed step", calls.step(graph=True), rounds)
    as_planned = Calls(PAPER, "cuda").forward_and_backward(False)
    yield compared("the paper's shape as planned, without the norm", as_planned, rounds)


def on_the_cpu(rounds: int) -> Iterator[measure.Row]:
    calls = Calls(TINY, "cpu")
    with pathnet.use_route("mask"):
        yield compared("CPU mask route", calls.forward_and_backward(True), rounds)
        yield compared("CPU mask route without the norm", calls.forward_and_backward(False), rounds)
    plain = calls.layer.to_sequential()
    pathnet.fuse(fused := copy.deepcopy(plain))

    def through(model: nn.Module) -> measure.Work:
        x, target, parameters = calls.x, calls.target, list(model.parameters())
        return lambda: torch.autograd.grad(F.mse_loss(model(x), target), parameters)

    with pathnet.use_route("formula"):
        yield compared("fused block on plain PyTorch", (through(fused), through(plain)), rounds)


def backward_programs(n: int, d: int, m: int, k: int) -> int:
    """The fewest programs of any kernel that loops over the samples. Needs the simulated GPU."""
    layer, x = pathnet.TwoLayerReLU(d, m, k, device="cuda"), torch.zeros(n, d, device="cuda")
    with pathnet.use_route("mask" if k == 1 else "dense"):
        total = layer(x).sum()
        with simulated_gpu.counting() as counts:
            total.backward()
    looping = {"weight_backward_kernel", "hidden_backward_kernel"}
    return min(launch.blocks for launch in counts.launches if launch.name in looping)


def in_training(quick: bool) -> Iterator[measure.Row]:
    """Here the simulated GPU computes, so that the width changes as it would."""
    flags = ["--steps", "100"] if quick else []
    with simulated_gpu.counting() as counts, contextlib.redirect_stdout(io.StringIO()):
        if command_line(["train", "--device", "cuda", *flags]):
            raise SystemExit("pathnet train failed")
    kernels = {launch.compiled for launch in counts.launches if launch.compiled}
    yield {"what": "compilations in pathnet train", "pathnet": len(kernels)}
    yield {"what": "graph captures in pathnet train", "pathnet": counts.captures}
    for k in (1, 10):
        what = f"backward programs at n=60000, d=64, m=128, k={k}"
        yield {"what": what, "pathnet": backward_programs(60_000, 64, 128, k)}


def from_the_simulated_gpu(part: str, quick: bool) -> Iterator[measure.Row]:
    """Run one part of this script there."""
    command = [sys.executable, "-m", "tests.simulated_gpu", *(["--idle"] if part == "gpu" else [])]
    command += ["-m", "benchmarks.host", "--only", part, *(["--quick"] if quick else [])]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[1])
    yield from json.loads(printed)


def main() -> None:
    parser, parts = measure.arguments(__doc__), ["gpu", "cpu", "training"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    if options.device.type != "cpu":
        raise SystemExit(f"--device must be cpu, got {options.device}: this simulates its own GPU")
    torch.set_num_threads(1)
    rounds, rows = 15 if options.quick else 100, []
    if simulated_gpu.GPUS:
        found = on_the_gpu(rounds) if options.only == ["gpu"] else in_training(options.quick)
        print(json.dumps(list(found)))
        return
    for part in options.only:
        found = on_the_cpu(rounds) if part == "cpu" else from_the_simulated_gpu(part, options.quick)
        rows += measure.reported(found)
    measure.record(options.out / "host.csv", rows, options.device)


if __name__ == "__main__":
    main()
