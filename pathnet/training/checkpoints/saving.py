"""Decides when a run's checkpoint is written, and keeps the file that was there before."""

import itertools
import os
import time
import warnings
from pathlib import Path

from pathnet.training.checkpoints import checkpoint, storage
from pathnet.training.run import Run


def checked_path(name: str | Path | None, resume: bool) -> Path | None:
    """Check `fit`'s checkpoint argument, and create its folder."""
    if name is None:
        if resume:
            raise ValueError("resume=True needs checkpoint=; pass the file to continue from")
        return None
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"checkpoint must be a file's path, got {name!r}")
    path = Path(name).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"the checkpoint {path} is a folder; name a file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise type(error)(
            f"the checkpoint's folder {path.parent} cannot be created ({error.strerror}); "
            "choose another"
        ) from None
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(
            f"the checkpoint's folder {path.parent} is not writable; choose another"
        )
    return path


class Saver:
    """Writes a run's checkpoint. A new run sets aside the file that it would replace."""

    def __init__(self, path: Path, run: Run, resumed: bool) -> None:
        self.path, self.run, self._writer = path, run, storage.Writer(path, run.ranks, resumed)
        self._owns_file, self._saved_at, self._warned = resumed, time.monotonic(), False
        run.fingerprint_loss()  # now, since the loss may be what fails later

    def save(self) -> None:
        content, is_shard = self.run.as_checkpoint(), self.run.original.is_shard
        self._writer.write(content, is_shard, self._keep_other_run)
        self._owns_file = True

    def save_if_older(self, seconds: float) -> None:
        """Save if the last save is this old. A failure only warns, since the next may succeed."""
        if not self.run.any(time.monotonic() - self._saved_at >= seconds):
            return
        try:
            self.save()
        except OSError as error:
            if not self._warned:
                warnings.warn(
                    f"training goes on, but {self.path} was not written: {error}", stacklevel=6
                )
            self._warned = True
        self._saved_at = time.monotonic()

    def _keep_other_run(self) -> None:
        path = self.path
        if self._owns_file or not path.is_file() or not path.stat().st_size:
            return
        for number in itertools.count(1):
            copy = path.with_name(f"{path.name}.{number}.old")
            if not copy.exists() or checkpoint.are_the_same(path, copy):
                break
        warnings.warn(
            f"this is a new run, so the earlier {path} is kept as {copy.name}; to continue that "
            f"one, pass checkpoint={str(copy)!r}, resume=True",
            stacklevel=2,
        )
        path.replace(copy)
