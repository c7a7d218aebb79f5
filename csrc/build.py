"""Compile the native libraries with ninja, in parallel and incrementally.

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
import zlib
from collections.abc import Sequence
from pathlib import Path

import ninja
from filelock import FileLock

SOURCES = Path(__file__).resolve().parent

INSTRUCTION_SETS = {"portable": ""}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = "-mavx2 -mfma"
    INSTRUCTION_SETS["avx512"] = "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma"

LIBRARIES = [*INSTRUCTION_SETS, "cuda"]

# Not -ffast-math: the kernels rely on NaN, and on the order of their sums.
# -fopenmp-simd only reads the pragma that vectorises a loop. It links nothing.
CPU_FLAGS = (
    "-std=c++17 -O3 -shared -fPIC -fopenmp-simd -fvisibility=hidden -ffp-contract=fast"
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


def run_ninja(work: Path, commands: dict[str, list[str]]) -> None:
    """Bring each <name>.so in `work` up to date. One that fails is absent, and has <name>.log."""
    with (work / "build.ninja").open("w", encoding="utf-8") as file:
        writer = ninja.Writer(file, width=10_000)  # type: ignore[arg-type]
        writer.rule(
            "compile",
            "rm -f $out && $compiler -MMD -MF $out.d -o $out 2> $log",
            description="building $out",
            depfile="$out.d",
            deps="gcc",
        )
        for name, arguments in commands.items():
            variables = {"compiler": ninja.escape(shlex.join(arguments)), "log": f"{name}.log"}
            writer.build([f"{name}.so"], "compile", variables=variables)
    subprocess.run([Path(ninja.BIN_DIR, "ninja"), "--quiet", "-k", "0"], cwd=work, check=False)


def build(
    folder: Path, libraries: Sequence[str] = LIBRARIES, extra_flags: Sequence[str] = ()
) -> bool:
    """Put the libraries in `folder`. False means that a compiler is there and failed."""
    commands = {name: command(name, extra_flags) for name in libraries}
    found = {name: arguments for name, arguments in commands.items() if shutil.which(arguments[0])}
    work = SOURCES.parent / "build" / f"ninja-{zlib.crc32(bytes(folder.resolve())):08x}"
    work.mkdir(parents=True, exist_ok=True)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(work / "lock"):
        run_ninja(work, found)
        for name, (compiler, *_) in commands.items():
            built, target = work / f"{name}.so", folder / f"libpathnet_{name}.so"
            log = target.with_suffix(".log")
            said = built.with_suffix(".log").read_text(errors="replace") if name in found else ""
            print(said, end="", file=sys.stderr)
            if name in found and built.exists():
                # A rename, since a process may have the old file loaded.
                Path(shutil.copy(built, target.with_suffix(".partial"))).replace(target)
                log.unlink(missing_ok=True)
            else:
                target.unlink(missing_ok=True)
                missing = f"the compiler `{compiler}` was not found"
                cause = f"`{compiler}` failed: {said[:1000]}" if name in found else missing
                log.write_text(cause, errors="replace")
        return all((work / f"{name}.so").exists() for name in found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compile pathnet's native libraries.")
    parser.add_argument("--out", type=Path, default=SOURCES.parent / "kernels")
    parser.add_argument("--only", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--flags", default="", help="further flags for the C++ compiler")
    options = parser.parse_args()
    sys.exit(not build(options.out, options.only, shlex.split(options.flags)))
