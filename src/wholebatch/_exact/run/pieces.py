"""A split value that waits between sweeps. It may be read in other micro-batches than it was written in."""

from __future__ import annotations

from bisect import bisect
from typing import Any

import torch
from torch import Tensor

from wholebatch._exact.layout import Layout
from wholebatch._exact.spill import Copy, Spill, Waiting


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
        self._waiting: dict[int, Any] = {}

    def append(self, piece: Tensor, waiting: Waiting | None = None) -> None:
        """Nobody may write to `piece` afterwards."""
        self._waiting[len(self._edges) - 1] = piece if waiting is None else waiting
        self._edges.append(self._edges[-1] + piece.numel() // self._layout.outer)

    def send(self, piece: Tensor) -> Copy:
        """Appends it to the spill."""
        assert self._spill is not None
        self.append(piece, waiting := self._spill.put(flat(piece)))
        return waiting

    def on_device(self) -> list[Tensor]:
        return list(self._waiting.values())

    def has(self, batch: int, stop: int) -> bool:
        """Whether the samples before `stop` have been appended."""
        return self._run // batch * stop <= self._edges[-1]

    def _parts(self, batch: int, start: int, stop: int, last: bool) -> list[tuple[Any, int, int, int]]:
        """For each piece that holds some of those samples: it, its run's length, and the range wanted of that."""
        low, high, edges = self._run // batch * start, self._run // batch * stop, self._edges
        index, parts = bisect(edges, low) - 1, []
        while edges[index] < high:
            begin, end = edges[index : index + 2]
            piece = self._waiting.pop(index) if last and end <= high else self._waiting[index]
            parts.append((piece, end - begin, max(low - begin, 0), min(high, end) - begin))
            index += 1
        return parts

    def read(self, batch: int, start: int, stop: int, *, last: bool) -> Tensor:
        """The numbers of those samples. With `last`, nobody will ask for them or for earlier ones again."""
        parts, outer = self._parts(batch, start, stop, last), self._layout.outer
        _, length, first, after = parts[0]
        if len(parts) == 1 and after - first == length:
            whole: Tensor = parts[0][0]
            return whole
        rows = [flat(piece).view(outer, length)[:, first:after] for piece, length, first, after in parts]
        return (torch.cat(rows, 1) if len(rows) > 1 else rows[0]).contiguous().view(-1)

    def fetch(self, batch: int, start: int, stop: int, *, last: bool) -> tuple[Tensor, list[Copy]]:
        """The same from the spill, once those copies have ended."""
        parts, layout = self._parts(batch, start, stop, last), self._layout
        widths = [after - first for _, _, first, after in parts]
        found = torch.empty(layout.outer, sum(widths), dtype=layout.view.dtype, device=layout.device)
        places = found.split(widths, 1) if len(parts) > 1 else (found,)
        return found, [
            piece.copy_to(to, length, first) for (piece, length, first, _), to in zip(parts, places, strict=True)
        ]
