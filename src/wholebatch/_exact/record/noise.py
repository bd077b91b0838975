"""Noise that depends on no sample, and is too large to keep: stock's numbers, drawn again whenever they are needed.

A generator cannot skip to the middle of a tensor. So each micro-batch draws all of it, and takes its own rows. One such
tensor at a time is whole, where stock holds those of all the layers.
"""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wholebatch._exact.graph.layout import Split, View, split_of, view_of
from wholebatch._exact.record import repeats
from wholebatch._exact.record.lazy import batch_of, mark_of
from wholebatch._exact.record.recording import Recording
from wholebatch._exact.rules import costs
from wholebatch._exact.rules.calls import Start
from wholebatch._exact.rules.operators import Operator
from wholebatch._exact.rules.step import Step
from wholebatch._torch import dispatch, generators

_FILLS = {"rand_like": torch.ops.aten.uniform_.default, "randn_like": torch.ops.aten.normal_.default}


@dataclasses.dataclass(frozen=True)
class _Draw:
    fill: Any  # an operator that overwrites its tensor
    settings: tuple[tuple[str, Any], ...]
    state: int  # stands for the generator's
    generator: torch.Generator = dataclasses.field(compare=False)  # a copy, which is never drawn from


def _shapes(rows: Tensor, like: View, **_: Any) -> Tensor:
    return torch.empty_strided(like.shape, like.strides, dtype=like.dtype, device=rows.device)


def _drawn_again(rows: Tensor, like: View, axis: int, draw: _Draw) -> Tensor:
    whole: Tensor = draw.fill(_shapes(rows, like), **dict(draw.settings), generator=draw.generator.clone_state())
    return whole.index_select(axis, rows)


def _rule(step: Step) -> Split:
    return Split(step["axis"], step.lead("rows").outer)


_AGAIN = Operator(costs.DRAWN_AGAIN, _drawn_again, _shapes, _rule, (), numbers=frozenset({"draw"}))


def drawn_again(recorder: Recording, operator: Operator, arguments: dict[str, Any], state: int) -> Any:
    """A lazy tensor for what the operator would draw now, or `NotImplemented`. It leaves the generator as it is."""
    x, settings = arguments["self"], {key: item for key, item in arguments.items() if key not in ("self", "generator")}
    like, batch, layout = view_of(x), batch_of(x), mark_of(x).value.layout
    usual = like == layout.view and x.device.type in ("cpu", "cuda")
    if not (usual and batch > 1 and (split := split_of(layout, like, batch))):
        return NotImplemented
    if operator.name in _FILLS:  # whose settings say what the new tensor is like
        is_alike = (None, x.dtype, x.device, x.layout, False, torch.preserve_format)
        if any(item not in is_alike for item in settings.values()):
            return NotImplemented
        settings = {}
    generator = (arguments.get("generator") or generators.default_on(x.device)).clone_state()
    draw = _Draw(_FILLS.get(operator.name, operator.target), tuple(settings.items()), state, generator)
    numbered = partial(dispatch.under, None, partial(torch.arange, x.shape[split.axis], device=x.device))
    rows = repeats.once(recorder.scope.ledger, (draw, like), None, numbered, recorder.pending.backward() is not None)
    given = {"rows": rows, "like": like._replace(shape=tuple(like.shape)), "axis": split.axis, "draw": draw}
    return recorder.defer(_AGAIN, given, Start(("rows", None), batch, Split(0, split.outer)))
