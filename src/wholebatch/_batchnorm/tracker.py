"""What a converted layer remembers between forwards, and when that becomes an update.

All of it is ordinary Python, out of reach of `state_dict`, `.half()` and DDP's buffer broadcast. A forward reaches it
through one operator, `record`, which is called on every pass and decides inside. So a first pass and its replay
dispatch the same operators, and compiled code neither guards on this state nor computes an output from it. When nothing
watches the operators, the forward calls `note` itself.
"""

from __future__ import annotations

import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from wholebatch._batchnorm import operators
from wholebatch._batchnorm.masks import Masking, lost_mask
from wholebatch._batchnorm.running import Running, update
from wholebatch._distributed import ranks
from wholebatch._errors import WholebatchError, name
from wholebatch._kernels import portable
from wholebatch._kernels.moments import merge_layers, pile
from wholebatch._torch import internals

_FORMAT = 2

_trackers: WeakValueDictionary[int, Tracker] = WeakValueDictionary()


class Tracker:
    """One layer's settings and pending moments."""

    def __init__(self) -> None:
        # Kept by copies and pickles.
        self.path: str | None = None
        self.sync = "off"
        self.group: ranks.Group | str = None
        self.chunks: int | None = 1  # forwards per update outside a window; None leaves it to someone else
        self.patches = 0  # while positive, a plain no_grad forward records nothing
        self.only_patched = False  # converted by those patches alone, so removing them reverts the layer

        self.in_window = False
        self.target: Tensor | None = None  # the running mean that the open window is pooling for
        self.check_window: Callable[[], None] | None = None  # closes the window if its owner has gone
        self.masking: Masking | None = None
        self.pauses = 0
        self.pieces: list[Tensor] = []
        self.forwards = 0
        self.divert: Callable[[Tensor, Tensor | None, Tensor | None], Tensor] | None = None  # while Exact captures
        self._lock = threading.RLock()
        self._numbers: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

        # Operators take tensors, not objects. The key is random because an exported graph may outlive the process.
        key = secrets.randbits(62)
        _trackers[key] = self
        with torch.inference_mode(False):
            self.handle = torch.tensor([key], device="cpu")

    def _settings(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("path", "sync", "group", "chunks", "patches", "only_patched")}

    def __deepcopy__(self, memo: object) -> Tracker:
        copy = Tracker()
        vars(copy).update(self._settings())
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        group = self.group if isinstance(self.group, int | None) else ranks.LOST
        return Tracker, (), {**self._settings(), "group": group, "format": _FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _FORMAT:
            raise WholebatchError(f"this model was pickled in format {state['format']}: upgrade wholebatch to load it.")
        vars(self).update({key: value for key, value in state.items() if key != "format"})

    def peers(self, sync: str) -> dist.ProcessGroup | None:
        """The group to talk to, if this layer is set to `sync` and has company."""
        return ranks.resolve(self.group, self.path) if self.sync == sync else None

    def describe(self, group: dist.ProcessGroup, phase: str, width: int) -> str:
        """This layer's part in a collective, in words that are the same on every rank."""
        who = name(self.path)
        if not self.path:
            if group not in self._numbers:
                ranks.lockstep(group).numbered += 1
                self._numbers[group] = ranks.lockstep(group).numbered
            who = f"BatchNorm layer #{self._numbers[group]}"
        return f"{who} ({phase}, {width} channels)"

    def add(self, moments: Tensor) -> None:
        with self._lock:
            self.forwards += 1
            self.pieces = pile(self.pieces, moments)

    def take(self) -> list[Tensor]:
        """Hands over what is pending, and forgets it."""
        with self._lock:
            pieces, self.pieces, self.forwards = self.pieces, [], 0
        return pieces

    def record(self, moments: Tensor, running: Callable[[], Running]) -> None:
        """Takes note of one real forward. In a window it has no need of the buffers, so it does not look them up."""
        if self.check_window is not None:
            self.check_window()
        if self.sync == "running" and self.peers("running"):
            ranks.refuse_join(self.path)
        if (self.in_window or self.chunks != 1) and moments.is_cuda and torch.cuda.is_current_stream_capturing():
            raise WholebatchError(
                f"{name(self.path)} is pooling its statistics, which a CUDA graph cannot replay. "
                "Capture and replay graphs outside accumulate(), or use torch.compile(mode='reduce-overhead')."
            )
        with self._lock:
            self.add(moments)
            if not self.in_window and self.chunks is not None and self.forwards >= self.chunks:
                commit([(self, running())])


def find(handle: Tensor) -> Tracker | None:
    return _trackers.get(handle.tolist()[0])


def commit(layers: Iterable[tuple[Tracker, Running]]) -> None:
    """One update of each layer from what is pending, with one collective per group. If one fails, none is made."""
    batches = defaultdict(list)
    for tracker, running, pieces in [(tracker, running, tracker.take()) for tracker, running in layers]:
        group = tracker.peers("running")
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
    """Records a training forward, unless it does not count. `x` is its input, if the moments may have drifted."""
    if tracker.pauses or internals.is_replaying() or internals.is_inferring_shapes():
        return
    if tracker.patches and not grad_enabled and not internals.is_inside_autograd_function():
        return
    tracker.record(moments if x is None else portable.corrected(moments, x), running)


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
    """Compiled code takes the mask in force, so in a replay that must be the first pass's."""
    tracker = find(handle)
    if tracker and tracker.masking and tracker.masking.choose(tracker.path) is not tracker.masking.block:
        raise lost_mask(tracker.path, "it is compiled, and backward is running outside that masked() block")


check_mask = operators.define("check_mask(Tensor handle, Tensor(a!) token) -> ()", _check_mask, lambda *args: None)
