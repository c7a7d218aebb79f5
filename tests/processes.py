"""Ranks as real processes on loopback. They fork from one server, so PyTorch is imported once."""

import multiprocessing
import os

import torch
import torch.distributed as dist

# None of these may start OpenMP's threads, which a fork does not survive.
multiprocessing.set_forkserver_preload(
    [__name__, "pytest", "torch._dynamo", "torch.distributed.fsdp", "pathnet.training.fit"]
)


def start(function, ranks, folder, *arguments):
    """Calls `function(rank, group, folder, *arguments)` on each rank, and waits for them all."""
    store = folder / f"store-{function.__name__}"
    context = torch.multiprocessing.start_processes(
        _rank,
        (function, ranks, store, folder, *arguments),
        ranks,
        join=False,
        start_method="forkserver",
    )
    for process in context.processes:
        process.join(120)
    return [process.exitcode for process in context.processes], context


def spawn(*arguments):
    """As `start`, but it raises a rank's error."""
    _, context = start(*arguments)
    while not context.join():
        pass


def _rank(rank, function, ranks, store, *arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    function(rank, dist.group.WORLD, *arguments)
    dist.destroy_process_group()
