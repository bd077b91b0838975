"""The memory and the projected time of one step on a card: stock, checkpointed, accumulated, and under `exact`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from torch.utils.checkpoint import checkpoint

from wholebatch._batchnorm.models import batch_norms
from wholebatch._exact.graph.calls import Cost
from wholebatch._tools.planning.cards import Card
from wholebatch._tools.planning.pretence import AsOnAGpu
from wholebatch._tools.planning.rehearsal import Outcome, Rehearsal, Rehearsals, Step

# Seconds of the host's, fitted to the steps that were measured on an H100: see docs/benchmarks.md.
_STOCK_CALL, _CHECKPOINTED_CALL, _RECORDED_CALL, _LAUNCH, _DRAW = 28e-6, 47e-6, 205e-6, 43e-6, 150e-6
_HALO_LAUNCHES = 4
_FUSED = 0.5  # of a pointwise operator's traffic and launch that is left when it shares a kernel
_RESERVED, _RESERVED_AGAIN = 1.12, 1.2  # what CUDA's allocator takes over what a step holds: stock, and checkpointed
_GAPS = 0.92  # of a budget that plans are left with, once the allocator's gaps are allowed for


class Way(NamedTuple):
    name: str
    nbytes: int  # that the step adds, beyond the gradients
    seconds: float | None  # None if it cannot be done at all
    note: str = ""
    outcome: Outcome | None = None


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """What a user would checkpoint: the outermost members of lists whose class is repeated, and has layers in it."""
    plain = nn.Sequential, nn.ModuleList, nn.ModuleDict
    counts = Counter(
        type(x)
        for x in model.modules()
        if type(x) not in plain and any(x.children()) and any(True for _ in x.parameters())
    )

    def within(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            yield from [child] if counts[type(child)] > 1 and isinstance(module, plain) else within(child)

    return list(within(model))


@contextmanager
def checkpointed(blocks: Sequence[nn.Module], **settings: Any) -> Iterator[None]:
    try:
        for block in blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, **settings)
        yield
    finally:
        for block in blocks:
            vars(block).pop("forward", None)


class Ways:
    def __init__(self, step: Step, card: Card, spill: str | None, *, float32: bool) -> None:
        self._step, self._seconds, self._bus = step, partial(card.seconds, float32=float32), card.bus
        self._rehearsals = Rehearsals(step, spill, for_a_gpu=True)
        self._plain = self._rehearsals.plain

    def _unsplit(self, costs: list[Cost], parts: int = 1, call: float = _STOCK_CALL) -> float:
        device = sum(self._seconds(x.flops / parts, x.traffic / parts + x.shared, x.slow / parts) for x in costs)
        return parts * max(device, call * len(costs))

    def stock(self) -> Way:
        return Way("stock", int(_RESERVED * self._plain.unsplit_bytes), self._unsplit(self._plain.costs))

    def checkpointing(self) -> Way | None:
        """None if the model has no repeated block, or one that cannot be checkpointed."""
        if not (blocks := blocks_of(self._step.model)):
            return None
        try:
            with checkpointed(blocks, context_fn=lambda: (nullcontext(), AsOnAGpu())):  # backward leaves such modes
                found = Rehearsal(self._step, None, for_a_gpu=True)
        except RuntimeError:
            return None
        names = ", ".join(dict.fromkeys(type(block).__name__ for block in blocks))
        seconds = self._unsplit(found.costs, call=_CHECKPOINTED_CALL)
        return Way("checkpointing", int(_RESERVED_AGAIN * found.unsplit_bytes), seconds, f"each {names}")

    def accumulation(self, room: int) -> Way | None:
        """In the fewest equal parts that fit, or else a sample at a time."""
        batch = len(self._step.batch)
        counts = [parts for parts in range(2, batch + 1) if not batch % parts]
        return self.in_parts(next((n for n in counts if self._for_a_part(n) <= room), batch)) if counts else None

    def _for_a_part(self, parts: int) -> int:
        plain, unloaded = self._plain, self._step.batch.nbytes * (parts - 1) // parts  # it loads a part at a time
        return int(_RESERVED * (plain.whole_bytes + (plain.unsplit_bytes - plain.whole_bytes) / parts)) - unloaded

    def in_parts(self, parts: int) -> Way:
        differs = any(layer.training for _, layer in batch_norms(self._step.model))
        note = f"{parts} parts of {len(self._step.batch) // parts}" + "; BatchNorm gives other gradients" * differs
        return Way("accumulation", self._for_a_part(parts), self._unsplit(self._plain.costs, parts), note)

    def exact(self, room: int) -> Way:
        """In that room if it can be, and otherwise in the least that it can."""
        if (stock := self.stock()).nbytes <= room:
            return stock._replace(name="exact", note="it fits, and runs unsplit")
        found = self._rehearsals.within(int(_GAPS * room)) if room > 0 else None
        if found is None:
            room = max(self._rehearsals.least_bytes(), room + 1)
            found = self._rehearsals.within(room)
        return Way("exact", room, found and self._split(found), outcome=found)

    def _split(self, outcome: Outcome) -> float:
        """The device starts once the first sweep has been recorded. Then the slowest of it, the bus and the host
        counts."""
        nodes, sweeps = outcome.graph.nodes, outcome.plan.sweeps
        device, launches = 0.0, 0.0
        for sweep in sweeps:
            parts = -(-sweep.batch // sweep.microbatch) if sweep.batch else 1
            for node in map(nodes.__getitem__, sweep.nodes):
                share = _FUSED if node.cheap and sweep.batch and not node.kernel else 1
                cost, slow = node.cost, node.cost.slow * (share == 1) / parts
                device += parts * self._seconds(cost.flops / parts, share * cost.traffic / parts + cost.shared, slow)
                launches += parts * (_HALO_LAUNCHES if node.halos and parts > 1 else share)
        device *= outcome.flops_ratio / (outcome.flops_ratio - outcome.halo_ratio)
        first = next((max(sweep.nodes) for sweep in sweeps if sweep.batch), 0)
        busy = _RECORDED_CALL * first + device + outcome.spilled_bytes / self._bus / 2
        return max(busy, _RECORDED_CALL * len(nodes) + _LAUNCH * launches + _DRAW * _draws(outcome))


def _draws(outcome: Outcome) -> int:
    """Random operators other than dropout draw a sample at a time."""
    drawing = {index for index, node in enumerate(outcome.graph.nodes) if node.call and node.call.random}
    return sum(sweep.batch * len(drawing.intersection(sweep.nodes)) for sweep in outcome.plan.sweeps)
