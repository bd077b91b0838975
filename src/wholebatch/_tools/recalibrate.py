"""Replaces running statistics with those of a data set."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch._batchnorm import functional, subclasses
from wholebatch._batchnorm.convert import Model, borrowed, obstacle, refuse_unconvertible
from wholebatch._batchnorm.layer import Layer, running_of
from wholebatch._batchnorm.models import SKIPPED, batch_norms, refuse_in_window
from wholebatch._batchnorm.pause import is_paused, paused
from wholebatch._batchnorm.running import Running, update
from wholebatch._batchnorm.tracker import Tracker
from wholebatch._distributed import ranks
from wholebatch._errors import BadValue, WholebatchError, name
from wholebatch._kernels.moments import merge_layers
from wholebatch._torch.trees import map_tensors


def recalibrate(
    model: Model,
    batches: Iterable[Any],
    *,
    forward: Callable[[Any, Any], object] | None = None,
    sync: bool = True,
    group: ranks.Group = None,
    progress: bool | None = None,
) -> Model:
    """Sets the running statistics to the mean and unbiased variance pooled over all `batches`.

    `swa_utils.update_bn` instead averages each batch's variance, and so loses the part between batches.

    Each batch is normalised by its own statistics, even under `sync="full"`, since loaders of different lengths cannot
    be paired up. So use batches as large as training's combined one. They fit more easily, as no gradients are kept.

    Frozen layers in a training model stay as they are, and a model wholly in eval mode is recalibrated throughout. A
    layer that is never reached keeps its statistics; so does one whose new ones are not finite, with a warning. Only
    BatchNorm changes mode meanwhile. Modes, momenta, classes and `num_batches_tracked` end as they began, and an
    exception changes nothing.

    An EMA or SWA model has weights that never ran, so no stored statistics fit them. Before evaluating or saving one,
    call `wb.recalibrate(averaged.eval(), train_loader)`. Eval mode keeps dropout off, as it will be in use. If training
    keeps some BatchNorm layers frozen, switch the others back to `train()` before that call, and only those change.

    Args:
        model: Any module, converted or not.
        batches: Such as a loader, or `x.split(64)`. With (N, C) layers, drop a last batch of 1.
        forward: Called as `forward(model, batch)`; with DDP, call `model.module` in it. By default a tensor is passed
            as it is, a tuple or list by its first item, and a mapping as keywords.
        sync: Whether to pool over the ranks of `group` too. All must call this; their loaders may differ in length.
        group: As for `convert`.
        progress: Whether to show a progress bar. By default there is one on a terminal.

    Returns:
        `model` itself.

    Examples:
        >>> layer = wb.recalibrate(nn.BatchNorm1d(1), torch.arange(6.0).view(6, 1).split(2))
        >>> float(layer.running_mean), float(layer.running_var)
        (2.5, 3.5)
    """
    if not isinstance(sync, bool):
        raise BadValue(f"sync must be True or False, not {sync!r}.")
    if not isinstance(progress, bool | None):
        raise BadValue(f"progress must be True, False or None, not {progress!r}.")
    if not (forward is None or callable(forward)):
        raise BadValue(f"forward must be a function (model, batch), not {forward!r}.")
    try:
        iterator = iter(batches)
    except TypeError:
        raise BadValue(f"batches must be iterable, not {type(batches).__name__}.") from None
    ranks.check_group(group)
    found = batch_norms(model)
    refuse_in_window(found, "recalibrate")
    functional.refuse_if_watched(model, (functional.PAUSE, functional.POOL), "recalibrate")
    throughout = not any(module.training for module in model.modules())
    layers = [(path, layer) for path, layer in found if throughout or layer.training]
    if found and not layers:  # as in an EMA wrapper that is in training mode around a model that is not
        warnings.warn(
            "every BatchNorm layer is frozen in a model that is training, so none is recalibrated. "
            "Call model.eval() first to recalibrate them all.",
            stacklevel=2,
        )
    others = [layer for _, layer in layers if SKIPPED in vars(layer) and obstacle(layer)]
    layers = [(path, layer) for path, layer in layers if layer not in others]
    refuse_unconvertible(layers, "or leave it alone by first calling wholebatch.convert(model, skip={paths})")
    for path, layer in layers:
        if is_paused(layer):
            raise WholebatchError(f"cannot recalibrate {name(path)} inside paused(). Leave that block first.")
    peers = ranks.resolve(group) if sync else None

    from tqdm.auto import tqdm

    total, count = _length(batches), 0
    with ExitStack() as undo, torch.no_grad():
        for layer in others:
            undo.enter_context(paused(layer))
        trackers = [_listen(path, layer, undo) for path, layer in layers]
        bare = _listen_to_bare_calls(model, throughout, undo)
        bar = tqdm(iterator, "recalibrating", total, disable=None if progress is None else not progress)
        for batch in undo.enter_context(bar):
            (forward or _forward)(model, batch)
            count += 1
    seen = [(t, running) for t, (_, layer) in zip(trackers, layers, strict=True) if (running := running_of(layer))]
    bare.witness.name_the_changed()
    if peers and (paths := functional.callers_in(model).values()):
        _require_the_same_calls(peers, bare, next(iter(paths)))
    seen += bare.layers()
    stored = bool(seen) and _store(seen, peers)
    if not stored and not count:
        raise BadValue("there are no batches to recalibrate on. If `batches` is a generator, it may have been used up.")
    if seen and not stored:
        warnings.warn(
            "no sample reached a BatchNorm layer, so none is recalibrated. `forward` must call the model.", stacklevel=2
        )
    return model


def _length(batches: Any) -> int | None:
    try:
        return len(batches)
    except TypeError:
        return None


def _forward(model: nn.Module, batch: Any) -> object:
    if isinstance(model, nn.parallel.DistributedDataParallel):  # which would wait for ranks whose loaders have ended
        if model.device_ids:
            device = next(model.parameters()).device
            batch = map_tensors(lambda tensor: tensor.to(device), batch)
        model = model.module
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(batch[0] if isinstance(batch, tuple | list) else batch)


def _listen(path: str, layer: Layer, undo: ExitStack) -> Tracker:
    """Gives the layer, for the moment, a tracker that only collects."""
    own = undo.enter_context(borrowed(layer, path))
    tracker = own.listener(path)
    undo.callback(setattr, layer, "_wholebatch", own)
    undo.callback(setattr, layer, "training", layer.training)
    layer._wholebatch, layer.training = tracker, True  # not train(), which would reach a subclass's dropout
    return tracker


def _listen_to_bare_calls(model: nn.Module, throughout: bool, undo: ExitStack) -> functional.Pool:
    for module, path in functional.callers_in(model).items() if throughout else ():
        if subclasses.reads_of_training(type(module)) > 1:
            warnings.warn(
                f"{name(path)} calls F.batch_norm itself, and is not recalibrated, since training mode may turn on "
                "more in it, such as dropout. To recalibrate it all the same, call model.train() first.",
                stacklevel=3,
            )
        else:
            undo.callback(setattr, module, "training", False)
            module.training = True
    pool = functional.Pool(model, any_momentum=True)
    undo.enter_context(pool.watching())
    return pool


def _require_the_same_calls(peers: Any, bare: functional.Pool, path: str) -> None:
    """Their buffers are known only once they have been called."""
    mine = [(tracker.path, len(running.mean)) for tracker, running in bare.layers()]
    if any(theirs != mine for theirs in ranks.gather_objects(peers, mine, ("recalibration's bare calls",)).values()):
        raise WholebatchError(
            f"{name(path)} calls F.batch_norm itself, and the ranks did not all make the same such calls. Give every "
            "rank at least one batch, or pass sync=False."
        )


def _store(layers: list[tuple[Tracker, Running]], peers: Any) -> bool:
    """Stores what the layers saw, and says whether that was anything."""
    widths = [len(running.mean) for _, running in layers]
    moments = merge_layers([tracker.pending.take() for tracker, _ in layers], widths, layers[0][1].mean.device)
    if peers:
        purpose = tuple(
            f"{name(t.path)} (recalibration, {n} channels)" for (t, _), n in zip(layers, widths, strict=True)
        )
        moments = ranks.merge_across(peers, moments, purpose)
    # Into blank buffers first, so that statistics which were ruined leave no NaN behind.
    blanks = [Running(*_blank(running.mean), momentum=1.0) for _, running in layers]
    update(blanks, moments)
    counts = [part[0] for part in moments[0].cpu().split(widths)]
    for (tracker, running), blank, count in zip(layers, blanks, counts, strict=True):
        if blank.updates:
            running.mean.data.copy_(blank.mean)
            running.variance.data.copy_(blank.variance)
        elif count > 1:
            warnings.warn(f"{name(tracker.path)} keeps its old statistics: the new ones are not finite.", stacklevel=3)
    return any(counts)


def _blank(like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return torch.zeros_like(like), torch.zeros_like(like), like.new_zeros((), dtype=torch.long)
