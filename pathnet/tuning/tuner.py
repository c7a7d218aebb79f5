"""Timing a layer's candidate plans on this machine, and keeping the fastest right one."""

import random
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from pathnet import functional
from pathnet.dispatch import checks, planning
from pathnet.io.files import write_atomically
from pathnet.kernels import backends, oracle
from pathnet.kernels.contract import Request
from pathnet.kernels.planning import plan, tuned
from pathnet.kernels.planning.overrides import Choice, forced, use_route
from pathnet.layer import TwoLayerReLU
from pathnet.optim.adam import FusedAdam

Mode = Literal["inference", "training", "penalised", "step"]
MODES: tuple[Mode, ...] = ("inference", "training", "penalised", "step")

CPU_WORK = 1e10
"""On a CPU, a batch is cut to about this many multiply-adds, past which its time is linear."""

MARGIN = 0.03
"""A candidate must beat the default by this share, which is about the noise."""

BURST = 3e-3
"""Short calls are timed in runs of about this many seconds, so that most find the caches warm."""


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
        seconds: once they have passed, it starts on no further candidate.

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

    trials, end = [], time.monotonic() + seconds
    with torch.inference_mode(False):
        problem = _Problem(layer, x)
        possible = [
            mode for mode in modes if mode != "step" or layer.hidden_weight.element_size() > 2
        ]
        for index, mode in enumerate(
            tqdm(possible, unit="mode", disable=not progress, leave=False)
        ):
            share = (end - time.monotonic()) / (len(possible) - index)
            trials += _tune_mode(problem, mode, share, min(0.25, seconds / 40))
    return Tuning(trials)


class _Problem:
    """Copies of a layer and a batch, on which two right results must agree."""

    def __init__(self, layer: TwoLayerReLU, x: Tensor) -> None:
        self.original, self.norm, self.weights = x, layer.norm, layer.weights.map(_copy)
        rows, (k, m) = functional.as_rows(x.detach()), layer.output_weight.shape
        if x.is_cpu:
            rows = rows[: max(256, int(CPU_WORK / (m * (rows.shape[1] + k))))]
        self.x = _copy(rows)
        if not all(t is None or t.isfinite().all() for t in (self.x, *self.weights)):
            raise ValueError("tune needs finite inputs and weights")
        self.trainable = [w is not None and w.requires_grad for w in layer.weights]
        if not any(self.trainable) and not x.requires_grad:
            self.trainable = [w is not None for w in layer.weights]
        tf32 = x.is_cuda and self.x.dtype == torch.float32 and planning.allows_tf32()
        self.precision = torch.float16 if tf32 else self.x.dtype
        with torch._C._DisableAutocast():
            oracle.clear_of_kink_(self.x, self.weights, self.precision)
        generator = torch.Generator(x.device).manual_seed(0)
        self.grad_y = self.x.new_empty(len(rows), k).normal_(0.5, generator=generator)

    def request(self, mode: Mode) -> Request:
        wanted = [self.original.requires_grad and mode != "step", *self.trainable]
        order = checks.order_of(self.norm) if mode in ("penalised", "step") else 0
        wanted = [False] * 5 if mode == "inference" else wanted
        rule = "adam" if mode == "step" else "store"
        return planning.request_for(self.original, self.weights, order, wanted, rule)  # type: ignore[arg-type]

    def work(self, mode: Mode, exact: bool = False) -> Callable[[], Sequence[Tensor]]:
        """One call as a user makes it. It returns all that it computes."""
        x, grad_y, weights = self.x, self.grad_y, self.weights
        if exact:
            x, grad_y, weights = x.double(), grad_y.double(), weights.map(Tensor.double)
        order, wanted = (request := self.request(mode)).order, request.wanted
        layer = TwoLayerReLU.from_weights(
            *weights.map(_copy if mode == "step" else Tensor.detach), norm=self.norm
        )
        x = x.detach()
        pairs = zip((x, *layer.weights), wanted, strict=True)
        leaves = [t.requires_grad_(want) for t, want in pairs if t is not None]
        leaves = [leaf for leaf in leaves if leaf.requires_grad]
        if mode == "step":
            # With so small a rate the weights stay, and the first moments are the gradients.
            optimizer = FusedAdam(layer, lr=1e-20, penalty=0.01)
            optimizer._warns_of_ranks = False
            return lambda: [
                optimizer.train_step(x, grad_y),
                *(state["exp_avg"] for state in optimizer.state.values()),
            ]
        grad_norm = weights.hidden_weight.new_full(
            (), 0.01, dtype=torch.promote_types(x.dtype, torch.float32)
        )

        @torch.set_grad_enabled(mode != "inference")
        def call() -> Sequence[Tensor]:
            outputs = layer(x, True) if order else (layer(x),)
            pairs = zip(outputs, (grad_y, grad_norm), strict=False)
            roots = {y: seed for y, seed in pairs if y.requires_grad}
            if not roots:
                return outputs
            return *outputs, *torch.autograd.grad(list(roots), leaves, list(roots.values()))

        return call


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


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
    works: dict[tuned.Entry, Callable[[], object]],
    rough: dict[tuned.Entry, float],
    device: torch.device,
    seconds: float,
    end: float,
) -> dict[tuned.Entry, float]:
    """Median times from about `seconds` of turns. With no time left, the `rough` ones stand."""
    times: dict[tuned.Entry, list[float]] = {entry: [] for entry in works}
    racers, shuffler = list(works), random.Random(0)
    least, rounds = time.monotonic() + seconds, 0
    while len(racers) > 1 and time.monotonic() < end and (rounds < 2 or time.monotonic() < least):
        shuffler.shuffle(racers)  # each call leaves the allocator in its own state
        for entry in racers:
            calls = max(1, int(BURST / rough[entry]))
            times[entry].append(_seconds(entry, works[entry], device, calls))
        fastest = {entry: min(rough[entry], *times[entry]) for entry in racers}
        racers = [entry for entry in racers if fastest[entry] < 1.5 * min(fastest.values())]
        rounds += 1
    return {entry: statistics.median_low(own or [rough[entry]]) for entry, own in times.items()}


