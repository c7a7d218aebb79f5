"""PyTorch's private functions and flags, each with a test.

Each is here because PyTorch has no public way to ask, or none that a call can afford. Code that
inspects a user's module reads that module's own tables of hooks and parameters directly.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.optim import optimizer as every_optimizer
from torch.utils import _python_dispatch, _pytree

Function = TypeVar("Function", bound=Callable[..., Any])

any_autocast = torch._C._is_any_autocast_enabled
no_autocast = torch._C._DisableAutocast
"""A context, for all device types at once."""

labelled = torch._C._profiler._RecordFunctionFast
"""A context that the profiler shows by its name. Without a profiler it costs next to nothing."""

has_storage = torch._C._has_storage
copy_each_ = torch._foreach_copy_
in_functorch = torch._C._are_functorch_transforms_active
leaves = _pytree.tree_leaves


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A context whose `__torch_dispatch__` gets each operator's call, even from TorchScript."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import it, in over a second


def allows_tf32() -> bool:
    """Whether `torch.backends.cuda.matmul.fp32_precision` is "tf32". Only Triton heeds it."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def is_exporting() -> bool:
    # torch 2.11's Dynamo takes `torch.compiler.is_exporting()` to be always true.
    return torch.compiler._is_exporting_flag


def is_transformed() -> bool:
    """Whether torch.func, forward-mode AD, a tracer or a dispatch mode must see each operation."""
    return (
        in_functorch()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_awaited(node: torch.autograd.graph.Node | None) -> bool:
    """Whether the backward pass that is running will use the gradient that goes to this node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its answer for a leaf whose gradient `autograd.grad` returns
        return True


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would take over a second to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def uncompiled(module: nn.Module) -> tuple[nn.Module, bool]:
    """The module inside what `torch.compile` made, and whether a call is compiled."""
    if hasattr(module, "_orig_mod"):
        return module.get_submodule("_orig_mod"), True
    return module, getattr(module, "_compiled_call_impl", None) is not None


def step_is_watched(optimizer: torch.optim.Optimizer) -> bool:
    """By a hook, or by the profiler."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or every_optimizer._global_optimizer_pre_hooks
        or every_optimizer._global_optimizer_post_hooks
        or torch.autograd._profiler_enabled()
    )
