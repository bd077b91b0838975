"""Streams and events for the emulated device.

Every kernel really runs at once, so a missing wait would change no number. Instead, each stream keeps a vector clock:
how much of every stream's work is known to have ended before its own next kernel. Each use of memory is checked against
the earlier ones, and whatever a GPU could have run in the wrong order is noted in `faults`.

PyTorch's allocator hands freed memory straight back to the stream that allocated it. So allocating counts as a write on
that stream, and so does freeing.
"""

import contextlib
import math
import threading

faults = []
_current = threading.local()
_everyone = []


class Stream:
    def __init__(self, device=None):
        self.clock = {}
        _everyone.append(self)

    def _learn(self, clock):
        for stream, time in list(clock.items()):
            self.clock[stream] = max(self.clock.get(stream, 0), time)

    def tick(self):
        """Work is queued by the host, and so follows all that the host has waited for."""
        self._learn(host.clock)
        self.clock[self] = self.clock.get(self, 0) + 1

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self._learn(event.clock)

    def wait_stream(self, other):
        self._learn(other.clock)

    def synchronize(self):
        self.record_event().synchronize()


host, default = Stream(), Stream()
waits = 0  # times that the host has waited


class Event:
    def __init__(self, **_):
        self.clock = {}

    def record(self, stream=None):
        self.clock = dict((stream or current_stream()).clock)

    def synchronize(self):
        global waits
        waits += 1
        host.wait_event(self)


def current_stream(device=None):
    return getattr(_current, "stream", default)


def default_stream(device=None):
    return default


def set_stream(other):
    _current.stream = other


@contextlib.contextmanager
def stream(other):
    before = current_stream()
    _current.stream = other or before
    try:
        yield
    finally:
        _current.stream = before


def synchronize(device=None):
    for other in _everyone:
        host.wait_stream(other)
    Event().synchronize()


class Uses:
    """Who has read and written one storage, and when."""

    def __init__(self):
        self.home, self.recorded, self._times = current_stream(), set(), {}

    def note(self, by, writes, what, low=0, high=math.inf):
        for (other, wrote, start, end), (time, earlier) in list(self._times.items()):
            clashes = other is not by and (writes or wrote) and start < high and low < end
            if clashes and time > max(by.clock.get(other, 0), host.clock.get(other, 0)):
                faults.append(f"{what} does not wait for {earlier}, on another stream")
        self._times[by, writes, low, high] = by.clock.get(by, 0), what

    def free(self):
        for other in self.recorded:  # the allocator holds the memory back until these have caught up
            self.home.wait_stream(other)
        self.note(self.home, True, "the reuse of freed memory")
