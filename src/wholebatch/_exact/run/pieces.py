"""A split value that waits between sweeps. It may be read in other micro-batches than it was written in."""

from __future__ import annotations

from bisect import bisect

import torch
from torch import Tensor

from wholebatch._exact.layout import Layout
from wholebatch._exact.run.spill import Waiting


def flat(dense: Tensor) -> Tensor:
    """A dense tensor's numbers, in the order of its memory."""
    return dense.as_strided((dense.numel(),), (1,))


def window(whole: Tensor, layout: Layout, batch: int, start: int, stop: int) -> Tensor:
    """The part of a whole value's memory that holds those samples, as (outer, numbers)."""
    run = whole.numel() // layout.outer
    sample = run // batch
    return whole.as_strided((layout.outer, (stop - start) * sample), (run, 1), start * sample)


class Pieces:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._run = layout.nbytes // layout.view.dtype.itemsize // layout.outer
        self._edges = [0]  # of the pieces, within a run
        self._waiting: dict[int, Waiting] = {}

    def append(self, waiting: Waiting, numel: int) -> None:
        self._waiting[len(self._edges) - 1] = waiting
        self._edges.append(self._edges[-1] + numel // self._layout.outer)

    def read(self, batch: int, start: int, stop: int, *, last: bool) -> Tensor:
        """The numbers of those samples. With `last`, nobody will ask for them or for earlier ones again."""
        low, high, edges = self._run // batch * start, self._run // batch * stop, self._edges
        index, parts = bisect(edges, low) - 1, []
        while edges[index] < high:
            begin, end = edges[index : index + 2]
            piece = (self._waiting.pop(index) if last and end <= high else self._waiting[index]).get()
            if (begin, end) == (low, high):
                return piece
            parts.append(piece.view(self._layout.outer, -1)[:, max(low - begin, 0) : high - begin])
            index += 1
        return torch.cat(parts, 1).view(-1)

    def join(self) -> Tensor:
        whole = self._layout.empty()
        for index, waiting in self._waiting.items():
            part = window(whole, self._layout, self._run, *self._edges[index : index + 2])
            part.copy_(waiting.get().view(part.shape))
        return whole
