"""Code that an error or a report suggests runs, and keeps the function and its norm."""

import math
import re

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import pathnet
from pathnet import TwoLayerReLU
from tests.pathnet.models import Own, mlp

pytestmark = pytest.mark.filterwarnings("ignore:fuse changed nothing")

X = torch.linspace(-2, 2, 40).view(5, 8).sin()


def suggested(pattern, call, *args):
    with pytest.raises((TypeError, ValueError, OverflowError)) as raised:
        call(*args)
    return re.search(pattern, str(raised.value))[1]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.act, self.second = nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2, False)


class Decorated(Net):
    @torch.autocast("cpu", enabled=False)
    def forward(self, x):
        return self.second(self.act(self.first(x)))


class InAHelper(Net):
    def feed(self, x):
        return self.second(torch.relu(self.first(x)))

    def forward(self, x):
        return self.feed(x)


class Scaled(Net):
    @torch.autocast("cpu", enabled=False)
    def forward(self, x):
        return self.second(torch.relu(self.first(x)) / 4)


class Squared(Net):
    def forward(self, x):
        return self.second(self.act(self.first(x)) ** 2)


def assert_named_rightly(model, blocks):
    expected = model(X)
    pathnet.fuse(model, blocks=blocks)
    assert_close(model(X), expected)
    assert_close(pathnet.total_path_norm(model), pathnet.network_path_norm(model, X).float())


def test_the_block_that_the_report_suggests():
    model = nn.Sequential(nn.Identity(), Decorated())
    code = re.search(r"blocks=(.*)", pathnet.fuse(model).skipped["1.first"])[1]
    assert_named_rightly(model, eval(code))


def test_the_reports_general_rule_for_naming_a_block():
    code = re.search(r"blocks=(\{.*\})", str(pathnet.fuse(model := InAHelper())))[1]
    assert_named_rightly(model, eval(code.replace("its class", "InAHelper")))


@pytest.mark.parametrize("cls", [Scaled, Squared])
def test_no_block_is_suggested_where_its_norm_would_be_wrong(cls):
    report = pathnet.fuse(cls())
    assert list(report.skipped) == ["first", "second"]
    assert not any("blocks=" in reason for reason in report.skipped.values())


class Logged(TwoLayerReLU):
    def forward(self, x):
        self.last_input = x
        return super().forward(x)


@pytest.mark.parametrize("options", [{}, {"norm": "l2", "power": 2, "output_scale": 0.1}], ids=str)
def test_the_plain_layer_that_an_error_suggests(options):
    layer = Logged(8, 16, 2, output_bias=True, bias_scale=1.0, **options)
    plain = eval(suggested(r"(TwoLayerReLU\.from_weights\(.*\))", pathnet.prune, layer, 0))
    assert_close((plain(X), plain.path_norm()), (layer(X), layer.path_norm()))
    assert_close(pathnet.prune(plain, 0)(X), layer(X))


def test_the_path_norm_that_an_error_suggests_for_a_subclass():
    code = suggested("`(def .*)`", pathnet.total_path_norm, Logged(8, 16))
    exec(f"class Mended(Logged):\n    {code}", scope := {"Logged": Logged})
    layer = scope["Mended"](8, 16, output_scale=0.25)
    assert_close(pathnet.total_path_norm(layer), pathnet.network_path_norm(layer, X).float())


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("tool", [torch.jit.script, pathnet.convert])
@pytest.mark.filterwarnings("error:convert replaced nothing")
def test_unfusing_as_suggested(tool):
    pathnet.fuse(model := mlp()[5:])
    expected = model(X), pathnet.total_path_norm(model)
    with pytest.raises((TypeError, UserWarning)) as raised:
        tool(model)
    eval(re.search(r"call (.*) first", str(raised.value))[1])
    assert_close((tool(model)(X), pathnet.total_path_norm(model)), expected)


def test_removing_a_mask_as_suggested():
    layer = prune.l1_unstructured(TwoLayerReLU(8, 16), "hidden_weight", 0.5)
    expected = layer(X, return_path_norm=True)
    remove = eval(suggested(r"as (torch\S*) does", pathnet.prune_on_data, layer, [X]))
    whole = pathnet.prune_on_data(remove(layer, "hidden_weight"), [X], keep=1)
    assert_close(whole(X, return_path_norm=True), expected)


def test_eval_mode_as_suggested():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), Own())
    expected = model.eval()(X), pathnet.network_path_norm(model, X)
    eval("model." + suggested(r"call (\S*)", pathnet.network_path_norm, model.train(), X))
    assert_close((model(X), pathnet.network_path_norm(model, X)), expected)


def test_fusing_a_sequential_that_cannot_be_replaced_as_suggested():
    model = mlp().eval()
    expected = model(X), pathnet.total_path_norm(model)
    eval(suggested(r"use (pathnet\S*)", TwoLayerReLU.from_sequential, model))(model)
    assert_close((model(X), pathnet.total_path_norm(model)), expected)


def test_widening_a_16_bit_layer_as_suggested():
    layer = TwoLayerReLU(8, 16, 2, dtype=torch.bfloat16)
    expected = layer(X.bfloat16(), return_path_norm=True)
    wide = eval(suggested("`(.*)`", pathnet.certified_radius, layer, X))
    assert pathnet.certified_radius(wide, X).all()
    assert_close(wide(X, True), expected, check_dtype=False, rtol=2**-6, atol=2**-5)


def test_the_logarithm_that_an_overflow_suggests():
    weight = torch.full((1, 1), 2.0**100)
    model = nn.Sequential(*[TwoLayerReLU.from_weights(weight, None, weight) for _ in range(6)])
    option = suggested(r"pass (.*)", pathnet.network_path_norm, model, X[:, :1])
    logarithm = eval(f"pathnet.network_path_norm(model, X[:, :1], {option})")
    assert logarithm.item() == pytest.approx(1200 * math.log(2))


@pytest.mark.parametrize(
    ("refusing", "arguments"),
    [
        (pathnet.feature_masses, {"neuron_masses": ()}),
        (lambda layer: pathnet.prune_on_data(layer, [X]), {"prune": (0.0,)}),
        (lambda layer: pathnet.network_path_norm(layer, X), {"total_path_norm": ()}),
        (
            lambda layer: pathnet.certify_regressor(layer, X, X[:, 0]),
            {"certify_held_out": (X, X[:, 0] > 0), "certify_held_out_regressor": (X, X[:, 0])},
        ),
    ],
)
def test_the_function_that_is_suggested_for_a_power_takes_it(refusing, arguments):
    layer = TwoLayerReLU(8, 16, power=2)
    expected = layer(X, True)
    names = set(re.findall(r"\w+", suggested("; (.*)", refusing, layer))) & set(pathnet.__all__)
    assert names == arguments.keys()
    for name in names:
        getattr(pathnet, name)(layer, *arguments[name])
    assert_close(layer(X, True), expected)


def test_leaving_the_labels_out_of_the_batches_as_suggested():
    model, batches = mlp().eval(), [(X, X[:, 0])]
    inputs = eval(suggested("`(.*)`", pathnet.prune_on_data, model, batches))
    whole = pathnet.prune_on_data(model, inputs, keep=1)
    assert_close(*((each(X), pathnet.total_path_norm(each)) for each in (whole, model)))
