"""Ctrl-C, at each place where Python can deliver it."""

import sys
from pathlib import Path

import wholebatch

_PACKAGE = str(Path(wholebatch.__file__).parent)


def interrupted(run, at):
    """Calls `run`, with a KeyboardInterrupt at the start of the package's `at`th function call. False if none came."""
    calls = 0

    def trace(frame, event, _):
        nonlocal calls
        calls += frame.f_code.co_filename.startswith(_PACKAGE) and frame.f_code.co_name != "<genexpr>"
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
