"""What recording has learnt of a step so far. A replay does not keep it up to date, but puts it back when it stops."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

from wholebatch._exact.record.scope import Scope

Progress = tuple[Any, ...]

_OF_THE_LEDGER = (
    "peak", "unsplit_peak", "real_peak", "largest", "flops", "repeated_flops", "offloaded", "copied", "joined", "drawn",
    "first_drawn", "trains", "looked_ahead", "samples", "is_tiled", "tiles_below", "fits.splits",
)  # fmt: skip
_NUMBERS = "grain", "largest_image", "pinned", "first_layer", "calls", *(f"ledger.{name}" for name in _OF_THE_LEDGER)
_TABLES = "batches", "summed", "images", "ledger.finer", "ledger.whole"
_numbers, _tables = attrgetter(*_NUMBERS), attrgetter(*_TABLES)
_PLACES = [(path.split(".")[:-1], path.rpartition(".")[2]) for path in _NUMBERS]


def of(scope: Scope, earlier: Progress = ()) -> Progress:
    """It shares the `earlier` one's tables, if those have not changed."""
    tables = tuple(tuple(table.items()) for table in _tables(scope))
    return _numbers(scope), earlier[1] if earlier and earlier[1] == tables else tables


def restore(scope: Scope, progress: Progress) -> None:
    (numbers, tables), real_peak = progress, scope.ledger.real_peak  # a replay counts whole tensors for itself
    for (path, name), number in zip(_PLACES, numbers, strict=True):
        owner = scope
        for part in path:
            owner = getattr(owner, part)
        setattr(owner, name, number)
    scope.ledger.real_peak = max(scope.ledger.real_peak, real_peak)
    for table, items in zip(_tables(scope), tables, strict=True):
        table.clear()
        table.update(items)
