"""Whether a library has patched the code that PyTorch's Linear, ReLU and Dropout run.

The kernels bypass that code, so they may stand in for those modules only while it is unpatched.
"""

from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pathnet.kernels import internals


def _functions() -> dict[str, Any]:
    return {
        "nn.Module._call_impl": nn.Module._call_impl,
        "nn.Linear.__call__": nn.Linear.__call__,
        "nn.Linear.forward": nn.Linear.forward,
        "nn.ReLU.__call__": nn.ReLU.__call__,
        "nn.ReLU.forward": nn.ReLU.forward,
        "nn.Dropout.__call__": nn.Dropout.__call__,
        "nn.Dropout.forward": nn.Dropout.forward,
        "F.linear": F.linear,
        "F.relu": F.relu,
        "F.dropout": F.dropout,
        "torch.relu": torch.relu,
        "torch.relu_": torch.relu_,
        "Tensor.relu": Tensor.relu,
        "Tensor.relu_": Tensor.relu_,
    }


def _is_original(name: str, function: Any) -> bool:
    """Return whether this is the function that PyTorch itself defines under that name.

    A wrapper can copy a function's name and module, but not its globals.
    """
    qualified_name = name.partition(".")[2]
    if isinstance(function, BuiltinFunctionType | MethodDescriptorType):
        return function.__name__ == qualified_name
    if name.endswith("__call__"):
        qualified_name = "Module._wrapped_call_impl"
    return (
        isinstance(function, FunctionType)
        and function.__qualname__ == qualified_name
        and function.__globals__.get("__name__", "").startswith("torch.nn.")
    )


_ORIGINALS = {name: f for name, f in _functions().items() if _is_original(name, f)}
"""Lacks whatever was patched when pathnet was imported."""


def patched_torch_code() -> str | None:
    """Return the name of a patch that a Linear, a ReLU or a Dropout would run, or None."""
    if internals.has_function_mode():
        return "a TorchFunctionMode"
    functions = _functions()
    if not torch.compiler.is_compiling() and functions == _ORIGINALS:
        return None
    for name, function in functions.items():
        if function is not _ORIGINALS.get(name) and not _is_original(name, function):
            return name
    return None
