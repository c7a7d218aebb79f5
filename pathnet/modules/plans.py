"""`plan_for` and `backend_for`, which tell how a call would run without running it."""

import torch
from torch import Tensor, nn

from pathnet.dispatch import checks, planning
from pathnet.kernels import backends, internals
from pathnet.kernels.contract import Plan
from pathnet.kernels.planning import plan as planner
from pathnet.kernels.planning.overrides import forced
from pathnet.layer import TwoLayerReLU
from pathnet.modules import adapters, finding, forwards
from pathnet.modules.blocks import DROPOUT, Block, layer_call


def plan_for(
    layer: nn.Module,
    x: Tensor,
    *,
    return_path_norm: bool = False,
    step: bool = False,
    compiled: bool = False,
) -> Plan:
    """Return the plan that `layer(x, return_path_norm)` would run right now, with the reason.

    The plan depends on the grad mode, autocast, `use_backend`, `use_route` and `tune`'s results.

    Args:
        layer: A `TwoLayerReLU`, a model that was given to `fuse`, or what `torch.compile` made of
            either. A model's plan is that of its first fused block.
        x: The input of the layer or of that block, (..., in_features).
        return_path_norm: Whether the call asks for the norm.
        step: Whether to give the plan of `FusedAdam.train_step` instead.
        compiled: Whether the call is inside a compiled model. It is not needed for a compiled
            layer, nor when `plan_for` itself is called in a compiled function.

    Returns:
        A `Plan`, which prints as one line.

    Raises:
        TypeError: If `layer` is neither a layer nor a fused model, or if x has the wrong dtype.
        ValueError: If x has the wrong shape or device.
        RuntimeError: If a forced back end or route cannot serve the call.

    >>> plan_for(TwoLayerReLU(784, 1000), torch.rand(100, 784), return_path_norm=True).route
    'mask'
    """
    layer, is_compiled = internals.uncompiled(layer)
    compiled = compiled or is_compiled or torch.compiler.is_compiling()
    if not isinstance(layer, TwoLayerReLU):
        if hasattr(layer, "_pathnet") and not (return_path_norm or step):
            return _plan_of_block(_first_fused_block(layer), x, compiled)
        kinds = "a TwoLayerReLU" if return_path_norm or step else "a TwoLayerReLU or a fused model"
        raise TypeError(f"plan_for takes {kinds}, not a {type(layer).__name__}")
    weights, order = layer.weights, checks.order_of(layer.norm) if return_path_norm or step else 0
    settings = checks.power_of(layer.power), checks.output_scale_of(layer.applied_scale)
    if step:
        checks.check_call(x, weights)
        needs_grad = [False, *(w is not None and w.requires_grad for w in weights)]
        request = planning.request_for(x, weights, order, needs_grad, "adam", *settings)
        plan = planner.make(request, forced.choice)
        return plan if plan.for_input is None else plan.for_input(x)
    if compiled:
        return Plan(*planning.traced_plan(x, weights, order, 0.0, False, *settings))
    return planning.eager_plan(x, weights, order, 0.0, False, *settings)


def backend_for(x: Tensor, layer: TwoLayerReLU | None = None) -> str:
    """Return the name of the back end that `layer(x)` would run on.

    Args:
        x: The input, (..., in_features).
        layer: The layer. Without one, the answer is the back end that has kernels for x's device
            and dtype, whether or not a call of some shape would use them.

    Returns:
        "cpu", "triton", "cuda", or "reference" for plain PyTorch.

    Raises:
        TypeError: If x is not a tensor, or as in `plan_for`.
        RuntimeError: If a forced back end cannot serve x.

    >>> backend_for(torch.zeros(1, 3))
    'cpu'
    """
    if layer is not None:
        return plan_for(layer, x).backend
    if not isinstance(x, Tensor):
        raise TypeError(f"x is a {type(x).__name__}; pass a tensor first, and the layer second")
    if not checks.are_plain(x) or internals.is_transformed():
        return "reference"
    return backends.select(forced.choice.backend, x.device, x.dtype).name


def _first_fused_block(model: nn.Module) -> Block:
    for owner in filter(adapters.is_fused, model.modules()):
        for block in finding.blocks_of(owner, adapters.mark_of(owner).named):
            if not block.why_no_relu():
                return block
    raise ValueError("the model has no fused block; print the report of pathnet.fuse to see why")


def _plan_of_block(block: Block, x: Tensor, compiled: bool) -> Plan:
    method = forwards.replacements_for(type(block.owner)).get("forward")
    is_traceable = finding.has_known_code(type(block.owner)) and method is not forwards.opt_forward
    if block.skip_reason:
        return Plan("reference", "formula", block.skip_reason)
    if compiled and not is_traceable:
        return Plan("reference", "formula", "torch.compile gets this block's own code")
    if DROPOUT in block.names:
        raise TypeError(
            "plan_for cannot know the rate that a forward will give to F.dropout; hold an "
            "nn.Dropout in the module instead"
        )
    if (call := layer_call(block.parts, x)) is None:
        return Plan("reference", "formula", block.why_not_fusable() or "its modules must be called")
    weights, dropout = call
    if compiled:
        return Plan(*planning.traced_plan(x, weights, 0, dropout))
    return planning.eager_plan(x, weights, 0, dropout)
