"""All that needs a real GPU, most valuable first, in calls of under ten minutes.

Each stage leaves its log and results in the output folder as it ends. A later call goes on with the
stages that have not passed; with a changed source tree it starts again. With --device cpu it is a
rehearsal: Triton runs in the interpreter, the benchmarks are small, and there is no sanitizer.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import zlib
from pathlib import Path
from typing import NamedTuple

from pathnet.io.files import write_atomically

ROOT = Path(__file__).parents[1]
SECONDS = 570


class Stage(NamedTuple):
    command: list[str]
    seconds: int  # it starts only if this many are left


def stages(device: str, out: Path) -> dict[str, Stage]:
    python, rehearsal = [sys.executable, "-m"], device == "cpu"
    interpreted = ["env", "TRITON_INTERPRET=1"] * rehearsal
    check = [
        *interpreted,
        *python,
        "pathnet",
        "check",
        "--require",
        "triton",
        *["cuda"] * (not rehearsal),
    ]
    tests = [*interpreted, *python, "pytest", "-q", "-n", str(min(os.cpu_count() or 1, 12))]
    tests += ["tests/kernels/test_steps.py", "-k", "match"] if rehearsal else ["-m", "gpu"]
    # Without PyTorch's caching allocator, an access past a tensor's end is past an allocation's.
    sanitizer = [
        "env",
        "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
        "compute-sanitizer",
        "--error-exitcode=1",
    ]
    tune = ["env", f"PATHNET_CACHE={out}", *python, "pathnet", "tune", "--device", device]
    tune += ["--width", "256"] * rehearsal

    def benchmark(name: str, *flags: str, folder: Path = out) -> list[str]:
        options = ["--device", device, "--out", str(folder), *["--quick"] * rehearsal, *flags]
        return ["env", f"PATHNET_CACHE={folder}/untuned", *python, f"benchmarks.{name}", *options]

    tuned = benchmark("layer", "--headline", folder=out / "tuned")
    return {
        "check": Stage(check, 150),
        "step": Stage(benchmark("step"), 110),
        "headline": Stage(benchmark("layer", "--headline", folder=out / "headline"), 120),
        "tune": Stage(tune, 70),
        "tune-large": Stage([*tune, "--batch", "512" if rehearsal else "8192"], 70),
        "tune-bfloat16": Stage(
            [*tune, "--batch", "512" if rehearsal else "8192", "--dtype", "bfloat16"], 70
        ),
        "headline-tuned": Stage(["env", f"PATHNET_CACHE={out}", *tuned[2:]], 120),
        "tests": Stage(tests, 400),
        **({} if rehearsal else {"memcheck": Stage([*sanitizer, *check], 200)}),
        "layer": Stage(benchmark("layer"), 400),
    }


def source_checksum() -> int:
    checksum = 0
    for folder in ("csrc", "kernels", "pathnet", "benchmarks", "tests"):
        for path in sorted((ROOT / folder).rglob("*")):
            if path.suffix in (".py", ".h", ".cpp", ".cu"):
                checksum = zlib.crc32(path.read_bytes(), checksum)
    return checksum


def run_stages(planned: dict[str, Stage], names: list[str], out: Path, seconds: float) -> bool:
    """Returns whether none failed. Those named in `names` run even if they have passed."""
    record, deadline = out / "stages.json", time.monotonic() + seconds
    state = json.loads(record.read_text()) if record.exists() else {}
    source = source_checksum()
    verdicts: dict[str, str] = state["verdicts"] if state.get("source") == source else {}
    # A stage that has failed on this very source goes last, so that it cannot starve the others.
    open_stages = sorted(
        (n for n in planned if verdicts.get(n) != "passed"), key=verdicts.__contains__
    )
    for name in names or open_stages:
        (command, allowed), start = planned[name], time.monotonic()
        if allowed > deadline - start:
            print(f"{name:<15} is left for the next call", flush=True)
            continue
        path = out / f"{name}.txt"
        with path.open("w") as log:
            code = subprocess.call(["timeout", str(allowed), *command], stdout=log, stderr=log)
        verdicts[name] = {0: "passed", 124: "RAN OUT OF TIME"}.get(code, "FAILED")
        write_atomically(record, json.dumps({"source": source, "verdicts": verdicts}).encode())
        print(
            f"{name:<15} {verdicts[name]} after {time.monotonic() - start:.0f} s: {path}",
            flush=True,
        )
    return set(verdicts.values()) <= {"passed"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--only", nargs="+", default=[], metavar="STAGE", help="run only these")
    options, start = parser.parse_args(), time.monotonic()
    options.out.mkdir(parents=True, exist_ok=True)
    planned = stages(options.device, options.out)
    if unknown := set(options.only) - {"build", *planned}:
        parser.error(f"unknown stages {sorted(unknown)}; choose from build, {', '.join(planned)}")
    with (options.out / "build.txt").open("w") as log:  # incremental, so every call does it
        if subprocess.call([sys.executable, ROOT / "csrc/build.py"], stdout=log, stderr=log):
            print(f"build FAILED: {log.name}")
            return 1
    names = [name for name in options.only if name != "build"]
    if options.only and not names:
        return 0
    return int(not run_stages(planned, names, options.out, SECONDS - (time.monotonic() - start)))


if __name__ == "__main__":
    sys.exit(main())
