"""Operators that rearrange, cut or join."""

import math

from wholebatch._exact.graph import Split
from wholebatch._exact.rules.step import Mixes, Step, apart, rule


@rule("reshape")
def _reshape(step: Step) -> Split:
    split, old, new = step.lead(), step["self"].shape, step.out.shape
    ahead = math.prod(old[: split.axis]) * split.outer  # how many times the samples come round, in row-major order
    for axis, size in enumerate(new):
        outer, rest = divmod(ahead, math.prod(new[:axis]) or 1)
        if outer and not rest and size % (outer * step.batch) == 0:
            step.scale("shape", axis)
            return Split(axis, outer)
    raise Mixes


@rule("permute")
def _permute(step: Step) -> Split:
    split = step.lead()
    return Split(step["dims"].index(split.axis), split.outer)


@rule("expand")
def _expand(step: Step) -> Split:
    split = step.common()
    step.scale("size", split.axis)
    return split


@rule("repeat")
def _repeat(step: Step) -> Split:
    axis, outer = step.common()
    return Split(axis, outer * step["repeats"][axis])


@rule("view_as_real view_as_complex unfold")
def _changes_the_last_axis(step: Step) -> Split:
    rank = step["self"].ndim
    touched = step.axes("dimension", rank) if step.op.name == "unfold" else [step.out.ndim]
    return apart(step.lead(), touched)


@rule("slice slice_scatter")
def _slice(step: Step) -> Split:
    if step.op.name == "slice" and step["self"].split.axis == step["dim"]:  # batches that were joined come apart
        split = step.lead()
        each = step["self"].shape[split.axis] // split.outer
        if step["step"] != 1 or step["start"] % each or step["end"] % each or step["end"] <= step["start"]:
            raise Mixes
        outer = (step["end"] - step["start"]) // each
        step.scale("start")
        step.scale("end")
        return Split(split.axis, outer)
    return apart(step.common(), step.axes("dim", step.out.ndim))


@rule("select")
def _select(step: Step) -> Split:
    axis, outer = apart(step.lead(), [step["dim"]])
    return Split(axis - (axis > step["dim"]), outer)


@rule("select_scatter")
def _select_scatter(step: Step) -> Split:
    base, part, dim = step["self"], step["src"], step["dim"] % step.out.ndim
    axis, outer = apart(base.split or Split(part.split.axis + (part.split.axis >= dim), part.split.outer), [dim])
    step.need(("self", None), base, Split(axis, outer))
    step.need(("src", None), part, Split(axis - (axis > dim), outer))
    return Split(axis, outer)


@rule("cat")
def _cat(step: Step) -> Split:
    step.arguments["tensors"] = [value for value in step["tensors"] if value.shape != (0,)]  # an old way to start
    parts = step.tensors()
    model = next((value for _, value in parts if value.split), None)
    if model is None or model.split is None:
        raise Mixes
    axis = model.split.axis
    if axis != step["dim"] % step.out.ndim:
        return step.common()
    each = model.shape[axis] // model.split.outer
    for position, value in parts:
        if not value.shape[axis] or value.shape[axis] % each:
            raise Mixes
        step.need(position, value, Split(axis, value.shape[axis] // each))
    return Split(axis, step.out.shape[axis] // each)


@rule("stack")
def _stack(step: Step) -> Split:
    axis, outer = step.common(rank=step.out.ndim - 1)
    return Split(axis + (axis >= step["dim"] % step.out.ndim), outer)


@rule("constant_pad_nd")
def _pad(step: Step) -> Split:
    last = step.out.ndim - 1
    return apart(step.lead(), [last - i // 2 for i, amount in enumerate(step["pad"]) if amount])
