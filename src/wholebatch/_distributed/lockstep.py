"""Makes sure that ranks enter the same collective, without adding one and without reading from the device.

A mismatched collective cannot be caught afterwards: with equal sizes it mixes two layers' statistics, and with unequal
ones gloo aborts the process and NCCL hangs. So the ranks agree beforehand. Training repeats itself, and every rank
remembers which collective followed the last two. A rank that is about to make that one goes ahead. Any other must first
be agreed through the group's key-value store. The ranks' memories are the same, so whatever is launched matches.
"""

import json
import os
import time
from collections.abc import Callable
from datetime import timedelta
from itertools import zip_longest
from typing import Any

from wholebatch._errors import WholebatchError

# What a collective is for, in words: one entry for each layer in it.
Purpose = tuple[str, ...]

_REMEDY = (
    "Every rank of the group must run the same synchronised layers in the same order, forward and backward, and "
    "commit the same windows. Give a rank with no data an empty batch, and use eval mode for work on one rank alone."
)
_POLL = timedelta(seconds=1)
_SPIN = 0.005 if hasattr(os, "sched_yield") else 0.0  # seconds


class Lockstep:
    """One rank's record of the collectives made on one group."""

    def __init__(self, store: Any, size: int) -> None:
        self._store, self._size = store, size
        self._step = 0
        self._last_meeting = 0
        self._recent: tuple[Purpose, Purpose] = ((), ())
        self._follows: dict[tuple[Purpose, Purpose], Purpose] = {}
        self._failure: str | None = None
        self.numbered = 0  # layers with no path are told apart by their order of first use

    def run(self, purpose: Purpose, launch: Callable[[], Any], timeout: timedelta, *, on_host: bool) -> None:
        """Launches an asynchronous collective and waits for it: the host for a CPU tensor, otherwise the stream."""
        if self._failure:
            # An abandoned collective may still be in flight, and the next would pair with it.
            raise WholebatchError(f"{purpose[0]} cannot use its process group after this failure: {self._failure}")
        self._step += 1
        try:
            if self._follows.get(self._recent) != purpose:
                # Give up just before the back end does: NCCL's watchdog ends the process with no word of the layer.
                self._meet(purpose, timeout * 0.95)
                self._follows[self._recent] = purpose
            self._recent = self._recent[1], purpose
            work = launch()
            while on_host and not _finishes(work):
                self._look_for_dissent(purpose)
            if work is not None:  # a collective that has no asynchronous form
                work.wait()
        except WholebatchError:
            raise
        except RuntimeError as error:
            self._failure = (
                f"{purpose[0]} did not hear from every rank within the group's timeout ({timeout}): one has ended, "
                f"was killed or is elsewhere. {_REMEDY} PyTorch said: {next(iter(str(error).splitlines()), '')}"
            )
            raise WholebatchError(self._failure) from error

    def _key(self, what: str, step: int | None = None) -> str:
        return f"wholebatch/{self._step if step is None else step}/{what}"

    def _meet(self, purpose: Purpose, timeout: timedelta) -> None:
        store, mine = self._store, json.dumps(purpose).encode()
        first = store.compare_set(self._key("first"), "", mine)
        if first != mine:
            store.set(self._key("other"), mine)
        if store.add(self._key("arrived"), 1) == self._size:
            store.set(self._key("verdict"), "differ" if store.check([self._key("other")]) else "agree")
            for what in ("first", "other", "arrived", "verdict"):
                store.delete_key(self._key(what, self._last_meeting))
        self._last_meeting = self._step
        store.wait([self._key("verdict")], timeout)
        verdict = store.get(self._key("verdict"))
        if verdict != b"agree":
            theirs = first if first != mine else store.get(self._key("other"))
            raise self._disagreement(purpose, theirs, fatal=verdict == b"launched")

    def _look_for_dissent(self, purpose: Purpose) -> None:
        """Ends a long wait early if another rank is asking for a meeting instead."""
        if self._last_meeting != self._step and self._store.check([self._key("first")]):
            theirs = self._store.get(self._key("first"))
            self._store.set(self._key("other"), json.dumps(purpose))
            self._store.set(self._key("verdict"), "launched")
            raise self._disagreement(purpose, theirs, fatal=True)

    def _disagreement(self, purpose: Purpose, theirs: bytes, *, fatal: bool) -> WholebatchError:
        pairs = zip_longest(purpose, json.loads(theirs), fillvalue="no further layer")
        here, there = next((a, b) for a, b in pairs if a != b)
        message = f"the ranks disagree: this one is at {here}, and another is at {there}. {_REMEDY}"
        if fatal:
            self._failure = message
        return WholebatchError(message)


def _finishes(work: Any) -> bool:
    """Never through `work.is_completed()`, which holds the GIL while it waits for the work's lock.

    gloo's thread can hold that lock while it waits for the GIL, to copy saved-tensor hooks or a dispatch mode for the
    profiler. A future has a flag that takes no lock, and `wait` lets go of the GIL.
    """
    # Waking a core that has gone idle can take longer than the message does.
    future, end = work.get_future(), time.monotonic() + _SPIN
    while time.monotonic() < end and not future.done():
        os.sched_yield()
    try:
        work.wait(_POLL)
    except RuntimeError:
        return bool(future.done())
    return True
