"""The estimators beside scikit-learn's, at their defaults and on the same folds.

Writes estimators.csv. The score is R² or accuracy, and the size is that of the pickle.
"""

import pickle
import statistics
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from sklearn import datasets, ensemble, neural_network
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pathnet
from benchmarks import measure
from pathnet.sklearn import PathNormClassifier, PathNormRegressor

LARGE = 10_000
"""On more rows boosting takes minutes, and runs on the first fold only."""


class Task(NamedTuple):
    name: str
    x: Any
    y: Any
    regression: bool = False
    folds: int = 5


def tasks(folder: Path | None) -> Iterator[Task]:
    x, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    yield Task("diabetes", x, y, regression=True)
    yield Task("breast cancer", *datasets.load_breast_cancer(return_X_y=True))
    yield Task("wine", *datasets.load_wine(return_X_y=True))
    yield Task("digits", *datasets.load_digits(return_X_y=True))
    x, y = datasets.make_friedman1(2000, n_features=100, noise=1, random_state=0)
    yield Task("Friedman 1", x, y, regression=True)
    x, y, _, _ = pathnet.data.load("mnist", folder, classes=10)
    yield Task("MNIST", x.numpy(), y.numpy(), folds=3)


def contenders(regression: bool, seed: int, device: torch.device) -> dict[str, Any]:
    ours, mlp, trees = (
        (PathNormRegressor, neural_network.MLPRegressor, ensemble.HistGradientBoostingRegressor)
        if regression
        else (
            PathNormClassifier,
            neural_network.MLPClassifier,
            ensemble.HistGradientBoostingClassifier,
        )
    )
    return {
        "pathnet": ours(random_state=seed, device=str(device)),
        "mlp": make_pipeline(StandardScaler(), mlp(random_state=seed)),
        "boosting": trees(random_state=seed),
    }


def run(task: Task, device: torch.device) -> Iterator[measure.Row]:
    splitter = (KFold if task.regression else StratifiedKFold)(
        task.folds, shuffle=True, random_state=0
    )
    results: dict[str, list[tuple[float, float, float]]] = {}
    for fold, (train, test) in enumerate(splitter.split(task.x, task.y)):
        x, y = task.x[train], task.y[train]
        for name, model in contenders(task.regression, fold, device).items():
            if name == "boosting" and fold and len(x) > LARGE:
                continue
            start = time.perf_counter()
            model.fit(x, y)
            seconds, kilobytes = time.perf_counter() - start, len(pickle.dumps(model)) / 1e3
            score = model.score(task.x[test], task.y[test])
            results.setdefault(name, []).append((score, seconds, kilobytes))
    for name, folds in results.items():
        scores, times, sizes = zip(*folds, strict=True)
        yield {
            **{"data": task.name, "contender": name, "folds": len(folds)},
            "score": statistics.fmean(scores),
            "score_deviation": statistics.stdev(scores) if len(scores) > 1 else "",
            "fit_seconds": statistics.median(times),
            "kilobytes": statistics.median(sizes),
        }


def main() -> None:
    parser = measure.arguments(__doc__)
    parser.add_argument("--data-dir", type=Path, help="MNIST's folder (default: download)")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    chosen = tasks(options.data_dir)
    if options.quick:
        chosen = iter([next(chosen)._replace(folds=2)])
    rows = measure.reported(row for task in chosen for row in run(task, options.device))
    measure.record(options.out / "estimators.csv", rows, options.device)


if __name__ == "__main__":
    main()
