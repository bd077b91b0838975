"""Where splitting starts. Work on real tensors just runs, until a layer shows which axis holds the samples."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch._exact import rules
from wholebatch._exact.graph.layout import Split, blocks_of, split_of, view_of
from wholebatch._exact.record.lazy import FROM_NOTHING, batch_of, mark_of
from wholebatch._exact.record.scope import Scope
from wholebatch._exact.rules.calls import Start
from wholebatch._exact.rules.operators import Operator
from wholebatch._torch import dispatch, internals, storage

# The argument that has the samples on axis 0.
LAYERS = {
    "convolution": "input", "_convolution": "input",
    "addmm": "mat1", "mm": "self", "embedding": "indices", "native_batch_norm": "input",
    "cudnn_batch_norm": "input", "miopen_batch_norm": "input", "torchvision::deform_conv2d": "input",
}  # fmt: skip
_FOR_MASKS = "where", "constant_pad_nd"
NAMES = {
    *LAYERS,
    *rules.making.NAMES,
    *_FOR_MASKS,
    "_to_copy",
    "clone",
}  # all that can start it outside a backward pass
_TABLES = 256  # that would fit in what the step holds
_POSITIONS, _LAYERS = 1 / 16, 4  # of what the step holds, and of the budget; the fewest that it is taken to have
SMALL = 2**16  # bytes
SUMS = "sum", "mean"
Summed = tuple[torch.Size, tuple[int, Split]]


def is_small(nbytes: int, scope: Scope, backward: bool) -> bool:
    """Such a constant or broadcast is simply made. In backward it must be small beside the budget, being unplanned."""
    ledger, options = scope.ledger, scope.options
    crowds = backward and options.budget is not None and 64 * nbytes > ledger.allowance.limit(ledger.unsplit_peak)
    return nbytes < SMALL and not crowds


def is_a_table(weight: Tensor | None, rows: Tensor, scope: Scope) -> bool:
    """Whether a linear layer's input is next to nothing in a step on one sample, as learned queries are.

    Its rows are no tokens. Split, they would keep whatever it is broadcast over from being cut.
    """
    if weight is None or scope.grain or rows.dim() != 2 or weight.dim() != 2:
        return False
    return _TABLES * len(rows) * max(weight.shape) * rows.itemsize <= scope.ledger.unsplit_peak


def looks_up_positions(table: Tensor, index: Tensor, scope: Scope) -> bool:
    """Whether rows are picked for something other than the step's samples, and are few enough to be whole.

    Positions and relative biases are so. Split, they would have to be computed as soon as they met the samples.
    """
    if scope.grain != 1 or not scope.batches or not index.dim() or len(index) in scope.batches or not table.numel():
        return False
    ledger, budget = scope.ledger, scope.options.budget
    nbytes = index.numel() * table.nbytes // len(table)
    # A share is of the whole step, of which little has been seen.
    room = ledger.allowance.limit(ledger.unsplit_peak) * (_LAYERS if budget.share else 1) if budget else math.inf
    is_small = nbytes <= _POSITIONS * ledger.unsplit_peak and scope.pinned + nbytes <= _POSITIONS * room
    if not is_small or _may_be_data(index, scope):  # a second tower's tokens, say
        return False
    scope.pinned += nbytes
    return True


def _may_be_data(index: Tensor, scope: Scope) -> bool:
    memory = storage.storage_of(index)
    if scope.ledger.is_counted(index):
        return not hasattr(memory, FROM_NOTHING)
    return any(storage.storage_of(x) is memory for x in scope.arguments())


def is_allowed(device: torch.device) -> bool:
    """False under whatever must see each operator run."""
    capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return not (capturing or dispatch.is_tracing() or internals.is_transforming_otherwise())


def at_layer(key: str, x: Tensor, axis: int, leading: int | None) -> Start | None:
    """`leading` is the first size of the tensor that `x` was folded from, as `linear` folds (N, T, C) into rows."""
    # A product of weights has no samples. Nor has a weight that is standardised by `batch_norm`, as in NFNets.
    may_be_a_weight = key in ("self", "mat1") or (x.dim() == 3 and len(x) == 1)
    if not x.dim() or (may_be_a_weight and isinstance(storage.base_of(x), nn.Parameter)):
        return None
    return Start(
        (key, None), leading if leading and x.dim() == 2 and len(x) % leading == 0 else x.shape[axis], Split(axis)
    )


def time_first(start: Start, rows: Tensor) -> Start:
    """What the rows were folded from has its samples on the second axis, as within `nn.MultiheadAttention`."""
    samples = len(rows) // start.batch
    return Start(start.position, samples, Split(0, start.batch if samples > 1 else 1))


def by_rows(start: Start, x: Tensor) -> Start:
    """A linear layer or an embedding treats each token of one sample alone."""
    axis = {"self": 0, "mat1": 0, "indices": 1}.get(start.position[0] if start.position else "")
    return start if axis is None or x.dim() != 2 else Start(start.position, blocks_of(x.shape[axis]), Split(axis))


def summed(x: Tensor) -> Summed | None:
    """Its gradient will have only its shape to show where the samples are, as after `torch.cat` of two batches."""
    batch = batch_of(x)
    split = split_of(mark_of(x).value.layout, view_of(x), batch) if batch > 1 and x.dim() > 1 else None
    return split and (x.shape, (batch, split))


def _is_repeated(x: Tensor) -> bool:
    """Along its first axis."""
    return x.layout is torch.strided and not x.is_nested and x.dim() > 1 and len(x) > 1 and not x.stride(0)


def at_growth(operator: Operator, arguments: dict[str, Any], scope: Scope, backward: bool) -> Start | None:
    """Something small is about to fill the batch's shape: `torch.zeros(len(x), ...)`, or the gradient of a mean."""
    batches = scope.batches
    if operator.name in rules.making.NAMES:
        size = arguments.get("size")
        if backward and size and len(size) == 3 and size[0] == 1 and 1 in batches:  # as for the gradient of a `gather`
            return Start(None, size[1], Split(1), grows=True)
        return Start(None, size[0], grows=True) if size and size[0] in batches else None
    # Attention turns its mask into numbers, and pads those, anew in every layer.
    if not backward and operator.name in _FOR_MASKS:
        key = "condition" if operator.name == "where" else "self"
        mask = arguments[key]
        is_a_mask = mask.dim() == 4 and mask.layout is torch.strided and not (mask.requires_grad or mask.is_nested)
        return Start((key, None), len(mask), grows=True) if is_a_mask and len(mask) in batches else None
    if not backward and operator.name == "clone" and _is_repeated(x := arguments["self"]):  # as `reshape` does to it
        blocks = len(x) if scope.grain else blocks_of(len(x))
        return Start(("self", None), blocks, grows=True) if blocks in batches else None
    for key, item in arguments.items() if backward else ():
        batched = isinstance(item, Tensor) and item.layout is torch.strided and item.dim() > 1 and not item.is_nested
        if batched and len(item) in batches and (0 in item.stride() or operator.name.endswith("_backward")):
            rows = blocks_of(item.shape[1]) if item.dim() == 3 and len(item) == 1 else 0
            return Start((key, None), *(rows, Split(1)) if rows in batches else (len(item), Split(0)), grows=True)
        if batched and item.shape in scope.summed and 0 in item.stride():
            return Start((key, None), *scope.summed[item.shape], grows=True)
    return None
