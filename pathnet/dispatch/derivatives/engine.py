"""What an autograd function asks of the backward pass that runs it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pathnet.dispatch.checks import PLAIN
from pathnet.kernels import internals


def save(ctx: Any, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(*tensors)
    ctx.kinds = [(t.shape, t.dtype, t.device) for t in tensors if t is not None]


def saved(ctx: Any) -> Any:
    """Assigning to `.data`, as `Module.to` does, gets past autograd's version check."""
    tensors = ctx.saved_tensors
    if ctx.kinds != [(t.shape, t.dtype, t.device) for t in tensors if t is not None]:
        raise RuntimeError(
            "a weight or the input changed its shape, dtype or device since the forward"
        )
    return tensors


def needed(ctx: Any, arguments: Sequence[Tensor | None]) -> list[bool]:
    """Whose gradient this pass will use. `arguments` are all that may be tensors, in order.

    `ctx.needs_input_grad` says only whose gradient some pass might use.
    """
    edges = iter(ctx.next_functions)
    return [t is not None and internals.is_awaited(next(edges)[0]) for t in arguments]


def bars_kernels(*gradients: Tensor | None) -> bool:
    """Whether this backward is batched or traced, so that PyTorch must see each operation."""
    if internals.is_transformed():
        return True
    for g in gradients:  # a sparse or a batched one has no storage, and a lazy zero no address
        if g is not None and not (type(g) in PLAIN and internals.has_storage(g) and g.data_ptr()):
            return True
    return False


def added(first: Sequence[Tensor | None], second: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Two lists of gradients, in which None is zero."""
    return [
        a if b is None else b if a is None else a + b for a, b in zip(first, second, strict=True)
    ]
