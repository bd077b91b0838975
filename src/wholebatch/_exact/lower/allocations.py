"""Lists the tensors that a program makes and frees on one device, in order.

It follows `run.instructions` line by line, with a token in place of each tensor, so that Python's own reference counts
say when each is freed.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from wholebatch._exact.graph.layout import Region
from wholebatch._exact.lower.program import At, Code, Crop, Draw, Fused, Join, Load, Program, Result, Rows, Run
from wholebatch._exact.plan.addresses import Event


class _Token:
    __slots__ = ("__weakref__",)


def allocations(program: Program, device: torch.device, workspace: Callable[[Run], Sequence[int]]) -> list[Event]:
    """A micro-batch that is stored already is named by its slot and its place."""
    return _Rehearsal(program, device, workspace).events


def _shares(region: Region) -> tuple[float, float]:
    return region.start / region.batch, region.stop / region.batch


class _Rehearsal:
    def __init__(self, program: Program, device: torch.device, workspace: Callable[[Run], Sequence[int]]) -> None:
        self._layouts, self._device, self._workspace = program.layouts, device, workspace
        self._log: list[Any] = []
        self._names: dict[weakref.ref[_Token], Hashable] = {}
        self._wholes: dict[int, _Token] = {}
        # Each micro-batch with the shares of the batch at which it starts and stops.
        self._stored = {
            number: [
                (start / slot.held[1], min(start + slot.held[0], slot.held[1]) / slot.held[1], self._token((number, i)))
                for i, start in enumerate(range(0, slot.held[1], slot.held[0]))
            ]
            for number, slot in enumerate(program.graph.slots)
            if slot.held and number not in program.plan.spills
        }
        self._free(program.plan.frees)
        self._early = {number: self._new(program.layouts[number].nbytes) for number in program.gradients}
        for code in program.sweeps:
            self._sweep(code)
            self._free(code.sweep.frees)
        self.events = [(self._names[x], 0) if type(x) is weakref.ref else x for x in self._log]

    def _token(self, name: Hashable) -> _Token:
        token = _Token()
        self._names[weakref.ref(token, self._log.append)] = name
        return token

    def _new(self, nbytes: float, device: torch.device | None = None) -> _Token:
        if nbytes >= 1 and device in (None, self._device):
            self._log.append((len(self._names), int(nbytes)))
        return self._token(len(self._names))

    def _like(self, result: Result) -> _Token:
        return self._new(math.prod(result.view.shape) * result.view.dtype.itemsize, result.layout.device)

    def _free(self, numbers: frozenset[int]) -> None:
        for number in numbers:
            self._wholes.pop(number, None)
            self._stored.pop(number, None)

    def _sweep(self, code: Code) -> None:
        sweep = code.sweep
        # Copies to and from the spill outlive their lines, for as long as the room that they were given allows.
        lasting = [self._new(sweep.ahead), self._new(sweep.behind)]
        scratch = {number: kernel.compiled.scratch for number, kernel in enumerate(code.kernels)}
        results = [result for total in code.totals for result in total.results]
        sums = {i: self._early.pop(x.slot) for i, x in enumerate(results) if x.slot in self._early}
        stores: dict[int, list[Any]] = {number: [] for number in sweep.stores}
        held = {} if sweep.batch else self._wholes
        for region, body in code.bodies.items():
            own = at = region.start / region.batch, region.stop / region.batch
            for instruction, keeps, frees, _ in body:
                if type(instruction) is At:
                    at = _shares(instruction.region)
                elif type(instruction) is Crop:
                    self._crop(instruction, held, stores)
                else:
                    self._line(instruction, held, sums, *at)
                if isinstance(instruction, Fused | Rows):
                    lasting += map(self._new, scratch.pop(instruction.kernel, ()))
                for slot in stores.keys() & keeps:
                    stores[slot].append((*own, held[slot]))
                for slot in frees:
                    held.pop(slot, None)
        fused = [result for kernel in code.kernels for total in kernel.totals for result in total.results]
        self._wholes.update({x.slot: self._like(x) for x in fused if x.slot is not None})
        for i, x in enumerate(results):
            if x.slot is not None:
                self._wholes[x.slot] = sums[i] if x.view.dtype.itemsize > 2 else self._like(x)
        self._stored.update(stores)

    def _crop(self, crop: Crop, held: dict[int, _Token], stores: dict[int, list[Any]]) -> None:
        (start, stop), layout = _shares(crop.wanted), crop.layout
        is_a_view = crop.into is not None and layout.outer == 1
        token = held[crop.slot] if is_a_view else self._new(layout.nbytes * (stop - start), layout.device)
        if crop.into is not None:
            held[crop.into] = token
        elif crop.slot in stores:
            stores[crop.slot].append((start, stop, token))

    def _line(self, line: Any, held: dict[int, _Token], sums: dict[int, _Token], start: float, stop: float) -> None:
        if type(line) is Load:
            layout, waiting = self._layouts[line.slot], [] if line.fetches else self._stored[line.slot]
            start, stop = _shares(line.region) if line.region else (start, stop)
            spent = line.spent / line.region.batch if line.region else stop
            parts = [part for part in waiting if part[0] < stop and start < part[1]]
            viewed = len(parts) == 1 and (layout.outer == 1 or parts[0][:2] == (start, stop))
            held[line.slot] = parts[0][2] if viewed else self._new(layout.nbytes * (stop - start), layout.device)
            waiting[:] = [part for part in waiting if part[1] > spent or not line.last]
            if line.fetches and line.region and layout.outer > 1:  # it arrives row by row, and is put in order
                held[line.slot] = self._new(layout.nbytes * (stop - start), layout.device)
        elif type(line) is Join:
            if not start:
                self._wholes[-1 - line.slot] = (
                    held[line.slot] if line.takes else self._new(line.layout.nbytes, line.layout.device)
                )
        elif type(line) in (Fused, Rows, Draw):
            held.update({result.slot: self._like(result) for result in line.results})
            if type(line) is Draw:
                self._run(line.each, dict(held), sums, 1 / line.each.call.batch)
        else:
            self._run(line, held, sums, stop - start if line.samples else 1)

    def _run(self, run: Run, held: dict[Any, _Token], sums: dict[int, _Token], share: float) -> None:
        call, device = run.call, run.call.made[0].layout.device
        made: dict[int | None, _Token] = {}
        for _, source, slot, copies in run.overwrites:
            nbytes = self._layouts[(source.slot or 0) % len(self._layouts)].nbytes * share
            made[slot] = self._new(nbytes, device) if copies else held[source.slot]
        # A library's workspace comes after the results, and PyTorch's own copies of the inputs before them.
        scaled, fixed = (share < 1 and call.cost.tiled) or (call.cost.workspace, call.cost.fixed)
        guess, workspace = scaled * share + fixed, list(self._workspace(run))
        early = [guess] if call.cost.flops or not workspace else workspace
        late = [max(sum(workspace) - guess, 0)] if call.cost.flops else []
        passing = [self._new(nbytes, device) for nbytes in early]
        results = [self._like(result) for result in run.results]
        made.update(zip((result.slot for result in run.results), results, strict=True))
        layouts = {x.result: x.layout for x in call.made}
        if run.results and run.sums:  # backward runs a kernel for each gradient
            self._new(sum(late), device)
        sizes = {which: 0 if run.adds else layouts[which].nbytes for _, which in run.sums}
        parts = [(number, layouts[which], self._new(sizes[which], device)) for number, which in run.sums]
        self._new(sum(late), device)
        passing.clear()
        for number, layout, part in parts:
            if number not in sums:
                sums[number] = (
                    self._new(4 * layout.numel, device) if run.adds or layout.view.dtype.itemsize == 2 else part
                )
        held.update({slot: token for slot, token in made.items() if slot is not None})
