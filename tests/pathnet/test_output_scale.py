"""An output scale is honoured, or refused by name. Nothing ignores it."""

import copy
import functools
import io
import math
import pickle
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import pathnet
from pathnet import TwoLayerReLU
from pathnet.dispatch import checks
from tests.oracle import fused, problem
from tests.pathnet.test_powers import (
    LABELS,
    X,
    assert_matches_eager,
    eager,
    names_that_take_a_layer,
)

SCALE = 0.3
ROUTES = [("mask", 1), ("dense", 3), ("sparse", 3), ("streamed", 3), ("products", 3)]
ROUTES += [("formula", 3)]


def scaled_layer(output_scale=SCALE):
    draws = torch.Generator().manual_seed(0)
    layer = TwoLayerReLU(
        4, 30, output_bias=True, bias_scale=0.5, generator=draws, output_scale=output_scale
    )
    nn.init.constant_(layer.output_bias, 0.25)
    return layer


@pytest.mark.parametrize("norm", ["l1", "l2"])
@pytest.mark.parametrize(("route", "k"), ROUTES)
def test_each_route_with_either_result_or_both(route, k, norm):
    tensors, grad_y = problem(37, 5, 53, k)
    with pathnet.use_route(route):
        for grad_outputs in [(grad_y, 0.25), (grad_y, None), (None, 0.25)]:
            assert_matches_eager(tensors, *grad_outputs, norm=norm, output_scale=SCALE)


@pytest.mark.parametrize("k", [1, 3])
def test_each_back_end(device, k):
    tensors, grad_y = problem(37, 5, 53, k, device=device)
    assert_matches_eager(tensors, grad_y, output_scale=SCALE)

    def norm_alone(x, *weights, **settings):
        return fused(x, *weights, **settings)[0], pathnet.functional.path_norm(
            *weights[:3], **settings
        )

    assert_matches_eager(tensors, None, function=norm_alone, output_scale=SCALE)


def test_the_kernels_get_the_stored_weights():
    """A scaled copy of the output weights would cost a pass, and a node in the graph."""
    layer = scaled_layer()
    with pathnet.use_route("mask"):
        y = layer(X)
    nodes = [node for node, _ in y.grad_fn.next_functions if node is not None]
    assert [id(node.variable) for node in nodes] == [id(p) for p in layer.parameters()]


@pytest.mark.parametrize("route", ["mask", "products", "formula"])
def test_a_small_scale_does_not_underflow_in_float16(route):
    ones = torch.ones(2048, 1, dtype=torch.float16)
    layer = TwoLayerReLU.from_weights(ones, None, 2**-10 * ones.T, output_scale=2**-16)
    with pathnet.use_route(route):
        y, norm = layer(ones[:1], return_path_norm=True)
    assert y.item() == norm.item() == pathnet.neuron_masses(layer).sum().item() == 2**-15
    assert layer.function_weights.output_weight.sum().item() == 2**-15


@pytest.mark.slow
@pytest.mark.parametrize(("route", "used"), [("mask", slice(2)), ("products", slice(1, 2))])
def test_compile_sees_each_scale(route, used):
    torch.compiler.reset()
    torch._C._set_deterministic_algorithms(False, warn_only=False)
    layer = copy.copy(scaled_layer())

    def total(x):
        return sum(result.sum() for result in layer(x, True)[used]) + layer.path_norm()

    compiled, parameters = torch.compile(total, backend="aot_eager", fullgraph=True), layer.weights
    with pathnet.use_route(route):
        for scale in (0.7, 2, None):
            results = compiled(X), total(X)
            assert_close(*results)
            assert_close(*(torch.autograd.grad(r, parameters[:3]) for r in results))
            layer.output_scale = scale


def test_export_and_torch_func():
    layer = scaled_layer()
    plain = functools.partial(by_eager, layer)
    assert_close(torch.export.export(layer, (X,)).module()(X), plain(X)[0])
    assert_close(torch.func.jacrev(layer)(X[0]), torch.func.jacrev(plain)(X[0])[0])


