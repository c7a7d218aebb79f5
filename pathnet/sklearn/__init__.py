"""scikit-learn estimators. They need the `sklearn` extra."""

from pathnet.sklearn.estimators import PathNormClassifier, PathNormRegressor
from pathnet.sklearn.path import PenaltyPath

__all__ = ["PathNormClassifier", "PathNormRegressor", "PenaltyPath"]
