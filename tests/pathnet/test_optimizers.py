"""The fused optimisers and ProximalSGD as torch optimisers, and the losses."""

import copy
import functools
import inspect
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile
from torch.testing import assert_close

import pathnet
from pathnet import hooks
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


def scaled_layer(tensors, scale, norm="l1"):
    layer = layer_of(tensors, norm)
    layer.output_scale = scale
    return layer


@pytest.mark.parametrize("way", ["train_step", "hooked", "step"])
@pytest.mark.parametrize(("factor", "penalised"), [(0.9, True), (1.1, False)])
def test_the_allowance_applies_to_the_scaled_norm(way, factor, penalised):
    tensors, target = problem(20, 9, 40)
    layer, twin = scaled_layer(tensors, 0.1), scaled_layer(tensors, 0.1)
    allowance = factor * 0.1 * float(eager(*tensors)[1])
    optimizer = pathnet.FusedSGD(layer, 0.1, penalty=0.5, allowance=allowance)
    if way == "hooked":
        layer.register_forward_hook(lambda *_: None)
    if way == "step":
        plain_step(optimizer, layer, tensors[0], target)
    else:
        optimizer.train_step(tensors[0], target)
    y, norm = eager(tensors[0], *twin.weights._replace(output_weight=0.1 * twin.output_weight))
    (F.mse_loss(y, target) + (0.5 * norm if penalised else 0)).backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    assert_close(layer.weights, twin.weights)


@pytest.mark.parametrize("norm", ["l1", "l2"])
@pytest.mark.parametrize("k", [1, 3])
def test_the_proximal_step_minimises_with_the_scaled_norm(k, norm):
    tensors, target = problem(20, 9, 40, k)
    scale, lr, penalty = 0.25, 0.1, 2.0
    layer, descended = scaled_layer(tensors, scale, norm), layer_of(tensors, norm)

    def scaled(weights):
        return eager(
            tensors[0], *weights._replace(output_weight=scale * weights.output_weight), norm=norm
        )

    F.mse_loss(scaled(descended.weights)[0], target).backward()
    torch.optim.SGD(descended.parameters(), lr).step()
    plain_step(pathnet.ProximalSGD(layer, lr, penalty), layer, tensors[0], target)
    # At the minimum, each weight that is not zero has moved by the norm's gradient there.
    moved = layer.weights[:3]
    gradients = torch.autograd.grad(lr * penalty * scaled(layer.weights)[1], moved)
    for new, old, gradient in zip(moved, descended.weights, gradients, strict=False):
        assert_close((old - new)[new != 0], gradient[new != 0])
    assert 0 < (layer.output_weight == 0).sum() < layer.output_weight.numel()
    assert_close(layer.weights, pathnet.prox_(descended, lr * penalty * scale).weights)


def own_hinge(output, target):
    return (1 - output.squeeze(1) * target).relu().mean()


@pytest.mark.parametrize("hooked", [False, True])
def test_a_reshaped_target_gets_one_warning_whose_advice_is_right(setup, hooked):
    layer, x, target = setup
    if hooked:
        layer.register_forward_hook(lambda *_: None)
    labels, optimizer = target[:, 0].sign(), pathnet.FusedSGD(layer, 0.1)
    with pytest.warns(
        UserWarning, match=r"from \(20,\) to \(20, 1\).*target\[\.\.\., None"
    ) as said:
        [optimizer.train_step(x[:rows], labels[:rows], own_hinge) for rows in (20, 20, 7)]
    assert [warning.filename for warning in said] == [__file__]

    expected = own_hinge(layer(x), labels)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = pathnet.FusedSGD(layer, 0.1).train_step(
            x, labels[..., None], lambda output, target: (1 - output * target).relu().mean()
        )
    assert_close(found, expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "loss",
    [
        "hinge",
        pathnet.Hinge(2.0),
        F.mse_loss,
        F.binary_cross_entropy_with_logits,
        torch.nn.L1Loss(),
        functools.partial(F.huber_loss, delta=0.5),
    ],
)
def test_a_loss_that_expects_the_outputs_shape_gets_no_warning(setup, loss):
    layer, x, target = setup
    labels = (target > 0).float()
    expected = losses.resolve(loss)(layer(x), labels)
    assert_close(pathnet.FusedSGD(layer, 0.1).train_step(x, labels[:, 0], loss), expected)


