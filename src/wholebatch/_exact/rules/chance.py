"""Random operators. Each is given a generator of its own, so that a recomputation draws the same again."""

from typing import Any

import torch
from torch import Tensor

from wholebatch._exact.graph.layout import Split
from wholebatch._exact.rules.making import fill_a_blank
from wholebatch._exact.rules.step import Mixes, Step, rule

_DRAWN = "bernoulli uniform normal exponential log_normal cauchy geometric random poisson rrelu_with_noise"
NAMES = {*_DRAWN.split(), "native_dropout", "rand_like", "randn_like"}


@rule(_DRAWN)
def _drawn(step: Step) -> Split:
    return step.common()


def _dropout(input: Tensor, p: float, train: bool | None, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    kept = torch.empty_like(input, dtype=torch.bool).bernoulli_(1 - p, generator=generator)
    return torch.ops.aten.native_dropout_backward(input, kept, 1 / (1 - p) if p < 1 else 0.0), kept


@rule("native_dropout")
def _native_dropout(step: Step) -> Split:
    """The fused kernel can draw only from the default generator."""
    if step["train"] is False:
        raise Mixes
    step.target = _dropout
    return step.common()


def _uniform(self: Tensor, generator: torch.Generator, **_: Any) -> Tensor:
    return self.uniform_(generator=generator)


def _normal(self: Tensor, generator: torch.Generator, **_: Any) -> Tensor:
    return self.normal_(generator=generator)


@rule("rand_like randn_like")
def _like(step: Step) -> Split:
    split: Split | None = step["self"].split
    if split is None:
        raise Mixes
    fill_a_blank(step, _uniform if step.name == "rand_like" else _normal)
    return split
