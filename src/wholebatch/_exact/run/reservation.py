"""Holds a step to its budget in reserved memory, which is what a CUDA device really loses.

Before a program runs, what is left of the budget is reserved as one segment, and handed straight to PyTorch's cache.
The program is first played through the blocks that would then be free: see `plan.addresses`. The segment is nothing
special, so the user's tensors share it, and `torch.cuda.empty_cache()` gives it back.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from wholebatch._exact.graph.recent import Recent
from wholebatch._exact.lower.program import Program
from wholebatch._exact.plan.addresses import LEAST_EXACT, PAGE, Block, growth
from wholebatch._exact.run.allocations import allocations
from wholebatch._exact.run.workspaces import Workspaces
from wholebatch._torch import allocator, dispatch
from wholebatch._torch.storage import storage_of

LEAST = 64 * 2**20  # bytes. In a smaller budget the allocator's own units, of up to 20 MiB, decide what is reserved
_UNSEEN = 2 * PAGE  # left for small tensors that no program makes, such as the updates of running statistics
_STEPS = 64  # in each of which a segment that is too small grows by its size over this
_MOST_STATES = 32  # of the allocator, in which each program is known to fit

Stored = Mapping[int, Sequence[Tensor]]  # the micro-batches that are on the device already, by their slots


def _blocks(device: torch.device, stored: Stored) -> tuple[list[Block], dict[Hashable, Block]] | None:
    """Those that are free, and those of the stored micro-batches."""
    if (found := allocator.blocks(device)) is None:
        return None
    blocks = {block.address: block for block in map(Block._make, found)}
    addresses = {(slot, i): storage_of(x).data_ptr() for slot, xs in stored.items() for i, x in enumerate(xs)}
    return [x for x in blocks.values() if x.free], {name: blocks[at] for name, at in addresses.items() if at in blocks}


class Reservation:
    def __init__(self) -> None:
        self.workspaces = Workspaces()
        self._device: torch.device | None = None
        self._taken = self._opening = 0  # what earlier steps have added to the cache, and what was reserved at this one
        self._cached = 0  # of that, what was free
        self._good: weakref.WeakKeyDictionary[Program, Recent[bool]] = weakref.WeakKeyDictionary()
        self._asked: weakref.WeakKeyDictionary[Program, tuple[int, bool]] = weakref.WeakKeyDictionary()

    def open(self, device: torch.device, gradients: int, counts_the_cache: bool) -> None:
        """A step begins. What has been put in its memory since the last, such as an optimizer's state, is not its own.

        The `gradients` that earlier steps have left are. A budget of what is free `counts_the_cache` as part of itself.
        """
        self._device = device if allocator.is_caching(device) else None
        if self._device is not None:
            self._opening, allocated, *_ = allocator.state(device)
            self._cached = self._opening - allocated
            self._taken = self._cached if counts_the_cache else min(self._taken, self._cached + gradients)

    def close(self) -> None:
        if self._device is not None:
            reserved = allocator.state(self._device)[0]
            self._taken, self._opening = max(self._taken + reserved - self._opening, 0), reserved

    def start_afresh(self) -> None:
        """Before a refusal: it may be only the blocks that others have left which are too small."""
        torch.cuda.empty_cache()
        self._taken = min(self._taken, self._cached)

    def applies(self, limit: int) -> bool:
        return self._device is not None and limit >= LEAST

    def is_ready_for(self, program: Program, stored: Stored) -> bool:
        """`secure`, as it was asked the last time that the program ran."""
        asked = self._asked.get(program)
        return asked is None or self.secure(program, asked[0], stored, lasts=asked[1])

    def secure(self, program: Program, limit: int, stored: Stored, *, lasts: bool) -> bool:
        """Whether the program can run with the device losing at most `limit`. If so, its memory is then cached.

        It `lasts` if a backward pass is to follow, which will need the rest.
        """
        device, good = self._device, self._good.setdefault(program, Recent(_MOST_STATES))
        assert device is not None
        self._asked[program] = limit, lasts
        if good.get((allocator.state(device), limit)):
            return True
        # A workspace can be measured only in memory that is ours already.
        while fits := self._reserve(program, device, limit, stored, lasts):
            if not dispatch.under(None, self.workspaces.measure, program, device):
                good[allocator.state(device), limit] = True
                break
        return fits

    def least_for(self, program: Program, stored: Stored) -> int:
        """The least that the device can lose to it, with what it has lost to the step already."""
        assert self._device is not None
        self.start_afresh()
        free, held = _blocks(self._device, stored) or ([], {})
        events = allocations(program, self._device, self.workspaces.of)
        size, small = max(program.plan.peak, LEAST_EXACT), growth(events, free, held)[1]
        while growth(events, [*free, Block(-1, 0, size, False, True)], held)[0]:
            size += size // _STEPS + PAGE
        return self._taken + allocator.state(self._device)[0] - self._opening + size + small + _UNSEEN

    def _reserve(self, program: Program, device: torch.device, limit: int, stored: Stored, lasts: bool) -> bool:
        if (found := _blocks(device, stored)) is None:
            return True
        (free, held), events = found, allocations(program, device, self.workspaces.of)
        left = max(limit - self._taken - (allocator.state(device)[0] - self._opening), 0)
        large, small = growth(events, free, held)
        size = (left - small - _UNSEEN) // PAGE * PAGE
        worthwhile = (large or lasts) and size >= LEAST_EXACT
        if worthwhile and not growth(events, [*free, Block(-1, 0, size, False, True)], held)[0]:
            # A block that is cached already would be cut instead, so those are held meanwhile.
            sizes = [*sorted((block.nbytes for block in free if block.nbytes >= size), reverse=True), size]
            with suppress(torch.OutOfMemoryError):  # the budget is more than the device has
                dispatch.under(None, lambda: [torch.empty(n, dtype=torch.uint8, device=device) for n in sizes])
            return True
        return large + small <= left + _UNSEEN * (not large)
