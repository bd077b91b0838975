"""Whether this thread is working for another, as it is in `pool.submit(model, x).result()`.

Python keeps no record of who handed work over. But whoever did must wait for it sooner or later, and what a thread is
waiting for can be read from its stack.
"""

import concurrent.futures
import dis
import enum
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_PATIENCE = 2.0  # seconds for a busy thread to start waiting, which it does at once unless it has work of its own
_STILL = 5  # looks, at a thread that has not moved
_WAITS = ("threading", "selectors")
_PLUMBING = ("threading", "selectors", "queue", "concurrent", "asyncio", "multiprocessing")

Stack = list[FrameType]  # innermost first


class Waits(enum.Enum):
    FOR_THIS = enum.auto()  # for this thread, or its future
    FOR_ANY = enum.auto()  # on a queue or in an event loop, where anyone may answer
    FOR_A_PEER = enum.auto()  # at a barrier
    OTHERWISE = enum.auto()  # for something else, or for nothing


def stack_from(frame: FrameType | None) -> Stack:
    stack = []
    while frame is not None:
        stack.append(frame)
        frame = frame.f_back
    return stack


def others() -> dict[int, Stack]:
    own = threading.get_ident()
    return {thread: stack_from(frame) for thread, frame in sys._current_frames().items() if thread != own}


def is_main() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _held(stack: Stack) -> Iterator[Any]:
    for frame in stack:
        for item in list(frame.f_locals.values()):
            yield item
            if isinstance(item, concurrent.futures.ThreadPoolExecutor):
                yield from list(item._threads) if frame.f_code.co_name == "shutdown" else ()
            elif type(item) in (list, tuple, set, dict):
                yield from [*item, *item.values()] if type(item) is dict else list(item)


def _work_of(thread: int, stack: Stack) -> set[int]:
    """The ids of what others would wait on: the thread, and the future that it is working for."""
    work = (frame.f_locals.get("self") for frame in stack if _package(frame) == "concurrent")
    futures = filter(None, (getattr(item, "future", None) for item in work))
    return {*map(id, futures), *(id(x) for x in threading.enumerate() if x.ident == thread)}


def _waits(stack: Stack, seen: frozenset[int]) -> Waits | None:
    """None while it is busy, or is waiting for a thread that is. That is none of those `seen`."""
    plumbing = stack[: next((i for i, frame in enumerate(stack) if _package(frame) not in _PLUMBING), len(stack))]
    names = {frame.f_code.co_name for frame in plumbing}
    if not plumbing or _package(stack[0]) not in _WAITS or "start" in names or not names & {"wait", "join", "select"}:
        return None
    if "join" in names or any(_package(frame) == "concurrent" for frame in plumbing):
        held = _held(stack[: len(plumbing) + 3])  # with the frames that called it
        awaited = {id(x) for x in held if "join" in names or not isinstance(x, threading.Thread)}
        if awaited & _work_of(threading.get_ident(), stack_from(sys._getframe())):
            return Waits.FOR_THIS
        between = {t: x for t, x in others().items() if t not in seen and awaited & _work_of(t, x)}
        found = [_waits(x, seen | {t}) for t, x in between.items()]  # it may have handed the work on
        if Waits.FOR_THIS in found or None in found:
            return Waits.FOR_THIS if Waits.FOR_THIS in found else None
    if isinstance(plumbing[-1].f_locals.get("self"), threading.Barrier):
        return Waits.FOR_A_PEER
    answered = any(_package(frame) in ("queue", "asyncio", "multiprocessing") for frame in plumbing)
    return Waits.FOR_ANY if answered else Waits.OTHERWISE


def _is_at_a_simple_queue(frame: FrameType) -> bool:
    """Its `get` is in C, and has no frame."""
    before = [x for x in dis.get_instructions(frame.f_code) if x.offset <= frame.f_lasti][-8:]
    named = [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)]
    named += getattr(frame.f_locals.get("self"), "__dict__", {}).values()
    return any(x.argval == "get" for x in before) and any(type(x) is queue.SimpleQueue for x in named)


def watch(thread: int, is_relevant: Callable[[Stack], bool]) -> Waits | None:
    """What that thread waits for, once it does. None as soon as its stack is not relevant."""
    deadline, place, stills = time.monotonic() + _PATIENCE, None, 0
    while is_relevant(stack := stack_from(sys._current_frames().get(thread))):
        if (found := _waits(stack, frozenset({thread}))) is not None or time.monotonic() > deadline:
            return found or Waits.OTHERWISE
        stills = stills + 1 if place == (place := (stack[0].f_code, stack[0].f_lasti)) else 0
        if stills == _STILL and _is_at_a_simple_queue(stack[0]):
            return Waits.FOR_ANY
        del stack  # its frames would keep their tensors
        time.sleep(1e-4)
    return None
