"""Argument checks. The kernels take raw pointers, so every tensor must pass these first."""

import functools
import math
import reprlib
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from pathnet.kernels import internals
from pathnet.kernels.contract import ORDERS, POWERS, Weights

MAX_SIZE = 2**30
"""The most samples, inputs, neurons or outputs. A tensor's number of elements is not limited."""

PLAIN = (Tensor, nn.Parameter)
FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)

as_weights: Callable[[Iterable[Any]], Weights] = functools.partial(tuple.__new__, Weights)
"""`Weights._make` for exactly four items. It runs no Python code, which saves a warm call time."""


def check_weights(weights: Weights, mixed_dtypes: bool = False) -> None:
    """Raise unless the weights make a layer. `mixed_dtypes` allows what autocast would convert."""
    hidden_weight, hidden_bias, output_weight, output_bias = weights
    if not isinstance(hidden_weight, Tensor) or hidden_weight.dim() != 2:
        raise _mismatch("hidden_weight", hidden_weight, "(width, in_features)")
    m, d = hidden_weight.shape
    if (
        not isinstance(output_weight, Tensor)
        or output_weight.dim() != 2
        or output_weight.shape[1] != m
    ):
        raise _mismatch("output_weight", output_weight, f"(out_features, {m})")
    k = output_weight.shape[0]
    for name, bias, size in (("hidden_bias", hidden_bias, m), ("output_bias", output_bias, k)):
        if bias is not None and (not isinstance(bias, Tensor) or bias.shape != (size,)):
            raise _mismatch(name, bias, f"({size},)")
    if d > MAX_SIZE or m > MAX_SIZE or k > MAX_SIZE:
        raise ValueError(
            f"in_features, width and out_features are {d}, {m} and {k}, past the limit of "
            f"{MAX_SIZE} each; split the layer"
        )
    if hidden_weight.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"hidden_weight is {hidden_weight.dtype}, which is not floating-point in 16, 32 or 64 "
            "bits; convert it with .float()"
        )
    check_matches("hidden_bias", hidden_bias, hidden_weight, mixed_dtypes)
    check_matches("output_weight", output_weight, hidden_weight, mixed_dtypes)
    check_matches("output_bias", output_bias, hidden_weight, mixed_dtypes)


def check_input(x: Tensor, weights: Weights, mixed_dtypes: bool = False) -> None:
    """Raise unless x fits the weights, which have been checked."""
    d = weights.hidden_weight.shape[1]
    if not isinstance(x, Tensor) or x.dim() == 0 or x.shape[-1] != d:
        raise _mismatch("x", x, f"(..., {d})")
    check_matches("x", x, weights.hidden_weight, mixed_dtypes)


def check_call(x: Tensor, weights: Weights, dropout: float = 0.0) -> None:
    """Raise unless these tensors make a call of the layer, under the current autocast."""
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout is {dropout}; it must be a probability, from 0 to 1")
    mixed_dtypes = isinstance(x, Tensor) and autocast_dtype(x) is not None
    check_weights(weights, mixed_dtypes)
    check_input(x, weights, mixed_dtypes)


def order_of(norm: str) -> int:
    """Return 1 for "l1" and 2 for "l2"."""
    if not isinstance(norm, str) or norm not in ORDERS:
        raise ValueError(f'norm is {norm!r}; it must be "l1" or "l2"')
    return ORDERS[norm]


def power_of(power: int) -> int:
    """Check a power and return it as a plain int. Pickled layers name this function."""
    for known in POWERS if isinstance(power, int | np.integer) else ():
        if power == known and not isinstance(power, bool):
            return known
    raise ValueError(f"power is {power!r}; it must be an integer from 1 to {POWERS[-1]}")


def output_scale_of(output_scale: float) -> float:
    """Check an output scale and return it as a plain float. Pickled layers name this function."""
    if not isinstance(output_scale, Real) or isinstance(output_scale, bool):
        raise TypeError(
            f"output_scale is {reprlib.repr(output_scale)}; it must be a Python number, "
            "such as 1 / width, since it is a constant and is not trained"
        )
    if not 0 < output_scale < math.inf:
        raise ValueError(f"output_scale is {output_scale}; it must be a finite, positive number")
    return float(output_scale)


def check_power_one(power: int, user: str, why: str) -> None:
    """Raise ValueError for the function named `user`, unless the layer's power is 1."""
    if power != 1:
        raise ValueError(f"{user} needs a layer of power 1, not {power}: {why}")


def check_rows(n: int) -> None:
    """Raise ValueError if a batch has more samples than the kernels can index."""
    if n > MAX_SIZE:
        raise ValueError(f"x has {n} samples, past the limit of {MAX_SIZE}; split the batch")


def _mismatch(name: str, value: object, shape: str) -> Exception:
    if isinstance(value, Tensor):
        return ValueError(f"{name} has shape {tuple(value.shape)}; expected {shape}")
    return TypeError(f"{name} is a {type(value).__name__}; expected a tensor of shape {shape}")


