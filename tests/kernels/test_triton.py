"""The Triton kernels at the edges of their tiles, and their variants."""

import pytest
import torch

pytest.importorskip("triton")

import pathnet
from pathnet.kernels.triton import preactivations, tiles
from tests.conftest import FULL_IF_SIMULATED, INTERPRETING
from tests.kernels.test_blocks import CUSTOMARY, check
from tests.oracle import (
    assert_matches_eager,
    eager,
    fused,
    integer_problem,
    layer_of,
    problem,
    run,
    tf32_allowed,
    to,
)

DEVICE = "cpu" if INTERPRETING else "cuda"
pytestmark = [] if INTERPRETING else [pytest.mark.gpu, *FULL_IF_SIMULATED]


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
        d = preactivations.SPAN.value + 37
        assert_matches_eager(*problem(35, d, 70, k, device=DEVICE))


@pytest.mark.parametrize("k", [1, 3])
def test_tf32_is_rounded_and_not_truncated(forced, tritons_own_arithmetic, k):
    """On positive numbers, truncation makes each matmul about 7e-4 too small."""
    tensors, grad_y = problem(64, 64, 64, k, device=DEVICE)
    tensors, grad_y = [tensor.abs() for tensor in tensors], grad_y.abs()
    with tf32_allowed():
        ours = run(fused, tensors, grad_y)
    exact = run(eager, to(tensors, torch.float64), grad_y)
    for index in (0, 2, 3):
        errors = ours[index] / exact[index] - 1
        assert errors.abs().max() > 1e-6, "TF32 did not run"
        assert errors.mean().abs() < 1e-4
