"""What `explain` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from wholebatch._errors import plain
from wholebatch._exact.budget import size_text

_MOST_ROWS = 5


class Whole(NamedTuple):
    """A tensor that could not stay split."""

    layer: str  # its path in the model: empty for the model itself, and in brackets for a place outside it
    line: str  # file and line number
    bytes: int
    why: str


@dataclass(frozen=True, repr=False)
class Report:
    """One step. Sizes are in bytes, and leave out one set of parameter gradients."""

    peak_bytes: int
    unsplit_bytes: int
    flops_ratio: float
    spilled_bytes: int
    whole: list[Whole]

    def __repr__(self) -> str:
        rows = [
            ("peak memory", f"{size_text(self.peak_bytes)} ({self.peak_bytes / max(self.unsplit_bytes, 1):.0%})"),
            ("unsplit memory", size_text(self.unsplit_bytes)),
            ("arithmetic", f"{self.flops_ratio:.2f} times the unsplit step's"),
            ("spilled", size_text(self.spilled_bytes) if self.spilled_bytes else "nothing"),
        ]
        whole = [f"{size_text(x.bytes)} in {x.layer or 'the model'}, {x.line}: {x.why}" for x in self.whole]
        whole[_MOST_ROWS:] = [f"and {len(whole) - _MOST_ROWS} more"] * (len(whole) > _MOST_ROWS)
        rows += [("" if index else "ran whole", text) for index, text in enumerate(whole or ["nothing"])]
        return "\n".join(f"{title:<16}{plain(text)}" for title, text in rows)