def check_matches(name: str, tensor: Tensor | None, weight: Tensor, mixed_dtypes: bool) -> None:
    """Raise unless the tensor has the hidden weight's device and dtype."""
    if tensor is None:
        return
    if tensor.device != weight.device:
        raise ValueError(
            f"{name} is on {tensor.device} and hidden_weight on {weight.device}; "
            "move them to one device"
        )
    if tensor.dtype == weight.dtype:
        return
    # Autocast converts among these three, and leaves float64 alone.
    if not (mixed_dtypes and tensor.dtype in FLOAT_DTYPES[:3] and weight.dtype in FLOAT_DTYPES[:3]):
        raise TypeError(
            f"{name} is {tensor.dtype} and hidden_weight is {weight.dtype}; convert one with .to()"
        )


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Return the dtype that autocast would give a Linear's input, or None if it is off."""
    if not internals.any_autocast() or x.dtype == torch.float64 or x.is_meta:
        return None
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def are_plain(*tensors: Tensor | None) -> bool:
    """Return whether no tensor is sparse or of a subclass, such as DTensor or FakeTensor."""
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in PLAIN or tensor.layout != torch.strided:
            return False
    return True


def has_other_ranks() -> bool:
    """Return whether this process is one of several in a default process group."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def all_contiguous(*tensors: Tensor | None) -> list[Any]:
    """Return the tensors with their values in memory in row-major order, copied only if needed.

    On a GPU they are also aligned, or Triton would compile other code than was checked.
    """
    found = []
    for t in tensors:
        if t is not None and (
            not t.is_contiguous() or t.is_neg() or (t.is_cuda and t.data_ptr() % 16)
        ):
            t = t.clone(memory_format=torch.contiguous_format)
        found.append(t)
    return found


def are_contiguous(tensors: Iterable[Tensor | None]) -> bool:
    """Return whether each tensor has its values in memory, in row-major order."""
    return all(t is None or (t.is_contiguous() and not t.is_neg()) for t in tensors)


def are_aligned(tensors: Iterable[Tensor | None]) -> bool:
    """Return whether each tensor starts at a multiple of 16 bytes, as it must on a GPU."""
    addresses = 0
    for tensor in tensors:
        if tensor is not None:
            addresses |= tensor.data_ptr()
    return addresses % 16 == 0


def contiguous(tensor: Tensor) -> Tensor:
    """Return `all_contiguous` of one tensor."""
    return all_contiguous(tensor)[0]


def contiguous_weights(weights: Weights) -> Weights:
    """Return `all_contiguous` of the weights."""
    return Weights(*all_contiguous(*weights))


def as_numbers(name: str, values: Any) -> np.ndarray:
    """Return an array in a dtype that torch has. An ordinary or mapped one is not copied."""
    if np.ma.isMaskedArray(values) and np.ma.is_masked(values):
        raise ValueError(f"{name} has masked entries; fill them first")
    array = np.asarray(values)
    if array.dtype == object:  # a data frame of mixed or nullable columns
        whole = all(isinstance(value, Integral) for value in array.flat)
        try:
            return array.astype(np.int64 if whole else np.float64)
        except (TypeError, ValueError, OverflowError) as error:
            raise TypeError(
                f"{name} holds something other than numbers ({error}); encode it as numbers first"
            ) from error
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} is a {type(values).__name__} of {array.dtype}; expected numbers")
    return array.astype(np.float64) if array.dtype == np.longdouble else array


def as_finite_tensor(
    name: str, values: Any, like: Tensor, keep_integers: bool = False, first_row: int = 0
) -> Tensor:
    """Convert a tensor, array or data frame to the device and dtype of `like`, and check it."""
    if not isinstance(values, Tensor):
        array = as_numbers(name, values)
        values = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    if values.is_complex() or values.layout != torch.strided:
        raise TypeError(
            f"{name} is complex or sparse ({values.dtype}, {values.layout}); "
            "pass a dense tensor of real numbers"
        )
    integers = keep_integers and not values.is_floating_point()
    values = values.cpu() if like.is_cpu else values  # first, as its device may have no float64
    tensor = values.detach().to(like.device, torch.int64 if integers else like.dtype).contiguous()
    if tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
        row = (~torch.atleast_1d(tensor).isfinite()).nonzero()[0, 0]
        raise ValueError(
            f"{name} has NaN or inf in row {first_row + row} (as {like.dtype}); "
            "drop that row or fill it in"
        )
    return tensor


def check_count(name: str, value: int, least: int = 1) -> None:
    """Raise ValueError unless the argument is an integer from `least` to MAX_SIZE."""
    if not isinstance(value, Integral) or not least <= value <= MAX_SIZE:
        raise ValueError(f"{name} is {value!r}; it must be an integer from {least} to {MAX_SIZE}")


def check_generator(generator: torch.Generator | None) -> None:
    """Raise TypeError unless the argument is a `torch.Generator` or None."""
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(
            f"generator is {reprlib.repr(generator)}; pass a torch.Generator, "
            "such as torch.Generator().manual_seed(0)"
        )


def check_number(name: str, value: float) -> None:
    """Raise TypeError unless the argument is a real number, or a tensor or array that holds one."""
    try:
        math.isfinite(value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} is {reprlib.repr(value)}; it must be a single number") from None


def check_nonnegative(name: str, value: float) -> None:
    """Raise unless the argument is a finite number that is 0 or more."""
    check_number(name, value)
    if not (math.isfinite(value) and value >= 0):
        raise ValueError(f"{name} is {value}; it must be a finite number that is not negative")


def check_positive(name: str, value: float) -> None:
    """Raise unless the argument is a finite number above 0."""
    check_number(name, value)
    if not (math.isfinite(value) and value > 0):
        raise ValueError(f"{name} is {value}; it must be a finite, positive number")
