"""Counting shared memory's bank conflicts, and the sectors of global memory that are wasted.

Both follow from the addresses that a warp's lanes name in one instruction, by the rules of the CUDA
programming guide:

- Shared memory has 32 banks of four bytes. A warp's access is served in phases of up to 128 bytes,
  and a phase takes as many wavefronts as its busiest bank has distinct words.
- Global memory moves in aligned sectors of 32 bytes, however little of one is asked for.

These are counts, and no times: caches are left out, and so are the operands that a wgmma reads.
"""

from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

LANES, BANKS, WORD_BYTES, SECTOR_BYTES = 32, 32, 4, 32

counters = []
"""Those of each `counting` context that is open."""


@dataclass
class Count:
    """The wavefronts or sectors that some accesses took, and the fewest that hold their bytes."""

    taken: int = 0
    fewest: int = 0

    @property
    def ratio(self):
        return self.taken / self.fewest if self.fewest else 1.0


@dataclass
class Traffic:
    """The accesses of one kernel's main loop."""

    wavefronts: Count = field(default_factory=Count)
    sectors: Count = field(default_factory=Count)
    bytes_moved: int = 0  # to or from global memory
    accesses: int = 0  # that moved them, one for each thread and instruction

    @property
    def bytes_per_access(self):
        return self.bytes_moved / self.accesses

    def add(self, space, threads, addresses, size):
        if space == "shared":
            count, (taken, fewest) = self.wavefronts, wavefronts(threads, addresses, size)
        else:
            count, (taken, fewest) = self.sectors, sectors(threads, addresses, size)
            self.bytes_moved += size * len(threads)
            self.accesses += len(threads)
        count.taken += taken
        count.fewest += fewest


def _distinct(groups, values):
    """Each distinct pair once, as two arrays."""
    return np.unique(np.stack([groups, values]).astype(np.int64), axis=1)


def wavefronts(threads, addresses, size):
    """Those that accesses of `size` bytes take, and their number if no banks conflicted."""
    words_each = max(1, size // WORD_BYTES)
    phases = threads // (BANKS // words_each)
    words = addresses[:, None] // WORD_BYTES + np.arange(words_each)
    phases, words = _distinct(phases.repeat(words_each), words.ravel())
    words_in_bank = np.zeros((phases.max() + 1, BANKS), np.int64)
    np.add.at(words_in_bank, (phases, words % BANKS), 1)
    return int(words_in_bank.max(1).sum()), len(np.unique(phases))


def sectors(threads, addresses, size):
    """Those that accesses of `size` bytes touch, and the fewest that could hold their bytes."""
    warps, addresses = _distinct(threads // LANES, addresses)
    touched = _distinct(warps, addresses // SECTOR_BYTES).shape[1]
    return touched, int(np.ceil(np.bincount(warps) * size / SECTOR_BYTES).sum())


def main_loop(entry):
    """The indices of the instructions in each loop that multiplies on the tensor cores."""
    inside = set()
    for end, each in enumerate(entry.instructions):
        if each.name == "bra" and (start := entry.labels[each.operands[0]]) <= end:
            body = range(start, end + 1)
            if any(entry.instructions[index].name in ("mma", "wgmma") for index in body):
                inside.update(body)
    return inside


@contextmanager
def counting():
    """Yields a dictionary, which gets the `Traffic` of each emulated kernel under its name."""
    counters.append(found := defaultdict(Traffic))
    try:
        yield found
    finally:
        counters.pop()
