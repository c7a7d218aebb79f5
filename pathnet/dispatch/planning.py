"""From a call's tensors to its request, and so to its plan.

Each kind of call is checked once, whatever its batch size, and each batch size is planned once.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from pathnet.dispatch import checks
from pathnet.dispatch.checks import PLAIN
from pathnet.kernels import internals
from pathnet.kernels.contract import Plan, Request, RuleName, Weights
from pathnet.kernels.planning import plan as planner
from pathnet.kernels.planning.overrides import Choice, forced

Settings = tuple[int, float, bool, int, float]
"""A call's order, dropout, activity, power and output scale, as in a `Request`."""


def needs_grad(x: Tensor, weights: Weights) -> tuple[bool, ...]:
    """Return whether autograd will record a gradient for x and for each weight."""
    enabled = torch.is_grad_enabled()
    return tuple([enabled and t is not None and t.requires_grad for t in (x, *weights)])


def step_dtype(x: Tensor) -> torch.dtype | None:
    """Return the dtype of an optimiser step's matmuls under autocast, or None without autocast.

    A step scales no loss, so its gradients would underflow in float16. It takes bfloat16 instead,
    or float32 on a GPU that has no bfloat16.
    """
    dtype = checks.autocast_dtype(x)
    if dtype != torch.float16:
        return dtype
    return torch.bfloat16 if _has_bfloat16(x.device) else torch.float32


def _has_bfloat16(device: torch.device) -> bool:
    if device.type != "cuda":
        return True
    with torch.cuda.device(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)


