"""All that needs a real GPU, most valuable first, in calls of under ten minutes.

The first call gives correctness and the headline timings. Each call writes two files to the output
folder, a summary and an archive, and brings them up to date after each stage. A later call goes on
with the stages that have not passed on this source. A fresh machine has no record of those, so name
the stages there: the summary ends with the command.

With --device cpu it is a rehearsal on the simulated GPU, at small sizes and without the sanitizer
or torch.compile. Its timings mean nothing.
"""

import argparse
import io
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tarfile
import time
import zlib
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import torch

from pathnet.io import tables
from pathnet.io.files import write_atomically
from pathnet.kernels import backends
from pathnet.kernels.planning.tuned import hardware
from tests import simulated_gpu

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 560
SUMMARY, ARCHIVE = "gpu-check.txt", "gpu-check.tar.gz"
COLUMNS = ("n", "d", "m", "k", "dtype", "contender", "median_ms", "over_pathnet", "error")
LOG_LINES = 25


class Stage(NamedTuple):
    """Its commands run in the repository's root, and leave their results in its own folder."""

    commands: list[list[str]]
    seconds: float  # an allowance; it may also use what no other stage needs
    first: bool = False  # earlier stages leave it its seconds; any other waits for a call with room
    at_once: bool = False  # for commands that time nothing


def is_rehearsal(device: str) -> bool:
    return device == "cpu" or bool(simulated_gpu.GPUS)


def stages(device: str, work: Path) -> dict[str, Stage]:
    rehearsal, python = is_rehearsal(device), [sys.executable, "-m"]
    if rehearsal:  # the simulated GPU cannot run Inductor's kernels
        python = ["env", "TORCHDYNAMO_DISABLE=1", *python, "tests.simulated_gpu", "-m"]
    check = [*python, "pathnet", "check", "--require", "triton", "cuda"]
    all_tests = ["env", "OMP_NUM_THREADS=1", *python, "pytest", "-q", "-m", "gpu and not full"]
    all_tests += ["-n", str(min(os.cpu_count() or 1, 12))]
    main_tests = [*all_tests, "tests/kernels/test_gpu.py"]
    train = [*python, "pathnet", "train", "--device", "cuda", "--drop-only"]
    if rehearsal:
        all_tests += ["tests/kernels/test_steps.py", "-k", "match"]
        train += ["--width", "200", "--steps", "200"]
    # Without PyTorch's caching allocator, an access past a tensor's end is past an allocation's.
    memcheck = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer"]
    memcheck += ["--error-exitcode=1", *check]

    def benchmark(name: str, stage: str, *flags: str) -> list[str]:
        options = ["--device", "cuda", "--out", str(work / stage), *flags]
        return [*python, f"benchmarks.{name}", *options, *(["--quick"] if rehearsal else [])]

    tune = [*python, "pathnet", "tune", "--device", "cuda", "--modes", "penalised", "--seconds"]
    tune += ["1", "--width", "64", "--in-features", "16"] if rehearsal else ["10"]
    batches, dtypes = ["100"] if rehearsal else ["100", "8192"], ["float32", "bfloat16"]
    tunes = [[*tune, "--batch", batch, "--dtype", dtype] for batch in batches for dtype in dtypes]
    return {
        "build": Stage([[sys.executable, "csrc/build.py"]], 60, first=True),
        # These also fill Triton's cache, on many cores, for the timed stages.
        "check": Stage([check, main_tests], 200, first=True, at_once=True),
        "step": Stage([benchmark("step", "step")], 110, first=True),
        "headline": Stage([benchmark("layer", "headline", "--headline")], 120, first=True),
        "train": Stage([train], 50, first=True),
        "tests": Stage([all_tests], 400),
        "tune": Stage([*tunes, benchmark("layer", "tune", "--headline")], 400),
        **({} if rehearsal else {"memcheck": Stage([memcheck], 300)}),
        "layer": Stage([benchmark("layer", "layer")], 400),
    }


def source_checksum() -> str:
    checksum = 0
    for folder in ("csrc", "kernels", "pathnet", "benchmarks", "tests"):
        for path in sorted((ROOT / folder).rglob("*")):
            if path.suffix in (".py", ".h", ".cpp", ".cu"):
                checksum = zlib.crc32(path.read_bytes(), checksum)
    return f"{checksum:08x}"


def describe(device: torch.device) -> str:
    """All that a verdict holds for."""
    backends.try_load("triton")
    rehearsal = "A REHEARSAL on the simulated GPU, whose timings mean nothing"
    machine = rehearsal if is_rehearsal(device.type) else hardware(device)
    return (
        f"{machine}; torch {torch.__version__}, Triton {backends.triton_version()}, "
        f"Python {platform.python_version()}; source {source_checksum()}"
    )


