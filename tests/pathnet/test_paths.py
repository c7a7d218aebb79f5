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
