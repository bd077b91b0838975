"""What a step held, recomputed, moved and ran whole."""

from typing import NamedTuple


class Whole(NamedTuple):
    """A tensor that could not stay split."""

    layer: str  # its path in the model: empty for the model itself, and in brackets for a place outside it
    line: str  # file and line number
    bytes: int
    why: str


class Summary(NamedTuple):
    peak_bytes: int
    unsplit_bytes: int
    flops_ratio: float
    spilled_bytes: int
    whole: list[Whole]
