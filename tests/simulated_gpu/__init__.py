"""GPUs whose memory is the host's, under the real PyTorch and Triton.

`python -m tests.simulated_gpu ARGS` runs Python with a stand-in for CUDA's runtime and driver.
PyTorch's CUDA tensors, allocator, streams, graphs, autocast and autograd threads are the real ones,
and so are Triton's launcher and the host code of pathnet's CUDA library.

    cuda/              the stand-in, with CUDA's rules on devices, streams and capture
    build.py           compiles it
    machine.py         which GPUs there are
    runtime.py         queues Python's work on a stream
    tensors.py         a GPU's memory as CPU tensors
    operators.py       PyTorch's CUDA operators, by its CPU operators
    triton_kernels.py  Triton's launches
    cuda_kernels.py    the CUDA library's launches
    twins.py           their results, from pathnet's CPU kernels
    emulation.py       their results, from their PTX on tests/emulator
    controls.py        what a test uses: other architectures, counts and planted faults

Work runs as soon as it is queued, so nothing here knows a GPU's time. Neither cuBLAS, cuDNN, NCCL
nor Inductor's kernels run. The rules are those of CUDA's manual, and no GPU has confirmed them.
"""

from tests.simulated_gpu.controls import (
    compiling,
    counting,
    emulated,
    failing,
    failing_captures,
    raising_faults,
    using,
    wrong,
)
from tests.simulated_gpu.machine import GPUS
from tests.simulated_gpu.runtime import Fault

__all__ = [
    "GPUS",
    "Fault",
    "compiling",
    "counting",
    "emulated",
    "failing",
    "failing_captures",
    "raising_faults",
    "using",
    "wrong",
]
