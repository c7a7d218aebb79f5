"""The native loop's less usual paths, in every CPU build, against torch.optim in float64."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import pathnet
from tests.oracle import assert_equal, eager, layer_of, problem, threads

STEPS, LR, PENALTY = 3, 0.01, 0.001
OPTIONS = {"steps": STEPS, "lr": LR, "penalty": PENALTY, "schedule": "constant", "shrink": False}


def fit_natively(build, layer, x, target, **options):
    with (
        pathnet.use_route("mask" if target.shape[1] == 1 else "dense"),
        threads(3),
        mock.patch.object(build, "call", wraps=build.call) as calls,
    ):
        try:
            return pathnet.fit(
                layer, x, target, batch_size=None, progress=False, **OPTIONS | options
            )
        finally:
            assert "pathnet_run_steps" in {call.args[0] for call in calls.call_args_list}


def assert_matches_torch(build, layer, x, target, method):
    weights = [
        w if w is None else w.detach().double().requires_grad_(w.requires_grad)
        for w in layer.weights
    ]
    kind = torch.optim.Adam if method == "adam" else torch.optim.SGD
    optimizer = kind([w for w in weights if w is not None and w.requires_grad], lr=LR)
    for _ in range(STEPS):
        optimizer.zero_grad()
        y, norm = eager(x.double(), *weights)
        (F.mse_loss(y, target.double()) + PENALTY * norm).backward()
        optimizer.step()
    found = fit_natively(build, layer, x, target, method=method).layer.weights
    assert_close(list(found), weights, rtol=0, atol=LR / 1000, check_dtype=False)


@pytest.mark.parametrize("method", ["adam", "sgd"])
@pytest.mark.parametrize(("d", "k"), [(13, 1), (75, 1), (13, 3), (75, 3)])
def test_each_parameter_frozen_or_absent(build, d, k, method):
    for frozen in range(4):
        tensors, target = problem(100, d, 203, k)
        layer = layer_of(tensors)
        layer.weights[frozen].requires_grad_(False)
        assert_matches_torch(build, layer, tensors[0], target, method)
    tensors, target = problem(100, d, 203, k, biases=(False, False))
    assert_matches_torch(build, layer_of(tensors), tensors[0], target, method)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float64], ids=str)
def test_a_table_of_another_dtype(build, dtype):
    tensors, target = problem(100, 75, 203)
    x = torch.randint(2, (100, 75)).to(dtype)
    assert_matches_torch(build, layer_of(tensors), x, target, "sgd")


def test_a_step_whose_loss_overflows_is_skipped(build):
    tensors, target = problem(100, 13, 203)
    target[7] = 1e30
    with pytest.raises(FloatingPointError, match=f"{STEPS} steps in a row") as caught:
        fit_natively(build, layer_of(tensors), tensors[0], target)
    assert_equal(caught.value.result.layer.weights, tensors[1:])
