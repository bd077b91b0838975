"""The four passes over activations, and the choice of who runs them.

Activations are (N, C, ...). `weight`, `bias` and the sums are (C,), in the activations' working dtype.
"""

from typing import Protocol

from torch import Tensor

from wholebatch._kernels import backends, portable
from wholebatch._torch.internals import suggest_memory_format


class Passes(Protocol):
    def moments(self, x: Tensor) -> Tensor:
        """The moments of `x`."""

    def normalise(self, x: Tensor, moments: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
        """x̂·weight + bias, where x̂ is `x` standardised by `moments`."""

    def gradient_sums(self, dy: Tensor, x: Tensor, moments: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """Σdy and Σdy·x̂, which are also the gradients of the bias and the weight."""

    def input_gradient(
        self,
        dy: Tensor,
        x: Tensor,
        moments: Tensor,
        weight: Tensor | None,
        sum_dy: Tensor,
        sum_dy_xhat: Tensor,
        eps: float,
    ) -> Tensor:
        """The gradient of `x`, given the sums over everything that `moments` describes."""


def passes_for(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, moments: Tensor | None = None
) -> Passes:
    found: Passes | None = backends.kernels_for(x, weight, bias)
    return portable if found is None or (moments is not None and portable.is_prepared(moments)) else found


def dense(x: Tensor) -> Tensor:
    """`x` in the layout that stock BatchNorm would give its output."""
    return x if x.is_contiguous() else x.contiguous(memory_format=suggest_memory_format(x))
