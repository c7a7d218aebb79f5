"""FusedAdam and ProximalSGD as torch optimisers, and the losses."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile
from torch.testing import assert_close

import pathnet
from pathnet.optim import losses
from tests.oracle import assert_equal, eager, layer_of, problem


@pytest.fixture
def setup():
    tensors, target = problem(20, 9, 40)
    return layer_of(tensors), tensors[0], target


@pytest.mark.filterwarnings("error")
def test_schedulers_and_hooks_see_train_step(setup):
    layer, x, target = setup
    optimizer, calls = pathnet.FusedAdam(layer), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0)
    expected = F.mse_loss(layer(x), target)
    assert_close(optimizer.train_step(x, target), expected)
    scheduler.step()
    before = copy.deepcopy(layer)
    optimizer.train_step(x, target)
    assert_equal(layer.weights, before.weights)
    assert calls == ["before", "after"] * 2


@pytest.mark.parametrize("source", ["fused", "torch", "deepcopy"])
def test_state_carries_over(setup, source):
    layer, x, target = setup
    first = torch.optim.Adam(layer.parameters()) if source == "torch" else pathnet.FusedAdam(layer)

    def step(optimizer, layer):
        optimizer.zero_grad()
        F.mse_loss(layer(x), target).backward()
        optimizer.step()

    step(first, layer)
    if source == "deepcopy":
        second = copy.deepcopy(first)
    else:
        second = pathnet.FusedAdam(copy.deepcopy(layer), lr=1.0)
        second.load_state_dict(first.state_dict())
    step(first, layer)
    second.train_step(x, target)
    assert_close(second.layer.weights, layer.weights)


def test_a_plain_step_adds_the_penalty(setup):
    layer, x, target = setup
    twin = copy.deepcopy(layer)
    optimizer = pathnet.FusedAdam(layer, penalty=0.1, eps=1e-2)
    optimizer.step(lambda: F.mse_loss(layer(x), target).backward())
    pathnet.FusedAdam(twin, penalty=0.1, eps=1e-2).train_step(x, target[:, 0])
    assert_close(layer.weights, twin.weights)


@pytest.mark.parametrize("write", ["adam", "prox"])
def test_a_pending_backward_notices_the_update(setup, write):
    layer, x, target = setup
    pending = layer(x).sum()
    pathnet.prox_(layer, 0.1) if write == "prox" else pathnet.FusedAdam(layer).train_step(x, target)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pending.backward()


@pytest.mark.parametrize("k", [1, 10])
def test_a_step_allocates_nothing_like_the_weights(k):
    tensors, target = problem(10, 500, 400, k)
    optimizer = pathnet.FusedAdam(layer_of(tensors), penalty=0.1)
    optimizer.train_step(tensors[0], target)
    with profile(profile_memory=True) as profiler:
        optimizer.train_step(tensors[0], target)
    assert 0 < max(event.cpu_memory_usage for event in profiler.events()) < tensors[1].nbytes / 10


def test_refusals(setup):
    layer, x, target = setup
    with pytest.raises(TypeError, match="autocast"):
        pathnet.FusedAdam(copy.deepcopy(layer).bfloat16())
    with pytest.raises(TypeError, match="takes a TwoLayerReLU"):
        pathnet.FusedAdam(layer.parameters())
    with pytest.raises(ValueError, match="penalty is -1"):
        pathnet.FusedAdam(layer, penalty=-1)
    with pytest.raises(ValueError, match="step is nan"):
        pathnet.prox_(layer, math.nan)
    optimizer = pathnet.FusedAdam(layer)
    for wrong in (target[:5], target.T, target.expand(20, 20)):
        with pytest.raises(ValueError, match="the target is"):
            optimizer.train_step(x, wrong)
    narrow = pathnet.FusedAdam(pathnet.TwoLayerReLU(9, 3, output_bias=True))
    narrow.train_step(x, target)
    optimizer.load_state_dict(narrow.state_dict())
    with pytest.raises(ValueError, match="does not fit"):
        optimizer.train_step(x, target)
    layer.hidden_bias = torch.nn.Parameter(torch.zeros(40))
    with pytest.raises(RuntimeError, match="replaced"):
        optimizer.train_step(x, target)


def test_proximal_descent_lowers_the_objective_and_leaves_zeros(setup):
    layer, x, target = setup
    optimizer, objectives = pathnet.ProximalSGD(layer, lr=0.002, penalty=0.1), []
    for _ in range(200):
        optimizer.zero_grad()
        y, norm = eager(x, *layer.weights)
        F.mse_loss(y, target).backward()
        objectives.append((F.mse_loss(y, target) + 0.1 * norm).item())
        optimizer.step()
    assert objectives == sorted(objectives, reverse=True)
    assert (layer.output_weight == 0).sum() > 10


SIGNS = torch.tensor([[1.0], [-1], [-1], [1], [1], [-1]])
CLASSES = torch.tensor([0, 2, 1, 1, 0, 2])


@pytest.mark.parametrize(
    ("name", "k", "target", "expected"),
    [
        ("squared", 3, SIGNS.expand(6, 3), lambda y, t: (y - t) ** 2),
        ("truncated_squared", 1, SIGNS, lambda y, t: ((y - t) ** 2).clamp(max=4)),
        ("logistic", 1, SIGNS, lambda y, t: F.soft_margin_loss(y, t, reduction="none")),
        ("logistic", 1, SIGNS.relu(), lambda y, t: F.soft_margin_loss(y, SIGNS, reduction="none")),
        ("hinge", 1, SIGNS.relu(), lambda y, t: (1 - SIGNS * y).relu()),
        ("cross_entropy", 3, CLASSES, lambda y, t: F.cross_entropy(y, t, reduction="none")),
        ("cross_entropy", 3, torch.full((6, 3), 1 / 3), lambda y, t: -y.log_softmax(1).mean(1)),
    ],
)
def test_built_in_losses_match_autograd(name, k, target, expected):
    y = 3 * torch.randn(6, k)
    for weight in (None, torch.rand(6)):
        ours = losses.value_and_gradient(losses.resolve(name), y, target, weight)
        assert_close(ours, losses.value_and_gradient(expected, y, target, weight))


def test_the_scales_of_lambda():
    assert pathnet.experiment_penalty(0.5, 12, 1000) == pytest.approx(0.25)
    assert pathnet.theorem_penalty(4, 200, 50, 3) == pytest.approx(1.2 * math.log(100) ** 0.5)


@pytest.mark.parametrize("option", [{"amsgrad": True}, {"maximize": True}])
def test_the_state_of_another_kind_of_adam_is_refused(option):
    layer = pathnet.TwoLayerReLU(3, 4)
    optimizer = pathnet.FusedAdam(layer, lr=0.5)
    with pytest.raises(ValueError, match=next(iter(option))):
        optimizer.load_state_dict(torch.optim.Adam(layer.parameters(), **option).state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.5


def plain_step(optimizer, layer, x, target):
    optimizer.zero_grad()
    F.mse_loss(layer(x), target).backward()
    optimizer.step()


def old_form(state):
    """As torch 1.11 wrote it."""
    for entry in state["state"].values():
        entry["step"] = int(entry["step"])
    names = "params", "lr", "betas", "eps", "weight_decay"
    state["param_groups"] = [
        {name: group[name] for name in names} for group in state["param_groups"]
    ]
    return state


TORCH_FORMS = {
    "decay": (torch.optim.Adam, {"weight_decay": 0.3}),
    "decoupled decay": (torch.optim.AdamW, {"weight_decay": 0.3}),
    "fused": (torch.optim.Adam, {"fused": True}),
    "tensors": (
        torch.optim.Adam,
        {"lr": torch.tensor(0.01), "betas": (torch.tensor(0.8), torch.tensor(0.9))},
    ),
    "old": (torch.optim.Adam, {"weight_decay": 0.3}),
    "sgd": (torch.optim.SGD, {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.3}),
}


@pytest.mark.parametrize("form", TORCH_FORMS)
def test_state_passes_both_ways_in_any_form(setup, form):
    layer, x, target = setup
    (kind, options), twin = TORCH_FORMS[form], copy.deepcopy(layer)
    unbroken, first = kind(twin.named_parameters(), **options), kind(layer.parameters(), **options)
    for _ in range(3):
        plain_step(unbroken, twin, x, target)
    plain_step(first, layer, x, target)
    ours = (pathnet.FusedSGD if form == "sgd" else pathnet.FusedAdam)(layer, lr=1.0)
    ours.load_state_dict(old_form(first.state_dict()) if form == "old" else first.state_dict())
    ours.train_step(x, target)
    last = kind(layer.parameters())
    last.load_state_dict(ours.state_dict())
    plain_step(last, layer, x, target)
    assert_close(layer.weights, twin.weights)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
def test_torch_goes_on_from_a_fresh_fused_optimiser(setup, kind):
    layer, x, target = setup
    twin = copy.deepcopy(layer)
    ours, theirs = getattr(pathnet, f"Fused{kind.__name__}")(layer, 0.01), kind(twin.parameters())
    theirs.load_state_dict(ours.state_dict())
    ours.train_step(x, target)
    plain_step(theirs, twin, x, target)
    assert_close(layer.weights, twin.weights)


def test_a_setting_changed_on_a_group_acts_or_is_refused(setup):
    layer, x, target = setup
    twin = copy.deepcopy(layer)
    ours, theirs = pathnet.FusedAdam(layer), torch.optim.AdamW(twin.parameters(), weight_decay=0)
    for name, value in [("lr", 0.01), ("weight_decay", 5.0), ("betas", (0.5, 0.6)), ("eps", 0.1)]:
        ours.param_groups[0][name] = theirs.param_groups[0][name] = value
        ours.train_step(x, target)
        plain_step(theirs, twin, x, target)
    assert_close(layer.weights, twin.weights)
    for optimizer, name in [
        (ours, "amsgrad"),
        (pathnet.FusedSGD(layer, 0.1), "nesterov"),
        (pathnet.ProximalSGD(layer, 0.1), "weight_decay"),
    ]:
        optimizer.param_groups[0][name] = True
        with pytest.raises(ValueError, match=name):
            optimizer.step()
        with pytest.raises(ValueError, match="one layer"):
            optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))]})


def test_a_scheduler_scales_each_parameters_rate(setup):
    layer, x, target = setup
    rates = dict(zip(layer.weights._fields, (0.1, 0.2, 0.3, 0.4), strict=True))
    twin, optimizer = copy.deepcopy(layer), pathnet.FusedSGD(layer, rates)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)
    optimizer.train_step(x, target)
    pathnet.FusedSGD(twin, {name: rate / 2 for name, rate in rates.items()}).train_step(x, target)
    assert_equal(layer.weights, twin.weights)
    assert not optimizer.state
    with pytest.raises(ValueError, match="lr has rates for"):
        pathnet.FusedSGD(layer, {"hidden_weight": 0.1})


def test_a_prepared_step_notices_changes(setup):
    layer, x, target = setup
    optimizer = pathnet.FusedAdam(layer)
    optimizer.train_step(x, target)
    layer.hidden_weight.data = layer.hidden_weight.data.clone()
    layer.output_weight.requires_grad_(False)
    before = copy.deepcopy(layer)
    optimizer.train_step(x, target)
    assert not torch.equal(layer.hidden_weight, before.hidden_weight)
    assert torch.equal(layer.output_weight, before.output_weight)


def test_prox_refuses_frozen_weights(setup):
    layer = setup[0]
    layer.hidden_bias.requires_grad_(False)
    with pytest.raises(ValueError, match="hidden_bias is frozen"):
        pathnet.prox_(layer, 0.1)


def test_features_that_need_a_gradient_get_one_warning(setup):
    layer, x, target = setup
    optimizer = pathnet.FusedAdam(layer)
    with pytest.warns(UserWarning, match="x needs a gradient") as caught:
        [optimizer.train_step(x.requires_grad_(), target) for _ in range(2)]
    assert len(caught) == 1


@pytest.mark.parametrize("kind", [pathnet.FusedAdam, pathnet.ProximalSGD])
def test_autocast_sees_the_new_weights(setup, kind):
    layer, x, target = setup
    with torch.autocast("cpu", torch.bfloat16), pathnet.use_route("formula"):
        plain_step(kind(layer, 0.1), layer, x, target)
        assert_equal([layer(x)], [copy.deepcopy(layer)(x)])


@pytest.mark.parametrize("how", ["train_step", "hooked", "proximal"])
def test_small_gradients_survive_float16_autocast(how):
    start, x = pathnet.TwoLayerReLU(8, 64, 10, init_scale=1e-2), torch.rand(2048, 8)
    start.output_weight.data *= 1e-3
    target = 1e-4 * x[:, :1].expand(-1, 10)

    def change(narrow):
        layer = copy.deepcopy(start)
        with torch.autocast("cpu", torch.float16, enabled=narrow):
            if how == "proximal":
                options = {"steps": 1, "batch_size": None, "shrink": False, "progress": False}
                layer = pathnet.fit(layer, x, target, penalty=0, lr=1, method=how, **options).layer
            else:
                if how == "hooked":
                    layer.register_forward_hook(lambda *_: None)
                pathnet.FusedSGD(layer, lr=1.0).train_step(x, target)
        return layer.output_weight - start.output_weight

    exact = change(False)
    assert 0 < (change(True) - exact).norm() < 0.03 * exact.norm()
