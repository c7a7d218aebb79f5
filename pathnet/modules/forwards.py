"""The methods that a fused module runs, one for each kind of code that `fuse` knows.

Each takes the module, the method that it replaces, and then that method's arguments.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pathnet import functional
from pathnet.dispatch import patches, planning
from pathnet.modules import finding
from pathnet.modules.blocks import Block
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
    names, parts, done = tuple(module._modules), list(module._modules.values()), 0
    for start, stop, has_relu in finding.spans_in(module):
        if has_relu:
            for part in parts[done:start]:
                input = part(input)
            input, done = Block(module, names[start:stop])(input), stop
    for part in parts[done:]:
        input = part(input)
    return input


def t5_forward(module: Any, forward: Method, /, hidden_states: Tensor) -> Tensor:
    if (call := Block(module, KNOWN[T5]).as_layer(hidden_states)) is None:
        return forward(module, hidden_states)
    return functional.evaluate(hidden_states, call[0], 0, call[1])[0]


def opt_forward(module: Any, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    """OPT calls the three parts in a row, so the block can take the first one's place."""
    if not torch.compiler.is_compiling():
        block = Block(module, KNOWN[OPT])
        module = _view_with(module, fc1=block, activation_fn=lambda y: y, fc2=lambda y: y)
    return forward(module, *args, **kwargs)


def transformer_feed_forward(module: Any, _: Method, /, x: Tensor) -> Tensor:
    y = Block(module, TORCH_PARTS)(x)
    is_decoder = isinstance(module, nn.TransformerDecoderLayer)
    return module.dropout3(y) if is_decoder else module.dropout2(y)


def encoder_layer_forward(
    module: Any, forward: Method, /, src: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Turn off PyTorch's inference operator for the whole layer, if a kernel can run the block."""
    if not (module.training or torch.compiler.is_compiling()):
        call = Block(module, TORCH_PARTS).as_layer(src)
        if call and planning.eager_plan(src, call[0], 0).backend != "reference":
            module = _view_with(module, activation_relu_or_gelu=0)  # PyTorch's own switch
    return forward(module, src, *args, **kwargs)


def rewritten_forward(module: Any, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Run the method's rewritten source. Only the original knows which patched function to call."""
    if not (torch.compiler.is_compiling() or patches.patched_torch_code()):
        rewrite = finding.rewrite_of(module, module._pathnet.named, forward)
        if rewrite.blocks:
            return rewrite.function(module, *args, **kwargs, pathnet_block=Block)
    return forward(module, *args, **kwargs)


def _view_with(module: nn.Module, **attributes: Any) -> Any:
    """Return the module with some attributes replaced, for a known method that assigns none."""
    view = object.__new__(type(module))
    view.__dict__.update(module.__dict__, **attributes)
    return view
