"""Keeps a synchronised layer's moments from a checkpoint's first pass, so that its recomputation sends nothing."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from wholebatch._torch import internals, nodes, regions


@dataclass
class Kept:
    """One forward's moments over all ranks. Under `exact` they arrive later, but before they are needed again."""

    moments: Tensor | None = None
    local: Tensor | None = None  # this rank's own


@dataclass
class _Calls:
    """One layer's forwards in one checkpoint."""

    # The id of the recomputation that they were all made in. None if they differ, which muddles the order.
    within: int | None
    kept: list[Kept] = field(default_factory=list)
    task: int = -1  # the backward pass that is recomputing them,
    done: int = 0  # and how far it has got


_regions: dict[int, dict[object, _Calls]] = {}


# How far a recomputation's moments may be from its first pass's, by the input's dtype. `exact` may cut it differently.
_ROUNDING = {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
_GROSS = 0.05  # past what a GPU's kernels, or TF32, could explain
_repeats: weakref.WeakKeyDictionary[object, bool] = weakref.WeakKeyDictionary()  # each layer's, as far as is known


def recalled(layer: object, kept: Kept, local: Tensor, dtype: torch.dtype, gather: Any, who: str) -> Tensor:
    """The moments over all ranks for a recomputation, whose input can differ: spectral norm iterates again, for one.

    Once it has differed, that layer always gathers. On an accelerator, looking makes the host wait. So there only the
    first recomputation is looked at, through a gather, and later ones are checked on the device.
    """
    assert kept.moments is not None
    assert kept.local is not None
    repeats, tolerance = _repeats.get(layer), _ROUNDING[dtype]
    if local.is_cpu and repeats is not False:
        repeats = _repeats[layer] = bool(_agree(local, kept.local, tolerance))
    elif repeats:
        message = (
            f"{who} was recomputed on other input than its first pass's. Do not checkpoint it, or use sync='running'."
        )
        internals.assert_on_device(_agree(local, kept.local, _GROSS), message)
    if repeats:
        return kept.moments.clone()  # compiled code may reuse a result's memory
    moments: Tensor = gather(local)
    if repeats is None:
        _repeats[layer] = bool(_agree(moments, kept.moments, tolerance))
    return moments


def _agree(new: Tensor, old: Tensor, tolerance: float) -> Tensor:
    """Values that are not finite pass."""
    _, mean, variance = old.unbind()
    sizes = torch.stack((torch.zeros_like(mean), mean.abs() + variance.sqrt(), variance + tolerance * mean.square()))
    return ~((new - old).abs() > tolerance * sizes).any()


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
