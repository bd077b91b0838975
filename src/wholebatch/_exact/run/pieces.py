"""A split value that waits between sweeps. It may be read in other micro-batches than it was written in."""

from __future__ import annotations

from bisect import bisect
from typing import Any

import torch
from torch import Tensor

from wholebatch._exact.layout import Layout
from wholebatch._exact.run.spill import Spill, Waiting


def flat(dense: Tensor) -> Tensor:
    """A dense tensor's numbers, in the order of its memory."""
    return dense.as_strided((dense.numel(),), (1,))


def window(whole: Tensor, layout: Layout, batch: int, start: int, stop: int) -> Tensor:
    """The part of a dense tensor's memory that holds those of its `batch` samples, as (outer, numbers)."""
    run = whole.numel() // layout.outer
    sample = run // batch
    offset = whole.storage_offset() + start * sample
    return whole.as_strided((layout.outer, (stop - start) * sample), (run, 1), offset)


class Pieces:
    """On the device, or with `spill` there."""

    def __init__(self, layout: Layout, size: tuple[int, int], spill: Spill | None = None) -> None:
        self._layout, self._spill = layout, spill
        self.size = size  # the samples in each piece, and in all
        self._run = layout.nbytes // layout.view.dtype.itemsize // layout.outer
        self._edges = [0]  # of the pieces, within a run
        self._waiting: dict[int, Tensor | Waiting] = {}

    def append(self, piece: Tensor) -> None:
        """Nobody may write to `piece` afterwards."""
        self._waiting[len(self._edges) - 1] = piece if self._spill is None else self._spill.put(flat(piece))
        self._edges.append(self._edges[-1] + piece.numel() // self._layout.outer)

    def read(self, batch: int, start: int, stop: int, *, last: bool) -> Tensor:
        """The numbers of those samples. With `last`, nobody will ask for them or for earlier ones again."""
        low, high, edges, outer = self._run // batch * start, self._run // batch * stop, self._edges, self._layout.outer
        index = bisect(edges, low) - 1
        parts: list[tuple[Any, int, int, int]] = []  # a piece, its run's length, and the range wanted of that
        while edges[index] < high:
            begin, end = edges[index : index + 2]
            piece = self._waiting.pop(index) if last and end <= high else self._waiting[index]
            if (begin, end) == (low, high) and isinstance(piece, Tensor):
                return piece
            parts.append((piece, end - begin, max(low - begin, 0), min(high, end) - begin))
            index += 1
        if self._spill is None:
            rows = [flat(piece).view(outer, length)[:, first:after] for piece, length, first, after in parts]
            return (torch.cat(rows, 1) if len(rows) > 1 else rows[0]).contiguous().view(-1)
        found = torch.empty(outer, high - low, dtype=self._layout.view.dtype, device=self._layout.device)
        places = found.split([after - first for _, _, first, after in parts], 1) if len(parts) > 1 else (found,)
        for (piece, length, first, _), place in zip(parts, places, strict=True):
            piece.copy_to(place, length, first)
        return found

    def moved(self, spill: Spill) -> Pieces:
        spilled = Pieces(self._layout, self.size, spill)
        for piece in self._waiting.values():
            assert isinstance(piece, Tensor)
            spilled.append(piece)
        return spilled
