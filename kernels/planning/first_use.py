"""Before a GPU kernel first serves a user, it must solve the small problems of `probes.py`.

They have the user's dtypes, tiles and kind of sizes, so they run the very code that was compiled
for the user's call. The verdict on a right or wrong result holds for the rest of the process. An
error in compiling or launching may be temporary, so the kernels get a few attempts. An error in the
check's own work says nothing about the kernels, and is raised.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pathnet.kernels import backends, internals, reference
from pathnet.kernels.contract import (
    Backend,
    FusedRoute,
    Gradients,
    LossRoute,
    NeuronKernels,
    PairSum,
    Plan,
    Request,
    Weights,
    norm_dtype,
)
from pathnet.kernels.native import Unavailable
from pathnet.kernels.planning import loss_probes, probes
from pathnet.kernels.planning.overrides import Choice, forced
from pathnet.kernels.planning.probes import SHAPES, Probe, Results
from pathnet.kernels.products import LibraryProducts, chunk_rows

ATTEMPTS = 3
UNITS = 16
"""The error allowed beside a result's own rounding, in last places of its largest value."""

Solver = Callable[[], Results]


class Fault(NamedTuple):
    """The reason why some kernels failed their check."""

    message: str
    lasting: bool  # False while they have attempts left


faults: dict[Hashable, Fault | None] = {}
errors: Counter[Hashable] = Counter()


def applies(backend: Backend, device: torch.device, choice: Choice) -> bool:
    """Return whether to check. Triton's interpreter is slow, and a forced one is under test."""
    return device.type == "cuda" or (backend.name == "triton" and choice == Choice())


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _recomputes(request: Request, plan: Plan) -> bool:
    kept = plan.most_kept
    return kept is not None and request.rule == "store" and (request.n or kept + 1) > kept


def _key(request: Request, plan: Plan) -> Hashable:
    return SHAPES[0].request(request), _recomputes(request, plan), plan.route, plan.tiles


def must_wait(request: Request, plan: Plan) -> bool:
    """Return whether the kernels are unchecked, and a graph capture prevents the check."""
    return _key(request, plan) not in faults and is_capturing(request.device)


def fault_in_route(request: Request, plan: Plan, route: FusedRoute) -> Fault | None:
    """Check the plan's kernels, unless that has been done. Return None if they are right."""

    def solvers() -> Iterator[tuple[Solver, Solver]]:
        plain = LibraryProducts(reference, request.order, output_scale=probes.OUTPUT_SCALE)
        recomputes = _recomputes(request, plan)
        for shape in SHAPES:
            ours, exact = (Probe(shape, request, plan.route, on) for on in (request.device, None))
            kernels = route.make(ours.request, plan.tiles)
            yield partial(ours.solve, kernels, recomputes), partial(exact.solve, plain, recomputes)
        if request.rule != "store" and request.order and isinstance(plan.kernels, LossRoute):
            for case in loss_probes.cases(request):
                fused: Any = route.make(case.shape.request(request), plan.tiles)
                yield (
                    loss_probes.solver(case, request, request.device, fused.train_step),
                    loss_probes.solver(case, request, None, partial(loss_probes.exact_step, plain)),
                )

    subject = f"the {plan.route} route's kernels"
    return _verdict(_key(request, plan), subject, request.device, solvers())


