"""Views, reduced to a few kinds that hold for any piece of the batch, each with the means to write through it."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

_aten = torch.ops.aten
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias"}


class View(NamedTuple):
    """An operator that takes the base as `self`."""

    name: str
    target: Callable[..., Any]
    arguments: dict[str, Any]


def reshape(shape: tuple[int, ...]) -> View:
    # Not `view`: a piece's strides need not be those of the whole batch.
    return View("reshape", _aten.reshape.default, {"shape": list(shape)})


DETACH = View("detach", _aten.detach.default, {})


def _permute(dims: list[int]) -> View:
    return View("permute", _aten.permute.default, {"dims": dims})


def _slice(dim: int, start: int, end: int, step: int = 1) -> View:
    return View("slice", _aten.slice.Tensor, {"dim": dim, "start": start, "end": end, "step": step})


def _select(dim: int, index: int) -> View:
    return View("select", _aten.select.int, {"dim": dim, "index": index})


def simplify(name: str, arguments: dict[str, Any], base: Tensor, results: list[Tensor]) -> list[View] | None:
    """How each of `results` follows from `base`, or None if the operator is none of the simple kinds."""
    rank, shape = max(base.dim(), 1), tuple(results[0].shape) if results else ()
    dim = arguments["dim"] % rank if isinstance(arguments.get("dim"), int) else 0
    if (name in _RESHAPES and "dtype" not in arguments) or (name == "as_strided" and _same_elements(base, results[0])):
        return [reshape(shape)]
    if name == "as_strided" and (hop := _hop(base, results[0])):
        return [View("unfold", _aten.unfold.default, {"dimension": 1, "size": shape[2], "step": hop})]
    if name in ("t", "transpose"):
        dims = list(range(base.dim()))
        if dims:
            a, b = arguments.get("dim0", 0), arguments.get("dim1", -1)
            dims[a], dims[b] = dims[b], dims[a]
        return [_permute(dims)]
    if name == "permute":
        return [_permute([axis % rank for axis in arguments["dims"]])]
    if name == "expand":
        same = shape == tuple(base.shape)
        return [reshape(shape) if same else View("expand", _aten.expand.default, {"size": list(shape)})]
    if name == "slice":
        bounds = slice(arguments.get("start"), arguments.get("end"), arguments.get("step")).indices(base.shape[dim])
        return [reshape(shape) if shape == tuple(base.shape) else _slice(dim, *bounds)]
    if name == "select":
        return [_select(dim, arguments["index"] % base.shape[dim])]
    if name == "unbind":
        return [_select(dim, index) for index in range(len(results))]
    if name.removeprefix("unsafe_") in ("split", "split_with_sizes"):
        ends = accumulate(result.shape[dim] for result in results)
        return [_slice(dim, end - result.shape[dim], end) for result, end in zip(results, ends, strict=True)]
    return None


def _same_elements(base: Tensor, view: Tensor) -> bool:
    """Whether only the strides of length-1 axes differ, as when pooling marks its result channels-last."""
    return bool(
        base.shape == view.shape
        and base.storage_offset() == view.storage_offset()
        and all(size == 1 or a == b for size, a, b in zip(base.shape, base.stride(), view.stride(), strict=True))
    )


def _hop(base: Tensor, view: Tensor) -> int:
    """The step between frames, if `view` cuts each row of `base` into frames as `stft` does. Otherwise 0."""
    if (base.dim(), view.dim()) != (2, 3) or base.stride(1) != 1 or base.storage_offset() != view.storage_offset():
        return 0
    hop, rows = view.stride(1), (len(view), view.stride(0), view.stride(2)) == (len(base), *base.stride())
    return hop if rows and hop and view.shape[1] == (base.shape[1] - view.shape[2]) // hop + 1 else 0


def write_through(view: View, base: Any, new: Any) -> View | None:
    """The operator, with all its arguments, that gives `base` after `view` of it has become `new`."""
    if view.name == "reshape":
        return view._replace(arguments={"self": new, "shape": list(base.shape)})
    if view.name == "permute":
        dims = view.arguments["dims"]
        return view._replace(arguments={"self": new, "dims": [dims.index(axis) for axis in range(len(dims))]})
    if view.name in ("slice", "select"):
        name = f"{view.name}_scatter"
        return View(name, getattr(_aten, name).default, {"self": base, "src": new, **view.arguments})
    return None
