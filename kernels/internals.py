"""PyTorch's private functions and flags, each with a test.

Each is here because PyTorch has no public way to ask, or none that a call can afford. Code that
inspects a user's module reads that module's own tables of hooks and parameters directly.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.optim import optimizer as every_optimizer
from torch.utils import _device, _python_dispatch, _pytree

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
        return False  # otherwise the first call imports Dynamo, which takes over a second


class TensorGuard:
    """Tells in one native call whether tensors have the same form as some earlier ones.

    The form is the class, shape, strides, dtype, device, `requires_grad` and dispatch keys, which
    include the layout and lazy negation. A guard also fails in other modes than it was made in:
    autocast, inference mode, torch.func, forward-mode AD, a tracer or a dispatch mode. It keeps no
    tensor alive.

    Args:
        tensors: Two or more tensors. Later ones must have None wherever these have.
        any_batch: Whether the first tensor's strides and leading sizes may differ.
    """

    def __init__(self, tensors: Sequence[Tensor | None], any_batch: bool = False) -> None:
        self._present = itemgetter(*[i for i, t in enumerate(tensors) if t is not None])
        present = self._present(tensors)
        sizes: list[Any] = [list(t.shape) for t in present]
        strides: list[Any] = [list(t.stride()) for t in present]
        if any_batch:
            strides[0] = [None] * len(sizes[0])
            sizes[0][:-1] = strides[0][:-1]
        self._check = torch._C._dynamo.guards.TensorGuards(
            *present, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
        ).check

    def matches(self, tensors: Sequence[Tensor | None]) -> bool:
        return forward_ad._current_level < 0 and self._check(*self._present(tensors))


def allows_tf32() -> bool:
    """Return whether `torch.backends.cuda.matmul.fp32_precision` is "tf32"."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which torch 2.11's Dynamo takes to be always true."""
    return torch.compiler._is_exporting_flag


def is_transformed() -> bool:
    """Return whether torch.func, forward-mode AD, a tracer or a dispatch mode is active."""
    return (
        in_functorch()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


def has_function_mode() -> bool:
    """Return whether a `TorchFunctionMode` is active, other than a default device's."""
    if not torch._C._is_torch_function_mode_enabled():
        return False
    modes = torch.overrides._get_current_function_mode_stack()
    return any(not isinstance(mode, _device.DeviceContext) for mode in modes)


def has_saved_tensor_hooks() -> bool:
    """Return whether `torch.autograd.graph.saved_tensors_hooks` is active."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_awaited(node: torch.autograd.graph.Node | None) -> bool:
    """Return whether the backward pass that is running uses the gradient for this node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its answer for a leaf whose gradient `autograd.grad` returns
        return True


def gradient_shape_and_dtype(node: Any, index: int) -> tuple[list[int], torch.dtype]:
    """Return the shape and dtype of the gradient that an autograd node takes at this index."""
    metadata = node._input_metadata[index]
    return metadata.shape, metadata.dtype


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, which would take over a second to import Dynamo."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would take over a second to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def uncompiled(module: nn.Module) -> tuple[nn.Module, bool]:
    """Return the module inside what `torch.compile` made, and whether a call is compiled."""
    if hasattr(module, "_orig_mod"):
        return module.get_submodule("_orig_mod"), True
    return module, getattr(module, "_compiled_call_impl", None) is not None


def release_capture_pool(pool: tuple[int, int]) -> None:
    """Stop allocating from the pool of a failed graph capture, on the current GPU, and free it."""
    device = torch.cuda.current_device()
    with suppress(RuntimeError):  # torch 2.14 has done both already, and 2.11 has not
        torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)


def step_is_watched(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether a hook or the profiler watches the optimiser's steps."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or every_optimizer._global_optimizer_pre_hooks
        or every_optimizer._global_optimizer_post_hooks
        or torch.autograd._profiler_enabled()
    )
