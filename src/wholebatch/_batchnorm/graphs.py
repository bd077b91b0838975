"""Layers in a CUDA graph that the user has captured. A replay repeats their launches, and skips their Python.

So the graph's `replay` is given that Python to do. The moments lie at the same address after each replay. If the layer
is now in a window or paused, the captured update is undone, and the moments go where an eager forward's would.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from wholebatch._batchnorm.running import Running
from wholebatch._errors import WholebatchError, name
from wholebatch._torch import cuda, internals


class Captured(NamedTuple):
    """One training forward of one layer."""

    tracker: Any
    running: Running
    moments: Tensor
    updates: bool  # the graph has the update in it
    mask: object
    record: Callable[[Tensor], None]  # does with the moments what a forward would do now


def mask_of(tracker: Any) -> object:
    return tracker.masking and tracker.masking.block and tracker.masking.block.mask


def note(forward: Captured) -> None:
    graphs = cuda.capturing_graphs()
    for graph in graphs:
        if not isinstance(graph.replay, _Replay):
            graph.replay = _Replay(graph, is_sure=len(graphs) == 1)
            graph.reset = graph.replay.reset
        graph.replay.forwards.append(forward)


class _Replay:
    def __init__(self, graph: Any, *, is_sure: bool) -> None:
        self._graph, self._is_sure = weakref.ref(graph), is_sure
        self.forwards: list[Captured] = []

    def reset(self) -> None:
        graph: Any = self._graph()
        del graph.replay, graph.reset
        graph.reset()

    def __call__(self) -> None:
        graph: Any = self._graph()
        for x in self.forwards:
            if (mask := mask_of(x.tracker)) is not None and mask is not x.mask:
                raise WholebatchError(
                    f"{name(x.tracker.path)} is in a CUDA graph that was not captured with this mask. Capture it under "
                    "masked(), and copy each batch's mask into that same tensor."
                )
        changed = {x.tracker for x in self.forwards if not (x.updates and x.tracker.updates_at_once())}
        forwards = [x for x in self.forwards if x.tracker in changed]
        if forwards and not self._is_sure:
            raise WholebatchError(
                f"{name(forwards[0].tracker.path)} is pooled or paused, and this PyTorch does not say which of several "
                "CUDA graphs holds it. Make each torch.cuda.CUDAGraph() just before capturing it."
            )
        buffers = [buffer for x in forwards if x.updates for buffer in x.running[:3] if isinstance(buffer, Tensor)]
        before = [buffer.clone() for buffer in buffers]
        type(graph).replay(graph)
        if buffers:
            internals.copy_all(buffers, before)
        for x in forwards:
            x.record(x.moments.clone())
