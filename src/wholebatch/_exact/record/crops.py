"""Views of some of a tiled image's rows, such as a U-Net's cropped skip connection, or of all of one
sequence's logits but the last.

Such a view's tiles are not its image's. So before an operator reads one, its rows become a value of their own, and if
the operator writes to it they are then put back.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from wholebatch._exact.graph.layout import coarser_batches, run_length, split_of, view_of
from wholebatch._exact.record.lazy import is_split, mark_of
from wholebatch._exact.record.recording import Recording
from wholebatch._exact.rules import making
from wholebatch._exact.rules.operators import Operator
from wholebatch._exact.rules.step import never_split
from wholebatch._exact.rules.tiles import rows

_CROP = Operator("crop", rows.crop, rows.crop, never_split, (), cheap=True)
_PASTE = Operator("paste", rows.paste, rows.paste, never_split, (), written=("self",), cheap=True)


class _Crop(NamedTuple):
    image: Tensor  # the same view, with all the rows
    place: dict[str, int]
    value: Tensor


def _cropped(recorder: Recording, x: Any) -> _Crop | None:
    if not (isinstance(x, Tensor) and is_split(mark := mark_of(x))):
        return None
    layout = mark.value.layout
    if layout.batch < 2 or (x.shape, x.stride()) == layout.view[:2]:
        return None
    view = view_of(x)
    if view.dtype is not layout.view.dtype or any(view[4:]) or not x.numel():
        return None
    if any(split_of(layout, view, batch) for batch in (layout.batch, *coarser_batches(layout, view)) if batch > 1):
        return None
    run = run_length(layout, view)
    shape, strides = list(view.shape), list(view.strides)
    row = run // layout.batch
    # A sequence is cut into blocks of tokens, and a pixel shuffle leaves rows in pairs.
    widest = max((stride for size, stride in zip(shape, strides, strict=True) if size > 1 and stride % run), default=0)
    row = widest if widest and row % widest == 0 and widest * shape[strides.index(widest)] > row else row
    rows, first = run // row, view.offset % run // row
    axes = [axis for axis, stride in enumerate(strides) if shape[axis] > 1 and stride % run and stride % row == 0]
    axis = axes[0] if axes else len(shape)  # one row has no axis of its own
    count, every = (shape[axis], strides[axis] // row) if axes else (1, 1)
    shape[axis : axis + 1], strides[axis : axis + 1] = [rows], [row]
    whole = view._replace(shape=tuple(shape), strides=tuple(strides), offset=view.offset - first * row)
    if len(axes) > 1 or first + (count - 1) * every >= rows or not split_of(layout, whole, rows):
        return None
    image, place = recorder.view(x, *whole[:3]), {"axis": axis, "first": first, "every": every}
    value = recorder.defer(_CROP, {"self": image, **place, "count": count})
    return None if value is NotImplemented else _Crop(image, place, value)


def with_crops(recorder: Recording, operator: Operator, arguments: dict[str, Any]) -> Any:
    """Replaces such views among the `arguments`. If one is written, makes the call too, and returns its result."""
    if operator.rule is None or operator.name in making.SIZED.split():
        return NotImplemented
    written = None
    for key, item in list(arguments.items()):
        is_written = key in operator.written
        if is_written and (operator.written != ("self",) or operator.random or type(item) is list):
            continue
        items = item if type(item) is list else [item]
        crops = [_cropped(recorder, x) for x in items]
        if any(crops):
            values = [
                x if crop is None else crop.value if crop.value.dim() == x.dim() else recorder.view(crop.value, x.shape)
                for x, crop in zip(items, crops, strict=True)
            ]
            arguments[key] = values if type(item) is list else values[0]
            written = (item, crops[0]) if is_written else written
    if written is None:
        return NotImplemented
    (result, crop), _ = written, recorder.call(operator, arguments)
    assert crop is not None
    recorder.call(_PASTE, {"self": crop.image, "source": crop.value, **crop.place})
    return result
