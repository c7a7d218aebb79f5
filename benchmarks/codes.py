"""Short codes beside the held-out bound, on images and tables. Writes codes.csv.

The held-out bound is that of `PathNormClassifier`, on the rows that test both.
"""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from sklearn import datasets
from sklearn.model_selection import train_test_split

import pathnet
from benchmarks import measure
from pathnet.sklearn import PathNormClassifier


class Task(NamedTuple):
    name: str
    data: Any  # x, y, x_test, y_test
    image_shape: tuple[int, ...] | None = None


def tasks(folder: Path | None, quick: bool) -> Iterator[Task]:
    yield Task("digits", pathnet.data.load("digits"), (8, 8))
    for name, load in (
        ("breast cancer", datasets.load_breast_cancer),
        ("wine", datasets.load_wine),
    ):
        x, x_test, y, y_test = train_test_split(
            *load(return_X_y=True), test_size=0.3, random_state=0
        )
        yield Task(name, [torch.from_numpy(each) for each in (x, y, x_test, y_test)])
    if not quick:
        yield Task("MNIST", pathnet.data.load("mnist", folder), (28, 28))
        yield Task("MNIST, raw pixels", pathnet.data.load("mnist", folder))
        yield Task("MNIST, ten classes", pathnet.data.load("mnist", folder, classes=10), (28, 28))
        yield Task("CIFAR-10", pathnet.data.load("cifar10", folder), (3, 32, 32))


def run(task: Task, device: torch.device, out: Path) -> measure.Row:
    (x, y, x_test, y_test), start = task.data, time.perf_counter()
    found = pathnet.fit_short_code(
        x.to(device), y, input_bound=math.inf, image_shape=task.image_shape, seed=0, progress=False
    )
    seconds, threshold = time.perf_counter() - start, 0 if found.layer.out_features == 1 else None
    (out / f"{task.name.replace(',', '').replace(' ', '-').lower()}.code").write_bytes(found.code)
    own = pathnet.certify_held_out(found.layer, x_test, y_test, threshold=threshold)
    model = PathNormClassifier(random_state=0, device=str(device)).fit(x.numpy(), y.numpy())
    held_out = model.certify_held_out(x_test.numpy(), y_test.numpy())
    return {
        **{"data": task.name, "n": len(x), "seconds": seconds, "width": found.layer.width},
        **{"bits": found.certificate.bits, "bound": found.certificate.bound},
        "test_accuracy": 1 - own.empirical,
        **{"held_out_bound": held_out.bound, "held_out_accuracy": 1 - held_out.empirical},
    }


def main() -> None:
    parser = measure.arguments(__doc__)
    parser.add_argument("--data-dir", type=Path, help="the data's folder (default: download)")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    chosen = tasks(options.data_dir, options.quick)
    rows = measure.reported(run(task, options.device, options.out) for task in chosen)
    measure.record(options.out / "codes.csv", rows, options.device)


if __name__ == "__main__":
    main()
