"""The interface of a back end, and of what its routes take: requests, layouts and update rules.

n samples, d inputs, m neurons, k outputs. Callers have checked shapes, dtypes and devices; every
tensor is contiguous and none is empty. The matmuls run in x's dtype or wider. The weights have
that dtype too, except under autocast. Each gradient has its parameter's dtype.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
"""The dtypes of a back end's routes and per-neuron kernels. A `PairSum` has its own."""

ORDERS = {"l1": 1, "l2": 2}
"""Kernels know a path norm by its order. Order 0 means that no norm is computed."""

POWERS = (1, 2, 3, 4)
"""The powers of ReLU. A neuron's activation is relu(z)ᵖ, and its mass ‖a‖ ‖(b, c)‖ᵖ."""


class Weights(NamedTuple):
    """A layer's four parameters. A bias that the layer lacks is None."""

    hidden_weight: Tensor  # (m, d)
    hidden_bias: Tensor | None  # (m,)
    output_weight: Tensor  # (k, m)
    output_bias: Tensor | None  # (k,)

    def neurons(self, indices: Tensor) -> "Weights":
        """Return a copy of these neurons alone, without the output bias."""
        bias = None if self.hidden_bias is None else self.hidden_bias[indices]
        return Weights(self.hidden_weight[indices], bias, self.output_weight[:, indices], None)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Weights":
        """Apply the function to each tensor that is present."""
        return Weights._make([None if w is None else function(w) for w in self])


Gradients = Sequence[Tensor | None]
"""Gradients in the order of `Weights`, with None for one that is not needed."""

RuleName = Literal["store", "adam", "sgd", "momentum"]


class Request(NamedTuple):
    """A description of one kind of call. A plan may depend on nothing else."""

    device: torch.device
    dtype: torch.dtype  # of x, and so of the matmuls
    weight_dtypes: tuple[torch.dtype | None, ...]  # None for a bias that is absent
    n: int | None  # None in a compiled graph, which serves any batch size
    d: int
    m: int
    k: int
    order: int
    needs_grad: tuple[bool, ...]  # whether x and each weight need a gradient; none in inference
    rule: RuleName = "store"
    tf32: bool = False
    centred: bool = False  # whether each `Step` has a centre
    dropout: float = 0.0  # the probability, on the activations
    activity: bool = False  # each neuron's summed activations are returned, in place of the norm
    looped: bool = False  # the caller could hand over a whole `StepRun`
    power: int = 1
    output_scale: float = 1.0  # multiplies the output weights, in the output and in the norm
    density: float = 1.0  # the fraction of x that is not zero, for the estimates of time alone

    @property
    def training(self) -> bool:
        return any(self.needs_grad)

    @property
    def needs_activations(self) -> bool:
        return bool(self.dropout) or self.activity


# ------------------------------------------------------------------------------------ update rules


class Store(NamedTuple):
    """Write each gradient to memory."""

    gradients: Gradients

    @property
    def needs_grad(self) -> list[bool]:
        return [gradient is not None for gradient in self.gradients]


class Settings(NamedTuple):
    """One parameter's optimiser settings, as in csrc/abi.h. SGD's momentum is beta1."""

    lr: float
    beta1: float = 0.0
    beta2: float = 0.0
    eps: float = 0.0
    coupled_decay: float = 0.0
    decoupled_decay: float = 0.0


class State(NamedTuple):
    """One parameter's optimiser state: Adam's count and moments, or SGD's momentum as `mean`."""

    step: Tensor | None = None
    mean: Tensor | None = None
    square: Tensor | None = None


class Step(NamedTuple):
    """Take an optimiser's step in place, unless x, grad_y, the loss or the norm is not finite.

    With a `centre`, the step is taken in the coordinates of x − centre. The hidden weights W step
    on grad_W − outer(grad_c, centre), where both gradients include the norm's subgradient, and the
    hidden bias c then gains (W before − W after) @ centre.
    """

    name: RuleName
    states: Sequence[State | None]  # in the order of `Weights`; None leaves a parameter as it is
    settings: Sequence[Settings]
    table: Tensor  # the same as (4, 6) float64, where a CUDA graph sees them change
    skipped: Tensor  # an int64 count of the steps that were not taken
    loss: Tensor
    norm: Tensor
    centre: Tensor | None = None  # (d,) float32, or the weights' dtype if that is wider

    @property
    def needs_grad(self) -> list[bool]:
        return [state is not None for state in self.states]


UpdateRule = Store | Step


class StepRun(NamedTuple):
    """Many steps on rows of a table, with a built-in loss. csrc/abi.h describes each field."""

    x: Tensor
    target: Tensor
    weights: Tensor | None
    rows: Tensor
    rate_factors: Sequence[float]
    loss: tuple[int, float]
    penalty: float
    allowance: float
    density: float


