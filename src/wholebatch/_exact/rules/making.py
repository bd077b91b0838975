"""Operators that make a tensor and take nothing from their argument but its shape, dtype or device."""

from typing import Any

from torch import Tensor

from wholebatch._exact.graph.layout import Split
from wholebatch._exact.rules.step import Mixes, Step, rule

LIKE = "empty_like zeros_like ones_like full_like"
SIZED = "zeros ones full new_empty new_empty_strided new_zeros new_ones new_full"
NAMES = {*LIKE.split(), *SIZED.split(), "rand_like", "randn_like", "randint_like"}


def _empty(self: Tensor, **_: Any) -> Tensor:
    return self


def _zeros(self: Tensor, **_: Any) -> Tensor:
    return self.zero_()


def _full(self: Tensor, fill_value: Any = 1, **_: Any) -> Tensor:
    return self.fill_(fill_value)


def fill_a_blank(step: Step, target: Any = None) -> None:
    step.target = target or (_empty if "empty" in step.name else _zeros if "zeros" in step.name else _full)
    step.blank = True
    step.dropped.append("self")


@rule(LIKE)
def _like(step: Step) -> Split:
    split: Split | None = step["self"].split
    if split is None:
        raise Mixes
    fill_a_blank(step)
    return split


@rule(SIZED)
def _sized(step: Step) -> Split:
    """Any axis will do for a constant. If the guess is wrong, the tensor is made whole when it is used."""
    lender, shape = step["self"], step.out.shape
    hinted = [lender.split] if lender is not None and lender.split and lender.split.axis < len(shape) else []
    fill_a_blank(step)
    for split in [*hinted, step.start or Split(0)]:
        if shape and shape[split.axis] % (split.outer * step.batch) == 0:
            return split
    raise Mixes
