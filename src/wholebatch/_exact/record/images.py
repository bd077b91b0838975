"""Whether a step is cut into tiles, and where they start."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import dropwhile
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch._exact import rules
from wholebatch._exact.graph.layout import Split
from wholebatch._exact.record.scope import Scope
from wholebatch._exact.rules.calls import Start
from wholebatch._exact.rules.operators import Operator
from wholebatch._exact.rules.tiles import FEWEST_ROWS, row_axis

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_POOLS = nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d
# Budgets below which there are tiles, in widest activations, for one sample and for several. Uncut, a sample's backward
# holds about 8. One sample has nothing to lose by tiles, and others lose their micro-batches.
_ACTIVATIONS = 128, 12
_SAMPLES_WORTH = 0.75  # the same for a share, in the unsplit memory of one sample
_WIDENED = 128  # bytes of the widest activation for each number of the input: 3 channels become 96 in float32
_FEW, _ROWS_A_SAMPLE = 4, 32


def needs_tiles(scope: Scope, x: Tensor, layer: nn.Module | None, dtype: torch.dtype) -> bool:
    """Whether the budget may be too small to take that batch a sample at a time. `layer` will read it as `dtype`.

    This must be settled before the rest of the model is known, so it errs towards tiles. If the budget then allows, the
    plan has just one.
    """
    options, samples = scope.options, len(x)
    if options.budget is None or scope.unsplit or not 2 < x.dim() < 6 or options.most < samples or not x.numel():
        return False
    rows, offloads = x.shape[row_axis(x.shape)], options.directory is not None or scope.ledger.device.type != "cpu"
    # What waits between sweeps is the whole batch's, however it is cut. So for many samples, tiles need offloading.
    if rows < 2 * FEWEST_ROWS or not (samples <= _FEW or (offloads and rows >= _ROWS_A_SAMPLE * samples)):
        return False
    modules = (module for _, module in scope.modules())
    scope.ledger.tiles_below = _most_for_a_sample(x, dtype, layer, modules, _ACTIVATIONS[samples > 1]), samples
    if options.budget.share:
        return samples == 1 or samples * options.budget.share <= _SAMPLES_WORTH
    return scope.ledger.allowance.limit(0) < scope.ledger.tiles_below[0]


def may_need_tiles(scope: Scope, x: Tensor) -> bool:
    """The same for an argument of the model's, which may have other axes or channels by its first layer."""
    modules, budget = scope.members(), scope.options.budget
    if (first := first_convolution(modules, x)) is not None:
        return needs_tiles(scope, x, first, x.dtype)
    if budget is None or budget.share or x.dim() < 3 or max(x.shape[1:]) < _ROWS_A_SAMPLE * len(x):
        return False
    is_crowded = _ACTIVATIONS[1] * _WIDENED * x.numel() // len(x) > scope.ledger.allowance.limit(0)
    return is_crowded and any(isinstance(layer, _CONVOLUTIONS) for layer in modules)


def _most_for_a_sample(
    x: Tensor, dtype: torch.dtype, first: nn.Module | None, modules: Iterable[nn.Module], copies: int
) -> float:
    """So many copies of the widest activation, if the layers run in the order in which they were made."""
    positions, rank, unfolds = float(math.prod(x.shape[2:])), x.dim() - 2, x.is_cpu and x.dtype is torch.float64
    most, itemsize = copies * positions * x.shape[1], dtype.itemsize
    for layer in dropwhile(lambda layer: layer is not first, modules):
        if isinstance(layer, nn.GroupNorm | nn.LayerNorm):  # autocast leaves these in float32
            itemsize = max(itemsize, 4)
        elif isinstance(layer, _CONVOLUTIONS):
            before = positions * layer.in_channels
            positions *= math.prod(layer.stride) ** (1 if layer.transposed else -1)
            columns = min(before, positions * layer.in_channels) * math.prod(layer.kernel_size) * unfolds
            most = max(most, copies * max(before, positions * layer.out_channels) + 2 * columns)
        elif (factor := _factor_of(layer)) is not None:
            positions *= math.prod(factor) if isinstance(factor, Sequence) else factor**rank
    return most * itemsize


def _factor_of(layer: nn.Module) -> Any:
    """By which it changes the size of an image, for all axes or for each."""
    if isinstance(layer, _POOLS):
        return [1 / each for each in layer.stride] if isinstance(layer.stride, Sequence) else 1 / layer.stride
    if isinstance(layer, nn.PixelShuffle):
        return layer.upscale_factor
    return layer.scale_factor if isinstance(layer, nn.Upsample) else None


def first_convolution(modules: Iterable[nn.Module], x: Tensor) -> nn.Module | None:
    """The one that most likely reads `x`."""
    layers = (layer for layer in modules if isinstance(layer, _CONVOLUTIONS) and len(layer.kernel_size) == x.dim() - 2)
    return next((layer for layer in layers if layer.in_channels == x.shape[1]), None)


def by_tiles(key: str, x: Tensor) -> Start | None:
    axis = row_axis(x.shape)
    is_an_image = key in ("input", "x", "self") and x.dim() > 2 and x.shape[axis] >= FEWEST_ROWS
    return Start((key, None), x.shape[axis], Split(axis)) if is_an_image else None


def at_image(key: str | None, shape: Sequence[int], scope: Scope) -> Start | None:
    """Where that shape has the rows of one of the step's images, which may be flattened or have no channels."""
    for axis in (2, 1):
        for sizes in scope.images:
            if tuple(shape[axis : axis + len(sizes)]) == sizes or tuple(shape[axis:]) == (math.prod(sizes),):
                axis += len(sizes) > 1 and sizes[0] == 1 and len(shape) > axis + 1
                return Start(None if key is None else (key, None), sizes[0] if sizes[0] > 1 else sizes[1], Split(axis))
    return None


def at_growth(operator: Operator, arguments: dict[str, Any], scope: Scope, backward: bool) -> Start | None:
    """As `starts.at_growth`. In backward that includes a gradient that is whole, since the next would be whole too."""
    shapes = {key: x.shape for key, x in arguments.items() if backward and isinstance(x, Tensor) and not x.is_nested}
    if operator.name in rules.making.SIZED.split():
        shapes = {None: arguments["size"]}  # type: ignore[dict-item]
    found = (at_image(key, shape, scope) for key, shape in shapes.items())
    start = next(filter(None, found), None)
    return start and start._replace(grows=True)
