"""A layer and its outputs in checked float64, for results that carry a guarantee."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pathnet import functional, hooks
from pathnet.dispatch.checks import as_finite_tensor, as_numbers, check_power_one
from pathnet.kernels import reference
from pathnet.kernels.contract import Weights
from pathnet.layer import TwoLayerReLU

CHUNK_ELEMENTS = 2**21
FLOAT64 = torch.empty(0, dtype=torch.float64, device="cpu")


def weights(layer: TwoLayerReLU, user: str, x: Any = None) -> Weights:
    """Those of the function that the layer computes. With no x, forward hooks are refused."""

    def batches() -> Iterator[Tensor]:
        if x is not None:
            yield from (chunk for _, chunk in chunks(x, layer.in_features, layer.width, FLOAT64))

    return widened(hooks.weights_that_run(layer, user, batches()))


def widened(found: Weights) -> Weights:
    """They stay on a CUDA device, and leave any other for the CPU: MPS has no float64."""
    like = FLOAT64.to(found.hidden_weight.device) if found.hidden_weight.is_cuda else FLOAT64
    named = found._asdict().items()
    return Weights._make(w if w is None else as_finite_tensor(name, w, like) for name, w in named)


def columns(x: Any) -> int:
    shape = (x if isinstance(x, Tensor) else as_numbers("x", x)).shape
    if len(shape) != 2:
        raise ValueError(f"x has shape {tuple(shape)}; expected (n, in_features)")
    return int(shape[1])


def chunks(x: Any, d: int, beside: int, like: Tensor) -> Iterator[tuple[slice, Tensor]]:
    x = x if isinstance(x, Tensor) else as_numbers("x", x)
    if x.shape[1:] != (d,):
        raise ValueError(f"x has shape {tuple(x.shape)}; expected (n, {d})")
    count = max(1, CHUNK_ELEMENTS // (d + beside))
    for first in range(0, len(x), count):
        rows = slice(first, first + count)
        yield rows, as_finite_tensor("x", x[rows], like, first_row=first)


def outputs(
    weights: Weights, x: Any, input_bound: float = math.inf, extra_columns: int = 0, power: int = 1
) -> Iterator[tuple[slice, Tensor]]:
    """The outputs on the CPU, by chunks of rows that leave room for `extra_columns` beside them."""
    (m, d), k = weights.hidden_weight.shape, len(weights.output_weight)
    for rows, chunk in chunks(x, d, m + k + extra_columns, weights.hidden_weight):
        check_bounded(chunk, input_bound, rows.start)
        output = reference.output(chunk, weights, power)
        yield rows, as_finite_tensor("the output", output, FLOAT64, first_row=rows.start)


def outputs_both_ways(
    layer: TwoLayerReLU, weights: Weights, x: Any
) -> Iterator[tuple[slice, Tensor]]:
    """(2, rows, k): the outputs in float64, and as the layer rounds them and its inputs."""
    own = weights.map(lambda weight: weight.to(layer.hidden_weight))
    x = x if isinstance(x, Tensor) else as_numbers("x", x)
    for rows, output in outputs(weights, x, power=layer.power):
        chunk = as_finite_tensor("x", x[rows], own.hidden_weight, first_row=rows.start)
        rounded = functional.evaluate(chunk, own, 0, power=layer.power)[0]
        rounded = as_finite_tensor("the output", rounded, FLOAT64, first_row=rows.start)
        yield rows, torch.stack([output, rounded])


def check_provable(layer: TwoLayerReLU, user: str) -> None:
    """For a proof from the weights."""
    check_power_one(layer.power, user, "its proof needs ReLU's bounded slope")
    if layer.hidden_weight.element_size() < 4:
        raise TypeError(
            f"{user} speaks of exact arithmetic, which a layer in {layer.hidden_weight.dtype} is "
            "far from; certify and run layer.float(), or use certify_held_out"
        )


def check_bounded(x: Tensor, input_bound: float, first_row: int = 0) -> None:
    beyond = ~(x.abs() <= input_bound)
    if beyond.any():
        row, column = beyond.nonzero()[0].tolist()
        raise ValueError(
            f"x[{first_row + row}, {column}] is {x[row, column].item()!r}, beyond input_bound = "
            f"{input_bound!r}; state a bound that holds for every possible input"
        )
