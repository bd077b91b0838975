"""Converts layers in place, by changing their class, which keeps their identity, tensors, hooks and sharing."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from wholebatch._batchnorm import fairscale, functional, subclasses
from wholebatch._batchnorm.classes import converted, recipe_of
from wholebatch._batchnorm.layer import Layer, check_options, idle_group
from wholebatch._batchnorm.models import SKIPPED, batch_norms, is_batch_norm, refuse_in_window
from wholebatch._batchnorm.tracker import Tracker
from wholebatch._distributed import ranks
from wholebatch._errors import BadValue, WholebatchError, name
from wholebatch._torch.internals import forward_hook_tables

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model, *, sync: str | None = None, group: ranks.Group = None, skip: Iterable[str] = ()) -> Model:
    """Converts every BatchNorm under `model`, or `model` itself, in place.

    A converted layer updates its running statistics once per real forward, under any checkpointing: reentrant or not,
    nested, selective, fairscale's, timm's or your own `autograd.Function`. It can pool them under `accumulate`.
    `torch.compile(fullgraph=True)` works around and inside a checkpoint, and windows and pauses cause no recompilation.

    Layer objects, parameters, buffers, hooks, sharing, modes and `isinstance` all survive, so an existing optimizer
    still works. Converting again is harmless. Every converted layer has read-only `sync` and `group` attributes.

    | Layer | Result |
    | --- | --- |
    | `nn.BatchNorm1d/2d/3d`, their lazy forms, `nn.SyncBatchNorm` | Converted |
    | A subclass that normalises through `super().forward` | Converted, with its own behaviour on top |
    | timm's `BatchNormAct2d`, `SyncBatchNormAct`, `SplitBatchNorm2d` | Converted |
    | A subclass that calls `F.batch_norm` itself, or writes the buffers | Refused, unless skipped |
    | A scripted layer, or one whose `forward` was replaced on the instance | Refused, unless skipped |
    | Any other module that calls `F.batch_norm` | Converted to update once under checkpointing |
    | Quantised BatchNorm, `InstanceNorm` | Ignored |

    Args:
        model: Any module.
        sync: "off" never communicates. "running" normalises locally and pools the running statistics over ranks.
            "full" normalises over all ranks' samples. None keeps each layer's setting, which is "off" for a stock
            layer and "full" for an `nn.SyncBatchNorm`.
        group: A `ProcessGroup`, or a number of consecutive ranks (every rank must then call `convert`). The default is
            all ranks if `sync` is given, and otherwise each layer's present group.
        skip: Paths of layers to leave alone. The path of a container stands for every layer in it.

    Returns:
        `model` itself.

    Examples:
        >>> from torch.utils.checkpoint import checkpoint
        >>> model = wb.convert(nn.Sequential(nn.BatchNorm1d(4), nn.Tanh()))
        >>> checkpoint(model, torch.randn(8, 4), use_reentrant=False).sum().backward()
        >>> int(model[0].num_batches_tracked)  # a stock layer would count the recomputation too
        1
    """
    check_options(sync, group)
    found = batch_norms(model)
    refuse_in_window(found, "convert")
    skipped = _skipped(model, skip)
    # A layer that had to be skipped once stays skipped, so that converting again is harmless.
    skipped |= {layer for _, layer in found if SKIPPED in vars(layer) and obstacle(layer)}
    layers = [(path, layer) for path, layer in found if layer not in skipped]
    refuse_unconvertible(layers, "or leave it alone with skip={paths}")
    if group is not None and sync is None and layers and not any(_syncs(layer) for _, layer in layers):
        raise idle_group(group)
    if sync != "off":
        ranks.resolve(group)  # every rank is here, which making subgroups needs

    for layer in skipped:
        vars(layer)[SKIPPED] = True
    for path, layer in layers:
        tracker = adopt(layer, path)
        tracker.configure(only_patched=False)
        if sync is not None or group is not None:
            tracker.configure(sync=sync or tracker.settings.sync, group=group)
    for module in functional.callers_in(model):
        if not (recipe_of(_class_of(module))[1] or isinstance(module, torch.fx.GraphModule)):  # it remakes its class
            _set_class(module, converted(_class_of(module), functional.watched))
    return model


def revert(model: Model) -> Model:
    """Gives every converted layer under `model` its original class back, in place.

    `wholebatch.BatchNorm2d` becomes `nn.BatchNorm2d`. A class that was itself derived from a converted layer has no
    original, and is refused.

    Args:
        model: Any module.

    Returns:
        `model` itself.

    Examples:
        >>> type(wb.revert(wb.convert(nn.BatchNorm2d(4)))) is nn.BatchNorm2d
        True
    """
    layers = batch_norms(model)
    refuse_in_window(layers, "revert")
    for path, layer in layers:
        if isinstance(layer, Layer) and layer._wholebatch.pending.paused:
            raise WholebatchError(f"cannot revert {name(path)} inside paused(). Leave that block first.")
        if isinstance(layer, Layer) and issubclass(recipe_of(_class_of(layer))[0], Layer):
            raise WholebatchError(
                f"cannot revert {name(path)}: its class, {type(layer).__name__}, is built on a wholebatch layer. "
                "Build the model with stock layers and load this one's state_dict into it."
            )
    for _, layer in layers:
        release(layer)
    for module in functional.callers_in(model):
        if (stock := recipe_of(_class_of(module))[0]) is not _class_of(module):
            _set_class(module, stock)
    return model


def _syncs(layer: nn.Module) -> bool:
    return layer._wholebatch.settings.sync != "off" if isinstance(layer, Layer) else isinstance(layer, nn.SyncBatchNorm)


def _skipped(model: nn.Module, skip: Iterable[str]) -> set[nn.Module]:
    if not isinstance(skip, Iterable):
        raise BadValue(f"skip takes layer paths, not {skip!r}.")
    modules = dict(model.named_modules(remove_duplicate=False))
    skipped = set()
    for path in [skip] if isinstance(skip, str) else skip:
        layers = [layer for _, layer in batch_norms(modules[path])] if isinstance(path, str) and path in modules else []
        if not layers:
            known = [key for key, module in modules.items() if is_batch_norm(module)]
            raise BadValue(f"skip names {path!r}, where the model has no BatchNorm. Its paths begin {known[:5]}.")
        skipped.update(layers[:1] if is_batch_norm(modules[path]) else layers)
    return skipped


def obstacle(layer: nn.Module) -> str | None:
    if isinstance(layer, torch.jit.ScriptModule):
        return "it is compiled TorchScript"
    if isinstance(layer, Layer):
        return None
    if "forward" in vars(layer) and _wrapped_forward(layer) is None:
        return "its forward was replaced on the instance"
    return subclasses.obstacle(_class_of(layer))


def refuse_unconvertible(layers: Iterable[tuple[str, nn.Module]], way_out: str) -> None:
    """`way_out` is given the paths of all such layers, or following it would only lead to the next one."""
    found = [(path, layer, reason) for path, layer in layers if (reason := obstacle(layer))]
    for path, layer, reason in found:
        raise WholebatchError(
            f"cannot convert {name(path)} ({type(layer).__name__}) faithfully: {reason}. Make it normalise "
            f"through super().forward(x) alone, {way_out.format(paths=[path for path, *_ in found])}."
        )


def call_to_convert(model: nn.Module) -> str:
    """For a remedy: a call that will not be refused in its turn."""
    paths = [path for path, layer in batch_norms(model) if obstacle(layer) and SKIPPED not in vars(layer)]
    return f"wholebatch.convert(model, skip={paths})" if paths else "wholebatch.convert(model)"


def adopt(layer: Any, path: str | None, mixin: type | None = None) -> Tracker:
    """Converts one layer that has been checked, and returns its tracker."""
    if not isinstance(layer, Layer):
        new = layer._wholebatch = Tracker()
        if isinstance(layer, nn.SyncBatchNorm):
            new.configure(sync="full", group=layer.process_group)
        _map_hooks(layer, fairscale.mute)
    stock, present = recipe_of(_class_of(layer))
    if (cls := converted(stock, mixin or present)) is not _class_of(layer):
        _set_class(layer, cls)
    vars(layer).pop(SKIPPED, None)
    tracker: Tracker = layer._wholebatch
    tracker.configure(path=path or tracker.path)
    return tracker


def release(layer: Any) -> None:
    """Undoes `adopt`."""
    vars(layer).pop(SKIPPED, None)
    if isinstance(layer, Layer):
        _set_class(layer, recipe_of(_class_of(layer))[0])
        _map_hooks(layer, fairscale.unmute)
        del layer._wholebatch


@contextmanager
def borrowed(layer: Any, path: str) -> Iterator[Tracker]:
    """The layer's tracker. A stock layer is converted for the length of the block."""
    with ExitStack() as undo:
        if not isinstance(layer, Layer):
            if SKIPPED in vars(layer):
                undo.callback(setattr, layer, SKIPPED, True)
            undo.callback(release, layer)
            adopt(layer, path)
        layer._wholebatch.configure(path=layer._wholebatch.path or path)
        yield layer._wholebatch


def _wrapped_forward(layer: nn.Module) -> functools.partial[Any] | None:
    """fairscale's checkpoint_wrapper, on the layer itself: a partial that holds the class's forward."""
    wrapper = vars(layer).get("forward")
    if isinstance(wrapper, functools.partial) and wrapper.args and wrapper.args[0] is type(layer).forward:
        return wrapper
    return None


def _class_of(layer: nn.Module) -> type:
    return type(layer).__bases__[0] if parametrize.is_parametrized(layer) else type(layer)


def _set_class(layer: nn.Module, cls: Any) -> None:
    wrapper = _wrapped_forward(layer)
    if parametrize.is_parametrized(layer):  # PyTorch expects the class that it made to stay on top
        cls = type(type(layer).__name__, (cls,), dict(vars(type(layer))))
    layer.__class__ = cls
    if wrapper is not None:
        vars(layer)["forward"] = functools.partial(wrapper.func, cls.forward, *wrapper.args[1:], **wrapper.keywords)


def _map_hooks(layer: nn.Module, change: Callable[[Any], Any]) -> None:
    for table in forward_hook_tables(layer):
        table.update({key: change(hook) for key, hook in table.items()})