def _end_group(process: subprocess.Popen[bytes]) -> None:
    """Workers and compilers go too, or they would disturb the next stage's timings."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_stage(stage: Stage, folder: Path, seconds: float) -> str:
    """Returns the verdict. Each stage has a tuning cache of its own, which starts empty."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    own = {"PATHNET_CACHE": str(folder), "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}
    if inherited := os.environ.get("PYTHONPATH"):
        own["PYTHONPATH"] += os.pathsep + inherited
    deadline, processes = time.monotonic() + seconds, []
    with ExitStack() as stack:
        try:
            for number, command in enumerate(stage.commands, 1):
                log = stack.enter_context((folder / f"{number}.log").open("wb"))
                process = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=os.environ | own,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
                stack.callback(_end_group, process)
                processes.append(process)
                if not stage.at_once:
                    process.wait(deadline - time.monotonic())
            codes = [process.wait(deadline - time.monotonic()) for process in processes]
        except subprocess.TimeoutExpired:
            return "RAN OUT OF TIME"
    return "FAILED" if any(codes) else "passed"


class Record:
    """The stages' verdicts and files in `work`, and their summary and archive in `out`."""

    def __init__(self, machine: str, names: Sequence[str], work: Path, out: Path) -> None:
        self.machine, self.names, self.work, self.out = machine, names, work, out
        self._file = work / "verdicts.json"
        earlier = json.loads(self._file.read_bytes()) if self._file.exists() else {}
        self.verdicts: dict[str, tuple[str, float]] = earlier.get(machine, {})
        for folder in (work, out):
            folder.mkdir(parents=True, exist_ok=True)

    def open_stages(self) -> list[str]:
        """One that has failed goes last, so that it cannot starve the others."""
        failed = [n for n in self.names if n in self.verdicts and self.verdicts[n][0] != "passed"]
        return [name for name in self.names if name not in self.verdicts] + failed

    def add(self, name: str, verdict: str, seconds: float) -> None:
        self.verdicts[name] = verdict, seconds
        write_atomically(self._file, json.dumps({self.machine: self.verdicts}).encode())
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w:gz") as tar:
            for stage in self.verdicts:
                tar.add(self.work / stage, f"gpu-check/{stage}")
        write_atomically(self.out / ARCHIVE, archive.getvalue())
        write_atomically(self.out / SUMMARY, self.summary().encode())

    def summary(self) -> str:
        """It ends with what matters most, for a reader who sees only the end."""
        lines = []
        for name, (verdict, _) in self.verdicts.items():
            if details := _details(self.work / name, verdict == "passed"):
                lines += [f"== {name}", *details, ""]
        lines.append(self.machine)
        for name in self.names:
            verdict, seconds = self.verdicts.get(name, ("not run", None))
            lines.append(f"{name:<9} {verdict}" + ("" if seconds is None else f", {seconds:.0f} s"))
        if left := self.open_stages():
            lines.append(f'Next: make gpu-check STAGES="{" ".join(left)}"')
        return "\n".join(lines) + "\n"


def _details(folder: Path, passed: bool) -> list[str]:
    """A stage's timings if it has passed and has some, or else the ends of its logs."""
    lines = []
    for path in sorted(folder.glob("*.csv")) if passed else ():
        rows = [tables.rounded(row, 6) for row in tables.read(path)]
        names = [name for name in COLUMNS if name in rows[0]]
        cells = [names, *([row[name] for name in names] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines += [path.name, *("  ".join(map(str.rjust, row, widths)) for row in cells)]
    for path in () if lines else sorted(folder.glob("*.log")):
        # A progress bar redraws its line after each carriage return.
        said = path.read_bytes().decode(errors="replace").split("\n")
        lines += [line.rpartition("\r")[2][:200] for line in said if line.strip()][-LOG_LINES:]
    return lines


def run_stages(planned: dict[str, Stage], names: list[str], record: Record, seconds: float) -> bool:
    """Returns whether all that ran have passed."""
    deadline, passed = time.monotonic() + seconds, True
    for index, name in enumerate(names):
        stage, start = planned[name], time.monotonic()
        if (left := deadline - start) <= (0 if stage.first else stage.seconds):
            print(f"{name:<9} is left for the next call", flush=True)
            continue
        reserved = sum(planned[n].seconds for n in names[index + 1 :] if planned[n].first)
        allowed = min(left, max(stage.seconds, left - reserved))
        verdict = run_stage(stage, record.work / name, allowed)
        record.add(name, verdict, time.monotonic() - start)
        print(f"{name:<9} {verdict}", flush=True)
        passed &= verdict == "passed"
    return passed


def main(arguments: Sequence[str] | None = None) -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--only", nargs="*", default=[], metavar="STAGE", help="run only these")
    options = parser.parse_args(arguments)
    work = ROOT / "build" / f"gpu-check-{options.device}"
    planned = stages(options.device, work)
    if unknown := [name for name in options.only if name not in planned]:
        parser.error(f"unknown stages {unknown}; choose from {', '.join(planned)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --device cpu rehearses without one")
    try:
        record = Record(describe(torch.device(options.device)), list(planned), work, options.out)
    except OSError as error:
        parser.error(f"the results have no folder: {error}")
    # The build is incremental, and a fresh copy of the source has no libraries.
    names = list(dict.fromkeys(["build", *(options.only or record.open_stages())]))
    passed = run_stages(planned, names, record, SECONDS - (time.monotonic() - start))
    print(f"\n{record.summary()}The results are in {options.out / SUMMARY} and {ARCHIVE}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
