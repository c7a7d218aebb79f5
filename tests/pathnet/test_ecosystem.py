"""The layer inside the rest of PyTorch. The Sequential that it replaces is the oracle."""

import copy
import io

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import pathnet
from pathnet import TwoLayerReLU
from pathnet.dispatch import ops
from tests.oracle import assert_matches_eager, eager, fused, integer_problem, layer_of, problem, run
from tests.pathnet.test_layer import block
from tests.routes import prefer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def fused_at_any_size(monkeypatch):
    """Problems this small would otherwise be left to PyTorch, and test nothing."""
    prefer(monkeypatch, "mask", "dense")


@pytest.fixture(params=[1, 3], ids="k={}".format)
def pair(request):
    sequential = block(k=request.param)
    return TwoLayerReLU.from_sequential(copy.deepcopy(sequential)), sequential


@pytest.fixture
def compiler():
    torch.compiler.reset()
    torch._C._set_deterministic_algorithms(False, warn_only=False)
    # Inductor's cache does not notice a change to an operator's fake implementation.
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


def agree(pair, function, **tolerance):
    assert_close(function(pair[0]), function(pair[1]), **tolerance)


@pytest.mark.parametrize("where", DEVICES)
def test_autocast_with_a_grad_scaler(pair, where):
    x = torch.randn(20, 7, device=where)

    def train(module):
        optimizer = torch.optim.SGD(module.to(where).parameters(), 0.1)
        scaler = torch.amp.GradScaler(where, init_scale=2.0**24, backoff_factor=2.0**-14)
        for _ in range(4):  # the first step overflows, and must be skipped
            optimizer.zero_grad()
            with torch.autocast(where, torch.float16):
                y = module(x)
                loss = F.mse_loss(y, torch.ones_like(y))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2.0**10
        return y, list(module.parameters())

    agree(pair, train, atol=3e-3, rtol=0)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("k", [1, 3, 20])
def test_compile_with_a_dynamic_batch(compiler, k, where):
    compiled = torch.compile(fused, fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for n in (9, 16, 70):
            tensors, grad_y = problem(n, 7, 33, k, device=where)

            def dynamic(x, *weights):
                torch._dynamo.mark_dynamic(x, 0)
                return compiled(x, *weights)

            assert_matches_eager(tensors, grad_y, function=dynamic)


def test_a_compiled_module_uses_the_kernels_and_heeds_use_backend(compiler, pair):
    graphs, x = [], torch.randn(2, 5, 7)

    def record(graph, _):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(
        lambda x: pair[0](x) + pair[0].path_norm(), backend=record, fullgraph=True
    )
    expected = pair[1](x) + pair[0].path_norm()
    assert_close(compiled(x), expected)
    with pathnet.use_backend("reference"):
        assert_close(compiled(x), expected)
    assert [graph.count("torch.ops.pathnet") for graph in graphs] == [1, 0]


@pytest.mark.parametrize("used", ["y", "norm"])
def test_compile_with_one_result_used(compiler, used):
    tensors, _ = problem(9, 7, 33)
    index = ["y", "norm"].index(used)
    compiled = torch.compile(
        lambda *t: (fused(*t)[index],) * 2, backend="aot_eager", fullgraph=True
    )
    assert_close(
        *(run(f, tensors, None)[:6] for f in (compiled, lambda *t: (eager(*t)[index],) * 2))
    )


def test_compile_under_autocast(compiler, pair):
    compiled, x = torch.compile(pair[0], backend="aot_eager", fullgraph=True), torch.randn(9, 7)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = compiled(x), pair[0](x)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(y.sum(), list(pair[0].parameters())) for y in outputs))


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(("k", "with_norm"), [(1, True), (3, False), (20, True)])
def test_opcheck(compiler, k, with_norm, where):
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # fills the gaps in `saved`
    tensors, grad_y = problem(9, 7, 33, k, device=where)
    wanted, one = [True, False, True, True, True], torch.ones((), device=where)
    choice = pathnet.backend_for(tensors[0]), {1: "mask", 3: "dense", 20: "products"}[k], None
    _, _, saved = ops.layer(*tensors, 1, wanted, *choice)
    torch.library.opcheck(ops.layer_backward, (*tensors, saved, grad_y, one, 1, wanted, *choice))
    tensors = [tensor.requires_grad_() for tensor in tensors]
    torch.library.opcheck(ops.layer, (*tensors, int(with_norm), [True] * 5, *choice))


@pytest.mark.parametrize("strict", [False, True])
def test_export(pair, strict):
    shapes = [{0: torch.export.Dim("n")}]
    program = torch.export.export(
        pair[0], (torch.randn(4, 7),), dynamic_shapes=shapes, strict=strict
    )
    assert "ops.pathnet" not in program.graph_module.code
    x = torch.randn(11, 7)
    assert_close(program.module()(x), pair[1](x))


@pytest.mark.slow
def test_onnx(pair, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    path, x = tmp_path / "layer.onnx", torch.randn(11, 7)
    torch.onnx.export(pair[0].eval(), (x[:4],), path, dynamic_shapes=[{0: "n"}], verbose=False)
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(y), pair[1](x))


