"""A power of ReLU is honoured, or refused by name. Nothing ignores it."""

import copy
import functools
import inspect
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import pathnet
from pathnet import TwoLayerReLU
from pathnet.dispatch import checks
from tests.oracle import assert_as_accurate, problem, run, to

POWERS = (2, 3, 4)


def eager(
    x,
    hidden_weight,
    hidden_bias,
    output_weight,
    output_bias=None,
    norm="l1",
    power=1,
    output_scale=1,
):
    """As a user would write it."""
    output_weight = output_weight if output_scale == 1 else output_scale * output_weight
    hidden = F.linear(x, hidden_weight, hidden_bias).relu() ** power
    rows = [hidden_weight, *([] if hidden_bias is None else [hidden_bias[:, None]])]
    order = {"l1": 1, "l2": 2}[norm]
    masses = output_weight.norm(order, dim=0) * torch.cat(rows, 1).norm(order, dim=1) ** power
    return F.linear(hidden, output_weight, output_bias), masses.sum()


def assert_matches_eager(tensors, grad_y, *options, function=None, wanted=(True,) * 5, **settings):
    function = function or pathnet.functional.two_layer_relu
    ours, plain = (functools.partial(f, **settings) for f in (function, eager))
    cases = (ours, tensors), (plain, tensors), (plain, to(tensors, torch.float64))
    results = [run(f, given, grad_y, *options, wanted=wanted) for f, given in cases]
    for index, (found, theirs, exact) in enumerate(zip(*results, strict=True)):
        if theirs is None:
            assert found is None, index
        else:
            assert_as_accurate(found, theirs, exact, index, scale=1.0)


def powered(power=3, k=1, **options):
    return TwoLayerReLU(4, 30, k, bias_scale=0.5, power=power, **options)


def by_eager(layer, x):
    return eager(x, *layer.weights, norm=layer.norm, power=layer.power)


def by_jacobians(layer, x, other=None):
    """The tangent kernel of the parameters that require gradients."""
    trained = {name: w for name, w in layer.named_parameters() if w.requires_grad}

    def jacobian(rows):
        def outputs(changed):
            return eager(rows, *layer.weights._replace(**changed), power=layer.power)[0]

        return torch.cat([j.flatten(2) for j in torch.func.jacrev(outputs)(trained).values()], 2)

    gram = torch.einsum("iap,jbp->ijab", jacobian(x), jacobian(x if other is None else other))
    return gram.detach().squeeze((2, 3))


@pytest.mark.parametrize("route", ["products", "formula"])
@pytest.mark.parametrize("norm", ["l1", "l2"])
@pytest.mark.parametrize("power", POWERS)
def test_results_and_gradients(power, norm, route):
    with pathnet.use_route(route):
        for k, biases in ((1, (True, False)), (3, (False, True))):
            tensors, grad_y = problem(37, 5, 70, k, biases=biases)
            for seeds in ((grad_y, 0.25), (grad_y, None), (None, 0.25)):
                assert_matches_eager(tensors, *seeds, power=power, norm=norm)


@pytest.mark.parametrize("route", ["mask", "dense", "sparse"])
def test_a_route_for_plain_relu_is_refused(route):
    with pathnet.use_route(route), pytest.raises(RuntimeError, match="at power 3"):
        powered()(torch.rand(5, 4))


@pytest.mark.parametrize("power", [0, 5, -1, 1.5, 2.0, True, "2", None])
def test_a_bad_power(power):
    layer, x = powered(), torch.rand(5, 4)
    layer.power = power
    for call in (
        lambda: powered(power),
        lambda: TwoLayerReLU.from_weights(*layer.weights, power=power),
        lambda: pathnet.functional.two_layer_relu(x, *layer.weights, power=power),
        lambda: layer(x),
        layer.path_norm,
        lambda: pathnet.FusedAdam(layer).train_step(x, x[:, 0]),
    ):
        with pytest.raises(ValueError, match=r"power is .*from 1 to 4"):
            call()


