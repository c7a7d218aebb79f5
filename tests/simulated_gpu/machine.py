"""Which simulated GPUs this process has, as its environment says. Its children have the same."""

import os
from typing import NamedTuple

ARCHITECTURES = (75, 80, 86, 89, 90, 100, 120)


class Gpu(NamedTuple):
    architecture: int  # 90 for sm_90
    mode: str  # what computes pathnet's kernels: "cpu", "emulate" or, for nothing, "idle"


def variables(gpus):
    return {
        "SIMULATED_GPU_ARCHITECTURES": " ".join(str(gpu.architecture) for gpu in gpus),
        "SIMULATED_GPU_MODES": " ".join(gpu.mode for gpu in gpus),
    }


GPUS = [
    Gpu(int(architecture), mode)
    for architecture, mode in zip(
        *(os.environ.get(name, "").split() for name in variables([])), strict=True
    )
]
