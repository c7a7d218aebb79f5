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


def test_the_pruning_example(tmp_path):
    flags = "--data", "digits", "--steps", "1000", "--out", tmp_path
    output = call(sys.executable, ROOT / "examples/prune.py", *flags).stdout
    assert [float(found) > 88 for found in re.findall(r"accuracy (\S+)%", output)] == [True, True]
    assert float(re.search(r"a logit (\S+)", output)[1]) <= 0.1
    assert (tmp_path / "pruned.onnx").stat().st_size < (tmp_path / "wide.onnx").stat().st_size / 2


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
        *(
            pytest.param(n, marks=pytest.mark.full)
            for n in ("step", "training", "certificate", "estimators")
        ),
    ],
)
def test_a_benchmark_writes_its_results(name, tmp_path):
    call(sys.executable, "-m", f"benchmarks.{name}", "--quick", "--out", tmp_path, cwd=ROOT)
    rows = read_csv(tmp_path / f"{name}.csv")
    assert len(rows) >= 3
    assert all(row["hardware"] and float(row.get("error", 0)) < 1e-5 for row in rows)
