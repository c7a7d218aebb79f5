"""The one timer, for `tune` and the benchmarks."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import torch

Name = TypeVar("Name")
Work = Callable[[], object]

BURST = 2e-3
"""Short calls are timed in runs of about this many seconds, so that most find the caches warm."""


class Timing(NamedTuple):
    median_ms: float
    q20_ms: float
    q80_ms: float


def seconds(work: Work, device: torch.device, calls: int = 1) -> float:
    """Return the wall time of each call, with Python's overhead and the device's queue."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        work()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def race(
    contenders: Mapping[Name, Work],
    device: torch.device,
    budget: float,
    least_rounds: int = 5,
    warm_up: bool = True,
    drop_at: float = math.inf,
) -> dict[Name, Timing]:
    """Time the contenders in turn, for about `budget` seconds and at least two rounds.

    Their order changes each round, since each leaves the allocator in its own state. After two
    rounds, one that has always taken `drop_at` times as long as the best drops out.
    """
    samples: dict[Name, list[float]] = {}
    calls = {}
    for name, work in contenders.items():
        if warm_up:
            work()  # which compiles
        first = seconds(work, device)
        calls[name] = max(1, int(BURST / first))
        samples[name] = [first] if first > BURST else []
    racers, shuffler, end = list(contenders), random.Random(0), time.perf_counter() + budget
    while True:
        rounds = min(len(samples[name]) for name in racers)
        if rounds >= 2:
            best = min(min(samples[name]) for name in racers)
            racers = [name for name in racers if min(samples[name]) <= drop_at * best]
            is_decided = len(racers) == 1 < len(contenders)
            if is_decided or (rounds >= least_rounds and time.perf_counter() >= end):
                return {name: _timing(own) for name, own in samples.items()}
        shuffler.shuffle(racers)
        for name in racers:
            samples[name].append(seconds(contenders[name], device, calls[name]))


def _timing(samples: list[float]) -> Timing:
    deciles = statistics.quantiles(samples, n=10, method="inclusive")
    return Timing(1e3 * deciles[4], 1e3 * deciles[1], 1e3 * deciles[7])
