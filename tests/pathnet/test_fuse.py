"""`fuse` speeds a model up and changes nothing else."""

import contextlib
import copy
import gc
import inspect
import io
import pickle
import random
import runpy
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pathnet
from pathnet import functional
from pathnet.kernels.cpu import sparse
from pathnet.kernels.planning import plan as planner
from tests import routes
from tests.conftest import ROOT
from tests.pathnet.models import MODELS, TOKENS, Own, mlp, on_numbers, on_tokens, opt, results, t5
from tests.pathnet.test_fit import FIXTURES

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture
def fused_calls():
    with mock.patch.object(functional, "evaluate", side_effect=functional.evaluate) as spy:
        yield spy


@pytest.fixture
def on_pairs():
    """The backward kernel of the sparse route, which takes its pairs however many they are."""
    with (
        mock.patch.dict(sparse.MOST_ACTIVE, dict.fromkeys(sparse.MOST_ACTIVE, 1.0)),
        mock.patch.object(
            sparse.Pairs, "backward", autospec=True, side_effect=sparse.Pairs.backward
        ) as spy,
    ):
        yield spy


@contextlib.contextmanager
def profiled():
    """A list, which gets the names of the profiler's events."""
    with torch.autograd.profiler.profile() as profile:
        yield (names := [])
    names += [event.name for event in profile.function_events]


def twins(name):
    plain = MODELS[name][0]().eval()
    pathnet.fuse(fused := copy.deepcopy(plain))
    return plain, fused


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_fused_model_is_the_same_model(name, training, fused_calls):
    make, call, blocks = MODELS[name]
    model = make().train(training)
    original, parts = copy.deepcopy(model), [*model.modules(), *model.parameters()]
    assert pathnet.fuse(model).fused == pathnet.fuse(model).fused == list(blocks)
    assert list(map(id, [*model.modules(), *model.parameters()])) == list(map(id, parts))
    assert list(model.state_dict()) == list(original.state_dict())
    assert repr(model) == repr(original)
    assert inspect.signature(model.forward) == inspect.signature(original.forward)
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (model, copy.deepcopy(model), loaded):
        fused_calls.reset_mock()
        assert_close(results(twin, call), results(original, call), **CLOSE)
        assert fused_calls.call_count == len(blocks)
    pathnet.unfuse(model)
    for module, expected in zip(model.modules(), original.modules(), strict=True):
        assert (type(module), vars(module).keys()) == (type(expected), vars(expected).keys())


@pytest.mark.parametrize("route", ["dense", "sparse"])
@pytest.mark.parametrize("name", MODELS)
def test_the_kernels_serve_both_passes_and_show_in_the_profiler(name, route, on_pairs):
    (plain, fused), (_, call, blocks) = twins(name), MODELS[name]
    with pathnet.use_route(route), profiled() as names:
        found = results(fused, call)
    assert names.count("pathnet::layer") == names.count("pathnet::layer_backward") == len(blocks)
    assert on_pairs.call_count == len(blocks) * (route == "sparse")
    assert_close(found, results(plain, call), **CLOSE)


@pytest.mark.parametrize("page", ["README.md", "docs/models.md"])
@routes.planning_for(routes.ZEN_4)
def test_the_manuals_fused_model_runs_a_kernel(page, tmp_path):
    script = tmp_path / "example.py"
    script.write_text((ROOT / page).read_text().split("```python")[1].split("```")[0])
    scope = runpy.run_path(str(script))
    with profiled() as names:
        scope["model"](scope["x"]).sum().backward()
    assert {"pathnet::layer", "pathnet::layer_backward"} <= set(names)
    assert pathnet.plan_for(scope["model"], scope["x"]).route == "dense"


