"""What `fit` tells a user about the layer that it starts from."""

import math

from torch import Tensor

from pathnet.layer import TwoLayerReLU

FEW_INPUTS = 2

SET_ASIDE = (
    "fit set this layer's weights aside, since a narrow start of its own has a lower objective; "
    'shrink="drop" trains them as they are'
)
ONE_KINK = (
    "every hidden bias is zero, so all kinks start at the origin, and with so few inputs this "
    "recipe can stall there; build the layer with bias_scale=1.0"
)


def was_chosen(layer: TwoLayerReLU, width: int) -> bool:
    """Whether its weights are other than a default draw, for a whole layer of this width."""
    rows, biases, columns, offsets = layer.weights
    if layer.init_scale != 1 or any(w is not None and w.any() for w in (biases, offsets)):
        return True
    return not (_is_drawn(rows, layer.in_features) and _is_drawn(columns, width))


def _is_drawn(weight: Tensor, fan_in: int) -> bool:
    """Whether the variance is 2 / fan-in, to six deviations of its nearly normal cube root."""
    ratio, spread = float(weight.detach().square().mean()) * fan_in / 2, 2 / 9 / weight.numel()
    return ratio > 0 and abs(ratio ** (1 / 3) - 1 + spread) < 6 * math.sqrt(spread)


def has_one_kink(layer: TwoLayerReLU) -> bool:
    biases = layer.hidden_bias
    return layer.in_features <= FEW_INPUTS and biases is not None and not biases.any()
