"""`make gpu-check`, with quick stand-ins for its stages."""

import os
import subprocess
import tarfile

import psutil
import pytest

from benchmarks import gpu_check
from benchmarks.gpu_check import ARCHIVE, SUMMARY, Record, Stage
from tests.conftest import ROOT

TIMINGS = r"printf 'n,contender,median_ms,cpu\n100,pathnet,0.125,0.1\n' > $PATHNET_CACHE/step.csv"


def stage(*scripts, seconds=1, **options):
    return Stage([["sh", "-c", script] for script in scripts], seconds, **options)


@pytest.fixture
def call(tmp_path, monkeypatch):
    """Runs the command in a root of its own. Gives its status, what ran, and its folder."""
    planned = {
        "build": stage("true"),
        "check": stage("echo all is well"),
        "step": stage(TIMINGS),
        "long": stage("true", seconds=10**6),
    }
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    monkeypatch.setattr(gpu_check, "stages", lambda *_: planned)
    monkeypatch.setattr(gpu_check, "describe", lambda _: call.machine)
    real = gpu_check.run_stage

    def call(out, *only):
        ran = []
        monkeypatch.setattr(gpu_check, "run_stage", lambda *a: ran.append(a[1].name) or real(*a))
        code = gpu_check.main(["--device", "cpu", "--out", str(tmp_path / out), "--only", *only])
        return code, ran, tmp_path / out

    call.planned, call.machine = planned, "a GPU"
    return call


def test_a_call_leaves_one_summary_and_one_archive(call):
    code, ran, out = call("out")
    assert (code, ran) == (0, ["build", "check", "step"])
    assert sorted(os.listdir(out)) == [ARCHIVE, SUMMARY]
    with tarfile.open(out / ARCHIVE) as archive:
        assert archive.extractfile("gpu-check/check/1.log").read() == b"all is well\n"
        assert "gpu-check/step/step.csv" in archive.getnames()
    lines = [" ".join(line.split()) for line in (out / SUMMARY).read_text().splitlines()]
    assert {"a GPU", "all is well", "100 pathnet 0.125", "long not run"} <= set(lines)
    assert lines[-1] == 'Next: make gpu-check STAGES="long"'


def test_a_later_call_goes_on_although_its_folder_is_empty(call):
    call.planned["check"] = stage("echo the cause; exit 1", "true")
    code, _, out = call("first")
    assert code == 1
    assert "the cause" in (out / SUMMARY).read_text()
    call.planned.update(check=stage("true"), long=stage("true"))
    code, ran, out = call("second")
    assert (code, ran) == (0, ["build", "long", "check"])
    assert "0.125" in (out / SUMMARY).read_text()
    assert "Next" not in (out / SUMMARY).read_text()
    call.machine = "another GPU, or another source"
    assert call("third")[1] == list(call.planned)


def test_stages_are_chosen_by_name(call, capsys):
    assert call("out", "step")[1] == call("out", "step", "build")[1] == ["build", "step"]
    with pytest.raises(SystemExit):
        call("out", "setp")
    assert "choose from build, check, step, long" in capsys.readouterr().err


def test_an_output_folder_that_cannot_be_made_is_refused_at_once(call, tmp_path, capsys):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit):
        call("file")
    assert "the results have no folder" in capsys.readouterr().err


def test_a_stage_that_hangs_ends_with_its_workers_and_leaves_the_headline_its_time(tmp_path):
    planned = {
        "hangs": stage("sleep 60 & echo $!; wait", seconds=0.5),
        "headline": stage("true", seconds=29, first=True),
    }
    record = Record("a GPU", list(planned), tmp_path / "work", tmp_path / "out")
    assert not gpu_check.run_stages(planned, list(planned), record, 29.4)
    assert [verdict for verdict, _ in record.verdicts.values()] == ["RAN OUT OF TIME", "passed"]
    worker = int((tmp_path / "work/hangs/1.log").read_text())
    assert not psutil.pid_exists(worker) or psutil.Process(worker).status() == psutil.STATUS_ZOMBIE


def test_commands_that_time_nothing_run_at_once(tmp_path):
    waits = "until [ -e $PATHNET_CACHE/flag ]; do sleep 0.01; done"
    both = stage(waits, "touch $PATHNET_CACHE/flag", at_once=True)
    assert gpu_check.run_stage(both, tmp_path / "stage", 30) == "passed"


def test_correctness_and_the_headline_fit_the_first_call_and_each_other_stage_a_later_one(tmp_path):
    planned = gpu_check.stages("cuda", tmp_path)
    first = {name: each.seconds for name, each in planned.items() if each.first}
    assert list(first) == list(planned)[:5] == ["build", "check", "step", "headline", "train"]
    longest = max(each.seconds for each in planned.values())
    assert max(sum(first.values()), first["build"] + longest) < gpu_check.SECONDS < 570


@pytest.mark.parametrize("out", [None, "", "/a folder/it's $HOME", "-x"])
def test_make_passes_any_out_from_the_environment_whole(out):
    environment = {"PATH": os.environ["PATH"], **({} if out is None else {"OUT": out})}
    command = ["make", "-s", "gpu-check", r"PYTHON=printf '%s\n'", "STAGES=tests tune"]
    printed = subprocess.check_output(command, cwd=ROOT, env=environment, text=True).splitlines()
    assert printed[-4:] == [f"--out={out or 'results'}", "--only", "tests", "tune"]
