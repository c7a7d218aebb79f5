"""Before a GPU kernel first serves a user, it must solve a small problem of its own.

That problem has the user's dtypes, tiles and kind of sizes, so it runs the very code that was
compiled for the user's call. Its numbers are −1, 0 and 1, so every product is exact. A float32
route also gets fractions, which reach the lower parts of its split operands. Each verdict is kept
for the rest of the process.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pathnet.kernels import backends, passes, reference
from pathnet.kernels.contract import (
    Backend,
    FusedRoute,
    Gradients,
    NeuronKernels,
    Request,
    Route,
    Settings,
    State,
    Step,
    Weights,
    norm_dtype,
)
from pathnet.kernels.native import Unavailable
from pathnet.kernels.planning.overrides import Choice, forced
from pathnet.kernels.products import LibraryProducts

if TYPE_CHECKING:
    from pathnet.kernels.planning.plan import Plan

ROWS = 171
Results = Sequence[Tensor | None]

faults: dict[Hashable, str | None] = {}


def applies(backend: Backend, device: torch.device, choice: Choice) -> bool:
    """Triton's interpreter is slow, and whoever asks for it by name is testing already."""
    return device.type == "cuda" or (backend.name == "triton" and choice == Choice())


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _alike(size: int) -> int:
    """A size of several blocks, for which Triton compiles the same code."""
    return size if size == 1 else 272 + (size % 16 != 0)


def _miniature(request: Request, plan: "Plan") -> tuple[Request, int | None]:
    """The small request, and the rows that it keeps."""
    kept = plan.most_kept
    recomputes = kept is not None and request.rule == "store" and (request.n or kept + 1) > kept
    small = request._replace(n=ROWS, d=_alike(request.d), m=_alike(request.m))
    return small, 96 if recomputes else None


def _key(request: Request, plan: "Plan") -> Hashable:
    return *_miniature(request, plan), plan.route, plan.tiles


def must_wait(request: Request, plan: "Plan") -> bool:
    return _key(request, plan) not in faults and is_capturing(request.device)


def fault_in_route(request: Request, plan: "Plan", route: FusedRoute) -> str | None:
    small, kept = _miniature(request, plan)

    def compare() -> bool:
        ours, plain = route.make(small, plan.tiles), LibraryProducts(reference, small.order)
        split = small.dtype == torch.float32 and not small.tf32
        return all(
            _equal(
                _solve(ours, small, kept, fractions, False),
                _solve(plain, small, None, fractions, True),
                small.dtype,
            )
            for fractions in (False, True)[: 1 + split]
        )

    return _verdict(_key(request, plan), f"the {plan.route} route's kernels", compare)


def _verdict(key: Hashable, subject: str, compare: Callable[[], bool]) -> str | None:
    if key not in faults:
        try:
            with torch.no_grad(), torch._C._DisableAutocast():
                right = compare()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's failures have no common class
            lines = str(error).strip().splitlines() or [""]
            faults[key] = f"{subject} failed on this card: {type(error).__name__}: {lines[-1]}"
        else:
            faults[key] = None if right else f"{subject} gave a wrong result on this card"
    return faults[key]


def _draw(
    shapes: Sequence[Sequence[int]], dtypes: Sequence[torch.dtype | None], fractions: bool
) -> list[Any]:
    """Sparse, so that no sum outgrows the whole numbers of bfloat16."""
    generator, tensors = torch.Generator().manual_seed(0), []
    for shape, dtype in zip(shapes, dtypes, strict=True):
        noise = torch.rand((2, *shape), generator=generator, dtype=torch.float32, device="cpu")
        share = 0.25 if noise[0].numel() > 16 else 1.0
        whole = (noise[0] < share / 2).float() - (noise[0] > 1 - share / 2).float()
        tensors.append(dtype and (whole * (1 + fractions * noise[1] / 128)).to(dtype))
    return tensors


