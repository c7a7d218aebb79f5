"""Timing, peak memory, and result files."""

import argparse
import ctypes
import gc
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pathnet.io import tables
from pathnet.kernels import backends, oracle
from pathnet.kernels.planning.tuned import hardware
from pathnet.tuning import timing

DIGITS = 4
Row = tables.Row
Timing = timing.Timing
Work = timing.Work
race, seconds = timing.race, timing.seconds

WARM_ALLOCATOR = (
    "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184:glibc.malloc.hugetlb=1"
)
"""With these, a large tensor reuses freed memory. Eager otherwise pays for fresh pages."""


def arguments(description: str | None) -> argparse.ArgumentParser:
    """glibc reads its settings as a process starts, so this restarts one that was given none."""
    if sys.platform == "linux" and "GLIBC_TUNABLES" not in os.environ:
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": WARM_ALLOCATOR})
    warnings.filterwarnings("error", "pathnet runs on plain PyTorch")  # which is not to be timed
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the results")
    parser.add_argument("--quick", action="store_true", help="small sizes, to try the script")
    return parser


def verified_error(
    what: str, found: Sequence[Tensor], eager: Sequence[Tensor], exact: Sequence[Tensor]
) -> float:
    """The worst relative error against float64. A mismatch ends the benchmark."""
    coarsest = max((result.dtype for result in eager), key=lambda dtype: torch.finfo(dtype).eps)
    error = oracle.worst_error(found, exact)
    if not oracle.agrees(found, eager, exact, coarsest):
        raise SystemExit(f"{what} does not match float64: its relative error is {error:.2g}")
    return error


def peak_megabytes(work: Work, device: torch.device) -> tuple[float, Any]:
    """The peak of extra memory in one call, and its result. On a CPU it is Linux's resident set."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        result = work()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6, result

    def resident_peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_peak()
    result = work()
    return (resident_peak() - before) / 1e6, result


def record(path: Path, rows: Sequence[Row], device: torch.device) -> None:
    """Each row also gets the hardware and the versions."""
    context = {"hardware": hardware(device), "threads": torch.get_num_threads()}
    context["torch"] = torch.__version__
    context["warm_allocator"] = os.environ.get("GLIBC_TUNABLES") == WARM_ALLOCATOR
    if device.type == "cuda":
        context["triton"] = backends.triton_version()
    tables.write(path, [row | context for row in rows], DIGITS)


def reported(rows: Iterator[Row]) -> list[Row]:
    """Collect rows, and print each as it comes."""
    collected = []
    for row in rows:
        print(
            *(f"{name}={value}" for name, value in tables.rounded(row, DIGITS).items()), flush=True
        )
        collected.append(row)
    return collected
