"""Puts one call of an operator off, and makes the stand-ins for its results. This is most of what recording costs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from wholebatch._exact.graph import Op, Options, Position, Recipe, Value
from wholebatch._exact.layout import Layout
from wholebatch._exact.trace import recipes, starts
from wholebatch._exact.trace.operators import Operator
from wholebatch._exact.trace.standins import MARK, Buffer, StandIn, mark_of
from wholebatch._exact.trace.tape import Tape
from wholebatch._torch import dispatch, storage

_USUAL = (StandIn, nn.Parameter, Tensor)
_SETTINGS = (bool, type(None), str, torch.dtype, torch.device, torch.memory_format, torch.layout)


def is_plain(cls: type[Tensor]) -> bool:
    """False for a subclass that wraps other tensors."""
    return cls.__torch_dispatch__ is Tensor.__torch_dispatch__


def defer(
    tape: Tape,
    options: Options,
    operator: Operator,
    arguments: dict[str, Any],
    start: recipes.Start | None,
    backward: bool,
) -> Any:
    """Stand-ins for the operator's results, or `NotImplemented` if it must run now."""
    tensors: dict[Position, Tensor] = {}
    settings = arguments.copy()
    key: list[Any] = [operator, start, torch.get_default_dtype(), *arguments]
    for name, item in arguments.items():
        kind = type(item)
        if kind in _SETTINGS:
            key.append(item)
        elif isinstance(item, Tensor):
            tensors[name, None], settings[name] = item, None
            key.append(Tensor)
        elif kind is list:
            if item and not isinstance(item[0], int | float):
                tensors.update({(name, i): part for i, part in enumerate(item) if isinstance(part, Tensor)})
                settings[name] = [None if isinstance(part, Tensor) else part for part in item]
                item = [Tensor if isinstance(part, Tensor) else part for part in item]
            key.append(tuple(item))
        elif kind is float or name in operator.numbers or kind is torch.Generator:
            key.append((kind, item == 0))  # a rate that changes at every step must not fill the memo
        else:
            key.append(item)
    inputs: dict[Position, Any] = {}
    loose, split = True, False
    for position, tensor in tensors.items():
        if (
            not (type(tensor) in _USUAL or is_plain(type(tensor)))
            or tensor.layout is not torch.strided
            or tensor.is_nested
        ):
            return NotImplemented
        mark = getattr(storage.storage_of(tensor), MARK, None)
        if mark is None:
            key += tensor.shape, tensor.stride(), tensor.dtype, tensor.device
        elif type(mark) is Buffer and (value := mark.value) is not None:
            key += tensor.shape, tensor.stride(), tensor.dtype, value.layout, tensor.storage_offset()
            key += tensor.is_conj(), tensor.is_neg()
            inputs[position], loose = value, loose and value.loose
            if value.layout.batch and not split:
                options, split = value.options, True
        else:  # running statistics that await an update, or a tensor whose storage has since become real
            tape.read([tensor])
            return defer(tape, options, operator, arguments, start, backward)
    if not inputs and start is None:
        return NotImplemented
    key.append(options.grain)
    loose = loose and (split or not inputs)
    # Another mode must not take what follows for the model's work.
    return dispatch.under(
        None, _record, tape, options, operator, settings, tensors, inputs, key, start, backward, loose
    )


def _record(
    tape: Tape,
    options: Options,
    operator: Operator,
    settings: dict[str, Any],
    tensors: dict[Position, Tensor],
    values: dict[Position, Value],
    key: list[Any],
    start: recipes.Start | None,
    backward: bool,
    loose: bool,
) -> Any:
    recipe = recipes.recipe_for(tuple(key), operator, settings, tensors, values, options.grain, start)
    if recipe is None:
        return NotImplemented
    grows = start is not None and start.grows
    from_little = grows or (recipe.blank and not operator.name.endswith("_like"))
    if from_little and recipe.batch and starts.is_small(recipe.made[0].layout.nbytes, options, backward):
        return NotImplemented
    loose = loose and (start is None or grows)
    ledger, learns, parameter = options.ledger, 0, 0
    inputs: list[Value | Tensor] = []
    aside = bool(recipe.made) and tape.streams.note(recipe.made[0].layout.device)
    for read in recipe.reads:
        tensor, source = tensors[read.position], values.get(read.position)
        if source is None:
            inputs.append(tape.snapshots.take(tensor, options, backward, lazily=not aside))
            if read.split is None:
                learns, parameter = (
                    learns + tensor.nbytes * tensor.requires_grad,
                    parameter or id(storage.base_of(tensor)),
                )
        else:
            inputs.append(source)
    op = Op(recipe, settings, inputs, options, backward, loose, operator.communicates)
    op.learns, op.parameter = learns, parameter
    if recipe.sums:
        tape.add(op)
    results = _results(tape, recipe, op.make(), tensors, backward)
    ledger.flops += recipe.cost.flops
    ledger.note_unsplit(recipe.cost.workspace + recipe.cost.fixed)
    return results


def _results(tape: Tape, recipe: Recipe, made: list[Value], tensors: dict[Position, Tensor], backward: bool) -> Any:
    for value, how in zip(made, recipe.made, strict=True):
        if how.read is not None:
            mark_of(tensors[recipe.reads[how.read].position]).hold(value)
    results = []
    for item in recipe.results:
        if type(item) is int:
            results.append(tape.stand_in(made[item], backward))
        elif type(item) is Layout:
            results.append(item.empty().zero_() if item.nbytes else item.empty())
        else:
            results.append(item[0] if len(item) == 1 else tensors[item])
    return tuple(results) if recipe.is_tuple else results[0]
