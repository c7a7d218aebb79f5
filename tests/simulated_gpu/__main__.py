"""Run Python on two simulated GPUs.

usage: python -m tests.simulated_gpu [--emulate | --idle] [--arch N] (-c CODE | -m MODULE | SCRIPT)

  --emulate  compile the Triton kernels, and execute their PTX on the emulator
  --idle     compute nothing at all, to time the host's own work
  --arch N   sm_75, 80, 86, 89, 90 (the default), 100 or 120

By default pathnet's CPU kernels compute the results of its GPU kernels. Under `-m pytest`, one GPU
of each architecture follows these two.
"""

import os
import sys
from pathlib import Path

from tests.simulated_gpu import build, machine
from tests.simulated_gpu.machine import ARCHITECTURES, Gpu


def parse(arguments):
    """The GPUs, and the arguments that are left for Python."""
    architecture, mode, rest = "90", "cpu", list(arguments)
    while rest and rest[0].partition("=")[0] in ("--emulate", "--idle", "--arch"):
        flag, _, value = rest.pop(0).partition("=")
        if flag == "--arch":
            architecture = (value or (rest.pop(0) if rest else "")).removeprefix("sm_")
        else:
            mode = flag.removeprefix("--")
    if not rest or rest[0] in ("-h", "--help"):
        raise SystemExit(__doc__)
    if architecture not in map(str, ARCHITECTURES):
        raise SystemExit(f"--arch must be one of {ARCHITECTURES}, got {architecture!r}")
    gpus = [Gpu(int(architecture), mode)] * 2
    if rest[:2] == ["-m", "pytest"]:
        gpus += [Gpu(each, "cpu" if each < 80 else "emulate") for each in ARCHITECTURES]
    return gpus, rest


def environment(gpus):
    folder = build.runtime()
    paths = [Path(__file__).with_name("startup"), os.environ.get("PYTHONPATH"), build.ROOT]
    libraries = [folder, os.environ.get("LD_LIBRARY_PATH")]
    return {
        **os.environ,
        **machine.variables(gpus),
        "LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {folder / build.RUNTIME}".strip(),
        "LD_LIBRARY_PATH": os.pathsep.join(str(path) for path in libraries if path),
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "TRITON_LIBCUDA_PATH": str(folder),
    }


if __name__ == "__main__":
    gpus, rest = parse(sys.argv[1:])
    os.execve(sys.executable, [sys.executable, *rest], environment(gpus))
