"""Turns a call's tensors into a request, and the request into a plan.

An eager call is checked once, whatever its batch size, and each batch size is planned once.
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


def fallback_reason(x: Tensor, weights: Weights) -> str | None:
    """Return why a call must run in plain PyTorch, or None if the planner may choose."""
    if internals.is_exporting():
        return "an exported program holds only PyTorch's operators"
    if not checks.are_plain(x, *weights) or x.is_nested:
        return "a tensor is sparse, nested or of a subclass"
    if x.numel() == 0 or weights.output_weight.numel() == 0:
        return "a tensor is empty"
    is_compiling = torch.compiler.is_compiling()
    if internals.in_functorch() if is_compiling else internals.is_transformed():
        return "a transform or a tracer must see each operation"
    if not is_compiling and not all(t is None or internals.has_storage(t) for t in (x, *weights)):
        return "a tensor was made inside torch.func, and has no storage of its own"
    return None


class Signature:
    """What eager calls that have passed the checks have in common, at any batch size.

    Attributes:
        request: Their request, with the first call's batch size.
        guard: Recognises their tensors. It fails under a transform or a tracer.
        converts_input: Whether even a contiguous x must be reshaped, cast or copied.
        copies_weights: Whether some weight must be copied, because it is not contiguous.
    """

    def __init__(self, x: Tensor, weights: Weights, request: Request) -> None:
        self.request, self.guard = request, internals.TensorGuard((x, *weights), any_batch=True)
        self.converts_input = x.dim() != 2 or x.dtype != request.dtype or x.is_neg()
        self.copies_weights = not checks.are_contiguous(weights)


class Call:
    """What is worked out once for the eager calls of one signature and batch size.

    Attributes:
        plan: How they run.
        converts_input, copies_weights: As in their `Signature`.
        on_gpu: Whether the tensors must also be aligned, which only each call's addresses show.
        in_chunks: Whether the activations are too many to save, so that some are recomputed.
        saved_metadata: The shapes, dtypes and devices of what the first forward saved.
        backward_guards: A guard for the tensors of the last backward that was checked, and whether
            they need copies. The key is whether the norm or the activity has no gradient.
    """

    def __init__(self, plan: Plan, signature: Signature | None = None) -> None:
        self.plan, rows = plan, 0 if plan.request is None else plan.request.n or 0
        self.converts_input = signature is None or signature.converts_input
        self.copies_weights = signature is None or signature.copies_weights
        self.on_gpu = plan.request is not None and plan.request.device.type == "cuda"
        self.in_chunks = plan.most_kept is not None and rows > plan.most_kept
        self.saved_metadata: list[Any] = []
        self.backward_guards: dict[bool, tuple[internals.TensorGuard, bool]] = {}


MAX_SIGNATURES_PER_KEY = 16

_signatures: dict[Hashable, list[Signature]] = {}
_calls: dict[Hashable, Call] = {}


def eager_call(x: Tensor, weights: Weights, settings: Settings) -> Call:
    """Return how to run a call in eager mode, or raise if an argument is wrong."""
    if type(settings[3]) is not int or type(settings[4]) is not float:  # True would hash as 1
        settings = *settings[:3], checks.power_of(settings[3]), checks.output_scale_of(settings[4])

    key: Hashable = None
    choice, (hidden_weight, hidden_bias, _, output_bias) = forced.choice, weights
    if type(x) in PLAIN and type(hidden_weight) in PLAIN:
        key = (
            settings,
            hidden_weight.shape,
            hidden_bias is None,
            output_bias is None,
            torch.is_grad_enabled(),
            internals.any_autocast() and checks.autocast_dtype(x),
            (not x.is_cpu or choice.backend == "triton") and internals.allows_tf32(),
        )
    for signature in _signatures.get(key, ()):
        if signature.guard.matches((x, *weights)) and (size := x.numel()):
            break
    else:
        if reason := _check(x, weights, settings):
            return Call(Plan("reference", "formula", reason, lasting=False))
        signature, size = _new_signature(key, x, weights, settings), x.numel()

    key = signature, size, choice, torch.get_num_threads(), planner.generation
    if (call := _calls.get(key)) is None:
        checks.check_rows(n := size // signature.request.d)
        plan = planner.make(signature.request._replace(n=n), choice)
        call = _new_call(signature, plan, key)
    if call.plan.for_input is None:
        return call
    plan = call.plan.for_input(x)  # the zeros in x choose among a few plans
    return _calls.get((signature, plan)) or _new_call(signature, plan, (signature, plan))


def _check(x: Tensor, weights: Weights, settings: Settings) -> str | None:
    """Raise if an argument is wrong. Return why the call must run in plain PyTorch, or None."""
    _, dropout, _, power, output_scale = settings
    checks.power_of(power)
    checks.output_scale_of(output_scale)
    if first_proxy(x, *weights) is not None:
        return "torch.fx must see each operation"
    checks.check_call(x, weights, dropout)
    return fallback_reason(x, weights)


def _new_signature(key: Hashable, x: Tensor, weights: Weights, settings: Settings) -> Signature:
    order, dropout, activity, power, output_scale = settings
    request = request_for(x, weights, order, needs_grad(x, weights), "store", power, output_scale)
    if x.is_cpu and forced.choice.backend != "triton":  # only its interpreter has TF32 on a CPU
        request = request._replace(tf32=False)
    signature = Signature(x, weights, request._replace(dropout=dropout, activity=activity))
    _remember(_signatures, key, [signature, *_signatures.get(key, ())][:MAX_SIGNATURES_PER_KEY])
    return signature


def _new_call(signature: Signature, plan: Plan, key: Hashable) -> Call:
    call = Call(plan, signature)
    if plan.lasting:
        _remember(_calls, key, call)
    return call


def _remember(cache: dict[Any, Any], key: Hashable, value: Any) -> None:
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
    if reason := fallback_reason(x, weights):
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
