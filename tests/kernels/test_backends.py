"""A back end that cannot run says why, and PyTorch takes its place."""

import importlib.util
import sys

import pytest
import torch

from pathnet.cli import check
from pathnet.cli.main import main
from pathnet.kernels import backends

CARD = torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    """Puts a card of the given capability in place, and makes the back ends load afresh."""

    def insert(capability):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)

    caches = backends.try_load, backends.select, backends.warn_once
    for cache in caches:
        cache.cache_clear()
    yield insert
    for cache in caches:
        cache.cache_clear()


def assert_falls_back(reason):
    with pytest.warns(RuntimeWarning, match=reason) as said:
        chosen = [backends.select(None, CARD, dtype).name for dtype in backends.KERNEL_DTYPES]
    assert (chosen, len(said)) == (["reference"] * 3, 1)
    with pytest.raises(RuntimeError, match=reason):
        backends.select("triton", CARD, torch.float32)


def test_rocm_is_told_the_truth(card, monkeypatch):
    card((9, 4))
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert_falls_back("ROCm")


@pytest.mark.parametrize("error", [AttributeError, ImportError, TypeError, OSError])
def test_a_triton_that_cannot_load_the_kernels(card, monkeypatch, error):
    class Broken:
        def __getattr__(self, name):
            raise error("a renamed knob")

    card((9, 0))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: object())
    monkeypatch.setitem(sys.modules, "pathnet.kernels.triton.backend", Broken())
    assert_falls_back("do not load with this one")


def test_an_old_card_is_unavailable_and_fails_no_check(card, monkeypatch, capsys):
    card((7, 5))
    for name in ("triton", "cuda"):
        monkeypatch.setitem(backends.LOADERS, name, backends.LOADERS["cpu"])
    monkeypatch.setattr(check, "error_of", lambda name, _: float(name in ("triton", "cuda")))
    assert_falls_back("compute capability 8.0 or more, and cuda:0 has 7.5")
    assert main(["check"]) == 0
    assert capsys.readouterr().out.count("unavailable: it needs compute capability 8.0") == 2
    assert main(["check", "--require", "triton"]) == 1
