"""From recorded operators to real tensors: gathers what is needed, plans it and runs the plan."""

from __future__ import annotations

import traceback
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from wholebatch._exact.allowance import OverBudget
from wholebatch._exact.graph import Op, Options, Value
from wholebatch._exact.run.outlining import ancestors
from wholebatch._exact.run.room import Moment, planned
from wholebatch._exact.run.sweep import Runner


def compute(due: list[Op], wanted: Sequence[Value], options: Options, moment: Moment) -> list[Tensor]:
    """Runs the `due` operators, and returns the `wanted` values whole. Nothing else will see a write to them."""
    # One backward pass can go through blocks with different settings.
    found = [*(value.options for value in wanted), *(op.options for op in due), options]
    options = next((other for other in found if other.budget is not None), found[0])
    ledger, ran_out = options.ledger, None
    joined: dict[Value, Tensor] = {}
    with ledger.lock:
        while True:
            runner, peak = None, 0
            try:
                outlined, plan = planned(due, [value for value in wanted if value not in joined], options, moment)
                peak = ledger.real.total() + ledger.stored_bytes - outlined.held + plan.peak
                runner = Runner(outlined, options, joined)
                runner.run(plan)
                break
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)
                if runner is not None and _may_try_again(error, runner, options):
                    ran_out = str(error).partition("\n")[0]
                    ledger.allowance.ran_out(peak)
                    due = _after_running_out(due, runner)
                    continue
                if ran_out is not None and isinstance(error, OverBudget):
                    vars(error).setdefault("__notes__", []).append(f"Larger plans had run out of memory: {ran_out}")
                # Some values are half freed, and a traceback would hold the rest, with the spill file.
                for value in [*wanted, *_values_of(due)] if runner is None else runner.values:
                    value.op = value.tensor = value.pieces = value.spilled = None
                    ledger.stored.pop(value, None)
                raise
        ledger.peak = max(ledger.peak, peak)
        for value, slot in zip(outlined.values, outlined.outline.slots, strict=False):
            if value.tensor is not None:
                ledger.count(value.tensor, slot.gradient, unsplit=False)
        return [joined[value] if value.layout.batch else _whole(value) for value in wanted]


def _values_of(ops: list[Op]) -> list[Value]:
    return [value for op in ops for reference in op.outputs if (value := reference()) is not None]


def _may_try_again(error: BaseException, runner: Runner, options: Options) -> bool:
    """Not in a collective, which other ranks may have finished, nor if what was being freed cannot be remade."""
    full = isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
    safe = not runner.is_communicating and all(x.op is not None for x in runner.values if x.pieces or x.spilled)
    return full and safe and options.budget is not None and options.budget.is_auto


def _after_running_out(due: list[Op], runner: Runner) -> list[Op]:
    """Drops what was stored, which may be half freed. Returns the operators that have yet to run."""
    for value in runner.values:
        value.spilled = None
    runner.ledger.evict(list(runner.ledger.stored))
    for whole in runner.joined.values():
        runner.ledger.count(whole, False, unsplit=False)
    return [op for op in due if not op.ran]


def spread_loss(values: Iterable[Value]) -> None:
    """After a failure: those of `values` that would need a lost one are lost too."""
    for op in ancestors(values, through_stored=True):
        if any(type(value) is Value and value.lost for value in op.inputs):
            for value in _values_of([op]):
                value.op = None


def _whole(value: Value) -> Tensor:
    assert value.tensor is not None
    # An operator that has no result left to make will never read it again.
    users = [op for user in value.users if (op := user()) is not None]
    return value.tensor.clone() if any(result.op for result in _values_of(users)) else value.tensor
