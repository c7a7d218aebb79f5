"""From a call's tensors to its plan. Its arguments are checked once for each kind of call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pathnet.dispatch import checks
from pathnet.kernels.contract import Request, RuleName, Weights
from pathnet.kernels.planning import plan
from pathnet.kernels.planning.overrides import Choice, forced
from pathnet.kernels.planning.plan import Plan

_PLAIN = (Tensor, torch.nn.Parameter)


def wanted_gradients(x: Tensor, weights: Weights) -> tuple[bool, ...]:
    enabled = torch.is_grad_enabled()
    return tuple([enabled and t is not None and t.requires_grad for t in (x, *weights)])


def allows_tf32() -> bool:
    """Whether `torch.backends.cuda.matmul.fp32_precision` is "tf32". Only Triton heeds it."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def request_for(
    x: Tensor, weights: Weights, order: int, wanted: Sequence[bool], rule: RuleName = "store"
) -> Request:
    (k, m), d = weights.output_weight.shape, x.shape[-1]
    dtype = checks.autocast_dtype(x) or x.dtype
    dtypes = tuple(None if w is None else w.dtype for w in weights)
    request = any_batch(x.device, dtype, dtypes, d, k, m, order, tuple(wanted))
    return request._replace(n=x.numel() // d, rule=rule)


def why_formula(x: Tensor, weights: Weights) -> str | None:
    """Why PyTorch must see each operation, or why there is no work for a kernel."""
    # Not is_exporting(), which torch 2.11's Dynamo takes to be always true.
    if torch.compiler._is_exporting_flag:
        return "an exported program holds only PyTorch's operators"
    if not checks.are_plain(x, *weights) or x.is_nested:
        return "a tensor is sparse, nested or of a subclass"
    if x.numel() == 0 or weights.output_weight.numel() == 0:
        return "a tensor is empty"
    if torch.compiler.is_compiling():
        transformed = torch._C._are_functorch_transforms_active()
    else:
        transformed = checks.is_transformed()
    return "a transform or a tracer must see each operation" if transformed else None


def _signature(x: Tensor, weights: Weights, order: int) -> tuple[Any, ...] | None:
    """All that the checks and the plan of an ordinary call depend on. None for any other call."""
    if checks.is_transformed() or torch.compiler._is_exporting_flag:
        return None
    key = [order, forced.choice, torch.is_grad_enabled(), torch.get_num_threads()]
    for tensor in (x, *weights):
        if tensor is None:
            key.append(None)
        elif type(tensor) in _PLAIN and tensor.layout is torch.strided and not tensor.is_nested:
            key += tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad
        else:
            return None
    return *key, checks.autocast_dtype(x), allows_tf32()


def eager_plan(x: Tensor, weights: Weights, order: int) -> Plan:
    key = None if x is None else _signature(x, weights, order)
    if known := plan.plans.get(key):
        return known
    checks.check_call(x, weights)
    if reason := why_formula(x, weights):
        return Plan("reference", "formula", reason, order=order, lasting=False)
    request = request_for(x, weights, order, wanted_gradients(x, weights))
    checks.check_rows(request.n or 0)
    return plan.remember(key, plan.make(request, forced.choice))


def traced_plan(x: Tensor, weights: Weights, order: int) -> tuple[str, str, str, str | None]:
    """The back end, route, reason and tiling under torch.compile, which holds them as constants."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    checks.check_call(x, weights)
    if reason := why_formula(x, weights):
        return "reference", "formula", reason, None
    sizes = [guard_scalar(size) for size in (x.shape[-1], *weights.output_weight.shape)]
    dtypes = tuple([None if w is None else w.dtype for w in weights])
    dtype, wanted = checks.autocast_dtype(x) or x.dtype, wanted_gradients(x, weights)
    return _traced_plan((x.device, dtype, dtypes, *sizes, order, wanted), *forced.choice)


def any_batch(
    device: torch.device,
    dtype: torch.dtype,
    dtypes: tuple[torch.dtype | None, ...],
    d: int,
    k: int,
    m: int,
    order: int,
    wanted: tuple[bool, ...],
) -> Request:
    tf32 = dtype == torch.float32 and allows_tf32()
    return Request(device, dtype, dtypes, None, d, m, k, order, wanted, "store", tf32)


def _traced_plan(facts: tuple[Any, ...], *choice: str | None) -> tuple[str, str, str, str | None]:
    found = plan.make(any_batch(*facts), Choice(*choice))
    return found.backend, found.route, found.reason, found.tiling


# What `torch.compiler.assume_constant_result` sets. Calling that would import Dynamo, in 1.5 s.
_traced_plan._dynamo_marked_constant = True  # type: ignore[attr-defined]
