"""Which calls a fused kernel could take, and what each of their operands would be to it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from wholebatch._exact.graph.calls import POWERS, Call, Read
from wholebatch._exact.graph.layout import Sizes, Split, View
from wholebatch._exact.lower.operands import is_part
from wholebatch._kernels import formula
from wholebatch._kernels.formula import ACTIVATION, CHANNEL, GATE, MOMENTS, NUMBER
from wholebatch._kernels.operands import DTYPES

REORDERED = "reordered"  # an activation in the other layout, which will do only if it is never written
ABSENT = "absent"  # an optional operand

_CASTS = ("_to_copy", "clone")
_PER_CHANNEL = ("weight", "bias", "sum_dy", "sum_dy_xhat")
# Arguments that change nothing, or only what the result's layout already says. Any other, such as `alpha`, is refused.
_HARMLESS = {
    "dtype",
    "layout",
    "device",
    "pin_memory",
    "non_blocking",
    "memory_format",
    "approximate",
    "self_is_result",
}


class Input(NamedTuple):
    kind: str
    source: Any = None  # the index of a read. For a number, its name among the call's numbers, or else its value


class Pointwise(NamedTuple):
    name: str  # as a formula has it
    shape: Sizes  # of the whole batch
    axis: int  # of the samples, or of a tile's rows
    planar: bool | None  # None if it only spreads gates over the positions, which it can do in any order
    inputs: tuple[Input, ...]
    made_planar: bool  # its result, if that is written


def is_planar(view: View) -> bool | None:
    """True if it is contiguous with several positions, False if it is channels-last, and None if it is neither."""
    rank = len(view.shape)
    for planar, order in enumerate(([0, *range(2, rank), 1], list(range(rank)))):
        sizes, strides = ([side[axis] for axis in order] for side in (view.shape, view.strides))
        if all(sizes[i] == 1 or strides[i] == math.prod(sizes[i + 1 :]) for i in range(rank)):
            return bool(planar)
    return None


def pointwise_of(call: Call) -> Pointwise | None:
    name = "cast" if call.name in _CASTS else call.name.removeprefix("batch_norm_")
    if call.arguments.get("approximate") == "tanh":
        name = name.replace("gelu", "gelu_tanh")
    constants = dict(call.arguments)
    if name == "pow":
        name = POWERS.get(constants.pop("exponent"), name)
    signature = formula.OPERATORS.get(name) or formula.SUMS.get(name)
    if signature is None or not call.batch or not call.reads:
        return None
    reads = {read.position[0]: index for index, read in enumerate(call.reads)}
    given = {*reads, *call.numbers, *(key for key, item in constants.items() if item is not None)}
    if given - _HARMLESS - {key.strip("[]") for key in signature.split()}:
        return None
    x, made = call.reads[reads.get("x", 0)], call.made[0]
    view, split = (x.view, x.split) if name in formula.SUMS else (made.layout.view, made.placement)
    planar = is_planar(view) if len(view.shape) > 1 and view.dtype in DTYPES else None
    if (
        planar is None
        or type(split) is not Split
        or (split.axis and (split.axis != 2 or split.outer > 1 or call.batch == 1))
    ):
        return None
    inputs, shape = [], tuple(view.shape)
    for word in signature.split():
        key = word.strip("[]")
        if key in reads:
            read = call.reads[reads[key]]
            kind = _kind(key, read, shape, planar, split.axis) if read.device == made.layout.device else None
            if kind is None or (key == "x" and kind != ACTIVATION):
                return None
            inputs.append(Input(kind, reads[key]))
        elif key in call.numbers:
            inputs.append(Input(NUMBER, key))
        elif type(value := call.arguments.get(key, call.defaults.get(key))) in (int, float):
            inputs.append(Input(NUMBER, float(value)))
        elif word != key:
            inputs.append(Input(ABSENT))
        else:
            return None
    spreads = all(kind in (GATE, NUMBER) for kind, _ in inputs)
    return Pointwise(name, shape, split.axis, None if spreads else planar, tuple(inputs), planar)


def _kind(key: str, read: Read, shape: Sizes, planar: bool, axis: int) -> str | None:
    view = read.view
    if view.negative or (read.layout is not None and view.dtype is not read.layout.view.dtype):
        return None
    if key == "moments":
        return MOMENTS if (view.shape, view.strides) == ((3, shape[1]), (shape[1], 1)) else None
    if view.dtype not in DTYPES or not view.shape:
        return None
    if key in _PER_CHANNEL:
        return CHANNEL if (view.shape, view.strides) == (shape[1:2], (1,)) else None
    if read.split is not None and (read.split.axis != axis or len(view.shape) != len(shape)):
        return None
    # A whole tensor that holds several batches end to end is sliced by a copy, in whatever order that gives.
    if read.split is not None and read.split.outer > 1 and not (read.layout and read.layout.batch):
        return None
    viewed = read.layout is not None and view != read.layout.view
    if view.shape == shape and not viewed and (order := is_planar(view)) is not None:
        return None if axis and not is_part(read) else ACTIVATION if order is planar else REORDERED  # rows leave gaps
    positions = list(zip(view.shape, view.strides, strict=True))[max(len(view.shape) - len(shape) + 2, 0) :]
    return GATE if not read.written and all(size == 1 or not stride for size, stride in positions) else None
