"""A run's neurons in its checkpoint: in that one file, or in a file for each rank's shard.

The index of shards is written last, so it always names a complete set. Any number of ranks can read
either kind.
"""

import glob
import os
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pathnet.layer import TwoLayerReLU
from pathnet.sharding.ranks import Ranks, overlap, ranges_of
from pathnet.training.checkpoints import checkpoint
from pathnet.training.settings import RunSettings
from pathnet.training.width.neurons import Neurons, unfolded

Content = tuple[dict[str, Tensor], dict[str, Any]]


class Writer:
    """Writes one run's checkpoint, and removes no other run's files.

    A run's shards carry its random tag in their names. A resumed run takes over the tag.
    """

    def __init__(self, path: Path, ranks: Ranks | None, resumed: bool) -> None:
        self.path, self._ranks = path, ranks
        index = checkpoint.record(path) if resumed else {}
        tag = index.get("tag") or secrets.token_hex(4)
        self._tag = ranks.from_each(tag)[0] if ranks else tag
        untagged = re.compile(re.escape(path.name) + r"\.\d+-\d+\.share")
        self._inherited = [name for name, _ in index.get("shares", ()) if untagged.fullmatch(name)]

    def write(self, content: Content, is_shard: bool, before_replacing: Callable[[], None]) -> None:
        """Write on every rank. If one fails, all raise, and the last checkpoint stays whole."""
        (tensors, run), ranks = content, self._ranks
        is_first = ranks is None or ranks.rank == 0
        try:
            if ranks is not None and is_shard:
                shard = Neurons({key: t for key, t in tensors.items() if "/" not in key})
                name = f"{self.path.name}.{self._tag}.{ranks.rank}-{_ending(shard.tensors, run)}"
                self._on_all(lambda: checkpoint.write(self.path.with_name(name), shard.tensors, {}))
                tensors = {key: tensor for key, tensor in tensors.items() if "/" in key}
                run = run | {"shares": ranks.from_each((name, shard.width)), "tag": self._tag}
            self._on_all(
                lambda: checkpoint.write(self.path, tensors, run, before_replacing), is_first
            )
        except OSError:
            self._on_all(self._remove_unused, is_first)
            raise
        self._on_all(self._remove_unused, is_first)

    def _on_all(self, work: Callable[[], object], here: bool = True) -> None:
        on_all(self._ranks, work if here else lambda: None)

    def _remove_unused(self) -> None:
        path, pattern = self.path, f"{glob.escape(self.path.name)}.{self._tag}.*.share"
        files = [*path.parent.glob(pattern), *path.parent.glob(f".{pattern}.*.partial*")]
        if files := files + [path.with_name(name) for name in self._inherited]:
            used = set()
            with suppress(FileNotFoundError, ValueError):
                used = {name for name, _ in checkpoint.record(path).get("shares", ())}
            for file in files:
                if file.name not in used:
                    file.unlink(missing_ok=True)


def _ending(shard: dict[str, Tensor], run: dict[str, Any]) -> str:
    return f"{checkpoint.checksum(shard, str(run['step']))}.share"


def on_all(ranks: Ranks | None, work: Callable[[], Any]) -> Any:
    """Return `work()`. If one rank cannot read or write a file, all raise."""
    result, failure = None, None
    try:
        result = work()
    except (OSError, ValueError) as error:
        failure = error
    for found in filter(None, ranks.from_each(failure) if ranks else [failure]):
        raise found
    return result


def read(path: Path, ranks: Ranks | None = None) -> Content:
    """Read a checkpoint of any format: all its neurons, or this rank's shard of them."""
    tensors, run = checkpoint.read(path)
    if "settings" not in run:
        raise ValueError(
            f"{path} holds only one rank's shard of the neurons; pass the index file beside it"
        )
    rest = {key: tensors.pop(key) for key in list(tensors) if "/" in key}
    files = run.pop("shares", None) or [(None, Neurons(tensors).width)]
    held = ranges_of([width for _, width in files])
    needed = range(held[-1].stop) if ranks is None else ranks.even(held[-1].stop)[ranks.rank]
    parts: list[Neurons] = []
    for (name, _), own in zip(files, held, strict=True):
        first, count = overlap(own, needed)
        if count or (not parts and own is held[-1]):
            found = tensors if name is None else _read_shard(path, name, run)
            parts.append(Neurons(found).select(torch.arange(first, first + count, device="cpu")))
    joined = {
        key: torch.cat([part.tensors[key] for part in parts], axis)
        for key, axis in parts[0].axes.items()
    }
    return parts[0].tensors | joined | rest, run


def _read_shard(index: Path, name: str, run: dict[str, Any]) -> dict[str, Tensor]:
    path = index.with_name(Path(name).name)
    if not path.is_file():
        raise FileNotFoundError(
            f"the checkpoint {index} lacks its shard {path.name}; put that file beside it"
        )
    tensors = checkpoint.read(path)[0]
    if not name.endswith(f"-{_ending(tensors, run)}"):
        raise ValueError(
            f"{path} is not the shard that the index {index.name} names: it comes from another "
            "rank, step or run; restore the file that was written with the index"
        )
    return tensors


def load_layer(path: str | Path) -> TwoLayerReLU:
    """Load the layer from a checkpoint of `fit` or `pathnet train`.

    Args:
        path: the checkpoint file. For a sharded run, that is the index, and not a `.share` file.

    Returns:
        The whole layer, on the CPU, with its `norm`, `power` and `output_scale`.

    Raises:
        FileNotFoundError: if the file, or one of its shards, is missing.
        ValueError: if the file is damaged, is no checkpoint, or needs a newer pathnet.

    >>> x = torch.randn(200, 8)
    >>> y = x[:, 0].abs()
    >>> _ = fit(TwoLayerReLU(8, 20), x, y, penalty=1e-3, steps=50, checkpoint="run.safetensors")
    >>> load_layer("run.safetensors").in_features
    8
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a checkpoint's path, got {path!r}")
    tensors, run = read(Path(path).expanduser())
    settings = RunSettings.defaults() | run["settings"]
    weights = unfolded(Neurons(tensors).weights, run.get("folded_scale", 1.0))
    options = {name: settings[name] for name in ("norm", "power", "output_scale")}
    layer = TwoLayerReLU.from_weights(*weights, **options)
    layer.gives_scores = settings["loss"].startswith(("Logistic", "Hinge"))
    return layer
