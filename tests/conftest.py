import os
from typing import NamedTuple

import hypothesis
import pytest
import torch

import pathnet

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"

hypothesis.settings.register_profile("pathnet", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("pathnet")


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
        pytest.param(Place("cuda", "cuda"), id="cuda", marks=pytest.mark.gpu),
    ]
)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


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
