"""The layer as a module: construction, conversion, dispatch and bad input."""

import copy
import math
import pickle
import random
import re
import warnings
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import pathnet
from pathnet import TwoLayerReLU
from pathnet.dispatch import checks, inspection, planning
from pathnet.kernels import products
from pathnet.kernels.cpu.backend import CpuKernels
from pathnet.kernels.planning import plan
from tests.kernels.test_layer import negated_lazily, offset, sliced, transposed
from tests.oracle import (
    assert_equal,
    eager,
    fused,
    integer_problem,
    layer_of,
    problem,
    run,
    tf32_allowed,
)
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


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("width", 0, ValueError),
        ("width", 2.5, ValueError),
        ("init_scale", -1.0, ValueError),
        ("init_scale", "big", TypeError),
        ("bias_scale", None, TypeError),
        ("generator", 42, TypeError),
        ("norm", 2, ValueError),
    ],
)
def test_bad_settings_are_named(name, value, error):
    with pytest.raises(error, match=f"{name} is {value!r}"):
        TwoLayerReLU(**{"in_features": 3, "width": 4, name: value})


def test_a_warm_call_is_planned_as_a_first_one(monkeypatch):
    """A random walk changes one thing about the call at a time."""
    prefer(monkeypatch, "mask", "dense", "products")
    choices = {
        "batch": [(5,), (6,), (2, 3), (), (0,)],
        "d": [3, 4],
        "k": [1, 2],
        "bias": [True, False],
        "dtype": [torch.float32, torch.float64],
        "x_dtype": [None, torch.bfloat16],
        "frozen": [None, "x", "hidden_weight", "output_weight"],
        "norm": [None, "l1", "l2"],
        "power": [1, 2, True, 5],
        "output_scale": [1.0, 1, 0.5, -1.0],
        "grad": [True, False],
        "autocast": [False, True],
        "tf32": [False, True],
        "backend": ["cpu", "reference"],
    }

    def outcome(call):
        layer = TwoLayerReLU(call["d"], 4, call["k"], bias=call["bias"], dtype=call["dtype"])
        layer.norm, layer.power = call["norm"] or "l1", call["power"]
        layer.output_scale = call["output_scale"]
        x = torch.ones(*call["batch"], call["d"], dtype=call["x_dtype"] or call["dtype"])
        for name, tensor in [("x", x), *layer.named_parameters()]:
            tensor.requires_grad_(name != call["frozen"])
        with (
            torch.set_grad_enabled(call["grad"]),
            torch.autocast("cpu", enabled=call["autocast"]),
            tf32_allowed(call["tf32"]),
            pathnet.use_backend(call["backend"]),
        ):
            order = checks.order_of(layer.norm) if call["norm"] else 0
            settings = order, 0.0, False, layer.power, layer.output_scale
            try:
                found = planning.eager_plan(x, layer.weights, *settings)
            except (TypeError, ValueError) as error:
                return str(error)
        return str(found), found.request

    draws, calls = random.Random(0), []
    usual = {name: values[0] for name, values in choices.items()}
    for _ in range(12):
        call = usual | {name: draws.choice(choices[name]) for name in draws.sample([*choices], 2)}
        calls += [call | {name: value} for name in choices for value in choices[name]]
    warm = [outcome(call) for call in calls]
    for call, found in zip(calls, warm, strict=True):
        plan.forget()
        planning._signatures.clear()
        assert outcome(call) == found, call


def test_a_new_batch_size_repeats_no_check_and_a_known_one_no_planning():
    layer = TwoLayerReLU(3, 4)
    with pathnet.use_route("mask"):
        layer(torch.ones(1, 3))
        with mock.patch.object(checks, "check_call", side_effect=AssertionError):
            for n in range(2, 6):
                x = torch.randn(n, 3)
                assert_close(layer(x), layer.to_sequential()(x))
            with mock.patch.object(plan, "make", side_effect=AssertionError):
                layer(torch.ones(4, 3)).sum().backward()


