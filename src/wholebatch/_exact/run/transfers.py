"""Keeps the bus busy while the device computes.

The plan says what each micro-batch will fetch, so the copies for the next one are started early, and those of the last
one's results are waited for late. Both take room on the device, and each sweep says how much they may have.
"""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from typing import NamedTuple

from torch import Tensor

from wholebatch._exact.lower.program import Load, Program
from wholebatch._exact.plan.plans import Plan, Sweep, most_offloaded
from wholebatch._exact.run.microbatches import Microbatches
from wholebatch._exact.run.offload import Copy, Offloader


class _Fetch(NamedTuple):
    sweep: int
    start: int
    number: int


class _InFlight(NamedTuple):
    tensor: Tensor
    copies: list[Copy]

    def wait(self) -> Tensor:
        for copy in self.copies:
            copy.wait()
        return self.tensor


class Transfers:
    def __init__(self, program: Program, offloaded: dict[int, Microbatches]) -> None:
        plan = program.plan
        self._sweeps, self._layouts, self._offloaded = plan.sweeps, program.layouts, offloaded
        self._index = self._behind = 0
        self.fetched = 0  # bytes
        self._writing: dict[int, Microbatches] = {}  # what the present sweep offloads
        self._sent: deque[_InFlight] = deque()
        self._fetched: dict[_Fetch, _InFlight] = {}
        self._regions = {  # with how many of the samples no later micro-batch wants
            _Fetch(index, region.start, load.slot): (load.region, load.spent) if load.region else (region, region.stop)
            for index, code in enumerate(program.sweeps)
            if code.sweep.fetches
            for region, body in code.bodies.items()
            for load, *_ in body
            if type(load) is Load and load.fetches
        }
        self._wanted = deque(self._regions)
        self.are_planned = bool(self._wanted or plan.offloads or offloaded) or any(
            sweep.offloads for sweep in plan.sweeps
        )

    def reserve(self, plan: Plan, offloader: Offloader) -> None:
        stages: list[Plan | Sweep] = [plan, *plan.sweeps]
        if devices := [self._layouts[number].device for stage in stages for number in stage.offloads]:
            offloader.reserve(devices[-1], most_offloaded(stages, [layout.nbytes for layout in self._layouts]))

    def begin(self, index: int, writing: dict[int, Microbatches]) -> None:
        self._index, self._writing, self._behind = index, writing, self._sweeps[index].behind
        self._settle(self._behind)
        self._fetch_ahead()

    def send(self, target: Microbatches, microbatch: Tensor) -> bool:
        """Offloads a micro-batch. True if it is still being read, and so must not be overwritten."""
        late = microbatch.nbytes <= self._behind
        if late:
            self._settle(self._behind - microbatch.nbytes)
        packed = target.packed(microbatch)
        self._sent.append(_InFlight(packed, [target.send(packed)]))
        if not late:
            self._settle(0)
        self._fetch_ahead()
        return late and packed is microbatch

    def _settle(self, room: int) -> None:
        sent = self._sent
        while sent and sum(one.tensor.nbytes for one in sent) > room:
            sent[0].wait()
            sent.popleft()

    def take(self, number: int, start: int) -> Tensor:
        """A micro-batch of a value that was offloaded."""
        fetch = _Fetch(self._index, start, number)
        if fetch not in self._fetched:
            self._wanted.remove(fetch)
            self._start(fetch)
        tensor = self._offloaded[number].unpacked(self._fetched[fetch].wait())
        del self._fetched[fetch]
        self.fetched += tensor.nbytes
        self._fetch_ahead()
        return tensor

    def _source(self, fetch: _Fetch) -> Microbatches | None:
        later = fetch.sweep > self._index
        return (self._writing.get(fetch.number) if later else None) or self._offloaded.get(fetch.number)

    def _start(self, fetch: _Fetch) -> None:
        source, last = self._source(fetch), fetch.number in self._sweeps[fetch.sweep].forgets
        assert source is not None
        region, spent = self._regions[fetch]
        self._fetched[fetch] = _InFlight(*source.fetch(region, spent * last))

    def _fetch_ahead(self) -> None:
        while self._wanted:
            fetch = self._wanted[0]
            until = self._sweeps[self._index : fetch.sweep + 1]
            if any(sweep.batch for sweep in until[1:-1]):
                return
            (batch, start, stop), source = self._regions[fetch][0], self._source(fetch)
            nbytes = self._layouts[fetch.number].nbytes // batch * (stop - start)
            held = sum(one.tensor.nbytes for one in self._fetched.values())
            if source is None or not source.has(batch, stop) or held + nbytes > min(sweep.ahead for sweep in until):
                return
            self._start(self._wanted.popleft())

    def finish(self) -> None:
        """A full disk must be heard of before the plan's results are used."""
        self._settle(0)

    def abandon(self) -> None:
        """After a failure, no copy may be left running in memory that is about to be freed."""
        for copy in (copy for one in (*self._sent, *self._fetched.values()) for copy in one.copies):
            with suppress(Exception):
                copy.wait()
        self._sent, self._fetched, self._writing = deque(), {}, {}
