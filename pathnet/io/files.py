"""Writing a file so that no reader, and no kill, ever finds half of it."""

import fcntl
import glob
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def write_atomically(
    path: Path, content: bytes, before_replacing: Callable[[], object] = lambda: None
) -> None:
    """It also removes the drafts of this file that killed writers have left."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        with suppress(OSError), draft.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # a live writer holds this lock
            draft.unlink()
    draft = path.with_name(f".{path.name}.{threading.get_native_id()}.partial")
    try:
        with draft.open("wb") as file:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            before_replacing()
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