def test_the_norm_ignores_a_rescaling_that_keeps_the_function():
    layer, x, scale = powered(dtype=torch.float64), torch.rand(9, 4).double(), torch.rand(30) + 0.5
    b, c, a, _ = layer.weights
    other = b * scale[:, None], c * scale, a / scale.double() ** 3
    assert_close(
        TwoLayerReLU.from_weights(*map(torch.detach, other), power=3)(x, True), layer(x, True)
    )


def test_a_pickle_keeps_the_power_and_needs_a_release_that_knows_it(monkeypatch):
    layer, x = powered(), torch.rand(5, 4)
    stored, plain = pickle.dumps(layer), pickle.dumps(powered(1))
    for twin in (pickle.loads(stored), copy.deepcopy(layer), copy.copy(layer)):
        assert_close(twin(x, True), by_eager(layer, x))
        assert repr(twin).endswith("power=3)")
    monkeypatch.delattr(checks, "power_of")
    assert pickle.loads(plain).power == 1
    with pytest.raises(AttributeError, match="power_of"):
        pickle.loads(stored)


@pytest.mark.parametrize(("route", "used"), [("products", slice(1, 2)), ("formula", slice(2))])
def test_compile_sees_each_power(route, used):
    torch.compiler.reset()
    torch._C._set_deterministic_algorithms(False, warn_only=False)

    def total(x, *weights, function, power):
        return (sum(r.sum() for r in function(x, *weights, power=power)[used]),) * 2

    compiled = torch.compile(total, backend="aot_eager", fullgraph=True)
    tensors, fused = problem(9, 3, 33)[0], pathnet.functional.two_layer_relu
    with pathnet.use_route(route):
        for power in (2, 3):
            ours = functools.partial(compiled, function=fused, power=power)
            theirs = functools.partial(total, function=eager, power=power)
            assert_close(*(run(f, tensors, None)[3:6] for f in (ours, theirs)))


def test_export_tracing_and_torch_func():
    layer, x = powered(k=2), torch.rand(5, 4)
    expected = by_eager(layer, x)[0]
    assert_close(torch.export.export(layer, (x,)).module()(x), expected)
    assert_close(torch.fx.symbolic_trace(layer)(x), expected)
    functions = layer, lambda row: by_eager(layer, row)[0]
    assert_close(*(torch.func.vmap(torch.func.hessian(f))(x) for f in functions))


@pytest.mark.parametrize("whole_step", [True, False])
@pytest.mark.parametrize("kind", ["Adam", "SGD"])
def test_a_fused_optimiser_follows_a_change_of_power(kind, whole_step):
    layer, x = powered(2, 2), torch.rand(20, 4)
    twin = copy.deepcopy(layer)
    ours = getattr(pathnet, f"Fused{kind}")(layer, lr=1e-4, penalty=0.1)
    theirs = getattr(torch.optim, kind)(twin.parameters(), lr=1e-4)
    for layer.power in (2, 2, 3, 1):
        if whole_step:
            ours.train_step(x, x[:, :2])
        else:
            ours.zero_grad()
            F.mse_loss(layer(x), x[:, :2]).backward()
            ours.step()
        theirs.zero_grad()
        y, norm = eager(x, *twin.weights, power=layer.power)
        (F.mse_loss(y, x[:, :2]) + 0.1 * norm).backward()
        theirs.step()
        assert_close(layer.weights, twin.weights, rtol=0, atol=1e-6)


# ------------------------------------------------------------------------------- every public name

X = torch.rand(200, 4, generator=torch.Generator().manual_seed(0)) * 2 - 1
LABELS = (X[:, 0] > 0).float()


def same_function(layer, other, **tolerance):
    assert_close(other(X), by_eager(layer, X)[0], **tolerance)


