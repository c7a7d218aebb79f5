"""Global and shared memory, with a record of who last read and wrote each byte.

Time is counted in intervals, and a new one begins with each block and at each barrier. Within one
interval warps run in any order, and blocks always do. So it is a race if a byte's value changes
while another warp uses it in the same interval, or another block in the same launch.

A stamp is an interval's number above one bit for each warp that took part in it.
"""

import ctypes

import numpy as np

MOST_WARPS = 8
WARP_BITS = 2**MOST_WARPS - 1
SHARED_BASE = 1024
SPACING = 40  # tensors lie 2^40 bytes apart, so no overrun reaches another
POISON = 0x7FA5  # in each two bytes of what nothing has written: a NaN that no instruction makes

UNWRITTEN, ARRIVING, UNFENCED = 1, 2, 4


class Fault(Exception):
    """The kernel did something that has no defined result."""


class Clock:
    def __init__(self):
        self.now = self.block_began = 0

    def barrier(self):
        self.now += WARP_BITS + 1

    def next_block(self):
        self.barrier()
        self.block_began = self.now


class Region:
    """Bytes from `first` to `end`. An access is of `size` bytes for each of several threads."""

    def __init__(self, name, first, end, clock):
        self.name, self.first, self.end, self.clock = name, first, end, clock
        room = -(-end // 16) * 16
        self.data, self.flags, self._warps = np.zeros((3, room), np.uint8)
        self.reads, self.writes = np.zeros((2, room), np.uint32)

    def locate(self, offsets, size):
        """The accesses as rows of a table that is `size` bytes wide."""
        low, high = int(offsets.min()), int(offsets.max()) + size
        if low < self.first or high > self.end:
            byte = (low if low < self.first else high - 1) - self.first
            raise Fault(
                f"out of bounds: byte {byte} of {self.name}, which has {self.end - self.first}"
            )
        if (offsets & (size - 1)).any():
            raise Fault(f"misaligned access of {size} bytes to {self.name}")
        return (offsets // size).astype(np.intp)

    def read(self, rows, size, warps, refused=UNWRITTEN | ARRIVING):
        """`warps` has the bit of each access's warp."""
        flags = int(np.bitwise_or.reduce(_get(self.flags, rows, size), None)) & refused
        if flags & ARRIVING:
            raise Fault(f"missing wait: {self.name} is read while a cp.async fills it")
        if flags & UNWRITTEN:
            raise Fault(f"unwritten bytes of {self.name} are read")
        if flags & UNFENCED:
            raise Fault(f"missing fence: a wgmma reads a store to {self.name}")
        stamps = _get(self.writes, rows, size)
        if stamps.any():
            own = warps[:, None]
            if ((stamps >= self.clock.now) & (stamps & own != own)).any():
                raise Fault(f"missing barrier: {self.name} is read after another warp's write")
            if self._of_other_blocks(stamps).any():
                raise Fault(f"race: {self.name} is read after another block's write")
        self.stamp(self.reads, rows, size, warps)
        return _get(self.data, rows, size)

    def write(self, rows, size, warps, values, flags=0):
        if (_get(self.flags, rows, size) & ARRIVING).any():
            raise Fault(f"missing wait: {self.name} is written while a cp.async fills it")
        changed, others = _get(self.data, rows, size) != values, ~warps[:, None]
        for record, deed in ((self.reads, "read"), (self.writes, "write")):
            stamps = _get(record, rows, size) * changed
            if ((stamps >= self.clock.now) & (stamps & others != 0)).any():
                raise Fault(f"missing barrier: {self.name} is written after another warp's {deed}")
            if self._of_other_blocks(stamps).any():
                raise Fault(f"race: {self.name} is written after another block's {deed}")
        _table(self.data, size)[rows] = values
        _table(self.flags, size)[rows] = flags
        if (_get(self.data, rows, size) != values).any():
            raise Fault(f"race: two threads write different values to one place in {self.name}")
        self.stamp(self.writes, rows, size, warps)

    def stamp(self, record, rows, size, warps):
        np.bitwise_or.at(self._warps, rows, warps)  # several warps may name one row
        together, self._warps[rows] = self._warps[rows, None], 0
        stamps = _get(record, rows, size)
        latest = np.maximum(stamps, self.clock.now) | together
        _table(record, size)[rows] = np.where(self._of_other_blocks(stamps), stamps, latest)

    def _of_other_blocks(self, stamps):
        return (stamps != 0) & (stamps < self.clock.block_began)


def _table(array, size):
    return array.reshape(-1, size)


def _get(array, rows, size):
    return _table(array, size).take(rows, 0)


class Shared(Region):
    """One block's. Copies into it and products out of it go on until they are waited for."""

    def __init__(self, size, clock):
        super().__init__("shared memory", SHARED_BASE, SHARED_BASE + size, clock)
        self.flags[:] = UNWRITTEN
        self._products = np.zeros(len(self.data) // 16, np.int16)  # in flight, on each 16 bytes

    def find(self, addresses, size):
        return self, self.locate(addresses, size)

    def write(self, rows, size, warps, values, flags=UNFENCED):
        if self._products[rows * size // 16].any():
            raise Fault("missing wait: shared memory is written while a wgmma reads it")
        super().write(rows, size, warps, values, flags)

    def begin_copy(self, rows, size, warps, values):
        """Returns what ends it."""
        self.write(rows, size, warps, values, ARRIVING)

        def end():
            _table(self.flags, size)[rows] = 0
            self.stamp(self.writes, rows, size, warps)

        return end

    def begin_product(self, rows, warps):
        """An operand's pieces of 16 bytes, and what ends their use."""
        values = self.read(rows, 16, warps, UNWRITTEN | ARRIVING | UNFENCED)
        self._products[rows] += 1

        def end():
            self._products[rows] -= 1
            self.stamp(self.reads, rows, 16, warps)

        return values, end

    def fence(self):
        self.flags &= ~np.uint8(UNFENCED)


class Global:
    """Copies of a launch's tensors. Those that overlap share a region."""

    def __init__(self, tensors):
        self.clock, self._spans, self._regions = Clock(), [], []
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1].data_ptr()):
            assert tensor.is_contiguous(), name
            start, stop = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
            if self._spans and start < self._spans[-1][2]:
                self._spans[-1][2] = max(stop, self._spans[-1][2])
            else:
                self._spans.append([name, start, stop, min(tensor.element_size(), 4)])
        for name, start, stop, width in self._spans:
            region = Region(name, start % 16, start % 16 + stop - start, self.clock)
            own, host = slice(region.first, region.end), _host_bytes(start, stop)
            poisoned = (host.view(np.uint16) == POISON).reshape(-1, width // 2).all(1)
            region.data[own], region.flags[own] = host, poisoned.repeat(width) * UNWRITTEN
            self._regions.append(region)

    def address(self, pointer):
        """Where a kernel finds what the host has at `pointer`."""
        for index, (_, start, stop, _) in enumerate(self._spans):
            if start <= pointer < stop:
                return (index + 1 << SPACING) + start % 16 + pointer - start
        assert pointer == 0, "a pointer to none of the launch's tensors"
        return 0

    def find(self, addresses, size):
        number = round(int(addresses[0]) / 2**SPACING)
        if not 1 <= number <= len(self._regions):
            raise Fault(f"out of bounds: no tensor is at {int(addresses[0]):#x}")
        region = self._regions[number - 1]
        return region, region.locate(addresses - (number << SPACING), size)

    def write_back(self):
        for (_, start, stop, _), region in zip(self._spans, self._regions, strict=True):
            if region.writes.any():
                _host_bytes(start, stop)[:] = region.data[region.first : region.end]


def _host_bytes(start, stop):
    return np.frombuffer((ctypes.c_uint8 * (stop - start)).from_address(start), np.uint8)
