"""What Windows and a Mac lack or refuse. tests/platforms has the native libraries' side."""

import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import pathnet
from csrc import build
from pathnet.cli.main import COMMANDS, main
from pathnet.io import tables
from tests.conftest import ROOT

TRAIN = ["train", "--width", "32", "--steps", "20"]


def test_no_source_uses_what_only_unix_has():
    unix = re.compile(r"\b(import (fcntl|resource|pwd|grp|termios)|os\.(sysconf|fork|uname))\b")
    sources = [
        path for name in ("pathnet", "kernels", "csrc") for path in (ROOT / name).rglob("*.py")
    ]
    assert [path for path in sources if unix.search(path.read_text("utf-8"))] == []


def test_no_file_is_renamed_while_it_is_open(tmp_path, monkeypatch):
    renamed, replace = [], Path.replace

    def refusing(source, target):
        assert str(source) not in {file.path for file in psutil.Process().open_files()}
        renamed.append(target.name)
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", refusing)
    assert main([*TRAIN, "--out", str(tmp_path / "run")]) == 0
    assert renamed == os.listdir(tmp_path) == ["run"]
    assert pathnet.load_layer(tmp_path / "run").in_features == 64


def test_reports_and_help_print_in_a_narrow_encoding(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main(TRAIN) == 0
    for command in COMMANDS:
        with pytest.raises(SystemExit, match="0"):
            main([command, "--help"])
    assert rb"\u03bb=0.1" in sys.stdout.buffer.getvalue()


def test_a_table_is_read_as_it_was_written_in_any_locale(tmp_path, monkeypatch):
    tables.write(tmp_path / "table.csv", [{"λ": 0.5}])
    monkeypatch.setattr(io, "text_encoding", lambda encoding, *_: encoding or "cp1252")
    assert tables.read(tmp_path / "table.csv") == [{"λ": 0.5}]


def test_a_compilers_path_keeps_its_backslashes(monkeypatch):
    monkeypatch.setattr(build, "ON_WINDOWS", True)
    line = r'"C:\Program Files\LLVM\bin\clang++.exe" -I..\new'
    assert build.words(line) == [r"C:\Program Files\LLVM\bin\clang++.exe", r"-I..\new"]


def test_a_failed_build_leaves_its_cause_and_no_old_library(tmp_path):
    (tmp_path / "libpathnet_portable.so").write_text("stale")
    assert not build.build(tmp_path, ["portable"], ["--no-such-flag"])
    assert os.listdir(tmp_path) == ["libpathnet_portable.log"]
    assert "no-such-flag" in (tmp_path / "libpathnet_portable.log").read_text("utf-8")


def test_a_clone_without_links_trains_on_a_device_like_mps(tmp_path):
    """Each needs a process of its own, so they share one."""
    for folder in ("pathnet", "kernels"):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True)
    (tmp_path / "pathnet/kernels").unlink(missing_ok=True)
    (tmp_path / "pathnet/kernels").write_text("../kernels")  # as git writes it then
    script = f"""
import pathnet, pathnet.kernels.native as native, tests.platforms.like_mps
assert native.__file__.startswith({str(tmp_path / "kernels")!r}) and pathnet.kernels.plan.Plan
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
