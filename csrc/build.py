"""Compile the native libraries with ninja, in parallel and incrementally.

`setup.py` calls this, and `python csrc/build.py` builds in place. They are built for the system
that `CXX` compiles for, and are named `.so` on all of them. A library that fails to build leaves
its compiler's message in a `.log` file, which pathnet quotes when it has to do without.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ninja
from filelock import FileLock

SOURCES = Path(__file__).resolve().parent
ON_WINDOWS = sys.platform == "win32"

INSTRUCTION_SETS = {
    "portable": "",
    "avx2": "-mavx2 -mfma",
    "avx512": "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma",
}
LIBRARIES = [*INSTRUCTION_SETS, "cuda"]

# Not -ffast-math: the kernels rely on NaN, and on the order of their sums.
# -fopenmp-simd only reads the pragma that vectorises a loop. It links nothing.
CPU_FLAGS = (
    "-std=c++17 -O3 -shared -fopenmp-simd -ffp-contract=fast -fno-math-errno -fno-trapping-math"
    " -Wall -Wextra -Wno-psabi"
)
CUDA_FLAGS = (
    "-std=c++17 -O3 -shared -cudart=static -Xcompiler=-fPIC,-fvisibility=hidden"
    " -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=[sm_90,compute_90]"
)


def words(line: str) -> list[str]:
    """Split a command line. On Windows a backslash belongs to a path, and escapes nothing."""
    return shlex.split(line.replace("\\", "\\\\") if ON_WINDOWS else line)


def run(arguments: Sequence[str | Path]) -> subprocess.CompletedProcess[str]:
    # Under `make -j`, ninja would look for a job server whose pipes Python does not pass on.
    environment = os.environ | {"MAKEFLAGS": ""}
    return subprocess.run(
        arguments, input="", capture_output=True, text=True, errors="replace", env=environment
    )


def macros_of(compiler: list[str]) -> set[str]:
    """Return the predefined macros, which name the compiler and its system and processor."""
    if not shutil.which(compiler[0]):
        return set()
    return set(run([*compiler, "-dM", "-E", "-x", "c++", "-"]).stdout.split())


def system_flags(macros: set[str]) -> list[str]:
    if "_WIN32" not in macros:
        return ["-fPIC", "-fvisibility=hidden"]
    # Static, since a user has none of the compiler's DLLs. There, gcc aligns the stack to only 16
    # bytes, and some of its builds spill wider vectors to it with moves that must be aligned.
    if "__clang__" in macros:
        return ["-static"]
    return ["-static", "-Wa,-muse-unaligned-vector-move"]


def commands(extra_flags: Sequence[str]) -> dict[str, list[str]]:
    """Return the compiler's command for each library that the target system can use."""
    compiler = words(os.environ.get("CXX") or "c++")
    macros = macros_of(compiler)
    shared = [*compiler, *CPU_FLAGS.split(), *system_flags(macros)]
    found = {
        name: [*shared, *flags.split(), *extra_flags, str(SOURCES / "cpu/library.cpp")]
        for name, flags in INSTRUCTION_SETS.items()
        if name == "portable" or "__x86_64__" in macros
    }
    if sys.platform == "linux":  # it serves beside Triton, which runs nowhere else
        nvcc = words(os.environ.get("NVCC") or "nvcc")
        found["cuda"] = [*nvcc, *CUDA_FLAGS.split(), str(SOURCES / "cuda/library.cu")]
    return found


def run_ninja(work: Path, command: list[str]) -> subprocess.CompletedProcess[str]:
    """Bring library.so in `work` up to date. On Windows ninja has no shell, so this needs none."""
    line = subprocess.list2cmdline(command) if ON_WINDOWS else shlex.join(command)
    with (work / "build.ninja").open("w", encoding="utf-8") as file:
        writer = ninja.Writer(file, width=10_000)  # type: ignore[arg-type]
        rule = f"{ninja.escape(line)} -MMD -MF $out.d -o $out"
        writer.rule("compile", rule, depfile="$out.d", deps="gcc")
        writer.build(["library.so"], "compile")
    return run([Path(ninja.BIN_DIR, "ninja"), "--quiet", "-C", work])


def build_one(target: Path, command: list[str]) -> bool:
    """Leave either `target`, or a log beside it that says why not."""
    work = SOURCES.parent / "build" / f"ninja-{zlib.crc32(bytes(target.resolve())):08x}"
    work.mkdir(parents=True, exist_ok=True)
    log, compiler = target.with_suffix(".log"), command[0]
    with FileLock(work / "lock"):
        result = run_ninja(work, command) if shutil.which(compiler) else None
        said = result.stdout + result.stderr if result else ""
        print(said, end="", file=sys.stderr)
        if result and result.returncode == 0:
            # A rename, since a process may have the old file loaded.
            Path(shutil.copy(work / "library.so", target.with_suffix(".partial"))).replace(target)
            log.unlink(missing_ok=True)
            return True
        target.unlink(missing_ok=True)
        missing = f"the compiler `{compiler}` was not found"
        log.write_text(f"`{compiler}` failed: {said[:1500]}" if result else missing, "utf-8")
        return result is None


def build(
    folder: Path, libraries: Sequence[str] = LIBRARIES, extra_flags: Sequence[str] = ()
) -> bool:
    """Put the libraries in `folder`. False means that a compiler is there and failed."""
    chosen = {name: line for name, line in commands(extra_flags).items() if name in libraries}
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as pool:
        targets = [folder / f"libpathnet_{name}.so" for name in chosen]
        return all(list(pool.map(build_one, targets, chosen.values())))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compile pathnet's native libraries.")
    parser.add_argument("--out", type=Path, default=SOURCES.parent / "kernels")
    parser.add_argument("--only", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--flags", default="", help="further flags for the C++ compiler")
    options = parser.parse_args()
    sys.exit(not build(options.out, options.only, words(options.flags)))
