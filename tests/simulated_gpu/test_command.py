"""`python -m tests.simulated_gpu`, from a process that has no simulated GPU."""

import signal
import subprocess
import sys

import pytest

from tests.conftest import ROOT

pytest.importorskip("triton")


def in_a_new_process(program, *flags):
    command = [sys.executable, "-m", "tests.simulated_gpu", *flags, "-c", program]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
def test_two_gpus_of_the_chosen_architecture_whose_memory_the_host_cannot_read():
    program = """if True:
        import ctypes, torch
        print([torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())])
        x = torch.ones(1, device="cuda:1")
        print(x.item(), flush=True)
        print(ctypes.c_float.from_address(x.data_ptr()).value)
    """
    ended = in_a_new_process(program, "--arch", "86")
    assert ended.stdout.splitlines() == ["[(8, 6), (8, 6)]", "1.0"]
    assert ended.returncode == -signal.SIGSEGV


def test_an_unknown_architecture_is_refused():
    assert "--arch must be one of" in in_a_new_process("pass", "--arch", "91").stderr
