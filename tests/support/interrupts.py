"""Ctrl-C, at each place where Python can deliver it."""

import inspect
import sys
from pathlib import Path

import wholebatch

_PACKAGE = str(Path(wholebatch.__file__).parent)


def interrupted(run, at):
    """Calls `run`, with a KeyboardInterrupt at the start of the package's `at`th function call. False if none came."""
    calls = 0

    def trace(frame, event, _):
        nonlocal calls
        # Closing a generator counts as a call too, but Python delivers no signal there.
        calls += frame.f_code.co_filename.startswith(_PACKAGE) and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if calls > at:
            raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        run()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    assert calls <= at, "the interrupt was swallowed"
    return False
