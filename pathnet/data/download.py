"""Checksummed downloads into a cache: PATHNET_CACHE, or the user's cache folder."""

from pathlib import Path

from pathnet.kernels.planning.tuned import cache_folder

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
MNIST_FILES = {
    "train-images-idx3-ubyte.gz": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "md5:d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "md5:9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "md5:ec29112dd5afa0611ce80d1b7f02629c",
}
CIFAR_URL = "https://www.cs.toronto.edu/~kriz/"
CIFAR_FILES = {"cifar-10-binary.tar.gz": "md5:c32a1d4ab5d03f1284b67883e8d87530"}


def download(name: str) -> Path:
    """Return the folder that holds "mnist" or "cifar10", after fetching what it lacks."""
    import pooch

    folder = cache_folder() / name
    url, files = (MNIST_URL, MNIST_FILES) if name == "mnist" else (CIFAR_URL, CIFAR_FILES)
    for file, checksum in files.items():
        unpack = pooch.Untar(extract_dir=".") if file.endswith(".tar.gz") else None
        try:
            pooch.retrieve(url + file, checksum, file, folder, processor=unpack, progressbar=True)
        except OSError as error:
            message = f"could not download {url}{file}; pass a data_dir that holds it: {error}"
            raise OSError(message) from error
    return folder
