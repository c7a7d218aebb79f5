"""Checkpoint files: safetensors, written atomically, with a format version and a checksum.

Format 1. The tensors are the layer's state dict, and the optimiser's state as "adam.<parameter>.<name>".
A "centred_bias" may be present, and is not needed.
The metadata has "pathnet_format", "run" (JSON: settings, step, history) and "crc32" over both.
"""

import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from pathnet.files import write_atomically
from pathnet.layer import TwoLayerReLU
from pathnet.training.neurons import Neurons

FORMAT = 1


def _checksum(tensors: dict[str, Tensor], run: str) -> str:
    checksum = zlib.crc32(run.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name}{tensor.dtype}{list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return str(checksum)


def write(
    path: Path,
    tensors: dict[str, Tensor],
    run: dict[str, Any],
    before_replacing: Callable[[], object] = lambda: None,
) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps(run)
    metadata = {"pathnet_format": str(FORMAT), "run": text, "crc32": _checksum(tensors, text)}
    write_atomically(path, safetensors.torch.save(tensors, metadata), before_replacing)


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint at {path}")
    try:
        with torch.device("cpu"), safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"the checkpoint {path} is damaged: {error}") from error
    if "pathnet_format" not in metadata:
        raise ValueError(f"{path} is damaged, or is no pathnet checkpoint")
    if metadata["pathnet_format"] != str(FORMAT):
        raise ValueError(
            f"the checkpoint {path} has format {metadata['pathnet_format']}, and this pathnet "
            f"reads format {FORMAT}; upgrade pathnet"
        )
    if metadata.get("crc32") != _checksum(tensors, metadata.get("run", "")):
        raise ValueError(f"the checkpoint {path} is damaged: its checksum does not match")
    return tensors, json.loads(metadata["run"])


def are_the_same(one: Path, other: Path) -> bool:
    """Their bytes may differ even so: safetensors orders the metadata at random."""
    try:
        checksums = [
            _checksum(tensors, json.dumps(run)) for tensors, run in map(read, (one, other))
        ]
    except ValueError:
        return False
    return checksums[0] == checksums[1]


def load_layer(path: str | Path) -> TwoLayerReLU:
    """The layer in a checkpoint of `fit` or `pathnet train`, on the CPU.

    >>> x, y = torch.rand(200, 8), torch.rand(200)
    >>> _ = fit(TwoLayerReLU(8, 20), x, y, penalty=1e-3, steps=50, checkpoint="run.safetensors")
    >>> load_layer("run.safetensors").in_features
    8
    """
    tensors, run = read(Path(path).expanduser())
    norm = run["settings"].get("norm", "l1")
    return TwoLayerReLU.from_weights(*Neurons(tensors).weights, norm=norm)
