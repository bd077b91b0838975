"""Dropout whose mask is a function of each value's place, so that any micro-batch can make its own part of it.

Every row is given a random 64-bit key, and so is every column. A value is kept if the top bits of the product of its
two keys are large enough: that is multiply-shift hashing, under which even the four corners of a rectangle are
independent. Only the keys are drawn and kept. The mask is one more pointwise operator, which a row kernel computes in
passing, in forward and again in backward.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from wholebatch._exact import rules
from wholebatch._exact.graph.calls import DROPOUT_MASK
from wholebatch._exact.graph.layout import Sizes, Split
from wholebatch._exact.record import finer, repeats, starts
from wholebatch._exact.record.lazy import batch_of
from wholebatch._exact.record.recording import Recording
from wholebatch._exact.rules.operators import Operator, known_operator
from wholebatch._kernels import row_formula

_RANDINT, _MASKED = torch.ops.aten.randint.low, torch.ops.aten.native_dropout_backward.default
_OF_ITS_INPUT = 1 / 16  # the most that the keys may take, which are whole until backward


def _mask(rows: Tensor, columns: Tensor, edge: float, like: Any = None) -> Tensor:
    return row_formula.kept(rows, columns, int(edge))


def _shapes(like: Tensor, **_: Any) -> Tensor:
    return torch.empty_like(like, dtype=torch.bool)


def _rule(step: rules.Step) -> Split:
    split = step["like"].split
    if split is None:
        raise rules.Mixes
    step.dropped.append("like")
    return step.align(split, "rows", "columns")


_MASK = Operator(DROPOUT_MASK, _mask, _shapes, _rule, (), numbers=frozenset({"edge"}), cheap=True)


def _keys_of(shape: Sizes) -> tuple[Sizes, Sizes]:
    """The shapes of the two. The rows have the first two axes, if there are more, since `finer` may fold those."""
    axes = range(min(2, len(shape) - 1), len(shape))
    cut = min(axes, key=lambda axis: math.prod(shape[:axis]) + math.prod(shape[axis:]))
    return (*shape[:cut], *[1] * (len(shape) - cut)), tuple(shape[cut:])


def suits(operator: Operator, arguments: dict[str, Any]) -> bool:
    """Not for one long signal, whose keys would be as many as its values."""
    if operator.name != "native_dropout" or arguments["train"] is False or (x := arguments["input"]).dim() < 2:
        return False
    nbytes = torch.long.itemsize * sum(map(math.prod, _keys_of(x.shape)))
    return bool(batch_of(x)) and nbytes <= max(_OF_ITS_INPUT * x.nbytes, starts.SMALL)


def by_keys(recorder: Recording, arguments: dict[str, Any], draw: Hashable) -> tuple[Tensor, Tensor]:
    """The output and the mask. `draw` stands for the generator's state, which this moves on."""
    x, p = arguments["input"], arguments["p"]
    rows, columns = _keys_of(shape := x.shape)
    if is_folded := finer.is_cut(recorder, x):
        x, rows = finer.folded(recorder, x), (rows[0] * rows[1], *rows[2:])
    keys = {
        name: _drawn(recorder, size, x.device, (draw, name)) for name, size in (("rows", rows), ("columns", columns))
    }
    mask = recorder.call(_MASK, {**keys, "edge": float(row_formula.edge_for(p)), "like": x})
    y = recorder.call(known_operator(_MASKED), {"grad_output": x, "mask": mask, "scale": 1 / (1 - p) if p < 1 else 0.0})
    return (recorder.view(y, shape), recorder.view(mask, shape)) if is_folded else (y, mask)


def _drawn(recorder: Recording, size: Sizes, device: torch.device, draw: Hashable) -> Tensor:
    given = {"low": -(2**63), "high": 2**63 - 1, "size": size, "dtype": torch.long, "device": device}
    keys: Tensor = recorder.run_now(known_operator(_RANDINT), (), given, [])
    if recorder.scope.options.budget is None:
        return keys
    return repeats.once(
        recorder.scope.ledger, (draw, size), None, lambda: keys, recorder.pending.backward() is not None
    )
