"""The layer as a module: construction, conversion, dispatch and bad input."""

import copy
import math
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn

import pathnet
from pathnet import TwoLayerReLU
from pathnet.dispatch import checks
from pathnet.kernels import products
from tests.oracle import assert_equal, eager, fused, integer_problem, layer_of, problem, run
from tests.routes import prefer


def block(d=7, m=33, k=3, **options):
    return nn.Sequential(nn.Linear(d, m, **options), nn.ReLU(), nn.Linear(m, k, **options))


def test_the_papers_initialisation():
    layer = TwoLayerReLU(200, 20_000, init_scale=3.0)
    assert layer.hidden_weight.var().item() == pytest.approx(6 / 200, rel=0.01)
    assert layer.output_weight.var().item() == pytest.approx(6 / 20_000, rel=0.05)
    assert not layer.hidden_bias.any()
    assert layer.output_bias is None
    assert layer.path_norm().item() == pytest.approx(12 / math.pi * math.sqrt(4e6), rel=0.02)


def test_a_known_norm():
    weights = [
        torch.tensor(t) for t in ([[1.0, -2], [0, 3]], [0.5, -1], [[-2.0, 1], [1, 0]], [9.0, 9])
    ]
    assert TwoLayerReLU.from_weights(*weights).path_norm() == 3 * 3.5 + 1 * 4


@pytest.mark.parametrize("bias", [True, False])
def test_from_sequential_shares_parameters_in_order(bias):
    sequential = block(bias=bias).eval()
    layer = TwoLayerReLU.from_sequential(sequential)
    for module in (layer, layer.to_sequential()):
        assert list(map(id, module.parameters())) == list(map(id, sequential.parameters()))
        assert not module.training
        x = torch.randn(2, 5, 7)
        torch.testing.assert_close(module(x), sequential(x))


def test_from_sequential_draws_no_random_numbers():
    sequential, state = block(), torch.get_rng_state()
    TwoLayerReLU.from_sequential(sequential).to_sequential()
    assert torch.equal(torch.get_rng_state(), state)


def test_from_sequential_refuses_what_it_would_change():
    hooked, normed = block(), block()
    hooked[1].register_forward_hook(lambda *_: None)
    nn.utils.parametrizations.weight_norm(normed[0])
    gelu = nn.Sequential(nn.Linear(2, 3), nn.GELU(), nn.Linear(3, 1))
    for sequential, cause in [(hooked, "hooks"), (normed, "ParametrizedLinear"), (gelu, "GELU")]:
        with pytest.raises(ValueError, match=cause):
            TwoLayerReLU.from_sequential(sequential)
        with pytest.warns(UserWarning, match=f"replaced nothing.*{cause}"):
            assert pathnet.convert(sequential) is sequential
        assert not any(isinstance(module, TwoLayerReLU) for module in sequential.modules())


def test_state_dicts(tmp_path):
    old, layer = block(), TwoLayerReLU(7, 33, 3, output_bias=True)
    layer.load_state_dict(old.state_dict())
    assert_equal(layer.weights, list(old.parameters()))
    safetensors.torch.save_model(layer, tmp_path / "layer")
    fresh = TwoLayerReLU(7, 33, 3, output_bias=True)
    safetensors.torch.load_model(fresh, tmp_path / "layer")
    assert_equal(fresh.weights, layer.weights)
    with pytest.raises(RuntimeError, match="output_bias"):
        TwoLayerReLU(7, 33, 3).load_state_dict(old.state_dict())


def test_the_meta_device():
    with torch.device("meta"):
        layer = TwoLayerReLU(7, 33, 3)
        y, norm = layer(torch.empty(4, 7), return_path_norm=True)
    assert (y.shape, y.is_meta, norm.shape) == ((4, 3), True, ())
    layer.to_empty(device="cpu").reset_parameters()
    assert layer(torch.ones(4, 7)).isfinite().all()


def test_convert_a_whole_model():
    shared = block(3, 9, 3)
    model = nn.Sequential(
        nn.Flatten(), *block(8, 20, 7), nn.ReLU(), nn.Sequential(block(), shared), shared
    )
    original, x = copy.deepcopy(model), torch.randn(5, 2, 4)
    model = pickle.loads(pickle.dumps(pathnet.convert(model)))
    layers = [module for module in model.modules() if isinstance(module, TwoLayerReLU)]
    assert [layer.width for layer in layers] == [20, 33, 9]
    torch.testing.assert_close(model(x), original(x))
    torch.testing.assert_close(
        pathnet.total_path_norm(model), sum(each.path_norm() for each in layers)
    )

    for parameter in original.parameters():
        nn.init.normal_(parameter, std=0.3)
    model.load_state_dict(original.state_dict())
    model.load_state_dict(model.state_dict())
    torch.testing.assert_close(model(x), original(x))
    torch.testing.assert_close(pathnet.total_path_norm(original), pathnet.total_path_norm(model))


