"""Runs a model once on the whole batch's shapes, with tensors that hold no memory, and returns its graph.

Whatever Python does in that run, it does as it would for the unsplit batch. What a graph cannot hold is refused here.
"""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from wholebatch import _kernels as kernels
from wholebatch._batchnorm.convert import borrowed, obstacle
from wholebatch._batchnorm.layer import Layer, running_of
from wholebatch._batchnorm.masks import masked_exact
from wholebatch._batchnorm.models import batch_norms, unwrapped
from wholebatch._batchnorm.tracker import Tracker
from wholebatch._errors import WholebatchError
from wholebatch._exact.graph import Graph, Op, Site, module_name, needed_for, refusal
from wholebatch._exact.journal import Journal
from wholebatch._exact.recorder import OUTSIDE, Recorder
from wholebatch._exact.spill import axis_order
from wholebatch._torch import internals
from wholebatch._torch.trees import map_tensors, tensors_of

_lock = threading.RLock()  # capturing swaps classes and a function of PyTorch's
_state = threading.local()
_PLACEHOLDER = torch.empty(0, device="cpu")
_COPIES_OUT, _COPIES_IN = {"tolist", "numpy", "__array__"}, {"tensor", "as_tensor", "asarray", "new_tensor"}
_RNNS = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_RNN_ARGUMENTS = (
    "input",
    "hx",
    "params",
    "has_biases",
    "num_layers",
    "dropout",
    "train",
    "bidirectional",
    "batch_first",
)


def is_capturing() -> bool:
    return getattr(_state, "capturing", False)


def capture(
    model: nn.Module, call: tuple[Any, Any], tensors: list[Tensor], batched: list[bool], journal: Journal
) -> tuple[Graph, Any]:
    """The graph of `model` called with `call` (args and kwargs), whose distinct tensors are `tensors`.

    Also returns the result and what the journal withdrew, in which `tensors_of` finds each of the graph's outputs.
    """
    members = [*model.named_parameters(), *model.named_buffers()]
    device = members[0][1].device if members else None
    paths = {id(module): path for path, module in model.named_modules()}
    recorder = Recorder(partial(_locate, paths), {id(tensor): f"{key!r}" for key, tensor in members})
    grad, storages = torch.is_grad_enabled(), Counter(tensor.untyped_storage().data_ptr() for tensor in tensors)
    with _lock, _diverted(model, recorder), _as_written(), torch.inference_mode(False), torch.set_grad_enabled(grad):
        with recorder.fake_mode:
            fakes = {id(tensor): _stand_in(tensor, device) for tensor in tensors}
        inputs = [recorder.declare(fake, batched=flag) for fake, flag in zip(fakes.values(), batched, strict=True)]
        recorder.overlapping = {id(fakes[id(x)]) for x in tensors if storages[x.untyped_storage().data_ptr()] > 1}
        result = _run(model, map_tensors(lambda tensor: fakes[id(tensor)], call), recorder)
    result = result, journal.withdraw()
    results = tensors_of(result)
    _refuse_custom_gradients(results, recorder)
    outputs = [recorder.read(tensor) for tensor in results]
    for value, tensor in zip(outputs, results, strict=True):
        value.order = axis_order(tensor)
    ops = needed_for([*outputs, *(op.outputs[0] for op in recorder.ops if op.site)], recorder.ops)
    used = {*outputs, *(value for op in ops for value in op.inputs())}
    constants = {value: tensor for value, tensor in recorder.constants.items() if value in used}
    _refuse_reading_statistics(ops, list(constants.values()))
    graph = Graph(ops, inputs, constants, outputs, recorder.reusable and journal.is_foreseeable())
    return graph, map_tensors(lambda _: _PLACEHOLDER, result)


def _run(model: nn.Module, call: tuple[Any, Any], recorder: Recorder) -> Any:
    before = list(map(id, tensors_of(call)))
    try:
        with recorder.fake_mode, recorder, _Functions(recorder):
            result = model(*call[0], **call[1])
    except Exception as error:
        if recorder.error is not None and error is not recorder.error:
            raise recorder.error from None
        raise
    if recorder.error is not None:
        raise recorder.error
    if set(map(id, tensors_of(call))) - set(before):
        raise refusal("the model", "it stores a tensor in one of its arguments", "Return that tensor instead")
    return result


def _stand_in(tensor: Tensor, device: torch.device | None) -> Tensor:
    where = device if device is not None and tensor.is_cpu else tensor.device
    fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=where)
    return fake.requires_grad_().clone() if tensor.requires_grad else fake  # a leaf could not be written in place


