"""From a call's tensors to its request, and so to its plan.

Each kind of call is checked once, whatever its batch size, and each batch size is planned once.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True, eq=False)
class _CheckedCall:
    """A kind of call that has passed the checks. It hashes by identity, which is cheap."""

    request: Request


_checked_calls: dict[Hashable, _CheckedCall] = {}
"""By `_signature`."""


def _signature(x: Tensor, weights: Weights, settings: tuple[Any, ...]) -> Hashable:
    """Return all that an ordinary call's checks and request depend on, except for the batch size.

    Returns None for a call that is not ordinary.
    """
    if type(x) not in PLAIN or x.layout is not torch.strided or x.is_nested:
        return None
    if not (shape := x.shape) or 0 in shape:
        return None
    if internals.is_transformed() or internals.is_exporting():
        return None
    modes = torch.is_grad_enabled(), checks.autocast_dtype(x), internals.allows_tf32()
    key: list[Any] = [settings, modes, shape[-1], x.dtype, x.device, x.requires_grad]
    for weight in weights:
        if weight is None:
            key.append(None)
        elif type(weight) in PLAIN and weight.layout is torch.strided:
            key += weight.shape, weight.dtype, weight.device, weight.requires_grad
        else:
            return None
    return tuple(key)


def eager_plan(
    x: Tensor,
    weights: Weights,
    order: int,
    dropout: float = 0.0,
    activity: bool = False,
    power: int = 1,
    output_scale: float = 1.0,
) -> Plan:
    """Return the plan for a call in eager mode, or raise if an argument is wrong."""
    if type(power) is not int or type(output_scale) is not float:  # True would hash as 1
        power, output_scale = checks.power_of(power), checks.output_scale_of(output_scale)
    signature = _signature(x, weights, (order, dropout, activity, power, output_scale))
    call = _checked_calls.get(signature)
    if call is None:
        checks.power_of(power)
        checks.output_scale_of(output_scale)
        if first_proxy(x, *weights) is not None:
            return Plan("reference", "formula", "torch.fx must see each operation", lasting=False)
        checks.check_call(x, weights, dropout)
        if reason := why_formula(x, weights):
            return Plan("reference", "formula", reason, lasting=False)
        gradients = needs_grad(x, weights)
        request = request_for(x, weights, order, gradients, "store", power, output_scale)
        if len(_checked_calls) >= planner.MOST_PLANS:
            _checked_calls.clear()
        call = _CheckedCall(request._replace(dropout=dropout, activity=activity))
        _checked_calls[signature] = call

    key = call, x.numel(), forced.choice, torch.get_num_threads()
    plan = planner.plans.get(key)
    if plan is None:
        n = x.numel() // call.request.d
        checks.check_rows(n)
        plan = planner.remember(key, planner.make(call.request._replace(n=n), forced.choice))
    return plan if plan.for_input is None else plan.for_input(x)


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
