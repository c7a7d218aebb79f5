"""The command line."""

import re

import pytest

import pathnet
from pathnet.cli.main import main
from pathnet.kernels.cpu.backend import CpuKernels

SMALL = ["train", "--width", "200", "--steps", "600"]


def report(capsys):
    return dict(re.findall(r"^(\S.*?)  +(.*)$", capsys.readouterr().out, re.MULTILINE))


@pytest.mark.parametrize(
    "flags", [[], ["--no-shrink"], ["--drop-only"], ["--classes", "10"]], ids=str
)
def test_train_learns(capsys, flags):
    assert main(SMALL + flags) == 0
    lines = report(capsys)
    assert float(lines["test accuracy"].rstrip("%")) > 85
    assert lines["back end"] == "cpu"
    assert (lines["width"] == "200 of 200") == (flags == ["--no-shrink"]) or "--classes" in flags
    mode = {"--no-shrink": "full width", "--drop-only": "drop"}.get("".join(flags), "solver")
    assert lines["mode"].startswith(f"{mode}:")
    assert ("replaced all 200" in lines["neurons"]) == (mode == "solver")


def test_out_and_resume(tmp_path, capsys):
    path = str(tmp_path / "new folder" / "run.safetensors")
    assert main([*SMALL, "--out", path]) == 0
    first = report(capsys)
    assert first["width"] == f"{pathnet.load_layer(path).width} of 200"
    for flags in (["--out", path, "--resume"], ["--resume", path]):
        assert main(SMALL + flags) == 0
        assert report(capsys)["path norm"] == first["path norm"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "mnist", "--data-dir", "no such folder"], "train-images-idx3-ubyte"),
        (["--lam", "-1"], "λ is -1"),
        (["--width", "0"], "width is 0"),
        (["--resume"], "--out FILE"),
        (["--resume", "no such file"], "no checkpoint"),
    ],
)
def test_bad_input_gives_one_line(capsys, flags, message):
    assert main(["train", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_check_lists_every_backend(capsys):
    assert main(["check", "--require", "cpu"]) == 0
    assert list(report(capsys)) == ["reference", "cpu", "triton", "cuda"]


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_check_fails_on_a_mismatch(capsys, monkeypatch, factor):
    right = CpuKernels.path_norm
    monkeypatch.setattr(CpuKernels, "path_norm", lambda *arguments: right(*arguments) * factor)
    assert main(["check"]) == 1
    assert "MISMATCH" in capsys.readouterr().out
