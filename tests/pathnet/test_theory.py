"""Certificates and Fourier targets."""

import math

import numpy as np
import pytest
import torch
from torch.profiler import profile
from torch.testing import assert_close

import pathnet
from pathnet import TwoLayerReLU


def network(*weights):
    return TwoLayerReLU.from_weights(*(torch.tensor(w, dtype=torch.float64) for w in weights))


def cube(n, d):
    return 2 * torch.rand(n, d) - 1


def test_the_terms_by_hand():
    assert pathnet.rademacher_bound(3, 800, 4, 2) == pytest.approx(0.3 * math.log(20) ** 0.5)
    assert pathnet.rademacher_bound(1, 800, 4, 0.1) == pathnet.rademacher_bound(1, 800, 4)
    assert pathnet.truncation_level(1000, sigma=0.5, tau0=1) == pytest.approx(5.453878)
    assert pathnet.truncation_level(1000, tau0=1) == 3
    assert pathnet.paper_gap(9, 10_000, 50) == pytest.approx(2.42788 + 0.16773, abs=1e-4)


def test_a_regression_certificate_by_hand():
    # f(x) = 2 relu(x + 0.5) − 0.25 has norm 3.25, so ℓ = 4. The errors are 0.25 and 7.25.
    layer = network([[1.0]], [0.5], [[2.0]], [-0.25])
    x, y = torch.tensor([[-1.0], [1]]).repeat(5000, 1), torch.tensor([0.0, 10]).repeat(5000)
    certificate = pathnet.certify_regressor(layer, x, y, truncation=3, delta=0.1)
    assert certificate.empirical == pathnet.truncated_risk(layer, x, y, 3) == (0.0625 + 9) / 2
    assert certificate.complexity == pytest.approx(48 * math.sqrt(2 * math.log(8) / 1e4))
    assert certificate.confidence == pytest.approx(9 * math.sqrt(math.log(526.37890) / 2e4))
    assert not certificate.vacuous
    assert pathnet.certify_regressor(layer, x[:10], y[:10]).vacuous


@pytest.mark.parametrize(("negative", "threshold"), [(0, None), (-1, None), (0, -0.2)])
def test_a_classification_certificate_matches_numpy(negative, threshold, monkeypatch):
    monkeypatch.setattr(pathnet.theory.exact, "CHUNK_ELEMENTS", 50_000)
    layer, x = network([[1, 0.2], [-1, 0]], [0.1, 0], [[1, -0.8]], [0.3]), 2 * cube(20_000, 2)
    y = torch.where(x[:, 0] > 0.1, 1, negative)
    found = pathnet.certify_classifier(layer, x.numpy(), y, threshold=threshold, input_bound=2)

    u, v = x.double().numpy().T
    cut = (1 + negative) / 2 if threshold is None else threshold
    f = np.maximum(u + 0.2 * v + 0.1, 0) - 0.8 * np.maximum(-u, 0) + 0.3 - cut
    margins = np.where(y == 1, f, -f) / (1.3 + 0.8 + abs(0.3 - cut))
    expected = min(
        np.clip(1 - level * margins, 0, 1).mean()
        + 4 * level * math.sqrt(2 * math.log(12) / 20_000)
        + math.sqrt(math.log(math.pi**2 / 6 * level**2 / 0.05) / 40_000)
        for level in range(1, 500)
    )
    assert found.bound == pytest.approx(expected, abs=1e-12)
    assert found.baseline == pytest.approx(0.475, abs=0.01)
    assert f"beats larger class  {'yes' if expected < found.baseline else 'no'}" in str(found)


def test_a_tie_is_an_error():
    layer, y = TwoLayerReLU(2, 3, init_scale=0.0), torch.tensor([1, -1] * 50)
    certificate = pathnet.certify_classifier(layer, cube(100, 2), y)
    assert (certificate.empirical, certificate.vacuous) == (1, True)


def test_a_monte_carlo_rademacher_estimate_stays_under_the_bound():
    """The supremum over norm-1 networks is attained by one neuron, so search many neurons."""
    n, d = 200, 3
    x = torch.cat([cube(n, d).sign(), torch.ones(n, 1)], 1)
    neurons = torch.cat([torch.randn(5000, d + 1) ** 3, torch.eye(d + 1), -torch.eye(d + 1)])
    activations = (x @ (neurons / neurons.abs().sum(1, keepdim=True)).T).relu()
    estimate = (cube(500, n).sign() @ activations / n).abs().amax(1).mean()
    bound = pathnet.rademacher_bound(1, n, d)
    assert 0.25 * bound < estimate < bound


@pytest.mark.parametrize("flipped", [0.0, 0.2, 0.5])
def test_coverage_over_many_draws(flipped):
    """Each draw picks the best of many networks on its own data. 0.5 makes the labels random."""

    def draw(n):
        x = cube(n, 20).sign()
        return x, x[:, 0] * torch.where(torch.rand(n) < flipped, -1, 1)

    x_fresh, y_fresh = draw(50_000)
    for _ in range(40):
        x, y = draw(3000)
        row = torch.eye(20)[(y @ x).argmax()]
        layer = TwoLayerReLU.from_weights(
            torch.stack([row, -row]), None, torch.tensor([[0.5, -0.5]])
        )
        error = (layer(x_fresh)[:, 0] * y_fresh <= 0).float().mean()
        certificate = pathnet.certify_classifier(layer, x, y)
        assert error <= certificate.bound < flipped + 0.3
        risk = pathnet.truncated_risk(layer, x_fresh, y_fresh)
        assert risk <= pathnet.certify_regressor(layer, x, y).bound < 4


