"""The least time that this machine could take, from its arithmetic's peak and its bandwidth."""

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.measure import Row, seconds
from tests import simulated_gpu

TRIES = 8
TURNS = 5_000_000


class Pass(NamedTuple):
    multiply_adds: float
    moved_bytes: float


def _cpu_loop() -> Callable[[int], float]:
    """Compile a loop of multiply-adds. PyTorch's matmuls can be far from the peak, as on AMD."""
    source = Path(__file__).with_name("peak.cpp")
    flags = "-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["c++", *flags, source, "-o", f"{folder}/peak.so"], check=True)
        loop = ctypes.CDLL(f"{folder}/peak.so").multiply_adds
    loop.restype = ctypes.c_double
    return loop


@functools.cache
def peak(device: torch.device, dtype: torch.dtype) -> float:
    """Return the multiply-adds per second. On a GPU that is the rate of a large PyTorch matmul."""
    if device.type == "cuda":
        side = 256 if simulated_gpu.GPUS else 8192  # a rehearsal's timings mean nothing
        square = torch.randn(side, side, device=device, dtype=dtype)
        matmul = functools.partial(torch.mm, square, square.T, out=torch.empty_like(square))
        return side**3 / min(seconds(matmul, device) for _ in range(TRIES))
    loop, threads = _cpu_loop(), torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:
        times = [
            seconds(lambda: list(pool.map(loop, [TURNS] * threads)), device) for _ in range(TRIES)
        ]
    return threads * TURNS * loop(1) / min(times)


@functools.cache
def bandwidth(device: torch.device) -> float:
    """Return the bytes read and written per second by a pass over far more than the caches hold."""
    long = torch.ones(2**26, device=device)
    return 2 * long.nbytes / min(seconds(long.neg_, device) for _ in range(TRIES))


def distance(time_ms: float, passes: list[Pass], device: torch.device, dtype: torch.dtype) -> Row:
    """Each pass takes at least its arithmetic's time, and at least its traffic's."""
    rate, flow = peak(device, dtype), bandwidth(device)
    floor = 1e3 * sum(max(each.multiply_adds / rate, each.moved_bytes / flow) for each in passes)
    return {
        **{"floor_ms": floor, "over_floor": time_ms / floor},
        **{"peak_gflops": 2e-9 * rate, "bandwidth_gb": 1e-9 * flow},
    }


def backward_part(k: int, active: float, device: torch.device) -> float:
    """Return the fraction of a dense matmul that the weights' gradient needs.

    For one output a CPU adds four samples with one look-up, and for more it needs the active pairs.
    """
    return 1.0 if device.type == "cuda" else 0.25 if k == 1 else active
