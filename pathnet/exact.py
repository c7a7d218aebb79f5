"""A layer and its outputs in checked float64, for results that carry a guarantee."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pathnet.checks import as_finite_tensor
from pathnet.kernels import reference
from pathnet.kernels.contract import Weights
from pathnet.layer import TwoLayerReLU

CHUNK_ELEMENTS = 2**21
FLOAT64 = torch.empty(0, dtype=torch.float64, device="cpu")


def weights(layer: TwoLayerReLU) -> Weights:
    """They stay on a CUDA device, and leave any other for the CPU: MPS has no float64."""
    if not isinstance(layer, TwoLayerReLU):
        raise TypeError(f"expected a TwoLayerReLU, not a {type(layer).__name__}")
    like = FLOAT64.to(layer.hidden_weight.device) if layer.hidden_weight.is_cuda else FLOAT64
    named = layer.weights._asdict().items()
    return Weights._make(w if w is None else as_finite_tensor(name, w, like) for name, w in named)


def outputs(
    weights: Weights, x: Any, input_bound: float = math.inf, extra_columns: int = 0
) -> Iterator[tuple[slice, Tensor]]:
    """The outputs on the CPU, by chunks of rows that leave room for `extra_columns` beside them."""
    (m, d), x = weights.hidden_weight.shape, x if isinstance(x, Tensor) else np.asarray(x)
    if x.shape[1:] != (d,):
        raise ValueError(f"x has shape {tuple(x.shape)}; expected (n, {d})")
    count = max(1, CHUNK_ELEMENTS // (m + d + len(weights.output_weight) + extra_columns))
    for first in range(0, len(x), count):
        rows = slice(first, first + count)
        chunk = as_finite_tensor("x", x[rows], weights.hidden_weight, first_row=first)
        check_bounded(chunk, input_bound, first)
        output = reference.output(chunk, weights)
        yield rows, as_finite_tensor("the output", output, FLOAT64, first_row=first)


def check_bounded(x: Tensor, input_bound: float, first_row: int = 0) -> None:
    beyond = ~(x.abs() <= input_bound)
    if beyond.any():
        row, column = beyond.nonzero()[0].tolist()
        raise ValueError(
            f"x[{first_row + row}, {column}] is {x[row, column].item()!r}, beyond input_bound = "
            f"{input_bound!r}; state a bound that holds for every possible input"
        )
