"""What users stored with a release opens whole, and goes on working."""

import pytest
import torch
from torch.testing import assert_close

import pathnet
from tests.pathnet.test_fit import FIXTURES


@pytest.fixture
def stored():
    return torch.load(FIXTURES / "objects_0.1.pt", weights_only=False)


@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
def test_pickled_objects(stored):
    x, outputs = stored["x"], stored["outputs"]
    modules = {"layer": stored["layer"], "model": stored["model"], "result": stored["result"].layer}
    for name, module in modules.items():
        assert_close(module(x), outputs[name])
    assert_close(torch.tensor(stored["estimator"].predict_proba(x.numpy())), outputs["estimator"])
    assert stored["losses"] == [pathnet.Hinge(0.5), pathnet.TruncatedSquared(3.0)]
    assert all(function is getattr(pathnet, function.__name__) for function in stored["functions"])
    assert stored["result"].skipped_steps == 0
    assert f"{stored['certificate'].n}" in str(stored["certificate"])
    assert stored["target"].spectral_norm == 36
    before = stored["proximal"].layer.path_norm()
    stored["proximal"].step()
    assert stored["proximal"].layer.path_norm() < before


@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
@pytest.mark.parametrize("form", ["pickle", "state dict"])
def test_an_optimiser_goes_on(stored, form):
    optimizer = stored["adam"]
    if form == "state dict":
        optimizer = pathnet.FusedAdam(stored["layer"], weight_decay=0.5)
        optimizer.load_state_dict(stored["adam_state"])
    optimizer.train_step(stored["x"], stored["y"])
    assert_close(stored["layer"](stored["x"]), stored["outputs"]["stepped"])


@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
def test_what_0_2_dev0_pickled():
    stored = torch.load(FIXTURES / "objects_0.2.dev0.pt", weights_only=False)
    x, outputs = stored["x"], stored["outputs"]
    assert_close(stored["layer"](x, return_path_norm=True), outputs["layer"])
    for name in ("adam", "sgd"):
        stored[name].train_step(x, stored["y"])
        assert stored[name].skipped_steps == 1
    for name in ("adam", "sgd", "result", "code"):
        assert_close(stored[name].layer(x), outputs[name])
    assert_close(torch.tensor(stored["classifier"].predict_proba(x.numpy())), outputs["classifier"])
    assert_close(torch.tensor(stored["regressor"].predict(x.numpy())), outputs["regressor"])
    assert all(function is getattr(pathnet, function.__name__) for function in stored["functions"])
    assert str(stored["tuning"]).count("kept") == 1


@pytest.mark.parametrize(("release", "scale"), [("0.3", 1.0), ("0.4", 1 / 6)])
def test_pickled_layers(release, scale):
    stored = torch.load(FIXTURES / f"layers_{release}.pt", weights_only=False)
    for layer, outputs in zip(stored["layers"], stored["outputs"], strict=True):
        assert layer.output_scale == scale
        assert_close(layer(stored["x"], return_path_norm=True), outputs)


@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
def test_the_result_and_the_estimators_that_0_3_pickled():
    stored = torch.load(FIXTURES / "fitted_0.3.pt", weights_only=False)
    x, outputs, result = stored["x"], stored["outputs"], stored["result"]
    assert_close(result.layer(x), outputs["result"])
    assert (result.mode, result.neurons_replaced) == (None, True)
    assert repr(result).startswith(stored["repr"].removesuffix(">"))
    assert_close(torch.tensor(stored["classifier"].predict_proba(x.numpy())), outputs["classifier"])
    assert_close(torch.tensor(stored["regressor"].predict(x.numpy())), outputs["regressor"])