@routes.planning_for(routes.ZEN_4)
def test_a_wide_block_with_few_active_pairs_takes_the_sparse_route_by_itself():
    plain = nn.TransformerEncoderLayer(256, 4, dropout=0, batch_first=True)
    x = torch.randn(8, 32, 256, requires_grad=True)
    nn.init.constant_(plain.linear1.bias, -0.9)
    pathnet.fuse(fused := copy.deepcopy(plain))
    plan = pathnet.plan_for(fused, x)
    assert_close(*(results(model, lambda m: m(x)[..., :9]) for model in (fused, plain)), **CLOSE)
    assert plan.route == "sparse"
    assert plan.kernels.used_pairs
    # For inference, PyTorch's operator for the whole layer stays only where no kernel would run.
    for rows, has_kernel in ((x, True), (x[:1, :2], False)):
        with torch.no_grad():
            with profiled() as names:
                y = fused.eval()(rows)
            assert_close(y, plain.eval()(rows), **CLOSE)
        assert ("pathnet::layer" in names) == has_kernel
        assert ("aten::_transformer_encoder_layer_fwd" in names) != has_kernel


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_dropout_again(reentrant, on_pairs):
    model = nn.Sequential(nn.Linear(8, 40), nn.ReLU(), nn.Dropout(), nn.Linear(40, 8, bias=False))
    pathnet.fuse(model)
    with pathnet.use_route("sparse"):
        x = torch.randn(30, 8, requires_grad=True)
        (loss := checkpoint(model, x, use_reentrant=reentrant).square().sum()).backward()
    assert on_pairs.called
    # The loss is quadratic in the last weight, as long as the mask stays.
    assert_close((model[3].weight * model[3].weight.grad).sum(), 2 * loss)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["t5", "opt"])
def test_hugging_faces_checkpointing(name, reentrant, on_pairs):
    gradients = []
    for model in twins(name):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        for module in model.train().modules():
            module.training = not isinstance(module, nn.Dropout)
        torch.manual_seed(0)
        with pathnet.use_route("sparse"):
            on_tokens(model).square().sum().backward()
        gradients.append([weight.grad for weight in model.parameters()])
    assert on_pairs.call_count == 2
    assert_close(*gradients, **CLOSE)


@pytest.mark.parametrize("change", [pathnet.fuse, pathnet.convert])
def test_a_frozen_block_lets_its_input_be_overwritten(change):
    block = nn.Sequential(nn.Linear(8, 40), nn.ReLU(), nn.Linear(40, 8), nn.Identity())
    block[0].requires_grad_(False)
    model = nn.ModuleList([nn.Linear(8, 8), block])

    def call(model):
        h = on_numbers(model[0])
        h += model[1](h)
        return h

    expected = results(model, call)
    change(model)
    with pathnet.use_route("dense"):
        assert_close(results(model, call), expected, **CLOSE)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_slicing_export_tracing_and_scripting():
    model, x = nn.Sequential(*mlp(), nn.Linear(3, 8), Own()).eval(), torch.randn(5, 8)
    expected = [model[:2](x), *[model(x)] * 3]
    pathnet.fuse(model)
    exported = torch.export.export(model, (x,))
    assert "pathnet" not in exported.graph_module.code
    traced = torch.jit.trace(model, x)
    with pytest.raises(TypeError, match="unfuse"):
        torch.jit.script(model)
    assert pathnet.fuse(nn.ModuleList([traced, Own()])).fused == ["1.up"]
    assert pathnet.total_path_norm(nn.ModuleList([traced, model])) == pathnet.total_path_norm(model)
    found = [model[:2](x), exported.module()(x), traced(x), torch.fx.symbolic_trace(model)(x)]
    assert_close(found, expected)


@pytest.mark.parametrize("name", ["mlp", "encoder", "own"])
def test_it_compiles_whole(name):
    torch.compiler.reset()
    (plain, fused), graphs = twins(name), []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(fused, backend=backend, fullgraph=True)
    assert_close(results(compiled, on_numbers), results(plain, on_numbers), **CLOSE)
    assert ("pathnet.layer" in graphs[0]) == (name != "own")
    assert (pathnet.plan_for(compiled, torch.ones(2, 8)).route == "formula") == (name == "own")


