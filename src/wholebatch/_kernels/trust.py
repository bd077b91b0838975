"""Which Triton kernels may be used.

A kernel is compiled on the user's machine, by a compiler and for a device that it may never have met. So before its
first use it is held against plain PyTorch on that device. One that fails to build, spills or differs gives way for the
rest of the process, and its callers take the portable path.
"""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

_Built = TypeVar("_Built")

refusals = 0  # rises whenever a kernel is refused, so that what was decided before can be decided again
unusable = False  # whether Triton can build nothing at all here
reported: dict[str, str] = {}  # for each cause of giving way, the first reason

_lock = threading.RLock()
_verdicts: dict[tuple[Hashable, torch.device], Any] = {}


class Unusable(Exception):
    """A failure that every other kernel would meet too."""


class Spills(Exception):
    """The compiler has left much of a kernel's values in memory, which can make it hundreds of times slower."""


class _Differs(Exception):
    pass


_PROBLEMS: dict[type, str] = {_Differs: "differs from PyTorch's operators", Spills: "spills its registers"}


class _Coming(NamedTuple):
    built: Any
    compiling: Future[None]
    mismatches: Callable[[Any], Tensor]


class _Here(threading.local):
    start: Callable[[], ThreadPoolExecutor] | None = None  # within `side_by_side`


_here, _coming = _Here(), dict[tuple[Hashable, torch.device], _Coming]()


def trusted(
    key: Hashable,
    device: torch.device,
    build: Callable[[], _Built],
    mismatches: Callable[[_Built], Tensor],
    compile: Callable[[_Built], None] | None = None,
) -> _Built | None:
    """What `build` makes, once `mismatches` has counted none in its results. None if it has given way.

    If the slow part is left to `compile`, that can be done `side_by_side`.
    """
    global refusals
    if (key, device) not in _verdicts:
        with _lock:
            if (key, device) not in _verdicts:
                if unusable or is_capturing(device):  # a capture forbids reading the count back
                    refusals += not unusable
                    return None
                # Triton sets itself up with the first, and that is not to be done twice at once.
                if compile is not None and _here.start is not None and _verdicts:
                    with contextlib.suppress(RuntimeError):  # a pool takes no work once the main thread has ended
                        return _begin(key, device, build, mismatches, compile)
                _decide(key, device, lambda: _compiled(build(), compile), mismatches)
    found: _Built | None = _verdicts[key, device]
    return found


def _compiled(built: _Built, compile: Callable[[_Built], None] | None) -> _Built:
    if compile is not None:
        compile(built)
    return built


def _begin(
    key: Hashable, device: torch.device, build: Callable[[], _Built], mismatches: Any, compile: Any
) -> _Built | None:
    def on_the_device() -> None:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            compile(built)

    if (key, device) not in _coming:
        assert _here.start is not None
        try:
            built = build()
        except Exception as error:
            _verdicts[key, device] = None
            give_way(error)
            return None
        _coming[key, device] = _Coming(built, _here.start().submit(on_the_device), mismatches)
    found: _Built = _coming[key, device].built
    return found


@contextlib.contextmanager
def side_by_side() -> Iterator[None]:
    """Within it, new kernels are compiled on other threads and cannot be launched. They are checked as it ends.

    So whatever was planned with them must be planned again if `refusals` has risen.
    """
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start() -> ThreadPoolExecutor:
            stack.enter_context(_lock)  # another thread may find these kernels in a plan, and must wait for the checks
            stack.callback(_forget_those_left)
            stack.callback(
                (pool := ThreadPoolExecutor(os.cpu_count(), "wholebatch-compile")).shutdown, cancel_futures=True
            )
            return pool

        try:
            _here.start = start
            yield
        except Exception:
            _check_those_coming()  # a refused budget is usually followed by a larger one
            raise
        finally:
            _here.start = None
        _check_those_coming()


def _check_those_coming() -> None:
    with _lock:
        for (key, device), (built, compiling, mismatches) in list(_coming.items()):
            _decide(key, device, lambda: compiling.result() or built, mismatches)  # noqa: B023 (it is called at once)
            del _coming[key, device]


def _forget_those_left() -> None:
    """After Ctrl-C, or a check that ran out of memory. No plan that has them may be used."""
    global refusals
    refusals += len(_coming)
    _coming.clear()


def give_way(error: Exception) -> None:
    """Warns once for each cause, since one missing compiler or one bad driver fails many kernels."""
    global refusals, unusable
    refusals += 1
    unusable = unusable or isinstance(error, Unusable)
    problem = _PROBLEMS.get(type(error), "could not be built")
    if problem not in reported:
        reason = reported[problem] = str(error).strip().rpartition("\n")[2].rstrip(".") or type(error).__name__
        warnings.warn(
            f"wholebatch: a Triton kernel {problem} ({reason}). PyTorch's operators take its place, "
            "with the same results. wholebatch.set_backend('portable') chooses them without this warning.",
            RuntimeWarning,
            stacklevel=2,
        )


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _decide(key: Hashable, device: torch.device, build: Callable[[], Any], mismatches: Callable[[Any], Tensor]) -> None:
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    outcome: Future[Any] = Future()

    def attempt() -> None:
        try:
            with _on(stream):
                built = build()
                if count := int(mismatches(built)):
                    raise _Differs(f"in {count} values, on {device}")
            outcome.set_result(built)
        except BaseException as error:
            outcome.set_exception(error)

    # Dispatch and function modes, autocast, grad mode, tracers and the compiler's hook all belong to a thread. A new
    # thread is free of every one, with nothing to put back.
    try:
        (thread := threading.Thread(target=attempt, name="wholebatch-compile")).start()
        thread.join()
        _verdicts[key, device] = outcome.result()
    except torch.OutOfMemoryError:  # which says nothing of the kernel
        raise
    except Exception as error:
        _verdicts[key, device] = None
        give_way(error)


@contextlib.contextmanager
def _on(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """On the caller's stream, whose cached memory is at hand, and with leave to wait for it."""
    if stream is None:
        yield
        return
    torch.cuda.set_device(stream.device)
    torch.cuda.set_stream(stream)
    with free_to_wait():
        yield


@contextlib.contextmanager
def free_to_wait() -> Iterator[None]:
    if forbidding := torch.cuda.is_initialized() and torch.cuda.get_sync_debug_mode():
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if forbidding:
            torch.cuda.set_sync_debug_mode(forbidding)
