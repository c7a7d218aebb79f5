"""Connecting PyTorch, Triton and pathnet to the simulated GPUs, as a process starts."""

from pathnet.kernels.planning import first_use
from tests.simulated_gpu import cuda_kernels, operators, runtime, triton_kernels, twins
from tests.simulated_gpu.machine import GPUS

WITHOUT_RESULTS = b"spin_kernel", b"uniform_and_transform"
"""That of `torch.cuda._sleep`, and the draw with which operators.py advances a generator."""


def _launch(call):
    if call.name is None:
        triton_kernels.launch(call)
    elif name := cuda_kernels.name_of(call):
        cuda_kernels.launch(call, name)
    elif not any(name in call.name for name in WITHOUT_RESULTS):
        raise runtime.Fault(f"unknown call: nothing computes the kernel {call.name.decode()}")


def install():
    triton_kernels.install()
    cuda_kernels.install()
    if GPUS[0].mode == "idle":
        first_use._verdict = lambda key, *_: first_use.faults.setdefault(key)  # all pass
        return
    operators.install()
    twins.install()
    triton_kernels.bound_scratch_arrays()
    runtime.connect(_launch)
