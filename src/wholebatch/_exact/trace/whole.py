"""Runs an operator at once, on whole tensors, and counts what that takes of the step's memory."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from wholebatch._exact.plan.outline import Cost
from wholebatch._exact.run import room
from wholebatch._exact.trace import costs
from wholebatch._exact.trace.deferral import is_plain
from wholebatch._exact.trace.operators import Operator
from wholebatch._exact.trace.standins import tensors_in
from wholebatch._exact.trace.tape import Tape
from wholebatch._torch import dispatch, storage


def _has_memory(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and is_plain(type(tensor)) and not (tensor.is_nested or tensor.is_meta)


def _made(result: Any, inputs: list[Tensor]) -> list[Tensor]:
    given = {id(storage.storage_of(x)) for x in inputs}
    return [x for x in tensors_in((result,)) if _has_memory(x) and id(storage.storage_of(x)) not in given]


def run(
    tape: Tape, operator: Operator, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], backward: bool
) -> Any:
    """The next batch may be loaded while a step is open. That is not the step's, unless the step goes on to read it."""
    scope, ledger, options = tape.scope, tape.scope.ledger, tape.scope.options
    inputs = list(filter(_has_memory, tensors))
    if not (backward or any(map(ledger.is_counted, inputs)) or scope.is_in_forward()):
        result = dispatch.run(operator.target, args, kwargs)
        for tensor in _made(result, inputs):
            ledger.note_bystander(tensor)
        return result
    for tensor in inputs:
        ledger.adopt(tensor)
    if options.budget is not None and ledger.stored:  # its results are guessed to be no larger than twice an input
        expected = 2 * max((x.nbytes for x in inputs), default=0)
        room.make_room(options, room.usable(options, not backward) - ledger.real.total() - expected)
    result = dispatch.run(operator.target, args, kwargs)
    results = list(filter(_has_memory, tensors_in((result,))))
    for tensor in _made(result, inputs):
        ledger.count(tensor, backward)
    cost = Cost()
    if results and len(inputs) == len(tensors) and costs.is_heavy(operator.name):
        arguments = dict(zip(operator.arguments, args, strict=False), **kwargs)
        cost = dispatch.under(None, costs.cost_of, operator, arguments, results, results[0].device, inputs + results)
    ledger.flops += cost.flops
    ledger.note_whole_operator(cost.workspace + cost.fixed)
    if options.budget is not None:
        if scope.unsplit and not ledger.allowance.holds(ledger.unsplit_peak):
            scope.expect(fits=False)
        if ledger.stored:
            room.make_room(options, room.usable(options, not backward) - ledger.real.total())
    return result
