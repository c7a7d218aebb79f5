"""Reading and downloading the data sets, on small files made here."""

import functools
import gzip
import hashlib
import http.server
import importlib
import struct
import tarfile
import threading

import pytest
import torch

from pathnet import TwoLayerReLU, data
from tests.oracle import assert_equal

download = importlib.import_module("pathnet.data.download")
LABELS = [3, 7, 0, 5, 1]


def write_mnist(folder, suffix="", pack=bytes):
    folder.mkdir(parents=True, exist_ok=True)
    for stem in ("train", "t10k"):
        images = struct.pack(">4I", 0x803, 5, 2, 2) + bytes(range(236, 256))
        (folder / f"{stem}-images-idx3-ubyte{suffix}").write_bytes(pack(images))
        labels = struct.pack(">2I", 0x801, 5) + bytes(LABELS)
        (folder / f"{stem}-labels-idx1-ubyte{suffix}").write_bytes(pack(labels))


def write_cifar(root):
    folder = root / "cifar-10-batches-bin"
    folder.mkdir(parents=True)
    for name in [f"data_batch_{i}.bin" for i in range(1, 6)] + ["test_batch.bin"]:
        (folder / name).write_bytes(
            b"".join(bytes([label] + [label + 51] * 3072) for label in LABELS)
        )
    return folder


def test_digits():
    x, y, x_test, _ = data.load("digits")
    assert (x.shape, x_test.shape, x.min(), x.max()) == ((1400, 64), (397, 64), 0, 1)
    assert y[:10].tolist() == [0] * 5 + [1] * 5
    assert data.load("digits", classes=10, n=10).y_train.tolist() == list(range(10))


@pytest.mark.parametrize("folder", ["", "mnist", "MNIST/raw"])
@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress), (".gz", bytes)])
def test_mnist_in_any_layout(tmp_path, folder, suffix, pack):
    write_mnist(tmp_path / folder, suffix, pack)
    x, y, _, _ = data.load("mnist", tmp_path)
    assert_equal(
        [x, y], [torch.arange(236.0, 256).view(5, 4) / 255, torch.tensor([0.0, 1, 0, 1, 0])]
    )


def test_cifar_keeps_two_classes_or_all(tmp_path):
    write_cifar(tmp_path)
    x, y, _, y_test = data.load("cifar10", tmp_path, n=3)
    assert (y.tolist(), y_test.tolist()) == ([0, 1, 0], [0, 1])
    assert_equal([x], [(y[:, None] + 51).expand(3, 3072) / 255])
    assert data.load("cifar10", tmp_path, classes=10).y_test.tolist() == LABELS


@pytest.mark.parametrize("keep", [0, 6, -3])
@pytest.mark.parametrize(
    "file",
    ["train-images-idx3-ubyte", "t10k-labels-idx1-ubyte.gz", "cifar-10-batches-bin/test_batch.bin"],
)
def test_a_missing_or_cut_file_is_named(tmp_path, file, keep):
    write_cifar(tmp_path)
    write_mnist(tmp_path, *((".gz", gzip.compress) if file.endswith(".gz") else ()))
    path, name = tmp_path / file, "cifar10" if "cifar" in file else "mnist"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ValueError, match=f"{file} is cut off"):
        data.load(name, tmp_path)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=path.name):
        data.load(name, tmp_path)


def test_too_many_examples_are_refused():
    with pytest.raises(ValueError, match="has 1400 training examples"):
        data.load("digits", n=2000)


def test_accuracy_is_that_of_the_scaled_output():
    one, x = torch.ones(1, 1), torch.tensor([[0.4], [0.8], [1.6], [2.4]])
    for scale, expected in [(1.0, 0.5), (0.5, 0.75), (0.25, 1.0)]:
        layer = TwoLayerReLU.from_weights(one, None, one, output_scale=scale)
        assert data.accuracy(layer, x, [0, 0, 0, 1]) == expected


def test_arguments_of_the_wrong_type_are_named():
    with pytest.raises(TypeError, match="data_dir is 3"):
        data.load("mnist", 3)
    with pytest.raises(TypeError, match="accuracy takes a TwoLayerReLU, not a Linear"):
        data.accuracy(torch.nn.Linear(1, 1), [[1.0]], [1])
    with pytest.raises(TypeError, match="threshold is 'half'"):
        data.accuracy(TwoLayerReLU(1, 2), [[1.0]], [1], threshold="half")


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A loopback server in the real hosts' place."""
    root = tmp_path / "served"
    write_mnist(root, ".gz", gzip.compress)
    with tarfile.open(root / "cifar-10-binary.tar.gz", "w:gz") as archive:
        archive.add(write_cifar(root), "cifar-10-batches-bin")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in ("MNIST", "CIFAR"):
            monkeypatch.setattr(download, f"{name}_URL", f"http://127.0.0.1:{server.server_port}/")
            files = getattr(download, f"{name}_FILES")
            for file in files:
                monkeypatch.setitem(
                    files, file, f"md5:{hashlib.md5((root / file).read_bytes()).hexdigest()}"
                )
        monkeypatch.setenv("PATHNET_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield root
        server.shutdown()


@pytest.mark.parametrize("name", ["mnist", "cifar10"])
def test_a_download_is_cached(served, name):
    expected = data.load(name, served)
    assert_equal(data.load(name), expected)
    for file in served.glob("*.gz"):
        file.unlink()
    assert_equal(data.load(name), expected)


def test_a_bad_download_leaves_nothing(served, tmp_path):
    (served / "train-images-idx3-ubyte.gz").write_bytes(b"something else")
    with pytest.raises(ValueError, match="hash"):
        data.load("mnist")
    (served / "train-images-idx3-ubyte.gz").unlink()
    with pytest.raises(OSError, match="could not download"):
        data.load("mnist")
    assert not list((tmp_path / "cache").glob("*/*"))
