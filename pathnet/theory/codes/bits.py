"""Prefix-free codes for numbers, lists and subsets, and the bytes that hold them."""

import itertools
import math
import zlib
from collections.abc import Sequence

MAGIC = b"PNSC"
MOST_BYTES = 4096
MOST_POSITIONS = 2**17
"""Reading a subset takes one step for each position."""


def _width(count: int) -> int:
    return (count - 1).bit_length()


def require(holds: object, fault: str) -> None:
    """Raise ValueError for a code that breaks a rule of the format."""
    if not holds:
        raise ValueError(f"not a valid short code: {fault}")


class Writer:
    """Appends the fields of a code to a string of bits."""

    def __init__(self, in_features: int) -> None:
        self.bits, self.head = "", MAGIC + in_features.to_bytes(4, "big")

    def choice(self, value: int, count: int) -> None:
        """Write a value from 0 to count − 1, in ⌈log₂ count⌉ bits."""
        require(0 <= value < count, "a field is out of range")
        self.bits += bin(value + 2 ** _width(count))[3:]

    def natural(self, value: int, order: int = 0) -> None:
        """Write an exponential Golomb code. At order 0 it is Elias's γ(value + 1)."""
        digits = bin(value + 2**order)[2:]
        self.bits += "0" * (len(digits) - order - 1) + digits

    def signs(self, values: Sequence[int]) -> None:
        """Write one bit for the sign of each value that is not zero."""
        self.bits += "".join("01"[value < 0] for value in values if value)

    def signed(self, values: Sequence[int]) -> None:
        """Write each integer's absolute value, and then their signs."""
        for value in values:
            self.natural(abs(value), 2)
        self.signs(values)

    def subset(self, positions: Sequence[int], total: int) -> None:
        """Write sorted positions, whose count the reader knows, by their rank among such sets."""
        require(total <= MOST_POSITIONS, "it has too many positions")
        rank = sum(math.comb(position, index) for index, position in enumerate(positions, 1))
        self.choice(rank, math.comb(total, len(positions)))

    def naturals(self, values: Sequence[int]) -> None:
        """Write a list whose length the reader knows: its sum, and where the sum is cut."""
        if values:
            self.natural(sum(values))
            *cuts, total = (end + i for i, end in enumerate(itertools.accumulate(values)))
            self.subset(cuts, total)

    def sparse(self, values: Sequence[int]) -> None:
        """Write integers: how many are not zero, their positions, sizes and signs."""
        positions = [position for position, value in enumerate(values) if value]
        self.choice(len(positions), len(values) + 1)
        self.subset(positions, len(values))
        self.naturals([abs(values[position]) - 1 for position in positions])
        self.signs(values)

    def to_bytes(self) -> bytes:
        """Return the code. The header, padding and checksum follow from the task and the bits."""
        size = (len(self.bits) + 7) // 8
        require(size + 12 <= MOST_BYTES, f"it is longer than {MOST_BYTES} bytes")
        body = self.head + int(self.bits.ljust(8 * size, "0"), 2).to_bytes(size, "big")
        return body + zlib.crc32(body).to_bytes(4, "big")


class Reader:
    """Reads the fields of a code. Each method undoes the `Writer` method of the same name."""

    def __init__(self, code: bytes, in_features: int) -> None:
        if not isinstance(code, bytes | bytearray):
            raise TypeError(
                f"code is a {type(code).__name__}; expected bytes, such as a ShortCode's .code"
            )
        require(len(code) <= MOST_BYTES, f"it is longer than {MOST_BYTES} bytes")
        require(code.startswith(MAGIC), f"it does not begin with {MAGIC.decode()}")
        require(zlib.crc32(code[:-4]).to_bytes(4, "big") == code[-4:], "its checksum is wrong")
        if (own := int.from_bytes(code[4:8], "big")) != in_features:
            raise ValueError(
                f"the code is for {own} inputs, not {in_features}; pass data with {own} columns"
            )
        self.bits, self.used = "".join(f"{byte:08b}" for byte in code[8:-4]), 0

    def _take(self, width: int) -> int:
        self.used += width
        require(self.used <= len(self.bits), "it ends early")
        return int(self.bits[self.used - width : self.used] or "0", 2)

    def choice(self, count: int) -> int:
        value = self._take(_width(count))
        require(value < count, "a field is out of range")
        return value

    def natural(self, most: int, order: int = 0) -> int:
        width = order
        while not self._take(1):
            width += 1
        value = 2**width + self._take(width) - 2**order
        require(value <= most, "a field is out of range")
        return value

    def signs(self, sizes: Sequence[int]) -> list[int]:
        return [-size if size and self._take(1) else size for size in sizes]

    def signed(self, count: int, most: int) -> list[int]:
        return self.signs([self.natural(most, 2) for _ in range(count)])

    def subset(self, size: int, total: int) -> list[int]:
        require(total <= MOST_POSITIONS, "it has too many positions")
        least = min(size, total - size)  # C(total, least) ≥ (total / least) ^ least
        require(not least or least * math.log2(total / least) <= len(self.bits), "it ends early")
        ways = math.comb(total, size)
        rank, positions = self.choice(ways), []
        for position in reversed(range(total)):
            without = ways * (position + 1 - size) // (position + 1)  # C(position, size)
            if rank >= without:
                positions.append(position)
                rank, ways, size = rank - without, ways - without, size - 1
            else:
                ways = without
        return positions[::-1]

    def naturals(self, count: int) -> list[int]:
        if not count:
            return []
        total = self.natural(MOST_POSITIONS) + count - 1
        cuts = [-1, *self.subset(count - 1, total), total]
        return [after - before - 1 for before, after in itertools.pairwise(cuts)]

    def sparse(self, count: int) -> list[int]:
        positions = self.subset(self.choice(count + 1), count)
        values, sizes = [0] * count, [size + 1 for size in self.naturals(len(positions))]
        for position, value in zip(positions, self.signs(sizes), strict=True):
            values[position] = value
        return values

    def finish(self) -> int:
        """Return the number of bits read, if only the last byte's padding is left."""
        rest = self.bits[self.used :]
        require(len(rest) < 8 and "1" not in rest, "it goes on after its end")
        return self.used