@pytest.mark.parametrize("when", ["before the forward", "before the backward"])
@pytest.mark.parametrize("changed", range(5))
def test_a_warm_call_notices_each_change_of_a_tensor(device, changed, when):
    """Another layout gives the same result, and another shape, dtype or device an error."""
    tensors, grad_y = integer_problem(16, 16, 16, device=device)
    expected = run(eager, tensors, grad_y, None)[2:]
    layouts = [transposed, sliced, offset, negated_lazily]
    for change in [*layouts, Tensor.double, lambda t: t[..., 1:]]:
        run(fused, tensors, grad_y)
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]

        def on_unpack(tensor, change=change, leaf=leaves[changed]):
            return change(tensor) if tensor.data_ptr() == leaf.data_ptr() else tensor

        def gradients(change=change, leaves=leaves, on_unpack=on_unpack):
            if when == "before the forward":
                leaves[changed] = change(tensors[changed]).requires_grad_()
                return torch.autograd.grad(fused(*leaves)[0], leaves, grad_y)
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, on_unpack):
                return torch.autograd.grad(fused(*leaves)[0], leaves, grad_y)

        if change in layouts:
            assert_equal(gradients(), expected)
        elif when == "before the forward":
            with pytest.raises((TypeError, ValueError)):
                gradients()
        elif pathnet.backend_for(tensors[0]) != "reference":
            with pytest.raises(RuntimeError, match="changed its shape, dtype or device"):
                gradients()


@pytest.mark.parametrize("route", ["mask", "dense", "sparse", "streamed", "products"])
def test_warm_calls_on_other_values_and_other_grad_outputs(route):
    """What the sparse route saves has another size in each call."""
    draws, k = random.Random(0), 1 if route == "mask" else 3
    layouts = [Tensor.clone, transposed, sliced, negated_lazily, lambda g: g[:1].expand_as(g)]
    for seed in range(30):
        tensors, grad_y = integer_problem(40, 4, 60, k, seed=seed)
        tensors[2].fill_(-draws.randrange(10))
        grad_outputs = draws.choice(layouts)(grad_y), draws.choice([None, 2.0])
        with pathnet.use_route(route):
            assert_equal(run(fused, tensors, *grad_outputs), run(eager, tensors, *grad_outputs))


def in_context(context):
    def run_in(function, x):
        with context():
            return function(x)

    return run_in


TRANSFORMS = {
    "torch.func": lambda function, x: torch.func.vmap(lambda _: function(x))(torch.ones(1))[0],
    "forward-mode AD": in_context(torch.autograd.forward_ad.dual_level),
    "a dispatch mode": in_context(lambda: FlopCounterMode(display=False)),
    "torch.jit.trace": lambda function, x: torch.jit.trace(function, x, check_trace=False)(x),
}


@pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_warm_call_under_a_transform_runs_no_kernel(name):
    layer, x = TwoLayerReLU(3, 4).requires_grad_(False), torch.randn(5, 3, requires_grad=True)
    with pathnet.use_route("mask"):
        y = layer(x)

        def backward(grad_y):
            return torch.autograd.grad(y, x, grad_y, retain_graph=True)[0]

        passes = [(layer, x), (backward, torch.ones(5, 1))]
        for function, given in passes[:1] if name == "torch.jit.trace" else passes:
            expected = function(given)
            with mock.patch.object(CpuKernels, "call", side_effect=AssertionError):
                assert_close(TRANSFORMS[name](function, given), expected)


@pytest.mark.parametrize("training", [False, True])
def test_a_tensor_that_was_kept_from_inside_torch_func(training):
    layer, x, kept = TwoLayerReLU(3, 4), torch.randn(5, 3), []
    torch.func.grad(lambda x: kept.append(x.clone()) or x.sum())(x)
    with pathnet.use_route("mask"), torch.set_grad_enabled(training):
        assert_close(layer(x), layer(kept[0]))


def suggested_code(message):
    return re.search("`(.+?)`", str(message))[1]


def follow(advice, **names):
    """Run the code that an error or a warning suggests."""
    return eval(suggested_code(advice), {"torch": torch, "TwoLayerReLU": TwoLayerReLU, **names})


@pytest.mark.parametrize("name", ["hidden_weight", "hidden_bias", "output_weight", "output_bias"])
@pytest.mark.parametrize("make", [lambda w: w / 50, lambda w: w[...], torch.clone, None])
def test_from_weights_warns_where_it_cuts_the_graph(name, make):
    weights = TwoLayerReLU(3, 4, output_bias=True).weights._asdict()
    weights[name] = make(weights[name]) if make else weights[name].detach().requires_grad_()
    with pytest.warns(UserWarning, match=f"{name} requires a gradient") as said:
        layer = TwoLayerReLU.from_weights(**weights)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        quiet = TwoLayerReLU.from_weights(**weights | {name: follow(said[0].message, **weights)})
    x = torch.randn(5, 3)
    assert_equal(quiet(x, True), layer(x, True))
    assert_close(fused(x, **weights), layer(x, True))


