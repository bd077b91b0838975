"""The commonest training forward in as little Python as can be: a plain layer on our kernels, with nothing watching.

Each pass over a large tensor leaves Python's own code and objects out of the cache, so the general path's checks cost a
third of a millisecond, even beside passes that take only one or two. On a GPU they can outlast the passes. Here they
are made once for each kind of call, and PyTorch's guards then see in one step that a call is of that kind.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from wholebatch._batchnorm import normalise
from wholebatch._kernels import backends
from wholebatch._kernels.checked import Call, checked
from wholebatch._kernels.moments import MOST_PIECES, merge_pieces
from wholebatch._torch import internals


def forward(layer: Any, x: Tensor) -> Tensor | None:
    """None, with nothing done, if the call needs the general path. It is never to be compiled."""
    if type(x) is not Tensor or not internals.is_plain_eager():
        return None
    tracker, eps = layer._wholebatch, layer.eps
    settings, pending = tracker.settings, tracker.pending
    if tracker.masking or settings.sync != "off" or eps <= 0:
        return None
    triton = backends.triton_for(x.device)
    if triton is None and not (x.is_cpu and backends.get_backend() == "native"):
        return None
    tensors = x, *internals.tensors_of_a_layer(layer)
    # A checkpoint's recomputation may take the general path, and must then save the same tensors.
    is_small = triton is not None and x.nbytes <= triton.stock_call.SMALL and not internals.has_saved_tensor_hooks()
    stock = is_small and backends.is_automatic() and triton.stock_call.checked(tensors, tracker.last_call)
    call = tracker.last_call = stock or (checked if triton is None else triton.checked)(tensors, tracker.last_call)
    in_window = pending.in_window()
    if call is None or not layer.track_running_stats or (in_window and not pending.pools_for(tensors[3])):
        return None
    if x.is_cuda and torch.cuda.is_current_stream_capturing():  # see `graphs`
        return None
    is_alone = settings.chunks == 1 and not in_window
    if is_alone and pending.count:  # left by a deferred layer, to be merged with these
        return None
    try:
        internals.check_rank(layer, x)
    except ValueError:
        return None
    if stock:
        y, moments = stock.normalised(x, tensors[1], tensors[2], eps, min(settings.chunks or 1, MOST_PIECES))
    else:
        found: list[Tensor] = []  # a second result would cost autograd more
        y, moments = _Fused.apply(x, tensors[1], tensors[2], (call, eps, found)), found[0]
    if tracker.counts(torch.is_grad_enabled()):
        with pending.lock:
            if is_alone:
                call.update(moments, layer.momentum)
            elif due := tracker.add(moments):
                call.update(merge_pieces(due), layer.momentum)
    return y  # type: ignore[no-any-return]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, rest: tuple[Any, ...]) -> Tensor:
        call: Call = rest[0]
        ctx.call, ctx.eps, found = rest
        y, moments = call.forward(x, ctx.eps)
        found.append(moments)
        # As the general path does, which a recomputation may take instead.
        ctx.save_for_backward(x, weight, moments, None)
        ctx.set_materialize_grads(False)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return None, None, None, None
        x, weight, moments, _ = ctx.saved_tensors
        needs_dx, needs_weight, needs_bias, _ = ctx.needs_input_grad
        usual = needs_dx and not torch.is_grad_enabled() and internals.is_plain_eager() and not internals.is_batched(dy)
        found = ctx.call.backward(dy, x, moments, weight, ctx.eps) if usual else None
        dx, sum_dy, sum_dy_xhat = found or normalise.gradients(dy, x, moments, weight, ctx.eps, needs_dx)
        return dx if needs_dx else None, sum_dy_xhat if needs_weight else None, sum_dy if needs_bias else None, None