def test_memorised_random_labels_get_no_certificate():
    x, y = cube(100, 30), cube(100, 1).sign()
    layer = pathnet.fit(TwoLayerReLU(30, 200), x, y, penalty=1e-4, steps=500, progress=False).layer
    assert (layer(x) * y > 0).all()
    assert pathnet.certify_classifier(layer, x, y).vacuous


def test_memory_stays_bounded():
    x, y = cube(20_000, 4), torch.ones(20_000)
    with profile(profile_memory=True) as profiler:
        pathnet.certify_classifier(TwoLayerReLU(4, 2000), x, y)
    assert (
        max(e.self_cpu_memory_usage for e in profiler.events())
        <= 8 * pathnet.theory.exact.CHUNK_ELEMENTS
    )


@pytest.mark.parametrize("certify", [pathnet.certify_classifier, pathnet.certify_regressor])
def test_refusals(certify):
    layer, x, y = TwoLayerReLU(2, 3), cube(9, 2), torch.ones(9)
    broken = network([[math.nan, 0]], [0.0], [[1.0]])
    for arguments, options, message in [
        ((layer, x.index_fill(0, torch.tensor(4), -1.5), y), {}, r"x\[4, 0\] is -1.5, beyond"),
        ((layer, x.index_fill(0, torch.tensor(4), math.nan), y), {}, "x has NaN or inf in row 4"),
        ((layer, x, y * math.inf), {}, "y has NaN"),
        ((layer, x, y[:5]), {}, "y has shape"),
        ((layer, x[:, :1], y), {}, "x has shape"),
        ((broken, x, y), {}, "hidden_weight has NaN"),
        ((TwoLayerReLU(2, 3, 2), x, y), {}, "one output"),
        ((layer, x, y), {"delta": 1.0}, "delta is 1"),
        ((layer, x, y), {"input_bound": math.inf}, "input_bound is inf"),
    ]:
        with pytest.raises(ValueError, match=message):
            certify(*arguments, **options)


@pytest.mark.parametrize("negative", [0, -1])
@pytest.mark.slow
def test_fit_for_certificate_certifies_an_easy_task(negative):
    x = cube(20_000, 6).sign()
    y = torch.where(x[:, 2] > 0, 1, negative)
    result = pathnet.fit_for_certificate(x, y, seed=0, steps=600, progress=False)
    # One neuron and the threshold give the margin 1/3, and so about 0.12.
    assert pathnet.certify_classifier(result.layer, x, y).bound < 0.15
    assert ((result.layer(x)[:, 0] > (1 + negative) / 2) == (y == 1)).all()
    with pytest.raises(ValueError, match="beyond input_bound"):
        pathnet.fit_for_certificate(2 * x, y)


TARGET = pathnet.FourierTarget(
    torch.tensor([[3.0, -4.0], [0.5, 1.0], [0, 0]], dtype=torch.float64),
    [0.1, -0.7, 0.2],
    [0.9, -2.0, 1.0],
)


def test_a_fourier_targets_values():
    expected = 0.1 * math.cos(3.4) - 0.7 * math.cos(-2.0) + 0.2 * math.cos(1.0)
    assert TARGET(torch.tensor([0.5, -0.25])).item() == pytest.approx(expected)
    assert TARGET.spectral_norm == pytest.approx(0.1 * 49 + 0.7 * 2.25)
    with pytest.raises(ValueError, match="shapes are"):
        pathnet.FourierTarget([[1.0]], [1.0, 2.0], [0.0])


@torch.no_grad()
def test_sampled_networks_converge_as_one_over_m():
    """With the wrong sign before the phase, the error would stop falling."""
    x, gamma, errors = cube(100, 2).double(), TARGET.spectral_norm, []
    for width in (100, 10_000):
        layers = [TARGET.to_network(width) for _ in range(40)]
        errors.append(np.mean([(layer(x) - TARGET(x)).square().mean() for layer in layers]))
        assert errors[-1] <= 4 * gamma**2 / width
        weights = (
            layers[0].hidden_weight[:-3],
            layers[0].hidden_bias[:-3],
            layers[0].output_weight[:, :-3],
        )
        assert layers[0].width == width + 3
        assert pathnet.functional.path_norm(*weights) <= 4 * gamma
    assert 50 < errors[0] / errors[1] < 200


def test_a_constant_target_and_a_seeded_draw():
    constant, x = pathnet.FourierTarget([[0, 0]], [2], [1]), cube(5, 2)
    assert_close(constant.to_network(4)(x), torch.full((5, 1), 2 * math.cos(1)))
    first, second = (TARGET.to_network(9, torch.Generator().manual_seed(3)) for _ in "ab")
    assert_close(first.weights, second.weights, rtol=0, atol=0)
