"""A formula in plain ATen operators, one term at a time: what its kernel is held against."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from wholebatch._kernels.formula import CHANNEL, PARTS, Formula, Term
from wholebatch._kernels.portable import per_channel

_aten = torch.ops.aten


def _standardised(x: Tensor, moments: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """x̂, one over the deviation, and the count."""
    count, mean, variance = (per_channel(row, x) for row in moments.float())
    invstd = (variance * (1 - 1 / count) + eps).rsqrt()
    return (x - mean) * invstd, invstd, count


def _normalise(x: Tensor, moments: Tensor, eps: float, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return _standardised(x, moments, eps)[0] * (1 if weight is None else weight) + (0 if bias is None else bias)


def _input_gradient(
    dy: Tensor, x: Tensor, moments: Tensor, eps: float, weight: Tensor | None, sum_dy: Any, sum_dy_xhat: Any
) -> Tensor:
    if isinstance(sum_dy, tuple):  # from a PARTS term
        sum_dy, sum_dy_xhat = sum_dy
    xhat, invstd, count = _standardised(x, moments, eps)
    dx: Tensor = (dy - (sum_dy + xhat * sum_dy_xhat) / count) * invstd
    return dx if weight is None else dx * weight


# The rest are ATen's operators of the same names.
_OPERATORS: dict[str, Any] = {
    "normalise": _normalise,
    "input_gradient": _input_gradient,
    "cast": lambda x: x,
    "cube": lambda x: x**3,
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "leaky_relu_backward": lambda dy, x, slope: _aten.leaky_relu_backward(dy, x, slope, False),
    "gelu_tanh": lambda x: _aten.gelu(x, approximate="tanh"),
    "gelu_tanh_backward": lambda dy, x: _aten.gelu_backward(dy, x, approximate="tanh"),
}


def operator(name: str) -> Callable[..., Tensor]:
    found: Callable[..., Tensor] = _OPERATORS.get(name) or getattr(_aten, name)
    return found


def _sum(term: Term, inputs: list[Any]) -> tuple[Tensor, ...]:
    axes = [0, *range(2, inputs[0].dim())]
    if term.name == "moments":
        variance, mean = torch.var_mean(inputs[0], axes)
        return (torch.stack((torch.full_like(mean, inputs[0].numel() // len(mean)), mean, variance)),)
    return inputs[0].sum(axes), (inputs[0] * _standardised(*inputs[1:])[0]).sum(axes)


def evaluate(formula: Formula, given: Sequence[Any], like: Tensor) -> tuple[list[Tensor], list[tuple[Tensor, ...]]]:
    """The stored terms and the sums, from a value for each term that has no inputs. `like` has the results' shape."""
    last_use = {index: user for user, term in enumerate((*formula.terms, *formula.sums)) for index in term.inputs}
    values: dict[int | None, Any] = {None: None}
    rest = iter(given)

    def inputs_of(term: Term) -> list[Any]:
        found = (values[index] for index in term.inputs)
        return [x.float().expand(like.shape) if isinstance(x, Tensor) and x.dim() > 2 else x for x in found]

    for index, term in enumerate(formula.terms):
        if term.inputs:
            result = operator(term.name)(*inputs_of(term))
            values[index] = result.to(term.dtype) if isinstance(result, Tensor) else result
        elif term.name == PARTS:
            values[index] = tuple(per_channel(row, like) for row in next(rest).sum(0))
        else:
            values[index] = per_channel(next(rest), like)[None] if term.name == CHANNEL else next(rest)
        for used in set(term.inputs) - {None, *formula.stored}:
            if last_use[used] == index:
                del values[used]
    return [values[index] for index in formula.stored], [_sum(term, inputs_of(term)) for term in formula.sums]
