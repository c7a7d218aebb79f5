"""`prune_on_data` narrows a model's blocks, and reports what that cost."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import pathnet
from tests.pathnet.models import TOKENS, Own, mlp, on_tokens, opt, t5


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


def test_the_error_is_that_of_the_output_with_its_bias():
    model, x = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 3)), torch.rand(200, 8)
    model[2].bias.data -= model(x).mean(0)
    smaller = pathnet.prune_on_data(model, [x[:0], *x.split(64)])
    error = (smaller(x) - model(x)).norm() / model(x).norm()
    assert smaller.pruning_errors == {"0": pytest.approx(error.item(), rel=1e-4)}
    for rows in (x[:0], x / 0):
        with pytest.raises(ValueError, match="no row, or gave NaN"):
            pathnet.prune_on_data(model, [rows])


def test_a_configuration_follows_its_own_blocks_alone(tmp_path):
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = t5(), Own()

        def forward(self, tokens):
            return self.head(on_tokens(self.body)[..., :8])

    smaller = pathnet.prune_on_data(model := Classifier().eval(), [TOKENS])
    assert (smaller.head.up.out_features, model.body.config.d_ff) == (20, 48)
    smaller.body.save_pretrained(tmp_path)
    assert_close(on_tokens(type(model.body).from_pretrained(tmp_path)), on_tokens(smaller.body))


def padded_tokens(count):
    tokens, labels = F.pad(TOKENS, (0, count)), F.pad(TOKENS, (0, count), value=-100)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}


def padded_rows(count, batch_first=True):
    rows = F.pad(torch.linspace(-9, 9, 80).view(2, 5, 8).sin(), (0, 0, 0, count), value=3)
    mask = (torch.arange(5 + count) >= 5).expand(2, -1)
    return {"src": rows if batch_first else rows.transpose(0, 1), "src_key_padding_mask": mask}


def encoder(batch_first=True):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 40, batch_first=batch_first), 2)


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize(
    ("make", "padded"),
    [
        (t5, padded_tokens),
        (opt, padded_tokens),
        (encoder, padded_rows),
        (lambda: encoder(False), lambda count: padded_rows(count, False)),
    ],
    ids=["t5", "opt", "nested", "sequence first"],
)
def test_padding_does_not_count(make, padded):
    model = make()
    plain, found = (pathnet.prune_on_data(model, [padded(count)]) for count in (0, 30))
    assert_close(found.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert found.pruning_errors == pytest.approx(plain.pruning_errors, rel=1e-4)
    assert all(module.training and not module._forward_hooks for module in found.modules())


def test_a_linear_that_is_also_used_outside_its_block_stays():
    class Reusing(Own):
        def forward(self, x):
            return self.down(self.up(x).relu()), self.up(x)

    with pytest.raises(ValueError, match="up is also used outside the block"):
        pathnet.prune_on_data(Reusing(), [torch.ones(2, 8)])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "compute_weight", [lambda m: prune.l1_unstructured(m, "weight", 0.5), nn.utils.weight_norm]
)
def test_a_block_with_computed_weights_stays_whole_and_is_named(compute_weight):
    model, x = mlp().eval(), torch.randn(32, 8)
    compute_weight(model[0])
    with pytest.warns(UserWarning, match="left some blocks whole. 0: .*a mask or a hook"):
        smaller = pathnet.prune_on_data(model, [x])
    assert (smaller[0].out_features, smaller[5].out_features) == (40, 15)
    assert_close(smaller[:5](x), model[:5](x))
    with pytest.raises(ValueError, match=r"no block to prune.*a mask or a hook"):
        pathnet.prune_on_data(model[:4], [x])
