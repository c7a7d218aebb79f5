"""Steering the planner's default in tests, without forcing a route."""

import dataclasses
from contextlib import contextmanager
from unittest import mock

import torch

from pathnet.kernels import backends
from pathnet.kernels.contract import Request
from pathnet.kernels.cpu.costs import Costs
from pathnet.kernels.planning import defaults, plan
from tests.oracle import threads

ZEN_4 = Costs(
    "avx512", {"sse4a": True, "avx2": True, "avx512_f": True, "avx512_bf16": True}, "linux"
)
ZEN_3 = Costs("avx2", {"sse4a": True, "avx2": True}, "linux")
XEON = Costs("avx512", {"avx2": True, "avx512_f": True, "amx_bf16": True}, "linux")
GRAVITON = Costs("portable", {"bf16": True, "fp16_arith": True}, "linux")
MAC = Costs("portable", {"fp16_arith": True}, "darwin")


def request(**options):
    """A float32 training call on a CPU, with the norm."""
    dtypes, needs_grad = (torch.float32,) * 4, (False, *[True] * 4)
    usual = Request(torch.device("cpu"), torch.float32, dtypes, 512, 512, 2048, 64, 1, needs_grad)
    return usual._replace(**options)


@contextmanager
def planning_for(costs, thread_count=2):
    """Plan as on another CPU. A test that expects a default route then holds on any machine."""
    backend, select = dataclasses.replace(backends.load("cpu"), costs=costs), backends.select

    def selected(*asked):
        found = select(*asked)
        return backend if found.name == "cpu" else found

    with mock.patch.object(backends, "select", selected), threads(thread_count):
        plan.forget()
        try:
            yield
        finally:
            plan.forget()


def prefer(monkeypatch, *routes):
    """Make the first of `routes` that can serve a call its default, however small the call is.

    Unlike `use_route`, this leaves the fallbacks on, and lets other calls take other routes.
    """
    cheapest = defaults.route

    def route(request, backend):
        serving = dict(plan.candidates(request, backend))
        first = next((name for name in routes if name in serving), None)
        return (first, "preferred by a test") if first else cheapest(request, backend)

    monkeypatch.setattr(defaults, "route", route)
    plan.forget()
