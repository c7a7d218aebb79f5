"""Data sets as tensors, with the paper's tasks."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pathnet.data import files
from pathnet.data.download import download
from pathnet.dispatch.checks import as_finite_tensor, check_count
from pathnet.layer import TwoLayerReLU

NAMES = ("digits", "mnist", "cifar10")


class Dataset(NamedTuple):
    """Inputs are (n, d) float32 in [0, 1]. Labels are (n,): float 0 and 1, or int64 classes."""

    x_train: Tensor
    y_train: Tensor
    x_test: Tensor
    y_test: Tensor


def load(
    name: str, data_dir: str | Path | None = None, *, classes: int = 2, n: int | None = None
) -> Dataset:
    """Load "digits" (8×8, shipped with pathnet), "mnist" or "cifar10".

    Args:
        data_dir: the folder with the data set's files, gzipped or not. Without it they are
            downloaded into a cache.
        classes: 2 gives the paper's task: digits 0–4 against 5–9, or CIFAR-10's class 0 against
            its class 1. 10 gives all classes.
        n: keep the first n training examples.

    >>> x, y, x_test, y_test = load("digits")
    """
    if name not in NAMES:
        raise ValueError(f"unknown data set {name!r}; choose from {', '.join(NAMES)}")
    if classes not in (2, 10):
        raise ValueError(f"classes is {classes}; expected 2 or 10")
    if n is not None:
        check_count("n", n)
    if name == "digits":
        splits = [files.read_digits(train) for train in (True, False)]
    else:
        root = download(name) if data_dir is None else Path(data_dir).expanduser()
        read = files.read_mnist if name == "mnist" else files.read_cifar10
        splits = [read(root, train) for train in (True, False)]

    tensors = []
    for (pixels, labels), most in zip(splits, (n, None), strict=True):
        if classes == 2 and name == "cifar10":
            pixels, labels = pixels[labels < 2], labels[labels < 2]
        elif classes == 2:
            labels = labels >= 5
        if most is not None and most > len(labels):
            raise ValueError(f"n is {most}, but {name} has {len(labels)} training examples")
        x = torch.from_numpy(pixels[:most].astype(np.float32)).div_(16 if name == "digits" else 255)
        y = torch.from_numpy(labels[:most].astype(np.float32 if classes == 2 else np.int64))
        tensors += [x, y]
    return Dataset(*tensors)


@torch.no_grad()
def accuracy(layer: TwoLayerReLU, x: Any, labels: Any) -> float:
    """For (n,) or (n, 1) labels: 0 and 1 at threshold 0.5, or classes."""
    y = layer(as_finite_tensor("x", x, layer.hidden_weight))
    predicted = y[:, 0] > 0.5 if layer.out_features == 1 else y.argmax(1)
    labels = as_finite_tensor("labels", labels, y.float(), keep_integers=True)
    if labels.shape not in ((len(y),), (len(y), 1)):
        raise ValueError(f"labels has shape {tuple(labels.shape)}; expected ({len(y)},)")
    return float((predicted == labels.flatten()).cpu().double().mean())
