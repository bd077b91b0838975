"""The four passes over activations, and the choice of who runs them.

Activations are (N, C, ...). `weight`, `bias` and the sums are (C,), in the activations' working dtype.
"""

import os
from typing import Protocol

import torch
from torch import Tensor

from wholebatch._errors import BadValue, WholebatchError
from wholebatch._kernels import native, portable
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


_choice = "auto"


def set_backend(name: str) -> None:
    """Chooses who computes BatchNorm on the CPU, for the whole process.

    "native" is the C++ kernel, "portable" is PyTorch's own operators, and "auto" (the default) is the first if it is
    usable. The environment variable WHOLEBATCH_BACKEND sets the initial choice. Inputs that the kernel does not cover
    take the portable path regardless.
    """
    global _choice
    if name not in ("auto", "native", "portable"):
        raise BadValue(f"the back end must be 'auto', 'native' or 'portable', not {name!r}.")
    if name == "native" and native.missing:
        raise WholebatchError(f"the native kernel is unavailable: {native.missing}.")
    _choice = name


def why_portable() -> str | None:
    """Why the native kernel is off, or None if it is on."""
    if _choice == "portable":
        return "the portable back end was chosen"
    if _choice == "auto" and not native.missing and not native.thread_pool and torch.get_num_threads() > 1:
        return "this PyTorch has no OpenMP pool to share, so the kernel would use one thread"
    return native.missing


def get_backend() -> str:
    """The back end in use for CPU tensors: "native" or "portable"."""
    return "portable" if why_portable() else "native"


def describe_backend() -> str:
    return "portable" if why_portable() else f"native ({native.instruction_sets[native.chosen]})"


def use_native(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> bool:
    return native.covers(x, weight, bias) and not why_portable()


def passes_for(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Passes:
    if use_native(x, weight, bias):
        return native
    return portable


def dense(x: Tensor) -> Tensor:
    """`x` in the layout that stock BatchNorm would give its output."""
    return x if x.is_contiguous() else x.contiguous(memory_format=suggest_memory_format(x))


try:
    set_backend(os.environ.get("WHOLEBATCH_BACKEND") or "auto")
except WholebatchError as error:
    raise type(error)(f"WHOLEBATCH_BACKEND: {error}") from None
