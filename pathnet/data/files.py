"""Reading MNIST's and CIFAR-10's files. Each reader returns (n, d) pixels and (n,) labels."""

import gzip
import itertools
import math
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

Split = tuple[np.ndarray, np.ndarray]

MNIST_FOLDERS = ("", "mnist", "MNIST", "MNIST/raw", "raw")
CIFAR_FOLDERS = ("", "cifar-10-batches-bin", "cifar10/cifar-10-batches-bin")
CIFAR_PYTHON = ("cifar-10-batches-py", "cifar-10-python.tar.gz", "data_batch_1")
CIFAR_RECORD = 1 + 3 * 32 * 32

_REMEDY = "; delete it, and download it again"


def _find(root: Path, folders: Sequence[str], name: str) -> Path:
    dotted = name.replace("-idx", ".idx")  # as some unpackers and mirrors name MNIST's files
    for folder, file, suffix in itertools.product(folders, (name, dotted), ("", ".gz")):
        # One mirror puts each file in a folder of the same name.
        for path in (root / folder / f"{file}{suffix}", root / folder / name / f"{file}{suffix}"):
            if path.is_file():
                return path
    raise FileNotFoundError(
        f"{name} or {name}.gz is not in {root}, nor in {', '.join(folders[1:])} below it; "
        "pass the folder that holds it as data_dir, or no data_dir to download it"
    )


def _read(path: Path) -> np.ndarray:
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):  # by content: browsers unpack files and keep the name
        try:
            content = gzip.decompress(content)
        except (EOFError, OSError, zlib.error) as error:
            raise ValueError(f"{path} is cut off or damaged: {error}{_REMEDY}") from error
    return np.frombuffer(content, np.uint8)


def _read_idx(path: Path, dimensions: int) -> np.ndarray:
    content, header = _read(path), 4 + 4 * dimensions
    if len(content) < header or content[:4].tolist() != [0, 0, 8, dimensions]:
        raise ValueError(
            f"{path} is cut off, or is no IDX file of {dimensions}-dimensional bytes{_REMEDY}"
        )
    shape = content[4:header].view(">u4").tolist()
    if len(content) != header + math.prod(shape) or 0 in shape:
        raise ValueError(
            f"{path} is cut off or damaged: it has {len(content)} bytes for the shape {shape}"
            + _REMEDY
        )
    return content[header:].reshape(shape)


def _checked_labels(labels: np.ndarray, path: Path) -> np.ndarray:
    if labels.max() > 9:
        raise ValueError(f"{path} is damaged: it has the label {labels.max()}{_REMEDY}")
    return labels


def read_mnist(root: Path, train: bool) -> Split:
    """Read a split from the IDX files in or below `root`."""
    stem = "train" if train else "t10k"
    image_path = _find(root, MNIST_FOLDERS, f"{stem}-images-idx3-ubyte")
    label_path = _find(root, MNIST_FOLDERS, f"{stem}-labels-idx1-ubyte")
    images, labels = _read_idx(image_path, 3), _read_idx(label_path, 1)
    if len(images) != len(labels):
        raise ValueError(
            f"{image_path} has {len(images)} images, but {label_path} has {len(labels)} labels; "
            "download both again"
        )
    return images.reshape(len(images), -1), _checked_labels(labels, label_path)


def read_cifar10(root: Path, train: bool) -> Split:
    """Read a split from the binary edition's files in or below `root`."""
    names = [f"data_batch_{i}.bin" for i in range(1, 6)] if train else ["test_batch.bin"]
    if not any(any((root / folder).glob("*.bin*")) for folder in CIFAR_FOLDERS):
        for place in (root / f / file for f in ("", "cifar10") for file in CIFAR_PYTHON):
            if place.exists():
                raise FileNotFoundError(
                    f"{place} is of CIFAR-10's Python edition, whose pickles could run code; "
                    "pathnet needs the binary edition, cifar-10-binary.tar.gz, unpacked"
                )
    batches = []
    for name in names:
        path = _find(root, CIFAR_FOLDERS, name)
        content = _read(path)
        if not len(content) or len(content) % CIFAR_RECORD:
            raise ValueError(
                f"{path} is cut off: {len(content)} bytes are not whole records of {CIFAR_RECORD}"
                + _REMEDY
            )
        batches.append(content.reshape(-1, CIFAR_RECORD))
        _checked_labels(batches[-1][:, 0], path)
    records = np.concatenate(batches)
    return records[:, 1:], records[:, 0]


def read_digits(train: bool) -> Split:
    """Read a split of the 8×8 digits that ship with the package."""
    table = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), np.uint8, delimiter=",")
    rows = table[:1400] if train else table[1400:]
    return rows[:, :-1], rows[:, -1]