def one_step(train):
    """`train` takes one step of SGD with the rate 0.01 and the penalty 0.1, and gives the layer."""

    def check(layer):
        y, norm = by_eager(layer, X)
        gradients = torch.autograd.grad(F.mse_loss(y[:, 0], LABELS) + 0.1 * norm, layer.weights[:3])
        expected = [w - 0.01 * g for w, g in zip(layer.weights, gradients, strict=False)]
        trained = train(layer)
        assert trained.power == 3
        assert_close(trained.weights[:3], expected)

    return check


def by_fit(layer, **options):
    options |= {"steps": 1, "batch_size": len(X), "shrink": False, "progress": False}
    return pathnet.fit(layer, X, LABELS, penalty=0.1, lr=0.01, method="sgd", **options).layer


def by_checkpoint(layer):
    by_fit(layer, checkpoint="run.pt")
    return pathnet.load_layer("run.pt")


def by_sgd(layer):
    pathnet.FusedSGD(layer, 0.01, 0.1).train_step(X, LABELS)
    return layer


def adam(layer):
    expected = F.mse_loss(by_eager(layer, X)[0][:, 0], LABELS)
    assert_close(pathnet.FusedAdam(layer).train_step(X, LABELS), expected)


def errors(layer):
    return ((by_eager(layer, X)[0][:, 0] > 0.5) != LABELS).double().mean().item()


def risk(layer):
    return (by_eager(layer, X)[0][:, 0] - LABELS).square().clamp(max=4).mean().item()


def near(found, expected):
    assert_close(*(torch.as_tensor(v).double() for v in (found, expected)), rtol=1e-5, atol=0)


def masses(layer):
    b, c, a, _ = layer.weights
    return (a[0].abs() * (b.abs().sum(1) + c.abs()) ** 3).detach().double()


def pruned(layer):
    corners, smaller = X.sign(), pathnet.prune(layer, 3.0)
    assert (smaller.power, smaller.width < layer.width) == (3, True)
    assert (smaller(corners) - layer(corners)).abs().max() <= 3.0


def subsampled(layer):
    drawn = pathnet.subsample(layer, 20_000)
    assert_close(drawn.path_norm(), layer.path_norm())
    same_function(layer, drawn, rtol=0, atol=3 * layer.path_norm().item() / 20_000**0.5)


def sharded(layer):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        same_function(layer, pathnet.shard(layer, dist.group.WORLD))
    finally:
        dist.destroy_process_group()


def tuned(layer):
    trials = pathnet.tune(layer, X, modes=["penalised"], seconds=0.2, progress=False).trials
    assert {trial.verdict for trial in trials} <= {"kept", "slower", "no time left"}
    assert "`tune`" in pathnet.plan_for(layer, X, return_path_norm=True).reason
    assert "`tune`" not in pathnet.plan_for(powered(1), X, return_path_norm=True).reason


def plotted(layer):
    with mock.patch("matplotlib.pyplot.figure") as figure:
        pathnet.plot_neurons(layer, (2, 2), most=1)
    title = figure.return_value.add_subplot.return_value.set_title.call_args.args[0]
    assert title.startswith(f"{masses(layer).max():.3g} ")


def in_a_model(function):
    def check(layer):
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4), layer)
        expected = by_eager(layer, model[:3](X))[0]
        changed = function(model)
        assert_close((changed if isinstance(changed, nn.Module) else model)(X), expected)

    return check


def planned(layer):
    assert pathnet.plan_for(layer, X, step=True).request.power == 3
    with pathnet.use_route("products"):
        assert pathnet.plan_for(layer, X).request.power == 3
        assert pathnet.backend_for(X, layer) == "reference"


def with_activity(layer):
    hidden = F.linear(X, *layer.weights[:2]).relu() ** 3
    assert_close(layer.with_activity(X), (by_eager(layer, X)[0], hidden.sum(0)))


