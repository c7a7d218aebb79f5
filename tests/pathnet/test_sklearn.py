"""The scikit-learn estimators."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_wine
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils.estimator_checks import parametrize_with_checks

import pathnet
from pathnet.sklearn import PathNormClassifier, PathNormRegressor, table

BRIEF = {"steps": 10, "width": 16, "lr": 0.03, "random_state": 0}


def kinked(n=300, d=4, seed=0):
    x = np.random.default_rng(seed).uniform(-1, 1, (n, d))
    return x, np.abs(x[:, 0]) + 0.5 * x[:, 1]


@parametrize_with_checks([PathNormClassifier(**BRIEF), PathNormRegressor(**BRIEF)])
def test_scikit_learn_s_checks(estimator, check):
    check(estimator)


@pytest.mark.full
@parametrize_with_checks([PathNormClassifier(), PathNormRegressor()])
def test_scikit_learn_s_checks_at_the_defaults(estimator, check):
    check(estimator)


def test_the_defaults_fit_unscaled_data_and_find_its_features():
    units, centres = np.array([1e-6, 1e5, 1, 0]), np.array([0, 1e9, -3, 7])
    (x, y), (x_test, y_test) = kinked(), kinked(seed=1)
    model = PathNormRegressor(random_state=0).fit(x * units + centres, 1e4 * y + 1e7)
    assert model.score(x_test * units + centres, 1e4 * y_test + 1e7) > 0.99
    assert_allclose(model.feature_importances_, [2 / 3, 1 / 3, 0, 0], atol=0.15)
    assert model.feature_importances_[3] == 0
    assert model.width_ == model.layer_.width < 128
    assert model.path_norm_ == model.layer_.path_norm().item()
    raw = torch.from_numpy(x_test * units + centres)
    assert_allclose(model.layer_(raw)[:, 0], model.predict(raw.numpy()))


def test_labels_and_feature_names_survive_a_pickle():
    x, y = load_wine(return_X_y=True, as_frame=True)
    labels = y.map({0: "rosé", 1: "red", 2: "white"})
    model = pickle.loads(pickle.dumps(PathNormClassifier(**BRIEF).fit(x[::2], labels[::2])))
    assert model.score(x[1::2], labels[1::2]) > 0.9
    assert list(model.feature_names_in_) == list(x)
    assert_array_equal(model.classes_[model.predict_proba(x).argmax(1)], model.predict(x))
    with pytest.raises(ValueError, match="feature names"):
        model.predict(x[x.columns[::-1]])


def test_a_grid_search_over_a_pipeline():
    x, y = kinked()
    pipeline = make_pipeline(PolynomialFeatures(), PathNormRegressor(**BRIEF))
    search = GridSearchCV(pipeline, {"pathnormregressor__penalty": [10, 1e-3]}, cv=2).fit(x, y)
    assert search.best_params_ == {"pathnormregressor__penalty": 1e-3}
    assert search.best_score_ > 0.9


def test_sample_weights_give_the_weighted_mean():
    x, y = np.zeros((2, 1)), np.array([0, 1])
    model = PathNormClassifier(**BRIEF | {"steps": 50}).fit(x, y, sample_weight=[1, 3])
    assert_allclose(model.predict_proba(x[:1]), [[0.25, 0.75]], atol=0.02)


def test_the_order_of_the_rows_and_the_global_generator_do_not_matter():
    x, y = kinked()
    state = torch.get_rng_state()
    forward, backward = (PathNormRegressor(**BRIEF).fit(x[::s], y[::s]) for s in (1, -1))
    assert_array_equal(forward.predict(x), backward.predict(x))
    assert torch.equal(state, torch.get_rng_state())


def test_the_path_chooses_a_larger_penalty_for_noise():
    x, y = kinked(100, 20)
    noise = np.random.default_rng(1).normal(size=100)
    options = BRIEF | {"steps": 100, "penalty": [1e-3, 0, 1, 0.03]}
    clean, noisy = (PathNormRegressor(**options).fit(x, target) for target in (y, noise))
    assert noisy.penalty_ == 1 > clean.penalty_
    path = clean.path_
    assert path.penalty == [1, 0.03, 1e-3, 0]
    assert path.norm[0] < path.norm[1] < path.norm[3]
    assert clean.penalty_ == path.penalty[np.argmin(path.validation_loss)]
    assert list(path.plot().axes[0].lines[1].get_ydata()) == path.validation_loss
    with pytest.raises(ValueError, match="path is empty"):
        PathNormRegressor(0.1, **BRIEF).fit(x, y).path_.plot()


def test_every_class_is_held_out_in_proportion():
    y = np.repeat([0.0, 1, 2], [50, 10, 5])[:, None]
    mask = table.held_out(y, 0.2, np.random.default_rng(0))
    assert np.bincount(y[mask, 0].astype(int)).tolist() == [10, 2, 1]


def on_cube(model, low, high, output_centre=0.0, output_unit=1.0):
    """The model as a function of the cube, written out by hand."""
    rows, biases, columns, offsets = model.layer_.parameters()
    centre, unit = torch.tensor((high + low) / 2), torch.tensor((high - low) / 2)
    weights = rows * unit, biases + rows @ centre, columns / output_unit
    return pathnet.TwoLayerReLU.from_weights(*weights, (offsets - output_centre) / output_unit)


def test_an_output_scale_on_the_fitted_layer_is_honoured():
    x, y = kinked()
    model = PathNormRegressor(0.03, **BRIEF).fit(x, y)
    ranges = {"input_range": (-1, 1), "target_range": (-1, 2)}

    def results():
        bounds = model.certify(x, y, **ranges), model.certify_held_out(x, y, truncation=1)
        return [*model.predict(x), *(certificate.bound for certificate in bounds)]

    before = results()
    model.layer_.output_weight.mul_(4)
    model.layer_.output_scale = 0.25
    assert_allclose(results(), before)


def test_certificates_are_those_of_the_stated_range():
    cube, y = kinked(2000)
    low, high = np.array([0, -50, 3, 1e3]), np.array([1, 10, 4, 2e3])
    x = (high + low) / 2 + cube * (high - low) / 2

    model = PathNormRegressor(0.03, **BRIEF).fit(x, 10 * y)
    found = model.certify(x, 10 * y, input_range=(low, high), target_range=(-5, 15))
    expected = pathnet.certify_regressor(on_cube(model, low, high, 5, 10), cube, y - 0.5)
    assert found.bound == pytest.approx(100 * expected.bound)
    assert found.empirical == pytest.approx(np.mean((model.predict(x) - 10 * y) ** 2))
    assert (found.trivial, found.vacuous) == (400, expected.vacuous)

    labels = np.where(cube[:, 1] > 0, "up", "down")
    model = PathNormClassifier(0.03, **BRIEF).fit(x, labels)
    found = model.certify(x, labels, input_range=(low, high), delta=0.1)
    layer, signs = on_cube(model, low, high), np.sign(cube[:, 1])
    expected = pathnet.certify_classifier(layer, cube, signs, threshold=0, delta=0.1)
    assert found.bound == pytest.approx(expected.bound)
    assert 1 - model.score(x, labels) < found.bound < 1


def test_a_certificate_is_refused_where_it_would_not_hold():
    x, y = kinked()
    with pytest.raises(NotFittedError):
        PathNormClassifier().certify(x, y > 0.5, input_range=(-1, 1))
    model = PathNormClassifier(0.1, **BRIEF).fit(x, y > 0.5)
    with pytest.raises(ValueError, match="outside input_range"):
        model.certify(x, y > 0.5, input_range=(0, 1))
    for ends in [(1, -1), (-math.inf, 1), ([-1, -1], 1), (-1, math.nan)]:
        with pytest.raises(ValueError, match="input_range is"):
            model.certify(x, y > 0.5, input_range=ends)
    with pytest.raises(ValueError, match="label 7"):
        model.certify(x, np.full(len(x), 7), input_range=(-1, 1))
    with pytest.raises(ValueError, match="two classes"):
        model.fit(x, np.arange(len(x)) % 3).certify(x, y > 0.5, input_range=(-1, 1))
    several = PathNormRegressor(0.1, **BRIEF).fit(x, x[:, :2])
    with pytest.raises(ValueError, match="one output"):
        several.certify(x, y, input_range=(-1, 1), target_range=(-1, 2))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("penalty", value) for value in ("cv", -1, [], math.nan, [0.1, None])),
        ("width", 0),
        ("steps", 0),
        ("batch_size", 0),
        ("lr", -1),
        ("validation_fraction", 1),
    ],
)
def test_a_bad_parameter_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        PathNormRegressor(**{name: value}).fit(*kinked())


def test_a_bad_device_or_class_weight_is_named():
    x, y = kinked()
    with pytest.raises(RuntimeError, match="device is 'gpu'"):
        PathNormRegressor(device="gpu").fit(x, y)
    with pytest.raises(ValueError, match="class_weight is"):
        PathNormClassifier(class_weight={True: -1}).fit(x, y > y.mean())


def test_a_failed_fit_leaves_the_fitted_model_as_it_was():
    x, y = kinked()
    frame = pd.DataFrame(x, columns=list("abcd"))
    model = PathNormClassifier(0.01, **BRIEF).fit(frame, y > 0.5)
    before = model.predict_proba(frame)
    with pytest.raises(ValueError, match="one class"):
        model.fit(x[:, :2], np.zeros(len(x)))
    assert_array_equal(model.predict_proba(frame), before)


@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_a_plateau_does_not_end_in_a_constant_model():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(3000, 10))
    y = x[:, :3].sum(1) + 0.3 * generator.normal(size=3000)
    x[:3, :3] = -999
    assert PathNormRegressor(random_state=0).fit(x[:1000], y[:1000]).score(x[1000:], y[1000:]) > 0.6
    for rows, labels in [
        (np.array([[0, 0], [0, 1], [1, 0], [1, 1]] * 4), [0, 1, 1, 0] * 4),
        (x[3:33], range(30)),
    ]:
        assert (
            PathNormClassifier(random_state=0).fit(rows, list(labels)).score(rows, list(labels))
            == 1
        )


def test_class_weights_are_sample_weights():
    x, y = load_wine(return_X_y=True)

    def fitted(weights=None, **options):
        return (
            PathNormClassifier(0.01, steps=5, random_state=0, **options)
            .fit(x, y, weights)
            .predict_proba(x)
        )

    assert_allclose(fitted(class_weight={0: 4.0}), fitted(np.where(y == 0, 4.0, 1.0)))
    assert_allclose(fitted(class_weight="balanced"), fitted(1 / np.bincount(y)[y]))


def test_the_plots_read_rightly():
    x = np.random.default_rng(0).normal(size=(400, 2)) * [1000, 0.001]
    model = PathNormRegressor([0.1, 0.01, 1e-3, 0], random_state=0).fit(
        x, 5e-3 * x[:, 0] + 1e3 * x[:, 1]
    )
    ticks = [label.get_text() for label in model.path_.plot().axes[0].get_xticklabels()]
    assert ticks == ["0.1", "0.01", "0.001", "0"][: len(model.path_.penalty)]
    bars = pathnet.plot_masses(model.layer_, ["large", "small"]).axes[1]
    assert [label.get_text() for label in bars.get_yticklabels()] == ["large", "small"]