@pytest.mark.parametrize("value", [0.0, -1.0, math.inf, math.nan, True, "1", None, torch.ones(())])
def test_a_bad_scale_is_named(value):
    layer, changed = scaled_layer(), scaled_layer(1.0)
    changed(X)
    changed.output_scale = value
    for call in [
        lambda: scaled_layer(value),
        lambda: TwoLayerReLU.from_weights(*layer.weights, output_scale=value),
        lambda: fused(X, *layer.weights, output_scale=value),
        lambda: pathnet.functional.path_norm(*layer.weights[:3], output_scale=value),
        lambda: changed(X),
        lambda: changed.function_weights,
    ]:
        with pytest.raises((TypeError, ValueError), match="output_scale is"):
            call()


@pytest.mark.parametrize("value", [2, np.float32(2), np.int64(2), Fraction(2)])
def test_any_real_number_serves(value):
    assert_close(scaled_layer(value)(X, True), scaled_layer(2.0)(X, True), rtol=0, atol=0)


def test_a_pickle_keeps_the_scale_and_needs_a_release_that_knows_it(monkeypatch):
    layer, file = scaled_layer(), io.BytesIO()
    stored, plain = pickle.dumps(layer), pickle.dumps(scaled_layer(1.0))
    torch.save(layer, file)
    file.seek(0)
    with torch.serialization.safe_globals([TwoLayerReLU, checks.output_scale_of]):
        loaded = torch.load(file, weights_only=True)
    for twin in (pickle.loads(stored), loaded, copy.deepcopy(layer), copy.copy(layer)):
        assert_close(twin(X, True), by_eager(layer, X))
        assert repr(twin).endswith("output_scale=0.3)")
    monkeypatch.delattr(checks, "output_scale_of")
    assert pickle.loads(plain).output_scale == 1
    with pytest.raises(AttributeError, match="output_scale_of"):
        pickle.loads(stored)


def test_a_state_dict_keeps_the_scale_and_needs_a_release_that_knows_it():
    model, twin = (
        nn.Sequential(scaled_layer(1 / 3)),
        nn.Sequential(TwoLayerReLU(4, 30, 1, output_bias=True)),
    )
    stored = safetensors.torch.save(model.state_dict())
    twin.load_state_dict(state := safetensors.torch.load(stored))
    assert twin[0].output_scale == 1 / 3
    assert_close(twin(X), model(X), rtol=0, atol=0)
    as_released = mock.patch.object(
        TwoLayerReLU, "_load_from_state_dict", nn.Module._load_from_state_dict
    )
    with as_released, pytest.raises(RuntimeError, match=r"Unexpected key.*0\.output_scale"):
        twin.load_state_dict(state)
    for wrong in (torch.zeros(()), torch.ones(2)):
        with pytest.raises((TypeError, ValueError), match="output_scale is"):
            twin.load_state_dict(state | {"0.output_scale": wrong})


def test_a_state_dict_without_a_scale_sets_the_weights_alone():
    plain, layer = scaled_layer(1.0), TwoLayerReLU(4, 30, output_bias=True, output_scale=SCALE)
    assert list(plain.state_dict()) == list(plain.weights._fields)
    layer.load_state_dict(plain.to_sequential().state_dict())
    assert_close(layer(X, True), scaled_layer()(X, True))


def test_a_certificate_is_not_for_the_rounded_product():
    """In float32, s · A rounds to 1. The layer's norm is above 1, and needs the next level."""
    one = torch.ones(1, 1)
    layer = TwoLayerReLU.from_weights(one, None, one.clone(), output_scale=1 + 2**-30)
    found = pathnet.certify_regressor(layer, one, one)
    assert (found.norm, found.level) == (1 + 2**-30, 2)
    # In float64 this row is right. As the layer rounds it, it is a tie.
    assert pathnet.certify_held_out(layer, one, one, threshold=1.0).empirical == 1
    assert pathnet.truncated_risk(layer, one, one) == 2.0**-60


# ------------------------------------------------------------------------------- every public name


def by_eager(layer, x):
    return eager(x, *layer.weights, output_scale=layer.output_scale)


def of_the_function(read, **tolerance):
    """`read` must give the same as for a plain layer of s · A, and not as for one of A."""

    def check(layer):
        folded, ignored = scaled_layer(1.0), scaled_layer(1.0)
        folded.output_weight.detach().mul_(SCALE)
        found, expected, wrong = (read(each) for each in (layer, folded, ignored))
        assert_close(found, expected, **tolerance or {"rtol": 1e-4, "atol": 1e-6})
        with pytest.raises(AssertionError):
            assert_close(found, wrong, rtol=1e-2, atol=1e-6)

    return check