class BatchLoss(NamedTuple):
    """A built-in loss's mean over a batch, plus penalty · max(norm − allowance, 0)."""

    loss: tuple[int, float]  # its code in csrc/abi.h, and its parameter
    target: Tensor  # (n, k) float32, or (n,) int64 class indices
    sample_weight: Tensor | None  # (n,) float32
    penalty: Tensor  # a float32 scalar
    allowance: float


# ----------------------------------------------------------------------------------- saved layouts


class SavedLayout(Protocol):
    """The form in which a forward saves what its backward needs."""

    @property
    def is_small(self) -> bool:
        """Whether every sample is always saved. Otherwise the backward may recompute some."""

    def empty(self, x: Tensor, rows: int, m: int) -> Tensor:
        """Allocate what the forward saves about `rows` samples."""


class Packed(NamedTuple):
    """A fused route's layout: each neuron's incoming norm, then `bits` for each activation.

    The tensor has gaps that nothing reads. It is flat, since torch.compile would otherwise
    recompile when a leading size of 1 became 2.
    """

    bits: int
    group: int  # samples that lie together

    @property
    def is_small(self) -> bool:
        return self.bits == 1

    def empty(self, x: Tensor, rows: int, m: int) -> Tensor:
        words = (padded(rows, self.group) * m * self.bits + 31) // 32
        return x.new_empty(padded(m, 16) + words, dtype=torch.int32)

    def activations(self, saved: Tensor, n: int, m: int, dtype: torch.dtype) -> Tensor:
        """Unpack the (n, m) activations, or the mask's zeros and ones. A group is (m, group)."""
        own = saved[padded(m, 16) :]
        if self.bits == 1:
            shifts = torch.arange(8, dtype=torch.uint8, device=saved.device)
            own = (own.view(torch.uint8)[:, None] >> shifts & 1).view(-1)
        else:
            own = own.view(torch.float32 if self.bits == 32 else dtype)
        groups = own[: padded(n, self.group) * m].view(-1, m, self.group)
        return groups.mT.reshape(-1, m)[:n].to(dtype)


class Matrix:
    """The layout that holds the (rows, m) activations, in x's dtype."""

    is_small = False

    def empty(self, x: Tensor, rows: int, m: int) -> Tensor:
        return x.new_empty(rows, m)


class Nothing:
    """The layout of a route whose backward computes each activation again."""

    is_small = True

    def empty(self, x: Tensor, rows: int, m: int) -> Tensor:
        return x.new_empty(0)


# --------------------------------------------------------------------------------------- back ends


class Route(Protocol):
    """An algorithm, made for one request and one tiling. A call may have another batch size."""

    @property
    def layout(self) -> SavedLayout: ...

    def forward(
        self, x: Tensor, weights: Weights, saved: Tensor | None, /
    ) -> tuple[Tensor, Tensor | None]:
        """Fill `saved`, and return the (n, k) output and the total.

        The total is the norm, the (m,) activity, or None if the request has neither.
        """

    def backward(
        self,
        x: Tensor,
        weights: Weights,
        saved: Tensor,
        grad_y: Tensor,
        grad_total: Tensor | None,
        grad_x: Tensor | None,
        rule: UpdateRule,
        /,
    ) -> None:
        """Write x's gradient to `grad_x`, and give the weights' gradients to `rule`."""


class ActivationRoute(Route, Protocol):
    """A route that also serves dropout and activity."""

    def activations(self, saved: Tensor, n: int, m: int) -> Tensor:
        """Return the (n, m) activations that the forward used, after its dropout."""


class LoopRoute(Route, Protocol):
    """A route that has a native training loop."""

    def run_steps(self, weights: Weights, step: Step, run: StepRun) -> Tensor:
        """Return each step's loss. The step's own loss and norm are not read."""


@runtime_checkable
class LossRoute(Route, Protocol):
    """A route whose own kernels compute a built-in loss, between its forward and its backward."""

    def train_step(
        self,
        x: Tensor,
        weights: Weights,
        batch_loss: BatchLoss,
        grad_y: Tensor,
        grad_x: Tensor | None,
        step: Step,
        /,
    ) -> Tensor:
        """Take a whole step, write `grad_y` and `grad_x`, and return the loss without the penalty.

        The step's own loss and norm are not read. A class index out of range gives a NaN loss, so
        the step is skipped.
        """


class NeuronKernels(Protocol):
    """The kernels that work on each neuron's own weights. They know no output scale."""

    def path_norm(self, weights: Weights, order: int) -> Tensor:
        """Return the path norm, in float32 or wider."""

    def path_norm_backward(
        self, weights: Weights, order: int, grad_norm: Tensor, out: Gradients, accumulate: bool
    ) -> None:
        """Write grad_norm times the subgradient to `out`, or add it. Skips the output bias."""

    def prox_(self, weights: Weights, order: int, step: float) -> None:
        """Take the exact proximal step of step * norm, in place."""


