"""The streamed route's Triton kernel, in the interpreter or on a GPU, and its first-use check."""

import itertools
from unittest import mock

import pytest

pytest.importorskip("triton")

import pathnet
from pathnet.kernels import backends, reference
from pathnet.kernels.planning import first_use, plan
from pathnet.kernels.triton.streamed import pair_sum as kernel
from tests.conftest import FULL_IF_SIMULATED, INTERPRETING
from tests.kernels.planting import planted
from tests.kernels.test_pair_sum import (
    DTYPES,
    assert_exact,
    assert_sees_the_same_kink,
    operands,
)
from tests.kernels.test_planted_terms import sampled
from tests.oracle import problem
from tests.pathnet.test_derivatives import assert_three_orders

F32, F64 = DTYPES
DEVICE = "cpu" if INTERPRETING else "cuda"
pytestmark = [
    pytest.mark.filterwarnings("ignore:invalid value"),
    pytest.mark.usefixtures("unchecked_kernels"),
    *([] if INTERPRETING else [pytest.mark.gpu, *FULL_IF_SIMULATED]),
]
CHECKED = first_use.CheckedPairSum(kernel.pair_sum)


@pytest.mark.parametrize("more", [-1, 0, 1])
def test_each_edge_of_each_block(more):
    span, powers = kernel.SPAN.value, itertools.cycle(range(5))
    for terms in span, 2 * span:
        assert_exact(kernel.pair_sum, next(powers), 3, terms + more, [2], 1, F32, DEVICE)
    for widths, outputs, dtype in ([3], 2, F32), ([3, 1, 5], 3, F64), ([17, 2], 7, F64):
        rows = kernel.config_for(sum(widths), outputs, dtype).rows + more
        assert_exact(kernel.pair_sum, next(powers), rows, 3, widths, outputs, dtype, DEVICE)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_both_sides_see_the_same_kink(dtype):
    assert_sees_the_same_kink(kernel.pair_sum, dtype, DEVICE, 9, 11)


@pytest.mark.parametrize(("k", "power", "dtype"), [(1, 3, F64), (2, 1, F32)], ids=str)
def test_three_orders(k, power, dtype):
    with pathnet.use_backend("triton"), pathnet.use_route("streamed"):
        assert_three_orders(problem(5, 2, 6, k, dtype=dtype, device=DEVICE)[0], power=power)


@pytest.fixture
def by_default(monkeypatch):
    monkeypatch.setitem(backends.DEFAULTS, DEVICE, "triton")
    backends.select.cache_clear()
    yield
    backends.select.cache_clear()


def test_the_planner_chooses_it_with_its_check(by_default):
    layer = pathnet.TwoLayerReLU(2, 10_000, power=2, device=DEVICE, dtype=F64)
    found = pathnet.plan_for(layer, layer.hidden_weight.new_ones(2048, 2))
    assert (found.backend, found.route, found.pair_sum) == ("triton", "streamed", CHECKED)
    candidates = plan.candidates(found.request, backends.load("triton"))
    assert ("streamed", None) in candidates


def test_a_wrong_variant_warns_and_leaves_right_results(monkeypatch):
    def wrong_at_zero(power, *given):
        return reference.pair_sum(power, *given) + (power == 0)

    spy = mock.Mock(side_effect=wrong_at_zero)
    checked, shape = first_use.CheckedPairSum(spy), (300, 9, [2, 3], 2, F32, DEVICE)
    monkeypatch.setattr(first_use, "chunk_rows", lambda *_: 128)
    with pytest.warns(RuntimeWarning, match="streamed route's kernel gave a wrong result"):
        assert_exact(checked, 0, *shape)
    for power in 0, 1, 1:
        assert_exact(checked, power, *shape)
    assert [call.args[0] for call in spy.call_args_list] == [0, 1, 1, 1]
    with pathnet.use_route("streamed"), pytest.raises(RuntimeError, match="wrong result"):
        assert_exact(checked, 0, *shape)


def test_no_check_runs_inside_a_capture():
    with mock.patch.object(first_use, "is_capturing", return_value=True):
        assert_exact(first_use.CheckedPairSum(pytest.fail), 2, 5, 9, [2], 1, F32, DEVICE)
    assert not first_use.faults


def verdict(power, widths, outputs, dtype):
    CHECKED(power, *operands(1, 1, widths, outputs, dtype, DEVICE))
    (fault,) = first_use.faults.values()
    return fault


LAYER, GRADIENT, THIRD = (3, [3], 1, F32), (0, [3, 2], 2, F64), (4, [16, 15, 15], 16, F32)
TERMS = [
    (LAYER, "hidden = ar.relu(z)", "hidden = z"),
    (LAYER, "hidden = ar.relu(z)", "hidden = tl.where(z > 0, z, 0.0)"),
    (LAYER, "tl.static_range(1, POWER)", "tl.static_range(2, POWER)"),
    (LAYER, "tl.fma(lefts[column], tl.load(term + column), z)", "z"),
    (LAYER, "begin + range_terms, terms)", "begin + range_terms, terms - 1)"),
    (LAYER, "begin + range_terms, terms)", "terms, terms)"),
    (LAYER, "zeros, part * range_terms", "zeros, 0 * part"),
    (LAYER, "first + SPAN, end", "first + SPAN - 1, end"),
    (LAYER, "(totals[output] + sums[output],)", "(sums[output],)"),
    (LAYER, "column, own < rows, 0.0", "column, own < rows - 1, 0.0"),
    (LAYER, "left + own * WIDTH", "left + own % ROWS * WIDTH"),
    (GRADIENT, "ar.is_active(z)", "z > 0"),
    (GRADIENT, "ar.is_active(z)", "~(z < 0)"),
    (GRADIENT, "pairs *= z", "pairs *= z.to(tl.float32)"),
    (GRADIENT, "term * OUTPUTS + output", "term * OUTPUTS"),
    (GRADIENT, "* tl.load(term + column)", "* tl.load(term)"),
    (THIRD, "EDGES % (2 << column) == 1", "column < 32"),
    (THIRD, "pairs *= z", "pairs *= tl.abs(z)"),
    (THIRD, "first + SPAN, end", "first + SPAN, end - 1"),
]


@pytest.mark.parametrize("variant", sampled([[LAYER], [GRADIENT], [THIRD]], 3), ids=str)
def test_the_right_kernel_passes(variant):
    assert verdict(*variant) is None


@pytest.mark.skipif(not INTERPRETING, reason="runs in Triton's interpreter")
@pytest.mark.parametrize(("variant", "right", "wrong"), sampled(TERMS, 6))
def test_a_planted_fault_is_caught(variant, right, wrong):
    with planted("streamed.pair_sum", right, wrong), pytest.warns(RuntimeWarning):
        assert "wrong result" in verdict(*variant).message
