"""Works out once, for an operator and its arguments' shapes, what it would return and how it splits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholebatch._exact import rules
from wholebatch._exact.graph.calls import Call, Cost, Made, Position, Read, Summed
from wholebatch._exact.graph.layout import Layout, Split, View, coarser_batches, layout_of, split_of
from wholebatch._exact.rules import costs
from wholebatch._exact.rules.operators import Operator
from wholebatch._torch import dispatch, flags

_TAKE_HOST_TENSORS = ("index", "index_put")


class Argument(NamedTuple):
    """A tensor argument, with nothing of its values."""

    position: Position
    view: View
    device: torch.device
    layout: Layout | None  # that of the value behind a stand-in; None for a real tensor


class Start(NamedTuple):
    """Tells an operator that has no split argument to slice one that is whole."""

    position: Position | None  # None for an operator that only makes a tensor
    batch: int
    split: Split = Split(0)
    grows: bool = False  # it is no layer, but makes a large result from little


class Request(NamedTuple):
    """A call of an operator, with nothing of its tensors' values."""

    operator: Operator
    arguments: dict[str, Any]  # with None in place of each tensor
    numbers: tuple[str, ...]  # those arguments whose values the outcome must not depend on
    tensors: tuple[Argument, ...]
    grain: int
    start: Start | None


def work_out(request: Request, examples: list[Tensor]) -> Call | None:
    """None if it must run whole and at once. `examples` are the tensors themselves, which may hold no memory."""
    operator, arguments, _, tensors, grain, start = request
    device = _device(operator, arguments, tensors)
    if operator.rule is None or device is None:
        return None
    shaped = [torch.empty_strided(x.view.shape, x.view.strides, dtype=x.view.dtype, device="meta") for x in tensors]
    changes = {"device": "meta"} if "device" in operator.arguments else {}
    changes |= {"generator": None} if "generator" in arguments else {}  # type: ignore[dict-item]
    try:
        returned = operator.shapes(**_filled(arguments, tensors, shaped) | changes)
    except Exception:  # the real kernel will say what is wrong, in its own words; or the shape depends on the data
        return None
    is_tuple = isinstance(returned, tuple)
    for batch in _batches(tensors, grain, start):
        try:
            operands = [_operand(x, example, batch, start) for x, example in zip(tensors, examples, strict=True)]
            results = list(returned) if is_tuple else [returned]
            filled = _filled(arguments, tensors, operands)
            step = rules.Step(operator.name, operator.target, filled, operator.defaults, results, device, batch)
            return _assemble(request, step, shaped, is_tuple)
        except rules.Mixes:
            continue
    return None


def _device(operator: Operator, arguments: dict[str, Any], tensors: tuple[Argument, ...]) -> torch.device | None:
    """Where the results would be. None for anything unusual, which the real kernel is left to allow or refuse."""
    devices = {x.device for x in tensors if x.device.type != "cpu"}
    on_host = [x for x in tensors if x.device.type == "cpu" and (x.view.shape or x.position[0] in operator.written)]
    if operator.name in _TAKE_HOST_TENSORS:
        on_host = [x for x in on_host if x.position[0] != "indices"]
    if len(devices) + bool(on_host) > 1 or arguments.get("pin_memory"):
        return None
    if arguments.get("layout") not in (None, torch.strided):
        return None
    device: torch.device = arguments.get("device") or next(iter(devices), torch.device("cpu"))
    return None if device.type == "meta" else device


def _filled(arguments: dict[str, Any], tensors: tuple[Argument, ...], items: list[Any]) -> dict[str, Any]:
    filled = {key: list(item) if isinstance(item, list) else item for key, item in arguments.items()}
    for ((key, index), *_), item in zip(tensors, items, strict=True):
        if index is None:
            filled[key] = item
        else:
            filled[key][index] = item
    return filled


def _batches(tensors: tuple[Argument, ...], grain: int, start: Start | None) -> Iterator[int]:
    """The numbers of samples to try, the finest first. 0 stands for running whole, once the inputs exist."""
    split = [(x.layout, x.view) for x in tensors if x.layout is not None and x.layout.batch]
    own = sorted({layout.batch for layout, _ in split}, reverse=True)
    coarser = sorted({batch for pair in split for batch in coarser_batches(*pair)}.difference(own), reverse=True)
    yield from (batch for batch in ([start.batch] if start else (*own, *coarser)) if batch > grain)
    if not split and any(x.layout is not None for x in tensors):
        yield 0


def _operand(x: Argument, example: Tensor, batch: int, start: Start | None) -> rules.Operand:
    split = start.split if batch and start is not None and start.position == x.position else None
    if x.layout is not None and x.layout.batch:
        split = split_of(x.layout, x.view, batch)
    return rules.Operand(tuple(x.view.shape), x.view.dtype, split, example)


