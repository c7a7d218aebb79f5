"""What Windows lacks or refuses."""

import io
import os
import re
import sys
from pathlib import Path

import psutil
import pytest

import pathnet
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
