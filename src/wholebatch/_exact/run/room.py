"""Finds the plan for what is to be computed now, in the room that the budget leaves.

Most calls in a step are small, or fit easily, and are planned alone. Otherwise the planner is shown the whole step:
what is stored and how it could be made again, and a forecast of the backward pass.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from wholebatch._exact.allowance import OverBudget
from wholebatch._exact.graph import Op, Options, Value
from wholebatch._exact.plan import budgeted, streaming
from wholebatch._exact.plan.forecast import with_future
from wholebatch._exact.plan.outline import Limits, Outline, Plan, Shortfall
from wholebatch._exact.run.outlining import Outlined, ancestors

_SMALL = 1 / 8  # of the budget. Stored values make way for so little without a new plan
_UNFORESEEN = 1 / 16  # of the budget, left free for the rest of a forward that has stopped to read a value
_STALE = 1.15  # times its room, at which a plan is made again
_MOST_PLANS = 256
_FURTHEST = 32  # operators to look back, in judging what a stored value would cost to make again


class Moment(NamedTuple):
    """Where in the step something has to be computed."""

    in_forward: bool  # the model has more to do
    in_backward: bool
    at_the_end: bool  # of a block or of a backward pass
    alone: bool  # nothing else that waits may be computed with it
    name: Callable[[Sequence[int]], str]  # says which layer has the first of these parameters, given by their ids


def limits_of(options: Options, room: int) -> Limits:
    ledger = options.ledger
    accelerator = ledger.device.type != "cpu"
    spill = "disk" if options.spill.directory is not None else "host" if accelerator else None
    return Limits(room, ledger.real.allowance_left(), accelerator, spill)


def usable(options: Options, in_forward: bool) -> int:
    """A share is of the whole step. In mid-forward, only an earlier step can say how much that is."""
    ledger = options.ledger
    return ledger.allowance.usable(max(ledger.unsplit_peak, ledger.allowance.lesson.unsplit * in_forward))


def planned(due: list[Op], wanted: Sequence[Value], options: Options, moment: Moment) -> tuple[Outlined, Plan]:
    ledger = options.ledger
    local = Outlined(ancestors(wanted, due), wanted, options)
    if options.budget is None:
        return local, streaming.plan(local.outline, limits_of(options, 0)) if local.outline.nodes else Plan((), 0)
    budget, real = usable(options, moment.in_forward), ledger.real.total()
    reserve = max(ledger.allowance.lesson.reserve - real, 0) * (not moment.in_backward)
    ample = budgeted.plan(local.outline, len(local.outline.nodes), limits_of(options, sys.maxsize))
    assert isinstance(ample, Plan)
    added = ample.needs - local.held
    is_small = added <= _SMALL * budget
    # Before Python goes on to a backward pass, it must be known that there will be room for one.
    at_an_end = ledger.trains and not (moment.in_forward or moment.in_backward)
    looks_ahead = at_an_end and 2 * ledger.unsplit_peak + real > budget and not (is_small and ledger.looked_ahead)
    overdraft = None if moment.in_forward or moment.alone else _overdraft(options, moment)
    if not overdraft and (moment.alone or not looks_ahead):
        if real + ledger.stored_bytes + added + reserve * (not is_small) <= budget:
            return local, ample
        if (is_small or moment.alone) and (make_room(options, budget - real - added, local.numbers) or moment.alone):
            return local, ample
    step = Outlined(ancestors([*wanted, *ledger.live_values()], due, through_stored=True), wanted, options)
    partial = moment.in_forward or (moment.in_backward and not moment.at_the_end)
    if not step.outline.nodes:
        if overdraft:
            raise _refusal(options, *overdraft, partial=partial)
        return local, ample
    ledger.evict([value for value in ledger.stored if value not in step.numbers])
    if moment.in_forward:
        reserve = _rounded(max(reserve, int(_UNFORESEEN * budget)))
    # Backward will copy the same tensors again, and builds a whole gradient by adding into zeros.
    lasting = 0 if moment.in_backward else _rounded(ledger.copied + 2 * ledger.joined)
    future = with_future(step.outline, _rounded(reserve), lasting, ledger.trains)
    ledger.looked_ahead = True
    taken = real + ledger.stored_bytes - step.held
    found = _remembered(
        future, len(step.outline.nodes), options, budget - taken, ledger.allowance.steady(ledger.unsplit_peak)
    )
    if overdraft and isinstance(found, Plan):
        raise _refusal(options, *overdraft, partial=partial)
    if isinstance(found, Shortfall):
        least, cause = taken + found.least, _cause(step, found, taken, moment)
        if options.budget.share and moment.in_forward:
            ledger.allowance.owed = max(ledger.allowance.owed, (least, cause))
        elif overdraft or not ledger.allowance.excuses(least, trains=ledger.trains):
            raise _refusal(options, *max(overdraft or ledger.allowance.owed, (least, cause)), partial=partial)
        room = max(found.least, ledger.allowance.customary - taken if not moment.in_forward else 0)
        found = _remembered(future, len(step.outline.nodes), options, room, 0)
    assert isinstance(found, Plan)
    return step, found


def _overdraft(options: Options, moment: Moment) -> tuple[int, str] | None:
    """What the step has had to take beyond its budget, and for what. A share is known only once forward has ended."""
    ledger, allowance = options.ledger, options.ledger.allowance
    if options.budget is None or options.budget.is_auto or options.budget.share == 1:
        return None
    (least, cause), limit = allowance.owed, allowance.limit(ledger.unsplit_peak)
    if ledger.real_peak > limit:
        gradients = 3 * ledger.largest * (ledger.trains and not moment.in_backward)  # that backward will hold
        least, cause = max((least, cause), (ledger.real_peak + gradients, _whole_cause(options)))
    return (least, cause) if least > limit and not allowance.excuses(least, trains=ledger.trains) else None


def _rounded(nbytes: int) -> int:
    """Up, to one of four sizes in each doubling, so that steps that differ a little share their outline."""
    unit = 1 << max(nbytes.bit_length() - 3, 0)
    return -(-nbytes // unit) * unit


def _remembered(outline: Outline, real: int, options: Options, room: int, slack: int) -> Plan | Shortfall:
    plans, key = options.ledger.plans, (outline, real, limits_of(options, 0))
    found: Plan | Shortfall | None
    made_for, found = plans.pop(key, (0, None))
    if found is None or not found.needs <= room <= _STALE * made_for:
        made_for, found = room, budgeted.plan(outline, real, limits_of(options, room - slack))
    if isinstance(found, Shortfall) and found.least <= room:
        found = budgeted.plan(outline, real, limits_of(options, room))
    if isinstance(found, Plan):
        plans[key] = made_for, found
        if len(plans) > _MOST_PLANS:
            del plans[next(iter(plans))]
    return found


def _cause(step: Outlined, shortfall: Shortfall, taken: int, moment: Moment) -> str:
    joined = sum(step.values[number].layout.nbytes for number in step.joins)
    if 2 * (taken + 4 * joined) > taken + shortfall.least:
        return _whole_cause(step.options)
    ops = ancestors((), step.ops[min(shortfall.node, len(step.ops) - 1) :][:1], through_stored=True)[::-1]
    return f"what one sample needs around {moment.name([op.parameter for op in ops if op.parameter])}"


def _whole_cause(options: Options) -> str:
    whole = options.ledger.so_far().whole
    largest = f", the largest in {whole[0].layer or 'the model'} at {whole[0].line}, as {whole[0].why}" if whole else ""
    return f"the tensors that are whole{largest or ', such as the results, their gradients or a batch of one sample'}"


def _refusal(options: Options, least: int, cause: str, *, partial: bool = False) -> OverBudget:
    ledger, spills = options.ledger, limits_of(options, 0).spill is not None
    return ledger.allowance.refusal(
        least, cause, ledger.unsplit_peak, draws=ledger.drawn > 0, partial=partial, spills=spills
    )


def make_room(options: Options, room: int, sparing: Collection[Value] = ()) -> bool:
    """Gives up stored values until they fit in `room`, the cheapest to make again first. False if they cannot."""
    ledger = options.ledger
    with ledger.lock:
        excess = ledger.stored_bytes - room
        choices = (
            [value for value in ledger.stored if value.op is not None and value not in sparing] if excess > 0 else []
        )
        while excess > 0 and choices:
            value = min(choices, key=_price)
            choices.remove(value)
            ledger.evict([value])
            ledger.allowance.crowded, excess = True, excess - value.layout.nbytes
    return excess <= 0


def _price(value: Value) -> tuple[float, int]:
    assert value.op is not None
    found = [value.op] if value.spilled is None else []
    for op in found:
        sources = (x.op for x in op.inputs if type(x) is Value and x.op and not (x.pieces or x.spilled))
        found += [source for source in sources if source not in found] if len(found) < _FURTHEST else ()
    # A byte of traffic takes about as long as 20 operations, between a CPU's 10 and a GPU's 50.
    work = sum(max(op.recipe.cost.flops_again, 20 * op.recipe.cost.traffic) for op in found)
    return work / value.layout.nbytes, value.op.serial
