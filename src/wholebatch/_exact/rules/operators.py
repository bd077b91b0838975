"""What is known of an operator before seeing its arguments."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from wholebatch._exact import rules
from wholebatch._exact.rules import costs
from wholebatch._torch import schemas

_CHEAP = {"cat", "stack", "constant_pad_nd", "_to_copy", *rules.making.NAMES}


@dataclass(eq=False, slots=True)
class Operator:
    name: str
    target: Callable[..., Any]
    shapes: Callable[..., Any]  # gives the results on the meta device
    rule: rules.Rule | None  # None if it always runs whole
    arguments: tuple[str, ...]
    defaults: dict[str, Any] = field(default_factory=dict)
    written: tuple[str, ...] = ()
    numbers: frozenset[str] = frozenset()
    cheap: bool = False
    random: bool = False
    is_view: bool = False
    is_a_plain_view: bool = False  # of its first argument, which is its only tensor, and on every device
    communicates: bool = False
    resizes: bool = False
    composite: bool = False  # on some device
    takes_lists: bool = True  # of tensors
    is_multi_tensor: bool = False  # as `_foreach_add_` is
    is_compute_bound: bool = False  # its arithmetic or its workspace is worth counting when it runs whole
    has_flags: bool = False  # switches such as TF32 and determinism may choose its kernel


def _sampled(self: Tensor, grid: Tensor) -> Tensor:
    return self.new_empty(*self.shape[:2], *grid.shape[1:3])


def _sampled_backward(self: Tensor, grid: Tensor, **_: Any) -> Any:
    return self.new_empty(self.shape), grid.new_empty(grid.shape)


def _quantised(self: Tensor, **_: Any) -> Any:
    return torch.empty_like(self), torch.empty_like(self, dtype=torch.bool)


def _gru_cell(hx: Tensor, **_: Any) -> Any:
    return hx.new_empty(hx.shape), hx.new_empty(len(hx), 5 * hx.shape[1])


def _gru_cell_backward(grad_hy: Tensor, has_bias: bool, **_: Any) -> Any:
    rows, width = grad_hy.shape
    gates = [grad_hy.new_empty(rows, 3 * width) for _ in range(2)]
    biases = [grad_hy.new_empty(3 * width) if has_bias else None for _ in range(2)]
    return *gates, grad_hy.new_empty(rows, width), *biases


# For operators that have no meta kernel.
_SHAPES: dict[str, Callable[..., Any]] = {
    "cudnn_grid_sampler": _sampled,
    "cudnn_grid_sampler_backward": _sampled_backward,
    "fake_quantize_per_tensor_affine_cachemask": _quantised,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
}

known: dict[int, Operator] = {}  # by the function's id, which is quicker to hash. The operator keeps it alive


def operator_of(function: Any) -> Operator | None:
    found = known.get(id(function))
    if found is None and schemas.is_operator(function):
        found = known[id(function)] = _describe(function)
    return found


def known_operator(function: Any) -> Operator:
    found = operator_of(function)
    assert found is not None
    return found


def _describe(function: Any) -> Operator:
    schema = schemas.schema_of(function)
    name, pointwise = schema.name, schemas.is_pointwise(function, schema.name)
    rule = rules.RULES.get(name, rules.pointwise if pointwise else None)
    random = torch.Tag.nondeterministic_seeded in function.tags and name not in rules.attention.NAMES
    takes_generator = "generator" in schema.arguments or name in ("native_dropout", "rand_like", "randn_like")
    if schema.has_out or (random and not (name in rules.chance.NAMES and takes_generator)):
        rule = None
    cheap = rule is rules.pointwise or random or name in _CHEAP
    return Operator(
        name,
        function,
        _SHAPES.get(name, function),
        rule,
        schema.arguments,
        schema.defaults,
        schema.written,
        schema.numbers,
        cheap=cheap,
        random=random,
        is_view=schema.is_view,
        is_a_plain_view=schema.is_view and schema.tensors == 1 and not schemas.is_composite(function, None),
        communicates=function.namespace in ("c10d", "_c10d_functional"),
        resizes=schema.has_out or name in ("resize", "resize_as", "set"),
        composite=schemas.is_composite(function, None),
        takes_lists=schema.takes_lists,
        is_multi_tensor=name.startswith("_foreach_"),
        is_compute_bound=costs.is_compute_bound(name),
        has_flags=not cheap,
    )