@pytest.mark.filterwarnings("ignore")
def test_tracers(pair):
    x = torch.randn(11, 7)
    for traced in (
        torch.jit.trace(pair[0], x[:4]),
        torch.fx.symbolic_trace(torch.nn.Sequential(pair[0])),
    ):
        assert_close(traced(x), pair[1](x))


def test_a_dispatch_mode_sees_the_products(pair):
    def flops(module):
        with FlopCounterMode(display=False) as counter:
            module(torch.randn(5, 7))
        return counter.get_total_flops()

    agree(pair, flops)


@pytest.mark.filterwarnings("ignore:Input #")
@pytest.mark.parametrize(("k", "route"), [(1, "mask"), (3, "dense"), (3, "products")])
def test_gradcheck_on_the_kernels(k, route):
    """Odd quarters keep clear of every kink, and make these float32 differences exact."""
    tensors = [t / 2 + 0.25 for t in integer_problem(4, 3, 5, k)[0]]
    tensors[2] += 1 / 32
    with pathnet.use_route(route):
        assert (
            pathnet.plan_for(layer_of(tensors), tensors[0], return_path_norm=True).backend == "cpu"
        )
        leaves = [tensor.requires_grad_() for tensor in tensors]
        assert torch.autograd.gradcheck(fused, leaves, eps=2**-7, atol=1e-6, rtol=0)


@pytest.mark.parametrize("k", [1, 3, 20])
def test_plan_for_tells_what_a_compiled_layer_runs(compiler, k):
    layer, x, graphs = TwoLayerReLU(7, 33, k), torch.randn(2, 7), []
    compiled = torch.compile(layer, backend=lambda graph, _: graphs.append(graph.code) or graph)
    compiled(x)
    route = pathnet.plan_for(compiled, x).route
    assert route == pathnet.plan_for(layer, x, compiled=True).route
    assert f"'{route}'" in graphs[0]
    inside = torch.compile(
        lambda x: (x + 1, pathnet.plan_for(layer, x).route), backend="eager", fullgraph=True
    )
    assert inside(x)[1] == route
    with pathnet.use_route("formula"):
        assert_close(compiled(x), layer(x))
        assert pathnet.plan_for(compiled, x).backend == "reference"
    assert "ops.pathnet" not in graphs[1]


def test_gradcheck_and_gradgradcheck_of_the_formula():
    tensors = [t.requires_grad_() for t in problem(4, 3, 5, 2, dtype=torch.float64)[0]]
    assert torch.autograd.gradcheck(fused, tensors, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(fused, tensors)


@pytest.mark.parametrize("k", [1, 3])
def test_second_derivatives_through_the_kernels(k):
    tensors = [tensor.requires_grad_() for tensor in problem(6, 5, 9, k)[0]]

    def second(function):
        # The input depends on a weight, so a total derivative in place of a partial one shows.
        y, norm = function(tensors[0] * tensors[1][0], *tensors[1:])
        first = torch.autograd.grad(y.square().sum() + norm**2, tensors, create_graph=True)
        return first, torch.autograd.grad(sum(g.square().sum() for g in first), tensors)

    def with_norm_alone(x, *weights):
        return fused(x, *weights)[0], pathnet.functional.path_norm(*weights[:3])

    assert_close(second(fused), second(eager), rtol=1e-4, atol=1e-3)
    assert_close(second(with_norm_alone), second(eager), rtol=1e-4, atol=1e-3)


def test_torch_func(pair):
    x = torch.randn(6, 7)

    def per_sample_gradients(module):
        def loss(parameters, row):
            return torch.func.functional_call(module, parameters, row).square().sum()

        parameters = dict(module.named_parameters())
        return list(torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, x).values())

    agree(pair, per_sample_gradients)
    agree(pair, lambda module: torch.func.jacrev(module)(x))
    agree(pair, lambda module: torch.func.jvp(module, (x,), (x,)))
    agree(pair, lambda module: torch.func.hessian(lambda row: module(row).square().sum())(x[0]))


def test_batched_and_forward_mode_autograd(pair):
    x = torch.randn(6, 7)
    agree(pair, lambda module: torch.autograd.functional.jacobian(module, x, vectorize=True))
    with forward_ad.dual_level():
        agree(
            pair, lambda module: forward_ad.unpack_dual(module(forward_ad.make_dual(x, x))).tangent
        )


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(pair, reentrant):
    x = torch.randn(6, 7, requires_grad=True)

    def gradients(module):
        checkpoint(module, x, use_reentrant=reentrant).square().sum().backward()
        return [parameter.grad for parameter in module.parameters()]

    agree(pair, gradients)


def test_backward_twice_and_inference_mode(pair):
    x = torch.randn(6, 7)
    y = pair[0](x).square().sum()
    first = torch.autograd.grad(y, list(pair[0].parameters()), retain_graph=True)
    assert_close(torch.autograd.grad(y, list(pair[0].parameters())), first, rtol=0, atol=0)
    with torch.inference_mode():
        agree(pair, lambda module: module(x))


def test_a_whole_module_pickles(pair):
    file = io.BytesIO()
    torch.save(pair[0], file)
    file.seek(0)
    agree((torch.load(file, weights_only=False), pair[1]), lambda module: module(torch.ones(5, 7)))