def _locate(paths: dict[int, str]) -> str:
    """The innermost module that is running, and the innermost line that is not PyTorch's or ours."""
    frame: FrameType | None = sys._getframe(1)
    line = ""
    while frame is not None and frame.f_code is not capture.__code__:
        code = frame.f_code
        if not line and str(frame.f_globals.get("__name__")).partition(".")[0] not in (
            "torch",
            "wholebatch",
            "contextlib",
        ):
            line = f", at {Path(code.co_filename).name}:{frame.f_lineno}"
        if code.co_varnames[:1] == ("self",) and id(module := frame.f_locals.get("self")) in paths:
            assert isinstance(module, nn.Module)
            return module_name(paths[id(module)], module) + line
        frame = frame.f_back
    return "the model" + line


class _Normalised(torch.autograd.Function):
    """Stands in for BatchNorm, so that `requires_grad` spreads as it would."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor | None) -> Tensor:
        return torch.empty_like(kernels.dense(x))


def _settings(layer: Any) -> tuple[Any, ...]:
    return layer._wholebatch.pending.paused, layer.momentum, layer.running_mean, layer.running_var


@contextmanager
def _diverted(model: nn.Module, recorder: Recorder) -> Iterator[None]:
    """Converts the stock layers for the moment, and has every layer report to `recorder` rather than normalise."""

    entry: dict[nn.Module, tuple[Any, ...]] = {}

    def note(layer: Any, tracker: Tracker, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        pauses, *settings = entry[layer]
        if any(now is not then for now, then in zip(_settings(layer)[1:], settings, strict=True)):
            recorder.refuse("its momentum or buffers are swapped during forward", "Change them between calls")
        records = layer.training and layer.track_running_stats and tracker.pending.paused == pauses
        if not layer.training:  # it has no running statistics; like any frozen layer, it does not communicate
            path, tracker = tracker.path, Tracker()
            tracker.configure(path=path)
        site = Site(layer, tracker, layer.eps, records)
        op = Op("batch_norm", _Normalised.apply, {}, recorder.locate(), grad=torch.is_grad_enabled(), site=site)
        with recorder.muted():
            y: Tensor = _Normalised.apply(x, weight, bias)
            recorder.add(op, {"x": x, "weight": weight, "bias": bias}, [y])
        return y

    with ExitStack() as undo:
        for path, layer in batch_norms(model):
            if reason := obstacle(layer):
                if layer.training:
                    raise refusal(module_name(path, layer), reason, "Make it normalise through super().forward(x)")
                continue
            tracker = undo.enter_context(borrowed(layer, path))
            entry[layer] = _settings(layer)
            tracker.divert = partial(note, layer, tracker)
            undo.callback(setattr, tracker, "divert", None)
        yield


@contextmanager
def _as_written() -> Iterator[None]:
    """Turns off what would hide operators from the recorder: reentrant checkpoints, compilation, autocast's cache."""
    checkpoint = torch.utils.checkpoint.CheckpointFunction
    original = checkpoint.apply

    def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        return function(*args) if is_capturing() else original(function, preserve_rng_state, *args)

    with ExitStack() as undo:
        checkpoint.apply = staticmethod(apply)
        undo.callback(delattr, checkpoint, "apply")
        if fairscale := sys.modules.get("fairscale.nn.checkpoint.checkpoint_activations"):
            undo.enter_context(fairscale.disable_checkpointing())
        # Whatever watches the real run, an outer checkpoint for one, must not count this one.
        undo.enter_context(internals.real_tensors())
        undo.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        undo.callback(torch.clear_autocast_cache)
        torch.set_autocast_cache_enabled(False)
        undo.callback(setattr, _state, "capturing", False)
        _state.capturing = True
        yield


def _holds_tensors(item: Any) -> bool:
    return isinstance(item, list | tuple) and bool(tensors_of(item))


