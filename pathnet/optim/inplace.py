"""What must hold before, and happen after, a kernel writes to a layer's weights."""

import torch
from torch import nn
from torch.autograd.graph import increment_version

from pathnet import hooks
from pathnet.dispatch import checks, inspection
from pathnet.kernels import internals
from pathnet.kernels.contract import Weights
from pathnet.layer import TwoLayerReLU


def writable_weights(layer: nn.Module, user: str) -> Weights:
    """Return the layer's parameters, if a kernel may update them. `user` names the caller."""
    has_dtensors = isinstance(layer, TwoLayerReLU) and not checks.are_plain(*layer.weights)
    if has_dtensors or type(layer).__name__.endswith(("DataParallel", "FSDPTwoLayerReLU")):
        raise TypeError(
            f"{user} updates whole, local weights, so it cannot serve DDP or FSDP; add "
            "penalty * path norm to the loss and use a torch.optim optimiser"
        )
    if not isinstance(layer, TwoLayerReLU):
        raise hooks.not_a_layer(layer, user)
    weights = layer.weights
    checks.check_weights(weights)
    for name, weight in weights._asdict().items():
        if weight is not None and not isinstance(weight, nn.Parameter):
            raise TypeError(
                f"{user} cannot update {name}: a hook or a parametrization computes it; remove "
                "that, or use a torch.optim optimiser"
            )
    if weights.hidden_weight.numel() == 0 or weights.output_weight.numel() == 0:
        raise ValueError(
            f"{user} needs a layer with inputs, neurons and outputs, and this one has "
            f"{layer.in_features}, {layer.width} and {layer.out_features}"
        )
    if tied := inspection.tied_names(weights):
        raise ValueError(
            f"{user} updates each weight on its own, but {tied[0]} is tied to "
            f"{'itself' if tied[0] == tied[1] else tied[1]}; use a torch.optim optimiser"
        )
    return weights


def check_plain_norm(layer: TwoLayerReLU, user: str) -> None:
    """Refuse a subclass that overrides `path_norm`, since the kernels would ignore that."""
    if type(layer).path_norm is not TwoLayerReLU.path_norm:
        raise TypeError(
            f"{user} knows only the weights' path norm, and {type(layer).__name__} has its own; "
            "add penalty * layer.path_norm() to the loss, and use a torch.optim optimiser"
        )


def write_back(weights: Weights, written: Weights) -> None:
    """Make a kernel's writes to `written = contiguous_weights(weights)` visible in `weights`."""
    if written is not weights:
        for old, new in zip(weights, written, strict=True):
            if old is not None and new is not None and new.data_ptr() != old.data_ptr():
                old.detach().copy_(new)
    # Autograd does not see a raw write, and a pending backward would silently use the new values.
    increment_version([weight for weight in weights if weight is not None])
    if internals.any_autocast():  # autocast would go on using its casts of the old weights
        torch.clear_autocast_cache()
