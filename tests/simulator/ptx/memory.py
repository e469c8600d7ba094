"""Global and shared memory, which refuse the accesses that would be faults or races on a GPU.

`cells` are byte positions [accesses, bytes], and `warps` [accesses] says who makes each access.
"""

import ctypes
from collections import deque

import numpy as np

# The system keeps the first KiB of shared memory.
SHARED_START = 1024
NOBODY, SEVERAL = -1, 99


class Fault(Exception):
    """The kernel did something wrong, or something that the emulator does not know."""


class GlobalMemory:
    """The (address, bytes) regions of a launch's tensors. Nothing else may be touched."""

    def __init__(self, regions):
        self.regions = [
            (start, np.frombuffer((ctypes.c_uint8 * size).from_address(start), np.uint8))
            for start, size in regions
        ]

    def read(self, addresses, size):
        region, cells = self._locate(addresses, size)
        return region[cells]

    def write(self, addresses, data):
        region, cells = self._locate(addresses, data.shape[1])
        region[cells] = data

    def _locate(self, addresses, size):
        if (addresses % size).any():
            raise Fault("misaligned global address")
        lowest, end = int(addresses.min()), int(addresses.max()) + size
        for start, region in self.regions:
            if start <= lowest and end <= start + len(region):
                return region, (addresses - start)[:, None] + np.arange(size)
        raise Fault("global access out of bounds")


class AsyncGroups:
    """Asynchronous operations, which PTX commits in groups and waits for oldest first."""

    def __init__(self):
        self.open, self.committed = [], deque()

    def commit(self):
        self.committed.append(self.open)
        self.open = []

    def finished(self, still_pending):
        while len(self.committed) > still_pending:
            yield from self.committed.popleft()


class SharedMemory:
    """Remembers which warp wrote and read each byte since the last barrier."""

    def __init__(self, size):
        size += SHARED_START
        self.bytes = np.full(size, 0xFF, np.uint8)  # NaN in every float type
        self.writer = np.full(size, NOBODY, np.int8)
        self.reader = np.full(size, NOBODY, np.int8)
        self.in_flight = np.zeros(size, bool)
        self.product_reads = np.zeros(size, np.int16)
        self.copies, self.products = AsyncGroups(), AsyncGroups()

    def cells(self, addresses, size):
        if (addresses % size).any():
            raise Fault("misaligned shared address")
        if addresses.min() < SHARED_START or addresses.max() + size > len(self.bytes):
            raise Fault("shared access out of bounds")
        return addresses[:, None] + np.arange(size)

    def barrier(self):
        self.writer.fill(NOBODY)
        self.reader.fill(NOBODY)

    def read(self, cells, warps):
        warps = np.broadcast_to(warps[:, None], cells.shape)
        self._check_visible(cells, warps)
        earlier = self.reader[cells]
        self.reader[cells] = warps
        # Where several warps read a byte in this one access, only one of them was recorded.
        by_others = ((earlier != NOBODY) & (earlier != warps)) | (self.reader[cells] != warps)
        self.reader[cells[by_others]] = SEVERAL
        return self.bytes[cells]

    def write(self, cells, warps, data):
        reader = self.reader[cells]
        if ((reader != NOBODY) & (reader != warps[:, None]) & (self.bytes[cells] != data)).any():
            raise Fault("race: a write over another warp's read, with no barrier")
        if self.product_reads[cells].any():
            raise Fault("race: a write under a running wgmma")
        self.bytes[cells] = data
        self.writer[cells] = warps[:, None]

    def start_copy(self, cells, warps, data):
        self.write(cells, warps, data)
        self.in_flight[cells] = True
        self.copies.open.append((cells, warps))

    def wait_for_copies(self, still_pending):
        for cells, warps in self.copies.finished(still_pending):
            self.in_flight[cells] = False
            self.writer[cells] = warps[:, None]

    def start_product(self, cells):
        """Read an operand of a wgmma, which goes on reading it until it is waited for."""
        self._check_visible(cells, SEVERAL)
        self.product_reads[cells] += 1
        self.products.open.append(cells)
        return self.bytes[cells]

    def wait_for_products(self, still_pending):
        for cells in self.products.finished(still_pending):
            self.product_reads[cells] -= 1
            self.reader[cells] = SEVERAL

    def _check_visible(self, cells, warps):
        if self.in_flight[cells].any():
            raise Fault("race: a read of an asynchronous copy that was not waited for")
        writer = self.writer[cells]
        if ((writer != NOBODY) & (writer != warps)).any():
            raise Fault("race: a read of another warp's write, with no barrier")
