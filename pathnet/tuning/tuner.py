"""Timing a layer's candidate plans on this machine, and keeping the fastest right one."""

import time
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from filelock import FileLock
from torch import Tensor

from pathnet import hooks
from pathnet.dispatch import checks, planning
from pathnet.io.files import write_atomically
from pathnet.kernels import backends
from pathnet.kernels.contract import Backend, Request
from pathnet.kernels.planning import defaults, plan, tuned
from pathnet.kernels.planning.overrides import Choice, forced, use_route
from pathnet.layer import TwoLayerReLU
from pathnet.tuning import timing
from pathnet.tuning.problem import MODES, Mode, Problem

MARGIN = 0.03
"""A candidate must beat the default by this fraction, which is about the noise."""

FAR_BEHIND = 1.5
"""A candidate that takes this many times as long as the best is timed no further."""

LOCK_SECONDS = 60
"""How long to wait for another process that is writing the cache."""


class Trial(NamedTuple):
    """One candidate that `tune` considered.

    Attributes:
        mode: "inference", "training", "penalised" or "step".
        route: the route's name, as `use_route` takes it.
        tiling: the tiling's name, or None for a route that has none.
        milliseconds: the median time of one call, or None if it was not timed.
        verdict: "kept", "slower", "no time left", "wrong", or the first line of its error.
    """

    mode: str
    route: str
    tiling: str | None
    milliseconds: float | None
    verdict: str


