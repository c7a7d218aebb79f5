"""The streamed route, to the first order."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import pathnet
from pathnet.kernels.planning import plan
from pathnet.kernels.planning.overrides import Choice
from tests.kernels.test_pair_sum import operands
from tests.oracle import assert_equal, fused, problem, run
from tests.pathnet.test_powers import assert_matches_eager, eager
from tests.routes import ZEN_4, planning_for, request

F32, F64 = DTYPES = torch.float32, torch.float64


@pytest.mark.parametrize("power", [1, 2, 3, 4])
@pytest.mark.parametrize("norm", ["l1", "l2"])
def test_the_route_is_as_accurate_as_eager(power, norm):
    with pathnet.use_route("streamed"):
        for k, biases in (1, (True, False)), (1, (False, False)), (7, (True, True)):
            tensors, grad_y = problem(67, 3, 301, k, biases=biases)
            for seeds in (grad_y, 0.25), (grad_y, None), (None, 0.25):
                assert_matches_eager(tensors, *seeds, power=power, norm=norm)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("k", [1, 3])
def test_any_subset_may_require_gradients(k, dtype):
    (x,), (b,), a = operands(5, 9, [2], k, dtype)
    tensors, grad_y = [x, b, b[:, 0] - 1, a.T, a[0]], x[:, :1].expand(5, k)
    for wanted in itertools.product([False, True], repeat=5):
        with pathnet.use_route("streamed"):
            ours = run(lambda *t: fused(*t, power=2), tensors, grad_y, None, wanted)
        assert_equal(ours, run(lambda *t: eager(*t, power=2), tensors, grad_y, None, wanted))


@pytest.mark.parametrize("kind", ["Adam", "SGD"])
def test_a_fused_optimiser_steps_on_it(kind):
    x, results = torch.rand(20, 2, dtype=F64), []
    for route in ("streamed", "products"):
        torch.manual_seed(1)
        layer = pathnet.TwoLayerReLU(2, 30, power=3, bias_scale=0.5, dtype=F64)
        optimizer = getattr(pathnet, f"Fused{kind}")(layer, lr=1e-3, penalty=0.1)
        with pathnet.use_route(route):
            assert pathnet.plan_for(layer, x, step=True).route == route
            for rows in (x, x * math.nan, x):
                optimizer.train_step(rows, x[:, 0])
        results.append(layer.weights)
    assert_close(*results)


def test_it_runs_in_a_compiled_graph():
    torch.compiler.reset()
    torch._C._set_deterministic_algorithms(False, warn_only=False)
    tensors, grad_y = problem(9, 2, 33, dtype=F64)
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
    with pathnet.use_route("streamed"):
        ours = run(lambda *t: compiled(*t, power=2), tensors, grad_y)
    assert_close(ours, run(lambda *t: eager(*t, power=2), tensors, grad_y))


@pytest.mark.parametrize(
    ("options", "route"),
    [
        ({"needs_grad": (True,) * 5}, "mask"),
        ({"d": 100}, "mask"),
        ({"d": 10, "n": 2048}, "mask"),
        ({"m": 256, "k": 3}, "streamed"),
        ({"power": 2, "rule": "adam"}, "streamed"),
        ({"power": 2, "n": None}, "streamed"),
        ({"power": 2, "d": 784, "n": 1000}, "products"),
        ({"power": 2, "n": 4, "m": 20}, "formula"),
        ({"power": 2, "dtype": torch.bfloat16}, "products"),
        ({"dtype": F64, "weight_dtypes": (F64,) * 4}, "streamed"),
        ({"dtype": F64, "weight_dtypes": (F64,) * 4, "d": 784, "n": 100, "order": 0}, "formula"),
    ],
)
def test_the_default(options, route):
    asked = request(**{"n": 100_000, "d": 2, "m": 10_000, "k": 1} | options)
    with planning_for(ZEN_4):
        assert plan.make(asked, Choice()).route == route


def test_it_is_refused_where_it_cannot_serve():
    with pathnet.use_route("streamed"):
        for d, dtype in (300, F32), (2, torch.bfloat16):
            with pytest.raises(RuntimeError, match="by the route streamed"):
                pathnet.TwoLayerReLU(d, 5, dtype=dtype)(torch.ones(3, d, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_tune_tries_it(dtype):
    layer, x = pathnet.TwoLayerReLU(2, 300, power=2, dtype=dtype), torch.rand(99, 2, dtype=dtype)
    modes = ["penalised", "step"]
    trials = pathnet.tune(layer, x, modes=modes, seconds=1, progress=False).trials
    verdicts = [trial.verdict for trial in trials if trial.route == "streamed"]
    assert [verdict in ("kept", "slower") for verdict in verdicts] == [True, True]