class Clipped(pathnet.FusedSGD):
    def step(self, closure=None):
        torch.nn.utils.clip_grad_value_(self.layer.parameters(), 0.01)
        return super().step(closure)


@pytest.mark.filterwarnings("error")
def test_train_step_gives_a_subclass_s_own_step_its_gradients(setup):
    layer, x, target = setup
    twin, inputs = copy.deepcopy(layer), [x.clone().requires_grad_() for _ in range(2)]
    optimizer = Clipped(layer, 0.1, penalty=0.02)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    expected = F.mse_loss(twin(x), target)
    assert_close(optimizer.train_step(inputs[0], target, backpropagate=True), expected)
    scheduler.step()
    plain_step(Clipped(twin, 0.1, penalty=0.02), twin, inputs[1], target)
    assert_close([*layer.weights, inputs[0].grad], [*twin.weights, inputs[1].grad])
    assert all(weight.grad is None for weight in layer.weights)


@pytest.mark.parametrize("kind", [pathnet.FusedAdam, pathnet.FusedSGD, pathnet.ProximalSGD])
@pytest.mark.parametrize("wrong", [None, [0.1, 0.2], {"hidden_weight": 0.1}, "large"])
def test_a_setting_of_the_wrong_type_is_named(setup, kind, wrong):
    for name in inspect.signature(kind).parameters.keys() - {"layer", "graph", "group"}:
        if name != "betas" or not isinstance(wrong, list):
            with pytest.raises((TypeError, ValueError), match=rf"^{name} "):
                kind(setup[0], **{"lr": 0.1, name: wrong})


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (torch.nn.MSELoss, TypeError, r"class MSELoss; pass an instance, such as MSELoss\(\)"),
        (pathnet.Hinge, TypeError, "class Hinge"),
        (lambda y, target: 1.0, TypeError, "the loss returned 1.0; it must return a tensor"),
        (lambda y, target: target.mean(), RuntimeError, "the loss has no gradient"),
    ],
)
def test_a_wrong_loss_is_named_and_changes_nothing(loss, error, message):
    tensors, target = problem(5, 3, 7)
    optimizer = pathnet.FusedAdam(layer_of(tensors))
    with pytest.raises(error, match=message):
        optimizer.train_step(tensors[0], target, loss)
    assert_equal(optimizer.layer.weights, tensors[1:])


def test_the_advice_for_a_decay_of_each_parameter_works(setup):
    layer, x, _ = setup
    with pytest.raises(TypeError, match=r"weight_decay must be one number.*pass lr as a dict"):
        pathnet.FusedSGD(layer, 0.1, weight_decay={"hidden_weight": 2.0})
    before = copy.deepcopy(layer)
    optimizer = pathnet.FusedSGD(layer, dict.fromkeys(layer.weights._fields, 0.1))
    optimizer.param_groups[0]["weight_decay"] = 2.0
    optimizer.train_step(x, layer(x).detach())
    assert_close(layer.weights, before.weights._replace(hidden_weight=0.8 * before.hidden_weight))


def test_the_advised_plain_layer_has_the_same_function_and_norm():
    layer = pathnet.TwoLayerReLU(9, 40, 2, output_bias=True, norm="l2", power=2, output_scale=0.1)
    x, layer.forward = torch.rand(5, 9), lambda *arguments: type(layer).forward(layer, *arguments)
    with pytest.raises(TypeError, match="own forward") as error:
        pathnet.neuron_masses(layer)
    code = str(error.value).partition("for the plain layer, use ")[2]
    plain = eval(code, {"TwoLayerReLU": pathnet.TwoLayerReLU, "layer": layer})
    assert_equal(plain(x, True), layer(x, True))


@pytest.mark.parametrize("hooked", [False, True])
def test_weights_that_are_read_past_hooks_have_the_scale_in_them(hooked):
    tensors, _ = problem(20, 9, 40, 2)
    layer = scaled_layer(tensors, 0.3)
    if hooked:
        layer.register_forward_hook(lambda *_: None)
    for weights in (hooks.weights_of(layer, ""), hooks.weights_that_run(layer, "", tensors[:1])):
        assert_close(eager(tensors[0], *weights), layer(tensors[0], True))
    assert_equal(hooks.stored_weights(layer, ""), tensors[1:])
    assert_equal(hooks.weights_that_run(layer, "", tensors[:1], stored=True), tensors[1:])
