"""What must hold before, and happen after, a kernel writes to a layer's weights."""

from torch import nn
from torch.autograd.graph import increment_version

from pathnet import checks
from pathnet.kernels.contract import Weights
from pathnet.layer import TwoLayerReLU


def writable_weights(layer: nn.Module, user: str) -> Weights:
    sharded = not checks.are_plain(*layer.weights) if isinstance(layer, TwoLayerReLU) else False
    if sharded or type(layer).__name__.endswith(("DataParallel", "FSDPTwoLayerReLU")):
        raise TypeError(
            f"{user} updates whole, local weights, so it cannot serve DDP or FSDP; add "
            "penalty * path norm to the loss and use a torch.optim optimiser"
        )
    if not isinstance(layer, TwoLayerReLU):
        raise TypeError(f"{user} takes a TwoLayerReLU, not a {type(layer).__name__}")
    weights = layer.weights
    checks.check_weights(weights)
    if not all(w is None or isinstance(w, nn.Parameter) for w in weights):
        raise TypeError(f"{user} cannot update a weight that is computed by a parametrization")
    if weights.hidden_weight.numel() == 0 or weights.output_weight.numel() == 0:
        raise ValueError(f"{user} needs a layer with inputs, neurons and outputs")
    return weights


def write_back(weights: Weights, written: Weights) -> None:
    """Publish what a kernel wrote to `written = dense_weights(weights)`."""
    for weight, result in zip(weights, written, strict=True):
        if weight is not None and result is not None and result is not weight:
            weight.copy_(result)
    # Autograd does not see a raw write, and a pending backward would silently use the new values.
    increment_version([weight for weight in weights if weight is not None])
