"""How far an input can move before its prediction may change."""

import math
from typing import Any

import torch
from torch import Tensor

from pathnet.dispatch import checks
from pathnet.kernels.contract import Weights
from pathnet.layer import TwoLayerReLU
from pathnet.theory import exact


def certified_radius(layer: TwoLayerReLU, x: Any, *, threshold: float | None = None) -> Tensor:
    """Return for each row of x an ℓ∞ distance within which no input gets another prediction.

    Args:
        layer: a `TwoLayerReLU` of power 1, in float32 or float64.
        x: (n, in_features), as a tensor, array or data frame of any size and range.
        threshold: for one output, the prediction is `layer(x) > threshold`. Use 0.5 after the
            squared loss on labels 0 and 1, and 0 after the logistic or hinge loss. With several
            outputs the prediction is the largest, and there is no threshold.

    Returns:
        (n,) radii, in float64 on the CPU. A tie has radius 0.

    Raises:
        TypeError: if the layer has its own `forward`, or 16-bit weights.
        ValueError: if `threshold` does not suit the layer, x has the wrong shape or is not finite,
            the power is above 1, or a hook changes the input or the output.

    Example:
        >>> layer = TwoLayerReLU.from_weights(torch.tensor([[2.0]]), None, torch.tensor([[1.0]]))
        >>> certified_radius(layer, [[1.0]], threshold=0.5).tolist()
        [0.75]
    """
    weights = exact.weights(layer, "certified_radius", x)
    exact.check_certifiable(layer, "certified_radius")
    if threshold is not None:
        checks.check_number("threshold", threshold)
    if layer.out_features == 1:
        if threshold is None or not math.isfinite(threshold):
            raise ValueError(
                f"threshold is {threshold}; a layer with one output needs the finite value at "
                "which its prediction changes, such as 0.5 for labels 0 and 1"
            )
        weights = _with_constant_output(weights, threshold)
    elif threshold is not None:
        raise ValueError(
            f"threshold is {threshold}, but a threshold is for one output and the layer has "
            f"{layer.out_features}; leave it out"
        )

    lipschitz, radii = _lipschitz_constants(weights).cpu(), exact.FLOAT64.new_empty(len(x))
    for rows, output in exact.outputs(weights, x):
        top, winner = output.max(1, keepdim=True)
        distances = ((top - output) / lipschitz[winner[:, 0]]).where(output < top, 0)
        radii[rows] = distances.scatter(1, winner, math.inf).amin(1)
    return radii


def _with_constant_output(weights: Weights, value: float) -> Weights:
    outputs = weights.output_weight
    bias = outputs.new_zeros(1) if weights.output_bias is None else weights.output_bias
    return weights._replace(
        output_weight=torch.cat([outputs, torch.zeros_like(outputs)]),
        output_bias=torch.cat([bias, torch.full_like(bias, value)]),
    )


def _lipschitz_constants(weights: Weights) -> Tensor:
    """Return the (k, k) Lipschitz constants of the differences between outputs.

    A difference with output weights a has the gradient Σⱼ aⱼbⱼ over the active neurons. Entry i
    is at most its positive or its negative terms alone, that is (Σⱼ |aⱼbⱼᵢ| + |Σⱼ aⱼbⱼᵢ|) / 2.
    """
    absolute = weights.output_weight * weights.hidden_weight.abs().sum(1)
    signed = weights.output_weight @ weights.hidden_weight
    return (torch.cdist(absolute, absolute, p=1) + torch.cdist(signed, signed, p=1)) / 2
