"""Pruning, subsampling, certified radii and masses."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import pathnet
from pathnet import TwoLayerReLU
from tests.pathnet.test_theory import cube, network


def uneven(d, m, k, **options):
    """A float64 layer whose masses span four orders of magnitude."""
    layer = TwoLayerReLU(d, m, k, dtype=torch.float64, **options).requires_grad_(False)
    for weight in layer.parameters():
        weight.normal_()
    layer.output_weight *= 10 ** (-4 * torch.rand(m))
    return layer


def corners(d):
    return torch.tensor(list(itertools.product([-1.0, 1], repeat=d)), dtype=torch.float64)


@pytest.mark.parametrize("bound", [0.1, 1, 30])
@pytest.mark.parametrize(("k", "bias"), [(1, True), (1, False), (4, True)])
def test_a_pruned_layer_stays_within_the_tolerance(k, bias, bound):
    layer, x = uneven(5, 300, k, bias=bias, output_bias=bias), corners(5)
    x, widths = bound * torch.cat([x, cube(2000, 5)]), []
    for tolerance in (0.01, 0.3, 10):
        small = pathnet.prune(layer, tolerance, bound)
        assert (small(x) - layer(x)).abs().max() <= tolerance
        widths.append(small.width)
    assert 300 > widths[0] > widths[1] > widths[2]


def test_pruning_by_hand():
    # On [−1, 1] the neurons reach +2, −2, +3 and, never active, 0.
    layer = network([[1.0], [2], [1], [1]], [1.0, 0, 0, -1], [[1.0, -1, 3, 100]])
    kept = {t: pathnet.prune(layer, t).output_weight.tolist() for t in (0, 1.99, 2, 1e9)}
    assert kept == {0: [[1, -1, 3]], 1.99: [[1, -1, 3]], 2: [[3]], 1e9: [[3]]}
    assert pathnet.prune(layer, 0, input_bound=1.01).width == 4


def test_no_narrower_choice_meets_the_bound():
    layer = uneven(3, 10, 1)
    reach = (corners(3) @ layer.hidden_weight.T + layer.hidden_bias).relu().amax(0)
    moves, dropped = layer.output_weight[0] * reach, (corners(10) > 0).double()
    worst = torch.maximum(dropped @ moves.relu(), dropped @ (-moves).relu())
    for tolerance in (1e-3, 1e-2, 0.1):
        most = int(dropped[worst <= tolerance].sum(1).max())
        assert pathnet.prune(layer, tolerance).width == max(1, 10 - most)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("narrow", [pathnet.prune, pathnet.subsample])
def test_a_narrow_layer_is_a_copy_of_the_same_kind(narrow, dtype):
    layer = TwoLayerReLU(6, 50, 2, output_bias=True, dtype=dtype).eval()
    layer.hidden_bias.requires_grad_(False)
    before = [weight.clone() for weight in layer.parameters()]
    small = narrow(layer, 1)
    assert not small.training
    assert [w.requires_grad for w in small.parameters()] == [True, False, True, True]
    assert small(torch.ones(3, 6, dtype=dtype)).shape == (3, 2)
    for weight in small.parameters():
        weight.detach().fill_(7)
    assert_close(list(layer.parameters()), before, rtol=0, atol=0)


def test_subsampling_keeps_the_norm_and_the_mean_and_errs_as_one_over_width():
    layer, x = uneven(4, 200, 2, output_bias=True), 2 * cube(50, 4).double()
    norm, errors = layer.path_norm(), {}
    for width in (10, 160):
        draws = [pathnet.subsample(layer, width) for _ in range(400)]
        assert_close(pathnet.neuron_masses(draws[0]), (norm / width).expand(width))
        differences = torch.stack([small(x) - layer(x) for small in draws])
        errors[width] = differences.square().sum(2).mean(0)
        assert errors[width].max() <= (2 * norm) ** 2 / width
        assert (differences.mean(0).abs() <= 5 * differences.std(0) / math.sqrt(400)).all()
    assert errors[10].mean() / errors[160].mean() == pytest.approx(16, rel=0.2)


def test_subsampling_is_seeded_and_takes_a_layer_of_no_mass():
    layer = uneven(4, 200, 1)
    first, second = (pathnet.subsample(layer, 5, torch.Generator().manual_seed(1)) for _ in "ab")
    assert torch.equal(first.hidden_weight, second.hidden_weight)
    layer.output_weight.zero_()
    assert not pathnet.subsample(layer, 5)(corners(4)).any()


def test_radii_by_hand():
    # |x₁ + 2x₂| moves at a rate of 3, though its neurons' rates add up to 6.
    layer = network([[1.0, 2], [-1, -2]], [0.0, 0], [[1.0, 1]])
    radii = pathnet.certified_radius(layer, [[1, 3], [0, 0], [1, 0]], threshold=1)
    assert radii.tolist() == pytest.approx([2, 1 / 3, 0])
    # The runner-up moves in step with the winner, so the third class is the nearer.
    layer = network([[1.0]], [0.0], [[1.0], [1], [-1]], [0.0, -0.1, 0])
    assert pathnet.certified_radius(layer, [[4]]).tolist() == [4]
    constant = network([[1.0]], [0.0], [[0.0]])
    assert pathnet.certified_radius(constant, [[4]], threshold=1).tolist() == [math.inf]


def share_flipped(scores, x, radii):
    """How many predictions a signed-gradient search changes within these radii."""
    winner, radii = scores(x).argmax(1, keepdim=True), radii[:, None]
    flipped = torch.zeros(len(x), dtype=torch.bool)
    for rival in range(scores(x).shape[1]):
        shift = cube(*x.shape) * radii
        for _ in range(30):
            y = scores(x + shift.requires_grad_())
            flipped |= y.argmax(1) != winner[:, 0]
            (slope,) = torch.autograd.grad(y[:, rival].sum() - y.gather(1, winner).sum(), shift)
            shift = (shift.detach() + radii / 4 * slope.sign()).clamp(-radii, radii)
    return flipped.double().mean()


@pytest.mark.parametrize(("d", "m", "k"), [(2, 2, 1), (10, 40, 1), (3, 4, 3), (10, 40, 5)])
def test_a_gradient_search_finds_no_counter_example_within_the_radius(d, m, k):
    layer, x = uneven(d, m, k), 3 * cube(300, d).double()
    threshold = layer(x).mean().item() if k == 1 else None

    def scores(x):
        return layer(x) if k > 1 else torch.nn.functional.pad(layer(x), (0, 1), value=threshold)

    radii = pathnet.certified_radius(layer, x, threshold=threshold)
    assert share_flipped(scores, x, radii * (1 - 1e-9)) == 0
    assert share_flipped(scores, x, radii * 4) > 0.3  # the search works, and the radii are no zeros


def test_masses_by_hand():
    layer = network([[1.0, -2], [0, 3]], [-1.0, 2], [[1.0, 0.5], [-2, 0]], [9.0, 9])
    assert pathnet.neuron_masses(layer).tolist() == [12, 2.5]
    assert pathnet.feature_masses(layer).tolist() == [3, 7.5]
    figure = pathnet.plot_masses(layer, ["$a", r"cost in $\$"])
    figure.canvas.draw()
    assert [bar.get_width() for bar in figure.axes[1].patches] == [7.5, 3]
    assert [text.get_text() for text in figure.axes[1].get_yticklabels()] == [r"cost in $\$", "$a"]


@pytest.mark.parametrize("shape", [(3, 4), (1, 3, 4), (3, 2, 2)])
def test_the_heaviest_neurons_are_drawn(shape):
    layer = uneven(12, 30, 3)
    figure = pathnet.plot_neurons(layer, shape, most=4)
    assert len(figure.axes) == 4
    drawn = torch.tensor(figure.axes[0].images[0].get_array().data).view(*shape[-2:], -1)
    weights = layer.hidden_weight[pathnet.neuron_masses(layer).argmax()]
    assert_close(2 * drawn.movedim(-1, 0).flatten() - 1, weights / weights.abs().max())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer: pathnet.prune(layer, -1), "tolerance"),
        (lambda layer: pathnet.prune(layer, math.nan), "tolerance"),
        (lambda layer: pathnet.prune(layer, 1, math.inf), "input_bound"),
        (lambda layer: pathnet.subsample(layer, 0), "width"),
        (lambda layer: pathnet.certified_radius(layer, corners(4)), "threshold"),
        (lambda _: pathnet.certified_radius(uneven(4, 5, 2), corners(4), threshold=0), "one out"),
        (lambda layer: pathnet.certified_radius(layer, corners(3), threshold=0), "shape"),
        (lambda layer: pathnet.certified_radius(layer, corners(4) / 0, threshold=0), "NaN or inf"),
        (lambda layer: pathnet.plot_masses(layer, "ab"), "feature_names"),
        (lambda layer: pathnet.plot_neurons(layer, (2, 3)), "image_shape"),
        (lambda _: pathnet.prune(network([[math.nan]], [0.0], [[1.0]]), 1), "hidden_weight"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(uneven(4, 5, 1))