@dataclass(frozen=True)
class Tuning:
    """What `tune` measured. It prints as a table.

    Attributes:
        trials: for each mode and candidate, a record with the fields `mode`, `route`, `tiling`,
            `milliseconds` and `verdict`. The verdict of each mode's winner is "kept".

    >>> tuning = tune(TwoLayerReLU(8, 20), torch.rand(5, 8), modes=["inference"], seconds=0.1)
    >>> tuning.trials[0].mode
    'inference'
    """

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
        layer: the layer to tune for. Its weights and gradients stay as they are.
        x: a typical batch, of shape (..., in_features). It matters whether it needs a gradient.
        modes: the kinds of call to tune. "inference" and "training" are `layer(x)` without and
            with gradients, "penalised" is training with the path norm, and "step" is a fused
            optimiser's step, which a GPU replays as a CUDA graph. 16-bit weights have no "step".
        seconds: the time allowed. Once it has passed, each mode tries only two candidates.
            Compiling does not count.
        progress: whether to show a progress bar.

    Returns:
        Each candidate's time and verdict.

    Raises:
        TypeError: if `layer` is not a `TwoLayerReLU`, or another argument has the wrong type.
        ValueError: if an argument is out of range, a tensor is empty or not finite, or a route or
            back end is forced.

    >>> layer, x = TwoLayerReLU(64, 256), torch.rand(100, 64)
    >>> trials = tune(layer, x, modes=["inference"], seconds=0.5, progress=False).trials
    >>> [trial.verdict for trial in trials].count("kept")
    1
    """
    from tqdm.auto import tqdm

    if not isinstance(layer, TwoLayerReLU):
        raise hooks.not_a_layer(layer, "tune")
    if not (isinstance(modes, Collection) and modes and all(mode in MODES for mode in modes)):
        raise ValueError(f"modes is {modes!r}; pass a list of some of {', '.join(MODES)}")
    checks.check_positive("seconds", seconds)
    checks.check_call(x, layer.weights)
    if reason := planning.fallback_reason(x, layer.weights):
        raise ValueError(f"there is nothing to tune: {reason}")
    if forced.choice != Choice():
        raise ValueError("tune compares all routes; call it outside use_backend and use_route")

    trials, clock = [], _Clock(seconds)
    with torch.inference_mode(False):
        problem = Problem(layer, x)
        request = problem.request("inference")
        if _default(request)[0] == "sparse":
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


def _default(request: Request) -> tuned.Entry:
    backend = _backend(request)
    route = defaults.route(request, backend)[0] if backend.routes else "formula"
    if route not in backend.routes:
        return route, None
    first = next(iter(backend.routes[route].tilings(request)))
    return route, defaults.tiling(request, backend, route) or first


def distinct_candidates(request: Request) -> list[tuned.Entry]:
    """List the routes and tilings that are worth timing. Equal tiles count once.

    Where the sparse route is the default it stays, and only what stands behind it is chosen.
    Elsewhere its first tiling stands for all.
    """
    backend, stays_sparse = _backend(request), _default(request)[0] == "sparse"
    firsts: dict[tuple[str, str | None], tuned.Entry] = {}
    for route, tiling in plan.candidates(request, backend):
        if stays_sparse and route != "sparse":
            continue
        tiles = None
        if tiling and (stays_sparse or route != "sparse"):
            tiles = repr(backend.routes[route].tilings(request)[tiling])
        firsts.setdefault((route, tiles), (route, tiling))
    return list(firsts.values())


def _on_route(entry: tuned.Entry, work: timing.Work) -> timing.Work:
    def call() -> None:
        with use_route(*entry):
            work()

    return call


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
    """Leave `spare` seconds on the clock for later modes. A race takes about `lap` seconds."""
    request = problem.request(mode)
    default, device = _default(request), request.device
    holders = {default, tuned.look_up(request)}  # which only a measurement may replace
    entries = sorted(distinct_candidates(request), key=lambda e: e not in holders)
    is_right = problem.checker(mode)

    verdicts = dict.fromkeys(entries, "no time left")
    works: dict[tuned.Entry, timing.Work] = {}
    milliseconds: dict[tuned.Entry, float] = {}
    for entry in entries:
        if len(works) >= 2 and clock.left() < spare:
            break
        try:
            with use_route(*entry):
                start = time.monotonic()
                work = problem.work(mode)
                results = work()
                cold = time.monotonic() - start
            verdicts[entry] = "slower" if is_right(results) else "wrong"
        except (RuntimeError, MemoryError) as error:
            verdicts[entry] = str(error).partition("\n")[0] or type(error).__name__
            continue
        del results
        if verdicts[entry] != "wrong":
            works[entry] = _on_route(entry, work)
            warm = timing.seconds(works[entry], device)
            milliseconds[entry] = 1e3 * warm
            clock.refund(cold - warm)
    del is_right

    def race(racers: list[tuned.Entry]) -> dict[tuned.Entry, float]:
        contenders = {entry: works[entry] for entry in racers}
        timings = timing.race(contenders, device, lap, 2, warm_up=False, drop_at=FAR_BEHIND)
        return {entry: own.median_ms for entry, own in timings.items()}

    if len(works) > 1 and clock.left() > spare:
        milliseconds = race(list(works))
    if works:
        # Of many like candidates one is lucky, and they keep each other's code in the cache. So
        # the best meets the holders and the plain PyTorch fallback afresh, however late it is.
        ranked = sorted(milliseconds, key=milliseconds.__getitem__)
        finalists = [e for e in ranked if e == ranked[0] or e in holders or e[0] == "formula"]
        final = race(finalists if len(finalists) > 1 else ranked[:2])
        milliseconds |= final
        winner = min(final, key=lambda e: final[e] * (1 - MARGIN if e == default else 1))
        verdicts[winner] = "kept"
        _keep(tuned.key(request), winner)
    return [Trial(mode, *e, milliseconds.get(e), verdict) for e, verdict in verdicts.items()]


def _keep(key: tuned.Key, entry: tuned.Entry) -> None:
    tuned.entries_of_this_process[key] = entry
    plan.forget()
    path = tuned.path()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), timeout=LOCK_SECONDS):
            write_atomically(path, tuned.encode(tuned.read(path) | {key: entry}))
    except (OSError, NotImplementedError) as error:
        message = f"the tuning holds only in this process, since {path} cannot be written ({error})"
        warnings.warn(f"{message}; set PATHNET_CACHE to a folder that can", stacklevel=4)
