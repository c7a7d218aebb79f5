"""The binomial bounds, held-out certificates, and how a certificate reads."""

import math

import numpy as np
import pytest
import torch
from scipy import special, stats

import pathnet
from pathnet import TwoLayerReLU
from pathnet.sklearn import PathNormClassifier, PathNormRegressor
from pathnet.theory import binomial


def first_input(outputs=1):
    """Output j is relu(x_j)."""
    return TwoLayerReLU.from_weights(torch.eye(outputs), None, torch.eye(outputs))


@pytest.mark.parametrize("bits", [0, 1, 70, 600])
@pytest.mark.parametrize(("errors", "n"), [(0, 1), (0, 5000), (3, 40), (1365, 60_000), (399, 400)])
def test_the_inversion_against_scipy(errors, n, bits):
    expected = stats.beta.isf(0.05 * 2.0**-bits, errors + 1, n - errors)
    if math.isnan(expected):  # SciPy gives up within rounding of 1
        expected = 1
    assert 0 <= binomial.error_bound(errors, n, 0.05, bits) - expected < 2e-9


def test_the_inversion_where_the_level_underflows():
    bound = binomial.error_bound(1365, 60_000, 0.05, 1871)
    tail = special.logsumexp(stats.binom.logpmf(np.arange(1366), 60_000, bound))
    assert -1e-4 < tail - math.log(0.05) + 1871 * math.log(2) <= 0
    assert binomial.error_bound(7, 7, 0.05) == 1


@pytest.mark.parametrize("rate", [0.02, 0.3, 0.5, 0.9])
def test_each_bound_fails_with_probability_at_most_delta(rate):
    n, counts = 60, np.arange(61)
    chances = stats.binom.pmf(counts, n, rate)
    exact = np.array([binomial.error_bound(int(e), n, 0.1) for e in counts])
    general = np.array([binomial.mean_bound(e / n, n, 0.1) for e in counts])
    assert chances[general < rate].sum() <= chances[exact < rate].sum() <= 0.1
    assert (general <= counts / n + math.sqrt(math.log(10) / (2 * n)) + 1e-8).all()


def test_errors_are_counted_with_ties_and_a_threshold():
    x, y = torch.tensor([[0.9], [0.5], [0.5], [0.1], [0.2]]), torch.tensor([1, 1, 0, 0, 1])
    found = pathnet.certify_held_out(first_input(), x, y)
    assert (found.plain, found.baseline) == (0.6, 0.4)
    assert found.bound == pytest.approx(stats.beta.isf(0.05, 4, 2))
    assert pathnet.certify_held_out(first_input(), x, y, threshold=0.15).plain == 0.2


def test_several_classes():
    x, y = torch.tensor([[3.0, 1, 2], [1, 2, 2], [0, 1, 5], [4, 1, 0]]), torch.tensor([0, 1, 2, 1])
    assert pathnet.certify_held_out(first_input(3), x.numpy(), y.tolist()).plain == 0.5
    with pytest.raises(ValueError, match="threshold is for one output"):
        pathnet.certify_held_out(first_input(3), x, y, threshold=0)
    for labels in (y + 1, y - 1, y / 2):
        with pytest.raises(ValueError, match="whole numbers from 0 to 2"):
            pathnet.certify_held_out(first_input(3), x, labels)


def test_a_hook_that_changes_the_output_is_refused():
    layer = first_input()
    layer.register_forward_hook(lambda module, inputs, output: -output)
    for certify in (pathnet.certify_held_out, pathnet.certify_held_out_regressor):
        with pytest.raises(ValueError, match="hook"):
            certify(layer, torch.ones(5, 1), torch.ones(5))


def test_regression_covers_its_truncated_risk():
    risk = 1 - 2 * 0.5 / 3  # of min(u², ¼) / ¼, for u uniform on [0, 1]
    draws = [torch.rand(50, 1) for _ in range(200)]
    found = [
        pathnet.certify_held_out_regressor(first_input(), x, 0 * x, truncation=0.5) for x in draws
    ]
    assert sum(each.bound < risk / 4 for each in found) <= 10
    assert max(each.bound for each in found) < 0.25
    assert found[0].plain == pytest.approx(float(draws[0].square().mean()))


def test_a_certificate_names_its_loss_and_admits_to_a_guess():
    x = torch.rand(200, 1)
    weak = str(pathnet.certify_classifier(first_input(), x, x > 0.5))
    assert "(ramp loss; the plain error is 0.0000)" in weak
    assert "no better than a guess" in weak
    assert "guess" not in str(pathnet.certify_held_out(first_input(), x, x > 0.5))
    constant = pathnet.certify_held_out_regressor(first_input(), x, 0 * x)
    assert not constant.vacuous
    assert "no better than a guess" in str(constant)


@pytest.mark.parametrize("names", [["no", "yes"], ["a", "b", "c"]])
def test_the_classifier_needs_no_range(names):
    x = np.random.default_rng(0).normal(500, 100, (600, 3))
    labels = np.array(names, object)[x[:, : len(names)].argmax(1)]
    model = PathNormClassifier(1e-3, steps=50, random_state=0).fit(x[:300], labels[:300])
    found = model.certify_held_out(x[300:], labels[300:])
    assert found.plain == pytest.approx(1 - model.score(x[300:], labels[300:]))
    assert found.plain < found.bound < 0.2


def test_the_regressor_is_certified_in_its_own_units():
    x = np.random.default_rng(0).normal(500, 100, (600, 3))
    model = PathNormRegressor(1e-3, steps=50, random_state=0).fit(x[:300], x[:300, 0])
    found = model.certify_held_out(x[300:], x[300:, 0], truncation=50)
    assert found.plain == pytest.approx(np.mean((model.predict(x[300:]) - x[300:, 0]) ** 2))
    assert (found.trivial, found.beats_a_guess) == (2500, True)


@pytest.mark.parametrize(("dtype", "start"), [(torch.bfloat16, 2.0**11), (torch.float32, 2.0**27)])
def test_the_bound_holds_for_the_layer_in_its_own_dtype(dtype, start):
    """Each weight is exact, and the inputs round to multiples of 16."""
    x = start + 32 * torch.rand(500, 1, dtype=torch.float64)
    weights = torch.tensor([[1.0]]), torch.tensor([-start]), torch.tensor([[1.0]])
    layer, y = pathnet.TwoLayerReLU.from_weights(*weights).to(dtype), x[:, 0] - start
    output = layer(x.to(dtype))[:, 0].double()
    errors = ((output > 12) != (y > 12)).double().mean().item()
    assert pathnet.certify_held_out(layer, x, y > 12, threshold=12).plain == pytest.approx(errors)
    squares = (output - y).square().mean().item()
    assert pathnet.certify_held_out_regressor(layer, x, y).plain == pytest.approx(squares)
    assert errors > 0.1


@pytest.mark.parametrize("name", ["certify_classifier", "certify_regressor", "certified_radius"])
def test_bounds_in_exact_arithmetic_refuse_16_bits(name):
    data = (torch.rand(9, 2), torch.ones(9))[: 1 if name == "certified_radius" else 2]
    with pytest.raises(TypeError, match=f"{name} .*bfloat16"):
        getattr(pathnet, name)(pathnet.TwoLayerReLU(2, 3).bfloat16(), *data)