def _assemble(request: Request, step: rules.Step, shaped: list[Tensor], is_tuple: bool) -> Call:
    operator, tensors = request.operator, request.tensors
    placements = _place(operator, step, tensors)
    reads: list[Read] = []
    made, overwritten = [], {}
    for x, like in zip(tensors, shaped, strict=True):
        if x.position[0] in step.dropped:
            continue
        split, is_split = step.needs.get(x.position), x.layout is not None and x.layout.batch > 0
        written = x.position[0] in operator.written
        if is_split and (split is None or split != split_of(x.layout, x.view, step.batch)):  # type: ignore[arg-type]
            raise rules.Mixes
        if written:
            if x.layout is None or is_split != bool(step.batch) or x.position[1] is not None:
                raise rules.Mixes
            own = split_of(x.layout, x.layout.view, step.batch) if is_split else None
            if is_split and own is None:
                raise rules.Mixes
            overwritten[id(like)] = x.position
            made.append(Made(x.layout.with_batch(step.batch), own, None, len(reads)))
        reads.append(Read(*x, split, written))
    results: list[Any] = []
    for index, (like, placement) in enumerate(zip(step.results, placements, strict=False)):
        if id(like) in overwritten or not isinstance(like, Tensor):
            results.append(overwritten.get(id(like), (like,)))
            continue
        unused = placement == rules.UNUSED or not like.numel()
        layout = layout_of(
            like, step.device, placement if type(placement) is Split and not unused else None, step.batch
        )
        if unused:
            results.append(layout or layout_of(like.new_empty(like.shape), step.device))
        elif layout is None:
            raise rules.Mixes
        else:
            results.append(len(made))
            made.append(Made(layout, placement, index))
    if not made or len(results) != len(step.results):
        raise rules.Mixes
    numbers = tuple(key for key in request.numbers if key not in step.dropped)
    kept = {key: None if key in numbers else item for key, item in request.arguments.items() if key not in step.dropped}
    return Call(
        name=operator.name,
        target=step.target,
        arguments=kept,
        defaults=operator.defaults,
        numbers=numbers,
        examples=tuple(x if isinstance(x := request.arguments[key], int | float) else 1 for key in numbers),
        changes=tuple(step.changes.items()),
        flags=flags.read(operator.has_flags),
        batch=step.batch,
        grain=request.grain,
        reads=tuple(reads),
        made=tuple(made),
        results=tuple(results),
        is_tuple=is_tuple,
        blank=step.blank,
        finish=step.finish,
        cheap=operator.cheap,
        random=operator.random,
        sums=not step.batch or any(type(item.placement) is Summed for item in made),
        ordered=operator.communicates,
        cost=_cost(operator, step, tensors, shaped, made),
        role=costs.role_of(operator.name),
    )


def _cost(
    operator: Operator, step: rules.Step, tensors: tuple[Argument, ...], shaped: list[Tensor], made: list[Made]
) -> Cost:
    inputs = [
        (x.position in step.needs, like)
        for x, like in zip(tensors, shaped, strict=True)
        if x.position[0] not in step.dropped
    ]
    split = [like for is_split, like in inputs if is_split]
    split += [step.results[item.result] for item in made if item.result is not None and item.layout.batch]
    # Each micro-batch makes its own part of a sum. One in 16 bits is added to a total in 32.
    sums = [item.layout for item in made if type(item.placement) is Summed]
    parts = sum(layout.nbytes * (2 if layout.view.dtype.itemsize == 2 else 1) for layout in sums)
    shared = parts + sum(like.nbytes for is_split, like in inputs if not is_split)
    arguments = _filled(step.arguments, tensors, shaped)
    cost = costs.cost_of(operator.name, operator.cheap, arguments, step.results, step.device, split)
    return cost._replace(shared=shared, parts=parts)


def _place(operator: Operator, step: rules.Step, tensors: tuple[Argument, ...]) -> list[Any]:
    if step.batch:
        assert operator.rule is not None
        placed = operator.rule(step)
        return placed if isinstance(placed, list) else [placed] * len(step.results)
    # Work on sums alone, such as casting a weight's gradient, waits until they exist. With several results, or a
    # layer's, only the operator's rule knows how the real kernel differs from the meta kernel.
    is_ours = not dispatch.is_operator(operator.target)
    if operator.random or "convolution" in operator.name or (len(step.results) > 1 and not is_ours):
        raise rules.Mixes
    if operator.name in rules.making.NAMES or step["non_blocking"]:
        raise rules.Mixes
    return [None] * len(step.results)
