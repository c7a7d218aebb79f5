"""Seeds, and the lock on PyTorch's global generator."""

import reprlib
import threading
from numbers import Integral

import torch

LOCK_SECONDS = 10

global_generator = threading.RLock()
"""Held while `fit` has put a loader's state into the global generator, or a seed is drawn."""


def drawn() -> int:
    """Draw a seed from the caller's state, and not from a loader's in another thread's `fit`."""
    is_locked = global_generator.acquire(timeout=LOCK_SECONDS)  # that loader may wait for us
    try:
        return int(torch.randint(2**31, (), device="cpu"))
    finally:
        if is_locked:
            global_generator.release()


def checked(seed: int | None) -> int:
    """Check a seed. In place of None, draw one."""
    if seed is None:
        return drawn()
    if not isinstance(seed, Integral) or seed < 0:
        error = ValueError if isinstance(seed, Integral) else TypeError
        raise error(f"seed is {reprlib.repr(seed)}; it must be None or an integer from 0 up")
    return int(seed)
