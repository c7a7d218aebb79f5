"""`fuse` speeds a model up and changes nothing else. `prune_on_data` narrows the same blocks."""

import copy
import io
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close

import pathnet
from pathnet.modules import fusion

TOKENS = torch.arange(24).view(2, 12) % 19 + 3


def mlp():
    return nn.Sequential(
        *(nn.Linear(8, 40), nn.ReLU(inplace=True), nn.Dropout(0.2), nn.Linear(40, 8), nn.Tanh()),
        *(nn.Linear(8, 30), nn.ReLU(), nn.Linear(30, 3)),
    )


def t5(**options):
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 48, "num_layers": 1, "num_heads": 2, **options}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=30, decoder_start_token_id=0, **sizes)
    )


def opt():
    sizes = {"hidden_size": 16, "ffn_dim": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.OPTForCausalLM(
        transformers.OPTConfig(vocab_size=30, word_embed_proj_dim=16, **sizes)
    )


class Own(nn.Module):
    def __init__(self, middle=lambda h: F.dropout(h.relu(), 0.5, training=False)):
        super().__init__()
        self.up, self.down = nn.Linear(8, 40), nn.Linear(40, 8)
        self.middle = None if middle is Own.__init__.__defaults__[0] else middle

    def forward(self, x):
        return x + self.down((self.middle or Own.__init__.__defaults__[0])(self.up(x)))


def on_tokens(model):
    return model(input_ids=TOKENS, labels=TOKENS).logits


def on_numbers(model, count=1):
    return model(*[torch.linspace(-2, 2, 80).view(2, 5, 8).sin()] * count)


NAMED = {Own: ("up", "down")}
MODELS = {
    "mlp": (mlp, on_numbers, ["0", "5"]),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 40), on_numbers, ["linear1"]),
    "decoder": (
        lambda: nn.TransformerDecoderLayer(8, 2, 40),
        lambda m: on_numbers(m, 2),
        ["linear1"],
    ),
    "t5": (
        t5,
        on_tokens,
        [f"{s}coder.block.0.layer.{i}.DenseReluDense.wi" for s, i in (("en", 1), ("de", 2))],
    ),
    "opt": (opt, on_tokens, [f"model.decoder.layers.{i}.fc1" for i in range(2)]),
    "named": (Own, on_numbers, ["up"]),
}


@pytest.fixture
def fused_calls():
    with mock.patch.object(fusion, "_run", side_effect=fusion._run) as spy:
        yield spy


