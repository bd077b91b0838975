"""What the planner is given and what it returns. Operators and values are numbered in the order of the program."""

from typing import NamedTuple


class Node(NamedTuple):
    """An operator."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    batch: int  # 0 if it runs whole
    microbatch: int
    cheap: bool
    backward: bool
    repeated: bool  # an earlier plan ran it too
    ordered: bool


class Slot(NamedTuple):
    """A value. If no node makes it, it exists already."""

    nbytes: int
    split: bool
    outlives: bool  # something that is not in the outline may yet ask for it


class Outline(NamedTuple):
    nodes: tuple[Node, ...]
    slots: tuple[Slot, ...]
    wanted: tuple[int, ...]  # split values to be made whole


class Sweep(NamedTuple):
    """Takes every micro-batch through some nodes, or with a `batch` of 0 runs whole ones."""

    batch: int
    microbatch: int
    nodes: tuple[int, ...]
    last_uses: tuple[tuple[int, ...], ...]  # for each node, the split values that this sweep needs no more after it
    sums: frozenset[int]  # values that are not split, made here
    stores: frozenset[int]  # split values that wait for a later sweep
    joins: frozenset[int]  # split values to be made whole
    frees: frozenset[int]  # values that nothing will ask for after this sweep


Plan = tuple[Sweep, ...]
