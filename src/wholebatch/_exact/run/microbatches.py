"""A split value that waits between sweeps. It may be read in other micro-batches than it was written in."""

from __future__ import annotations

from bisect import bisect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholebatch._exact.graph.layout import Layout, Region, flat
from wholebatch._exact.run.offload import Copy, Offloader, Waiting
from wholebatch._torch.storage import restrider_on


class _Staged(NamedTuple):
    """A copy to a place with gaps. PyTorch would stage it in the side stream's own memory, which no plan can reuse."""

    place: Tensor
    stage: Tensor
    copy: Copy

    def wait(self) -> None:
        self.copy.wait()
        self.place.copy_(self.stage)


def _copy(source: Waiting, place: Tensor, length: int, first: int) -> Copy:
    if place.is_cpu or place.is_contiguous():
        return source.copy_to(place, length, first)
    stage = place.new_empty(place.shape)
    return _Staged(place, stage, source.copy_to(stage, length, first))


class Microbatches:
    """On the device, or with an `offloader` off it.

    Tiles are offloaded `by_rows`: with all the channels of a row together, so that any range of rows is one copy.
    """

    __slots__ = ("_edges", "_layout", "_offloader", "_outer", "_run", "_waiting", "size")

    def __init__(
        self, layout: Layout, size: tuple[int, int], offloader: Offloader | None = None, by_rows: bool = False
    ) -> None:
        self._layout, self._offloader, self._outer = layout, offloader, 1 if by_rows else layout.outer
        self.size = size  # the samples in each micro-batch, and in all
        self._run = layout.nbytes // layout.view.dtype.itemsize // self._outer
        self._edges = [0]  # of the micro-batches, within a run
        self._waiting: dict[int, Any] = {}

    def append(self, microbatch: Tensor, waiting: Waiting | None = None) -> None:
        """Nobody may write to it afterwards."""
        self._waiting[len(self._edges) - 1] = microbatch if waiting is None else waiting
        self._edges.append(self._edges[-1] + microbatch.numel() // self._outer)

    def packed(self, microbatch: Tensor) -> Tensor:
        """What to `send` for it."""
        return self._swapped(microbatch, packs=True)

    def unpacked(self, fetched: Tensor) -> Tensor:
        return self._swapped(fetched, packs=False)

    def _swapped(self, tensor: Tensor, *, packs: bool) -> Tensor:
        layout = self._layout
        if self._outer == layout.outer:
            return tensor
        row = layout.numel // layout.outer // layout.batch
        rows = tensor.numel() // layout.outer // row
        first, second = (layout.outer, rows) if packs else (rows, layout.outer)
        return restrider_on(layout.device)(tensor, (second, first, row), (row, second * row, 1), 0).contiguous()

    def send(self, microbatch: Tensor) -> Copy:
        """Appends it, off the device."""
        assert self._offloader is not None
        self.append(microbatch, waiting := self._offloader.put(flat(microbatch)))
        return waiting

    def on_device(self) -> list[Tensor]:
        return list(self._waiting.values())

    def clear(self) -> None:
        self._waiting.clear()

    def has(self, batch: int, stop: int) -> bool:
        """Whether the samples before `stop` have been appended."""
        return self._run // batch * stop <= self._edges[-1]

    def _parts(self, region: Region, spent: int) -> list[tuple[Any, int, int, int]]:
        """For each micro-batch that holds some of those samples: it, its run's length, and the range wanted of that."""
        sample, edges = self._run // region.batch, self._edges
        low, high = sample * region.start, sample * region.stop
        index, parts = bisect(edges, low) - 1, []
        while edges[index] < high:
            begin, end = edges[index : index + 2]
            found = self._waiting.pop(index) if end <= sample * spent else self._waiting[index]
            parts.append((found, end - begin, max(low - begin, 0), min(high, end) - begin))
            index += 1
        return parts

    def read(self, region: Region, spent: int) -> Tensor:
        """The numbers of those samples. Nobody will ask again for any before the `spent`-th."""
        (batch, start, stop), edges = region, self._edges
        sample = self._run // batch
        index = bisect(edges, sample * start) - 1
        if edges[index] == sample * start and edges[index + 1] == sample * stop:  # as it was written
            whole: Tensor = self._waiting.pop(index) if stop <= spent else self._waiting[index]
            return whole
        parts, outer, restrided = self._parts(region, spent), self._outer, restrider_on(self._layout.device)
        rows = [restrided(found, (outer, after - first), (length, 1), first) for found, length, first, after in parts]
        return torch.cat(rows, 1) if len(rows) > 1 else rows[0].contiguous()

    def fetch(self, region: Region, spent: int) -> tuple[Tensor, list[Copy]]:
        """The same from off the device, once those copies have ended."""
        parts, layout = self._parts(region, spent), self._layout
        widths = [after - first for _, _, first, after in parts]
        found = torch.empty(self._outer, sum(widths), dtype=layout.view.dtype, device=layout.device)
        places = found.split(widths, 1) if len(parts) > 1 else (found,)
        return found, [
            _copy(source, to, length, first) for (source, length, first, _), to in zip(parts, places, strict=True)
        ]