def results(model, call):
    torch.manual_seed(0)
    y = call(model)
    return y, torch.autograd.grad(y.square().sum(), list(model.parameters()))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_fused_model_is_the_same_model(name, training, fused_calls):
    make, call, names = MODELS[name]
    model = make().train(training)
    original, parts = copy.deepcopy(model), [*model.modules(), *model.parameters()]
    assert pathnet.fuse(model, blocks=NAMED if name == "named" else None).fused == names
    assert list(map(id, [*model.modules(), *model.parameters()])) == list(map(id, parts))
    assert list(model.state_dict()) == list(original.state_dict())
    file = io.BytesIO()
    torch.save(model, file)
    for twin in (
        model,
        copy.deepcopy(model),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        fused_calls.reset_mock()
        assert_close(results(twin, call), results(original, call), rtol=1e-4, atol=1e-4)
        assert fused_calls.call_count == len(names)
    linears = [m for m in model.modules() if isinstance(m, nn.Linear)]
    pairs = [
        (
            first := model.get_submodule(n),
            [m for m in linears if m.in_features == first.out_features][
                i if name in ("t5", "opt") else 0
            ],
        )
        for i, n in enumerate(names)
    ]
    assert_close(
        pathnet.total_path_norm(model),
        sum(pathnet.functional.path_norm(a.weight, a.bias, b.weight) for a, b in pairs),
    )
    fused_calls.reset_mock()
    call(pathnet.unfuse(model))
    assert not fused_calls.called


def test_slicing_export_and_compile():
    torch.compiler.reset()
    model, x = mlp().eval(), torch.randn(5, 8)
    expected = [model[:2](x), model(x), model(x)]
    pathnet.fuse(model)
    exported = torch.export.export(model, (x,))
    assert "pathnet" not in exported.graph_module.code
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_close([model[:2](x), exported.module()(x), compiled(x)], expected)


@pytest.mark.parametrize("make", [t5, opt])
def test_the_original_library_and_accelerate_load_it(make, tmp_path):
    from accelerate import cpu_offload

    model = make().eval()
    expected = on_tokens(model)
    pathnet.fuse(model)
    model.save_pretrained(tmp_path)
    assert_close(on_tokens(type(model).from_pretrained(tmp_path)), expected)
    with torch.no_grad():
        assert_close(on_tokens(cpu_offload(model, "cpu")), expected)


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
@pytest.mark.parametrize("name", ["mlp", "encoder", "t5", "opt"])
def test_a_block_that_changes_later_runs_its_original_code(name, change):
    make, call, (first, *_) = MODELS[name]
    models = [model := make().eval(), copy.deepcopy(model)]
    pathnet.fuse(model)
    owner, _, attribute = first.rpartition(".")
    for each in models:
        CHANGES[change](each.get_submodule(owner), attribute)
    assert_close(*map(call, models), rtol=1e-4, atol=1e-4)
    if change != "hook":
        with pytest.raises(TypeError, match="no plain Linear"):
            pathnet.total_path_norm(model)


@pytest.mark.parametrize(
    "middle",
    [
        F.gelu,
        lambda h: h,
        lambda h: h.relu() + h,
        lambda h: 2 * F.relu(h, inplace=True)[..., :],
        lambda h: (h.mul_(-1), h.relu())[1],
    ],
)
def test_a_named_block_is_right_whatever_its_forward_does(middle):
    model = Own(middle)
    expected = results(model, on_numbers)
    pathnet.fuse(model, blocks={"": ("up", "down")})
    assert_close(results(model, on_numbers), expected)


def test_the_report_says_why_a_block_was_skipped():
    hooked = mlp()
    hooked[3].register_forward_hook(lambda *_: None)
    others = {
        "gelu": nn.TransformerEncoderLayer(8, 2, activation="gelu"),
        "gated": t5(feed_forward_proj="gated-gelu"),
    }
    report = pathnet.fuse(nn.ModuleDict({"hooked": hooked, **others}))
    assert report.fused == ["hooked.5"]
    assert all(word in str(report) for word in ("3 has a hook", "it has gelu", "it is gated"))
    with pytest.warns(UserWarning, match="changed nothing"):
        pathnet.fuse(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="not in the model"):
        pathnet.fuse(mlp(), blocks=NAMED)


@pytest.mark.parametrize("kind", ["sequential", "layer"])
def test_pruning_on_data_drops_the_neurons_that_do_least(kind):
    model = nn.Sequential(nn.Linear(8, 40), nn.ReLU(), nn.Linear(40, 3, bias=False))
    model[0].bias.data[::4] = -100  # heavy, and never active
    model[2].weight.data[:, 1::4] *= 1e-3
    model = model if kind == "sequential" else pathnet.convert(model)
    x, before = torch.randn(200, 8), copy.deepcopy(model)
    smaller = pathnet.prune_on_data(model, iter(x.split(64)), keep=0.5)
    assert_close(model.state_dict(), before.state_dict())
    assert len(next(smaller.parameters())) == 20
    (error,) = smaller.pruning_errors.values()
    assert error == pytest.approx(
        ((smaller(x) - model(x)).norm() / model(x).norm()).item(), rel=1e-2
    )
    assert error < 2e-3


@pytest.mark.parametrize("make", [t5, opt])
def test_a_pruned_model_reloads_with_its_library(make, tmp_path):
    model = make().eval()
    pathnet.fuse(model)
    smaller = pathnet.prune_on_data(model, [{"input_ids": TOKENS, "labels": TOKENS}], keep=0.25)
    smaller.save_pretrained(tmp_path)
    assert_close(on_tokens(type(model).from_pretrained(tmp_path)), on_tokens(smaller))
    assert smaller.num_parameters() < model.num_parameters()


def test_pruning_refuses_tied_weights():
    model = mlp()
    model.twin = nn.Linear(8, 40)
    model.twin.weight = model[0].weight
    with pytest.raises(ValueError, match="tied"):
        pathnet.prune_on_data(model, [torch.ones(1, 8)])
