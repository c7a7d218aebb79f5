"""How far an input can move before its prediction may change."""

import math
from typing import Any

import torch
from torch import Tensor

from pathnet.kernels.contract import Weights
from pathnet.layer import TwoLayerReLU
from pathnet.theory import exact


def certified_radius(layer: TwoLayerReLU, x: Any, *, threshold: float | None = None) -> Tensor:
    """For each row of x, an ℓ∞ distance below which no input has another prediction.

    Args:
        x: (n, in_features), of any size and range.
        threshold: for one output, the prediction is `layer(x) > threshold`: 0.5 after the squared
            loss on labels 0 and 1, and 0 after the logistic or hinge loss. With several outputs
            the prediction is the largest, and there is no threshold.

    Returns:
        (n,) radii, in float64 on the CPU. A tie has radius 0.

    >>> layer = TwoLayerReLU.from_weights(torch.tensor([[2.0]]), None, torch.tensor([[1.0]]))
    >>> certified_radius(layer, [[1.0]], threshold=0.5).tolist()
    [0.75]
    """
    weights = exact.weights(layer, "certified_radius", x)
    exact.check_provable(layer, "certified_radius")
    if layer.out_features == 1:
        if threshold is None or not math.isfinite(threshold):
            raise ValueError(
                f"threshold is {threshold}; a layer with one output needs the finite value at "
                "which its prediction changes, such as 0.5 for labels 0 and 1"
            )
        weights = _with_constant_output(weights, threshold)
    elif threshold is not None:
        raise ValueError(f"a threshold is for one output, and the layer has {layer.out_features}")

    slopes, radii = _pairwise_slopes(weights).cpu(), exact.FLOAT64.new_empty(len(x))
    for rows, output in exact.outputs(weights, x):
        top, winner = output.max(1, keepdim=True)
        distances = ((top - output) / slopes[winner[:, 0]]).where(output < top, 0)
        radii[rows] = distances.scatter(1, winner, math.inf).amin(1)
    return radii


def _with_constant_output(weights: Weights, value: float) -> Weights:
    outputs = weights.output_weight
    bias = outputs.new_zeros(1) if weights.output_bias is None else weights.output_bias
    return weights._replace(
        output_weight=torch.cat([outputs, torch.zeros_like(outputs)]),
        output_bias=torch.cat([bias, torch.full_like(bias, value)]),
    )


def _pairwise_slopes(weights: Weights) -> Tensor:
    """The (k, k) Lipschitz constants of the differences between outputs.

    A difference with output weights a has the gradient Σⱼ aⱼbⱼ over the active neurons. Entry i
    is at most its positive or its negative terms alone, that is (Σⱼ |aⱼbⱼᵢ| + |Σⱼ aⱼbⱼᵢ|) / 2.
    """
    absolute = weights.output_weight * weights.hidden_weight.abs().sum(1)
    signed = weights.output_weight @ weights.hidden_weight
    return (torch.cdist(absolute, absolute, p=1) + torch.cdist(signed, signed, p=1)) / 2
