"""What the planner may use, and what it returns."""

from dataclasses import dataclass
from typing import NamedTuple


class Limits(NamedTuple):
    """What a plan may use, and on what kind of machine."""

    room: int  # bytes on the device
    gradients: int  # bytes of parameter gradients, which may be held besides
    accelerator: bool
    spill: str | None  # "host" or "disk"
    fused: bool = False  # runs of light operators will be one kernel


class Sweep(NamedTuple):
    """Takes every micro-batch through some nodes, or with a `batch` of 0 runs whole ones."""

    batch: int
    microbatch: int
    nodes: tuple[int, ...]
    last_uses: tuple[tuple[int, ...], ...]  # for each node, the split values that this sweep needs no more after it
    sums: frozenset[int]  # values that are not split, made here
    stores: frozenset[int]  # split values that wait on the device for a later sweep
    spills: frozenset[int]  # those that wait elsewhere
    frees: frozenset[int]  # values that leave the device in this sweep
    forgets: frozenset[int]  # spilled values that are read for the last time
    fetches: tuple[int, ...] = ()  # all the spilled values that are read, in the order of their first use
    ahead: int = 0  # bytes that may be fetched before they are needed
    behind: int = 0  # and that may still be on their way out


@dataclass(frozen=True, eq=False)
class Plan:
    sweeps: tuple[Sweep, ...]
    peak: int  # bytes on the device, beyond the parameter gradients
    spills: frozenset[int] = frozenset()  # values to spill before the first sweep
    frees: frozenset[int] = frozenset()  # then, values to take off the device
    forgets: frozenset[int] = frozenset()
    needs: int = 0  # the room that it was made to fit in: `peak`, what is left spare, and what backward will take


class Shortfall(NamedTuple):
    """In place of a plan, if none fits."""

    least: int  # the room in which one does
    node: int  # which is running at that plan's peak
