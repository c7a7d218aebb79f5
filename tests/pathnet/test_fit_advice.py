"""What an error or a warning of `fit` suggests runs, and does what the message says."""

import copy
import re

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import pathnet
from pathnet import TwoLayerReLU
from pathnet.sklearn import PathNormRegressor
from tests.oracle import assert_equal
from tests.pathnet.test_fit import X, Y, fit

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TINY_STEP = {"steps": 1, "lr": 1e-9}


def message_of(call, *arguments, **options):
    with pytest.raises((TypeError, ValueError, UserWarning)) as raised:
        call(*arguments, **options)
    return str(raised.value)


def keywords(pattern, message):
    """Evaluate each `name=value` list that the pattern finds in the message."""
    found = [eval(f"dict({code})") for code in re.findall(pattern, message)]
    assert found
    return found


def assert_same_function(found, expected):
    assert_close(found(X, return_path_norm=True), expected(X, return_path_norm=True))


def test_the_modes_that_keep_the_given_weights():
    layer = TwoLayerReLU(64, 50, output_scale=3.0)
    for options in keywords(r"shrink=\S+", message_of(fit, layer, **TINY_STEP)):
        assert_same_function(fit(layer, **TINY_STEP, **options).layer, layer)


@pytest.mark.parametrize(
    "options",
    [
        {"momentum": 0.9},
        {"betas": (0.5, 0.5), "method": "sgd"},
        *({"method": "proximal", name: 0.1} for name in ("allowance", "weight_decay")),
        {"method": "proximal", "layer": TwoLayerReLU(64, 9, power=2)},
        {"method": "proximal", "layer": TwoLayerReLU(64, 9).requires_grad_(False)},
    ],
)
def test_the_methods_that_take_an_option(options):
    options = {"layer": TwoLayerReLU(64, 9), "shrink": False, **TINY_STEP, **options}
    methods = re.search(r'(?:needs|use) method=(".*")', message_of(fit, **options))[1]
    for method in re.findall(r'"(\w+)"', methods.partition(", got")[0]):
        assert_same_function(fit(**options | {"method": method}).layer, options["layer"])


def test_the_parameters_that_need_a_learning_rate():
    options = {"layer": TwoLayerReLU(64, 9, output_bias=True), "shrink": False, "steps": 5}
    names = eval(re.search(r"each of (\[.*\])", message_of(fit, lr={"bias": 1}, **options))[1])
    by_name = fit(lr=dict.fromkeys(names, 0.01), **options)
    assert_equal(by_name.layer.weights, fit(lr=0.01, **options).layer.weights)


def test_autocast_in_place_of_a_16_bit_layer():
    layer = TwoLayerReLU(64, 9).bfloat16()
    assert "float32, and call fit under torch.autocast" in message_of(fit, layer)
    with torch.autocast("cpu"):
        result = fit(layer.float(), shrink=False, **TINY_STEP)
    assert_same_function(result.layer, layer)


def test_spreading_the_kinks():
    options = {"x": X[:, 20:21], "shrink": False, "steps": 1}
    (spread,) = keywords(r"bias_scale=\S+", message_of(fit, TwoLayerReLU(1, 9), **options))
    assert fit(TwoLayerReLU(1, 9, **spread), **options).layer.hidden_bias.std() > 0.1


def test_continuing_the_run_that_was_set_aside(tmp_path):
    fit(checkpoint=tmp_path / "run", callback=lambda _: True)
    with pytest.warns(UserWarning, match="new run") as said:
        fit(checkpoint=tmp_path / "run", steps=1)
    (saving,) = keywords("checkpoint=.*", str(said[0].message))
    steps = []
    resumed = fit(**saving, callback=lambda so_far: steps.append(so_far.steps))
    assert steps == [100, 150, 200]
    assert_equal(resumed.layer.weights, fit().layer.weights)


def test_a_column_target_for_a_users_loss():
    def loss(output, target):
        return (output - target).square()

    options = {"shrink": False, "steps": 5}
    code = re.search(r"pass the target as `(.*?)`", message_of(fit, loss=loss, **options))[1]
    result = fit(y=eval(code, {"target": Y}), loss=loss, **options)
    assert_close(result.layer.weights, fit(**options).layer.weights)


def test_sample_weights_in_a_loaders_batches():
    weight = torch.rand(len(X))
    weight /= weight.mean()
    options = {"shrink": False, "steps": 3, "method": "sgd", "sample_weight": weight}
    message = message_of(fit, x=DataLoader(TensorDataset(X, Y)), y=None, **options)
    batch = eval(re.findall(r"\(x, .*?\)", message)[-1], {"x": X, "y": Y, "sample_weight": weight})
    result = fit(x=DataLoader([batch], None), y=None, **options | {"sample_weight": None})
    assert_close(result.layer.weights, fit(batch_size=None, **options).layer.weights)


def test_the_threshold_for_scores():
    trained = fit(loss="logistic").layer
    rebuilt = TwoLayerReLU.from_weights(*copy.deepcopy(trained).weights)
    (options,) = keywords(r"threshold=\S+", message_of(pathnet.data.accuracy, rebuilt, X, Y))
    assert pathnet.data.accuracy(rebuilt, X, Y, **options) == pathnet.data.accuracy(trained, X, Y)


def test_the_penalty_that_gives_an_estimator_a_path():
    model = PathNormRegressor(0.01, steps=5).fit(X[:100], Y[:100])
    (options,) = keywords(r"penalty=\S+", message_of(model.path_.plot))
    assert len(model.set_params(**options).fit(X[:100], Y[:100]).path_.penalty) > 1
