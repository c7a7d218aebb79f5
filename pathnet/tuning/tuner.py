"""Timing a layer's candidate plans on this machine, and keeping the fastest right one."""

import random
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from filelock import FileLock
from torch import Tensor

from pathnet.dispatch import checks, planning
from pathnet.io.files import write_atomically
from pathnet.kernels import backends, oracle
from pathnet.kernels.contract import Backend, Request
from pathnet.kernels.planning import plan, tuned
from pathnet.kernels.planning.overrides import Choice, forced, use_route
from pathnet.layer import TwoLayerReLU
from pathnet.tuning.problem import MODES, Mode, Problem

MARGIN = 0.03
"""A candidate must beat the default by this fraction, which is about the noise."""

BURST = 3e-3
"""Short calls are timed in runs of about this many seconds, so that most find the caches warm."""

LOCK_SECONDS = 60
"""How long to wait for another process that is writing the cache."""


class Trial(NamedTuple):
    mode: str
    route: str
    tiling: str | None
    milliseconds: float | None
    verdict: str  # "kept", "slower", "no time left", "wrong", or what went wrong


@dataclass(frozen=True)
class Tuning:
    """What `tune` measured, as a list of `trials`. It prints as a table."""

    trials: list[Trial]

    def __str__(self) -> str:
        return "\n".join(
            f"{mode:<10} {route:<9} {tiling or '':<11} "
            f"{'' if milliseconds is None else f'{milliseconds:.3f} ms':>12}  {verdict}"
            for mode, route, tiling, milliseconds, verdict in self.trials
        )


def tune(
    layer: TwoLayerReLU,
    x: Tensor,
    *,
    modes: Sequence[Mode] = MODES,
    seconds: float = 30.0,
    progress: bool = True,
) -> Tuning:
    """Time each route and tiling on copies, check it against float64, and keep the fastest.

    The choice then holds for sizes within a factor of two, on this hardware with these versions,
    in this process and in later ones. Call it under the autocast that you train with.

    Args:
        x: a typical batch. It matters whether it needs a gradient.
        modes: "inference" and "training" are `layer(x)` without and with gradients, "penalised" is
            training with the norm, and "step" is a fused optimiser's.
        seconds: once they have passed, it tries only two candidates in each mode. Compiling does
            not count.

    >>> trials = tune(TwoLayerReLU(64, 256), torch.rand(100, 64), modes=["inference"]).trials
    >>> [trial.verdict for trial in trials].count("kept")
    1
    """
    from tqdm.auto import tqdm

    if not isinstance(layer, TwoLayerReLU):
        raise TypeError(f"tune takes a TwoLayerReLU, not a {type(layer).__name__}")
    if isinstance(modes, str) or not modes or not set(modes) <= set(MODES):
        raise ValueError(f"modes is {modes!r}; expected a list of some of {', '.join(MODES)}")
    checks.check_positive("seconds", seconds)
    checks.check_call(x, layer.weights)
    if reason := planning.why_formula(x, layer.weights):
        raise ValueError(f"there is nothing to tune: {reason}")
    if forced.choice != Choice():
        raise ValueError("tune compares all routes; call it outside use_backend and use_route")

    trials, clock = [], _Clock(seconds)
    with torch.inference_mode(False):
        problem = Problem(layer, x)
        request = problem.request("inference")
        if plan.default_entry(request, _backend(request))[0] == "sparse":
            problem.activate_half()  # the candidates differ only in calls with many active pairs
        possible = [
            mode for mode in modes if mode != "step" or layer.hidden_weight.element_size() > 2
        ]
        for index, mode in enumerate(
            tqdm(possible, unit="mode", disable=not progress, leave=False)
        ):
            spare = max(0.0, clock.left()) * (1 - 1 / (len(possible) - index))
            trials += _tune_mode(problem, mode, clock, spare, min(0.25, seconds / 40))
    return Tuning(trials)


def _backend(request: Request) -> Backend:
    return backends.select(None, request.device, request.dtype)


class _Candidate(NamedTuple):
    work: Callable[[], object]
    rough: float  # the seconds of one warm call


