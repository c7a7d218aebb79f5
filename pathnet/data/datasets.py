"""Data sets as tensors, with the paper's tasks."""

import math
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pathnet.data import files
from pathnet.data.download import download
from pathnet.dispatch.checks import as_finite_tensor, check_count, check_number
from pathnet.layer import TwoLayerReLU

NAMES = ("digits", "mnist", "cifar10")


class Dataset(NamedTuple):
    """A data set's training and test splits, as a named tuple.

    Attributes:
        x_train: the training inputs, (n, d) float32 in [0, 1].
        y_train: their labels, (n,): float32 0 and 1 for two classes, or int64 for ten.
        x_test: the test inputs, in the same form.
        y_test: their labels.

    >>> load("digits").x_train.shape
    torch.Size([1400, 64])
    """

    x_train: Tensor
    y_train: Tensor
    x_test: Tensor
    y_test: Tensor


def load(
    name: str, data_dir: str | Path | None = None, *, classes: int = 2, n: int | None = None
) -> Dataset:
    """Load a data set of images, as rows of pixels.

    Args:
        name: "digits" (8×8, shipped with pathnet), "mnist" or "cifar10".
        data_dir: the folder with the data set's files, gzipped or not. Without it they are
            downloaded into a cache.
        classes: 2 gives the paper's task: digits 0–4 against 5–9, or CIFAR-10's class 0 against
            its class 1. 10 gives all classes.
        n: keep the first n training examples. The default keeps all.

    Returns:
        The `Dataset` (x_train, y_train, x_test, y_test).

    Raises:
        ValueError: if an argument is out of range, or a file is damaged.
        FileNotFoundError: if `data_dir` lacks a file.
        OSError: if a download fails.

    >>> x, y, x_test, y_test = load("digits")
    """
    if name not in NAMES:
        raise ValueError(f"unknown data set {name!r}; choose from {', '.join(NAMES)}")
    if classes not in (2, 10):
        raise ValueError(f"classes is {classes!r}; it must be 2 or 10")
    if n is not None:
        check_count("n", n)
    if name == "digits":
        splits = [files.read_digits(train) for train in (True, False)]
    else:
        if not isinstance(data_dir, str | os.PathLike | None):
            raise TypeError(f"data_dir is {data_dir!r}; pass a folder's path, or None to download")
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
            raise ValueError(
                f"n is {most}, but {name} has {len(labels)} training examples; ask for fewer"
            )
        x = torch.from_numpy(pixels[:most].astype(np.float32)).div_(16 if name == "digits" else 255)
        y = torch.from_numpy(labels[:most].astype(np.float32 if classes == 2 else np.int64))
        tensors += [x, y]
    return Dataset(*tensors)


@torch.no_grad()
def accuracy(layer: TwoLayerReLU, x: Any, labels: Any, *, threshold: float | None = None) -> float:
    """Return the fraction of labels that the layer gets right.

    Args:
        layer: a `TwoLayerReLU`. With several outputs, it predicts the class of the largest.
        x: the inputs, (n, in_features), as a tensor, an array or a data frame.
        labels: (n,) or (n, 1). They are 0/1 or ±1 for one output, and class indices for several.
        threshold: with one output, the value above which it predicts the label 1. By default that
            is 0 if `fit` trained the layer with the logistic or the hinge loss, and else midway
            between the two labels.

    Returns:
        A number from 0 to 1.

    Raises:
        TypeError: if `layer` is no `TwoLayerReLU`, or the data are not numbers.
        ValueError: if the shapes or the labels do not fit the layer, or a value is not finite.

    >>> layer = TwoLayerReLU.from_weights(torch.ones(1, 1), None, torch.ones(1, 1))
    >>> accuracy(layer, [[0.1], [0.4], [0.6], [0.9]], [0, 1, 1, 1])
    0.75
    """
    if not hasattr(layer, "hidden_weight"):  # a compiled layer has one too
        raise TypeError(f"accuracy takes a TwoLayerReLU, not a {type(layer).__name__}")
    y = layer(as_finite_tensor("x", x, layer.hidden_weight))
    labels = as_finite_tensor("labels", labels, y.float(), keep_integers=True)
    if labels.shape not in ((len(y),), (len(y), 1)):
        raise ValueError(
            f"labels has shape {tuple(labels.shape)}; give one for each row of x, as ({len(y)},)"
        )
    labels = labels.flatten()
    if threshold is not None:
        check_number("threshold", threshold)
        if layer.out_features > 1 or not math.isfinite(threshold):
            raise ValueError(
                f"threshold is {threshold}; it must be finite, and None with several outputs"
            )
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
            "these outputs look like scores that decide at 0, but are cut at 0.5; pass threshold=0",
            stacklevel=3,
        )
    return at(0.5)


def _fraction(right: Tensor) -> float:
    return float(right.cpu().double().mean())
