"""A layer and its outputs in checked float64, for results that carry a guarantee."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pathnet import functional, hooks
from pathnet.dispatch import checks
from pathnet.dispatch.checks import as_finite_tensor, as_numbers
from pathnet.kernels import reference
from pathnet.kernels.contract import Weights
from pathnet.layer import TwoLayerReLU

CHUNK_ELEMENTS = 2**21
FLOAT64 = torch.empty(0, dtype=torch.float64, device="cpu")
NO_DATA = object()


def weights(layer: TwoLayerReLU, user: str, x: Any = NO_DATA) -> Weights:
    """Return `layer.function_weights` in float64. Without x, forward hooks are refused.

    `user` is the public function's name, for error messages.
    """
    return scaled(stored_weights(layer, user, x), layer.applied_scale)


def weights_ignoring_hooks(layer: TwoLayerReLU, user: str) -> Weights:
    """Return `layer.function_weights` in float64, whatever hooks do to the input or the output."""
    return scaled(hooks.stored_weights(layer, user), layer.applied_scale)


def stored_weights(layer: TwoLayerReLU, user: str, x: Any = NO_DATA) -> Weights:
    """Return the stored weights that a call on x would use, in float64."""

    if x is None:
        raise TypeError("x is None; pass the inputs, as (n, in_features)")

    def batches() -> Iterator[Tensor]:
        if x is not NO_DATA:
            yield from (chunk for _, chunk in chunks(x, layer.in_features, layer.width, FLOAT64))

    return widened(hooks.weights_that_run(layer, user, batches(), stored=True))


def scaled(stored: Weights, output_scale: float) -> Weights:
    """Return float64 weights with the output scale multiplied in.

    In the layer's own dtype that would round, and a bound would hold for another network.
    """
    wide = widened(stored)
    output_weight = reference.scaled(wide.output_weight, checks.output_scale_of(output_scale))
    return wide._replace(output_weight=output_weight)


def widened(found: Weights) -> Weights:
    """Return finite weights in float64, on their GPU or else on the CPU, as MPS has no float64."""
    like = FLOAT64.to(found.hidden_weight.device) if found.hidden_weight.is_cuda else FLOAT64
    named = found._asdict().items()
    return Weights._make(w if w is None else as_finite_tensor(name, w, like) for name, w in named)


def in_features(x: Any) -> int:
    """Return the number of columns of a tensor, array or data frame."""
    shape = (x if isinstance(x, Tensor) else as_numbers("x", x)).shape
    if len(shape) != 2:
        raise ValueError(f"x has shape {tuple(shape)}; expected (n, in_features)")
    return int(shape[1])


def chunks(x: Any, d: int, extra_columns: int, like: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield (rows, x[rows]) as finite tensors with the dtype and device of `like`.

    A chunk is small enough that it and `extra_columns` more values per row fit CHUNK_ELEMENTS.
    """
    x = x if isinstance(x, Tensor) else as_numbers("x", x)
    if x.shape[1:] != (d,):
        raise ValueError(f"x has shape {tuple(x.shape)}; expected (n, {d})")
    count = max(1, CHUNK_ELEMENTS // (d + extra_columns))
    for first in range(0, len(x), count):
        rows = slice(first, first + count)
        yield rows, as_finite_tensor("x", x[rows], like, first_row=first)


def outputs(
    weights: Weights, x: Any, input_bound: float = math.inf, extra_columns: int = 0, power: int = 1
) -> Iterator[tuple[slice, Tensor]]:
    """Yield (rows, outputs) in float64 on the CPU, by the `chunks` of x."""
    (m, d), k = weights.hidden_weight.shape, len(weights.output_weight)
    for rows, chunk in chunks(x, d, m + k + extra_columns, weights.hidden_weight):
        check_bounded(chunk, input_bound, rows.start)
        output = reference.output(chunk, weights, power)
        yield rows, as_finite_tensor("the output", output, FLOAT64, first_row=rows.start)


def outputs_both_ways(
    layer: TwoLayerReLU, stored: Weights, x: Any
) -> Iterator[tuple[slice, Tensor]]:
    """Yield (rows, outputs) for the layer's `stored_weights`, with outputs of shape (2, rows, k).

    The first are in float64, and the second as the layer computes them in its own dtype.
    """
    own = stored.map(lambda weight: weight.to(layer.hidden_weight))
    x = x if isinstance(x, Tensor) else as_numbers("x", x)
    for rows, output in outputs(scaled(stored, layer.applied_scale), x, power=layer.power):
        chunk = as_finite_tensor("x", x[rows], own.hidden_weight, first_row=rows.start)
        rounded = functional.evaluate(chunk, own, 0, 0.0, False, layer.power, layer.applied_scale)[
            0
        ]
        rounded = as_finite_tensor("the output", rounded, FLOAT64, first_row=rows.start)
        yield rows, torch.stack([output, rounded])


def check_certifiable(layer: TwoLayerReLU, user: str) -> None:
    """Raise unless a bound that is derived from the weights applies to this layer."""
    checks.check_power_one(
        layer.power,
        user,
        "its bound needs ReLU's bounded gradient; certify_held_out and "
        "certify_held_out_regressor take any power",
    )
    if layer.hidden_weight.element_size() < 4:
        raise TypeError(
            f"{user} assumes exact arithmetic, and a layer in {layer.hidden_weight.dtype} is far "
            "from that; certify and run `layer.float()`, or use certify_held_out"
        )


def check_bounded(x: Tensor, input_bound: float, first_row: int = 0) -> None:
    """Raise ValueError if an entry of this chunk of x lies beyond ±input_bound."""
    checks.check_number("input_bound", input_bound)
    beyond = ~(x.abs() <= input_bound)
    if beyond.any():
        row, column = beyond.nonzero()[0].tolist()
        raise ValueError(
            f"x[{first_row + row}, {column}] is {x[row, column].item()!r}, beyond input_bound = "
            f"{input_bound!r}; state a bound that holds for every possible input"
        )
