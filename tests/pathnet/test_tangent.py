"""The tangent kernel, against the Gram matrix of eager PyTorch's Jacobians."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from pathnet import TwoLayerReLU, tangent_kernel
from pathnet.analysis import tangent
from tests.oracle import assert_as_accurate, integer_problem, layer_of, problem, to
from tests.pathnet.test_powers import by_jacobians

F64 = torch.float64


def layer_and_rows(n=7, d=3, m=20, k=1, power=1, **options):
    x, *weights = problem(n, d, m, k, **options)[0]
    return TwoLayerReLU.from_weights(*weights, power=power), x


@pytest.mark.parametrize("power", [1, 2, 3, 4])
@pytest.mark.parametrize("k", [1, 3])
def test_it_is_as_accurate_as_the_jacobians(k, power):
    for biases in (True, False), (False, True):
        layer, x = layer_and_rows(12, 3, 300, k, power, biases=biases)
        wide = TwoLayerReLU.from_weights(*to(layer.weights, F64), power=power)
        for sides in [x], [x[:5], x[5:]]:
            exact = by_jacobians(wide, *to(sides, F64))
            assert_as_accurate(tangent_kernel(layer, *sides), by_jacobians(layer, *sides), exact)
            assert_close(tangent_kernel(wide, *to(sides, F64)), exact, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("more", [-1, 0, 1])
def test_it_is_exact_at_the_kink_and_at_the_edge_of_a_block(more, monkeypatch):
    monkeypatch.setattr(tangent, "BLOCK_ELEMENTS", 1)
    tensors, _ = integer_problem(6, 2, tangent.LEAST_NEURONS + more, 2)
    layer, x = layer_of(tensors), tensors[0]
    assert torch.equal(tangent_kernel(layer, x), by_jacobians(layer, x))


def test_frozen_parameters_are_left_out_unless_all_are():
    layer, x = layer_and_rows(k=2, power=2, dtype=F64)
    whole = by_jacobians(layer, x)
    for trained in itertools.product([False, True], repeat=4):
        for weight, trains in zip(layer.weights, trained, strict=True):
            weight.requires_grad_(trains)
        assert_close(tangent_kernel(layer, x), by_jacobians(layer, x) if any(trained) else whole)


@pytest.mark.parametrize("power", [1, 2])
def test_with_an_output_scale_it_refers_to_the_stored_parameters(power):
    layer, x = layer_and_rows(k=2, power=power, dtype=F64)
    layer.output_scale = 0.3
    jacobians = torch.func.jacrev(lambda weights: torch.func.functional_call(layer, weights, x))(
        dict(layer.named_parameters())
    )
    rows = torch.cat([jacobian.flatten(2) for jacobian in jacobians.values()], 2)
    assert_close(tangent_kernel(layer, x), torch.einsum("ikp,jlp->ijkl", rows, rows))


def test_other_forms_of_the_same_input():
    layer, x = layer_and_rows(dtype=torch.bfloat16)
    narrow = tangent_kernel(layer, x)
    expected = tangent_kernel(layer.float(), x.float())
    with torch.autocast("cpu", torch.bfloat16):
        mixed = tangent_kernel(layer, x, x.float())
    strided = tangent_kernel(layer, x.float().T.contiguous().T.requires_grad_())
    assert_close([narrow, mixed, strided], [expected] * 3)
    assert not strided.requires_grad
    assert tangent_kernel(layer, x[:0].float(), x.float()).shape == (0, 7)


@pytest.mark.parametrize("power", [1, 2])
def test_a_nan_spoils_its_own_row_and_column(power):
    layer, x = layer_and_rows(power=power)
    expected = by_jacobians(layer, x)
    x[2, 1] = expected[2] = expected[:, 2] = math.nan
    assert_close(tangent_kernel(layer, x), expected, equal_nan=True)


def test_hooks_may_observe_and_nothing_else():
    (layer, x), seen = layer_and_rows(), []
    expected = tangent_kernel(layer, x, x[:2])
    layer.register_forward_hook(lambda module, given, y: seen.append(given[0]))
    assert_close(tangent_kernel(layer, x, x[:2]), expected)
    assert_close(seen, [x, x[:2]])
    layer.register_forward_hook(lambda module, given, y: 2 * y)
    with pytest.raises(ValueError, match="changes the output"):
        tangent_kernel(layer, x)


def test_what_it_refuses():
    class Doubled(TwoLayerReLU):
        def forward(self, x):
            return 2 * super().forward(x)

    layer, x = layer_and_rows()
    square = nn.Parameter(torch.ones(3, 3))
    masked = prune.random_unstructured(TwoLayerReLU(3, 5), "hidden_weight", 0.5)
    for arguments, message in [
        ((nn.Linear(3, 1), x), "takes a TwoLayerReLU"),
        ((Doubled(3, 5), x), "own forward"),
        ((masked, x), "hidden_weight to be a parameter"),
        ((TwoLayerReLU.from_weights(square, None, square), x), "tie between"),
        ((layer, x[0]), r"x has shape \(3,\)"),
        ((layer, x, x[:, :2]), r"other has shape \(7, 2\)"),
        ((layer, x, x.double()), "other is torch.float64"),
        ((layer, x.tolist()), "x is a list"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            tangent_kernel(*arguments)
