"""What a step held, recomputed, moved and ran whole."""

from typing import NamedTuple

from wholebatch._exact.lower.program import Program


class Whole(NamedTuple):
    """A tensor that could not stay split."""

    layer: str  # its path in the model: empty for the model itself, and in brackets for a place outside it
    line: str  # file and line number
    bytes: int
    why: str


class Computation(NamedTuple):
    """One program that has run. It holds no tensor."""

    program: Program
    beside: int  # bytes that the step held meanwhile, and that are not the program's
    parameters: tuple[int, ...]  # for each node, the id of one that it reads, or 0


class Summary(NamedTuple):
    peak_bytes: int
    unsplit_bytes: int
    flops_ratio: float
    offloaded_bytes: int
    whole: list[Whole]
    flops: int = 0  # of the unsplit step
    computations: tuple[Computation, ...] = ()
    trained: bool = True