def test_the_output_may_be_changed_in_place():
    sequential, gradients = block(), []
    for module in (sequential, TwoLayerReLU.from_sequential(sequential)):
        with pathnet.use_backend("cpu"):
            y = module(torch.ones(2, 4, 7)).mul_(2).relu_()
        gradients.append(torch.autograd.grad(y.sum(), list(module.parameters())))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("way", ["fused", "products", "formula"])
@pytest.mark.parametrize("k", [1, 3, 20])
def test_each_way_of_running_gives_the_same(way, k, monkeypatch):
    prefer(monkeypatch, *(["mask", "dense"] if way == "fused" else [way]))
    monkeypatch.setattr(products, "chunk_rows", lambda *_: 8)
    tensors, grad_y = integer_problem(21, 7, 33, k)
    layer, expected = layer_of(tensors), run(eager, tensors, grad_y)
    y, norm = layer(tensors[0], return_path_norm=True)
    gradients = torch.autograd.grad([y, norm / 4], list(layer.parameters()), [grad_y, None])
    assert_equal([y, norm, *gradients], expected[:2] + expected[3:])
    with torch.no_grad():
        assert_equal([layer(tensors[0])], expected[:1])
    with pytest.raises(ValueError, match=r"x has shape \(21, 6\)"):
        layer(tensors[0][:, 1:])
    with pytest.raises(TypeError, match="float64"):
        layer(tensors[0].double())


def test_backend_choice():
    x = torch.zeros(8, 3)
    assert pathnet.backend_for(x) == pathnet.backend_for(x, TwoLayerReLU(3, 200_000)) == "cpu"
    assert pathnet.backend_for(x, TwoLayerReLU(3, 4)) == "reference"
    assert (pathnet.backend_for(x.double()), pathnet.backend_for(x.to("meta"))) == (
        "cpu",
        "reference",
    )
    with pathnet.use_backend("reference"):
        assert pathnet.backend_for(x) == "reference"
    assert pathnet.backend_for(x) == "cpu"


def test_a_forced_backend_raises_where_it_cannot_serve():
    with pytest.raises(ValueError, match="unknown back end 'gpu'"), pathnet.use_backend("gpu"):
        pass
    with pathnet.use_backend("cpu"), pytest.raises(RuntimeError, match="on meta"):
        fused(*problem(2, 3, 4, device="meta")[0])
    if not torch.cuda.is_available():
        with pytest.raises(RuntimeError, match="unavailable"), pathnet.use_backend("cuda"):
            pass


@pytest.mark.parametrize(
    ("index", "value", "error", "message"),
    [
        (0, torch.zeros(2, 4), ValueError, r"x has shape \(2, 4\); expected \(\.\.\., 3\)"),
        (0, torch.zeros(()), ValueError, "x has shape"),
        (0, [[0.0, 0, 0]], TypeError, "x is a list"),
        (0, torch.zeros(2, 3).double(), TypeError, "x is torch.float64"),
        (0, torch.zeros(2, 3).long(), TypeError, "x is torch.int64"),
        (0, torch.zeros(2, 3, device="meta"), ValueError, "x is on meta"),
        (0, torch.zeros(1, 3).expand(checks.MAX_SIZE + 1, 3), ValueError, "past the limit"),
        (1, torch.zeros(4), ValueError, "hidden_weight has shape"),
        (1, torch.zeros(4, 3).int(), TypeError, "not floating-point"),
        (1, torch.zeros(4, 1).expand(4, checks.MAX_SIZE + 1), ValueError, "past the limit"),
        (2, torch.zeros(5), ValueError, r"hidden_bias has shape \(5,\); expected \(4,\)"),
        (2, torch.zeros(4).half(), TypeError, "hidden_bias is torch.float16"),
        (3, torch.zeros(4), ValueError, "output_weight has shape"),
        (3, torch.zeros(1, 4, device="meta"), ValueError, "output_weight is on meta"),
        (4, torch.zeros(2), ValueError, "output_bias has shape"),
    ],
)
def test_bad_arguments_are_named(index, value, error, message):
    tensors, _ = problem(2, 3, 4)
    tensors[index] = value
    with pytest.raises(error, match=message):
        fused(*tensors)


@pytest.mark.parametrize("options", [{"width": 0}, {"width": 2.5}, {"init_scale": -1.0}])
def test_bad_sizes_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        TwoLayerReLU(**{"in_features": 3, "width": 4, **options})
