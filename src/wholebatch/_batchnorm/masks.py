"""Which mask a forward uses. A recomputation uses its first pass's, although that `masked` block may have ended."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wholebatch._errors import BadValue, WholebatchError, name
from wholebatch._torch import internals, recomputation, regions, threads

Mask = Tensor | Callable[[str, Tensor], Tensor | None]

_changing = threading.Lock()


class Block(NamedTuple):
    """One `masked` block, as one layer sees it."""

    mask: Mask
    path: str
    start: regions.Position  # a checkpoint that enclosed the block will enter it again when it recomputes
    thread: int
    model: weakref.ref[nn.Module]
    users: set[int]  # holds its thread, once that has run the model itself


class Masking:
    """The masks of one layer. A layer that was never masked has none of this to pay for."""

    def __init__(self) -> None:
        self.block: Block | None = None  # the newest that is open, on any thread. Compiled code takes this
        self._open: list[Block] = []
        self._handed: Callable[[], object] | None = None  # the `users` of the last block that another thread took
        self._since = regions.clock()
        self._remembered: dict[int, tuple[Block | None, int]] = {}  # by region, for as long as that lives
        with torch.inference_mode(False):
            self.token = torch.zeros(1, device="cpu")  # an operator that writes to nothing would be compiled away

    def enter(self, block: Block) -> None:
        with _changing:
            self._open, self.block = [*self._open, block], block

    def leave(self, block: Block) -> None:
        with _changing:
            self._open = [other for other in self._open if other is not block]
            self.block = self._open[-1] if self._open else None

    def _in_force(self, path: str | None, replaying: bool) -> Block | None:
        """This thread's own. Failing that, the block of the thread that has handed it this work."""
        newest = {block.thread: block for block in self._open}
        if (own := newest.get(threading.get_ident())) is not None or replaying:
            if own is not None:
                own.users.add(own.thread)
            return own
        if self._handed is not None and (thread := recomputation.employer()) is not None:
            if thread in newest and newest[thread].start.replaying is not None:  # it was entered again
                return newest[thread]
            if not any(self._handed() is block.users for block in self._open):
                raise lost_mask(path, "it runs on a thread of its own, and that masked() block has ended")
            return next(block for block in self._open if self._handed() is block.users)
        found = {block.thread: self._waits(block) for block in newest.values()}
        for wanted in (threads.Waits.FOR_THIS, threads.Waits.FOR_ANY):
            if len(blocks := [newest[thread] for thread, waits in found.items() if waits is wanted]) == 1:
                self._handed = weakref.ref(blocks[0].users)
                return blocks[0]
        if set(found.values()) - {None, threads.Waits.FOR_A_PEER} and not threads.is_main():
            raise WholebatchError(
                f"{name(path)} is running on a thread that has no mask, and it cannot be told whether it works for "
                "one that has. Enter masked() on the thread that calls it: for no mask, with `lambda path, x: None`."
            )
        return None

    def _waits(self, block: Block) -> threads.Waits | None:
        """How the block's thread waits for this one. None if it is clearly about its own work."""
        whole = any(block.model() is module for module in internals.selves())

        def is_idle(stack: threads.Stack) -> bool:
            is_open = any(block is other for other in self._open)
            return bool(stack) and is_open and not any(map(recomputation.starts_backward, stack))

        def calls(stack: threads.Stack) -> list[nn.Module]:
            return [frame.f_locals["self"] for frame in stack if internals.is_a_call(frame)]

        # A pipeline's threads run parts of the model during its call. A second call of all of it is another's.
        if not whole and calls(threads.others().get(block.thread, [])):
            return threads.Waits.FOR_ANY
        waits = threads.watch(block.thread, lambda x: is_idle(x) and not any(block.model() is y for y in calls(x)))
        return None if block.thread in block.users and waits is not threads.Waits.FOR_THIS else waits

    def choose(self, path: str | None) -> Block | None:
        """The block that applies to the forward now running, noted for any checkpoint that may recompute it."""
        here = regions.position()
        block = self._in_force(path, here.replaying is not None)
        outside: list[Any] = []
        if block is not None and block.start.replaying is here.replaying:
            outside = block.start.enclosing
        elif here.replaying is not None:
            block = self._recall(here.replaying, path)
        for region in here.enclosing:
            anchor = regions.anchor(region)
            if id(anchor) not in self._remembered and not any(region is other for other in outside):
                self._remembered[id(anchor)] = block, _version(block)
                weakref.finalize(anchor, self._remembered.pop, id(anchor))
        return block

    def _recall(self, region: Any, path: str | None) -> Block | None:
        found = self._remembered.get(id(regions.anchor(region)))
        if found is None:
            if regions.is_known_or_older(region, self._since):
                return None
            raise lost_mask(path, "this kind of checkpointing does not show which forward it repeats")
        if found[1] != _version(found[0]):
            raise lost_mask(path, "that tensor has been overwritten since")
        return found[0]


def _version(block: Block | None) -> int:
    return regions.version(block.mask) if block is not None and isinstance(block.mask, Tensor) else 0


def lost_mask(path: str | None, reason: str) -> WholebatchError:
    return WholebatchError(
        f"{name(path)} is being recomputed and cannot have its first pass's mask: {reason}. Enter masked() inside the "
        "checkpointed function, and pass a copy of the mask to that as an argument."
    )


def mask_for(block: Block, x: Tensor) -> Tensor | None:
    """The block's mask for the input `x`, shaped to broadcast against it."""
    mask = block.mask if isinstance(block.mask, Tensor) else block.mask(block.path, x)
    if mask is None:
        return None
    wanted = (x.shape[0], *x.shape[2:])
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or tuple(mask.shape) != wanted:
        got = f"{mask.dtype} of shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
        raise BadValue(
            f"{name(block.path)} has input of shape {tuple(x.shape)}, so its mask must be bool of shape {wanted}, not "
            f"{got}. Where layers differ in shape, pass a function (path, input) that returns each one's mask or None."
        )
    return mask.to(x.device).unsqueeze(1)
