"""A step with the neurons sharded over two ranks of one thread, on loopback. Writes sharding.csv.

Its peers are one such rank, and eager under DDP with the same total batch.
"""

import copy
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import pathnet
from benchmarks import measure, peers
from pathnet.kernels import oracle
from pathnet.sharding.ranks import Ranks

RANKS, N, D = 2, 100, 784


def held_megabytes(optimizer: torch.optim.Optimizer) -> float:
    return sum(t.nbytes for p, state in optimizer.state.items() for t in (p, *state.values())) / 1e6


def run(rank: int, store: str, m: int, rounds: int, out: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    group = dist.group.WORLD
    assert group is not None
    torch.manual_seed(0)
    layer, x, target = pathnet.TwoLayerReLU(D, m), torch.randn(N, D), torch.randn(N, 1)
    oracle.clear_of_kink_(x, layer.weights, x.dtype)
    model, wide = (
        copy.deepcopy(layer).to(dtype).to_sequential() for dtype in (x.dtype, torch.float64)
    )
    parallel, own = torch.nn.parallel.DistributedDataParallel(model), Ranks(group).even(m)[rank]
    optimizers = {
        "sharded": pathnet.FusedAdam(
            pathnet.shard(layer, group), penalty=peers.PENALTY, group=group
        ),
        "one rank": pathnet.FusedAdam(layer, penalty=peers.PENALTY),
        "eager, DDP": torch.optim.Adam(model.parameters()),
    }
    sharded, alone, eager = optimizers.values()
    assert isinstance(sharded, pathnet.FusedAdam)
    assert isinstance(alone, pathnet.FusedAdam)
    apart = pathnet.FusedAdam(pathnet.TwoLayerReLU(D, len(own)), penalty=peers.PENALTY)
    alone._warns_of_ranks = apart._warns_of_ranks = False
    eager_step = peers.steps_of(
        eager, lambda x, t: F.mse_loss(parallel(x), t) + peers.PENALTY * peers.path_norm(model)
    )
    message = torch.zeros(N + 1)
    steps: dict[str, Callable[[], object]] = {
        "sharded": lambda: sharded.train_step(x, target),
        "one rank": lambda: rank or alone.train_step(x, target),
        "eager, DDP": lambda: eager_step(x[rank::RANKS], target[rank::RANKS]),
        "the shards alone": lambda: apart.train_step(x, target),
        "the message alone": lambda: dist.all_reduce(message),
    }
    for step in steps.values():
        step()

    def own_part(tensors: list[Tensor]) -> list[Tensor]:
        return [
            t.narrow(axis, own.start, len(own)) for t, axis in zip(tensors, (0, 0, 1), strict=True)
        ]

    exact = torch.autograd.grad(
        peers.objective(wide)(x.double(), target.double()), list(wide.parameters())
    )
    ours, theirs = ([10 * state["exp_avg"] for state in o.state.values()] for o in (sharded, eager))
    error = measure.verified_error(
        "the sharded step", ours, own_part(theirs), own_part(list(exact))
    )

    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            dist.barrier()
            start = time.perf_counter()
            for _ in range(5):
                step()
            times[name].append(200 * (time.perf_counter() - start))
    medians = {name: statistics.median(own) for name, own in times.items()}
    rows = (
        {
            "contender": name,
            "m": m,
            "median_ms": median,
            "over_sharded": median / medians["sharded"],
        }
        | ({"held_mb": held_megabytes(optimizers[name])} if name in optimizers else {})
        | ({"error": error} if name == "sharded" else {})
        for name, median in medians.items()
    )
    if rank == 0:
        measure.record(out / "sharding.csv", measure.reported(rows), torch.device("cpu"))
    dist.destroy_process_group()


def main() -> None:
    options = measure.arguments(__doc__).parse_args()
    if options.device.type != "cpu":
        raise SystemExit("this benchmark runs on the CPU")
    with tempfile.TemporaryDirectory() as folder:
        sizes = (301, 2) if options.quick else (10_000, 15)
        torch.multiprocessing.spawn(run, (f"{folder}/store", *sizes, options.out), RANKS)


if __name__ == "__main__":
    main()
