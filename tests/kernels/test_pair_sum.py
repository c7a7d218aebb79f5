"""The sum over pairs, in each CPU build. On small integers each result is exact."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import pathnet
from pathnet.kernels import reference
from tests.kernels.test_blocks import around
from tests.oracle import NAMES, assert_equal, fused, problem, run, threads, to
from tests.pathnet.test_derivatives import three_orders
from tests.pathnet.test_powers import eager

F32, F64 = DTYPES = torch.float32, torch.float64


def operands(rows, terms, widths, outputs, dtype, device="cpu"):
    def whole(*shape):
        return torch.randint(-1, 2, shape, device=device, dtype=dtype)

    lefts, rights = ([whole(size, width) for width in widths] for size in (rows, terms))
    return lefts, rights, whole(terms, outputs)


def assert_exact(pair_sum, power, *shape):
    given = operands(*shape)
    assert torch.equal(pair_sum(power, *given), reference.pair_sum(power, *given)), (power, shape)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_edge_of_each_block(build, dtype):
    sizes, powers = build.block_sizes(), itertools.cycle(range(5))
    shapes = [(rows, 53, 3) for rows in around(sizes["pair_rows"])]
    shapes += [(19, terms, k) for terms in around(sizes["pair_terms"]) for k in (1, 2, 3)]
    shapes += [(19, 53, k) for k in range(1, 2 * max(sizes["pair_outputs"]) + 2)]
    with threads(1):
        for (rows, terms, k), widths in itertools.product(shapes, [(1,), (3, 2), (2, 1, 5)]):
            assert_exact(build.pair_sum, next(powers), rows, terms, widths, k, dtype)


@pytest.mark.parametrize("count", [2, 3])
def test_threads_share_the_rows_and_the_terms(build, count):
    with threads(count):
        for rows, terms in (1, 9001), (70, 3100), (2001, 50):
            assert_exact(build.pair_sum, 2, rows, terms, (9, 8), 7, F32)


def assert_sees_the_same_kink(pair_sum, dtype, device, rows, terms):
    """Each z is zero but for rounding."""
    place = {"dtype": dtype, "device": device}
    scale = torch.randn(3, **place)
    left = torch.randn(rows, 1, **place) * scale
    right = torch.linalg.cross(torch.randn(terms, 3, **place), scale[None])
    mask = pair_sum(0, [left], [right], torch.eye(terms, **place))
    assert 0.1 < mask.mean() < 0.9
    assert torch.equal(mask.T, pair_sum(0, [right], [left], torch.eye(rows, **place)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_both_sides_see_the_same_kink(build, dtype):
    assert_sees_the_same_kink(build.pair_sum, dtype, "cpu", 40, 50)


def test_a_long_sum_keeps_its_digits(build):
    given = [torch.rand(3, 2)], [torch.rand(300_000, 2)], torch.rand(300_000, 1)
    exact = reference.pair_sum(1, *(to(side, F64) for side in given[:2]), given[2].double())
    with threads(1):
        assert_close(build.pair_sum(1, *given).double(), exact, rtol=1e-6, atol=0)


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("k", [1, 3])
def test_what_is_not_finite_in_eager_is_not_finite(build, k, power):
    for bad, spoiled in itertools.product([math.nan, math.inf, -math.inf], range(6)):
        tensors, grad_y = problem(6, 5, 9, k, dtype=DTYPES[spoiled % 2])
        [*tensors, grad_y][spoiled].view(-1)[-1] = bad
        with pathnet.use_route("streamed"):
            ours = run(lambda *t: fused(*t, power=power), tensors, grad_y)
        theirs = run(lambda *t: eager(*t, power=power), tensors, grad_y)
        for name, left, right in zip(NAMES, ours, theirs, strict=True):
            assert not (left.isfinite() & ~right.isfinite()).any(), (bad, spoiled, name)
        assert spoiled or ours[0][:-1].isfinite().all()


@pytest.mark.parametrize(
    ("route", "k"), [("mask", 1), ("dense", 2), ("streamed", 1), ("streamed", 7)]
)
def test_three_orders_are_exact_at_the_edges_of_blocks(build, route, k):
    """This pins each derivative at the kink."""
    sizes = build.block_sizes()
    for more in (-1, 0, 1):
        n, m = sizes["pair_rows"][-1] + more, sizes["pair_terms"][-2] + more
        shapes = (n, 2), (m, 2), (m,), (k, m), (k,)
        tensors = [torch.randint(-1, 2, shape).float() for shape in shapes]
        with pathnet.use_route(route):
            ours = three_orders(fused, tensors)
        assert_equal(ours, to(three_orders(eager, to(tensors, F64)), F32))
