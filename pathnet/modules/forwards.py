"""The methods that a fused module runs, one for each kind of code that `fuse` knows.

Each takes the module, the method that it replaces, and then that method's arguments.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pathnet import functional
from pathnet.dispatch import planning
from pathnet.modules import finding, rewriting
from pathnet.modules.blocks import layer_call, parts_of
from pathnet.modules.finding import ENCODER_LAYER, KNOWN, OPT, T5, TORCH_PARTS

Method = Callable[..., Any]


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
    names, parts, done = tuple(module._modules), tuple(module._modules.values()), 0
    for start, stop, has_relu in finding.spans_in(parts):
        if has_relu:
            for part in parts[done:start]:
                input = part(input)
            input, done = _run_parts(names[start:stop], parts[start:stop], input), stop
    for part in parts[done:]:
        input = part(input)
    return input


def t5_forward(module: Any, forward: Method, /, hidden_states: Tensor) -> Tensor:
    return _run_block(module, KNOWN[T5], hidden_states, lambda x: forward(module, x))


def opt_forward(module: Any, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    """OPT calls the three parts in a row, so the block can take the first one's place."""
    if not torch.compiler.is_compiling():
        block = functools.partial(_run_parts, KNOWN[OPT], parts_of(module, KNOWN[OPT]))
        module = _view_with(module, fc1=block, activation_fn=lambda y: y, fc2=lambda y: y)
    return forward(module, *args, **kwargs)


def transformer_feed_forward(module: Any, _: Method, /, x: Tensor) -> Tensor:
    y = _run_parts(TORCH_PARTS, parts_of(module, TORCH_PARTS), x)
    is_decoder = isinstance(module, nn.TransformerDecoderLayer)
    return module.dropout3(y) if is_decoder else module.dropout2(y)


def encoder_layer_forward(
    module: Any, forward: Method, /, src: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Turn off PyTorch's inference operator for the whole layer, if a kernel can run the block."""
    if not (module.training or torch.compiler.is_compiling()):
        call = layer_call(TORCH_PARTS, parts_of(module, TORCH_PARTS), src)
        if call and planning.eager_plan(src, call[0], 0).backend != "reference":
            module = _view_with(module, activation_relu_or_gelu=0)  # PyTorch's own switch
    return forward(module, src, *args, **kwargs)


def rewritten_forward(module: Any, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Run the method's rewritten source. Each block checks its parts again when it is reached."""
    if not torch.compiler.is_compiling():
        mark = module._pathnet  # one from an earlier release has no roles
        rewrite = rewriting.rewrite(forward, mark.roles or finding.roles_in(module, mark.named))
        if rewrite.blocks:
            return rewrite.function(module, *args, **kwargs, pathnet_block=_run_block)
    return forward(module, *args, **kwargs)


def _run_parts(names: Sequence[str], parts: Sequence[Any], x: Any) -> Any:
    """Return what calling the parts in a row gives."""
    if call := layer_call(names, parts, x):
        return functional.evaluate(x, call[0], 0, call[1])[0]
    for part in parts:
        x = part(x)
    return x


def _run_block(
    module: nn.Module, names: Sequence[str], x: Any, original: Method, dropout: float = 0.0
) -> Any:
    """Return `original(x)`, which calls the named parts in a row. `dropout` is `F.dropout`'s."""
    if call := layer_call(names, parts_of(module, names), x):
        return functional.evaluate(x, call[0], 0, call[1] + dropout)[0]
    return original(x)


def _view_with(module: nn.Module, **attributes: Any) -> Any:
    """Return the module with some attributes replaced, for a known method that assigns none."""
    view = object.__new__(type(module))
    view.__dict__.update(module.__dict__, **attributes)
    return view
