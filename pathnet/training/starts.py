"""The warnings that `fit` gives about the layer that it starts from."""

import math

from torch import Tensor

from pathnet.layer import TwoLayerReLU

FEW_INPUTS = 2

REPLACED = (
    "fit set this layer's weights aside and trains new neurons, since those start at a lower "
    'objective; shrink=False or shrink="drop" trains the given weights'
)
ONE_KINK = (
    "every hidden bias is zero, so all the ReLUs bend at the origin, and with so few inputs "
    "training can stall there; build the layer with bias_scale=1.0"
)


def was_chosen(layer: TwoLayerReLU, width: int) -> bool:
    """Return whether the layer differs from a default initialisation at this total width."""
    hidden_weight, hidden_bias, output_weight, output_bias = layer.weights
    if layer.init_scale != 1 or layer.applied_scale != 1:
        return True
    if any(bias is not None and bias.any() for bias in (hidden_bias, output_bias)):
        return True
    return not (_is_default(hidden_weight, layer.in_features) and _is_default(output_weight, width))


def _is_default(weight: Tensor, fan_in: int) -> bool:
    """Test for a variance of 2 / fan_in, to six deviations of its nearly normal cube root."""
    ratio, spread = float(weight.detach().square().mean()) * fan_in / 2, 2 / 9 / weight.numel()
    return ratio > 0 and abs(ratio ** (1 / 3) - 1 + spread) < 6 * math.sqrt(spread)


def has_one_kink(layer: TwoLayerReLU) -> bool:
    biases = layer.hidden_bias
    return layer.in_features <= FEW_INPUTS and biases is not None and not biases.any()
