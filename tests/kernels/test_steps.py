"""The fused optimisers' steps on every back end, against their torch.optim twins."""

import contextlib
import copy
import math

import pytest
import torch
import torch.nn.functional as F

import pathnet
from pathnet.kernels.contract import ORDERS, Settings
from pathnet.optim import losses
from pathnet.optim import update as updates
from pathnet.optim.batch import Batch
from pathnet.optim.penalty import Penalty
from pathnet.optim.runner import StepRunner
from pathnet.optim.update import DeviceSettings, Update
from tests.oracle import assert_as_accurate, assert_equal, eager, layer_of, problem


def state_of(optimizer):
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    moments = [optimizer.state[p][name] for p in parameters for name in sorted(optimizer.state[p])]
    return [tensor.detach().clone() for tensor in parameters + moments]


def torch_steps(kind, layer, x, target, loss_fn, allowance, lr, **settings):
    named = layer.named_parameters()
    groups = [{"params": [p], "lr": lr[name] if isinstance(lr, dict) else lr} for name, p in named]
    optimizer = kind(groups, **settings)
    for _ in range(3):
        optimizer.zero_grad()
        y, norm = eager(x, *layer.weights, norm=layer.norm)
        (loss_fn(y, target) + 0.01 * (norm - allowance).relu()).backward()
        optimizer.step()
    return state_of(optimizer)


def assert_matches_twin(kinds, layer, x, target, loss_fn=F.mse_loss, allowance=0.0, **settings):
    settings = {"lr": 1e-3, "weight_decay": 0.0, **settings}
    theirs = torch_steps(kinds[1], copy.deepcopy(layer), x, target, loss_fn, allowance, **settings)
    wide = x.double(), target.double() if target.is_floating_point() else target
    exact = torch_steps(
        kinds[1], copy.deepcopy(layer).double(), *wide, loss_fn, allowance, **settings
    )
    optimizer = kinds[0](layer, penalty=0.01, allowance=allowance, **settings)
    for _ in range(3):
        optimizer.train_step(x, target, loss_fn)
    for index, results in enumerate(zip(state_of(optimizer), theirs, exact, strict=True)):
        assert_as_accurate(*results, str(index), scale=1.0 if results[2].numel() < 32 else 0.0)
    assert all(parameter.grad is None for parameter in layer.parameters())


def assert_matches_adam(*problem, **settings):
    # A large eps keeps the update smooth where a gradient is near zero.
    assert_matches_twin((pathnet.FusedAdam, torch.optim.AdamW), *problem, eps=1e-3, **settings)


RATES = {"hidden_weight": 0.01, "hidden_bias": 0.0, "output_weight": 0.002, "output_bias": 0.03}


@pytest.mark.parametrize("norm", ["l1", "l2"])
@pytest.mark.parametrize("k", [1, 4, 20])
@pytest.mark.parametrize("momentum", [0.0, 0.9, "adam"])
def test_each_rule_with_decay_and_a_rate_for_each_parameter(device, momentum, k, norm):
    tensors, target = problem(20, 19, 37, k, device=device)
    batch, settings = (
        (layer_of(tensors, norm), tensors[0], target),
        {"lr": RATES, "weight_decay": 0.3},
    )
    if momentum == "adam":
        assert_matches_adam(*batch, **settings)
    else:
        assert_matches_twin(
            (pathnet.FusedSGD, torch.optim.SGD), *batch, momentum=momentum, **settings
        )


def centred_steps(layer, x, target, centre):
    """Plain Adam on the layer that reads x − centre, and whose bias is c + W·centre."""
    hidden_weight, hidden_bias, *rest = (w.detach().clone() for w in layer.weights)
    moved = [hidden_weight, hidden_bias + hidden_weight @ centre, *rest]
    optimizer = torch.optim.Adam([w.requires_grad_() for w in moved], eps=1e-3)

    def own():
        return moved[0], moved[1] - moved[0] @ centre, *moved[2:]

    for _ in range(3):
        optimizer.zero_grad()
        y, norm = eager(x, *own(), norm=layer.norm)
        (F.mse_loss(y, target) + 0.01 * norm).backward()
        optimizer.step()
    return [w.detach() for w in own()]


def assert_matches_centred_adam(layer, x, target):
    centre = torch.linspace(-1, 2, x.shape[1], device=x.device)
    theirs = centred_steps(layer, x, target, centre)
    wide = (t.double() for t in (copy.deepcopy(layer), x, target, centre))
    exact, weights, settings = (
        centred_steps(*wide),
        layer.weights.map(torch.detach),
        DeviceSettings(x, 0),
    )
    settings.set([Settings(1e-3, 0.9, 0.999, 1e-3)] * 4, Penalty(0.01))
    states = [updates.state_of("adam", weight, {}) for weight in weights]
    update, runner = (
        Update(weights, ORDERS[layer.norm], "adam", states, settings, centre, 1),
        StepRunner(False),
    )
    for _ in range(3):
        runner.step(update, Batch(x, target, "squared", None))
    for index, results in enumerate(zip(layer.weights, theirs, exact, strict=True)):
        assert_as_accurate(*results, str(index), scale=1.0)


@pytest.mark.parametrize(("k", "norm"), [(1, "l1"), (4, "l2"), (130, "l1")])
def test_a_centred_step_is_adam_in_other_coordinates(device, k, norm):
    tensors, target = problem(20, 19, 37, k, device=device)
    assert_matches_centred_adam(layer_of(tensors, norm), tensors[0], target)


