"""A run's neurons in its checkpoint: in that one file, or in a file for each rank's share.

The index of shares is written last, so it always names a complete set. Any number of ranks can read
either kind.
"""

import glob
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pathnet.layer import TwoLayerReLU
from pathnet.sharding.ranks import Ranks, overlap, ranges_of
from pathnet.training.checkpoints import checkpoint
from pathnet.training.width.neurons import Neurons

Content = tuple[dict[str, Tensor], dict[str, Any]]


def write_shares(
    path: Path,
    content: Content,
    ranks: Ranks,
    before_replacing: Callable[[], object],
    on_all: Callable[[Callable[[], object]], None],
) -> None:
    """`on_all` runs its argument, and raises on every rank if that does on one."""
    tensors, run = content
    share = Neurons({key: tensor for key, tensor in tensors.items() if "/" not in key})
    name = f"{path.name}.{ranks.rank}-{checkpoint.checksum(share.tensors, str(run['step']))}.share"
    on_all(lambda: checkpoint.write(path.with_name(name), share.tensors, {}))
    shares = ranks.from_each((name, share.width))

    def write_index() -> None:
        rest = {key: tensor for key, tensor in tensors.items() if "/" in key}
        checkpoint.write(path, rest, run | {"shares": shares}, before_replacing)
        remove_unused(path)

    on_all(write_index if ranks.rank == 0 else lambda: None)


def remove_unused(path: Path) -> None:
    """The share files that neither this index nor a kept copy of an earlier one names."""
    pattern, used = glob.escape(path.name), set()
    if not (
        files := list(path.parent.glob(f"{pattern}.*.share"))
        + list(path.parent.glob(f".{pattern}.*.share.*.partial"))
    ):
        return
    for index in (path, *path.parent.glob(f"{pattern}.*.old")):
        with suppress(ValueError):
            used |= {name for name, _ in checkpoint.read(index)[1].get("shares", ())}
    for file in files:
        if file.name not in used:
            file.unlink(missing_ok=True)


def read(path: Path, ranks: Ranks | None = None) -> Content:
    """A checkpoint of either format: all its neurons, or this rank's even share of them."""
    tensors, run = checkpoint.read(path)
    rest = {key: tensors.pop(key) for key in list(tensors) if "/" in key}
    files = run.pop("shares", None) or [(None, Neurons(tensors).width)]
    held = ranges_of([width for _, width in files])
    wanted = range(held[-1].stop) if ranks is None else ranks.even(held[-1].stop)[ranks.rank]
    parts: list[Neurons] = []
    for (name, _), own in zip(files, held, strict=True):
        first, count = overlap(own, wanted)
        if count or (not parts and own is held[-1]):
            found = tensors if name is None else checkpoint.read(path.with_name(Path(name).name))[0]
            parts.append(Neurons(found).select(torch.arange(first, first + count, device="cpu")))
    joined = {
        key: torch.cat([part.tensors[key] for part in parts], axis)
        for key, axis in parts[0].axes.items()
    }
    return parts[0].tensors | joined | rest, run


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
