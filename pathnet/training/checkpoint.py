"""Checkpoint files: safetensors, written atomically, with a format version and a checksum.

Format 1. The tensors are the layer's state dict, and Adam's state as "adam.<parameter>.<name>".
"centred_bias" is present while the run trains on centred inputs.
The metadata has "pathnet_format", "run" (JSON: settings, step, history) and "crc32" over both.
"""

import json
import os
import zlib
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from pathnet.layer import TwoLayerReLU
from pathnet.training.neurons import Neurons

FORMAT = 1


def _checksum(tensors: dict[str, Tensor], run: str) -> str:
    checksum = zlib.crc32(run.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name}{tensor.dtype}{list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return str(checksum)


def write(path: Path, tensors: dict[str, Tensor], run: dict[str, Any]) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps(run)
    metadata = {"pathnet_format": str(FORMAT), "run": text, "crc32": _checksum(tensors, text)}
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint at {path}")
    try:
        with safetensors.safe_open(path, "pt") as file:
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


def load_layer(path: str | Path) -> TwoLayerReLU:
    """The layer in a checkpoint of `fit` or `pathnet train`, on the CPU.

    >>> layer = load_layer("run.safetensors")
    """
    return TwoLayerReLU.from_weights(*Neurons(read(Path(path))[0]).weights)