class PairSum(Protocol):
    def __call__(
        self, power: int, lefts: Sequence[Tensor], rights: Sequence[Tensor], values: Tensor, /
    ) -> Tensor:
        """Return (relu(L₀R₀ᵀ)ᵖ ⊙ L₁R₁ᵀ ⊙ … ⊙ LₛRₛᵀ) V, in float32 or float64.

        Each L has the result's rows, and each R those of V. The power is from 0 to 4, and
        relu(z)⁰ is ReLU's mask. With the sides swapped, each z must have the same bits.
        """


class Streaming(NamedTuple):
    """What the streamed route needs of a back end."""

    pair_sum: PairSum
    most_features: int  # inputs and outputs together

    def serves(self, request: Request) -> bool:
        return (
            request.d + request.k <= self.most_features
            and request.dtype in (torch.float32, torch.float64)
            and set(request.weight_dtypes) <= {request.dtype, None}
            and not request.needs_activations
        )


class FusedRoute(NamedTuple):
    """A back end's entry for one route: which requests it serves, and how to make it."""

    most_outputs: int
    tilings: Callable[[Request], Mapping[str, Any]]  # by name, with the default first
    make: Callable[[Request, Any], Route]
    has_activations: bool = False  # it makes an `ActivationRoute`
    has_loop: bool = False  # it makes a `LoopRoute`, for float32

    def serves(self, request: Request) -> bool:
        return (
            request.k <= self.most_outputs
            and request.power == 1
            and request.dtype in KERNEL_DTYPES
            and (self.has_activations or not request.needs_activations)
            and bool(self.tilings(request))
        )


class Costs(Protocol):
    """A back end's estimates of time. They read no clock, so a call's route is reproducible."""

    margin: float  # by which a fused route must beat PyTorch's matmuls
    source: str  # how the estimates came about, for a plan's reason

    def seconds(self, route: str, request: Request, /) -> float:
        """Estimate a whole call, on a route that serves it. The request has a batch size."""


@dataclass(frozen=True, eq=False)
class Backend:
    """A set of kernels for one kind of device."""

    name: str
    neurons: NeuronKernels
    routes: Mapping[str, FusedRoute]
    streaming: Streaming | None = None
    costs: Costs | None = None  # the reference has no routes to compare

    def streams(self, request: Request) -> bool:
        return self.streaming is not None and self.streaming.serves(request)


@dataclass(frozen=True, eq=False)
class Plan:
    """How a call runs, as `plan_for` returns it. It prints as one line.

    Attributes:
        backend: "reference" where only PyTorch's own code runs, or else whose kernels do.
        route: "mask", "dense", "sparse", "streamed", "products" or "formula".
        reason: why this route was chosen. For a default, it has the two best estimates of time.
        tiling: the name of a fused route's block sizes, or None on any other route.
        tiles: those block sizes in full, or None.

    >>> with use_route("mask"):
    ...     print(plan_for(TwoLayerReLU(784, 1000), torch.rand(100, 784)))
    mask route on cpu, default tiles: forced by use_route
    """

    backend: str
    route: str
    reason: str
    tiling: str | None = None
    tiles: Any = None
    lasting: bool = field(default=True, repr=False)  # False if the next call should ask again
    is_forced: bool = field(default=False, repr=False, kw_only=True)  # so nothing may fall back
    # Where the zeros in x could change the route, this gives the plan for one (..., d) input.
    for_input: "Callable[[Tensor], Plan] | None" = field(default=None, repr=False, kw_only=True)
    # The plain PyTorch fallback has none of the rest.
    request: Request | None = field(default=None, repr=False)
    kernels: Route | None = field(default=None, repr=False)
    neurons: NeuronKernels | None = field(default=None, repr=False)
    most_kept: int | None = field(default=None, repr=False)  # rows whose activations are saved
    pair_sum: PairSum | None = field(default=None, repr=False)  # if further derivatives use it

    def __str__(self) -> str:
        tiling = f", {self.tiling} tiles" if self.tiling else ""
        return f"{self.route} route on {self.backend}{tiling}: {self.reason}"


def norm_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the path norm of weights of this dtype."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def padded(rows: int, unit: int) -> int:
    """Round up to a multiple of `unit`."""
    return (rows + (unit - 1)) // unit * unit


def cast(weights: Weights, dtype: torch.dtype) -> Weights:
    for weight in weights:
        if weight is not None and weight.dtype != dtype:
            return weights.map(lambda w: w.to(dtype))
    return weights


def empty_gradients(weights: Weights, needs_grad: Sequence[bool]) -> list[Tensor | None]:
    """Allocate the gradient of each weight that is present and needs one."""
    return [
        torch.empty_like(w, memory_format=torch.contiguous_format)
        if needs and w is not None
        else None
        for w, needs in zip(weights, needs_grad, strict=True)
    ]
