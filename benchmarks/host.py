"""What the GPU path costs the host, measured with no GPU. Writes host.csv.

Triton's C launcher is stubbed, and the tensors are tiny and on the CPU, so that only Python and
PyTorch's dispatch are timed. Eager runs on the same tensors.
"""

import contextlib
import copy
import io
from collections.abc import Iterator
from unittest import mock

import torch
import torch.nn.functional as F

import pathnet
from benchmarks import absent_card, measure, peers
from pathnet.cli.main import main as command_line
from pathnet.kernels.triton import launch

CPU = torch.device("cpu")


def host_times(budget: float) -> Iterator[measure.Row]:
    layer, x, target = pathnet.TwoLayerReLU(16, 16), torch.randn(4, 16), torch.randn(4, 1)
    model, trained = layer.to_sequential(), copy.deepcopy(layer).to_sequential()
    parameters, objective = list(layer.parameters()), peers.objective(model)
    eager_step = peers.stepper(trained, peers.objective(trained))
    plain, replayed = (
        pathnet.FusedAdam(copy.deepcopy(layer), penalty=peers.PENALTY, graph=graph)
        for graph in (False, True)
    )

    def fused() -> object:
        y, norm = layer(x, return_path_norm=True)
        return torch.autograd.grad(F.mse_loss(y, target) + peers.PENALTY * norm, parameters)

    calls: dict[str, tuple[measure.Work, measure.Work]] = {
        "forward and backward": (
            fused,
            lambda: torch.autograd.grad(objective(x, target), parameters),
        ),
        "inference": (lambda: layer(x), lambda: model(x)),
        "step": (lambda: plain.train_step(x, target), lambda: eager_step(x, target)),
        "replayed step": (lambda: replayed.train_step(x, target), lambda: eager_step(x, target)),
    }
    with absent_card.as_if_on_an_h100(computes=False):
        for name, (ours, eager) in calls.items():
            with torch.set_grad_enabled(name != "inference"):
                timings = measure.race({"pathnet": ours, "eager": eager}, CPU, budget)
            yield {"what": f"{name}, µs", **{c: 1e3 * t.median_ms for c, t in timings.items()}}


def backward_programs(n: int, d: int, m: int, k: int) -> int:
    """The fewest programs of any kernel that loops over the samples."""
    grids, real = {}, launch.Kernel.__call__

    def recording(kernel: launch.Kernel, programs: int, *rest: object, **constants: object) -> None:
        grids[kernel.jit.__name__] = programs
        real(kernel, programs, *rest, **constants)  # type: ignore[arg-type]

    with (
        absent_card.as_if_on_an_h100(False),
        mock.patch.object(launch.Kernel, "__call__", recording),
    ):
        pathnet.TwoLayerReLU(d, m, k)(torch.empty(n, d)).sum().backward()
    return min(
        grids[name] for name in grids.keys() & {"weight_backward_kernel", "hidden_backward_kernel"}
    )


def default_training(flags: list[str]) -> Iterator[measure.Row]:
    """The CPU's kernels give the numbers, so that the width changes as it would."""
    with (
        absent_card.as_if_on_an_h100(computes=True) as card,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        if command_line(["train", *flags]):
            raise SystemExit("pathnet train failed")
    yield {"what": "compilations in pathnet train", "pathnet": len(card.loaded)}
    yield {"what": "graph captures in pathnet train", "pathnet": card.captures}


def run(quick: bool) -> Iterator[measure.Row]:
    yield from default_training(["--steps", "600"] * quick)  # first, while nothing is compiled
    yield from host_times(0.05 if quick else 4.0)
    for k in (1, 10):
        what = f"backward programs at n=60000, d=64, m=128, k={k}"
        yield {"what": what, "pathnet": backward_programs(60_000, 64, 128, k)}


def main() -> None:
    options = measure.arguments(__doc__).parse_args()
    if options.device != CPU:
        raise SystemExit("this benchmark stands in for a GPU, and runs on the CPU")
    measure.record(options.out / "host.csv", measure.reported(run(options.quick)), CPU)


if __name__ == "__main__":
    main()
