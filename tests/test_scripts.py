"""The examples and the benchmarks run, and give what they promise."""

import os
import re
import runpy
import sys

import pytest
import torch

from benchmarks import layer, measure
from pathnet.io import tables
from pathnet.kernels.cpu.route import CpuRoute
from tests.test_packaging import ROOT, call


@pytest.mark.slow
def test_the_training_example(capsys):
    runpy.run_path(str(ROOT / "examples/train.py"))
    output = capsys.readouterr().out
    assert output.endswith(("on the cpu back end\n", "on the triton back end\n"))
    assert float(re.search(r"test accuracy (\S+)%", output)[1]) > 88


@pytest.mark.full
def test_the_scaling_example(tmp_path):
    output = call(sys.executable, ROOT / "examples/scaling.py", tmp_path / "plot.png").stdout
    lazy, rich = map(float, re.findall(r"moved (\S+)", output))
    assert rich > 3 * lazy
    assert (tmp_path / "plot.png").exists()


@pytest.mark.full
def test_the_autoencoder_example():
    output = call(
        sys.executable, ROOT / "examples/sparse_autoencoder.py", "--data", "digits"
    ).stdout
    ours, theirs = map(float, re.findall(r"(\S+)% of the test", output))
    assert ours == pytest.approx(theirs, abs=1)


@pytest.mark.full
def test_the_deep_ritz_example(tmp_path):
    flags = "--width", "300", "--out", tmp_path / "plot.png"
    output = call(sys.executable, ROOT / "examples/deep_ritz.py", *flags).stdout
    assert [float(error) < 2 for error in re.findall(r"error (\S+)%", output)] == [True, True]
    assert (tmp_path / "plot.png").exists()


@pytest.mark.full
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
        "sweep",
        *(
            pytest.param(n, marks=pytest.mark.full)
            for n in (
                "layer",
                "host",
                "counts",
                "derivatives",
                "outputs",
                "reliability",
                "research",
                "sharding",
                "solver",
                "step",
                "training",
                "certificate",
                "codes",
                "estimators",
            )
        ),
    ],
)
@pytest.mark.slow
def test_a_benchmark_writes_its_results(name, tmp_path):
    call(sys.executable, "-m", f"benchmarks.{name}", "--quick", "--out", tmp_path, cwd=ROOT)
    rows = tables.read(tmp_path / f"{name}.csv")
    assert len(rows) >= 3
    assert all(row["hardware"] for row in rows)
    if name in ("layer", "sweep", "step"):
        assert all(float(row["error"]) < 1e-5 for row in rows)


@pytest.mark.parametrize("spoiled", range(3))
def test_a_wrong_gradient_stops_a_benchmark_before_any_timing(spoiled, monkeypatch):
    right = CpuRoute.backward

    def wrong(route, *arguments):
        right(route, *arguments)
        arguments[-1].gradients[spoiled].view(-1)[-1] += 1e-2

    monkeypatch.setattr(CpuRoute, "backward", wrong)
    monkeypatch.setattr(measure, "race", lambda *_: pytest.fail("it was timed"))
    with pytest.raises(SystemExit, match=r"pathnet at Case\(n=40.* does not match float64"):
        next(layer.run_case(layer.Case(40, 20, 70, 2), torch.device("cpu"), 0))