def _solve(
    route: Route, request: Request, kept: int | None, fractions: bool, exact: bool
) -> Results:
    n, d, m, k = ROWS, request.d, request.m, request.k
    shapes = (n, d), (n, k), (m, d), (m,), (k, m), (k,)
    tensors = _draw(shapes, (request.dtype, request.dtype, *request.weight_dtypes), fractions)
    if fractions:  # one input alone decides each neuron, far from its kink
        tensors[0][:, 0] = 64 * (torch.arange(n, device="cpu") % 3 - 0.7)
        tensors[2][:, 0] = torch.arange(m, device="cpu") % 2 * 4 - 2
    place = (torch.device("cpu"), torch.float64) if exact else (request.device, None)
    placed: list[Any] = [t if t is None else t.to(*place) for t in tensors]
    x, grad_y, *rest = placed
    weights, one = Weights._make(rest), x.new_ones((), dtype=norm_dtype(x.dtype))
    grad_norm = one if request.order else None
    if not request.training:
        return route.forward(x, weights, None)
    y, norm, saved = passes.forward(route, kept, x, weights)
    if request.rule == "store":
        wanted = request.wanted
        return y, norm, *passes.backward(route, kept, x, weights, saved, grad_y, grad_norm, wanted)
    grad_x = torch.empty_like(x) if request.wanted[0] else None
    step = _step(request, weights, one)
    route.backward(x, weights, saved, grad_y, grad_norm, grad_x, step)
    return y, norm, grad_x, *weights, *(t for state in step.states if state for t in state)


def _step(request: Request, weights: Weights, one: Tensor) -> Step:
    def state(weight: Tensor) -> State:
        if request.rule == "adam":
            return State(one.new_ones((), dtype=torch.float32), weight / 2, torch.ones_like(weight))
        return State(mean=weight / 2 if request.rule == "momentum" else None)

    settings = [Settings(0.5, 0.5 * (request.rule != "sgd"), 0.75, 1.0, 0.25)] * 4
    pairs = zip(weights, request.wanted[1:], strict=True)
    states = [state(w) if want and w is not None else None for w, want in pairs]
    table = one.new_tensor(settings, dtype=torch.float64)
    return Step(
        request.rule, states, settings, table, one.new_zeros((), dtype=torch.long), one, one
    )


def _equal(found: Results, exact: Results, dtype: torch.dtype) -> bool:
    """Equal, but for the last rounding and for square roots."""
    units = (32 if dtype == torch.float32 else 1) * torch.finfo(dtype).eps
    return all(
        bool((ours.cpu().double() - right).abs().max() <= units * right.abs().max().clamp(min=8))
        for ours, right in zip(found, exact, strict=True)
        if ours is not None and right is not None
    )


class CheckedNeurons:
    """A back end's per-neuron kernels. The reference stands in for one that fails its check."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def _serving(
        self, weights: Weights, variant: Hashable, run: Callable[[NeuronKernels, Weights], Results]
    ) -> NeuronKernels:
        (m, d), k = weights.hidden_weight.shape, weights.output_weight.shape[0]
        m, d, k = _alike(m), _alike(d), k if k == 1 else 48 + (k % 16 != 0)
        device = weights.hidden_weight.device
        dtypes = tuple(None if w is None else w.dtype for w in weights)
        key = self.backend, device, dtypes, d, m, k, variant
        if key not in faults and is_capturing(device):
            return reference

        def compare() -> bool:
            small = Weights._make(_draw([(m, d), (m,), (k, m), (k,)], dtypes, False))
            found = run(self.backend.neurons, small.map(lambda w: w.to(device, copy=True)))
            coarsest = max(filter(None, dtypes), key=lambda dtype: torch.finfo(dtype).eps)
            return _equal(found, run(reference, small.map(Tensor.double)), coarsest)

        if fault := _verdict(key, f"the {self.backend.name} back end's norm kernels", compare):
            if forced.choice.backend is not None:
                raise Unavailable(fault)
            backends.warn_once(fault)
            return reference
        return self.backend.neurons

    def path_norm(self, weights: Weights, order: int) -> Tensor:
        kernels = self._serving(weights, ("norm", order), lambda on, w: [on.path_norm(w, order)])
        return kernels.path_norm(weights, order)

    def path_norm_backward(
        self, weights: Weights, order: int, grad_norm: Tensor, out: Gradients, accumulate: bool
    ) -> None:
        wanted = tuple(gradient is not None for gradient in out[:3])

        def run(on: NeuronKernels, small: Weights) -> Results:
            pairs = zip(small, (*wanted, False), strict=True)
            gradients = [
                torch.ones_like(w) if want and w is not None else None for w, want in pairs
            ]
            one = small.hidden_weight.new_ones((), dtype=norm_dtype(small.hidden_weight.dtype))
            on.path_norm_backward(small, order, one, gradients, accumulate)
            return gradients

        kernels = self._serving(weights, ("subgradient", order, wanted, accumulate), run)
        kernels.path_norm_backward(weights, order, grad_norm, out, accumulate)

    def prox_(self, weights: Weights, order: int, step: float) -> None:
        def run(on: NeuronKernels, small: Weights) -> Results:
            on.prox_(small, order, 2**-9)
            return small

        self._serving(weights, ("prox", order), run).prox_(weights, order, step)
