"""How a micro-batch of some size sees each operand of a node."""

from __future__ import annotations

from wholebatch._exact.graph.calls import Call, Made, Read
from wholebatch._exact.graph.layout import Split, View, narrowed
from wholebatch._exact.graph.nodes import Node
from wholebatch._exact.lower.program import Whole


def call_of(node: Node) -> Call:
    assert node.call is not None
    return node.call


def is_part(read: Read) -> bool:
    return read.layout is not None and read.layout.batch > 0


def read_view(call: Call, read: Read, samples: int) -> View:
    """Of a split value. If the read has a reach, those are its own rows."""
    assert read.layout is not None
    assert read.split is not None
    return narrowed(read.layout, read.view, read.split, read.reach.rows if read.reach else call.batch, samples)


def made_view(call: Call, made: Made, samples: int) -> View:
    if type(made.placement) is Split:
        return narrowed(made.layout, made.layout.view, made.placement, call.batch, samples)
    return made.layout.view


def whole(index: int, node: Node, which: int) -> Whole:
    read = call_of(node).reads[which]
    view = None if read.layout is None or read.view == read.layout.view else read.view
    return Whole(node.reads[which], index, which, view, read.split)
