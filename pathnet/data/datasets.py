"""Data sets as tensors, with the paper's tasks."""

import math
import warnings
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
def accuracy(layer: TwoLayerReLU, x: Any, labels: Any, *, threshold: float | None = None) -> float:
    """The fraction of (n,) or (n, 1) labels that the layer gets right: 0/1, ±1 or classes.

    Args:
        threshold: for one output. By default it is 0 for a layer that `fit` trained with the
            logistic or the hinge loss, and else midway between the labels.
    """
    y = layer(as_finite_tensor("x", x, layer.hidden_weight))
    labels = as_finite_tensor("labels", labels, y.float(), keep_integers=True)
    if labels.shape not in ((len(y),), (len(y), 1)):
        raise ValueError(f"labels has shape {tuple(labels.shape)}; expected ({len(y)},)")
    labels = labels.flatten()
    if threshold is not None and (layer.out_features > 1 or not math.isfinite(threshold)):
        raise ValueError(f"threshold is {threshold}; expected a finite number, for one output")
    if layer.out_features > 1:
        return _fraction(y.argmax(1) == labels)
    signed = bool((labels.abs() == 1).all() and (labels < 0).any())
    if not signed and not ((labels == 0) | (labels == 1)).all():
        raise ValueError(f"one output needs labels 0/1 or ±1; found {labels.unique()[:5].tolist()}")

    def at(threshold: float) -> float:
        return _fraction((y[:, 0] > threshold) == (labels > 0))

    if threshold is not None or signed or layer.gives_scores:
        return at(threshold or 0.0)
    if y[labels == 0].mean() < 0 < y[labels == 1].mean() and at(0.0) > at(0.5):
        warnings.warn(
            "these outputs look like scores that decide at 0, but are cut at 0.5; pass threshold=",
            stacklevel=3,
        )
    return at(0.5)


def _fraction(right: Tensor) -> float:
    return float(right.cpu().double().mean())
