"""Lists the tensors that a program makes and frees on one device, in order.

It follows the lines that `emit` writes out, with a token in place of each tensor, so that Python's own reference counts
say when each is freed. What is in flight to or from the device is decided by the real `Transfers`.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from typing import Any

import torch

from wholebatch._exact.graph.layout import Layout, Region
from wholebatch._exact.lower.operands import is_part, read_view
from wholebatch._exact.lower.program import At, Code, Crop, Draw, Fused, Join, Load, Program, Result, Rows, Run
from wholebatch._exact.plan.addresses import Event
from wholebatch._exact.run.transfers import Transfers


class _Token:
    __slots__ = ("__weakref__", "base", "nbytes")

    def __init__(self, nbytes: float, base: _Token | None = None) -> None:
        self.nbytes, self.base = round(nbytes), base  # a view keeps its base alive

    def wait(self) -> None:
        """It may stand for the copy into it, too."""


class _Offloaded:
    """As offloaded `Microbatches` are to `Transfers`, and as their copies are."""

    def __init__(self, layout: Layout, new: Callable[[float, torch.device], _Token], by_rows: bool, sent: int) -> None:
        self._layout, self._new, self._repacks = layout, new, by_rows and layout.outer > 1
        self._edges = [0, sent] if sent else [0]  # of the micro-batches, in bytes

    def packed(self, token: _Token) -> _Token:
        return self._new(token.nbytes, self._layout.device) if self._repacks else token

    unpacked = packed

    def send(self, token: _Token) -> _Offloaded:
        self._edges.append(self._edges[-1] + token.nbytes)
        return self

    def has(self, batch: int, stop: int) -> bool:
        return self._layout.nbytes // batch * stop <= self._edges[-1]

    def fetch(self, region: Region, spent: int) -> tuple[_Token, list[Any]]:
        layout = self._layout
        low, high = (layout.nbytes // region.batch * row for row in region[1:])
        token, edges = self._new(high - low, layout.device), [low, *(x for x in self._edges if low < x < high), high]
        is_staged = len(edges) > 2 and layout.outer > 1 and not self._repacks  # see `microbatches._Staged`
        stages = [self._new(stop - start, layout.device) for start, stop in pairwise(edges) if is_staged]
        return token, stages

    def wait(self) -> None:
        """Nothing is ever copied."""


def allocations(program: Program, device: torch.device, workspace: Callable[[Run], Sequence[int]]) -> list[Event]:
    """A micro-batch that is stored already is named by its slot and its place."""
    return _Rehearsal(program, device, workspace).events


def _shares(region: Region) -> tuple[float, float]:
    return region.start / region.batch, region.stop / region.batch


def _workspace_of(run: Run, share: float, measured: Sequence[int]) -> tuple[Sequence[float], float]:
    """The blocks that come before the results, which are PyTorch's copies of inputs, and a library's bytes after
    them."""
    call = run.call
    scaled, fixed = (share < 1 and call.cost.tiled) or (call.cost.workspace, call.cost.fixed)
    early = [scaled * share + fixed]
    if "attention" in call.name:  # which reads any queries and keys, but wants these two with their tokens outermost
        reads = [read for read in call.reads if read.position[0] in ("grad_out", "out") and is_part(read)]
        views = [read_view(call, read, run.samples) for read in reads]
        copied = [x for x in views if x.shape[1] > 1 and x.strides[1:3] != (x.shape[3], x.shape[1] * x.shape[3])]
        copied += views * call.random  # with dropout, backward runs the forward again
        early = [math.prod(view.shape) * view.dtype.itemsize for view in copied]
    elif call.name == "embedding_dense_backward":
        early = []
    elif not call.cost.flops:
        return measured or early, 0
    return early, max(sum(measured) - sum(early), 0)


class _Rehearsal:
    def __init__(self, program: Program, device: torch.device, workspace: Callable[[Run], Sequence[int]]) -> None:
        self._layouts, self._device, self._workspace = program.layouts, device, workspace
        self._log: list[Any] = []
        self._names: dict[weakref.ref[_Token], Hashable] = {}
        self._wholes: dict[int, _Token] = {}
        # Each micro-batch with the shares of the batch at which it starts and stops.
        self._stored = {
            number: [
                (
                    start / slot.held[1],
                    min(start + slot.held[0], slot.held[1]) / slot.held[1],
                    self._token((number, i), slot.nbytes * slot.held[0] / slot.held[1]),
                )
                for i, start in enumerate(range(0, slot.held[1], slot.held[0]))
            ]
            for number, slot in enumerate(program.graph.slots)
            if slot.held and number not in program.plan.offloads
        }
        self._is_tiled = program.graph.is_tiled
        waiting = [number for number, slot in enumerate(program.graph.slots) if slot.offloaded]
        self._offloaded: Any = {
            x: self._off_device(x, self._layouts[x].nbytes) for x in (*waiting, *program.plan.offloads)
        }
        self._transfers: Any = Transfers(program, self._offloaded)
        self._writing: dict[int, Any] = {}
        self._leaving: set[int] = set()
        self._free(program.plan.frees)
        self._early = {number: self._new(program.layouts[number].nbytes) for number in program.gradients}
        for index, code in enumerate(program.sweeps):
            self._writing = {number: self._off_device(number, 0) for number in code.sweep.offloads}
            self._transfers.begin(index, self._writing)
            self._sweep(code)
            self._offloaded.update(self._writing)
            self._free(code.sweep.frees)
        self.events = [(self._names[x], 0) if type(x) is weakref.ref else x for x in self._log]

    def _off_device(self, number: int, sent: int) -> _Offloaded:
        return _Offloaded(self._layouts[number], self._new, self._is_tiled, sent)

    def _token(self, name: Hashable, nbytes: float) -> _Token:
        token = _Token(nbytes)
        self._names[weakref.ref(token, self._log.append)] = name
        return token

    def _new(self, nbytes: float, device: torch.device | None = None) -> _Token:
        if nbytes >= 1 and device in (None, self._device):
            self._log.append((len(self._names), int(nbytes)))
        return self._token(len(self._names), nbytes)

    def _like(self, result: Result) -> _Token:
        return self._new(math.prod(result.view.shape) * result.view.dtype.itemsize, result.layout.device)

    def _free(self, numbers: frozenset[int]) -> None:
        for number in numbers:
            self._wholes.pop(number, None)
            self._stored.pop(number, None)

    def _sweep(self, code: Code) -> None:
        sweep = code.sweep
        lasting: list[_Token] = []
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
                    self._line(instruction, held, sums, region.start, *at)
                if isinstance(instruction, Fused | Rows):
                    lasting += map(self._new, scratch.pop(instruction.kernel, ()))
                for slot in keeps:
                    self._keep(slot, (*own, held[slot]), stores)
                for slot in frees:
                    held.pop(slot, None)
            self._leaving.clear()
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
        else:
            self._keep(crop.slot, (start, stop, token), stores)

    def _keep(self, slot: int, part: tuple[float, float, _Token], stores: dict[int, list[Any]]) -> None:
        if slot in stores:
            stores[slot].append(part)
        if slot in self._writing and self._transfers.send(self._writing[slot], part[2]):
            self._leaving.add(slot)

    def _line(
        self, line: Any, held: dict[int, _Token], sums: dict[int, _Token], first: int, start: float, stop: float
    ) -> None:
        if type(line) is Load and line.fetches:
            held[line.slot] = self._transfers.take(line.slot, first)
        elif type(line) is Load:
            layout, waiting = self._layouts[line.slot], self._stored[line.slot]
            start, stop = _shares(line.region) if line.region else (start, stop)
            spent = line.spent / line.region.batch if line.region else stop
            parts = [part for part in waiting if part[0] < stop and start < part[1]]
            viewed = len(parts) == 1 and (layout.outer == 1 or parts[0][:2] == (start, stop))
            nbytes = layout.nbytes * (stop - start)
            held[line.slot] = _Token(nbytes, parts[0][2]) if viewed else self._new(nbytes, layout.device)
            waiting[:] = [part for part in waiting if part[1] > spent or not line.last]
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
            made[slot] = self._new(nbytes, device) if copies or source.slot in self._leaving else held[source.slot]
        early, late = _workspace_of(run, share, self._workspace(run))
        passing = [self._new(nbytes, device) for nbytes in early]
        order = run.results[:: -1 if call.name == "native_dropout" else 1]  # which draws its mask first
        results = [self._like(result) for result in order]
        made.update(zip((result.slot for result in order), results, strict=True))
        layouts = {x.result: x.layout for x in call.made}
        if run.results and run.sums:  # backward runs a kernel for each gradient
            self._new(late, device)
        sizes = {which: 0 if run.adds else layouts[which].nbytes for _, which in run.sums}
        parts = [(number, layouts[which], self._new(sizes[which], device)) for number, which in run.sums]
        self._new(late, device)
        passing.clear()
        for number, layout, part in parts:
            if number not in sums:
                sums[number] = (
                    self._new(4 * layout.numel, device) if run.adds or layout.view.dtype.itemsize == 2 else part
                )
        held.update({slot: token for slot, token in made.items() if slot is not None})
