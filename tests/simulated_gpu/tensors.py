"""A simulated GPU's memory, as CPU tensors."""

import bisect
from contextlib import contextmanager

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from tests.simulated_gpu import runtime

ADDRESS_OFFSET = 1 << 56  # as in cuda/memory.h
CPU = torch.device("cpu")


@contextmanager
def unobserved():
    """Autocast, autograd and the program's own modes do not see what a kernel does inside."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch._C._DisableFuncTorch(),
        torch.no_grad(),
    ):
        yield


def _storage(address, size):
    return torch._C._construct_storage_from_data_pointer(address - ADDRESS_OFFSET, CPU, size)


def at(address, size, dtype):
    """The flat CPU tensor over `size` bytes at a GPU's address."""
    return torch.empty(0, dtype=dtype, device=CPU).set_(_storage(address, size))


def alias(tensor):
    """The CPU tensor that has the same memory."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    storage = tensor.untyped_storage()
    found = torch.empty(0, dtype=tensor.dtype, device=CPU)
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    found.set_(_storage(storage.data_ptr(), storage.nbytes()), *place)
    torch._C._set_neg(found, tensor.is_neg())
    torch._C._set_conj(found, tensor.is_conj())
    return found


def spans(tensors):
    """The address and the length in bytes of each tensor that is on a GPU."""
    found = []
    for tensor in tensors:
        if tensor.is_cuda and tensor.numel():
            pairs = zip(tensor.shape, tensor.stride(), strict=True)
            last = sum((size - 1) * stride for size, stride in pairs)
            found.append((tensor.data_ptr(), (last + 1) * tensor.element_size()))
    return found


def leaves(value):
    """The tensors in nested lists, tuples and dicts."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [t for each in value for t in leaves(each)] if isinstance(value, list | tuple) else []


def mapped(function, value, done=None):
    """The same nesting, with `function` applied once to each distinct tensor."""
    done = {} if done is None else done
    if isinstance(value, torch.Tensor):
        if id(value) not in done:
            done[id(value)] = function(value)
        return done[id(value)]
    if isinstance(value, dict):
        return {key: mapped(function, each, done) for key, each in value.items()}
    if not isinstance(value, list | tuple):
        return value
    return getattr(value, "_make", type(value))([mapped(function, each, done) for each in value])


def current_stream(device):
    return torch._C._cuda_getCurrentRawStream(device)


def enqueue(device, compute, reads=(), writes=(), stream=None):
    """Queue `compute()`, which reads and writes these spans, by default on the current stream."""

    def work(running_on):
        runtime.note_accesses(running_on, reads, False)
        runtime.note_accesses(running_on, writes, True)
        with unobserved():
            compute()

    runtime.enqueue(device, current_stream(device) if stream is None else stream, work)


class Blocks:
    """The blocks that PyTorch's allocator has handed out, with the sizes that were asked for."""

    divided = WeakTensorKeyDictionary()
    """Tensors that hold several arrays, with each one's offset and size. Each counts as a block."""

    def __init__(self):
        sizes = {
            block["address"]: block["requested_size"]
            for segment in torch.cuda.memory_snapshot()
            for block in segment["blocks"]
            if block["state"] == "active_allocated"
        }
        for tensor, arrays in self.divided.items():
            sizes |= {tensor.data_ptr() + offset: size for offset, size in arrays}
        self._spans = sorted(sizes.items())

    def bytes_from(self, address):
        """Up to the end of its block, and 0 if it is in none."""
        index = bisect.bisect_right(self._spans, address, key=lambda span: span[0]) - 1
        return max(0, sum(self._spans[index]) - address) if index >= 0 else 0
