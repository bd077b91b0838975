"""What a converted layer remembers between forwards, and when that becomes an update.

All of it is ordinary Python, out of reach of `state_dict`, `.half()` and DDP's buffer broadcast. A forward reaches it
through one operator, `record`, which is called on every pass and decides inside. So a first pass and its recomputation
dispatch the same operators, and compiled code neither guards on this state nor computes an output from it. When nothing
watches the operators, the forward calls `note` itself.
"""

from __future__ import annotations

import dataclasses
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from wholebatch._batchnorm import graphs, operators
from wholebatch._batchnorm.masks import Masking, lost_mask
from wholebatch._batchnorm.pending import Pending
from wholebatch._batchnorm.running import Running, update
from wholebatch._batchnorm.settings import Settings
from wholebatch._distributed import ranks
from wholebatch._errors import WholebatchError, name
from wholebatch._kernels import portable
from wholebatch._kernels.moments import merge_layers
from wholebatch._torch import internals
from wholebatch._torch.recomputation import is_recomputing

_FORMAT = 2

_trackers: WeakValueDictionary[int, Tracker] = WeakValueDictionary()


class Tracker:
    """One layer's settings, pending moments and masks."""

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or Settings()
        self.pending = Pending()
        self.masking: Masking | None = None
        self.last_call: object = None  # what `shortcut` has checked
        self._numbers: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

        # Operators take tensors, not objects. The key is random because an exported graph may outlive the process.
        key = secrets.randbits(62)
        _trackers[key] = self
        with torch.inference_mode(False):
            self.handle = torch.tensor([key], device="cpu")

    @property
    def path(self) -> str | None:
        return self.settings.path

    def configure(self, **changes: Any) -> None:
        self.settings = dataclasses.replace(self.settings, **changes)

    def masks(self) -> Masking:
        with self.pending.lock:
            self.masking = self.masking or Masking()
        return self.masking

    def listener(self, path: str) -> Tracker:
        """A tracker with this one's masks, which collects moments and never updates or communicates."""
        tracker = Tracker(Settings(path, chunks=None))
        tracker.masking = self.masking
        return tracker

    def __deepcopy__(self, memo: object) -> Tracker:
        return Tracker(self.settings)

    def __reduce__(self) -> tuple[Any, ...]:
        group = self.settings.group if isinstance(self.settings.group, int | None) else ranks.LOST
        return Tracker, (), {**vars(self.settings), "group": group, "format": _FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _FORMAT:
            raise WholebatchError(f"this model was pickled in format {state['format']}: upgrade wholebatch to load it.")
        self.configure(**{key: value for key, value in state.items() if key != "format"})

    def describe(self, group: dist.ProcessGroup, phase: str, width: int) -> str:
        """This layer's part in a collective, in words that are the same on every rank."""
        who = name(self.path)
        if not self.path:
            if group not in self._numbers:
                ranks.lockstep(group).numbered += 1
                self._numbers[group] = ranks.lockstep(group).numbered
            who = f"BatchNorm layer #{self._numbers[group]}"
        return f"{who} ({phase}, {width} channels)"

    def counts(self, grad_enabled: bool) -> bool:
        """Whether the training forward now running belongs in the running statistics."""
        if self.pending.paused or is_recomputing() or internals.is_inferring_shapes():
            return False
        return grad_enabled or not self.settings.patches or internals.is_inside_autograd_function()

    def add(self, moments: Tensor) -> list[Tensor]:
        """Takes note of one forward that counts. If an update is now due, returns the moments to make it from."""
        settings, in_window = self.settings, self.pending.in_window()
        if settings.sync == "running" and settings.peers("running"):
            ranks.refuse_join(self.path)
        return self.pending.add(moments, None if in_window else settings.chunks)

    def updates_at_once(self) -> bool:
        """Whether a forward now would make an update from its own moments alone."""
        return self.settings.chunks == 1 and not (self.pending.in_window() or self.pending.paused or is_recomputing())


def find(handle: Tensor) -> Tracker | None:
    return _trackers.get(handle.tolist()[0])


def commit(layers: Iterable[tuple[Tracker, Running]]) -> None:
    """One update of each layer from what is pending."""
    update_from([(tracker, running, tracker.pending.take()) for tracker, running in layers])


def update_from(layers: Iterable[tuple[Tracker, Running, list[Tensor]]]) -> None:
    """One update of each layer from the moments given, with one collective per group. If one fails, none is made."""
    batches = defaultdict(list)
    for tracker, running, pieces in layers:
        group = tracker.settings.peers("running")
        if group or pieces:
            batches[group or running.mean.device].append((tracker, running, pieces))
    with internals.bookkeeping():
        updates = []
        for key, batch in batches.items():
            trackers, buffers, pending = zip(*batch, strict=True)
            widths = [len(running.mean) for running in buffers]
            moments = merge_layers(pending, widths, buffers[0].mean.device)
            if not isinstance(key, torch.device):
                purpose = tuple(t.describe(key, "update", width) for t, width in zip(trackers, widths, strict=True))
                moments = ranks.merge_across(key, moments, purpose)
            updates.append((buffers, moments))
        for buffers, moments in updates:
            update(buffers, moments)


def note(
    tracker: Tracker, moments: Tensor, running: Callable[[], Running], grad_enabled: bool, x: Tensor | None = None
) -> None:
    """Records a training forward, unless it does not count. `x` is its input, if the moments may have drifted.

    In a window the buffers are not needed, so `running` does not look them up until they are.
    """
    if moments.is_cuda and torch.cuda.is_current_stream_capturing() and not is_recomputing():
        buffers, updates = running(), tracker.updates_at_once() and tracker.counts(grad_enabled)
        again = partial(note, tracker, running=lambda: buffers, grad_enabled=grad_enabled)
        graphs.note(graphs.Captured(tracker, buffers, moments.detach(), updates, graphs.mask_of(tracker), again))
        if not updates:
            return
    if tracker.counts(grad_enabled):
        with tracker.pending.lock:  # or two threads' updates could undo each other
            if due := tracker.add(moments if x is None else portable.corrected(moments, x)):
                update_from([(tracker, running(), due)])


def _record(
    handle: Tensor,
    moments: Tensor,
    x: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    updates: Tensor | None,
    momentum: float | None,
    grad_enabled: bool,
    compiled: bool,
) -> None:
    tracker = find(handle) or Tracker()  # an exported graph that has outlived its layer updates at once
    if compiled:  # which reuses an operator's inputs once it returns
        moments = moments.clone()
    note(tracker, moments, lambda: Running(mean, variance, updates, momentum), grad_enabled, x)


record = operators.define(
    "record(Tensor handle, Tensor moments, Tensor? x, Tensor(a!) mean, Tensor(b!) variance, Tensor(c!)? updates, "
    "float? momentum, bool grad_enabled, bool compiled) -> ()",
    _record,
    lambda *args: None,
)


def _check_mask(handle: Tensor, token: Tensor) -> None:
    """Compiled code takes the mask in force, so in a recomputation that must be the first pass's."""
    tracker = find(handle)
    if tracker and tracker.masking and tracker.masking.choose(tracker.path) is not tracker.masking.block:
        if not is_recomputing():
            raise WholebatchError(
                f"{name(tracker.path)} is compiled, and another thread has given it another mask. Call it from one "
                "thread at a time, or give each thread a copy of the model."
            )
        raise lost_mask(tracker.path, "it is compiled, and backward is running outside that masked() block")


check_mask = operators.define("check_mask(Tensor handle, Tensor(a!) token) -> ()", _check_mask, lambda *args: None)
