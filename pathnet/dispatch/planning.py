"""From a call's tensors to its request, and so to its plan. Each kind of call is checked once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pathnet.dispatch import checks
from pathnet.dispatch.checks import PLAIN
from pathnet.kernels import internals, reference
from pathnet.kernels.contract import Plan, Request, RuleName, Weights
from pathnet.kernels.planning import plan
from pathnet.kernels.planning.overrides import Choice, forced


def wanted_gradients(x: Tensor, weights: Weights) -> tuple[bool, ...]:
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
    wanted: Sequence[bool],
    rule: RuleName = "store",
    power: int = 1,
    output_scale: float = 1.0,
) -> Request:
    (k, m), d = weights.output_weight.shape, x.shape[-1]
    dtype = (checks.autocast_dtype if rule == "store" else step_dtype)(x) or x.dtype
    dtypes = tuple(None if w is None else w.dtype for w in weights)
    request = any_batch(x.device, dtype, dtypes, d, k, m, order, tuple(wanted), power)
    return request._replace(n=x.numel() // d, rule=rule, output_scale=output_scale)


def any_batch(
    device: torch.device,
    dtype: torch.dtype,
    dtypes: tuple[torch.dtype | None, ...],
    d: int,
    k: int,
    m: int,
    order: int,
    wanted: tuple[bool, ...],
    power: int,
) -> Request:
    tf32 = dtype == torch.float32 and internals.allows_tf32()
    return Request(device, dtype, dtypes, None, d, m, k, order, wanted, "store", tf32, power=power)


def why_formula(x: Tensor, weights: Weights) -> str | None:
    """Why PyTorch must see each operation, or why there is no work for a kernel."""
    if internals.is_exporting():
        return "an exported program holds only PyTorch's operators"
    if not checks.are_plain(x, *weights) or x.is_nested:
        return "a tensor is sparse, nested or of a subclass"
    if x.numel() == 0 or weights.output_weight.numel() == 0:
        return "a tensor is empty"
    if internals.in_functorch() if torch.compiler.is_compiling() else internals.is_transformed():
        return "a transform or a tracer must see each operation"
    return None


def _signature(x: Tensor, weights: Weights, *asked: object) -> tuple[Any, ...] | None:
    """All that the checks and the plan of an ordinary call depend on. None for any other call."""
    if x is None or internals.is_transformed() or internals.is_exporting():
        return None
    key = [asked, forced.choice, torch.is_grad_enabled(), torch.get_num_threads()]
    for tensor in (x, *weights):
        if tensor is None:
            key.append(None)
        elif type(tensor) in PLAIN and tensor.layout is torch.strided and not tensor.is_nested:
            key += tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad
        else:
            return None
    return *key, checks.autocast_dtype(x), internals.allows_tf32()


def eager_plan(
    x: Tensor,
    weights: Weights,
    order: int,
    dropout: float = 0.0,
    activity: bool = False,
    power: int = 1,
) -> Plan:
    key = _signature(x, weights, order, dropout, activity, power)
    if known := plan.plans.get(key):
        return known
    checks.check_call(x, weights, dropout)
    if reason := why_formula(x, weights):
        return Plan("reference", "formula", reason, lasting=False)
    request = request_for(x, weights, order, wanted_gradients(x, weights), power=power)
    request = request._replace(dropout=dropout, activity=activity)
    checks.check_rows(request.n or 0)
    return plan.remember(key, plan.make(request, forced.choice))


def traced_plan(
    x: Tensor,
    weights: Weights,
    order: int,
    dropout: float = 0.0,
    activity: bool = False,
    power: int = 1,
) -> tuple[str, str, str, str | None]:
    """The back end, route, reason and tiling under torch.compile, which holds them as constants."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    checks.check_call(x, weights, dropout)
    if reason := why_formula(x, weights):
        return "reference", "formula", reason, None
    sizes = [guard_scalar(size) for size in (x.shape[-1], *weights.output_weight.shape)]
    dtypes = tuple([None if w is None else w.dtype for w in weights])
    dtype, wanted = checks.autocast_dtype(x) or x.dtype, wanted_gradients(x, weights)
    facts = x.device, dtype, dtypes, *sizes, order, wanted, power
    return _traced_plan(facts, guard_scalar(dropout), activity, *forced.choice)


@internals.constant_when_compiled
def _traced_plan(
    facts: tuple[Any, ...], dropout: float, activity: bool, *choice: str | None
) -> tuple[str, str, str, str | None]:
    request = any_batch(*facts)._replace(dropout=dropout, activity=activity)
    found = plan.make(request, Choice(*choice))
    return found.backend, found.route, found.reason, found.tiling


@internals.constant_when_compiled
def norm_has_kernels(device: torch.device, dtype: torch.dtype, *choice: str | None) -> bool:
    return plan.for_norm(device, dtype, Choice(*choice)) is not reference
