"""The fused Adam step of every back end, against torch.optim.Adam."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

import pathnet
from tests.oracle import assert_as_accurate, assert_equal, eager, layer_of, problem


def state_of(optimizer):
    parameters = optimizer.param_groups[0]["params"]
    moments = [optimizer.state[p][name] for p in parameters for name in sorted(optimizer.state[p])]
    return [tensor.detach().clone() for tensor in parameters + moments]


def torch_steps(layer, x, target, loss_fn, steps, penalty, allowance, **settings):
    optimizer = torch.optim.Adam(layer.parameters(), **settings)
    for _ in range(steps):
        optimizer.zero_grad()
        y, norm = eager(x, *layer.weights)
        (loss_fn(y, target) + penalty * (norm - allowance).relu()).backward()
        optimizer.step()
    return state_of(optimizer)


def assert_matches_adam(layer, x, target, loss_fn=F.mse_loss, allowance=0.0, **settings):
    # A large eps keeps the update smooth where a gradient is near zero.
    settings = {"lr": 1e-3, "eps": 1e-3, **settings}
    options = loss_fn, 3, 0.01, allowance
    theirs = torch_steps(copy.deepcopy(layer), x, target, *options, **settings)
    wide_target = target.double() if target.is_floating_point() else target
    exact = torch_steps(
        copy.deepcopy(layer).double(), x.double(), wide_target, *options, **settings
    )
    optimizer = pathnet.FusedAdam(layer, penalty=0.01, allowance=allowance, **settings)
    for _ in range(3):
        optimizer.train_step(x, target, loss_fn)
    for index, results in enumerate(zip(state_of(optimizer), theirs, exact, strict=True)):
        assert_as_accurate(*results, str(index), scale=1.0 if results[2].numel() < 32 else 0.0)
    assert all(parameter.grad is None for parameter in layer.parameters())


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (37, 83, 101, 1), (20, 35, 70, 4), (9, 8, 33, 20)])
def test_steps_match_torch(device, shape):
    tensors, target = problem(*shape, device=device)
    assert_matches_adam(layer_of(tensors), tensors[0], target)


def test_any_loss_and_settings(device):
    tensors, _ = problem(20, 11, 40, 5, device=device, biases=(False, False))
    labels = torch.randint(5, (20,), device=device)
    assert_matches_adam(layer_of(tensors), tensors[0], labels, F.cross_entropy, betas=(0.0, 0.9))


@pytest.mark.parametrize("allowance", [1.0, 1e6])
def test_allowance(device, allowance):
    tensors, target = problem(20, 11, 40, device=device)
    assert_matches_adam(layer_of(tensors), tensors[0], target, allowance=allowance)


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("frozen", range(4))
def test_a_frozen_parameter_stays(device, frozen, k):
    tensors, target = problem(20, 11, 40, k, device=device)
    layer = layer_of(tensors)
    layer.weights[frozen].requires_grad_(False)
    assert_matches_adam(layer, tensors[0], target)
    assert torch.equal(layer.weights[frozen], tensors[1 + frozen])


def test_strided_weights_are_updated(device):
    tensors, target = problem(20, 11, 40, device=device)
    tensors[1] = tensors[1].T.contiguous().T
    layer = layer_of(tensors)
    assert not layer.hidden_weight.is_contiguous()
    assert_matches_adam(layer, tensors[0], target)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("k", [1, 3, 20])
@pytest.mark.parametrize("cause", ["input", "target", "loss", "gradient", "norm"])
def test_a_step_that_is_not_finite_changes_nothing(device, cause, k):
    tensors, target = problem(8, 5, 12, k, device=device)
    tensors[1][:, 0] = tensors[1][:, 0].abs()
    x, layer, loss_fn = tensors[0], layer_of(tensors), F.mse_loss
    optimizer = pathnet.FusedAdam(layer, penalty=0.01)
    optimizer.train_step(x, target)
    if cause == "input":  # ReLU hides this one from the loss
        x[3, 0] = -math.inf
    elif cause == "target":
        target[3] = math.nan
    elif cause == "loss":
        loss_fn = lambda y, target: y.sum() + math.inf  # noqa: E731
    elif cause == "gradient":
        loss_fn = lambda y, target: (y - y.detach()).abs().sqrt().sum()  # noqa: E731
    else:  # and this one
        layer.hidden_bias.data[0] = -math.inf
    before = state_of(optimizer)
    optimizer.train_step(x, target, loss_fn)
    assert_equal(state_of(optimizer), before)


def test_autocast_trains_float32_weights(device):
    tensors, target = problem(30, 16, 40, device=device)
    layers = layer_of(tensors), layer_of(tensors)
    for layer, enabled in zip(layers, (False, True), strict=True):
        with torch.autocast(device, torch.bfloat16, enabled=enabled):
            pathnet.FusedAdam(layer, lr=1.0, penalty=0.01, eps=1.0).train_step(tensors[0], target)
    full, mixed = (layer.hidden_weight - tensors[1] for layer in layers)
    assert 0 < (full - mixed).norm() < 0.05 * full.norm()
