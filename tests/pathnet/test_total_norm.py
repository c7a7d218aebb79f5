"""`total_path_norm` is that of the weights which a call would use, or it says why not."""

import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import pathnet
from pathnet import TwoLayerReLU, total_path_norm
from tests.pathnet.models import MODELS, Own, mlp, on_numbers


def by_hand(model, blocks=MODELS["mlp"][2], order=1):
    total = 0
    for first, last in ([model.get_submodule(name) for name in pair] for pair in blocks.items()):
        rows = (
            first.weight
            if first.bias is None
            else torch.cat([first.weight, first.bias[:, None]], 1)
        )
        total = total + rows.norm(order, dim=1) @ last.weight.norm(order, dim=0)
    return total


def with_gradients(norm, model):
    return norm, torch.autograd.grad(
        norm, [w for w in model.parameters() if w.requires_grad], materialize_grads=True
    )


@pytest.mark.parametrize("name", MODELS)
def test_it_does_not_depend_on_fusing(name):
    make, _, blocks = MODELS[name]
    model = make()
    assert_close(total_path_norm(model), by_hand(model, blocks))
    for order in (2, 1):
        pathnet.fuse(model, norm=f"l{order}")
        norms = total_path_norm(model), by_hand(model, blocks, order)
        assert_close(*(with_gradients(norm, model) for norm in norms))


def test_convert_takes_the_norm():
    model = mlp()[5:]
    expected = by_hand(model, {"5": "7"}, 2)
    assert_close(total_path_norm(pathnet.convert(model, norm="l2")), expected)
    with pytest.raises(ValueError, match="norm is 2"):
        pathnet.convert(model, norm=2)


def test_beside_a_layer_only_what_was_given_to_fuse_counts():
    layer, body, other = TwoLayerReLU(3, 9, norm="l2"), mlp(), mlp()
    model = nn.ModuleList([body, layer, other, body, layer])
    assert total_path_norm(model) == layer.path_norm()
    body[0].register_forward_hook(lambda *_: None)
    pathnet.fuse(body)
    assert_close(total_path_norm(model), layer.path_norm() + by_hand(body))
    pathnet.fuse(model)
    assert_close(total_path_norm(model), layer.path_norm() + by_hand(body) + by_hand(other))
    with pytest.raises(ValueError, match="no TwoLayerReLU and no block"):
        total_path_norm(nn.Linear(2, 2))


def test_it_follows_later_edits():
    pathnet.fuse(model := mlp())
    model[0], model[6] = nn.Linear(8, 40), nn.Tanh()
    model.extend([nn.Tanh(), nn.Linear(3, 9), nn.ReLU(), nn.Linear(9, 2)])
    model.insert(0, nn.Flatten())
    assert_close(total_path_norm(model), by_hand(model, {"1": "4", "10": "12"}))


def test_it_compiles_whole():
    torch.compiler.reset()
    pathnet.fuse(model := nn.Sequential(body := mlp(), TwoLayerReLU(3, 8, 8), own := Own()))
    compiled = torch.compile(lambda: total_path_norm(model), backend="eager", fullgraph=True)
    assert_close(compiled(), by_hand(body) + model[1].path_norm() + by_hand(own, {"up": "down"}))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("place", [0, 3])
@pytest.mark.parametrize(
    "change",
    [
        lambda linear: prune.l1_unstructured(linear, "bias", 0.5),
        lambda linear: prune.l1_unstructured(linear, "weight", 0.5),
        nn.utils.weight_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
    ],
)
def test_masks_and_parametrizations(change, place):
    pathnet.fuse(model := mlp())
    change(model[place])
    for weight in model.eval().parameters():
        weight.data.mul_(3)
    found = with_gradients(total_path_norm(model), model)
    on_numbers(model)
    assert_close(found, with_gradients(by_hand(model), model))


def set_in_a_hook(linear):
    source = linear._parameters.pop("weight")
    linear.weight = source.detach()
    linear.register_forward_pre_hook(lambda own, _: setattr(own, "weight", 2 * source))


def patched_under_accelerate(linear):
    from accelerate import hooks

    linear.forward = torch.neg
    hooks.add_hook_to_module(linear, hooks.ModelHook())


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (set_in_a_hook, "an unknown hook"),
        (lambda linear: setattr(linear, "forward", torch.neg), "its forward was replaced"),
        (patched_under_accelerate, "its forward was replaced"),
        (lambda linear: linear.to("meta"), "on the device meta"),
    ],
)
def test_weights_that_cannot_be_read_are_refused_by_name(spoil, reason):
    spoil((model := nn.ModuleDict({"body": mlp()})).body[5])
    with pytest.raises(TypeError, match=f"weights of body.5: .*{reason}"):
        total_path_norm(model)


def test_under_accelerate():
    import accelerate

    model = nn.Sequential(*mlp(), TwoLayerReLU(3, 9))
    pathnet.fuse(model, norm="l2")
    expected = by_hand(model, order=2) + model[-1].path_norm()
    offloaded = accelerate.cpu_offload(copy.deepcopy(model), "cpu")
    assert_close(total_path_norm(offloaded), expected)
    assert all(weight.is_meta for weight in offloaded.parameters())
    try:
        prepared = accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
        assert_close(total_path_norm(prepared), expected)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def adapted(kind="LoraConfig", **options):
    peft = pytest.importorskip("peft")
    head = OrderedDict(up=nn.Linear(8, 40), act=nn.ReLU(), down=nn.Linear(40, 3))
    model = nn.Sequential(OrderedDict(stem=nn.Linear(8, 8), head=nn.Sequential(head)))
    pathnet.fuse(model)
    before, model = (
        total_path_norm(model),
        peft.get_peft_model(model, getattr(peft, kind)(**options)),
    )
    for weight in model.parameters():
        if weight.requires_grad:
            nn.init.normal_(weight, std=0.3)
    return model, before


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["up", "down"], "lora_alpha": 20, "lora_dropout": 0.5},
        {"target_modules": ["up"], "lora_bias": True, "use_rslora": True},
        {"target_modules": ["stem"], "modules_to_save": ["head"]},
        {"target_modules": ["up"], "modules_to_save": ["down"]},
    ],
    ids=str,
)
def test_lora_counts_as_merged(options):
    model, before = adapted(**options)
    expected = by_hand(copy.deepcopy(model).merge_and_unload(), {"head.up": "head.down"})
    norm, gradients = with_gradients(total_path_norm(model), model)
    assert_close(norm, expected)
    assert any(gradient.any() for gradient in gradients)
    model.merge_adapter()
    assert_close(total_path_norm(model), expected)
    with model.disable_adapter():
        assert_close(total_path_norm(model), before)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("LoraConfig", {"use_dora": True}), ("IA3Config", {"feedforward_modules": []})],
)
def test_other_adapters_are_refused_by_name(kind, options):
    with pytest.raises(TypeError, match=r"weights of .*head\.up: it (has Dora|is a peft)"):
        total_path_norm(model := adapted(kind, target_modules=["up"], **options)[0])
    assert total_path_norm(model.merge_and_unload()) > 0  # as the error suggests
