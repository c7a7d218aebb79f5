"""Compile the native libraries. Needs only the standard library and a compiler.

`setup.py` calls this, and `python csrc/build.py` builds in place. A library that fails to build
leaves its compiler's message in a `.log` file, which pathnet quotes when it has to do without.
"""

import argparse
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).resolve().parent

INSTRUCTION_SETS = {"portable": ""}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = "-mavx2 -mfma"
    INSTRUCTION_SETS["avx512"] = "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma"

LIBRARIES = [*INSTRUCTION_SETS, "cuda"]

# Not -ffast-math: the kernels rely on NaN, and on the order of their sums.
CPU_FLAGS = (
    "-std=c++17 -O3 -shared -fPIC -fopenmp -fvisibility=hidden -ffp-contract=fast"
    " -fno-math-errno -fno-trapping-math -Wall -Wextra -Wno-psabi"
)
CUDA_FLAGS = (
    "-std=c++17 -O3 -shared -cudart=static -Xcompiler=-fPIC,-fvisibility=hidden"
    " -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=[sm_90,compute_90]"
)


def command(library: str, extra_flags: Sequence[str]) -> list[str]:
    if library == "cuda":
        compiler = shlex.split(os.environ.get("NVCC", "nvcc"))
        return [*compiler, *CUDA_FLAGS.split(), str(SOURCES / "cuda/library.cu")]
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = [*CPU_FLAGS.split(), *INSTRUCTION_SETS[library].split(), *extra_flags]
    return [*compiler, *flags, str(SOURCES / "cpu/library.cpp")]


def build_one(library: str, folder: Path, extra_flags: Sequence[str]) -> bool:
    """Build one library. False means that its compiler is there and failed."""
    target = folder / f"libpathnet_{library}.so"
    log = target.with_suffix(".log")
    target.unlink(missing_ok=True)
    log.unlink(missing_ok=True)
    arguments = [*command(library, extra_flags), "-o", str(target)]
    if not shutil.which(arguments[0]):
        log.write_text(f"the compiler `{arguments[0]}` was not found")
        return True
    result = subprocess.run(arguments, capture_output=True, text=True, check=False)
    print(result.stderr, end="", file=sys.stderr)
    if result.returncode:
        log.write_text(f"`{arguments[0]}` failed: {result.stderr[:1000]}")
    return result.returncode == 0


def build(
    folder: Path, libraries: Sequence[str] = LIBRARIES, extra_flags: Sequence[str] = ()
) -> bool:
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return all(list(pool.map(lambda name: build_one(name, folder, extra_flags), libraries)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compile pathnet's native libraries.")
    parser.add_argument("--out", type=Path, default=SOURCES.parent / "kernels")
    parser.add_argument("--only", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--flags", default="", help="further flags for the C++ compiler")
    options = parser.parse_args()
    sys.exit(not build(options.out, options.only, shlex.split(options.flags)))