def certified(certify):
    return of_the_function(lambda layer: certify(layer, X, LABELS).empirical)


def narrowed(narrow):
    def read(layer):
        smaller = narrow(layer)
        assert smaller.width < layer.width
        assert smaller.output_scale == layer.output_scale
        return smaller(X, True)

    return of_the_function(read)


def in_a_model(change):
    def read(layer):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4), layer)
        changed = change(model)
        return (changed if isinstance(changed, nn.Module) else model)(X)

    return of_the_function(read)


def sharded(layer):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        return pathnet.shard(layer, dist.group.WORLD)(X, True)
    finally:
        dist.destroy_process_group()


def plotted_neuron_mass(layer):
    with mock.patch("matplotlib.pyplot.figure") as figure:
        pathnet.plot_neurons(layer, (2, 2), most=1)
    return float(
        figure.return_value.add_subplot.return_value.set_title.call_args.args[0].split()[0]
    )


def plotted_masses(layer):
    import matplotlib.pyplot as plt

    figure = pathnet.plot_masses(layer)
    plt.close(figure)
    return torch.tensor([axes.dataLim.get_points().tolist() for axes in figure.axes])


def trains_as(make_optimizer, train):
    """Three steps with the penalty 0.1 must move the stored weights as PyTorch's optimiser does."""

    def check(layer):
        twin = copy.deepcopy(layer)
        optimizer = make_optimizer(twin.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            y, norm = by_eager(twin, X)
            (F.mse_loss(y[:, 0], LABELS) + 0.1 * norm).backward()
            optimizer.step()
        trained = train(layer)
        assert trained.output_scale == SCALE
        assert_close(trained.weights, twin.weights)

    return check


SGD = functools.partial(torch.optim.SGD, lr=0.01, weight_decay=0.5)
ADAM = functools.partial(torch.optim.Adam, lr=0.01)


def stepped(optimizer):
    for _ in range(3):
        optimizer.train_step(X, LABELS)
    return optimizer.layer


def fitted(layer, **options):
    options |= {"steps": 3, "batch_size": len(X), "shrink": False, "progress": False}
    options |= {"method": "sgd", "lr": 0.01, "weight_decay": 0.5, "schedule": "constant"}
    return pathnet.fit(layer, X, LABELS, penalty=0.1, **options).layer


def checkpointed(layer):
    fitted(layer, checkpoint="run.pt")
    return pathnet.load_layer("run.pt")


def proximal(take_step):
    """The step of t times the scaled norm is that of s t times the stored weights' norm."""

    def check(layer):
        plain = scaled_layer(1.0)
        take_step(layer, 0.1)
        pathnet.prox_(plain, SCALE * 0.1)
        assert_close(layer.weights, plain.weights)

    return check


def tangent_kernel(layer):
    rows = [torch.autograd.grad(by_eager(layer, x)[0], layer.weights) for x in X[:5]]
    jacobian = torch.stack([torch.cat([g.flatten() for g in row]) for row in rows])
    assert_close(pathnet.tangent_kernel(layer, X[:5]), jacobian @ jacobian.T)


def planned(layer):
    with pathnet.use_route("mask"):
        for step in (False, True):
            assert pathnet.plan_for(layer, X, step=step).request.output_scale == SCALE
        assert pathnet.backend_for(X, layer) == "cpu"


def tuned(layer):
    trials = pathnet.tune(layer, X, modes=["penalised", "step"], seconds=0.3, progress=False).trials
    assert {trial.verdict for trial in trials} <= {"kept", "slower", "no time left"}
    assert "`tune`" in pathnet.plan_for(layer, X, return_path_norm=True).reason
    assert_close(layer(X, True), by_eager(layer, X))


HONOURED = {
    "FusedAdam": trains_as(ADAM, lambda layer: stepped(pathnet.FusedAdam(layer, 0.01, 0.1))),
    "FusedSGD": trains_as(SGD, lambda layer: stepped(pathnet.FusedSGD(layer, 0.01, 0.1, 0.0, 0.5))),
    "ProximalSGD": proximal(lambda layer, t: pathnet.ProximalSGD(layer, t, 1.0).step()),
    "TwoLayerReLU.forward": of_the_function(lambda layer: layer(X, True)),
    "TwoLayerReLU.path_norm": of_the_function(TwoLayerReLU.path_norm),
    "TwoLayerReLU.with_activity": of_the_function(lambda layer: layer.with_activity(X)),
    "backend_for": planned,
    "certified_radius": of_the_function(
        lambda layer: pathnet.certified_radius(layer, X, threshold=0.5)
    ),
    "certify_classifier": of_the_function(
        lambda layer: pathnet.certify_classifier(layer, X, LABELS).norm
    ),
    "certify_held_out": certified(pathnet.certify_held_out),
    "certify_held_out_regressor": certified(pathnet.certify_held_out_regressor),
    "certify_regressor": certified(pathnet.certify_regressor),
    "convert": in_a_model(lambda model: pathnet.convert(model)),
    "data.accuracy": of_the_function(lambda layer: pathnet.data.accuracy(layer, X, LABELS)),
    "feature_masses": of_the_function(lambda layer: pathnet.feature_masses(layer)),
    "fit": trains_as(SGD, fitted),
    "fuse": in_a_model(lambda model: pathnet.fuse(model)),
    "load_layer": trains_as(SGD, checkpointed),
    "network_path_norm": of_the_function(lambda layer: pathnet.network_path_norm(layer, X)),
    "neuron_masses": of_the_function(lambda layer: pathnet.neuron_masses(layer)),
    "plan_for": planned,
    "plot_masses": of_the_function(plotted_masses),
    "plot_neurons": of_the_function(plotted_neuron_mass),
    "prox_": proximal(lambda layer, t: pathnet.prox_(layer, t)),
    "prune": narrowed(lambda layer: pathnet.prune(layer, 0.5)),
    "prune_on_data": narrowed(lambda layer: pathnet.prune_on_data(layer, [X])),
    "shard": of_the_function(sharded),
    "subsample": narrowed(
        lambda layer: pathnet.subsample(layer, 10, torch.Generator().manual_seed(0))
    ),
    "tangent_kernel": tangent_kernel,
    "total_path_norm": of_the_function(lambda layer: pathnet.total_path_norm(nn.Sequential(layer))),
    "truncated_risk": of_the_function(lambda layer: pathnet.truncated_risk(layer, X, LABELS)),
    "tune": tuned,
    "unfuse": in_a_model(lambda model: [pathnet.fuse(model), pathnet.unfuse(model)]),
}
REFUSED = {"TwoLayerReLU.to_sequential": TwoLayerReLU.to_sequential}


def test_each_name_that_takes_a_layer_is_listed():
    assert names_that_take_a_layer("output_scale") == {*HONOURED, *REFUSED}


@pytest.mark.parametrize("name", [*HONOURED, *REFUSED])
def test_a_public_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name in HONOURED:
        HONOURED[name](scaled_layer())
    else:
        with pytest.raises(ValueError, match="output_scale"):
            REFUSED[name](scaled_layer())


class ScalesItself(TwoLayerReLU):
    """A subclass as it was written before the layer had an output scale."""

    def __init__(self):
        super().__init__(X.shape[1], 6)
        self.output_scale = 0.25

    def forward(self, x):
        return self.output_scale * super().forward(x)


def test_a_subclass_that_applies_its_own_output_scale_is_not_scaled_twice():
    with pytest.warns(UserWarning, match="ScalesItself has its own forward"):
        layer = ScalesItself().to(X.dtype)
    plain = TwoLayerReLU.from_weights(*layer.weights)
    for each in layer, pickle.loads(pickle.dumps(layer)):
        assert_close(each(X), 0.25 * plain(X))
        assert_close(each.path_norm(), plain.path_norm())
    assert list(layer.state_dict()) == list(plain.state_dict())


def test_a_subclass_with_its_own_forward_gets_the_scale_that_it_passes_on():
    class Shifted(TwoLayerReLU):
        def forward(self, x):
            return super().forward(x) + 1

    layer, other = (Shifted(X.shape[1], 6, output_scale=s, dtype=X.dtype) for s in (0.25, 1.0))
    other.load_state_dict(layer.state_dict())
    for each in layer, other:
        assert each.output_scale == each.applied_scale == 0.25
        assert_close(each(X), 0.25 * TwoLayerReLU.from_weights(*layer.weights)(X) + 1)
