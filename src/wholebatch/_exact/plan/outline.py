"""What the planner is given and what it returns. Operators and values are numbered in the order of the program."""

from typing import NamedTuple


class Cost(NamedTuple):
    """What an operator takes, for the whole batch. All but the first two are in bytes."""

    flops: int = 0
    flops_again: int = 0  # when it is recomputed, which leaves out its sums
    traffic: int = 0  # read and written a micro-batch at a time
    shared: int = 0  # read or written anew for each micro-batch, as weights are
    workspace: int = 0  # held while it runs, in proportion to the micro-batch
    fixed: int = 0  # the same, whatever the micro-batch
    parts: int = 0  # and this too unless the batch is whole: its part of each sum
    alone: int = 0  # and this too for a micro-batch of 1, which may take another kernel
    spare: int = 0  # room to leave for a library that chooses its own workspace, in proportion to the micro-batch


class Node(NamedTuple):
    """An operator."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    batch: int  # 0 if it runs whole
    microbatch: int  # the most samples that it may take at once
    cheap: bool
    backward: bool
    repeated: bool  # an earlier plan ran it too
    ordered: bool
    cost: Cost = Cost()
    overwrites: int | None = None  # the input whose memory its first output takes, if nothing else needs that
    role: str = ""  # what its backward is like. See `forecast`
    learns: int = 0  # bytes of its weights that need a gradient
    mirrors: int | None = None  # in a forecast, the node whose backward it is


class Slot(NamedTuple):
    """A value. If no node makes it, it exists already."""

    nbytes: int
    split: bool
    outlives: bool  # something that is not in the outline may yet ask for it
    held: tuple[int, int] | None = None  # if it is on the device: the samples in each of its pieces, and in all
    spilled: bool = False
    gradient: bool = False  # a parameter's
    interleaved: bool = False  # a range of its samples is not a range of its memory


class Outline(NamedTuple):
    nodes: tuple[Node, ...]
    slots: tuple[Slot, ...]


class Limits(NamedTuple):
    """What a plan may use, and on what kind of machine."""

    room: int  # bytes on the device
    gradients: int  # bytes of parameter gradients, which may be held besides
    accelerator: bool
    spill: str | None  # "host" or "disk"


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


class Plan(NamedTuple):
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
