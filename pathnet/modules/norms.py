"""The path norms of whole models."""

import torch
from torch import Tensor, nn

from pathnet import functional
from pathnet.layer import TwoLayerReLU
from pathnet.modules.fusion import fused_blocks


def total_path_norm(model: nn.Module) -> Tensor:
    """The sum of the path norms of a model's `TwoLayerReLU` layers and fused blocks, each once.

    That is not the path norm of the whole network, which `network_path_norm` gives.
    A subclass with its own forward must also define `path_norm`.

    >>> model = nn.Sequential(TwoLayerReLU(4, 50, 8), nn.Tanh(), TwoLayerReLU(8, 50))
    >>> loss = model(torch.rand(10, 4)).square().mean() + 1e-4 * total_path_norm(model)
    """
    layers = [module for module in model.modules() if isinstance(module, TwoLayerReLU)]
    blocks = {tuple(map(id, block.parts)): block for block in fused_blocks(model)}.values()
    if not layers and not blocks:
        raise ValueError(
            "the model has no TwoLayerReLU and no fused block; call pathnet.fuse first"
        )
    for reason in filter(None, (block.why_no_block() for block in blocks)):
        raise TypeError(f"a fused block has no path norm any more: {reason}")
    for layer in layers:
        kind = type(layer)
        if kind.forward is not TwoLayerReLU.forward and kind.path_norm is TwoLayerReLU.path_norm:
            raise TypeError(
                f"{kind.__name__} has a forward of its own, so it needs a path_norm of its own; "
                "let that return super().path_norm() if the forward uses the weights as they are"
            )
    norms = [layer.path_norm() for layer in layers]
    norms += [functional.norm_of(block.weights, 1) for block in blocks]
    return torch.stack([norm.to(norms[0].device) for norm in norms]).sum()
