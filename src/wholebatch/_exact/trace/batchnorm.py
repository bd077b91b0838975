"""BatchNorm in training mode, as the four passes. Two of them are sums over the batch, and two are per sample.

Stock layers, converted layers and bare calls of `F.batch_norm` all arrive here, each as the operators that it
dispatches. Each function returns `NotImplemented` if the call is not one to split.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from wholebatch._batchnorm import fairscale, normalise
from wholebatch._batchnorm.layer import Layer
from wholebatch._batchnorm.pause import is_paused
from wholebatch._batchnorm.running import Running
from wholebatch._batchnorm.tracker import Tracker, find
from wholebatch._exact.graph import Value
from wholebatch._exact.trace import passes
from wholebatch._exact.trace.operators import Operator
from wholebatch._exact.trace.scope import running_locals, running_module
from wholebatch._exact.trace.standins import Buffer, mark_of
from wholebatch._exact.trace.updates import Update
from wholebatch._kernels import backends, portable
from wholebatch._kernels.moments import count_of, working_dtype
from wholebatch._torch import dispatch, internals, storage

if TYPE_CHECKING:
    from wholebatch._exact.trace.recorder import Recorder

_STOCK = Tracker()  # for stock layers, which never communicate
_MOST_UPDATES = 1024  # that may wait, in a loop that neither reads the statistics nor calls backward


def _normalised(
    recorder: Recorder,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    mask: Tensor | None = None,
    pool: Callable[[], Callable[[Tensor], Tensor]] | None = None,
) -> tuple[Tensor, Tensor, Tensor] | None:
    """The output, the moments, and those as the passes take them."""
    start = recorder.start_at_layer("x", x)
    moments = recorder.defer(passes.MOMENTS, {"x": x, "mask": mask}, start)
    if moments is NotImplemented:
        return None
    if pool is not None:
        moments = recorder.call(passes.POOL_MOMENTS, {"moments": moments, "pool": pool()})
    ready = _ready(recorder, moments, x, eps)
    arguments = {"x": x, "moments": ready, "weight": weight, "bias": bias, "eps": eps}
    return recorder.call(passes.NORMALISE, arguments, start), moments, ready


def _ready(recorder: Recorder, moments: Tensor, x: Tensor, eps: float) -> Tensor:
    if portable.is_prepared(moments) or backends.kernels_on(x.device, x.dtype):
        return moments
    table: Tensor = recorder.call(passes.PREPARED, {"moments": moments, "eps": eps, "dtype": working_dtype(x)})
    return table


def _gradients(
    recorder: Recorder,
    arguments: dict[str, Any],
    weight: Tensor | None,
    needs_dx: bool,
    pool: Callable[..., Any] | None = None,
) -> tuple[Any, Tensor, Tensor]:
    """dx, Σdy and Σdy·x̂."""
    table = arguments["moments"] = _ready(recorder, arguments["moments"], arguments["x"], arguments["eps"])
    sums = totals = recorder.call(passes.GRADIENT_SUMS, arguments)
    if pool is not None:
        totals = recorder.call(passes.POOL_SUMS, {"sum_dy": sums[0], "sum_dy_xhat": sums[1], "pool": pool})
    rest = {"weight": weight, "sum_dy": totals[0], "sum_dy_xhat": totals[1]}
    operator = passes.INPUT_GRADIENT
    if needs_dx and portable.is_prepared(table):
        gain, slope, offset = recorder.call(passes.COEFFICIENTS, {"table": table, **rest})
        operator, rest = passes.COMBINED, {"gain": gain, "slope": slope, "offset": offset}
    return recorder.call(operator, arguments | rest) if needs_dx else None, sums[0], sums[1]


def _stock_layer(recorder: Recorder, layer: Any, key: str, buffer: Tensor) -> Any:
    """`layer`, if it is a stock one of the model's and `buffer` is its own. It is given a converted layer's rules."""
    if not isinstance(layer, internals.StockBatchNorm) or isinstance(layer, Layer) or getattr(layer, key) is not buffer:
        return None
    return layer if recorder.scope.owns(layer) and not internals.is_transforming() else None


def _counts(layer: nn.Module) -> bool:
    # fairscale's checkpoints move a stock layer's update into the recomputation.
    repeats = internals.is_replaying() and not fairscale.is_patched(layer)
    return not (repeats or is_paused(layer) or internals.is_inferring_shapes())


def note_count(recorder: Recorder, counter: Tensor) -> Any:
    """A stock layer raises its counter before it normalises. That is taken back unless an update is to follow.

    Returns the layer if one is.
    """
    names = running_locals()
    layer = _stock_layer(recorder, names.get("self"), "num_batches_tracked", counter)
    if layer is None:
        return None
    x = next((item for item in names.values() if isinstance(item, Tensor) and item.dim() > 1), None)
    count = 2 if x is None or not x.shape[1] else count_of(x)
    if x is not None and count == 1:
        raise normalise.one_value(next(path for path, module in recorder.scope.modules() if module is layer), x.shape)
    if count and _counts(layer):
        return layer
    recorder.scope.ledger.fits.plain = False  # left to itself, the layer would update
    recorder.tape.put_off(Update([], Running(layer.running_mean, layer.running_var, counter, None), _STOCK, True))
    return None


def _stock_forward(recorder: Recorder, operator: Operator, arguments: dict[str, Any]) -> Any:
    x, weight, bias, mean, variance, training, momentum, eps = arguments.values()
    if not (training and x.is_floating_point() and count_of(x) > 1) or (mean is None) != (variance is None):
        return NotImplemented
    fitting = [(dtype, x.device, x.shape[1:2]) for dtype in (x.dtype, working_dtype(x))]
    if any(t is not None and (t.dtype, t.device, t.shape) not in fitting for t in (weight, bias, mean, variance)):
        return NotImplemented  # stock's kernel will say what is wrong
    if mean is not None and (type(mark_of(mean)) is Buffer or type(mark_of(variance)) is Buffer):
        return NotImplemented
    layer, recorder.counted = recorder.counted, None
    counted = layer is not None and layer.running_mean is mean
    if not counted:
        layer = None if mean is None else _stock_layer(recorder, running_module(), "running_mean", mean)
    if found := _normalised(recorder, x, weight, bias, eps):
        y, moments, ready = found
        given = {"moments": ready, "eps": eps, "dtype": working_dtype(x), "width": x.shape[1]}
        saved = recorder.call(passes.STATISTICS, given)
        reserve = [torch.empty(0, dtype=torch.uint8, device=x.device)] * (operator.name == "cudnn_batch_norm")
        results = y, *saved, *reserve
    elif layer is not None:  # whole, but its update follows the same rules
        moments, *scratch = portable.blank_moments(x, mean.dtype)
        swapped = dict(zip(arguments, (x, weight, bias, *scratch, True, 1.0, eps), strict=True))
        results = recorder.run_whole(operator, swapped)
    else:
        return NotImplemented
    if mean is not None and (layer is None or counted or _counts(layer)):
        running = Running(mean, variance, layer.num_batches_tracked if counted else None, momentum)
        _put_off(recorder, Update([moments], running, None if layer is None else _STOCK, counted))
    return results


def _put_off(recorder: Recorder, update: Update) -> None:
    tape = recorder.tape
    for mark in set(map(mark_of, update.buffers())) - {None}:
        # Bare calls are applied before layers' updates, so one that follows a layer's must wait for it.
        if mark is not tape or (update.tracker is None and any(other.tracker for other in tape.updates)):
            mark.flush() if type(mark) is not Buffer else tape.read(update.buffers())
    tape.put_off(update)
    if len(tape.updates) >= _MOST_UPDATES:
        tape.flush()


def _stock_backward(recorder: Recorder, operator: Operator, arguments: dict[str, Any]) -> Any:
    if operator.name == "native_batch_norm_backward":
        dy, x, weight, _, _, mean, invstd, training, eps, wanted = arguments.values()
    else:
        x, dy, weight, _, _, mean, invstd, eps = list(arguments.values())[:8]
        training, wanted = True, [True] * 3
    if not training:
        return NotImplemented
    marks = [mark_of(tensor) for tensor in (mean, dy, x)]
    if Buffer not in map(type, marks) and (weight is None or weight.dtype == mean.dtype):
        return NotImplemented
    op = marks[0].value.op if type(marks[0]) is Buffer and marks[0].value is not None else None
    if op is not None and op.recipe.name == passes.STATISTICS.name and type(source := op.inputs[0]) is Value:
        moments = recorder.tape.stand_in(source, True)
    elif (found := recorder.defer(operator, arguments)) is not NotImplemented:  # InstanceNorm
        return found
    else:
        given = {"mean": mean, "invstd": invstd, "count": count_of(x), "eps": eps}
        moments = recorder.call(passes.FROM_STATISTICS, given)
    dx, sum_dy, sum_dy_xhat = _gradients(
        recorder, {"dy": dy, "x": x, "moments": moments, "eps": eps}, weight, wanted[0]
    )
    return dx, sum_dy_xhat if wanted[1] else None, sum_dy if wanted[2] else None


def _converted_forward(recorder: Recorder, operator: Operator, arguments: dict[str, Any]) -> Any:
    x, weight, bias, eps, handle, mask = arguments.values()
    tracker = None if handle is None else normalise.tracker_of(handle)
    pool = None if tracker is None else lambda: normalise.pooling_moments(tracker, x.shape, x.dtype, mask is not None)
    synchronised = tracker is not None and tracker.settings.peers("full") is not None
    recorder.scope.synchronised |= synchronised
    recorder.scope.ledger.fits.plain &= not synchronised  # see `Recorder.hook_results`
    found = _normalised(recorder, x, weight, bias, eps, mask, pool)
    if found is None and synchronised:
        recorder.tape.flush()
    return found[:2] if found else NotImplemented


def _converted_backward(recorder: Recorder, operator: Operator, arguments: dict[str, Any]) -> Any:
    dy, x, moments, weight, eps, needs_dx, handle = arguments.values()
    pool = None if handle is None else normalise.pooling_sums(normalise.tracker_of(handle), x.shape[1])
    if not any(type(mark_of(tensor)) is Buffer for tensor in (dy, x)):
        if pool is not None:
            recorder.tape.flush()
        return NotImplemented
    dx, *sums = _gradients(recorder, {"dy": dy, "x": x, "moments": moments, "eps": eps}, weight, needs_dx, pool)
    return dx if needs_dx else torch.empty(0, dtype=x.dtype, device=x.device), *sums


def _record(recorder: Recorder, operator: Operator, arguments: dict[str, Any]) -> Any:
    """A converted layer decides now whether this forward counts, and for which window. Only the arithmetic waits."""
    handle, moments, _, mean, variance, counter, momentum, grad_enabled, _ = arguments.values()
    tape, tracker = recorder.tape, find(handle)
    if tracker is None or tracker.settings.peers("running"):  # its update is a collective, which must keep its place
        if tracker is not None:
            tape.flush()
        return NotImplemented
    last = tape.updates[-1] if tape.updates else None
    if last and last.tracker is None and storage.storage_of(last.running.mean) is storage.storage_of(moments):
        (moments,) = tape.updates.pop().moments  # the portable path gets them as a bare call's running statistics
    if type(mark_of(moments)) is not Buffer:
        return NotImplemented
    if tracker.counts(grad_enabled) and (due := dispatch.within(recorder, lambda: tracker.add(moments))):
        _put_off(recorder, Update(due, Running(mean, variance, counter, momentum), tracker))
    return None


EXPANSIONS: dict[str, Callable[[Recorder, Operator, dict[str, Any]], Any]] = {
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"), _stock_forward),
    **{f"{kind}_batch_norm_backward": _stock_backward for kind in ("native", "cudnn", "miopen")},
    "wholebatch::forward": _converted_forward,
    "wholebatch::backward": _converted_backward,
    "wholebatch::record": _record,
}
