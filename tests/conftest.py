import dataclasses
import gc
import os
import signal
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import hypothesis
import pytest
import torch

import pathnet
from pathnet.kernels import backends
from pathnet.kernels.cpu import backend as cpu
from pathnet.kernels.planning import first_use, plan, tuned
from tests import builds, simulated_gpu
from tests.builds import LANES

ROOT = Path(__file__).parents[1]
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
SIMULATED = bool(simulated_gpu.GPUS)
FULL_IF_SIMULATED = [pytest.mark.full] if SIMULATED else []
"""For a test that is quick on a real GPU, and takes the simulated one too long for CI."""

hypothesis.settings.register_profile("pathnet", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("pathnet")

# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


class Place(NamedTuple):
    backend: str
    device: str


# Triton reads its switch at import, so the interpreter gets a pytest process of its own.
PLACES = (
    [pytest.param(Place("triton", "cpu"), id="interpreter")]
    if INTERPRETING
    else [
        pytest.param(Place("reference", "cpu"), id="reference"),
        pytest.param(Place("cpu", "cpu"), id="cpu"),
        pytest.param(Place("triton", "cuda"), id="triton", marks=pytest.mark.gpu),
        pytest.param(Place("cuda", "cuda"), id="cuda", marks=[pytest.mark.gpu, *FULL_IF_SIMULATED]),
    ]
)


def pytest_report_header():
    if not torch.cuda.is_available():
        return "no GPU: `python -m tests.simulated_gpu -m pytest` runs the tests that need one"


def _runs_here(item):
    """The simulated GPU, like the interpreter, gets a pytest process of its own."""
    if item.get_closest_marker("simulated"):
        return SIMULATED
    return not item.get_closest_marker("gpu") or torch.cuda.is_available()


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _runs_here(item)])
    items[:] = filter(_runs_here, items)
    gc.freeze()  # or each full collection walks through every imported module


@pytest.fixture(autouse=SIMULATED)
def no_fault_on_the_simulated_gpu():
    """A fault fails the test even if pathnet has caught the error."""
    # It fills fresh memory with NaN itself, and PyTorch's fills would count as launches.
    torch.utils.deterministic.fill_uninitialized_memory = False
    with simulated_gpu.raising_faults():
        yield


@pytest.fixture
def tritons_own_arithmetic():
    """On the simulated GPU, the compiled kernels compute in the place of the CPU's."""
    with simulated_gpu.emulated(90) if SIMULATED else nullcontext():
        yield


@pytest.fixture
def unchecked_kernels(monkeypatch):
    """No kernel has had its first-use check, and pathnet has given no warning of one."""
    monkeypatch.setattr(first_use, "faults", {})
    monkeypatch.setattr(first_use, "errors", Counter())
    backends.warn_once.cache_clear()


@pytest.fixture(params=PLACES)
def device(request):
    """Runs a test on each back end in turn, and gives the device for its tensors."""
    with pathnet.use_backend(request.param.backend):
        yield request.param.device


@pytest.fixture(autouse=True)
def seeded_and_poisoned():
    """Deterministic mode fills each `torch.empty` with NaN, so an unwritten output shows."""
    torch.manual_seed(0)
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield
    torch._C._set_deterministic_algorithms(False, warn_only=False)


@pytest.fixture(autouse=True)
def untuned(tmp_path_factory, monkeypatch):
    """No test sees the user's cache, or another test's plans."""
    monkeypatch.setenv("PATHNET_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(tuned, "entries_of_this_process", {})
    plan.forget()


@pytest.fixture(scope="module", params=[*LANES, *(f"{name}-checked" for name in LANES)])
def build(request):
    """Puts one build in the CPU back end's place."""
    name, _, is_checked = request.param.partition("-")
    environment = {}
    if is_checked:
        folder, name = builds.checked(name)
        environment["PATHNET_LIBRARY_DIR"] = str(folder)
    elif not builds.runs_here(name):
        pytest.skip(f"this CPU lacks {name}")
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.object(cpu, "best_instruction_set", return_value=name),
    ):
        kernels = cpu.CpuKernels()
    with (
        mock.patch.object(backends, "select", return_value=kernels.backend()),
        pathnet.use_backend("cpu"),
    ):
        yield kernels


@pytest.fixture(autouse=INTERPRETING, scope="session")
def quick_interpreter():
    """Spares Triton's interpreter work that changes no result.

    It patches its language for each call of a device function, builds a table for each dtype that
    it looks up, and computes overflow conditions that it asserts only in debug mode.
    """
    from triton.runtime import interpreter

    patched, launch = set(), interpreter.GridExecutor.__call__

    def start(executor, *arguments, **constants):
        patched.clear()
        return launch(executor, *arguments, **constants)

    def call(function, *arguments, **keywords):
        if (package := function.fn.__module__.partition(".")[0]) not in patched:
            patched.add(package)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*arguments, **keywords)

    builder, lookup, dtypes = interpreter.interpreter_builder, interpreter._get_np_dtype, {}
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    def numpy_dtype(dtype):
        if (name := dtype.scalar.name) not in dtypes:
            dtypes[name] = lookup(dtype)
        return dtypes[name]

    with (
        mock.patch.object(builder, "options", options),
        mock.patch.object(interpreter, "_get_np_dtype", numpy_dtype),
        mock.patch.object(interpreter.GridExecutor, "__call__", start),
        mock.patch.object(interpreter.InterpretedFunction, "__call__", call),
    ):
        yield
