"""Compiling the stand-in for CUDA, and pathnet's CUDA library to run on it."""

import hashlib
import importlib.util
import re
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCES = Path(__file__).resolve().with_name("cuda")
RUNTIME, DRIVER = "libcudart.so.13", "libcuda.so.1"
NEEDS = "the simulated GPU needs Linux, Triton, and a PyTorch that was built for CUDA 13"


def _folder_of(package):
    if (found := importlib.util.find_spec(package)) is None:
        raise SystemExit(NEEDS)
    return Path(next(iter(found.submodule_search_locations)))


def _built(name, sources, build):
    """The folder that `build(folder)` has filled from these very sources."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [Path(__file__), *sources]))
    folder = ROOT / "build/simulated-gpu" / f"{name}-{digest.hexdigest()[:16]}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            work = Path(scratch, "work")
            work.mkdir()
            build(work)
            with suppress(OSError):  # another process was quicker
                work.rename(folder)
    return folder


def _run(folder, *command):
    return subprocess.check_output(command, cwd=folder, text=True)


def runtime():
    """The folder with the stand-ins for CUDA's runtime and driver."""
    toolkit = _folder_of("nvidia") / "cu13"
    if not (toolkit / "lib" / RUNTIME).exists():
        raise SystemExit(NEEDS)

    def build(folder):
        exported = _run(folder, "nm", "-D", "--defined-only", toolkit / "lib" / RUNTIME)
        names = re.findall(r" T (\w+)", exported)
        names += re.findall(r"\bcu[A-Z]\w+", (toolkit / "include/cuda.h").read_text())
        stub = '__attribute__((weak)) int {0}() {{ return simulated_unknown_call("{0}"); }}'
        lines = ["int simulated_unknown_call(const char*);", *map(stub.format, sorted(set(names)))]
        (folder / "unknown.c").write_text("\n".join(lines))
        (folder / "versions").write_text(f"{RUNTIME} {{ global: cuda*; __cuda*; }};")
        # PyTorch's copy of CUDA's headers lacks the folder crt/, which Triton's has.
        headers = toolkit / "include", _folder_of("triton") / "backends/nvidia/include"
        flags = ["-std=c++17", "-O1", "-Wall", *(f"-isystem{path}" for path in headers)]
        shared = ["c++", "-shared", "-fPIC"]
        _run(folder, "cc", "-c", "-fPIC", "unknown.c")
        linking = ["-Wl,--version-script=versions", f"-Wl,-soname,{RUNTIME}", "-o", RUNTIME]
        _run(folder, *shared, *flags, SOURCES / "library.cpp", "unknown.o", *linking)
        # The driver's functions are in the same library, so this one only leads there.
        linking = ["-Wl,--no-as-needed", RUNTIME, f"-Wl,-soname,{DRIVER}", "-o", DRIVER]
        _run(folder, *shared, *linking)

    return _built("runtime", [*sorted(SOURCES.iterdir()), toolkit / "include/cuda.h"], build)


def cuda_library(architecture):
    """The folder with libpathnet_cuda.so and its kernels' library.ptx.

    The released library has CUDA's runtime linked in. This one calls whichever is loaded.
    """
    csrc = ROOT / "csrc"

    def build(folder):
        flags = ["-std=c++17", "-O3", "-shared", "-cudart=none", "-Xcompiler=-fPIC", "--keep"]
        target = f"-gencode=arch=compute_{architecture},code=compute_{architecture}"
        _run(folder, "nvcc", *flags, target, csrc / "cuda/library.cu", "-o", "libpathnet_cuda.so")

    sources = [csrc / "abi.h", *sorted([*csrc.glob("cuda/*"), *csrc.glob("neuron/*")])]
    return _built(f"cuda-sm{architecture}", sources, build)
