"""The path norms of whole models."""

import torch
from torch import Tensor, nn

from pathnet.layer import TwoLayerReLU


def total_path_norm(model: nn.Module) -> Tensor:
    """The sum of the path norms of a model's `TwoLayerReLU` layers, each counted once.

    A subclass with its own forward must also define `path_norm`.

    >>> model = nn.Sequential(TwoLayerReLU(4, 50, 8), nn.Tanh(), TwoLayerReLU(8, 50))
    >>> loss = model(torch.rand(10, 4)).square().mean() + 1e-4 * total_path_norm(model)
    """
    layers = [module for module in model.modules() if isinstance(module, TwoLayerReLU)]
    if not layers:
        raise ValueError("the model has no TwoLayerReLU; pass it through pathnet.convert first")
    for layer in layers:
        kind = type(layer)
        if kind.forward is not TwoLayerReLU.forward and kind.path_norm is TwoLayerReLU.path_norm:
            raise TypeError(
                f"{kind.__name__} has a forward of its own, so it needs a path_norm of its own; "
                "let that return super().path_norm() if the forward uses the weights as they are"
            )
    norms = [layer.path_norm() for layer in layers]
    return torch.stack([norm.to(norms[0].device) for norm in norms]).sum()
