"""A regressor and a classifier with scikit-learn's interface."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from pathnet.analysis.masses import feature_masses
from pathnet.dispatch import checks
from pathnet.layer import TwoLayerReLU
from pathnet.sklearn import table
from pathnet.sklearn.path import PenaltyPath, Trainer, default_penalties
from pathnet.sklearn.table import Array, Rows, Scaling
from pathnet.theory import exact
from pathnet.theory.certificates import certify_classifier, certify_regressor
from pathnet.theory.held_out import certify_held_out, certify_held_out_regressor
from pathnet.theory.statement import Certificate
from pathnet.training.data.batches import Samples

Range = tuple[ArrayLike, ArrayLike]

FLOATS = (np.float64, np.float32)
"""A table of either dtype is read without a copy."""

LEAST_HELD_OUT = 4
"""Fewer rows cannot choose a penalty."""


class _PathNormEstimator(BaseEstimator):
    def __init__(
        self,
        penalty: str | float | ArrayLike = "auto",
        *,
        width: int = 128,
        steps: int | None = None,
        batch_size: int = 200,
        lr: float = 5e-3,
        validation_fraction: float = 0.2,
        random_state: int | np.random.RandomState | None = None,
        device: str = "cpu",
    ) -> None:
        self.penalty = penalty
        self.width = width
        self.steps = steps
        self.batch_size = batch_size
        self.lr = lr
        self.validation_fraction = validation_fraction
        self.random_state = random_state
        self.device = device

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Restore the attributes after a failed fit, since `validate_data` sets some early."""
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__ = before
            raise

    def _penalties(self, n: int, in_features: int) -> list[float]:
        if isinstance(self.penalty, str) and self.penalty == "auto":
            return default_penalties(n, in_features)
        given = np.atleast_1d(np.asarray(self.penalty, dtype=object))
        if not len(given) or not all(
            isinstance(p, Real) and 0 <= float(p) < math.inf for p in given
        ):
            raise ValueError(
                f'penalty is {self.penalty!r}; it must be "auto", or one or more finite numbers '
                "that are not negative"
            )
        return sorted(map(float, given), reverse=True)

    def _trainer(self, loss: str, outputs: int, n: int) -> Trainer:
        checks.check_count("width", self.width)
        checks.check_count("batch_size", self.batch_size)
        if self.steps is not None:
            checks.check_count("steps", self.steps)
        checks.check_number("validation_fraction", self.validation_fraction)
        if not 0 < self.validation_fraction < 1:
            raise ValueError(
                f"validation_fraction is {self.validation_fraction}; it must be between 0 and 1"
            )
        try:
            torch.empty(0, device=self.device)
        except (RuntimeError, AssertionError, TypeError) as error:
            reason = str(error).partition("\n")[0]
            raise RuntimeError(
                f'device is {self.device!r}, which is not usable here; pass "cpu" or a GPU that '
                f"PyTorch finds ({reason})"
            ) from None
        steps = max(200, round(2 * math.sqrt(n))) if self.steps is None else self.steps
        generator = np.random.default_rng(check_random_state(self.random_state).randint(2**31))
        return Trainer(loss, outputs, self.width, steps, self.batch_size, self.lr, generator)

    def _fit(self, x: Array, y: Array, sample_weight: Any, loss: str, outputs: int) -> None:
        weight = _check_sample_weight(sample_weight, x, dtype=np.float64, ensure_non_negative=True)
        if not weight.any():
            raise ValueError("sample_weight is zero everywhere; give some rows a positive weight")
        rows, weight = table.canonical_rows(x, y, weight)
        penalties = self._penalties(len(rows), x.shape[1])
        trainer = self._trainer(loss, outputs, len(rows))
        inputs, targets = Scaling.standard(Rows(x, rows), weight), Scaling.identity(outputs)
        if loss == "squared":
            targets = Scaling.standard(Rows(y, rows), weight)
        y = targets.apply(y[rows]) if loss == "squared" else y[rows]
        columns = inputs.as_float32(Rows(x, rows)), *map(torch.from_numpy, (y, weight))
        samples = Samples._make(column.to(self.device, torch.float32) for column in columns)
        if loss == "cross_entropy":
            samples = samples._replace(target=samples.target[:, 0].long())

        mask, found = table.held_out(y, self.validation_fraction, trainer.generator), PenaltyPath()
        if loss != "squared":  # a class that training never sees says nothing about the penalty
            mask &= np.isin(y[:, 0], y[~mask, 0])
        if len(penalties) > 1 and mask.sum() >= LEAST_HELD_OUT and not mask.all():
            parts = (torch.tensor(np.flatnonzero(m), device=self.device) for m in (~mask, mask))
            found = trainer.follow(penalties, *map(samples.take, parts))
        penalty = penalties[found.best if found.penalty else len(penalties) * 3 // 4]
        layer = trainer.final_layer(samples, penalty)

        self.layer_ = table.in_raw_units(layer, inputs, targets)
        self.layer_.feature_units = inputs.unit.tolist()
        self.penalty_, self.path_, self.width_ = penalty, found, layer.width
        self.path_norm_ = self.layer_.path_norm().item()
        masses = feature_masses(layer).numpy() * (inputs.unit > 0)
        self.feature_importances_ = masses / (masses.sum() or 1)

    def _outputs(self, X: ArrayLike) -> Array:
        check_is_fitted(self, "layer_")
        x = validate_data(self, X, dtype=FLOATS, reset=False)
        return torch.cat(
            [y for _, y in exact.outputs(exact.weights(self.layer_, "predict", x), x)]
        ).numpy()

    def _on_cube(
        self, x: Array, input_range: Range, targets: Scaling
    ) -> tuple[TwoLayerReLU, Array]:
        """Return the fitted function and x, with the stated range mapped onto [−1, 1]."""
        low, high = _ends("input_range", input_range, x.shape[1])
        if (beyond := np.argwhere((x < low) | (x > high))).size:
            row, column = beyond[0]
            raise ValueError(
                f"X[{row}, {column}] is {x[row, column]}, outside input_range, {low[column]} to "
                f"{high[column]}; state a range that holds for every possible input"
            )
        inputs = Scaling.onto_cube(low, high)
        layer = table.in_raw_units(self.layer_, inputs.inverse(), targets.inverse())
        return layer, inputs.apply(x).clip(-1, 1)


def _ends(name: str, ends: Range, columns: int) -> tuple[Array, Array]:
    """Return a checked range's low and high ends, with one of each for each column."""
    message = (
        f"{name} is {ends!r}; it must be finite (low, high) with low < high, each a number or an "
        f"array of {columns}"
    )
    try:
        low, high = (np.asarray(end, np.float64) for end in ends)
    except (TypeError, ValueError) as error:
        raise type(error)(message) from None
    fits = {low.shape, high.shape} <= {(), (columns,)}
    if not (fits and np.isfinite(high - low).all() and (low < high).all()):
        raise ValueError(message)
    return np.broadcast_to(low, columns), np.broadcast_to(high, columns)


class PathNormRegressor(RegressorMixin, _PathNormEstimator):
    """A two-layer ReLU regressor with a path-norm penalty, for unscaled data.

    Training minimises the squared error of the standardised targets.

    Args:
        penalty: the multiplier of the path norm of the network on standardised features. Give
            one number; or several, or "auto", to choose among them on held-out rows.
        width: the largest number of neurons. Those that die are dropped.
        steps: the number of Adam steps for each penalty. The last run takes eight times as many.
            The default is 2 √n, and at least 200.
        batch_size: the number of rows in each step.
        lr: Adam's learning rate.
        validation_fraction: the fraction of rows held out to choose the penalty. The last run
            trains on all rows.
        random_state: a seed or a `RandomState`, which fixes the result.
        device: where training runs. The fitted layer is on the CPU.

    Attributes:
        layer_: a float64 `TwoLayerReLU` of the raw features.
        path_norm_: that layer's path norm.
        width_: that layer's number of neurons.
        penalty_: the chosen penalty.
        path_: the `PenaltyPath` that led to it.
        feature_importances_: (features,), the standardised features' masses, which sum to 1.

    >>> X = np.random.default_rng(0).uniform(0, 100, (200, 3))
    >>> PathNormRegressor().fit(X, abs(X[:, 0] - X[:, 1])).predict(X[:5]).shape
    (5,)
    """

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> "PathNormRegressor":
        """Choose the penalty, and train the network.

        Args:
            X: the inputs, (n, features).
            y: the targets, (n,) or (n, outputs).
            sample_weight: (n,) weights of the rows, none negative. The default is equal weights.

        Returns:
            This estimator.

        Raises:
            ValueError: if a parameter is out of range, or the data are not finite or of the wrong
                shape. The estimator then stays as it was.

        >>> X = np.random.default_rng(0).random((100, 2))
        >>> model = PathNormRegressor(0.01, steps=20).fit(X, X[:, 0])
        """
        with self._all_or_nothing():
            x, y = validate_data(self, X, y, dtype=FLOATS, multi_output=True, y_numeric=True)
            targets = np.asarray(y, np.float64).reshape(len(x), -1)
            self._fit(x, targets, sample_weight, "squared", targets.shape[1])
        return self

    def predict(self, X: ArrayLike) -> Array:
        """Predict the targets.

        Args:
            X: the inputs, (n, features).

        Returns:
            (n,) predictions for one output, and (n, outputs) for several.

        Raises:
            NotFittedError: before `fit`.
            ValueError: if X is not finite, or has other features than in `fit`.

        >>> X = np.random.default_rng(0).random((100, 2))
        >>> model = PathNormRegressor(0.01, steps=20).fit(X, X[:, 0])
        >>> model.predict(X[:5]).shape
        (5,)
        """
        outputs = self._outputs(X)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def certify(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        input_range: Range,
        target_range: tuple[float, float],
        delta: float = 0.05,
    ) -> Certificate:
        """Bound the mean squared error on new data, from the path norm, for one output.

        The squared error is truncated at (high − low)² of `target_range`.

        Args:
            X: (n, features) inputs, drawn independently, such as the training data.
            y: their (n,) targets.
            input_range: (low, high), as numbers or one for each feature. It must hold for every
                possible input, and be known without looking at the data.
            target_range: (low, high) of the targets, also known without looking at the data.
            delta: the probability, over the draw of the rows, that the bound is wrong.

        Returns:
            A `Certificate` in the target's units, whose `bound` holds with probability 1 − delta.

        Raises:
            NotFittedError: before `fit`.
            ValueError: if a range is empty or the data leave it, or there are several outputs.

        >>> X = np.random.default_rng(0).random((100, 2))
        >>> model = PathNormRegressor(0.01, steps=20).fit(X, X[:, 0])
        >>> certificate = model.certify(X, X[:, 0], input_range=(0, 1), target_range=(0, 1))
        """
        check_is_fitted(self, "layer_")
        x, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True, reset=False)
        targets = Scaling.onto_cube(*_ends("target_range", target_range, 1))
        layer, x = self._on_cube(x, input_range, targets)
        scaled = certify_regressor(layer, x, targets.apply(np.asarray(y)), delta=delta)
        unit = float(targets.unit[0])
        terms = "empirical", "complexity", "confidence", "trivial", "plain", "constant_risk"
        return dataclasses.replace(
            scaled,
            risk=f"squared error truncated at {2 * unit:g}²",
            **{name: getattr(scaled, name) * unit**2 for name in terms},
        )

    def certify_held_out(
        self, X: ArrayLike, y: ArrayLike, *, truncation: float, delta: float = 0.05
    ) -> Certificate:
        """Bound the mean of min(error², truncation²) on new data, from rows that `fit` never saw.

        Args:
            X: (n, features) inputs, drawn independently.
            y: their (n,) targets.
            truncation: in the target's units. It must be chosen without looking at these rows.
            delta: the probability, over the draw of the rows, that the bound is wrong.

        Returns:
            A `Certificate`, whose `bound` holds with probability 1 − delta.

        Raises:
            NotFittedError: before `fit`.
            ValueError: if `truncation` or `delta` is out of range, or there are several outputs.

        >>> X = np.random.default_rng(0).random((100, 2))
        >>> model = PathNormRegressor(0.01, steps=20).fit(X[:50], X[:50, 0])
        >>> certificate = model.certify_held_out(X[50:], X[50:, 0], truncation=1.0)
        """
        check_is_fitted(self, "layer_")
        x, y = validate_data(self, X, y, dtype=FLOATS, y_numeric=True, reset=False)
        return certify_held_out_regressor(self.layer_, x, y, truncation=truncation, delta=delta)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class PathNormClassifier(ClassifierMixin, _PathNormEstimator):
    """A two-layer ReLU classifier with a path-norm penalty, for unscaled data.

    Args:
        penalty: the multiplier of the path norm of the network on standardised features. Give
            one number; or several, or "auto", to choose among them on held-out rows.
        width: the largest number of neurons. Those that die are dropped.
        steps: the number of Adam steps for each penalty. The last run takes eight times as many.
            The default is 2 √n, and at least 200.
        batch_size: the number of rows in each step.
        lr: Adam's learning rate.
        validation_fraction: the fraction of rows held out to choose the penalty. The last run
            trains on all rows.
        random_state: a seed or a `RandomState`, which fixes the result.
        device: where training runs. The fitted layer is on the CPU.
        class_weight: None, "balanced", or a dict of each label's weight. It multiplies
            `sample_weight`.

    Attributes:
        layer_: a float64 `TwoLayerReLU` of the raw features.
        path_norm_: that layer's path norm.
        width_: that layer's number of neurons.
        penalty_: the chosen penalty.
        path_: the `PenaltyPath` that led to it.
        feature_importances_: (features,), the standardised features' masses, which sum to 1.
        classes_: the sorted labels.

    >>> X = np.random.default_rng(0).uniform(0, 100, (200, 3))
    >>> labels = np.where(X[:, 0] > 50, "high", "low")
    >>> PathNormClassifier().fit(X, labels).predict([[90, 0, 0]]).tolist()
    ['high']
    """

    class_weight: str | dict[Any, float] | None = None  # for estimators pickled without it

    def __init__(
        self,
        penalty: str | float | ArrayLike = "auto",
        *,
        width: int = 128,
        steps: int | None = None,
        batch_size: int = 200,
        lr: float = 5e-3,
        validation_fraction: float = 0.2,
        random_state: int | np.random.RandomState | None = None,
        device: str = "cpu",
        class_weight: str | dict[Any, float] | None = None,
    ) -> None:
        super().__init__(
            penalty,
            width=width,
            steps=steps,
            batch_size=batch_size,
            lr=lr,
            validation_fraction=validation_fraction,
            random_state=random_state,
            device=device,
        )
        self.class_weight = class_weight

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> "PathNormClassifier":
        """Choose the penalty, and train the network.

        Args:
            X: the inputs, (n, features).
            y: (n,) labels of any type.
            sample_weight: (n,) weights of the rows, none negative. The default is equal weights.

        Returns:
            This estimator.

        Raises:
            ValueError: if a parameter is out of range, or the data are not finite or of the wrong
                shape, or y has only one class. The estimator then stays as it was.

        >>> X = np.random.default_rng(0).random((100, 2))
        >>> y = X[:, 0] > 0.5
        >>> model = PathNormClassifier(0.01, steps=20).fit(X, y)
        """
        with self._all_or_nothing():
            x, y = validate_data(self, X, y, dtype=FLOATS)
            check_classification_targets(y)
            classes, indices = np.unique(y, return_inverse=True)
            if len(classes) == 1:
                raise ValueError(f"y has only one class, {classes[0]}; it needs two or more")
            loss, outputs = "cross_entropy", len(classes)
            if len(classes) == 2:
                loss, outputs = "logistic", 1
            weight = _check_sample_weight(
                sample_weight, x, dtype=np.float64, ensure_non_negative=True
            )
            if self.class_weight == "balanced":
                weight = weight / np.bincount(indices, weight).clip(1e-300)[indices]
            elif self.class_weight is not None:
                factors = compute_class_weight(self.class_weight, classes=classes, y=y)
                weight = weight * factors[indices]
                if (weight < 0).any():
                    raise ValueError(
                        f"class_weight is {self.class_weight!r}; expected weights of 0 or more"
                    )
            self._fit(x, indices[:, None].astype(np.float64), weight, loss, outputs)
        self.classes_ = classes
        return self

    def decision_function(self, X: ArrayLike) -> Array:
        """Return the network's raw outputs.

        Args:
            X: the inputs, (n, features).

        Returns:
            The (n,) log-odds of `classes_[1]` for two classes, and (n, classes) logits for more.

        Raises:
            NotFittedError: before `fit`.
            ValueError: if X is not finite, or has other features than in `fit`.

        >>> X = np.random.default_rng(0).random((100, 2))
        >>> y = X[:, 0] > 0.5
        >>> model = PathNormClassifier(0.01, steps=20).fit(X, y)
        >>> model.decision_function(X[:5]).shape
        (5,)
        """
        outputs = self._outputs(X)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def _logits(self, X: ArrayLike) -> torch.Tensor:
        outputs = torch.from_numpy(self._outputs(X))
        return torch.nn.functional.pad(outputs, (len(self.classes_) - outputs.shape[1], 0))

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Predict the most likely label of each row.

        Args:
            X: the inputs, (n, features).

        Returns:
            (n,) labels, from `classes_`.

        Raises:
            NotFittedError: before `fit`.
            ValueError: if X is not finite, or has other features than in `fit`.

        >>> X = np.random.default_rng(0).random((100, 2))
        >>> y = X[:, 0] > 0.5
        >>> model = PathNormClassifier(0.01, steps=20).fit(X, y)
        >>> model.predict(X[:5]).shape
        (5,)
        """
        indices = self._logits(X).argmax(1).numpy()
        return self.classes_[indices]

    def predict_proba(self, X: ArrayLike) -> Array:
        """Predict the probability of each class.

        Args:
            X: the inputs, (n, features).

        Returns:
            (n, classes) probabilities, in the order of `classes_`.

        Raises:
            NotFittedError: before `fit`.
            ValueError: if X is not finite, or has other features than in `fit`.

        >>> X = np.random.default_rng(0).random((100, 2))
        >>> y = X[:, 0] > 0.5
        >>> model = PathNormClassifier(0.01, steps=20).fit(X, y)
        >>> model.predict_proba(X[:5]).shape
        (5, 2)
        """
        return self._logits(X).softmax(1).numpy()

    def predict_log_proba(self, X: ArrayLike) -> Array:
        """Predict the logarithm of each class's probability.

        Args:
            X: the inputs, (n, features).

        Returns:
            (n, classes) logarithms, in the order of `classes_`.

        Raises:
            NotFittedError: before `fit`.
            ValueError: if X is not finite, or has other features than in `fit`.

        >>> X = np.random.default_rng(0).random((100, 2))
        >>> y = X[:, 0] > 0.5
        >>> model = PathNormClassifier(0.01, steps=20).fit(X, y)
        >>> model.predict_log_proba(X[:5]).shape
        (5, 2)
        """
        return self._logits(X).log_softmax(1).numpy()

    def certify(
        self, X: ArrayLike, y: ArrayLike, *, input_range: Range, delta: float = 0.05
    ) -> Certificate:
        """Bound the error rate on new data, from the path norm, for two classes.

        Args:
            X: (n, features) inputs, drawn independently, such as the training data.
            y: their (n,) labels.
            input_range: (low, high), as numbers or one for each feature. It must hold for every
                possible input, and be known without looking at the data.
            delta: the probability, over the draw of the rows, that the bound is wrong.

        Returns:
            A `Certificate`, whose `bound` holds with probability 1 − delta.

        Raises:
            NotFittedError: before `fit`.
            ValueError: if the range is empty or X leaves it, a label is not in `classes_`, or there
                are more than two classes.

        >>> X = np.random.default_rng(0).random((100, 2))
        >>> y = X[:, 0] > 0.5
        >>> model = PathNormClassifier(0.01, steps=20).fit(X, y)
        >>> certificate = model.certify(X, y, input_range=(0, 1))
        """
        check_is_fitted(self, "layer_")
        if len(self.classes_) != 2:
            raise ValueError(
                f"the bound is for two classes, and there are {len(self.classes_)}; "
                "use certify_held_out"
            )
        x, indices = self._indexed(X, y, np.float64)
        layer, x = self._on_cube(x, input_range, Scaling.identity(1))
        return certify_classifier(layer, x, indices, threshold=0.0, delta=delta)

    def certify_held_out(self, X: ArrayLike, y: ArrayLike, *, delta: float = 0.05) -> Certificate:
        """Bound the error rate on new data, from rows that `fit` never saw.

        Args:
            X: (n, features) inputs, drawn independently.
            y: their (n,) labels.
            delta: the probability, over the draw of the rows, that the bound is wrong.

        Returns:
            A `Certificate`, whose `bound` holds with probability 1 − delta.

        Raises:
            NotFittedError: before `fit`.
            ValueError: if a label is not in `classes_`, or `delta` is not between 0 and 1.

        >>> X = np.random.default_rng(0).random((100, 2))
        >>> y = X[:, 0] > 0.5
        >>> model = PathNormClassifier(0.01, steps=20).fit(X[:50], y[:50])
        >>> certificate = model.certify_held_out(X[50:], y[50:])
        """
        check_is_fitted(self, "layer_")
        threshold = 0.0 if len(self.classes_) == 2 else None
        x, indices = self._indexed(X, y, FLOATS)
        return certify_held_out(self.layer_, x, indices, threshold=threshold, delta=delta)

    def _indexed(self, X: ArrayLike, y: ArrayLike, dtype: Any) -> tuple[Array, NDArray[np.intp]]:
        x, y = validate_data(self, X, y, dtype=dtype, reset=False)
        if unknown := set(np.asarray(y).tolist()) - set(self.classes_.tolist()):
            raise ValueError(
                f"y has the label {unknown.pop()!r}, which is not in classes_; "
                "give only labels that fit has seen"
            )
        return x, np.searchsorted(self.classes_, np.asarray(y))
