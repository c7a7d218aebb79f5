"""A back end that cannot run says why, PyTorch takes its place, and `pathnet check` says so."""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

import pathnet
from pathnet.cli import check
from pathnet.cli.main import main
from pathnet.kernels import backends
from tests import simulated_gpu as sim
from tests.oracle import assert_matches_eager, layer_of, problem

simulated = pytest.mark.simulated


@pytest.fixture(autouse=True)
def loading_afresh():
    caches = backends.try_load, backends.select, backends.warn_once
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def checked(*flags):
    """The status of `pathnet check`, with only one case."""
    with mock.patch.multiple(check, SMALL=check.SMALL[:1], TF32=[], MANY_BLOCKS=[]):
        return main(["check", *flags])


def assert_falls_back(reason, capsys):
    with pytest.warns(RuntimeWarning, match=reason) as said:  # noqa: PT031
        for dtype in backends.KERNEL_DTYPES:
            tensors, grad_y = problem(9, 5, 20, dtype=dtype, device="cuda")
            with sim.counting() as counts:
                assert_matches_eager(tensors, grad_y)
            assert all(name.startswith("aten::") for name in counts.names)
    assert len(said) == 1
    with pytest.raises(RuntimeError, match=reason), pathnet.use_backend("triton"):
        layer_of(tensors)(tensors[0])
    assert checked() == 0
    printed = capsys.readouterr().out
    assert re.findall(r"^(\w+) +unavailable", printed, re.MULTILINE) == ["triton", "cuda"]
    assert printed.splitlines()[-1].startswith("Nothing ran on the GPU (Simulated sm_")
    assert checked("--require", "triton") == 1


@simulated
def test_rocm_is_told_the_truth(monkeypatch, capsys):
    torch.cuda.init()
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert_falls_back("ROCm", capsys)


@simulated
@pytest.mark.parametrize("error", [AttributeError, ImportError, TypeError, OSError])
def test_a_triton_that_cannot_load_the_kernels(monkeypatch, capsys, error):
    class Broken:
        def __getattr__(self, name):
            raise error("a renamed knob")

    monkeypatch.setitem(sys.modules, "pathnet.kernels.triton.backend", Broken())
    assert_falls_back("do not load with this one", capsys)


@simulated
def test_an_old_gpu_runs_plain_pytorch(capsys):
    with sim.using(75) as device:
        assert_falls_back(f"compute capability 8.0 or more, and {device} has 7.5", capsys)


@simulated
@pytest.mark.filterwarnings("ignore:pathnet runs on plain PyTorch")
@pytest.mark.parametrize(("architecture", "expected"), [(75, torch.float32), (90, torch.bfloat16)])
def test_a_step_under_autocast_takes_bfloat16_only_where_the_gpu_has_it(architecture, expected):
    def first_moments(device, dtype):
        tensors, target = problem(20, 8, 30, device=device)
        optimizer = pathnet.FusedAdam(layer_of(tensors), penalty=0.01)
        with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
            optimizer.train_step(tensors[0], target)
        return [state["exp_avg"] for state in optimizer.state.values()]

    with sim.using(architecture) as device:
        found, same = first_moments(device, torch.float16), first_moments(device, expected)
    torch.testing.assert_close(found, same, rtol=0, atol=0)


@simulated
@pytest.mark.slow
def test_without_a_c_compiler_the_layer_warns_and_is_right(tmp_path):
    """Triton compiles its launcher at run time, unless its cache has one."""
    program = """if True:
        from tests.oracle import assert_matches_eager, problem
        assert_matches_eager(*problem(100, 784, 10_000, device="cuda"))
    """
    environment = {**os.environ, "TRITON_CACHE_DIR": str(tmp_path), "PATH": ""}
    environment.pop("CC", None)
    ended = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True
    )
    assert "pathnet runs on plain PyTorch" in ended.stderr
    assert "Failed to find C compiler" in ended.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_check_says_that_there_was_no_gpu(capsys):
    assert checked() == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("Nothing ran on a GPU")


@simulated
def test_the_check_says_that_the_gpu_kernels_failed(capsys, unchecked_kernels):
    with sim.wrong("weight_backward_kernel"):
        assert checked() == 1
    printed = capsys.readouterr().out
    assert "FAILED: the mask route's kernels gave a wrong result" in printed
    assert printed.splitlines()[-1].startswith("The GPU kernels FAILED")


@pytest.mark.gpu
@pytest.mark.slow
def test_the_check_passes_on_a_gpu(capsys):
    assert main(["check", "--require", "triton", "cuda"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("The GPU kernels passed on")
