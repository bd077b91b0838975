"""Works out once, for an operator and its arguments' shapes, what it would return and how it splits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wholebatch._exact import rules
from wholebatch._exact.graph.calls import TILED, Call, Cost, Made, Position, Read, Summed
from wholebatch._exact.graph.layout import (
    ALIGNMENT,
    Layout,
    Split,
    View,
    coarser_batches,
    finer_batch,
    layout_of,
    split_of,
)
from wholebatch._exact.rules import costs, tiles
from wholebatch._exact.rules.operators import Operator
from wholebatch._exact.rules.step import never_split
from wholebatch._kernels import products
from wholebatch._torch import flags, schemas

_TAKE_HOST_TENSORS = ("index", "index_put")
_SHIFTS = "crop", "slice_backward"  # the rules for tiles that serve one sequence too
_MOST_DRAWS = 4096  # rows, each of which draws for itself. A longer signal draws at once
_BY_ROWS = ("mm", "addmm", "sum")  # these cut one sample up again: a linear layer, and its gradients


class Argument(NamedTuple):
    """A tensor argument, with nothing of its values."""

    position: Position
    view: View
    device: torch.device
    layout: Layout | None  # that of the value behind a lazy tensor; None for a real tensor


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
    grain: int  # samples that no plan divides. With 0 or TILED, even one is deferred
    start: Start | None


def work_out(request: Request, examples: list[Tensor]) -> Call | None:
    """None if it must run whole and at once. `examples` are the tensors themselves, which may hold no memory."""
    operator, arguments, _, tensors, _, start = request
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
    by_rows = operator.name in (tiles.RULES if request.grain == TILED else _SHIFTS if not request.grain else ())
    if by_rows and (call := _tiled(request, examples, shaped, returned, device)):
        return call
    for batch, axis in _batches(request):
        try:
            pairs = zip(tensors, examples, strict=True)
            operands = [_operand(x, example, batch, axis, start) for x, example in pairs]
            results = list(returned) if is_tuple else [returned]
            filled = _filled(arguments, tensors, operands)
            step = rules.Step(operator.name, operator.target, filled, operator.defaults, results, device, batch)
            step.start = start and start.split
            placements = _uncut(operator, step) if batch == 1 and axis is None else _place(request, step)
            return _assemble(request, step, placements, shaped, is_tuple)
        except rules.Mixes:
            continue
    return None


def _tiled(
    request: Request, examples: list[Tensor], shaped: list[Tensor], returned: Any, device: torch.device
) -> Call | None:
    """The rule chooses the number of rows, and each input has its own."""
    operator, tensors = request.operator, request.tensors
    batches = [x.layout.batch if x.layout else 0 for x in tensors]
    operands = [_operand(x, like, batch, None, None) for x, like, batch in zip(tensors, examples, batches, strict=True)]
    results = list(returned) if isinstance(returned, tuple) else [returned]
    filled = _filled(request.arguments, tensors, operands)
    step = rules.Step(operator.name, operator.target, filled, operator.defaults, results, device, 0)
    try:
        placement = tiles.RULES[operator.name](step)
        if not (request.grain or any(batches)):
            raise rules.Mixes
        if any(batch == 1 and x.position[0] not in step.dropped for x, batch in zip(tensors, batches, strict=True)):
            raise rules.Mixes
        return _assemble(request, step, [placement] * len(results), shaped, isinstance(returned, tuple))
    except rules.Mixes:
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


def _batches(request: Request) -> Iterator[tuple[int, int | None]]:
    """The numbers of samples to try, the finest first. 0 stands for running whole, once the inputs exist.

    One sample lies on any axis, so 1 comes with one to show the rule, or with None to do without the rule.
    """
    operator, _, _, tensors, grain, start = request
    split = [(x.layout, x.view) for x in tensors if x.layout is not None and x.layout.batch]
    own = sorted({layout.batch for layout, _ in split}, reverse=True)
    coarser = sorted({batch for pair in split for batch in coarser_batches(*pair)}.difference(own), reverse=True)
    finer = [finer_batch(view) for layout, view in split if layout.batch == 1 and len(view.shape) < 4]
    finer = finer if operator.name in _BY_ROWS else []
    batches = [start.batch] if start else [*own, *finer, *coarser]
    if grain == TILED and operator.random:
        batches = [batch for batch in batches if batch <= _MOST_DRAWS]
    if grain or start or not operator.random:  # a draw for each block of tokens is slow, and must be asked for
        yield from ((batch, None) for batch in dict.fromkeys(batches) if batch > max(grain, 1))
    if grain <= 0 and (split or start):
        yield from ((1, axis) for axis in (0, 1, None))
    if not split and any(x.layout is not None for x in tensors):
        yield 0, None


def _operand(x: Argument, example: Tensor, batch: int, axis: int | None, start: Start | None) -> rules.Operand:
    split = start.split if batch and start is not None and start.position == x.position else None
    if x.layout is not None and x.layout.batch:
        split = split_of(x.layout, x.view, batch) if batch > 1 else Split(0)
    if batch == 1 and split is not None:
        split = Split(min(axis or 0, len(x.view.shape) - 1)) if x.view.shape else None
    return rules.Operand(tuple(x.view.shape), x.view.dtype, split, example)


def _assemble(request: Request, step: rules.Step, placements: list[Any], shaped: list[Tensor], is_tuple: bool) -> Call:
    operator, tensors, uncut = request.operator, request.tensors, step.batch == 1
    reads: list[Read] = []
    made, overwritten = [], {}
    for x, like in zip(tensors, shaped, strict=True):
        if x.position[0] in step.dropped:
            continue
        split, is_split = step.needs.get(x.position), x.layout is not None and x.layout.batch > 0
        written, reach = x.position[0] in operator.written, step.reaches.get(x.position)
        if is_split and uncut:
            split = step.needs.setdefault(x.position, Split(0))
        elif is_split and (split is None or split != split_of(x.layout, x.view, reach.rows if reach else step.batch)):  # type: ignore[arg-type]
            raise rules.Mixes
        if written:
            if x.layout is None or is_split != bool(step.batch) or x.position[1] is not None:
                raise rules.Mixes
            own = Split(0) if uncut else split_of(x.layout, x.layout.view, step.batch) if is_split else None
            if is_split and own is None:
                raise rules.Mixes
            overwritten[id(like)] = x.position
            made.append(Made(x.layout.with_batch(step.batch), own, None, len(reads)))
        reads.append(Read(*x, split, written, reach, reach.halo() if reach else (0, 0)))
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
        skips=step.skips,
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
    shared += step.out.nbytes if operator.name == costs.DRAWN_AGAIN else 0
    arguments = _filled(step.arguments, tensors, shaped)
    cost = costs.cost_of(operator.name, operator.cheap, arguments, step.results, step.device, split)
    if step.skips and operator.name.endswith("backward"):  # it runs the forward again
        cost = cost._replace(workspace=cost.workspace + 2 * step.results[0].nbytes)
    if step.target in (products.mm, products.addmm):
        copies = products.copied(shaped[-2], shaped[-1], step.out)
        parted = sum(x.nbytes for x in copies if any(x is other for other in split))
        whole = sum(x.nbytes for x in copies) - parted
        cost = cost._replace(workspace=cost.workspace + parted, fixed=cost.fixed + whole, is_extra=True)
    if step.reaches:
        read = sum(like.nbytes for is_split, like in inputs if is_split)
        workspace, fixed = costs.tile_workspace(operator.name, cost, arguments, read, split, step.device.type == "cpu")
        # The workspace goes by the result. A few more rows of an input that is upsampled are a smaller share of that.
        upsamples = "upsample" in operator.name
        halos = (x.excess() * (min(x.rows / x.batch, 1) if upsamples else 1) for x in step.reaches.values())
        fixed += int(workspace * max(halos))
        if step.finish:  # each row's part of the result is gathered, and not yet reduced
            (position, reach), *_ = step.reaches.items()
            fixed += 3 * sum(x.nbytes * reach.rows // x.view.shape[step.needs[position].axis] for x in sums)
        # Without an argument that stock's kernel takes, even a lone tile is computed our way.
        spare = max(workspace - cost.workspace - cost.fixed - read, 0) * bool(step.dropped or step.finish)
        cost = cost._replace(tiled=(workspace, fixed), spare=cost.spare + spare)
    if step.device.type != "cpu" and not operator.cheap:  # see `Run.aligned`
        odd = (like for x, like in zip(tensors, shaped, strict=True) if _has_odd_samples(x, step))
        cost = cost._replace(workspace=cost.workspace + sum(_distinct_bytes(like) for like in odd))
    return cost._replace(shared=shared, parts=parts)


def _has_odd_samples(x: Argument, step: rules.Step) -> bool:
    """Whether some of them begin off a boundary."""
    if (split := step.needs.get(x.position)) is None or step.batch < 2:
        return False
    rows = reach.rows if (reach := step.reaches.get(x.position)) else step.batch
    sample = x.view.shape[split.axis] // (split.outer * rows) * x.view.strides[split.axis]
    return bool(sample * x.view.dtype.itemsize % ALIGNMENT)


def _distinct_bytes(like: Tensor) -> int:
    return like.itemsize * math.prod(size for size, stride in zip(like.shape, like.stride(), strict=True) if stride)


def _uncut(operator: Operator, step: rules.Step) -> list[Any]:
    """It mixes whatever axis it is shown, and so takes the one sample as it is."""
    _require_no_rule(operator, step)
    return [Split(0) if step.out.ndim else Summed()]


def _place(request: Request, step: rules.Step) -> list[Any]:
    operator = request.operator
    if request.grain == TILED and not step.batch and operator.name in ("convolution", "convolution_backward"):
        rules.layers.convolution_results(step)  # on what has been pooled, as in a channel gate
        return [None] * len(step.results)
    if request.grain == TILED and not step.batch and operator.name == "nll_loss_forward":  # a classifier's loss
        return [None] * 2
    if step.batch:
        assert operator.rule is not None
        if step.batch == 1 and not (operator.name in rules.making.NAMES or any(x.split for _, x in step.tensors())):
            raise rules.Mixes
        placed = operator.rule(step)
        return placed if isinstance(placed, list) else [placed] * len(step.results)
    _require_no_rule(operator, step)  # work on sums alone, such as casting a weight's gradient, waits until they exist
    return [None] * len(step.results)


def _require_no_rule(operator: Operator, step: rules.Step) -> None:
    """With several results, or a layer's, only the rule knows how the real kernel differs from the meta kernel."""
    is_plain = not step.batch and (operator.rule is never_split or not schemas.is_operator(operator.target))
    if operator.random or "convolution" in operator.name or (len(step.results) > 1 and not is_plain):
        raise rules.Mixes
    is_for_a_sum = not step.batch and operator.name.startswith("new_")
    if (operator.name in rules.making.NAMES and not is_for_a_sum) or step["non_blocking"]:
        raise rules.Mixes