def test_a_warm_block_takes_the_route_that_a_fresh_one_would(fused_calls):
    """Only calls on four rows, in eval mode and with all weights trained, are left to PyTorch."""

    def choose(request, choice, backend):
        is_plain = request.n == 4 and request.m == 40 and all(request.needs_grad[1:])
        is_plain &= request.dtype == torch.float32 and not request.dropout and not is_tuned
        route = "formula" if is_plain else "products"
        return route if choice.route is None else choice.route, None, "a test", False

    def is_planned(rows=4):
        """Whether the second of two calls still reaches the layer."""
        model(torch.ones(rows, 8))
        fused_calls.reset_mock()
        model(torch.ones(rows, 8))
        return fused_calls.called

    pathnet.fuse(model := mlp()[:4].eval())
    is_tuned = False
    try:
        with mock.patch.object(planner, "_choose", choose):
            planner.forget()
            assert not is_planned()
            assert is_planned(rows=5)
            for context in (torch.no_grad(), torch.autocast("cpu"), pathnet.use_route("dense")):
                with context:
                    assert is_planned()
            for switch in (model.train, lambda on: model[0].bias.requires_grad_(not on)):
                switch(True)
                assert is_planned()
                switch(False)
                assert not is_planned()
            first, last, model[0], model[3] = model[0], model[3], nn.Linear(8, 9), nn.Linear(9, 8)
            assert is_planned()
            model[0], model[3], is_tuned = first, last, True
            planner.forget()
            assert is_planned()
    finally:
        planner.forget()


def test_the_plan_of_a_model_is_its_first_blocks():
    model, x = nn.Sequential(nn.Linear(8, 8), *mlp()).eval(), torch.randn(500, 8)
    with pytest.raises(TypeError, match="or a fused model"):
        pathnet.plan_for(model, x)
    pathnet.fuse(model)
    layer = pathnet.TwoLayerReLU(8, 40, 8, output_bias=True)
    with pathnet.use_route("dense"):
        assert pathnet.plan_for(model, x) is pathnet.plan_for(layer, x)
    assert "dropout" in pathnet.plan_for(model.train(), x).reason
    model[1].register_forward_hook(lambda *_: None)
    assert str(pathnet.plan_for(model, x)) == "formula route on reference: 1 has a hook"
    with pytest.raises(TypeError, match="takes a TwoLayerReLU, not"):
        pathnet.plan_for(model, x, step=True)


@pytest.mark.parametrize("name", ["t5", "opt"])
def test_the_original_library_and_accelerate_load_it(name, tmp_path):
    from accelerate import cpu_offload, hooks

    plain, model = twins(name)
    model.save_pretrained(tmp_path)
    assert_close(on_tokens(type(model).from_pretrained(tmp_path)), expected := on_tokens(plain))
    assert torch.equal(*(each.generate(TOKENS, max_new_tokens=3) for each in (model, plain)))
    with torch.no_grad():
        assert_close(on_tokens(cpu_offload(model, "cpu")), expected)
    hooks.remove_hook_from_submodules(cpu_offload(plain, "cpu"))
    assert pathnet.fuse(plain).fused == list(MODELS[name][2])


def test_unfusing_reaches_under_another_librarys_wrapper(fused_calls):
    plain, model = twins("mlp")
    inner = model.forward
    model.forward = lambda x: inner(x)
    assert_close(on_numbers(pathnet.unfuse(model)), on_numbers(plain))
    assert not fused_calls.called


@pytest.mark.parametrize("name", ["mlp", "encoder", "t5", "own"])
def test_deleting_a_model_frees_its_weights_at_once(name):
    plain, model = twins(name)
    _, call, (first, *_) = MODELS[name]
    weight = weakref.ref(model.get_submodule(first).weight)
    gc.disable()
    try:
        call(model)
        forward = model.forward
        del model
        assert_close(call(forward), call(plain), **CLOSE)
        del forward
        assert weight() is None
    finally:
        gc.enable()


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.weight = base, base.weight

    def forward(self, x):
        return 2 * self.base(x)