class _Functions(TorchFunctionMode):
    """Sees the calls that dispatch no operator, and those that are best kept in one piece."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, recorder = getattr(func, "__name__", ""), self.recorder
        if name in ("register_hook", "retain_grad"):
            recorder.refuse(f"it calls `{name}` on a tensor", "Remove it, or hook the wrapper's inputs or outputs")
        if name == "__set__" and getattr(func.__self__, "__name__", "") == "data":
            recorder.refuse("it assigns to a tensor's `.data`", "Use an out-of-place operation")
        if name in _COPIES_OUT or (name in _COPIES_IN and any(map(_holds_tensors, args))):
            # These read memory directly, so they need real values: those that do not depend on the batch can be had.
            lender, args = (args[:1], args[1:]) if name == "new_tensor" else ((), args)
            values = map_tensors(recorder.compute, args)
            if name not in _COPIES_OUT:
                return func(*lender, *map_tensors(recorder.to_python, values), **(kwargs or {}))
            with internals.real_tensors():
                return func(*values, **(kwargs or {}))
        if func in _RNNS:
            return self._recurrent(func, args)
        return func(*args, **(kwargs or {}))

    def _recurrent(self, func: Any, args: Any) -> Any:
        """One operator, so that it keeps its fused kernel and the graph does not grow with the sequence."""
        if not isinstance(args[3], bool):
            self.recorder.refuse("a packed sequence interleaves its samples", "Pass a padded tensor")
        arguments = dict(zip(_RNN_ARGUMENTS, args, strict=True))
        x, time = args[0], int(arguments["batch_first"])
        with self.recorder.muted():
            kind = x.device.type
            autocast = partial(
                torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False
            )
            with torch.backends.cudnn.flags(enabled=False):  # cuDNN would ask for pointers
                first, *states = func(x.narrow(time, 0, 1), *args[1:])
            results = [first.repeat([x.shape[time] if axis == time else 1 for axis in range(3)]), *states]

            def run(**arguments: Any) -> Any:
                with autocast():
                    return func(*arguments.values())

            op = Op("rnn", run, {}, self.recorder.locate(), grad=torch.is_grad_enabled())
            op.random = bool(arguments["dropout"] and arguments["train"] and arguments["num_layers"] > 1)
            if op.random and kind == "cuda":
                self.recorder.refuse("cuDNN's dropout between layers cannot be replayed", "Stack single-layer RNNs")
            self.recorder.add(op, arguments, results)
        return tuple(results)


def _refuse_custom_gradients(results: list[Tensor], recorder: Recorder) -> None:
    waiting = [tensor.grad_fn for tensor in results]
    seen = {tensor.grad_fn for tensor in recorder.constants.values()}  # their history is outside the model
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting += [edge for edge, _ in node.next_functions]
        function = internals.custom_function_of(node)
        # An operator from torch.library is recorded whole, and brings its gradient with it.
        if function not in (None, _Normalised.__name__) and not str(function).startswith("GeneratedBackwardFor_"):
            raise refusal(
                recorder.function_place or "the model",
                f"{function} is an autograd.Function with a backward of its own",
                "Write it with ordinary operators and detach(), or apply it outside the wrapped model",
            )


def _refuse_reading_statistics(ops: list[Op], constants: list[Tensor]) -> None:
    """The statistics are updated after the last stage, so anything that read them would see them too early."""
    used = set(map(id, constants))
    for op in ops:
        running = running_of(op.site.layer) if op.site and op.site.records else None
        if running and used & set(map(id, running[:3])):
            raise refusal(op.place, "the model reads its running statistics while it trains", OUTSIDE)


def refuse_unsupported(model: nn.Module) -> None:
    """What can be seen without running the model."""
    if internals.has_global_module_hooks():
        raise WholebatchError(
            "Exact cannot reproduce global module hooks, which would see no real tensors. Remove them."
        )
    for path, module in model.named_modules():
        kinds = {base.__name__ for base in type(module).__mro__ if base.__module__.startswith(("torch.", "fairscale."))}
        if kinds & {"DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "FSDPModule"}:
            raise refusal(
                module_name(path, module), "it is DDP, FSDP or DataParallel", "Wrap the other way: DDP(Exact(model))"
            )
        if "LazyModuleMixin" in kinds and any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            raise refusal(module_name(path, module), "it is lazy and has no parameters yet", "Run the model once first")
        if (
            isinstance(inner := unwrapped(module), Layer)
            and inner._wholebatch.masking
            and inner._wholebatch.masking.block
        ):
            raise masked_exact(path)
        for hook in internals.hooks_of(module):
            # Ours and fairscale's only manage statistics. transformers' collect outputs within the one call.
            home = str(getattr(hook, "__module__", ""))
            if not home.startswith(("wholebatch.", "fairscale.nn.checkpoint", "transformers.utils.output_capturing")):
                raise refusal(
                    module_name(path, module),
                    f"its hook {getattr(hook, '__name__', type(hook).__name__)} would never see the whole batch",
                    "Register it on the Exact wrapper, or return what it collects from forward",
                )
