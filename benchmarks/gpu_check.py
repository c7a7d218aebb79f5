"""All that needs a real GPU, in under ten minutes. Each stage leaves a log in the output folder.

With --device cpu it is a rehearsal: the Triton kernels run in the interpreter, the benchmarks are
small, and compute-sanitizer is left out.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

SECONDS = 570


def stages(device: str, out: Path) -> dict[str, tuple[list[str], int]]:
    """Each stage's command, and the seconds that it may take."""
    python, rehearsal = [sys.executable], device == "cpu"
    benchmark = ["--device", device, "--out", str(out), *["--quick"] * rehearsal]
    check = [*python, "-m", "pathnet", "check", "--require", "triton", *["cuda"] * (not rehearsal)]
    tests = [*python, "-m", "pytest", "-q", "-n", str(min(os.cpu_count() or 1, 12))]
    tests += ["tests/kernels/test_adam.py"] if rehearsal else ["-m", "gpu"]
    if rehearsal:
        check, tests = (["env", "TRITON_INTERPRET=1", *command] for command in (check, tests))
    # Without PyTorch's caching allocator, an access past a tensor's end is past an allocation's.
    sanitizer = [
        "env",
        "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
        "compute-sanitizer",
        "--error-exitcode",
        "1",
    ]
    return {
        "build": ([*python, "csrc/build.py"], 60),
        "check": (check, 120),
        "tests": (tests, 220),
        **({} if rehearsal else {"memcheck": ([*sanitizer, *check], 80)}),
        "step": ([*python, "-m", "benchmarks.step", *benchmark], 100),
        "layer": ([*python, "-m", "benchmarks.layer", *benchmark], 240),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--only", nargs="+", metavar="STAGE", help="run only these stages")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    planned = stages(options.device, options.out)
    if unknown := set(options.only or ()) - set(planned):
        parser.error(f"unknown stages {sorted(unknown)}; choose from {', '.join(planned)}")

    deadline, failed = time.monotonic() + SECONDS, False
    for name in options.only or planned:
        (command, allowed), start = planned[name], time.monotonic()
        limit = max(1, min(allowed, round(deadline - start)))
        path = options.out / f"{name}.txt"
        with path.open("w") as log:
            code = subprocess.call(["timeout", str(limit), *command], stdout=log, stderr=log)
        verdict = {0: "passed", 124: "RAN OUT OF TIME"}.get(code, "FAILED")
        print(f"{name:<9} {verdict} after {time.monotonic() - start:.0f} s: {path}", flush=True)
        failed |= code != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
