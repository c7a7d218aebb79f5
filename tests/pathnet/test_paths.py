"""`network_path_norm`, against paths that are counted one by one."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import pathnet
from pathnet import network_path_norm
from pathnet.functional import two_layer_relu


def enumerated(*stages):
    """For (matrix, bias) pairs: every path from an input or a bias to an output."""
    total = 0.0
    for start, (matrix, bias) in enumerate(stages):
        firsts = [(j, abs(w)) for j, row in enumerate(matrix.tolist()) for w in row if not start]
        for neuron, weight in firsts + list(enumerate(bias.abs().tolist())):
            later = [m.abs().tolist() for m, _ in stages[start + 1 :]]
            for path in itertools.product(*(range(len(m)) for m in later)):
                steps = zip(later, path, (neuron, *path), strict=False)
                total += weight * math.prod(m[to][source] for m, to, source in steps)
    return total


def as_matrix(function, shape):
    zero = torch.zeros(1, *shape)
    return torch.autograd.functional.jacobian(function, zero).reshape(-1, zero.numel()), function(
        zero
    ).flatten()


def test_a_deep_mlp_with_a_fused_block_and_a_layer():
    model = nn.Sequential(
        *(nn.Linear(3, 4), nn.ReLU(), nn.Dropout(), nn.Linear(4, 3), nn.ReLU()),
        pathnet.TwoLayerReLU(3, 4, 2, output_bias=True, bias_scale=1.0),
    )
    pathnet.fuse(model)
    stages = list(zip(*[model.parameters()] * 2, strict=True))
    norm = network_path_norm(model, torch.randn(7, 3))
    assert norm.item() == pytest.approx(enumerated(*stages))
    reach = torch.ones(3)
    for weight, bias in stages:
        reach = F.linear(reach, weight.abs(), bias.abs())
    assert_close(
        *(torch.autograd.grad(total, list(model.parameters())) for total in (norm, reach.sum()))
    )


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d(2),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.MaxPool2d(2, 1, dilation=2),
        nn.AdaptiveMaxPool2d(3),
        nn.AvgPool2d(2),
        nn.AdaptiveAvgPool2d(1),
    ],
    ids=str,
)
def test_convolution_batch_norm_and_pooling(pool):
    convolution, frozen = nn.Conv2d(1, 2, 2, padding=1), nn.BatchNorm2d(2).eval()
    for tensor in (frozen.weight.data, frozen.bias.data, frozen.running_mean):
        tensor.normal_()
    frozen.running_var.uniform_(0.5, 2)
    pooling = pool(torch.eye(32).view(32, 2, 4, 4)).flatten(1).T  # of a max, 1 wherever it can take
    head = nn.Linear(len(pooling), 2)
    stages = as_matrix(convolution, (1, 3, 3)), as_matrix(frozen, (2, 4, 4))
    merged = head.weight.abs() @ pooling, head.bias
    model = nn.Sequential(convolution, frozen, nn.ReLU(True), pool, nn.Flatten(), head)
    assert network_path_norm(model, torch.randn(2, 1, 3, 3)).item() == pytest.approx(
        enumerated(*stages, merged), rel=1e-5
    )


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(3, 5), nn.Linear(5, 3)

    def forward(self, x):
        y = self.outer(F.relu(self.inner(x)))
        y += x
        return torch.cat([y, -x / 2], 1)


def test_a_residual_sum_and_a_rescaling():
    model, x = Residual(), torch.randn(4, 3)
    expected = enumerated(*zip(*[model.parameters()] * 2, strict=True)) + 3 + 1.5
    assert network_path_norm(model, x).item() == pytest.approx(expected)
    factors = torch.logspace(-15, 15, 5)
    model.inner.weight.data *= factors[:, None]
    model.inner.bias.data *= factors
    model.outer.weight.data /= factors
    assert network_path_norm(model, x).item() == pytest.approx(expected)


def test_no_depth_overflows():
    def chain(*weights):
        layers = [nn.Linear(1, 1, bias=False) for _ in weights]
        for layer, weight in zip(layers, weights, strict=True):
            layer.weight.data.fill_(weight)
        return nn.Sequential(*layers), torch.ones(1, 1)

    assert network_path_norm(*chain(*[2.0**100] * 20, *[2.0**-100] * 20)) == 1
    huge = chain(*[2.0**100] * 20)
    assert network_path_norm(*huge, log=True).item() == pytest.approx(2000 * math.log(2))
    with pytest.raises(OverflowError, match="log=True"):
        network_path_norm(*huge)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (nn.GELU(), "gelu"),
        (nn.LayerNorm(3), "layer_norm"),
        (nn.BatchNorm1d(3), "batch_norm"),
        (nn.GLU(0), "glu"),
    ],
)
def test_what_the_definition_does_not_cover_is_refused(module, name):
    with pytest.raises(ValueError, match=f"not defined for {name}"):
        network_path_norm(nn.Sequential(nn.Linear(3, 3), module), torch.randn(2, 3))
    assert not getattr(module, "num_batches_tracked", 0)


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.token, self.body = nn.Parameter(torch.randn(1, 4)), body

    def forward(self, x):
        return self.body(self, x)


def into_zeros(net, x):
    total = torch.zeros(len(x), 4)
    total.add_(net.a(x).relu())
    total += net.b(x)
    return net.c(total)


def after_a_view(net, x):
    total = net.a(x).relu().clone()
    view = total.view(-1, 2, 2)
    total += net.b(x)
    return net.c(view.flatten(1))


def by_slices(net, x):
    total, other = x.new_empty(len(x), 4), net.b(x)
    total[:, :3], total[:, 3] = other[:, :3], other[:, 3]
    for place, rest in enumerate(net.a(x).relu_().T):
        total.T[place].add_(rest)
    return net.c(total)


def through_a_dropout_that_is_off(net, x):
    total = net.b(x)
    alias = torch.dropout(F.dropout(total, training=False), 0.5, train=False)
    total += net.a(x).relu()
    return net.c(alias)


class Through(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.relu()


FORMS = [
    into_zeros,
    after_a_view,
    by_slices,
    through_a_dropout_that_is_off,
    lambda net, x: net.c(torch.stack([Through.apply(net.a(x)), net.b(x)]).sum(0)),
    lambda net, x: net.c(net.a(x).relu() + x @ net.b.weight.T + net.b.bias),
    lambda net, x: net.c(net.a(x).relu() + torch.einsum("nd,md->nm", x, net.b.weight) + net.b.bias),
    lambda net, x: {"y": net.c(net.a(x).relu() + net.b(x)), "note": net.a.weight.abs().sum()},
    lambda net, x: torch.cat(net.c(net.a(x).relu() + net.b(x)).chunk(2, 1), 1),
]


@pytest.mark.parametrize("body", FORMS)
def test_another_form_of_one_network_has_its_norm(body):
    net = Net(body)
    a, b, c = [(part.weight.abs(), part.bias.abs()) for part in (net.a, net.b, net.c)]
    expected = F.linear(F.linear(torch.ones(4), *a) + F.linear(torch.ones(4), *b), *c).sum()
    found, weights = network_path_norm(net, torch.randn(3, 4)), list(net.parameters())[1:]
    assert_close(found.float(), expected)
    assert_close(*(torch.autograd.grad(norm, weights) for norm in (found, expected)))


def test_a_branch_that_sees_no_input_has_paths():
    net = Net(lambda net, x: net.c(x + net.b(net.a(net.token).relu())))
    a, b, c = [(part.weight.abs(), part.bias.abs()) for part in (net.a, net.b, net.c)]
    expected = F.linear(1 + F.linear(F.linear(net.token.abs(), *a), *b), *c).sum()
    assert_close(network_path_norm(net, torch.randn(3, 4)).float(), expected)


def test_a_computed_weight_counts_by_its_value():
    net = Net(lambda net, x: F.linear(x, net.a.weight @ net.b.weight - net.c.weight.tanh()))
    expected = net(torch.eye(4)).abs().sum()
    assert_close(network_path_norm(net, torch.randn(3, 4)).float(), expected)
    net.body = lambda net, x: F.linear(x, torch.zeros(4, 4), net.a.bias - net.b.bias)
    assert_close(network_path_norm(net, x := torch.ones(1, 4)).float(), net(x).abs().sum())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("body", "name"),
    [
        (lambda net, x: net.a(x) * net.b(x), "a product of two activations"),
        (lambda net, x: x / net.a(x), "a division by an activation"),
        (lambda net, x: net.a(x) * (x > 0), "gt"),
        (
            lambda net, x: two_layer_relu(x, x.new_ones(4, 4), None, net.token, power=2),
            "pow.*power",
        ),
        (lambda net, x: net.a(x) * x.sum().item(), "item"),
        (lambda net, x: net.a(x) + x.new_full((4,), x.sum()), "new_full"),
        (lambda net, x: net.a(x) if x.sum() else x, "bool"),
        (lambda net, x: net.a(torch.from_numpy(x.numpy())) + x, "numpy"),
        (lambda net, x: net.a(x).to(torch.int32), "to to torch.int32"),
        (lambda net, x: net.a(x).clamp_(max=1), "clamp"),
        (lambda net, x: x + net.b(net.a(net.token).tanh()), "tanh"),
        (lambda net, x: torch.add(x, x, out=torch.zeros(1, 4)), "add"),
        (lambda net, x: torch.div(x, 2, rounding_mode="floor"), "div with rounding_mode"),
        (lambda net, x: x * x.new_empty(1, 1).bernoulli_(), "aten.bernoulli_.*, which is random"),
        (lambda net, x: x + TANH(x), "aten.tanh.default, called from compiled code"),
    ],
)
def test_an_operation_that_is_not_on_the_list_is_refused_by_name(body, name):
    with pytest.raises(ValueError, match=f"not defined for {name}"):
        network_path_norm(Net(body), torch.randn(3, 4))


TANH = torch.jit.CompilationUnit("def f(x):\n    return x.tanh()\n").f