CHANGES = {
    "hook": lambda owner, name: getattr(owner, name).register_forward_hook(lambda _, __, y: 2 * y),
    "adapter": lambda owner, name: setattr(owner, name, Adapter(getattr(owner, name))),
    "quantised": lambda owner, name: torch.ao.quantization.quantize_dynamic(
        owner, {name}, inplace=True
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["mlp", "decoder", "t5", "opt", "own"])
def test_a_block_that_changes_later_runs_its_original_code(name, change):
    models, (_, call, (first, *_)) = twins(name), MODELS[name]
    owner, _, attribute = first.rpartition(".")
    for each in models:
        CHANGES[change](each.get_submodule(owner), attribute)
    assert_close(*map(call, models), **CLOSE)
    if change != "hook":
        with pytest.raises(TypeError, match=f"weights of {first}: .*no plain Linear"):
            pathnet.total_path_norm(models[1])


class Halved(nn.TransformerEncoderLayer):
    def _ff_block(self, x):
        return self.linear2(F.relu(self.linear1(x))) / 2


class Inlined(nn.TransformerEncoderLayer):
    def forward(self, x):
        return x - self.linear2(self.dropout(self.activation(self.linear1(x))))


class Squared(nn.TransformerEncoderLayer):
    def _ff_block(self, x):
        return self.linear2(self.activation(self.linear1(x)) ** 2)


@pytest.mark.filterwarnings("ignore:fuse changed nothing")
@pytest.mark.parametrize("kind", [Halved, Inlined, Squared])
def test_a_subclass_of_a_known_layer_keeps_its_own_code(kind, fused_calls):
    model = kind(8, 2, 40)
    expected = results(model, on_numbers)
    report = pathnet.fuse(model)
    assert_close(results(model, on_numbers), expected, **CLOSE)
    assert len(report.fused) == fused_calls.call_count == (kind is not Squared)


def test_the_report_says_why_a_block_was_skipped():
    hooked, patched = mlp(), Own()
    hooked[3].register_forward_hook(lambda *_: None)
    patched.forward = lambda x: x
    others = {
        "gelu": nn.TransformerEncoderLayer(8, 2, activation="gelu"),
        "gated": t5(feed_forward_proj="gated-gelu"),
    }
    report = pathnet.fuse(nn.ModuleDict({"hooked": hooked, "patched": patched, **others}))
    assert report.fused == ["hooked.5"]
    for words in ("3 has a hook", "forward has been replaced", "it has gelu", "it is gated"):
        assert words in str(report)
    with pytest.warns(UserWarning, match="changed nothing: .*blocks="):
        pathnet.fuse(nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blocks": {Own: ("up", "down")}}, "not in the model"),
        ({"blocks": {"": ("up", "down")}}, "expected its attributes"),
        ({"blocks": [("up", "down")]}, "blocks must map"),
        ({"blocks": {"": (0, 2)}}, "expected its attributes"),
        ({"norm": "l3"}, "norm is 'l3'"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(options, message):
    model = opt()
    with pytest.raises(ValueError, match=message):
        pathnet.fuse(model, **options)
    assert not any("_pathnet" in vars(module) for module in model.modules())


@pytest.mark.parametrize("file", ["fused_0.2.dev0.pt", "fused_0.3.pt"])
def test_the_fused_models_that_releases_pickled(file, fused_calls):
    for name, (model, output, norm) in torch.load(FIXTURES / file, weights_only=False).items():
        for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            fused_calls.reset_mock()
            assert_close((on_numbers(twin), pathnet.total_path_norm(twin)), (output, norm))
            assert fused_calls.call_count == 1 + (name == "mlp")
        # No method stays on the instance, where a shallow copy would share it.
        methods = {key for key, value in vars(model).items() if callable(value)} - {"activation"}
        assert methods == ({"forward"} if name == "wrapped" else set())
        fused_calls.reset_mock()
        assert_close(on_numbers(pathnet.unfuse(model)), output)
        assert not fused_calls.called


def random_model(draw, depth=0):
    if depth == 2 or draw.random() < 0.3:
        return draw.choice([Own, Indirect, lambda: nn.TransformerEncoderLayer(8, 2, 8)])()
    leaves = [*[lambda: nn.Linear(8, 8)] * 4, nn.ReLU, nn.ReLU, nn.Dropout, nn.GELU]
    makers = [*leaves, lambda: random_model(draw, depth + 1)]
    container = draw.choice([nn.Sequential, nn.Sequential, lambda *parts: nn.ModuleList(parts)])
    return container(*(draw.choice(makers)() for _ in range(draw.randint(3, 12))))


class Indirect(Own):
    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.filterwarnings("ignore:fuse changed nothing")
def test_the_report_names_exactly_the_linears_that_the_norm_leaves_out():
    draw = random.Random(0)
    for _ in range(60):
        model = nn.ModuleList([mlp(), random_model(draw)])
        report = pathnet.fuse(model)
        pathnet.total_path_norm(model).backward()
        linears = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}
        left_out = {name for name, linear in linears.items() if linear.weight.grad is None}
        assert set(report.skipped) == left_out
        assert all("not in total_path_norm" in reason for reason in report.skipped.values())
        assert 2 * len(report.fused) + len(left_out) == len(linears)
