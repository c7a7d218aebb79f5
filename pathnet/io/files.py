"""Writing a file so that no reader, and no kill, ever finds half of it."""

import glob
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock


def write_atomically(
    path: Path, content: bytes, before_replacing: Callable[[], object] = lambda: None
) -> None:
    """Write a temporary file beside `path`, call `before_replacing`, and rename it to `path`.

    Temporary files that killed writers of this path have left are removed first.
    """
    for other in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        with suppress(OSError, NotImplementedError):
            with FileLock(_lock_of(other), timeout=0):  # a live writer holds this lock
                other.unlink(missing_ok=True)
            _lock_of(other).unlink()
    with _draft_of(path) as draft:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        before_replacing()
        draft.replace(path)  # only once it is closed, as Windows demands


def _lock_of(draft: Path) -> Path:
    return draft.with_name(f"{draft.name}.lock")


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """Yield a temporary name beside `path`, which stays locked until its file is gone."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    with ExitStack() as stack:
        stack.callback(_lock_of(draft).unlink, missing_ok=True)
        with suppress(OSError, NotImplementedError):  # some network file systems have no locks
            stack.enter_context(FileLock(_lock_of(draft)))
        stack.callback(draft.unlink, missing_ok=True)
        yield draft