@pytest.mark.parametrize("k", [1, 4, 20])
def test_a_step_can_send_the_gradient_on(device, k):
    tensors, target = problem(20, 19, 37, k, device=device)
    layer, scale = layer_of(tensors), torch.ones(19, device=device, requires_grad=True)
    (expected,) = torch.autograd.grad(
        F.mse_loss(eager(tensors[0] * scale, *tensors[1:])[0], target), scale
    )
    pathnet.FusedAdam(layer, lr=0.1).train_step(tensors[0] * scale, target, backpropagate=True)
    torch.testing.assert_close(scale.grad, expected)
    assert not torch.equal(layer.hidden_weight, tensors[1])


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (37, 83, 101, 1), (20, 35, 70, 4), (9, 8, 33, 20)])
def test_steps_match_torch(device, shape):
    tensors, target = problem(*shape, device=device)
    assert_matches_adam(layer_of(tensors), tensors[0], target)


def test_any_loss_and_settings(device):
    tensors, _ = problem(20, 11, 40, 5, device=device, biases=(False, False))
    labels = torch.randint(5, (20,), device=device)
    assert_matches_adam(layer_of(tensors), tensors[0], labels, F.cross_entropy, betas=(0.0, 0.9))


LOSSES = {  # each built-in loss, and its terms in PyTorch's own functions
    "squared": ("squared", lambda y, t: (y - t) ** 2),
    "truncated": (losses.TruncatedSquared(0.7), lambda y, t: ((y - t) ** 2).clamp(max=0.49)),
    "logistic": ("logistic", lambda y, t: F.softplus(torch.where(t > 0, -y, y))),
    "hinge": (losses.Hinge(0.5), lambda y, t: (0.5 + torch.where(t > 0, -y, y)).relu()),
    "probabilities": ("cross_entropy", lambda y, t: -(y.log_softmax(1) * t).sum(1, keepdim=True)),
    "labels": ("cross_entropy", lambda y, t: -y.log_softmax(1).gather(1, t.long().view(-1, 1))),
}


def assert_loss_matches(name, shape, device, weighted, steps=2, scale=0.3):
    """SGD with an output scale. The target is strided, and the sample weights are integers."""
    (tensors, target), n = problem(*shape, device=device), shape[0]
    x, (loss_fn, terms), target = tensors[0], LOSSES[name], target.T.contiguous().T
    if name in ("probabilities", "labels"):
        target = target.softmax(1) if name == "probabilities" else target.argmax(1)
    weight = torch.arange(n, device=device) % 3 if weighted else None

    def by_autograd(dtype):
        weights, values = [w.to(dtype, copy=True).requires_grad_() for w in tensors[1:]], []
        optimizer = torch.optim.SGD(weights, lr=0.1)
        for _ in range(steps):
            optimizer.zero_grad()
            y, norm = eager(x.to(dtype), *weights[:2], scale * weights[2], weights[3])
            each = terms(y, target.to(dtype))
            values.append((each if weight is None else each * weight[:, None]).mean())
            (values[-1] + 0.01 * norm).backward()
            optimizer.step()
        return [t.detach() for t in (*values, *weights)]

    layer = pathnet.TwoLayerReLU.from_weights(*(w.clone() for w in tensors[1:]), output_scale=scale)
    optimizer = pathnet.FusedSGD(layer, lr=0.1, penalty=0.01)
    ours = [
        *(optimizer.train_step(x, target, loss_fn, weight) for _ in range(steps)),
        *layer.weights,
    ]
    expected = by_autograd(torch.float32), by_autograd(torch.float64)
    for index, results in enumerate(zip(ours, *expected, strict=True)):
        assert_as_accurate(*results, str(index), scale=1.0)


@pytest.mark.parametrize(
    ("name", "k", "weighted"),
    [
        ("squared", 1, True),
        ("truncated", 3, False),
        ("logistic", 1, False),
        ("hinge", 2, True),
        ("probabilities", 16, False),
        ("labels", 5, True),
    ],
)
def test_each_built_in_loss(device, name, k, weighted):
    assert_loss_matches(name, (35, 11, 24, k), device, weighted)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_that_is_no_class_changes_nothing(device, label):
    tensors, _ = problem(2, 5, 12, 3, device=device)
    layer, labels = layer_of(tensors), torch.tensor([0, label], device=device)
    with contextlib.suppress(RuntimeError, ValueError):  # a GPU cannot raise without waiting
        assert pathnet.FusedAdam(layer).train_step(tensors[0], labels, "cross_entropy").isnan()
    assert_equal(layer.weights, tensors[1:])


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
    assert optimizer.skipped_steps == 1


def test_autocast_trains_float32_weights(device):
    tensors, target = problem(30, 16, 40, device=device)
    layers = layer_of(tensors), layer_of(tensors)
    for layer, enabled in zip(layers, (False, True), strict=True):
        with torch.autocast(device, torch.bfloat16, enabled=enabled):
            pathnet.FusedAdam(layer, lr=1.0, penalty=0.01, eps=1.0).train_step(tensors[0], target)
    full, mixed = (layer.hidden_weight - tensors[1] for layer in layers)
    assert 0 < (full - mixed).norm() < 0.05 * full.norm()
