"""How a micro-batch of some size sees each operand of a node."""

from __future__ import annotations

from wholebatch._exact.graph.calls import Call, Made, Read
from wholebatch._exact.graph.layout import ALIGNMENT, Sizes, Split, View, narrowed
from wholebatch._exact.graph.nodes import Node
from wholebatch._exact.lower.program import Whole

_THE_USERS = "grad", "self", "input", "query", "key", "value", "attn", "weight"  # arguments that may have any strides


def call_of(node: Node) -> Call:
    assert node.call is not None
    return node.call


def is_part(read: Read) -> bool:
    return read.layout is not None and read.layout.batch > 0


def read_view(call: Call, read: Read, samples: int) -> View:
    """Of a split value. If the read has a reach, those are its own rows."""
    assert read.layout is not None
    assert read.split is not None
    view = narrowed(read.layout, read.view, read.split, read.reach.rows if read.reach else call.batch, samples)
    return view if view.shape == read.view.shape else view.ordinary()


def made_view(call: Call, made: Made, samples: int) -> View:
    if type(made.placement) is Split:
        view = narrowed(made.layout, made.layout.view, made.placement, call.batch, samples)
        return view if view.shape == made.layout.view.shape else view.ordinary()
    return made.layout.view


def needs_alignment(call: Call, read: Read, samples: int) -> bool:
    """Whether it goes to a GPU's library on a boundary in stock, and this micro-batch of it may not."""
    if call.cheap or read.written or read.split is None or read.device.type == "cpu":
        return False
    return bool(samples) and not read.view.offset * read.view.dtype.itemsize % ALIGNMENT


def packing(call: Call, read: Read, samples: int) -> Sizes | None:
    """The order of its axes, if it is a part of a whole tensor that a kernel may take to have no gaps.

    A backward kernel often does so for what its forward has made, such as LayerNorm's mean or pooling's indices.
    """
    is_sliced = samples and read.split is not None and not (is_part(read) or read.reach or read.written)
    if not is_sliced or "backward" not in call.name or read.position[0].startswith(_THE_USERS):
        return None
    return read.view.order()


def whole(index: int, node: Node, which: int) -> Whole:
    read = call_of(node).reads[which]
    view = None if read.layout is None or read.view == read.layout.view else read.view
    return Whole(node.reads[which], index, which, view, read.split)
