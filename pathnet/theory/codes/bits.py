"""Prefix-free codes for numbers, lists and subsets, and the bytes that hold them."""

import itertools
import math
import zlib
from collections.abc import Sequence

MAGIC = b"PNSC"
MOST_BYTES = 4096
MOST_PLACES = 2**17
"""Reading a subset takes one step for each place."""


def _width(count: int) -> int:
    return (count - 1).bit_length()


def require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(f"not a valid short code: {fault}")


class Writer:
    def __init__(self, in_features: int) -> None:
        self.bits, self.head = "", MAGIC + in_features.to_bytes(4, "big")

    def choice(self, value: int, count: int) -> None:
        """One of 0 to count − 1, in ⌈log₂ count⌉ bits."""
        require(0 <= value < count, "a field is out of range")
        self.bits += bin(value + 2 ** _width(count))[3:]

    def natural(self, value: int, order: int = 0) -> None:
        """The exponential Golomb code. At order 0 it is Elias's γ(value + 1)."""
        digits = bin(value + 2**order)[2:]
        self.bits += "0" * (len(digits) - order - 1) + digits

    def signs(self, values: Sequence[int]) -> None:
        self.bits += "".join("01"[value < 0] for value in values if value)

    def signed(self, values: Sequence[int]) -> None:
        for value in values:
            self.natural(abs(value), 2)
        self.signs(values)

    def subset(self, places: Sequence[int], total: int) -> None:
        """Rising places, whose number the reader knows, by their rank among all such."""
        require(total <= MOST_PLACES, "it has too many places")
        rank = sum(math.comb(place, index) for index, place in enumerate(places, 1))
        self.choice(rank, math.comb(total, len(places)))

    def naturals(self, values: Sequence[int]) -> None:
        """A list whose length the reader knows: its sum, and then where the sum is cut."""
        if values:
            self.natural(sum(values))
            *cuts, total = (end + i for i, end in enumerate(itertools.accumulate(values)))
            self.subset(cuts, total)

    def sparse(self, values: Sequence[int]) -> None:
        """Whole numbers: how many are not zero, where, how large, and their signs."""
        places = [place for place, value in enumerate(values) if value]
        self.choice(len(places), len(values) + 1)
        self.subset(places, len(values))
        self.naturals([abs(values[place]) - 1 for place in places])
        self.signs(values)

    def to_bytes(self) -> bytes:
        """The task and the bits fix the head, the padding and the checksum, so those are free."""
        size = (len(self.bits) + 7) // 8
        require(size + 12 <= MOST_BYTES, f"it is longer than {MOST_BYTES} bytes")
        body = self.head + int(self.bits.ljust(8 * size, "0"), 2).to_bytes(size, "big")
        return body + zlib.crc32(body).to_bytes(4, "big")


class Reader:
    """Each method reads what the `Writer`'s of that name wrote."""

    def __init__(self, code: bytes, in_features: int) -> None:
        if not isinstance(code, bytes | bytearray):
            raise TypeError(f"code is a {type(code).__name__}; expected bytes")
        require(len(code) <= MOST_BYTES, f"it is longer than {MOST_BYTES} bytes")
        require(code.startswith(MAGIC), f"it does not begin with {MAGIC.decode()}")
        require(zlib.crc32(code[:-4]).to_bytes(4, "big") == code[-4:], "its checksum is wrong")
        if (own := int.from_bytes(code[4:8], "big")) != in_features:
            raise ValueError(f"the code is for {own} inputs, not {in_features}")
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
        require(total <= MOST_PLACES, "it has too many places")
        least = min(size, total - size)  # C(total, least) ≥ (total / least) ^ least
        require(not least or least * math.log2(total / least) <= len(self.bits), "it ends early")
        ways = math.comb(total, size)
        rank, places = self.choice(ways), []
        for place in reversed(range(total)):
            without = ways * (place + 1 - size) // (place + 1)  # C(place, size)
            if rank >= without:
                places.append(place)
                rank, ways, size = rank - without, ways - without, size - 1
            else:
                ways = without
        return places[::-1]

    def naturals(self, count: int) -> list[int]:
        if not count:
            return []
        total = self.natural(MOST_PLACES) + count - 1
        cuts = [-1, *self.subset(count - 1, total), total]
        return [after - before - 1 for before, after in itertools.pairwise(cuts)]

    def sparse(self, count: int) -> list[int]:
        places = self.subset(self.choice(count + 1), count)
        values, sizes = [0] * count, [size + 1 for size in self.naturals(len(places))]
        for place, value in zip(places, self.signs(sizes), strict=True):
            values[place] = value
        return values

    def finish(self) -> int:
        """The number of bits read. Only the last byte's padding may be left."""
        rest = self.bits[self.used :]
        require(len(rest) < 8 and "1" not in rest, "it goes on after its end")
        return self.used