@contextmanager
def _free_to_wait(device: torch.device) -> Iterator[None]:
    """Let the check wait for the GPU, even if the user has asked to be warned of waits."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


def _verdict(
    key: Hashable, subject: str, device: torch.device, solvers: Iterable[tuple[Solver, Solver]]
) -> Fault | None:
    if key in faults:
        return faults[key]
    fault = None
    with torch.no_grad(), internals.no_autocast(), _free_to_wait(device):
        for ours, exact in solvers:
            try:
                found = ours()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Triton's failures have no common class
                errors[key] += 1
                *_, line = "", *str(error).strip().splitlines()
                message = f"{subject} failed on this GPU: {type(error).__name__}: {line}"
                fault = Fault(message, errors[key] >= ATTEMPTS)
                break
            if not _equal(found, exact()):
                fault = Fault(f"{subject} gave a wrong result on this GPU", True)
                break
    if fault is None or fault.lasting:
        faults[key] = fault
    return fault


def _equal(found: Results, exact: Results) -> bool:
    pairs = zip(found, exact, strict=True)
    return all(
        _near(ours, right) for ours, right in pairs if ours is not None and right is not None
    )


def _near(ours: Tensor, right: Tensor) -> bool:
    rounding = torch.finfo(ours.dtype).eps / 2 if ours.is_floating_point() else 0.0
    unit = torch.finfo(norm_dtype(ours.dtype)).eps
    noise = UNITS * unit * float(right.nan_to_num(0.0).abs().max().clamp(min=8))
    return torch.allclose(ours.cpu().double(), right.double(), rounding, noise, equal_nan=True)


class CheckedNeurons:
    """A back end's per-neuron kernels. The reference stands in for one that fails its check."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def _serving(
        self, weights: Weights, variant: Hashable, run: Callable[[NeuronKernels, Weights], Results]
    ) -> NeuronKernels:
        d, k = weights.hidden_weight.shape[1], weights.output_weight.shape[0]
        sizes = probes.alike(272, d), 17, 1 if k == 1 else 49  # one output has a prox of its own
        device = weights.hidden_weight.device
        dtypes = tuple(None if w is None else w.dtype for w in weights)
        key = self.backend, device, dtypes, sizes, variant
        if key not in faults and is_capturing(device):
            return reference

        def solvers() -> Iterator[tuple[Solver, Solver]]:
            drawn = probes.Draws().weights(*sizes)
            ours, exact = (Weights._make(probes.placed(drawn, dtypes, on)) for on in (device, None))
            yield partial(run, self.backend.neurons, ours), partial(run, reference, exact)

        subject = f"the {self.backend.name} back end's norm kernels"
        if fault := _verdict(key, subject, device, solvers()):
            if forced.choice.backend is not None:
                raise Unavailable(fault.message)
            backends.warn_once(fault.message)
            return reference
        return self.backend.neurons

    def path_norm(self, weights: Weights, order: int) -> Tensor:
        kernels = self._serving(weights, ("norm", order), lambda on, w: [on.path_norm(w, order)])
        return kernels.path_norm(weights, order)

    def path_norm_backward(
        self, weights: Weights, order: int, grad_norm: Tensor, out: Gradients, accumulate: bool
    ) -> None:
        needs_grad = tuple(gradient is not None for gradient in out[:3])

        def run(on: NeuronKernels, small: Weights) -> Results:
            pairs = zip(small, (*needs_grad, False), strict=True)
            gradients = [3 * w + 5 if needs and w is not None else None for w, needs in pairs]
            first = small.hidden_weight
            grad_norm = first.new_full((), probes.GRAD_NORM, dtype=norm_dtype(first.dtype))
            on.path_norm_backward(small, order, grad_norm, gradients, accumulate)
            return gradients

        kernels = self._serving(weights, ("subgradient", order, needs_grad, accumulate), run)
        kernels.path_norm_backward(weights, order, grad_norm, out, accumulate)

    def prox_(self, weights: Weights, order: int, step: float) -> None:
        def run(on: NeuronKernels, small: Weights) -> Results:
            results = [small.map(torch.clone) for _ in range(3)]
            steps = 0.003, 0.07, 0.9  # the last one sets most neurons to zero
            for copy, size in zip(results, steps, strict=True):
                on.prox_(copy, order, size)
            return [weight for copy in results for weight in copy]

        self._serving(weights, ("prox", order), run).prox_(weights, order, step)


class CheckedPairSum(NamedTuple):
    """A back end's kernel. The reference stands in, by chunks, for a variant that fails its check.

    Which variants a layer needs shows only as its derivatives are taken.
    """

    kernel: PairSum

    def __call__(
        self, power: int, lefts: Sequence[Tensor], rights: Sequence[Tensor], values: Tensor
    ) -> Tensor:
        shape = tuple([left.shape[1] for left in lefts]), values.shape[1], values.dtype
        if self._passes(power, shape, values.device):
            return self.kernel(power, lefts, rights, values)
        chunks = zip(*(left.split(chunk_rows(values, len(values))) for left in lefts), strict=True)
        with internals.no_autocast():
            return torch.cat([reference.pair_sum(power, chunk, rights, values) for chunk in chunks])

    def _passes(
        self, power: int, shape: tuple[tuple[int, ...], int, torch.dtype], device: torch.device
    ) -> bool:
        key: Any = self.kernel, device, power, shape
        if key not in faults and is_capturing(device):
            return False

        def solvers() -> Iterator[tuple[Solver, Solver]]:
            ours, exact = (probes.pair_sum_operands(*shape, on) for on in (device, None))
            yield lambda: [self.kernel(power, *ours)], lambda: [reference.pair_sum(power, *exact)]

        if fault := _verdict(key, "the streamed route's kernel", device, solvers()):
            if forced.choice != Choice():
                raise Unavailable(fault.message)
            backends.warn_once(fault.message)
        return fault is None
