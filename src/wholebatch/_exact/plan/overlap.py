"""Gives each sweep room for copies that run beside it: a micro-batch of fetches ahead, and one of offloads behind."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from wholebatch._exact.plan.stages import Draft


def microbatch_of(values: Collection[int], draft: Draft, sizes: Sequence[int]) -> int:
    """The bytes that one of the sweep's micro-batches holds of those values."""
    return sum(sizes[value] for value in values) // draft.batch * draft.microbatch if values and draft.batch else 0


def allot(drafts: Sequence[Draft], sizes: Sequence[int], spare: Sequence[float] | None = None) -> None:
    """Within the `spare` bytes of each. The copies go on from one sweep into the next, through any that run whole."""
    before = after = 0
    for draft in drafts:
        own = microbatch_of(draft.offloads, draft, sizes)
        draft.behind, before = max(own, before), own if draft.batch else before
    for draft in reversed(drafts):
        own = microbatch_of(draft.fetches, draft, sizes)
        draft.ahead, after = max(own, after), own if draft.batch else after
    for draft, room in zip(drafts, spare or [math.inf] * len(drafts), strict=True):
        if draft.behind + draft.ahead > room:
            draft.behind = int(min(microbatch_of(draft.offloads, draft, sizes), max(room, 0)))
            draft.ahead = int(min(draft.ahead, max(room - draft.behind, 0)))
