"""Watches one training step for the ways in which a split batch corrupts BatchNorm."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from wholebatch._batchnorm.layer import Layer, running_of
from wholebatch._batchnorm.models import TemporaryHook, batch_norms
from wholebatch._distributed import ranks
from wholebatch._errors import require_positive
from wholebatch._tools.report import Finding, Report
from wholebatch._torch import dispatch, internals


@contextmanager
def audit(model: nn.Module, *, min_samples: int = 8, group: ranks.Group = None) -> Iterator[Report]:
    """A context manager around one optimizer step of any loop, on any model. It only watches, and yields a report.

    Args:
        min_samples: Normalising over fewer samples than this is a finding.
        group: The ranks that hold copies of `model`, by default all. Each must audit the same step. 1 audits this
            rank alone.
    """
    require_positive(min_samples, "min_samples")
    ranks.check_group(group)
    watchers, report = {path: _Watcher(layer) for path, layer in batch_norms(model)}, Report()
    peers = ranks.resolve(group)
    with ExitStack() as undo:
        for watcher in watchers.values():
            watcher.attach(undo)
        yield report
    mine = {path: watcher.summary() for path, watcher in watchers.items()}
    everyone = ranks.gather_objects(peers, mine, ("the end of audit()",)) if peers else {}
    report._findings = []
    for path, seen in mine.items():
        copies = {rank: theirs[path] for rank, theirs in everyone.items() if path in theirs}
        report._findings += _judge(path, watchers[path].layer, seen, copies, min_samples)
    report._layers = len(mine)
    report._unseen = [path for path, seen in mine.items() if seen.updates and not seen.samples]


class _Summary(NamedTuple):
    updates: int
    in_replays: int
    samples: list[int]  # for each real forward that normalised by batch statistics
    finite_outputs: bool
    finite_buffers: bool
    digest: str


class _Watcher:
    """One layer's step. Values stay on the device until the end."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self._start = self._before = self._counter()
        self._mean: Tensor | None = None
        self._in_replays: list[Tensor] = []
        self._uncounted: list[Tensor] = []
        self._finite: list[Tensor] = []
        self._samples: list[int] = []

    def attach(self, undo: ExitStack) -> None:
        if not isinstance(self.layer, torch.jit.ScriptModule):
            before, after = TemporaryHook(self._enter, arguments=True), TemporaryHook(self._leave, arguments=True)
            undo.enter_context(self.layer.register_forward_pre_hook(before, with_kwargs=True))
            undo.enter_context(self.layer.register_forward_hook(after, always_call=True))

    def _counter(self) -> Tensor:
        counter: Tensor | None = self.layer.num_batches_tracked
        with dispatch.aside():
            return torch.zeros((), dtype=torch.long) if counter is None else counter.clone()

    def _enter(self, layer: Any, args: Any, kwargs: Any) -> None:
        x = next((item for item in (*args, *kwargs.values()) if isinstance(item, Tensor)), None)
        real = x is not None and x.dim() > 0 and not _is_trial(x)
        running = running_of(layer) if real else None
        with dispatch.aside():
            self._before, self._mean = self._counter(), running.mean.clone() if running else None
        if x is not None and real and not internals.is_replaying() and (layer.training or layer.running_mean is None):
            self._samples.append(len(x))

    def _leave(self, layer: Any, args: Any, y: Any) -> None:
        with dispatch.aside():
            updates = self._counter() - self._before
            if self._mean is not None:  # a subclass that calls F.batch_norm itself may leave the counter alone
                still = self._mean.isclose(layer.running_mean, 0, 0, equal_nan=True).all()
                self._uncounted.append(~still & (updates == 0))
                updates = updates + self._uncounted[-1]
            if internals.is_replaying():
                self._in_replays.append(updates)
            elif isinstance(y, Tensor) and not _is_trial(y):
                self._finite.append(y.detach().isfinite().all())

    def summary(self) -> _Summary:
        running = running_of(self.layer)
        buffers = torch.cat(running[:2]).cpu() if running else torch.empty(0)
        return _Summary(
            int(self._counter()) - int(self._start) + sum(map(int, self._uncounted)),
            sum(map(int, self._in_replays)),
            self._samples,
            all(self._finite),
            bool(buffers.isfinite().all()),
            hashlib.sha256(repr(buffers.tolist()).encode()).hexdigest(),
        )


def _is_trial(x: Tensor) -> bool:
    return internals.is_fake(x) or internals.is_inferring_shapes()


def _sync_of(layer: Any) -> tuple[str, list[int] | None]:
    """How the layer synchronises, and with which ranks."""
    if isinstance(layer, Layer):
        sync, group = layer._wholebatch.settings.sync, layer._wholebatch.settings.group
    else:
        sync, group = "full" if "Sync" in type(layer).__name__ else "off", getattr(layer, "process_group", None)
    if sync == "off" or not ranks.is_running():
        return "off", None
    peers = ranks.resolve(group)
    return sync, dist.get_process_group_ranks(peers) if peers else [dist.get_rank()]


def _judge(path: str, layer: Any, seen: _Summary, copies: dict[int, _Summary], min_samples: int) -> Iterator[Finding]:
    momentum = getattr(layer, "momentum", None)  # tracing drops it
    rate = "" if momentum is None else f", so momentum {momentum:g} acts as {1 - (1 - momentum) ** seen.updates:.3g}"
    if seen.in_replays > 0:
        evidence = f"{seen.updates} updates per step, {seen.in_replays} of them in replays{rate}"
        yield Finding(path, "recomputed", evidence, "wholebatch.convert(model)")
    # fairscale's patch moves each forward's update into its replay.
    if (seen.updates - seen.in_replays or min(seen.updates, len(seen.samples))) > 1:
        remedy = "with wholebatch.accumulate(wholebatch.convert(model)):  # around the step's forwards"
        yield Finding(path, "repeated-update", f"{seen.updates} updates per step{rate}", remedy)

    sync, members = _sync_of(layer) if seen.samples or copies else ("off", None)
    copies = {rank: theirs for rank, theirs in copies.items() if members is None or rank in members}
    samples = seen.samples
    if sync == "full" and members is not None:
        if len(copies) == len(members):
            samples = [sum(shares) for shares in zip(*(theirs.samples for theirs in copies.values()), strict=False)]
        else:  # the other ranks are not being audited, so take them to be like this one
            samples = [share * len(members) for share in samples]
    if fewest := min((count for count in samples if 0 < count < min_samples), default=0):
        remedy = (
            f"model = wholebatch.Exact(model, microbatch={fewest})  # and call it with {min_samples} samples or more"
        )
        if copies and sync != "full" and fewest * len(copies) >= min_samples:
            remedy = 'wholebatch.convert(model, sync="full")'
        yield Finding(path, "small-batch", f"{fewest} samples per normalisation, fewer than {min_samples}", remedy)

    if (versions := len({theirs.digest for theirs in copies.values()})) > 1:
        remedy = 'wholebatch.convert(model, sync="running")  # starting from equal buffers'
        yield Finding(path, "ranks-differ", f"{versions} versions on {len(copies)} ranks", remedy)
    if not seen.finite_buffers:
        remedy = "wholebatch.recalibrate(wholebatch.convert(model), batches)  # converted layers then drop such updates"
        yield Finding(path, "non-finite", "the running statistics are not finite, and will never recover", remedy)
    elif not seen.finite_outputs:
        remedy = "torch.autograd.set_detect_anomaly(True)  # the cause lies before this layer"
        yield Finding(path, "non-finite", "the output was not finite; the running statistics still are", remedy)
