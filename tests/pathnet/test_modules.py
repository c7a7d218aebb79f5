"""Code that reads the weights honours the rest of the module, or refuses it by name."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils import prune as torch_prune
from torch.testing import assert_close

import pathnet
from pathnet import TwoLayerReLU
from tests.oracle import assert_equal
from tests.pathnet.test_layer import block

X = torch.rand(120, 8, generator=torch.Generator().manual_seed(0))
Y = (X[:, :1] > 0.5).float()

READERS = {
    "certify_classifier": lambda layer: pathnet.certify_classifier(layer, X, Y).bound,
    "certify_regressor": lambda layer: pathnet.certify_regressor(layer, X, Y).bound,
    "truncated_risk": lambda layer: pathnet.truncated_risk(layer, X, Y),
    "certified_radius": lambda layer: pathnet.certified_radius(layer, X, threshold=0.5),
    "prune": lambda layer: pathnet.prune(layer, 0.3)(X),
    "subsample": lambda layer: pathnet.subsample(layer, 9, torch.Generator().manual_seed(0))(X),
    "neuron_masses": pathnet.neuron_masses,
    "feature_masses": pathnet.feature_masses,
}


def fitted(layer):
    return pathnet.fit(layer, X, Y, penalty=1e-3, steps=60, seed=0, progress=False).layer(X)


class Normalised(TwoLayerReLU):
    def forward(self, x):
        return super().forward((x - 1) / 5)


def with_hook(kind, hook):
    layer = TwoLayerReLU(8, 30)
    getattr(layer, f"register_{kind}_hook")(hook)
    return layer


def patched():
    layer = TwoLayerReLU(8, 30)
    layer.forward = lambda x: 2 * TwoLayerReLU.forward(layer, x)
    return layer


CHANGED = {
    "subclass": lambda: Normalised(8, 30),
    "patched": patched,
    "scaled output": lambda: with_hook("forward", lambda _, __, y: y / 30),
    "scaled input": lambda: with_hook("forward_pre", lambda _, inputs: (inputs[0] / 5,)),
    "a clamp that does not bite here": lambda: with_hook(
        "forward", lambda _, __, y: y.clamp(max=1e9)
    ),
    "in place": lambda: with_hook("forward", lambda _, __, y: y.mul_(0.5)),
}


WITHOUT_DATA, MASSES = ("prune", "subsample"), ("neuron_masses", "feature_masses")


@pytest.mark.parametrize("change", CHANGED)
@pytest.mark.parametrize("reader", [*READERS, "fit"])
def test_another_function_is_refused(reader, change):
    layer, read = CHANGED[change](), READERS.get(reader, fitted)
    if change in ("subclass", "patched"):
        reason = "own forward"
    elif reader in MASSES:  # which, like the norm, are the weights'
        return assert_equal([read(layer)], [read(TwoLayerReLU.from_weights(*layer.weights))])
    elif reader in WITHOUT_DATA:
        with pytest.warns(UserWarning, match=f"{reader} returns a copy with no hooks") as warned:
            found = read(layer)
        assert warned[0].filename == __file__
        return assert_equal([found], [read(TwoLayerReLU.from_weights(*layer.weights))])
    else:
        reason = "hook that changes"
    with pytest.raises((TypeError, ValueError), match=f"{reader} .*{reason}"):
        read(layer)


def test_a_global_hook_and_one_that_acts_only_on_the_data_are_found():
    layer = with_hook("forward", lambda _, inputs, y: -y if len(inputs[0]) > 100 else None)
    with pytest.raises(ValueError, match="changes the output"):
        READERS["certify_classifier"](layer)
    for read in (READERS["certified_radius"], fitted):
        with (
            nn.modules.module.register_module_forward_hook(lambda _, __, y: -y),
            pytest.raises(ValueError, match="hook"),
        ):
            read(TwoLayerReLU(8, 30))


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("reader", [*(r for r in READERS if r not in WITHOUT_DATA), "fit"])
def test_a_hook_that_observes_keeps_working(reader):
    plain, seen, gradients = TwoLayerReLU(8, 30), [], []
    watched = copy.deepcopy(plain)
    watched.register_forward_hook(lambda _, inputs, y: seen.append(inputs[0]))
    watched.register_full_backward_hook(lambda *_: None)
    watched.hidden_weight.register_hook(gradients.append)
    read = READERS.get(reader, fitted)
    assert_close(read(watched), read(plain), rtol=0, atol=0)
    assert all((x[:, None] == X).all(2).any(1).all() for x in seen)  # only the user's own rows
    assert (len(seen), len(gradients)) == (
        (60 + 1, 60) if reader == "fit" else (reader not in MASSES, 0)
    )


def test_a_checkpoint_shows_the_loss_only_the_layers_outputs(tmp_path):
    layer, seen = TwoLayerReLU(8, 30, init_scale=1e-3), []

    def loss(y, target):
        seen.append(y.abs().max().item())
        return F.mse_loss(y, target)

    options = {"steps": 2, "lr": 1e-6, "shrink": False, "checkpoint": tmp_path / "run"}
    for resume in (False, True):
        pathnet.fit(layer, X, Y, penalty=0, loss=loss, resume=resume, progress=False, **options)
    assert max(seen) < 1.1 * layer(X).abs().max()


class Doubling(nn.Module):
    def forward(self, weight):
        return 2 * weight


@pytest.mark.parametrize("how", ["pruning hook", "parametrization"])
def test_computed_weights_are_read_as_a_call_would_compute_them(how):
    layer = TwoLayerReLU(8, 30)
    if how == "parametrization":
        parametrize.register_parametrization(layer, "hidden_weight", Doubling())
    else:
        torch_prune.l1_unstructured(layer, "hidden_weight", 0.5)

    def stale():
        for parameter in layer.parameters():
            parameter.data.mul_(1.1)
        return layer

    for read in [*READERS.values(), pathnet.total_path_norm]:
        found = read(stale())
        layer(X)
        assert_close(found, read(TwoLayerReLU.from_weights(*layer.weights.map(torch.detach))))
    for train in (fitted, pathnet.FusedAdam, lambda own: pathnet.prox_(own, 0.1)):
        with pytest.raises(TypeError, match="cannot update hidden_weight"):
            train(layer)


def test_weights_that_an_unknown_hook_computes():
    layer = TwoLayerReLU(8, 30)
    source = layer._parameters.pop("hidden_weight")
    layer.hidden_weight = source.detach()
    layer.register_forward_pre_hook(
        lambda own, _: setattr(own, "hidden_weight", F.dropout(source, 0.5, own.training))
    )
    with pytest.raises(TypeError, match="set by a forward pre-hook"):
        layer.path_norm()
    with pytest.raises(TypeError, match="set by a forward pre-hook"):
        pathnet.neuron_masses(layer)
    with pytest.raises(ValueError, match="from call to call"):
        READERS["certify_classifier"](layer)
    certificate = pathnet.certify_classifier(layer.eval(), X, Y, threshold=0)
    assert certificate.norm == pytest.approx(layer(X, True)[1].item())


def test_a_subclass_with_its_own_forward_needs_its_own_norm():
    class Declared(Normalised):
        def path_norm(self):
            return super().path_norm() / 5

    with pytest.raises(TypeError, match="Normalised has a forward of its own"):
        pathnet.total_path_norm(Normalised(8, 3))
    layer = Declared(8, 3)
    assert pathnet.total_path_norm(layer) == layer.path_norm()
    with pytest.raises(TypeError, match="Declared has its own"):
        pathnet.prox_(layer, 0.1)
    with pytest.raises(ValueError, match="forward of its own"):
        layer.to_sequential()


def test_a_subclass_that_adds_no_forward_keeps_its_class():
    class Named(TwoLayerReLU):
        title = "head"

    layer = Named(8, 30)
    trained = pathnet.fit(layer, X, Y, penalty=1e-3, steps=5, progress=False).layer
    assert type(trained) is type(pathnet.prune(layer, 0.1)) is Named


def masked_gradient():
    layer = TwoLayerReLU(8, 30)
    layer.hidden_weight.register_hook(lambda gradient: gradient * (torch.arange(8) < 4))
    return layer


@pytest.mark.parametrize("make", [*CHANGED.values(), masked_gradient])
def test_train_step_follows_what_the_module_does(make):
    def steps(fused):
        torch.manual_seed(0)
        layer = make()
        optimizer = (
            pathnet.FusedAdam(layer, penalty=0.01)
            if fused
            else torch.optim.Adam(layer.parameters())
        )
        for _ in range(2):
            if fused:
                loss = optimizer.train_step(X, Y)
            else:
                optimizer.zero_grad()
                ((loss := F.mse_loss(layer(X), Y)) + 0.01 * layer.path_norm()).backward()
                optimizer.step()
        return loss, layer.weights

    assert_close(steps(True), steps(False))


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize(
    "make", [masked_gradient, lambda: with_hook("full_backward_pre", lambda _, g: (2 * g[0],))]
)
def test_fit_refuses_a_hook_that_changes_a_gradient(make):
    with pytest.raises(ValueError, match="changes a gradient"):
        fitted(make())


@pytest.mark.parametrize(
    "train", [fitted, pathnet.FusedAdam, lambda layer: pathnet.prox_(layer, 0.1)]
)
def test_tied_weights_are_refused_by_training(train):
    weight, table = torch.randn(30, 8), torch.randn(30, 9)
    with pytest.raises(ValueError, match="hidden_weight is tied to output_weight"):
        train(TwoLayerReLU.from_weights(weight, None, weight.T[:1]))
    with pytest.raises(ValueError, match="hidden_bias is tied to itself"):
        train(TwoLayerReLU.from_weights(weight, torch.ones(1).expand(30), torch.ones(1, 30)))
    train(TwoLayerReLU.from_weights(table[:, :8], table[:, 8], torch.ones(1, 30)))


@pytest.mark.parametrize("reaches", ["the weights", "another parameter"])
@pytest.mark.parametrize("how", ["train_step", "adam", "proximal"])
def test_a_loss_that_reaches_another_tensor_is_refused(how, reaches):
    layer = TwoLayerReLU(8, 30)
    before, other = (
        copy.deepcopy(layer),
        layer.hidden_weight if reaches == "the weights" else nn.Parameter(torch.ones(())),
    )

    def loss(y, target):
        return F.mse_loss(y, target) + other.square().sum()

    def train():
        if how == "train_step":
            return pathnet.FusedAdam(layer).train_step(X, Y, loss)
        return pathnet.fit(layer, X, Y, penalty=0, loss=loss, method=how, progress=False)

    with pytest.raises(ValueError, match="loss also depends on a Parameter"):
        train()
    assert_equal(layer.weights, before.weights)


class Head(nn.Sequential):
    def __init__(self):
        super().__init__(*block())
        self.temperature = nn.Parameter(torch.ones(()))


def test_convert_keeps_a_sequentials_class_and_state():
    plain = block()
    plain.register_buffer("prior", torch.zeros(3))
    for model in (Head(), plain):
        x, old = torch.randn(4, 7), copy.deepcopy(model)
        assert pathnet.convert(model) is model
        assert isinstance(model[0], TwoLayerReLU)
        model.load_state_dict(old.state_dict())
        assert_close(model(x), old(x))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda model: model[0].register_buffer("scale", torch.ones(1)), "also holds scale"),
        (lambda model: setattr(model[2], "note", "frozen"), "the attribute note"),
        (lambda model: model[0].register_state_dict_pre_hook(lambda *_: None), "hooks"),
        (lambda model: model[2].double(), "float64"),
        (lambda model: model.__setitem__(2, nn.Linear(5, 1)), "output_weight has shape"),
        (lambda model: model.register_module("1", None), "NoneType"),
        (lambda model: setattr(model, "forward", lambda x: x), "forward of its own"),
        (pathnet.fuse, "is fused"),
    ],
)
def test_convert_leaves_what_it_cannot_replace_exactly(spoil, reason):
    model = block()
    spoil(model)
    parts = list(model)
    with pytest.warns(UserWarning, match=f"replaced nothing: .*{reason}"):
        assert list(pathnet.convert(model)) == parts


SCALED_READERS = {
    **{name: READERS[name] for name in ("certified_radius", *WITHOUT_DATA, *MASSES)},
    "total_path_norm": pathnet.total_path_norm,
    "network_path_norm": lambda layer: pathnet.network_path_norm(layer, X),
    "prune_on_data": lambda layer: pathnet.prune_on_data(layer, [X])(X),
    "pruning_errors": lambda layer: pathnet.prune_on_data(layer, [X]).pruning_errors,
    "plot_masses": lambda layer: pathnet.plot_masses(layer).axes[0].lines[0].get_ydata(),
    "plot_neurons": lambda layer: float(
        pathnet.plot_neurons(layer, (2, 4), most=1).axes[0].get_title().split()[0]
    ),
}


@pytest.mark.parametrize("scale", [1 / 32, 4])
@pytest.mark.parametrize("reader", SCALED_READERS)
def test_an_output_scale_counts_as_part_of_the_output_weights(reader, scale):
    layer = TwoLayerReLU(8, 30, output_bias=True, bias_scale=1.0, output_scale=scale)
    nn.init.ones_(layer.output_bias)
    merged = TwoLayerReLU.from_weights(*layer.function_weights.map(torch.detach))
    assert_close(SCALED_READERS[reader](layer), SCALED_READERS[reader](merged))
