"""The examples and the benchmarks run, and give what they promise."""

import os
import re
import sys

import pytest

from benchmarks.measure import read_csv
from tests.test_packaging import ROOT, call


def test_the_training_example():
    output = call(sys.executable, ROOT / "examples/train.py").stdout
    assert float(re.search(r"test accuracy (\S+)%", output)[1]) > 88


@pytest.mark.full
@pytest.mark.parametrize("flags", [[], ["--fsdp"]], ids=str)
def test_the_distributed_example(flags):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    output = call(*torchrun, ROOT / "examples/distributed.py", *flags, env=environment).stdout
    assert float(re.search(r"loss (\S+)", output)[1]) < 0.15


@pytest.mark.parametrize(
    "name",
    [
        "layer",
        "sweep",
        *(pytest.param(n, marks=pytest.mark.full) for n in ("step", "training", "certificate")),
    ],
)
def test_a_benchmark_writes_its_results(name, tmp_path):
    call(sys.executable, "-m", f"benchmarks.{name}", "--quick", "--out", tmp_path, cwd=ROOT)
    rows = read_csv(tmp_path / f"{name}.csv")
    assert len(rows) >= 3
    assert all(row["hardware"] and float(row.get("error", 0)) < 1e-5 for row in rows)