HONOURED = {
    "FusedAdam": adam,
    "FusedSGD": one_step(by_sgd),
    "TwoLayerReLU.forward": lambda layer: assert_close(layer(X, True), by_eager(layer, X)),
    "TwoLayerReLU.path_norm": lambda layer: near(layer.path_norm().item(), masses(layer).sum()),
    "TwoLayerReLU.with_activity": with_activity,
    "backend_for": planned,
    "certify_held_out": lambda layer: near(
        pathnet.certify_held_out(layer, X, LABELS).empirical, errors(layer)
    ),
    "certify_held_out_regressor": lambda layer: near(
        pathnet.certify_held_out_regressor(layer, X, LABELS).empirical, risk(layer)
    ),
    "convert": in_a_model(lambda model: pathnet.convert(model)),
    "data.accuracy": lambda layer: near(pathnet.data.accuracy(layer, X, LABELS), 1 - errors(layer)),
    "fit": one_step(by_fit),
    "fuse": in_a_model(lambda model: pathnet.fuse(model)),
    "load_layer": one_step(by_checkpoint),
    "neuron_masses": lambda layer: near(pathnet.neuron_masses(layer), masses(layer)),
    "plan_for": planned,
    "plot_neurons": plotted,
    "prune": pruned,
    "shard": sharded,
    "subsample": subsampled,
    "tangent_kernel": lambda layer: assert_close(
        pathnet.tangent_kernel(layer, X[:9]), by_jacobians(layer, X[:9])
    ),
    "total_path_norm": lambda layer: near(
        pathnet.total_path_norm(nn.Sequential(layer)).item(), masses(layer).sum()
    ),
    "truncated_risk": lambda layer: near(pathnet.truncated_risk(layer, X, LABELS), risk(layer)),
    "tune": tuned,
    "unfuse": in_a_model(lambda model: [pathnet.fuse(model), pathnet.unfuse(model)]),
}
REFUSED = {
    "ProximalSGD": lambda layer: pathnet.ProximalSGD(layer, 0.1),
    "TwoLayerReLU.to_sequential": TwoLayerReLU.to_sequential,
    "certified_radius": lambda layer: pathnet.certified_radius(layer, X, threshold=0.5),
    "certify_classifier": lambda layer: pathnet.certify_classifier(layer, X, LABELS),
    "certify_regressor": lambda layer: pathnet.certify_regressor(layer, X, LABELS),
    "feature_masses": lambda layer: pathnet.feature_masses(layer),
    "network_path_norm": lambda layer: pathnet.network_path_norm(layer, X),
    "plot_masses": lambda layer: pathnet.plot_masses(layer),
    "prox_": lambda layer: pathnet.prox_(layer, 0.1),
    "prune_on_data": lambda layer: pathnet.prune_on_data(layer, [X]),
}
NOT_READERS = {
    # They hold a layer, or draw or describe its weights.
    *("FitResult", "ShortCode", "TwoLayerReLU.reset_parameters", "TwoLayerReLU.extra_repr"),
}


def names_that_take_a_layer(setting):
    """Functions that take the weights one by one must have the setting as an argument."""
    names = {name: getattr(pathnet, name) for name in pathnet.__all__}
    for module in ("data", "functional"):
        owner = names.pop(module)
        names |= {f"{module}.{name}": getattr(owner, name) for name in owner.__all__}
    takers = {"load_layer"}
    for name, function in names.items():
        parameters = inspect.signature(function).parameters.keys() if callable(function) else set()
        if "hidden_weight" in parameters:
            assert setting in parameters, name
        if parameters & {"layer", "model"}:
            takers.add(name)
    own = vars(TwoLayerReLU).items()
    takers |= {f"TwoLayerReLU.{n}" for n, f in own if inspect.isfunction(f) and n[0] != "_"}
    return takers - NOT_READERS


def test_each_name_that_takes_a_layer_is_listed():
    assert names_that_take_a_layer("power") == {*HONOURED, *REFUSED}


@pytest.mark.parametrize("name", [*HONOURED, *REFUSED])
def test_a_public_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name in HONOURED:
        HONOURED[name](powered())
    else:
        with pytest.raises((TypeError, ValueError), match="power"):
            REFUSED[name](powered())
