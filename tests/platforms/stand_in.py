"""A device that has the limits of Apple's `mps`, and keeps its numbers on the CPU.

Importing this registers it for the whole process. Use it inside `with Device():`.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pathnet.dispatch import checks, planning
from pathnet.dispatch.derivatives import engine

torch.utils.backend_registration._setup_privateuseone_for_python_backend("apple")
DEVICE = torch.device("apple", 0)
aten = torch.ops.aten

CROSSING = {aten.copy_, aten._to_copy, aten.index, aten.index_put_, aten._index_put_impl_}
"""Only these may take CPU tensors that are not scalars."""


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_mps = True

    def __new__(cls, numbers):
        if numbers.dtype == torch.float64:
            raise TypeError("this device has no float64")
        layout = numbers.shape, numbers.stride(), numbers.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=numbers.dtype, device=DEVICE)
        tensor.numbers = numbers
        return tensor

    def data_ptr(self):
        return self.numbers.data_ptr()

    def new_tensor(self, *args, **kwargs):
        return self.numbers.new_tensor(*args, **kwargs).to(DEVICE)

    def tolist(self):
        return self.numbers.tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return run(function, args, kwargs or {})


for module in (checks, planning, engine):  # a real device's tensors are of no subclass
    module.PLAIN += (OnDevice,)


class Device(TorchDispatchMode):
    """It sees the calls that make a tensor on the device out of none."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return run(function, args, kwargs or {})


def run(function, args, kwargs):
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    reads, place = any(isinstance(t, OnDevice) for t in tensors), kwargs.get("device")
    makes = reads if place is None else place.type == DEVICE.type
    if not reads and not makes:
        return function(*args, **kwargs)
    if kwargs.get("dtype") == torch.float64:
        raise TypeError(f"{function} cannot make float64 on this device, or on the way from it")
    if function.overloadpacket not in CROSSING and any(t.is_cpu and t.ndim for t in tensors):
        raise RuntimeError(f"{function} has tensors on two devices")
    if kwargs.get("found_inf") is not None:
        raise RuntimeError("this device's fused optimisers ignore or refuse found_inf")

    inner_args, inner_kwargs = tree_map_only(OnDevice, lambda t: t.numbers, (args, kwargs))
    result = function(*inner_args, **inner_kwargs | ({"device": "cpu"} if place else {}))
    if function._schema.is_mutable and result is not None:
        return kwargs.get("out", args[0])
    return tree_map_only(torch.Tensor, OnDevice, result) if makes else result
