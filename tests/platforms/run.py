"""Build the CPU libraries for other systems and compilers, and check them with driver.cpp.

`python -m tests.platforms.run arm windows` installs the tools that those two need, with apt and
pip. It imports no PyTorch, so it can run while that is being installed.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from csrc.build import INSTRUCTION_SETS, SOURCES, build, words
from tests.platforms import bochs

ROOT = SOURCES.parent
EXPORTS = set(re.findall(r"PATHNET_EXPORT .*?(\w+)\(", (SOURCES / "cpu/library.cpp").read_text()))

ARM = "g++-aarch64-linux-gnu qemu-user"
QEMU = "qemu-aarch64 -L /usr/aarch64-linux-gnu"
WINDOWS = "g++-mingw-w64-x86-64-posix wine wine64"
# clang does not find the C++ library where Debian's MinGW keeps it.
MINGW_FILES = Path("/usr/lib/gcc/x86_64-w64-mingw32")
SYSTEM_DLLS = {"kernel32.dll", "msvcrt.dll"}


class Target(NamedTuple):
    packages: str
    compiler: str
    emulator: str = ""


TARGETS = {
    "gcc": Target("g++", "g++"),
    "avx512": Target(f"g++ {bochs.PACKAGES}", "g++"),
    "clang": Target("clang", "clang++"),
    "arm": Target(ARM, "aarch64-linux-gnu-g++", QEMU),
    "arm-clang": Target(f"{ARM} clang", "clang++ --target=aarch64-linux-gnu", QEMU),
    "windows": Target(WINDOWS, "x86_64-w64-mingw32-g++-posix", "wine"),
    "windows-clang": Target(
        f"{WINDOWS} clang",
        "clang++ --target=x86_64-w64-mingw32 -pthread -L{mingw} -B{mingw}"
        " -isystem {mingw}/include/c++ -isystem {mingw}/include/c++/x86_64-w64-mingw32",
        "wine",
    ),
    "macos": Target("lld llvm", "{python} -m ziglang c++ -target aarch64-macos.11.0"),
}


def output(*command, **environment):
    options = {"stdout": subprocess.PIPE, "text": True, "check": True}
    return subprocess.run(command, env=os.environ | environment, **options).stdout


def install(packages):
    states = ["dpkg-query", "--show", "--showformat=${db:Status-Status} ", *packages]
    if subprocess.run(states, capture_output=True).stdout.split() != [b"installed"] * len(packages):
        apt = [*["sudo"] * (os.geteuid() != 0), "env", "DEBIAN_FRONTEND=noninteractive", "apt-get"]
        output(*apt, "update")
        output(*apt, "install", "--yes", "--no-install-recommends", *packages)


def libraries(folder, compiler, *flags):
    """In the order of their instruction levels."""
    with mock.patch.dict(os.environ, CXX=compiler):
        assert build(folder, list(INSTRUCTION_SETS), ["-Werror", *flags])
    built = [path for name in INSTRUCTION_SETS for path in folder.glob(f"libpathnet_{name}.so")]
    assert built, f"there is no `{compiler}`"
    return built


def check_macos(folder, compiler):
    """It is compiled and linked, with Apple's libraries left for the loader, and not run."""
    output(sys.executable, "-m", "pip", "install", "ziglang")
    (compiled,), linked = libraries(folder, compiler, "-c"), folder / "libpathnet.dylib"
    system = ["-arch", "arm64", "-platform_version", "macos", "11.0", "11.0"]
    flags = ["-flavor", "darwin", "-dylib", *system, "-undefined", "dynamic_lookup"]
    output("lld", *flags, compiled, "-o", linked)
    defined = output("llvm-nm", "--extern-only", "--defined-only", linked)
    assert set(re.findall(r" _(pathnet_\w+)", defined)) == EXPORTS


def compile_driver(folder, compiler, *flags):
    source, driver = Path(__file__).with_name("driver.cpp"), folder / "driver.exe"
    output(*words(compiler), "-std=c++17", "-O1", "-pthread", *flags, source, "-o", driver)
    return driver


def check_avx512(folder, compiler):
    """On an emulated CPU, since a machine without AVX-512 would only compile this build."""
    with mock.patch.dict(os.environ, CXX=compiler):
        assert build(folder, ["avx512"], ["-Werror"])
    files = compile_driver(folder, compiler), folder / "libpathnet_avx512.so"
    level = list(INSTRUCTION_SETS).index("avx512")
    called = set(bochs.run(folder / "bochs", *files, str(level)).split())
    assert called >= EXPORTS, f"unchecked: {EXPORTS - called}"


def check(name):
    packages, compiler, emulator = TARGETS[name]
    install(packages.split())
    mingw = max(MINGW_FILES.glob("*-posix"), default=None)
    compiler = compiler.format(python=f"'{sys.executable}'", mingw=mingw)
    folder = ROOT / "build" / name
    if name == "macos":
        return check_macos(folder, compiler)
    if name == "avx512":
        return check_avx512(folder, compiler)
    built = libraries(folder, compiler)
    driver = compile_driver(folder, compiler, *(["-static"] if emulator == "wine" else []))
    wine = {"WINEPREFIX": str(ROOT / "build/wine"), "WINEDEBUG": "-all"}
    for level, library in enumerate(built):
        called = set(output(*emulator.split(), driver, library, str(level), **wine).split())
        assert called == EXPORTS or (level > 0 and not called), f"unchecked: {EXPORTS - called}"
        assert not re.search(rb"lib[gi]?omp", library.read_bytes()), "a second pool of threads"
        if emulator == "wine":
            headers = output("x86_64-w64-mingw32-objdump", "-p", library).lower()
            assert set(re.findall(r"dll name: (\S+)", headers)) == SYSTEM_DLLS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+", choices=[*TARGETS, "all"])
    names = parser.parse_args().targets
    for name in TARGETS if "all" in names else names:
        check(name)
        print(f"{name}: {'compiled' if name == 'macos' else 'passed'}")
