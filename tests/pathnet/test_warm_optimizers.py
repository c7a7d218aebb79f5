"""After any change of a setting, a warm optimiser steps as a fresh one and PyTorch do."""

import copy
import random
from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import pathnet
from tests.oracle import assert_equal, layer_of, problem

EAGER_LOSSES = {
    "squared": lambda y, target: (y - target).square(),
    pathnet.Hinge(0.5): lambda y, target: (0.5 - y * target).relu(),
    pathnet.Hinge(2.0): lambda y, target: (2 - y * target).relu(),
}

# The first value of each setting is the one that a run starts with.
GROUP_SETTINGS = {
    "lr": [0.01, 0.003],
    "penalty": [0.05, 0.2],
    "allowance": [0.0, 1e6, 0.5],
    "weight_decay": [0.0, 0.3],
}
OWN_SETTINGS = {
    pathnet.FusedAdam: {"betas": [(0.9, 0.999), (0.5, 0.6)], "eps": [1e-2, 0.1]},
    pathnet.FusedSGD: {"momentum": [0.9, 0.0, 0.5]},
}
LAYER_SETTINGS = {"norm": ["l1", "l2"], "power": [1, 2], "output_scale": [1.0, 0.125, 0.3]}
CALL_SETTINGS = {
    "rows": [20, 7],
    "loss": [*EAGER_LOSSES, "callable"],
    "weighted": [False, True],
    "route": [None, "products"],
    "autocast": [False, True],
    "frozen": [None, "hidden_weight", "output_weight"],
    "memory": ["first", "moved", "strided"],
    "hooked": [False, True],
}


def changes(choices, seed):
    """Every other value of every setting, and back again; then random changes that accumulate."""
    for name, values in choices.items():
        yield from ((name, value) for value in [*values[1:], values[0]])
    draw = random.Random(seed)
    for name in draw.choices(list(choices), k=30):
        yield name, draw.choice(choices[name])


def apply(optimizer, name, value):
    layer = optimizer.layer
    if name in LAYER_SETTINGS:
        setattr(layer, name, value)
    elif name == "frozen":
        for own, parameter in layer.named_parameters():
            parameter.requires_grad_(own != value)
    elif name == "memory":
        weight = layer.hidden_weight.data.contiguous().clone()
        layer.hidden_weight.data = weight.T.contiguous().T if value == "strided" else weight
    elif name == "hooked":
        layer._forward_hooks.clear()
        if value:
            layer.register_forward_hook(lambda *_: None)
    elif name not in CALL_SETTINGS:
        optimizer.param_groups[0][name] = value


def copy_state(source, optimizer, parameters):
    for old, new in zip(source.layer.weights, parameters, strict=True):
        optimizer.state[new] = copy.deepcopy(source.state.get(old, {}))


def absolute_error(y, target):
    return (y - target).abs()


def step(optimizer, now, x, target, weight, way):
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(x.device.type, torch.bfloat16, now["autocast"]))
        if now["route"]:
            stack.enter_context(pathnet.use_route(now["route"]))
        if way == "train_step":
            loss = absolute_error if now["loss"] == "callable" else now["loss"]
            optimizer.train_step(x, target, loss, weight)
        else:
            optimizer.zero_grad()
            eager_loss(now, optimizer.layer(x), target, weight).backward()
            optimizer.step()


def eager_loss(now, y, target, weight):
    terms = EAGER_LOSSES.get(now["loss"], absolute_error)(y, target)
    return (terms if weight is None else terms * weight[:, None]).mean()


def eager_step(warm, now, x, target, weight):
    """The weights after the same step by torch.optim, from the same state."""
    weights = [w.detach().clone().requires_grad_(w.requires_grad) for w in warm.layer.weights]
    hidden_weight, hidden_bias, output_weight, output_bias = weights
    kind = torch.optim.AdamW if isinstance(warm, pathnet.FusedAdam) else torch.optim.SGD
    names = "lr", "weight_decay", *OWN_SETTINGS[type(warm)]
    optimizer = kind(weights, **{name: now[name] for name in names}, foreach=False)
    copy_state(warm, optimizer, weights)
    scaled, order = now["output_scale"] * output_weight, 1 if now["norm"] == "l1" else 2
    hidden = F.linear(x, hidden_weight, hidden_bias).relu() ** now["power"]
    incoming = torch.cat([hidden_weight, hidden_bias[:, None]], 1).norm(order, dim=1)
    norm = (scaled.norm(order, dim=0) * incoming ** now["power"]).sum()
    loss = eager_loss(now, F.linear(hidden, scaled, output_bias), target, weight)
    (loss + now["penalty"] * (norm - now["allowance"]).relu()).backward()
    for entry in optimizer.state.values():
        if "step" in entry:
            entry["step"] = entry["step"].cpu()
    optimizer.step()
    return weights


def check_changes(kind, way, k, device="cpu", graph=False, repeats=1):
    tensors, target = problem(20, 9, 40, k, device=device)
    weights = torch.linspace(0.5, 1.5, 20, device=device)
    in_groups = GROUP_SETTINGS | OWN_SETTINGS[kind]
    choices = in_groups | LAYER_SETTINGS | CALL_SETTINGS
    now = {name: values[0] for name, values in choices.items()}
    warm = kind(layer_of(tensors), **{name: now[name] for name in in_groups}, graph=graph)
    for name, value in [("rows", 20), ("rows", 20), *changes(choices, seed=k)]:
        now[name] = value
        apply(warm, name, value)
        rows = slice(now["rows"])
        batch = tensors[0][rows], target[rows].sign(), weights[rows] if now["weighted"] else None
        for _ in range(repeats):
            fresh = kind(copy.deepcopy(warm.layer), **{name: now[name] for name in in_groups})
            copy_state(warm, fresh, fresh.layer.weights)
            expected = eager_step(warm, now, *batch)
            for optimizer in (warm, fresh):
                step(optimizer, now, *batch, way)
            assert_equal(warm.layer.weights, fresh.layer.weights)
            states = [[o.state.get(w, {}) for w in o.layer.weights] for o in (warm, fresh)]
            assert_close(*states, rtol=0, atol=0)
            if not now["autocast"]:
                assert_close(list(warm.layer.weights), expected, msg=f"after {name}, with {now}")
    assert warm.skipped_steps == 0


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("way", ["train_step", "step"])
@pytest.mark.parametrize("kind", OWN_SETTINGS)
def test_a_warm_optimiser_equals_a_fresh_one_and_pytorch(kind, way, k):
    check_changes(kind, way, k)
