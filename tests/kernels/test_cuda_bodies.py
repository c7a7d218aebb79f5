"""The CUDA kernels' bodies, run on the host with 32 real lanes."""

import ctypes
import subprocess
from pathlib import Path

import pytest
import torch

from pathnet.kernels import native, reference
from pathnet.kernels.contract import Weights
from tests.oracle import assert_equal, eager, integer_problem, problem, run


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    library = tmp_path_factory.mktemp("harness") / "harness.so"
    source = Path(__file__).with_name("warp_harness.cpp")
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-pthread"]
    subprocess.run(["c++", *flags, source, "-o", library], check=True)
    return ctypes.CDLL(str(library))


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (1, 75, 9, 1), (1, 5, 9, 40)], ids=str)
@pytest.mark.parametrize("accumulate", [False, True])
def test_norm_and_subgradient(harness, shape, accumulate):
    tensors, _ = integer_problem(*shape)
    layer, masses = ctypes.byref(native.layer(Weights(*tensors[1:]), 1)), torch.empty(shape[2])
    gradients = [torch.ones_like(tensor) for tensor in tensors[1:4]]
    harness.run_masses(layer, ctypes.c_void_p(masses.data_ptr()))
    harness.run_subgradient(layer, ctypes.byref(native.gradients([*gradients, None])), accumulate)
    _, norm, _, *expected, _ = run(eager, tensors, None, 0.25)
    assert_equal([masses.sum(), *gradients], [norm, *(g + accumulate for g in expected)])


@pytest.mark.parametrize("step", [0.003, 0.1, 2.0])
@pytest.mark.parametrize("order", [1, 2])
def test_prox(harness, step, order):
    tensors, _ = problem(1, 75, 12)
    tensors[3] *= torch.logspace(-1, 2, 12)
    ours, expected = (Weights(*(t.clone() for t in tensors[1:])) for _ in "ab")
    harness.run_prox(ctypes.byref(native.layer(ours, order)), ctypes.c_double(step))
    reference.prox_(expected, order, step)
    torch.testing.assert_close(ours, expected)
