"""The Triton kernels at the edges of their tiles, their variants, and their first-use check."""

import copy
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import pathnet
from pathnet.kernels import backends
from pathnet.kernels.planning import first_use, plan
from pathnet.kernels.triton import backend, hidden, path_norm, tiles
from tests.conftest import INTERPRETING
from tests.kernels.test_blocks import CUSTOMARY, check
from tests.oracle import (
    assert_equal,
    assert_matches_eager,
    eager,
    fused,
    integer_problem,
    layer_of,
    problem,
    run,
    to,
)

DEVICE = "cpu" if INTERPRETING else "cuda"
pytestmark = [] if INTERPRETING else pytest.mark.gpu


@pytest.fixture
def forced():
    with pathnet.use_backend("triton"):
        yield


def tiling_of(shape):
    tensors, _ = integer_problem(*shape, device=DEVICE)
    return pathnet.plan_for(layer_of(tensors), tensors[0]).tiles


@pytest.mark.parametrize("offset", [*(pytest.param(o, marks=pytest.mark.slow) for o in (-1, 0)), 1])
@pytest.mark.parametrize(("route", "tiling"), [("mask", None), ("mask", "large"), ("dense", None)])
def test_each_edge_of_each_tile(forced, route, tiling, offset):
    k = 1 if route == "mask" else 10
    with pathnet.use_route(route, tiling):
        forward, weights, inputs = tiling_of((8, 16, 8, k))[1:4]
        samples, neurons = (
            {forward.columns, inputs.rows, 32},
            {forward.rows, weights.rows, inputs.depth},
        )
        columns = {forward.depth, weights.columns, inputs.columns}
        for index in range(max(map(len, (samples, columns, neurons)))):
            n, d, m = (sorted(sizes)[index % len(sizes)] for sizes in (samples, columns, neurons))
            check((n + offset, d + offset, m + offset, k), device=DEVICE)
            if offset:  # ragged rows have tiles of their own
                check((n + offset, d, m + offset, k), device=DEVICE)


@pytest.mark.parametrize("k", [1, 10])
@pytest.mark.parametrize("offset", [*(pytest.param(o, marks=pytest.mark.full) for o in (-1, 0)), 1])
@pytest.mark.slow
def test_each_edge_of_the_split_over_samples(forced, k, offset):
    shape = tiles.LONG_BATCH + offset, 70, 40, k
    assert tiling_of(shape).split_samples == (offset >= 0)
    check(shape, device=DEVICE)


@pytest.mark.parametrize("density", [1.0, 0.1])
@pytest.mark.parametrize("shape", [(64, 384, 64)] if INTERPRETING else CUSTOMARY, ids=str)
def test_customary_sizes(forced, shape, density):
    check((*shape, 10), density, DEVICE)


@pytest.mark.parametrize("tiling", ["norm apart", "overlapped"])
@pytest.mark.parametrize(("route", "k"), [("mask", 1), ("dense", 3)])
def test_the_forwards_variants(forced, route, k, tiling):
    with pathnet.use_route(route, tiling):
        assert_matches_eager(*problem(35, hidden.SPAN.value + 37, 70, k, device=DEVICE))


@pytest.fixture
def tf32():
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.parametrize("k", [1, 3])
def test_tf32_is_rounded_and_not_truncated(forced, k, tf32):
    """On positive numbers, truncation makes each product about 7e-4 too small."""
    tensors, grad_y = problem(64, 64, 64, k, device=DEVICE)
    tensors, grad_y = [tensor.abs() for tensor in tensors], grad_y.abs()
    ours, exact = run(fused, tensors, grad_y), run(eager, to(tensors, torch.float64), grad_y)
    for index in (0, 2, 3):
        errors = ours[index] / exact[index] - 1
        assert errors.abs().max() > 1e-6, "TF32 did not run"
        assert errors.mean().abs() < 1e-4


@pytest.fixture
def by_default(monkeypatch):
    """Triton is the default for DEVICE, and has passed no check yet."""
    monkeypatch.setitem(backends.DEFAULTS, DEVICE, "triton")
    monkeypatch.setattr(plan.defaults, "_fusion_pays", lambda *_: True)
    monkeypatch.setattr(first_use, "faults", {})
    backends.select.cache_clear()
    backends.warn_once.cache_clear()
    yield
    backends.select.cache_clear()


def plant(monkeypatch, fault):
    right = backend.neuron_backward.neuron_backward

    def planted(call, sums):
        if fault == "launch":
            raise RuntimeError("out of resource: shared memory")
        sums[0, 5] += 1
        right(call, sums)

    monkeypatch.setattr(backend.neuron_backward, "neuron_backward", planted)


@pytest.mark.filterwarnings("error:pathnet runs")
@pytest.mark.parametrize(
    ("k", "dtype", "step"), [(1, torch.float32, True), (3, torch.bfloat16, False)]
)
def test_right_kernels_pass_once_and_touch_nothing(by_default, k, dtype, step):
    layer, x = (
        pathnet.TwoLayerReLU(1, 9, k, norm="l2").to(DEVICE, dtype),
        torch.ones(4, 1).to(DEVICE, dtype),
    )
    before, state = copy.deepcopy(layer), torch.get_rng_state()
    assert pathnet.plan_for(layer, x, return_path_norm=True, step=step).backend == "triton"
    with mock.patch.object(first_use, "_solve", side_effect=AssertionError):
        assert pathnet.plan_for(layer, x[:3], return_path_norm=True, step=step).backend == "triton"
    assert_equal([*layer.weights, torch.get_rng_state()], [*before.weights, state])


@pytest.mark.parametrize(
    ("fault", "message"), [("value", "wrong result"), ("launch", "shared memory")]
)
def test_a_planted_fault_warns_once_and_leaves_right_results(
    by_default, monkeypatch, fault, message
):
    plant(monkeypatch, fault)
    tensors, grad_y = integer_problem(9, 1, 11, device=DEVICE)
    with pytest.warns(RuntimeWarning, match=message) as caught:
        results = [run(fused, [tensors[0][:n], *tensors[1:]], grad_y[:n]) for n in (8, 9)]
    assert sum(warning.category is RuntimeWarning for warning in caught) == 1
    assert_equal(results[1], run(eager, tensors, grad_y))
    found = pathnet.plan_for(layer_of(tensors), tensors[0].requires_grad_(), return_path_norm=True)
    assert (found.backend, found.route, message in found.reason) == ("reference", "products", True)


def test_no_check_runs_inside_a_capture(by_default, monkeypatch):
    layer, x = pathnet.TwoLayerReLU(1, 1, device=DEVICE), torch.ones(4, 1, device=DEVICE)
    with mock.patch.object(first_use, "is_capturing", return_value=True):
        assert pathnet.plan_for(layer, x).route == "products"
    assert not first_use.faults
    assert pathnet.plan_for(layer, x).route == "mask"


def test_the_norms_kernels_are_checked_too(by_default, monkeypatch):
    weights = layer_of(integer_problem(1, 1, 7, device=DEVICE)[0]).weights.map(torch.detach)
    neurons, expected = first_use.CheckedNeurons(backend.BACKEND), eager(weights[0], *weights)[1]
    gradients = weights.map(torch.zeros_like)
    neurons.path_norm_backward(weights, 1, torch.ones_like(expected), gradients, True)
    assert list(first_use.faults.values()) == [None]
    right = path_norm.path_norm
    monkeypatch.setattr(path_norm, "path_norm", lambda *arguments: right(*arguments) + 1)
    with pytest.warns(RuntimeWarning, match="norm kernels gave a wrong result"):
        assert neurons.path_norm(weights, 1) == expected
