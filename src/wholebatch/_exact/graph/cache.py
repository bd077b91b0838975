"""Keeps graphs, and with each all that has been worked out from it: its row kernels, plans and programs.

Together those take about 2 KiB for each node, or 4 MiB for one length of a 16-layer Llama. Most lengths never come
again, so a graph has little room until a second step has asked for it.
"""

from __future__ import annotations

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from wholebatch._exact.graph.nodes import Graph
from wholebatch._exact.graph.recent import Recent

_Function = TypeVar("_Function", bound=Callable[..., Any])
_MOST_GRAPHS = 512  # in either pool, whichever steps have used them
_MOST_HASHES = 2048


class _Entry(NamedTuple):
    graph: Graph
    key: Hashable
    step: int  # that last used it


class _Pool:
    """So many `nodes`, and more if the latest so many `steps` have used them: a step must not evict its own."""

    def __init__(self, nodes: int, steps: int) -> None:
        self._room, self._steps = nodes, steps
        self.entries: OrderedDict[int, _Entry] = OrderedDict()  # by their keys' hashes, the latest last

    def take(self, number: int) -> _Entry | None:
        entry = self.entries.pop(number, None)
        self._room += len(entry.graph.nodes) if entry else 0
        return entry

    def put(self, number: int, entry: _Entry) -> None:
        self.entries[number], self._room = entry, self._room - len(entry.graph.nodes)
        while True:
            first, oldest = next(iter(self.entries.items()))
            if len(self.entries) <= _MOST_GRAPHS and (self._room >= 0 or oldest.step > entry.step - self._steps):
                return
            self.take(first)
            oldest.graph.known.clear()  # its plans refer back to it, and a cycle would wait for the collector


class Graphs:
    def __init__(self) -> None:
        self._lock, self.step = threading.RLock(), 0
        self.misses = 0  # of graphs, and of what follows from them
        self._new, self._repeated = _Pool(nodes=8_000, steps=2), _Pool(nodes=64_000, steps=8)
        self._seen: Recent[int] = Recent(_MOST_HASHES)  # the step in which each first came

    def find(self, key: Hashable, make: Callable[[], Graph]) -> Graph:
        number = hash(key)
        with self._lock:
            entry = self._new.take(number) or self._repeated.take(number)
            if entry is None or entry.key != key:
                entry, self.misses = _Entry(make(), key, 0), self.misses + 1
                entry.graph.known[self] = number
            self._put(number, entry)
        return entry.graph

    def keep(self, graph: Graph) -> None:
        """A step uses it without having looked for it."""
        with self._lock:
            number = graph.known.get(self)
            if number is not None and (entry := self._new.take(number) or self._repeated.take(number)) is not None:
                self._put(number, entry)

    def _put(self, number: int, entry: _Entry) -> None:
        if (first := self._seen.get(number)) is None:
            first = self._seen[number] = self.step
        (self._new if first == self.step else self._repeated).put(number, entry._replace(step=self.step))

    def clear(self) -> None:
        with self._lock:
            for pool in (self._new, self._repeated):
                for number, entry in list(pool.entries.items()):
                    pool.take(number)
                    entry.graph.known.clear()


graphs = Graphs()


def kept_with_its_graph(function: _Function) -> _Function:
    """As `functools.cache`, for a function of a graph whose other arguments are given by position."""

    @functools.wraps(function)
    def remembering(graph: Graph, /, *args: Any) -> Any:
        if (found := graph.known.get(key := (function, graph, *args))) is None:
            found = graph.known[key] = function(graph, *args)
            graphs.misses += 1
        return found

    return remembering  # type: ignore[return-value]
