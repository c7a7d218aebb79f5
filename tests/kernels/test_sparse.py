"""The sparse route, `with_activity` and dropout, in every CPU build."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import pathnet
from pathnet import functional
from pathnet.kernels.contract import Weights
from pathnet.kernels.cpu import sparse
from pathnet.kernels.planning.overrides import Choice, forced
from tests.kernels.test_blocks import around
from tests.kernels.test_steps import assert_matches_centred_adam
from tests.oracle import (
    assert_equal,
    assert_exact_in_layer_and_step,
    assert_matches_eager,
    eager,
    fused,
    integer_problem,
    layer_of,
    problem,
    run,
    threads,
)
from tests.routes import ZEN_3, planning_for


@pytest.fixture
def on_pairs(monkeypatch):
    """Yields a list, which gets whether each forward worked on pairs."""
    monkeypatch.setattr(sparse, "MOST_ACTIVE", {"dense": 1.0, "products": 1.0})
    done, right = [], sparse.Pairs.forward
    monkeypatch.setattr(
        sparse.Pairs, "forward", lambda *a: done.append((y := right(*a)) is not None) or y
    )
    with pathnet.use_route("sparse"):
        yield done


def quiet(shape, make=integer_problem):
    """A problem with about a tenth of its pairs active."""
    tensors, grad_y = make(*shape)
    tensors[2] -= math.ceil(2.5 * shape[1] ** 0.5) if make is integer_problem else 2
    return tensors, grad_y


def test_each_edge_of_each_block(build, on_pairs):
    fixed, usual = build.block_sizes(), (130, 37, 131, 70)
    for axis, name in enumerate(["samples", "inputs", "neurons", "outputs"]):
        for index, size in enumerate(around(block for block in fixed[name] if block <= 128)):
            with threads(1 + index % 3):
                assert_exact_in_layer_and_step(*quiet((*usual[:axis], size, *usual[axis + 1 :])))
    assert sum(on_pairs) > 0.9 * len(on_pairs)


@pytest.mark.parametrize(
    "make", [quiet, lambda shape: integer_problem(*shape)], ids=["few", "half"]
)
def test_each_edge_of_the_bands_and_of_a_tasks_lists(build, on_pairs, make):
    for index, size in enumerate(around(build.block_sizes()["lists"])):
        with threads(1 + index % 2):
            assert_exact_in_layer_and_step(*make((size, 9, 21, 130)))
            assert_exact_in_layer_and_step(*make((21, 9, size, 130)))
    assert sum(on_pairs) > 0.9 * len(on_pairs)


@pytest.mark.parametrize("active", [0, 1, 9])
def test_bands_that_widen_for_very_few_pairs(build, on_pairs, active):
    (x, hidden_weight, hidden_bias, *rest), grad_y = integer_problem(2500, 5, 700, 20)
    hidden_bias[active:] = -1000
    assert_exact_in_layer_and_step([x, hidden_weight, hidden_bias, *rest], grad_y)
    assert all(on_pairs)


@pytest.mark.parametrize("only", range(5))
def test_each_gradient_alone(build, on_pairs, only):
    tensors, grad_y = quiet((1100, 9, 140, 130))
    needs_grad = [i == only for i in range(5)]
    assert_equal(*(run(f, tensors, grad_y, wanted=needs_grad) for f in (fused, eager)))
    assert on_pairs == [True]


@pytest.mark.parametrize("norm", ["l1", "l2"])
def test_accuracy_on_long_lists(build, on_pairs, norm):
    assert_matches_eager(*quiet((1100, 70, 900, 200), problem), norm=norm)
    assert on_pairs == [True]


def test_the_same_call_gives_the_same_bits(on_pairs):
    tensors, grad_y = quiet((500, 70, 900, 40), problem)
    with threads(3):
        assert_equal(run(fused, tensors, grad_y), run(fused, tensors, grad_y))


@pytest.mark.parametrize("k", [20, 130])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_skipped_pair_hides_no_nan(on_pairs, bad, k):
    for spoiled in range(6):
        tensors, grad_y = quiet((20, 5, 30, k), problem)
        [*tensors, grad_y][spoiled].view(-1)[-1] = bad
        for ours, theirs in zip(
            run(fused, tensors, grad_y), run(eager, tensors, grad_y), strict=True
        ):
            assert not (ours.isfinite() & ~theirs.isfinite()).any(), spoiled


@pytest.mark.parametrize("k", [100, 300])
@planning_for(ZEN_3)
def test_the_default_follows_the_fraction_of_active_pairs(k, monkeypatch):
    monkeypatch.setattr(forced, "choice", Choice())  # which `build` may still hold
    tensors, grad_y = integer_problem(512, 300, 2048, k)
    layer, x = layer_of(tensors), tensors[0]
    for shift, uses_pairs in ((0, False), (-80, True)):
        layer.hidden_bias.data += shift
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, s=sizes: s.append(t.nbytes) or t, lambda t: t
        ):
            y = layer(x)
        assert pathnet.plan_for(layer, x).kernels.used_pairs == uses_pairs
        assert (sizes[0] < 512 * 2048 * 4 / 10) == uses_pairs
        expected = run(eager, [x, *layer.weights], grad_y, None)
        assert_equal(
            [y, *torch.autograd.grad(y, layer.weights, grad_y)], expected[:1] + expected[3:]
        )


def test_a_fraction_that_the_estimate_misses(monkeypatch):
    monkeypatch.setattr(sparse, "active_fraction", lambda *_: 0.0)
    with pathnet.use_route("sparse"):
        assert_exact_in_layer_and_step(*integer_problem(70, 9, 200, 130))


@pytest.mark.parametrize("shift", [0, -4])
def test_under_torch_compile(shift):
    torch.compiler.reset()
    tensors, grad_y = problem(50, 9, 200, 130)
    tensors[2] += shift
    with pathnet.use_route("sparse"):
        assert_matches_eager(
            tensors, grad_y, function=torch.compile(fused, backend="aot_eager", fullgraph=True)
        )


def test_a_centred_step_on_pairs(on_pairs):
    tensors, target = quiet((40, 9, 50, 20), problem)
    assert_matches_centred_adam(layer_of(tensors), tensors[0], target)
    assert on_pairs == [True] * 3


def with_activity(function, tensors, grad_outputs):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    results = function(leaves[0], Weights(*leaves[1:]))
    return [*results, *torch.autograd.grad(results, leaves, grad_outputs)]


def fused_activity(x, weights):
    return functional.evaluate(x, weights, 0, activity=True)


def plain_activity(x, weights):
    hidden = F.linear(x, *weights[:2]).relu()
    return F.linear(hidden, *weights[2:]), hidden.sum(0)


@pytest.mark.parametrize("k", [1, 70])
def test_activity_and_its_gradient(build, on_pairs, k):
    tensors, grad_y = quiet((130, 37, 131, k))
    grad_outputs = grad_y, torch.randint(-2, 3, (131,)).float()
    assert_equal(
        *(with_activity(f, tensors, grad_outputs) for f in (fused_activity, plain_activity))
    )
    assert on_pairs == [True]


def test_activity_on_plain_pytorch_and_its_second_derivative(on_pairs):
    tensors, _ = quiet((24, 5, 30, 3), problem)

    def second(function):
        layer = layer_of(tensors)
        y, activity = function(layer)
        first = torch.autograd.grad(
            y.square().sum() + activity.square().sum(), layer.weights, create_graph=True
        )
        return torch.autograd.grad(sum(g.square().sum() for g in first), layer.weights)

    expected = second(lambda layer: plain_activity(tensors[0], layer.weights))
    for route in ("sparse", "formula"):
        with pathnet.use_route(route):
            assert_close(
                second(lambda layer: layer.with_activity(tensors[0].view(4, 6, 5))),
                expected,
                rtol=1e-4,
                atol=1e-3,
            )
    assert on_pairs == [True]


def test_dropout_keeps_its_distribution_and_its_gradient(on_pairs):
    """With A the identity, the output shows which activations survived."""
    x, weights = (
        torch.ones(400, 1, requires_grad=True),
        Weights(torch.ones(300, 1), None, torch.eye(300), None),
    )
    torch.manual_seed(1)
    y, again = (functional.evaluate(x, weights, 0, 0.25)[0] for _ in "ab")
    assert y.unique().tolist() == [0, pytest.approx(4 / 3)]
    kept = (y != 0).double()
    assert kept.mean() == pytest.approx(0.75, abs=0.005)
    for neighbour in (kept.roll(1, 0), kept.roll(1, 1), again != 0):
        assert (kept * neighbour).mean() == pytest.approx(0.75**2, abs=0.008)
    assert_close(torch.autograd.grad(y.sum(), x)[0], y.sum(1, keepdim=True))
    torch.manual_seed(1)
    assert_equal(functional.evaluate(x, weights, 0, 0.25)[:1], [y])
    assert all(on_pairs)


def test_inputs_that_are_mostly_zeros(build, on_pairs):
    tensors, grad_y = integer_problem(130, 431, 230, 20)
    tensors[0] *= torch.rand(130, 431) < 0.02
    tensors[2] -= 8
    assert_exact_in_layer_and_step(tensors, grad_y)
    assert all(on_pairs)
