"""Checkpoint files: safetensors, written atomically, with a format version and a checksum.

Format 1 is one file. Its tensors are the layer's state dict, and the optimiser's state as
"adam.<parameter>.<name>". Tensors with a "/" in their names belong to the solver, or identify a
callable loss. A "centred_bias" may be present, and is not needed. The metadata has
"pathnet_format", "run" (JSON: settings, step, history) and a "crc32" over the tensors and "run".

Format 2 is the index of a sharded run. Its "run" lists the shards' files under "shares".
Each name ends in the checksum of that file's tensors and the step.

Formats 3 and 4 are either of these, with settings that earlier readers would overlook: a power
above 1 in format 3, and an output scale or other betas than Adam's default in format 4. There the
output weights are the layer's times the run's "folded_scale".
"""

import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from pathnet.io.files import write_atomically
from pathnet.training.settings import RunSettings

FORMATS = ("1", "2", "3", "4")
_REMEDY = "restore a copy of it, or train again"


def _format_for(run: dict[str, Any]) -> str:
    """Return the oldest format whose readers understand this run."""
    defaults = RunSettings.defaults()
    settings = defaults | run.get("settings", {})
    if any(settings[name] != defaults[name] for name in ("output_scale", "betas")):
        return "4"
    if settings["power"] != 1:
        return "3"
    return "2" if "shares" in run else "1"


def checksum(tensors: dict[str, Tensor], run: str) -> str:
    total = zlib.crc32(run.encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name}{tensor.dtype}{list(tensor.shape)}".encode(), total)
        if tensor.numel():  # a rank may have no neuron
            total = zlib.crc32(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data, total)
    return str(total)


def write(
    path: Path,
    tensors: dict[str, Tensor],
    run: dict[str, Any],
    before_replacing: Callable[[], object] = lambda: None,
) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps(run)
    metadata = {
        "pathnet_format": _format_for(run),
        "run": text,
        "crc32": checksum(tensors, text),
    }
    write_atomically(path, safetensors.torch.save(tensors, metadata), before_replacing)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, str]]]:
    """Yield the file and its metadata. Any other file is refused before a tensor of it is read."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint at {path}; check the path")
    try:
        # PyTorch would reserve memory for the whole file on opening it; NumPy maps it read-only.
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if "pathnet_format" not in metadata or "run" not in metadata:
                raise ValueError(
                    f"{path} is damaged, or is no pathnet checkpoint; name a file that fit wrote"
                )
            if metadata["pathnet_format"] not in FORMATS:
                raise ValueError(
                    f"the checkpoint {path} has format {metadata['pathnet_format']}, and this "
                    f"pathnet reads formats {FORMATS[0]} to {FORMATS[-1]}; upgrade pathnet"
                )
            yield file, metadata
    except safetensors.SafetensorError as error:
        raise ValueError(f"the checkpoint {path} is damaged: {error}; {_REMEDY}") from error


def record(path: Path) -> dict[str, Any]:
    """Return the checkpoint's "run", from the header alone."""
    with _opened(path) as (_, metadata):
        return json.loads(metadata["run"])


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    with _opened(path) as (file, metadata):
        tensors = {name: torch.from_numpy(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
    if metadata.get("crc32") != checksum(tensors, metadata["run"]):
        raise ValueError(f"the checkpoint {path} is damaged: its checksum is wrong; {_REMEDY}")
    return tensors, json.loads(metadata["run"])


def are_the_same(one: Path, other: Path) -> bool:
    """Compare two checkpoints by content, since safetensors orders the metadata at random."""
    try:
        checksums = [checksum(tensors, json.dumps(run)) for tensors, run in map(read, (one, other))]
    except ValueError:
        return False
    return checksums[0] == checksums[1]
