"""The proximal step of every back end, against searches that know nothing of its method."""

import itertools
import math

import pytest
import torch

import pathnet
from tests.oracle import assert_equal, integer_problem, layer_of, problem

STEPS = [1e-6, 0.01, 0.1, 0.25, 0.5, 1.0, 3.0]


def sides(layer):
    """Each neuron's output weights, and its input weights with the bias."""
    incoming = layer.hidden_weight
    if layer.hidden_bias is not None:
        incoming = torch.cat([incoming, layer.hidden_bias[:, None]], 1)
    return layer.output_weight.T.detach().double().cpu(), incoming.detach().double().cpu()


def cost(v, w, x, y, t):
    distance = (v - x).square().sum(-1) + (w - y).square().sum(-1)
    return distance / 2 + t * v.abs().sum(-1) * w.abs().sum(-1)


def soft(values, cut):
    return values.sign() * (values.abs() - cut).relu()


SCANNED = {}


def best_by_scan(x, y, t):
    """v is some soft threshold of x, and the best w follows from it. Try 2001 thresholds.

    Each back end and build asks about the same neurons, so the answer is kept.
    """
    if (key := (x.shape, x.numpy().tobytes(), y.numpy().tobytes(), t)) not in SCANNED:
        costs = []
        for cuts in torch.linspace(0, 1, 2001).double().split(2**17 // y.numel() + 1):
            v = soft(x, cuts[:, None, None] * x.abs().amax(1, keepdim=True))
            costs.append(cost(v, soft(y, t * v.abs().sum(-1, keepdim=True)), x, y, t))
        SCANNED[key] = torch.cat(costs).amin(0)
    return SCANNED[key]


def assert_optimal(layer, t, search=best_by_scan):
    x, y = sides(layer)
    pathnet.prox_(layer, t)
    assert (cost(*sides(layer), x, y, t) <= search(x, y, t) * (1 + 1e-6) + 1e-12).all()


@pytest.mark.parametrize("t", STEPS)
@pytest.mark.parametrize(("d", "k"), [(1, 1), (5, 1), (70, 1), (4, 3), (37, 20)])
@pytest.mark.parametrize("bias", [True, False])
def test_no_scan_does_better(device, d, k, t, bias):
    tensors, _ = problem(1, d, 40, k, device=device, biases=(bias, True))
    tensors[3] *= torch.logspace(-1, 2, 40, device=device)
    layer = layer_of(tensors)
    assert_optimal(layer, t)
    assert torch.equal(layer.output_bias, tensors[4])


@pytest.mark.parametrize("t", STEPS)
@pytest.mark.parametrize(("d", "k"), [(1, 1), (3, 1), (3, 4)])
def test_ties_and_zeros(device, d, k, t):
    assert_optimal(layer_of(integer_problem(1, d, 200, k, device=device)[0]), t)


@pytest.mark.parametrize("t", [0.1, 0.7, 2.0])
def test_no_point_of_a_full_grid_does_better(device, t):
    def best_on_grid(x, y, t):
        scales = torch.tensor(list(itertools.product(torch.linspace(0, 1, 13).tolist(), repeat=4)))
        return cost(x * scales[:, None, :2], y * scales[:, None, 2:], x, y, t).amin(0)

    tensors, _ = problem(1, 1, 12, 2, device=device)
    tensors[3] *= 4
    assert_optimal(layer_of(tensors), t, best_on_grid)


def test_a_known_value(device):
    # v = (3 - 0.25 * 4) / (1 - 0.25²), and only the weight 4 outlasts the threshold 0.25 v.
    tensors = [torch.tensor(t, device=device) for t in ([[-4.0, 0.5]], [0.25], [[3.0]])]
    layer = pathnet.prox_(pathnet.TwoLayerReLU.from_weights(*tensors), 0.25)
    assert layer.output_weight.item() == pytest.approx(32 / 15)
    assert layer.hidden_weight.tolist() == [[pytest.approx(-4 + 8 / 15), 0]]
    assert layer.hidden_bias.item() == 0


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("norm", ["l1", "l2"])
def test_a_neuron_that_is_not_finite_stays(device, norm, bad, k):
    tensors, _ = problem(1, 5, 4, k, device=device)
    tensors[1][0, 2] = tensors[3][0, 1] = bad
    layer = layer_of(tensors, norm)
    before = sides(layer)
    for old, new in zip(before, sides(pathnet.prox_(layer, 0.05)), strict=True):
        torch.testing.assert_close(new[:2], old[:2], rtol=0, atol=0, equal_nan=True)
        assert not torch.equal(new[2:], old[2:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sixteen_bits_round_the_exact_step(device, dtype):
    tensors, _ = problem(1, 9, 20, dtype=dtype, device=device)
    wide = pathnet.prox_(layer_of(tensors).float(), 0.05)
    assert_equal(pathnet.prox_(layer_of(tensors), 0.05).weights, wide.to(dtype).weights)


@pytest.mark.parametrize("t", STEPS)
@pytest.mark.parametrize(("d", "k"), [(1, 1), (37, 1), (4, 3)])
def test_under_l2_no_point_does_better(device, d, k, t):
    """A grid over both sides' lengths, and random points in any direction."""
    tensors, _ = problem(1, d, 40, k, device=device)
    tensors[3] *= torch.logspace(-1, 2, 40, device=device)
    tensors[1][0] = tensors[2][0] = tensors[3][:, 1] = 0
    layer = layer_of(tensors, "l2")
    x, y = sides(layer)
    v, w = sides(pathnet.prox_(layer, t))

    def cost(v, w):
        distance = (v - x).square().sum(-1) + (w - y).square().sum(-1)
        return distance / 2 + t * v.norm(dim=-1) * w.norm(dim=-1)

    scales = torch.cartesian_prod(*[torch.linspace(0, 1, 41).double()] * 2)[:, :, None, None]
    nearby = (side + 0.01 * torch.randn(500, *side.shape) for side in (v, w))
    best = torch.cat([cost(scales[:, 0] * x, scales[:, 1] * y), cost(*nearby)]).amin(0)
    assert (cost(v, w) <= best * (1 + 1e-6) + 1e-12).all()


def test_under_l2_no_bias_is_a_zero_bias(device):
    tensors, _ = problem(1, 9, 20, 3, device=device)
    zeroed, absent = (
        pathnet.prox_(layer_of([*tensors[:2], bias, *tensors[3:]], "l2"), 0.05)
        for bias in (0 * tensors[2], None)
    )
    torch.testing.assert_close(absent.hidden_weight, zeroed.hidden_weight)
    torch.testing.assert_close(absent.output_weight, zeroed.output_weight)
