"""The methods that a fused module runs, one for each kind of code that `fuse` knows.

Each takes the module, the method that it replaces, and then that method's arguments.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Dropout, Linear

from pathnet import functional
from pathnet.dispatch import checks, planning
from pathnet.kernels import internals
from pathnet.kernels.contract import Weights
from pathnet.kernels.planning import plan as planner
from pathnet.kernels.planning.overrides import forced
from pathnet.modules import finding, rewriting
from pathnet.modules.blocks import PLAIN_ROLES, layer_call, parts_of
from pathnet.modules.finding import ENCODER_LAYER, KNOWN, OPT, T5, TORCH_PARTS

Method = Callable[..., Any]

MAX_REMEMBERED_CALLS = 256
"""The most kinds of call whose routes one module remembers."""


def replacements_for(cls: type) -> dict[str, Method]:
    """Return this file's methods for a class, by the names of those that they replace."""
    if not finding.has_known_code(cls):
        return {finding.block_method(cls): rewritten_forward}
    if issubclass(cls, nn.Sequential):
        return {"forward": sequential_forward}
    if finding.is_library_method(cls, "forward", ENCODER_LAYER):
        return {"_ff_block": transformer_feed_forward, "forward": encoder_layer_forward}
    if issubclass(cls, finding.TORCH_LAYERS):
        return {"_ff_block": transformer_feed_forward}
    return {"forward": opt_forward if finding.known_class(cls) == OPT else t5_forward}


def sequential_forward(module: Any, _: Method, /, input: Any) -> Any:
    """Call a Sequential's modules in order, and each block among them as one."""
    parts, done = tuple(module._modules.values()), 0
    for start, stop, has_relu in finding.spans_of(tuple(map(PLAIN_ROLES.get, map(type, parts)))):
        if has_relu:
            if done < start:
                input = _call_each(parts[done:start], input)
            input, done = _run(module, parts[start:stop], input), stop
    return input if done == len(parts) else _call_each(parts[done:], input)


def t5_forward(module: Any, forward: Method, /, hidden_states: Tensor) -> Tensor:
    """Run T5's feed-forward module, which is one block."""
    return _run_named(module, KNOWN[T5], hidden_states, lambda x: forward(module, x))


def opt_forward(module: Any, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Run OPT's decoder layer with the block in place of the first of its three parts."""
    if not torch.compiler.is_compiling():
        block = functools.partial(_run, module, parts_of(module, KNOWN[OPT]))
        module = _view_with(module, fc1=block, activation_fn=lambda y: y, fc2=lambda y: y)
    return forward(module, *args, **kwargs)


def transformer_feed_forward(module: Any, _: Method, /, x: Tensor) -> Tensor:
    """Run the block of one of PyTorch's transformer layers, and the dropout after it."""
    y = _run(module, parts_of(module, TORCH_PARTS), x)
    is_decoder = isinstance(module, nn.TransformerDecoderLayer)
    return module.dropout3(y) if is_decoder else module.dropout2(y)


def encoder_layer_forward(
    module: Any, forward: Method, /, src: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Turn off PyTorch's inference operator for the whole layer, if a kernel can run the block."""
    if not (module.training or torch.compiler.is_compiling()):
        call = layer_call(parts_of(module, TORCH_PARTS), src)
        if call and planning.eager_plan(src, call[0], 0).backend != "reference":
            module = _view_with(module, activation_relu_or_gelu=0)  # PyTorch's own switch
    return forward(module, src, *args, **kwargs)


def rewritten_forward(module: Any, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Run the method's rewritten source. Each block checks its parts again when it is reached."""
    if not torch.compiler.is_compiling():
        mark = module._pathnet  # one from an earlier release has no roles
        rewrite = rewriting.rewrite(forward, mark.roles or finding.roles_in(module, mark.named))
        if rewrite.blocks:
            return rewrite.function(module, *args, **kwargs, pathnet_block=_run_named)
    return forward(module, *args, **kwargs)


def _run_named(
    module: Any, names: Sequence[str], x: Any, original: Method, dropout: float = 0.0
) -> Any:
    return _run(module, parts_of(module, names), x, original, dropout)


def _run(
    module: Any, parts: Sequence[Any], x: Any, original: Method | None = None, dropout: float = 0.0
) -> Any:
    """Run one of the module's blocks: as the layer, or else by `original(x)` or its parts.

    `dropout` is the rate of a call of `F.dropout`. Checking a small block takes longer than its
    modules do, so a kind of call that the planner has left to PyTorch goes straight to them.
    """
    key = None if torch.compiler.is_compiling() else _plan_key(parts, x, dropout)
    is_plain = None if key is None else module._pathnet.plain_calls.get(key)
    if not is_plain and (call := layer_call(parts, x)):
        weights, rate = call[0], call[1] + dropout
        y = functional.evaluate(x, weights, 0, rate)[0]
        if key is not None and is_plain is None:
            _remember(module._pathnet.plain_calls, key, x, weights, rate)
        return y
    return _call_each(parts, x) if original is None else original(x)


def _plan_key(parts: Sequence[Any], x: Any, dropout: float) -> Hashable:
    """Return all that a block's plan depends on, or None for a call that is not ordinary."""
    if type(x) is not Tensor or x.is_nested:
        return None
    modes = torch.is_grad_enabled(), torch.get_num_threads(), forced.choice, planner.generation
    key: list[Any] = [modes, x.shape, x.dtype, x.requires_grad, dropout]
    if not x.is_cpu:
        key += x.device, internals.allows_tf32()
    if is_mixed := internals.any_autocast():  # otherwise the weights have x's dtype
        key.append(checks.autocast_dtype(x))
    for part in parts:
        if type(part) is Linear:
            for weight in part._parameters.values():
                if weight is not None:
                    key += weight.numel(), weight.requires_grad, weight.dtype if is_mixed else None
        elif type(part) is Dropout:
            key += part.training, part.p
    return tuple(key)


def _remember(
    plain_calls: dict[Hashable, bool], key: Hashable, x: Tensor, weights: Weights, dropout: float
) -> None:
    """Note whether every call with this key runs on plain PyTorch, whatever the values in x."""
    if planning.fallback_reason(x, weights):
        return
    request = planning.request_for(x, weights, 0, planning.needs_grad(x, weights))
    plan = planner.make(request._replace(dropout=dropout), forced.choice)
    if len(plain_calls) >= MAX_REMEMBERED_CALLS:
        plain_calls.clear()
    plain_calls[key] = plan.kernels is None and plan.for_input is None and plan.lasting


def _call_each(parts: Sequence[Any], x: Any) -> Any:
    for part in parts:
        x = part(x)
    return x


def _view_with(module: nn.Module, **attributes: Any) -> Any:
    """Return the module with some attributes replaced, for a known method that assigns none."""
    view = object.__new__(type(module))
    view.__dict__.update(module.__dict__, **attributes)
    return view