def request_for(
    x: Tensor,
    weights: Weights,
    order: int,
    needs_grad: Sequence[bool],
    rule: RuleName = "store",
    power: int = 1,
    output_scale: float = 1.0,
) -> Request:
    """Return the request for a call or a step on these tensors, which have been checked."""
    (k, m), d = weights.output_weight.shape, x.shape[-1]
    dtype = (checks.autocast_dtype if rule == "store" else step_dtype)(x) or x.dtype
    dtypes = tuple(None if w is None else w.dtype for w in weights)
    settings = order, tuple(needs_grad), power, output_scale
    request = any_batch_request(x.device, dtype, dtypes, d, k, m, *settings)
    return request._replace(n=x.numel() // d, rule=rule)


def any_batch_request(
    device: torch.device,
    dtype: torch.dtype,
    weight_dtypes: tuple[torch.dtype | None, ...],
    d: int,
    k: int,
    m: int,
    order: int,
    needs_grad: tuple[bool, ...],
    power: int,
    output_scale: float,
) -> Request:
    """Return a request that leaves the batch size open, as a compiled graph's does."""
    tf32 = dtype == torch.float32 and internals.allows_tf32()
    request = Request(device, dtype, weight_dtypes, None, d, m, k, order, needs_grad, "store", tf32)
    return request._replace(
        power=checks.power_of(power), output_scale=checks.output_scale_of(output_scale)
    )


def first_proxy(*tensors: object) -> Proxy | None:
    """Return the first argument that stands for a tensor in a torch.fx trace, if any does."""
    for tensor in tensors:
        if isinstance(tensor, Proxy):
            return tensor
    return None


def why_formula(x: Tensor, weights: Weights) -> str | None:
    """Return why a call must run in plain PyTorch, or None if the planner may choose."""
    if internals.is_exporting():
        return "an exported program holds only PyTorch's operators"
    if not checks.are_plain(x, *weights) or x.is_nested:
        return "a tensor is sparse, nested or of a subclass"
    if x.numel() == 0 or weights.output_weight.numel() == 0:
        return "a tensor is empty"
    if internals.in_functorch() if torch.compiler.is_compiling() else internals.is_transformed():
        return "a transform or a tracer must see each operation"
    return None


class Call:
    """All that is worked out once for eager calls of one kind and batch size.

    Attributes:
        plan: How they run.
        needs_copies: Whether some weight is not contiguous.
        on_gpu: Whether the tensors must also be aligned, which only each call's addresses show.
        saved_metadata: What the forward saves, as `autograd.Layer` noted it in the first call.
        saved_guard: Recognises saved tensors that a backward has found fit for the kernels.
    """

    def __init__(self, plan: Plan, needs_copies: bool = True) -> None:
        self.plan, self.needs_copies = plan, needs_copies
        self.on_gpu = plan.request is not None and plan.request.device.type == "cuda"
        self.saved_metadata: list[Any] | None = None
        self.saved_guard: internals.TensorGuard | None = None


class _Kind:
    """A kind of call that has passed the checks, at any batch size."""

    def __init__(self, x: Tensor, weights: Weights, request: Request) -> None:
        self.guard, self.request = internals.TensorGuard((x, *weights), any_batch=True), request
        self.needs_copies = any(
            w is not None and (not w.is_contiguous() or w.is_neg()) for w in weights
        )


MOST_ALIKE = 16
"""How many kinds of call are remembered that share their settings and hidden weight's shape."""

_kinds: dict[Hashable, list[_Kind]] = {}
_calls: dict[Hashable, Call] = {}


def eager_call(x: Tensor, weights: Weights, settings: Settings) -> Call:
    """Return how to run a call in eager mode, or raise if an argument is wrong."""
    order, dropout, activity, power, output_scale = settings
    if type(power) is not int or type(output_scale) is not float:  # True would hash as 1
        power, output_scale = checks.power_of(power), checks.output_scale_of(output_scale)
        settings = order, dropout, activity, power, output_scale

    key = kind = None
    if type(x) in PLAIN and not internals.is_transformed():
        hidden_weight, hidden_bias, _, output_bias = weights
        modes = torch.is_grad_enabled(), checks.autocast_dtype(x), internals.allows_tf32()
        shape = getattr(hidden_weight, "shape", None)
        key, tensors = (
            (settings, modes, shape, hidden_bias is None, output_bias is None),
            (x, *weights),
        )
        for known in _kinds.get(key, ()):
            if known.guard.matches(tensors):
                kind = known
                break
    if kind is None or not (size := x.numel()):
        if reason := _checked_why_formula(x, weights, settings):
            return Call(Plan("reference", "formula", reason, lasting=False))
        kind, size = _new_kind(key, x, weights, settings), x.numel()

    key = kind, size, forced.choice, torch.get_num_threads(), planner.generation
    call = _calls.get(key)
    if call is None:
        n = size // kind.request.d
        checks.check_rows(n)
        call = Call(planner.make(kind.request._replace(n=n), forced.choice), kind.needs_copies)
        if call.plan.lasting:
            _remember(_calls, key, call)
    for_input = call.plan.for_input
    return call if for_input is None else Call(for_input(x), kind.needs_copies)


def _checked_why_formula(x: Tensor, weights: Weights, settings: Settings) -> str | None:
    _, dropout, _, power, output_scale = settings
    checks.power_of(power)
    checks.output_scale_of(output_scale)
    if first_proxy(x, *weights) is not None:
        return "torch.fx must see each operation"
    checks.check_call(x, weights, dropout)
    return why_formula(x, weights)


def _new_kind(key: Hashable, x: Tensor, weights: Weights, settings: Settings) -> _Kind:
    order, dropout, activity, power, output_scale = settings
    request = request_for(x, weights, order, needs_grad(x, weights), "store", power, output_scale)
    kind = _Kind(x, weights, request._replace(dropout=dropout, activity=activity))
    _remember(_kinds, key, [kind, *_kinds.get(key, ())][:MOST_ALIKE])
    return kind


def _remember(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(cache) >= planner.MOST_PLANS:
        cache.clear()
    cache[key] = value


def eager_plan(
    x: Tensor,
    weights: Weights,
    order: int,
    dropout: float = 0.0,
    activity: bool = False,
    power: int = 1,
    output_scale: float = 1.0,
) -> Plan:
    """Return the plan of `eager_call`."""
    return eager_call(x, weights, (order, dropout, activity, power, output_scale)).plan


def traced_plan(
    x: Tensor,
    weights: Weights,
    order: int,
    dropout: float = 0.0,
    activity: bool = False,
    power: int = 1,
    output_scale: float = 1.0,
) -> tuple[str, str, str, str | None]:
    """Return the back end, route, reason and tiling, which torch.compile holds as constants."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    checks.check_call(x, weights, dropout)
    if reason := why_formula(x, weights):
        return "reference", "formula", reason, None
    sizes = [guard_scalar(size) for size in (x.shape[-1], *weights.output_weight.shape)]
    dtypes = tuple([None if w is None else w.dtype for w in weights])
    dtype, gradients = checks.autocast_dtype(x) or x.dtype, needs_grad(x, weights)
    facts = x.device, dtype, dtypes, *sizes, order, gradients, power, guard_scalar(output_scale)
    return _traced_plan(facts, guard_scalar(dropout), activity, *forced.choice)


@internals.constant_when_compiled
def _traced_plan(
    facts: tuple[Any, ...], dropout: float, activity: bool, *choice: str | None
) -> tuple[str, str, str, str | None]:
    request = any_batch_request(*facts)._replace(dropout=dropout, activity=activity)
    plan = planner.make(request, Choice(*choice))
    return plan.backend, plan.route, plan.reason, plan.tiling
