"""Plays a program's allocations through a model of PyTorch's caching allocator, to see what it would reserve.

The allocator asks CUDA for a segment whenever no cached block is large enough, and never joins two segments. A step
that makes and frees tensors of many sizes therefore reserves up to half as much again as it holds. Given one large
segment to begin with, it cuts every tensor from that and joins the gaps again. Only gaps that are too small are then
lost, and since the allocator is deterministic, this finds out beforehand whether too many are.

The sizes are those of c10/cuda/CUDACachingAllocator.cpp, at its default settings.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

SMALL = 2**20  # bytes. Tensors up to this size have segments of their own
PAGE = 2 * 2**20  # such a segment, and the unit of all others
LEAST_EXACT = 10 * 2**20  # a smaller request that is not small gets a segment of twice this
_UNIT = 512

Event = tuple[Hashable, int]  # a tensor's name, and its bytes when it is made or 0 when it is freed


class Block(NamedTuple):
    segment: int
    address: int
    nbytes: int
    small: bool
    free: bool


class _Pool:
    def __init__(self, small: bool) -> None:
        self._small, self.grown = small, 0
        self._free: list[tuple[int, int]] = []  # (bytes, address), in the order in which the allocator searches
        self._starting: dict[int, int] = {}  # the bytes of the free block that starts at each address
        self._ending: dict[int, int] = {}

    def release(self, address: int, nbytes: int) -> None:
        if (after := self._starting.get(address + nbytes)) is not None:
            self._remove(address + nbytes, after)
            nbytes += after
        if (before := self._ending.get(address)) is not None:
            self._remove(address - before, before)
            address, nbytes = address - before, nbytes + before
        insort(self._free, (nbytes, address))
        self._starting[address] = self._ending[address + nbytes] = nbytes

    def _remove(self, address: int, nbytes: int) -> None:
        del self._free[bisect_left(self._free, (nbytes, address))]
        del self._starting[address], self._ending[address + nbytes]

    def take(self, nbytes: int) -> tuple[int, int]:
        """The smallest block that will do, cut unless too little would be left."""
        if (index := bisect_left(self._free, (nbytes, -(2**90)))) < len(self._free):
            size, address = self._free[index]
            self._remove(address, size)
        else:
            size = PAGE if self._small else 2 * LEAST_EXACT if nbytes < LEAST_EXACT else -(-nbytes // PAGE) * PAGE
            self.grown += size
            address = -2 * self.grown
        if size - nbytes < (_UNIT if self._small else SMALL + 1):
            return address, size
        self.release(address + nbytes, size - nbytes)
        return address, nbytes


def growth(events: Iterable[Event], free: Iterable[Block], held: Mapping[Hashable, Block]) -> tuple[int, int]:
    """The bytes that the allocator would reserve for large and for small tensors, beyond the `free` blocks."""
    pools = _Pool(False), _Pool(True)
    # Segments are moved apart, since two that happen to touch are never joined.
    live = {name: (pools[x.small], (x.segment << 64) + x.address, x.nbytes) for name, x in held.items()}
    for block in free:
        pools[block.small].release((block.segment << 64) + block.address, block.nbytes)
    for name, nbytes in events:
        if nbytes:
            nbytes = -(-nbytes // _UNIT) * _UNIT
            pool = pools[nbytes <= SMALL]
            live[name] = pool, *pool.take(nbytes)
        elif name in live:
            pool, address, nbytes = live.pop(name)
            pool.release(address, nbytes)
    return pools[0].grown, pools[1].grown
