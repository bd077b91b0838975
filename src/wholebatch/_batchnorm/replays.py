"""Keeps a synchronised layer's moments from a checkpoint's first pass, so that its recomputation sends nothing."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from wholebatch._torch import internals, nodes, regions


@dataclass
class Kept:
    """One forward's moments over all ranks. Under `exact` they arrive later, but before they are needed again."""

    moments: Tensor | None = None


@dataclass
class _Calls:
    """One layer's forwards in one checkpoint."""

    within: (
        int | None
    )  # the id of the recomputation that they were all made in. None if they differ, which muddles the order
    kept: list[Kept] = field(default_factory=list)
    task: int = -1  # the backward pass that is recomputing them,
    done: int = 0  # and how far it has got


_regions: dict[int, dict[object, _Calls]] = {}


def kept_for(layer: object) -> tuple[Kept | None, bool]:
    """Where the forward now running finds its moments or must leave them, and whether they are there to be found.

    The answer depends only on how the model is checkpointed, so it is the same on every rank.
    """
    here = regions.position()
    found = _recall(here.replaying, layer) if regions.repeats_faithfully(here.replaying) else None
    enclosing = [regions.anchor(region) for region in here.enclosing if regions.repeats_faithfully(region)]
    kept = found or (Kept() if enclosing else None)
    for anchor in enclosing:
        if id(anchor) not in _regions:
            weakref.finalize(anchor, _regions.pop, id(anchor))
        calls = _regions.setdefault(id(anchor), {}).setdefault(layer, _Calls(id(here.replaying)))
        calls.within = calls.within if calls.within == id(here.replaying) else None
        calls.kept += [kept] if kept else []
    return kept, found is not None


def _recall(region: Any, layer: object) -> Kept | None:
    calls = _regions.get(id(regions.anchor(region)), {}).get(layer)
    if calls is None or calls.within is None:
        return None
    if len(calls.kept) == 1:
        return calls.kept[0]
    # A recomputation may stop early, so each counts from the start. A selective one may leave out any of the calls.
    if nodes.task() == -1 or any(map(regions.is_selective, internals.callers())):
        return None
    calls.task, calls.done = nodes.task(), calls.done + 1 if calls.task == nodes.task() else 1
    return calls.kept[calls.done - 1] if calls.done <= len(calls.kept) else None
