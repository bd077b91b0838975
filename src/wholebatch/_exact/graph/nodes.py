"""The work that a step has deferred, as a graph. Nodes and values are numbered in the order of the program."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from wholebatch._exact.graph.calls import TILED, Call, Cost
from wholebatch._exact.graph.layout import Layout
from wholebatch._exact.graph.recent import Recent

_MOST_KNOWN = 64  # results for one graph. It has a few for each budget and model


class Node(NamedTuple):
    """An operator. The planner reads only the numbers, so a forecast can make nodes that have no `call`."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    batch: int  # 0 if it runs whole
    microbatch: int  # the most samples that it may take at once
    cheap: bool
    backward: bool
    repeated: bool  # an earlier plan ran it too
    ordered: bool
    cost: Cost = Cost()
    overwrites: int | None = None  # the input whose memory its first output takes, if nothing else needs that
    role: str = ""  # what its backward is like
    weight_gradient_bytes: int = 0
    mirrors: int | None = None  # in a forecast, the node whose backward it is
    call: Call | None = None
    reads: tuple[int | None, ...] = ()  # the value for each of the call's reads. None for a real tensor
    made: tuple[int | None, ...] = ()  # and for each thing that it makes. None if nobody wants it
    tiled: bool = False  # its samples are rows
    halos: tuple[tuple[int, float, float], ...] = ()  # for an input, the shares of it that are read on either side
    kernel: Any = None  # in place of a `call`, if it stands for several that treat rows alone
    covers: tuple[int, ...] = ()  # the nodes whose work it has taken over


class Slot(NamedTuple):
    """A value. If no node makes it, it exists already."""

    nbytes: int
    split: bool
    outlives: bool  # something that is not in the graph may yet ask for it
    held: tuple[int, int] | None = None  # if it is on the device: the samples in each micro-batch, and in all
    offloaded: bool = False
    gradient: bool = False  # a parameter's
    interleaved: bool = False  # a range of its samples is not a range of its memory
    layout: Layout | None = None


@dataclass(frozen=True, eq=False)
class Graph:
    """Steps that repeat get the same object, so plans and programs are found by its identity."""

    nodes: tuple[Node, ...]
    slots: tuple[Slot, ...]
    known: Recent[Any] = field(default_factory=lambda: Recent(_MOST_KNOWN), repr=False)  # see `cache`

    def changed(self, nodes: Iterable[Node], slots: Iterable[Slot] | None = None) -> Graph:
        """One that follows from this. What is worked out from it lasts as long as this is kept."""
        return Graph(tuple(nodes), self.slots if slots is None else tuple(slots), self.known)

    @functools.cached_property
    def held(self) -> int:
        """The bytes of it that are on the device already."""
        return sum(slot.nbytes for slot in self.slots if slot.held)

    @functools.cached_property
    def has_stored(self) -> bool:
        return any(slot.held or slot.offloaded for slot in self.slots)

    @functools.cached_property
    def is_tiled(self) -> bool:
        return any(node.call is not None and node.call.grain == TILED for node in self.nodes)