def _seconds(
    entry: tuned.Entry, work: Callable[[], object], device: torch.device, calls: int
) -> float:
    synchronize = torch.get_device_module(device).synchronize
    with use_route(*entry):
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            work()
        synchronize(device)
    return (time.perf_counter() - start) / calls


def _race(
    candidates: dict[tuned.Entry, _Candidate], device: torch.device, seconds: float
) -> dict[tuned.Entry, float]:
    """Median times from turns for about `seconds`, and two at least. One far behind drops out."""
    times: dict[tuned.Entry, list[float]] = {entry: [] for entry in candidates}
    racers, shuffler = list(candidates), random.Random(0)
    end, rounds = time.monotonic() + seconds, 0
    while len(racers) > 1 and (rounds < 2 or time.monotonic() < end):
        shuffler.shuffle(racers)  # each call leaves the allocator in its own state
        for entry in racers:
            work, rough = candidates[entry]
            times[entry].append(_seconds(entry, work, device, max(1, int(BURST / rough))))
        fastest = {entry: min(candidates[entry].rough, *times[entry]) for entry in racers}
        racers = [entry for entry in racers if fastest[entry] < 1.5 * min(fastest.values())]
        rounds += 1
    return {e: statistics.median_low(own or [candidates[e].rough]) for e, own in times.items()}


class _Clock:
    """The time that is left. Compiling does not use it up."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    def left(self) -> float:
        return self._end - time.monotonic()

    def refund(self, seconds: float) -> None:
        self._end += max(0.0, seconds)


def _tune_mode(
    problem: Problem, mode: Mode, clock: _Clock, spare: float, lap: float
) -> list[Trial]:
    """It leaves `spare` seconds on the clock for later modes. A race takes about `lap` seconds."""
    request = problem.request(mode)
    backend, device = _backend(request), request.device
    default = plan.default_entry(request, backend)
    holders = {default, tuned.look_up(request)}  # which only a measurement may replace
    entries = sorted(plan.distinct_candidates(request, backend), key=lambda e: e not in holders)
    with use_route("formula"):
        exact, eager = problem.work(mode, exact=True)(), problem.work(mode)()

    verdicts = dict.fromkeys(entries, "no time left")
    candidates: dict[tuned.Entry, _Candidate] = {}
    for entry in entries:
        if len(candidates) >= 2 and clock.left() < spare:
            break
        try:
            with use_route(*entry):
                work, start = problem.work(mode), time.monotonic()
                results = work()
                cold = time.monotonic() - start
            right = oracle.agrees(results, eager, exact, problem.precision)
        except (RuntimeError, MemoryError) as error:
            verdicts[entry] = str(error).partition("\n")[0] or type(error).__name__
            continue
        del results
        verdicts[entry] = "slower" if right else "wrong"
        if right:
            candidates[entry] = _Candidate(work, _seconds(entry, work, device, 1))
            clock.refund(cold - candidates[entry].rough)
    del exact, eager

    medians = {entry: candidate.rough for entry, candidate in candidates.items()}
    if clock.left() > spare:
        medians = _race(candidates, device, lap)
    if medians:
        # Of many like candidates one is lucky, and they keep each other's code in the cache. So
        # the best meets the holders and PyTorch's formula afresh, however late it is.
        ranked = sorted(medians, key=medians.__getitem__)
        finalists = [e for e in ranked if e == ranked[0] or e in holders or e[0] == "formula"]
        finalists = finalists if len(finalists) > 1 else ranked[:2]
        final = _race({e: candidates[e]._replace(rough=medians[e]) for e in finalists}, device, lap)
        medians |= final
        winner = min(final, key=lambda e: final[e] * (1 - MARGIN * (e == default)))
        verdicts[winner] = "kept"
        _keep(tuned.key(request), winner)
    return [
        Trial(mode, *entry, 1e3 * medians[entry] if entry in medians else None, verdict)
        for entry, verdict in verdicts.items()
    ]


def _keep(key: tuned.Key, entry: tuned.Entry) -> None:
    tuned.entries_of_this_process[key] = entry
    plan.forget()
    path = tuned.path()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), timeout=LOCK_SECONDS):
            write_atomically(path, tuned.encode(tuned.read(path) | {key: entry}))
    except (OSError, NotImplementedError) as error:
        warnings.warn(f"the tuning holds only in this process: {error}", stacklevel=4)
