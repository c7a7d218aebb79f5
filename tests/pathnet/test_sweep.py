"""Seeded random calls through the default planner, against float64."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import pathnet
from pathnet import functional
from pathnet.dispatch import planning
from pathnet.kernels.contract import ORDERS, Weights
from pathnet.kernels.cpu import sparse
from pathnet.kernels.planning.overrides import Choice, forced
from tests.oracle import DTYPES, assert_matches_eager, problem
from tests.routes import prefer


def without_norm(x, *weights, norm="l1"):
    """The plain call. Its norm comes from a call of its own."""
    y, _ = functional.evaluate(x, Weights(*weights), 0)
    return y, functional.path_norm(*weights[:3], norm=norm)


def test_random_shapes_dtypes_and_wanted_gradients(monkeypatch):
    monkeypatch.setattr(forced, "choice", Choice())
    routes, calls, call_of = set(), [], planning.eager_call
    monkeypatch.setattr(planning, "eager_call", lambda *a: calls.append(call_of(*a)) or calls[-1])
    for seed in range(120):
        draw = random.Random(seed)
        n = int(300 ** draw.random())
        d, m = (draw.choice([int(800 ** draw.random()), draw.randint(1, 800)]) for _ in "dm")
        k = draw.choice([1, 1, 2, 10, 17, 129, 400])
        dtype = draw.choice([torch.float32] * 3 + [*DTYPES, torch.float64])
        biases = draw.random() < 0.8, draw.random() < 0.5
        tensors, grad_y = problem(n, d, m, k, dtype=dtype, biases=biases, seed=seed)
        if biases[0] and draw.random() < 0.5:
            tensors[2] -= 100 * (torch.arange(m) % 10 > 0)
        options = {
            "grad_norm": draw.choice([0.25, None]),
            "wanted": [draw.random() < 0.7 for _ in range(5)],
            "norm": draw.choice(list(ORDERS)),
            "function": draw.choice([functional.two_layer_relu, without_norm]),
        }
        try:
            with monkeypatch.context() as patch:
                # Calls as small as these would seldom take some of the routes by default.
                prefer(patch, *draw.choice([[], [], ["sparse"], ["products"], ["mask", "dense"]]))
                assert_matches_eager(tensors, grad_y if draw.random() < 0.9 else None, **options)
        except AssertionError as error:
            pytest.fail(f"seed {seed}, {n, d, m, k} of {dtype}, {options}: {error}")
        plan = calls[-1].plan
        routes.add("pairs" if getattr(plan.kernels, "used_pairs", 0) else plan.route)
    assert routes >= {"pairs", "mask", "dense", "sparse", "products", "formula"}


def with_survivors(x, weights, survivors, dropout):
    hidden = F.linear(x, *weights[:2]).relu() * survivors / (1 - dropout)
    return F.linear(hidden, *weights[2:]), hidden.sum(0)


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("way", ["pairs", "sparse", "products", "formula"])
def test_dropout_and_activity_on_each_route(way, dropout, monkeypatch):
    """With A the identity, the output shows which activations survived."""
    monkeypatch.setitem(sparse.MOST_ACTIVE, "products", float(way == "pairs"))
    (x, hidden_weight, hidden_bias, _, _), grad_y = problem(24, 5, 30, 30)
    leaves = [t.requires_grad_() for t in (x, hidden_weight, hidden_bias, torch.eye(30))]
    weights, seeds = Weights(*leaves[1:], None), (grad_y, torch.randn(30))
    with pathnet.use_route("sparse" if way == "pairs" else way):
        ours = functional.evaluate(x, weights, 0, dropout, activity=True)
        kernels = planning.eager_plan(x, weights, 0, dropout, True).kernels
    assert getattr(kernels, "used_pairs", False) == (way == "pairs")
    active, survivors = F.linear(x, hidden_weight, hidden_bias) > 0, ours[0] != 0
    assert survivors.sum() / active.sum() == pytest.approx(1 - dropout, abs=0.07)
    theirs = with_survivors(x, weights, survivors, dropout)
    assert_close(ours, theirs)

    grad = functools.partial(torch.autograd.grad, retain_graph=True, materialize_grads=True)
    for used in (slice(2), slice(1), slice(1, 2)):
        assert_close(*(grad(results[used], leaves, seeds[used]) for results in (ours, theirs)))

    def second(results):
        first = grad(results, leaves, seeds, create_graph=True)
        return grad(sum(g.square().sum() for g in first), leaves)

    assert_close(second(ours), second(theirs), rtol=1e-4, atol=1e-2)
    grad_y[0, 0] = torch.inf  # the pairs then give way, and keep their dropout
    assert_close(*(grad(results, x, seeds)[0][1:] for results in (ours, theirs)))
