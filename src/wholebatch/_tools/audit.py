"""Watches one training step for the ways in which a split batch corrupts BatchNorm."""

import dataclasses
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn

from wholebatch._batchnorm import functional
from wholebatch._batchnorm.convert import call_to_convert, obstacle
from wholebatch._batchnorm.layer import Layer
from wholebatch._batchnorm.models import batch_norms, is_batch_norm
from wholebatch._distributed import ranks
from wholebatch._errors import require_positive
from wholebatch._tools.report import Finding, Report
from wholebatch._tools.watchers import BareCalls, Step, Summary, Watcher


@contextmanager
def audit(model: nn.Module, *, min_samples: int = 8, group: ranks.Group = None) -> Iterator[Report]:
    """Watches one optimizer step of your own loop for the ways in which a split batch corrupts BatchNorm.

    It changes nothing. It sees BatchNorm layers and bare calls of `F.batch_norm`, and says so if it saw none. Compiled
    code runs no hooks, so there only a layer's number of updates and its buffers are checked.

    | Kind of finding | Meaning |
    | --- | --- |
    | `"recomputed"` | A checkpoint's recomputation updated the statistics |
    | `"repeated-update"` | Real forwards updated them more than once |
    | `"small-batch"` | Fewer than `min_samples` samples were normalised together |
    | `"ranks-differ"` | Ranks that should hold the same statistics do not |
    | `"non-finite"` | The layer's output or statistics held an `inf` or a NaN |

    Args:
        model: Any module, converted or not.
        min_samples: Normalising over fewer samples than this is a finding.
        group: The ranks that hold copies of `model`, by default all. Each must audit the same step. In a pipeline pass
            the data-parallel group, and for this rank alone pass 1.

    Returns:
        A context manager, which gives a report to print once the block has ended. Its `ok` is true if its `findings`
            are empty. Each finding has a `layer`, a `kind`, its `evidence` and a `remedy`.

    Examples:
        >>> model = nn.BatchNorm1d(4)
        >>> with wb.audit(model) as report:
        ...     for x in torch.randn(16, 4).split(4):
        ...         model(x).square().mean().backward()
        >>> [finding.kind for finding in report.findings]
        ['repeated-update', 'small-batch']
    """
    require_positive(min_samples, "min_samples")
    ranks.check_group(group)
    watchers, report = {path: Watcher(layer) for path, layer in batch_norms(model)}, Report()
    peers = ranks.resolve(group)
    layers = {watcher.layer for watcher in watchers.values()}
    bare: dict[tuple[Any, ...], BareCalls] = {}

    def watch(call: functional.Call) -> Any:
        if call.caller in layers:
            return call.run(call.arguments)
        mean = call.arguments["running_mean"]
        kept = call.updates and (is_batch_norm(call.caller or model) or functional.is_kept_by(model, call))
        key = call.path, *(functional.place_of(mean) if kept else ())
        return (bare.get(key) or bare.setdefault(key, BareCalls())).watch(call, kept)

    with ExitStack() as undo:
        for watcher in watchers.values():
            watcher.attach(undo)
        undo.enter_context(functional.watching(functional.users_modules(model), functional.AUDIT, watch))
        yield report
    watched: dict[str, Step] = dict(watchers)
    for (path, *_), calls in bare.items():
        names = itertools.chain([path], (f"{path} (call {n})".lstrip() for n in itertools.count(2)))
        watched[next(name for name in names if name not in watched)] = calls
    mine = {path: step.summary() for path, step in watched.items()}
    everyone = ranks.gather_objects(peers, mine, ("the end of audit()",)) if peers else {}
    report._findings, call = [], call_to_convert(model)
    for path, seen in mine.items():
        copies = {rank: theirs[path] for rank, theirs in everyone.items() if path in theirs}
        found = _judge(path, layer := watched[path].layer, seen, copies, min_samples)
        own = path in watchers and obstacle(layer) is not None
        report._findings += (_with_a_call_that_works(finding, call, own) for finding in found)
    report._layers = len(mine)
    report._saw_any = any(watched[path].ran or seen.updates for path, seen in mine.items())
    report._unseen = [path for path, seen in mine.items() if seen.updates and not seen.samples]


def _with_a_call_that_works(finding: Finding, call: str, unconvertible: bool) -> Finding:
    if unconvertible and "convert" in finding.remedy:
        remedy = f"# first make this layer normalise through super().forward(x) alone, and then: {finding.remedy}"
    else:
        remedy = finding.remedy.replace("wholebatch.convert(model", call.removesuffix(")"))
    return dataclasses.replace(finding, remedy=remedy)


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


def _judge(path: str, layer: Any, seen: Summary, copies: dict[int, Summary], min_samples: int) -> Iterator[Finding]:
    momentum, bare = getattr(layer, "momentum", None), not isinstance(layer, nn.Module)  # tracing drops the momentum
    rate = "" if momentum is None else f", so momentum {momentum:g} acts as {1 - (1 - momentum) ** seen.updates:.3g}"
    if seen.in_replays > 0:
        evidence = f"{seen.updates} updates per step, {seen.in_replays} of them in recomputations{rate}"
        yield Finding(path, "recomputed", evidence, "wholebatch.convert(model)")
    # fairscale's patch moves each forward's update into its recomputation.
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
        remedy = f"with wholebatch.exact(model):  # around one forward on all the batch, {min_samples} samples or more"
        if copies and sync != "full" and not bare and fewest * len(copies) >= min_samples:
            remedy = 'wholebatch.convert(model, sync="full")'
        yield Finding(path, "small-batch", f"{fewest} samples per normalisation, fewer than {min_samples}", remedy)

    if (versions := len({theirs.digest for theirs in copies.values()})) > 1:
        remedy = 'wholebatch.convert(model, sync="running")  # starting from equal buffers'
        remedy = "wholebatch.recalibrate(model, batches)  # on every rank, before evaluating" if bare else remedy
        yield Finding(path, "ranks-differ", f"{versions} versions on {len(copies)} ranks", remedy)
    if not seen.finite_buffers:
        remedy = "wholebatch.recalibrate(wholebatch.convert(model), batches)  # converted layers then drop such updates"
        yield Finding(path, "non-finite", "the running statistics are not finite, and will never recover", remedy)
    elif not seen.finite_outputs:
        remedy = "torch.autograd.set_detect_anomaly(True)  # the cause lies before this layer"
        yield Finding(path, "non-finite", "the output was not finite; the running statistics still are", remedy)