def test_the_advice_for_a_scaled_sequential_keeps_the_function_and_its_norm():
    layer, x = TwoLayerReLU(3, 9, 2, output_bias=True, output_scale=0.3), torch.randn(5, 3)
    nn.init.normal_(layer.output_bias)
    with pytest.raises(ValueError, match=r"output_scale is 0\.3") as error:
        layer.to_sequential()
    sequential = follow(error.value, layer=layer)
    assert_close((sequential(x), pathnet.total_path_norm(sequential)), layer(x, True))


def test_the_advice_for_a_stale_weight_gives_the_norm_of_the_call():
    layer, x = TwoLayerReLU(3, 9), torch.randn(5, 3)
    expected, source = layer(x, True), layer._parameters.pop("output_weight")
    layer.output_weight = 0 * source
    layer.register_forward_pre_hook(lambda own, _: setattr(own, "output_weight", 1 * source))
    with pytest.raises(TypeError, match="stale") as error:
        layer.path_norm()
    assert_close(follow(error.value, layer=layer, x=x), expected)


def test_a_traced_layer_refuses_the_norms_flag_and_its_advice_works():
    layer, x = TwoLayerReLU(3, 9, norm="l2", output_scale=0.3), torch.randn(2, 3)
    traced = torch.fx.symbolic_trace(layer)
    assert_close([traced(x), traced(x, False)], [layer(x)] * 2)
    with pytest.raises(AssertionError, match="return_path_norm is True") as error:
        traced(x, True)
    assert_close(follow(error.value, layer=layer)(x, True), layer(x, True))


@pytest.mark.parametrize(
    "use",
    [
        lambda layer, x: layer(x),
        lambda layer, x: layer(x, return_path_norm=True)[1],
        lambda layer, x: x + layer.path_norm(),
        lambda layer, x: x + layer(torch.ones(3)),
        lambda layer, x: fused(x, *layer.weights, power=2)[1],
    ],
)
def test_a_traced_model_holds_no_stale_constant(use):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = TwoLayerReLU(3, 9, bias_scale=1.0, power=2, output_scale=0.3)

        def forward(self, x):
            return use(self.layer, x)

    model, x = Model(), torch.randn(2, 3)
    traced = torch.fx.symbolic_trace(model)
    model.layer.reset_parameters()
    outputs, parameters = (traced(x), model(x)), list(model.parameters())
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(y.sum(), parameters) for y in outputs))


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return 2 * result if function is F.linear else result


@pytest.mark.parametrize(
    "patch",
    [
        lambda: mock.patch.object(nn.Linear, "forward", lambda own, x: x @ own.weight.T),
        lambda: mock.patch.object(nn.ReLU, "forward", nn.GELU.forward),
        lambda: mock.patch.object(F, "relu", F.gelu),
        lambda: mock.patch.object(F, "linear", mock.Mock(wraps=F.linear)),
        lambda: mock.patch.object(torch, "relu", torch.tanh),
        Doubling,
    ],
)
def test_from_sequential_refuses_patched_pytorch(patch):
    sequential = block()
    with patch(), pytest.raises(ValueError, match="has been patched"):
        TwoLayerReLU.from_sequential(sequential)
    with torch.device("cpu"):
        assert TwoLayerReLU.from_sequential(sequential).width == 33


@pytest.mark.parametrize("hooks", [True, False])
@pytest.mark.parametrize("weight", ["plain", "masked", "parametrized"])
def test_a_copy_keeps_the_users_attributes_and_leaves_the_layer_alone(weight, hooks):
    layer, x = TwoLayerReLU(3, 9), torch.randn(5, 3)
    if weight == "masked":
        prune.l1_unstructured(layer, "hidden_weight", 0.5)
    elif weight == "parametrized":
        nn.utils.parametrizations.weight_norm(layer, "hidden_weight")
    own = {"my_hooks": [1], "use_hooks": False, "_hooks_by_name": {"a": 1}, "seen_hooks": {2}}
    vars(layer).update(copy.deepcopy(own))
    layer.register_buffer("mean", torch.ones(3))
    layer.forward = layer.forward  # as undoing a patch leaves it
    before = layer(x)

    twin = inspection.with_weights(layer, layer.weights.map(lambda w: 2 * w.detach()), hooks)
    for module in (layer, twin):
        assert {name: getattr(module, name) for name in own} == own
    assert list(twin.state_dict()) == ["hidden_weight", "hidden_bias", "output_weight", "mean"]
    assert_close([layer(x), twin(x)], [before, 4 * before])