def _tune_mode(problem: _Problem, mode: Mode, allowed: float, racing: float) -> list[Trial]:
    request, end = problem.request(mode), time.monotonic() + allowed
    backend, device = backends.select(None, request.device, request.dtype), request.device
    default = plan.default_entry(request, backend)
    entries = sorted(plan.distinct_candidates(request, backend), key=lambda entry: entry != default)
    with use_route("formula"):
        exact, eager = problem.work(mode, exact=True)(), problem.work(mode)()

    verdicts = dict.fromkeys(entries, "no time left")
    works: dict[tuned.Entry, Callable[[], object]] = {}
    first: dict[tuned.Entry, float] = {}
    for entry in entries:
        if works and time.monotonic() > end:
            break
        try:
            with use_route(*entry):
                work = problem.work(mode)
                right = oracle.agrees(work(), eager, exact, problem.precision)
        except (RuntimeError, MemoryError) as error:
            verdicts[entry] = str(error).splitlines()[0]
            continue
        verdicts[entry] = "slower" if right else "wrong"
        if right:
            works[entry], first[entry] = work, _seconds(entry, work, device, 1)
    del exact, eager

    medians = _race(works, first, device, racing, end)
    if medians:
        # Of many like candidates one is lucky, and they keep each other's code in the cache. So
        # the best meets the default and PyTorch's formula afresh.
        best = min(medians, key=medians.__getitem__)
        finalists = {e: works[e] for e in works if e in (best, default) or e[0] == "formula"}
        final = _race(finalists, {e: medians[e] for e in finalists}, device, racing, end)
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
        write_atomically(path, tuned.encode(tuned.read(path) | {key: entry}))
    except OSError as error:
        warnings.warn(f"the tuning holds only in this process: {error}", stacklevel=4)
