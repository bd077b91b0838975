"""The inner loop: every micro-batch through the operators of one sweep."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from wholebatch._exact.graph import Options, Value
from wholebatch._exact.plan.outline import Plan, Sweep
from wholebatch._exact.run.calls import Join, Step
from wholebatch._exact.run.fusion import fused
from wholebatch._exact.run.outlining import Outlined
from wholebatch._exact.run.pieces import Pieces, flat, window
from wholebatch._exact.run.sums import add_parts
from wholebatch._exact.run.transfers import Transfers


class Runner:
    """Runs one plan. Each sweep's sums count only once it has ended, so a plan that fails can be made anew."""

    def __init__(self, outlined: Outlined, options: Options, joined: dict[Value, Tensor]) -> None:
        self.ops, self.values, self.numbers = outlined.ops, outlined.values, outlined.numbers
        self.joins, self.joined = outlined.joins, joined
        self.ledger, self.spill, self.may_recompute = options.ledger, options.spill, options.budget is not None
        self.is_communicating = False

    def run(self, plan: Plan) -> None:
        self.transfers = Transfers(plan, self.values, self.spill)
        try:
            self._run(plan)
            self.transfers.finish()
        finally:
            self.transfers.abandon()

    def _run(self, plan: Plan) -> None:
        for value in map(self.values.__getitem__, plan.spills):
            assert value.pieces is not None
            value.spilled = Pieces(value.layout, value.pieces.size, self.spill)
            for piece in value.pieces.on_device():
                self.transfers.send(value.spilled, piece)
            del piece
            self.ledger.spilled += value.layout.nbytes
        self._free(plan)
        for index, sweep in enumerate(plan.sweeps):
            size = sweep.microbatch, sweep.batch
            spills = {number: Pieces(self.values[number].layout, size, self.spill) for number in sweep.spills}
            self.transfers.begin(index, spills)
            steps: list[Any] = [
                Step(self.ops[i], last, sweep, self.numbers)
                if i < len(self.ops)
                else Join(self.joins[i - len(self.ops)], last)
                for i, last in zip(sweep.nodes, sweep.last_uses, strict=True)
            ]
            self._split(sweep, steps, spills) if sweep.batch else self._whole(sweep, steps)
            self._free(sweep)

    def _free(self, done: Plan | Sweep) -> None:
        for value in map(self.values.__getitem__, done.frees):
            value.tensor = value.pieces = None
            self.ledger.stored.pop(value, None)
        for number in done.forgets:
            self.values[number].spilled = None

    def _whole(self, sweep: Sweep, steps: list[Step]) -> None:
        steps.reverse()
        while steps:  # each step holds its inputs
            step = steps.pop()
            self.is_communicating = step.op.ordered
            for number, tensor in zip(step.outputs, step.call(0, 0, {}, set()), strict=True):
                if number is not None:
                    self.values[number].tensor, self.values[number].op = tensor, None
            step.op.ran, self.is_communicating = True, False
            for number in sweep.frees.intersection(step.last_uses):
                self.values[number].tensor = None

    def _split(self, sweep: Sweep, steps: list[Step | Join], spills: dict[int, Pieces]) -> None:
        batch, values, size = sweep.batch, self.values, (sweep.microbatch, sweep.batch)
        stores = {number: Pieces(values[number].layout, size) for number in sweep.stores}
        running = fused(steps, sweep, values)
        for start in range(0, batch, sweep.microbatch):
            part = _Microbatch(self, sweep, start, stores, spills)
            for step in running:
                part.run(step) if isinstance(step, Step) else part.join(step)
            del part
        totals = {
            number: total for step in running if isinstance(step, Step) for number, total in step.totals().items()
        }
        for number, total in totals.items():
            values[number].tensor, values[number].op = total, None
        self.joined.update({values[step.number]: step.whole for step in steps if isinstance(step, Join)})
        for number in stores.keys() | spills.keys():
            value = values[number]
            value.pieces, value.spilled = stores.get(number, value.pieces), spills.get(number, value.spilled)
            value.op = value.op if self.may_recompute else None
            if number in stores:
                self.ledger.stored[value] = None
        self.ledger.spilled += sum(values[number].layout.nbytes for number in spills)
        for op in (step.op for step in steps if isinstance(step, Step)):
            self.ledger.repeated_flops += op.recipe.cost.flops_again * op.ran
            op.ran = True
        self.spill.end_sweep()


class _Microbatch:
    def __init__(
        self, runner: Runner, sweep: Sweep, start: int, stores: dict[int, Pieces], spills: dict[int, Pieces]
    ) -> None:
        self._runner, self._values, self._sweep = runner, runner.values, sweep
        self._start, self._stop = start, min(start + sweep.microbatch, sweep.batch)
        self._stores, self._spills = stores, spills
        self._held: dict[int, Tensor] = {}
        self._own: set[int] = set()  # those that may be overwritten

    def run(self, step: Step) -> None:
        """Runs one operator, and sends each result where it is needed."""
        held, parts = self._held, []
        for number in step.loads:
            if number not in held:
                self._load(number)
        for index, tensor in enumerate(step.call(self._start, self._stop, held, self._own)):
            made = step.outputs[index]
            if index in step.sums:
                parts.append((step.sums[index], tensor))
            elif made is not None and self._values[made].layout.batch and not self._hold(made, tensor):
                self._own.add(made)
        if parts:
            add_parts(parts, (self._stop - self._start) / self._sweep.batch)
        for number in step.last_uses:
            held.pop(number, None)

    def _load(self, number: int) -> None:
        value, sweep = self._values[number], self._sweep
        if number in sweep.fetches:
            piece = self._runner.transfers.take(number, self._start)
            self._runner.ledger.spilled += piece.nbytes
        else:
            assert value.pieces is not None
            piece = value.pieces.read(sweep.batch, self._start, self._stop, last=number in sweep.frees)
        self._hold(number, piece)

    def _hold(self, number: int, piece: Tensor) -> bool:
        """True if something other than this micro-batch has it too."""
        self._held[number] = piece
        if stored := number in self._stores:
            self._stores[number].append(piece)
        return (number in self._spills and self._runner.transfers.send(self._spills[number], piece)) or stored

    def join(self, step: Join) -> None:
        number, layout, batch = step.number, self._values[step.number].layout, self._sweep.batch
        if number not in self._held:
            self._load(number)
        piece = self._held.pop(number) if number in step.last_uses else self._held[number]
        if self._stop - self._start == batch and number in self._own and number in step.last_uses:
            step.whole = piece
        else:
            step.whole = step.whole if self._start else layout.empty()
            place = window(step.whole, layout, batch, self._start, self._stop)
            place.copy_(flat(piece).view(place.shape))
