"""The checked builds of the CPU library, which trap any access past an array.

It imports no PyTorch, so that `python -m tests.builds` can compile them while that is installed.
"""

import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from csrc.build import build

ROOT = Path(__file__).parents[1]
LANES = {"portable": 4, "avx2": 8, "avx512": 16}


def runs_here(name):
    library = ctypes.CDLL(str(ROOT / "kernels/libpathnet_portable.so"))
    return list(LANES).index(name) <= library.pathnet_instruction_level()


@functools.cache
def checked(name):
    """The folder and the instruction set. Where the CPU lacks it, portable code has its tiling."""
    folder, flags = ROOT / "build" / f"{name}-checked", ["-O2", "-DPATHNET_CHECKED"]
    if not runs_here(name):
        name, flags = "portable", [*flags, f"-DPATHNET_LANES={LANES[name]}"]
    assert build(folder, [name], flags)
    return folder, name


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        list(pool.map(checked, LANES))
