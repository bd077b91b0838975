"""Which back end has been chosen, and which tensors it takes."""

import functools
import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from wholebatch._errors import BadValue, WholebatchError
from wholebatch._kernels import native, trust
from wholebatch._kernels.operands import DTYPES, are_dense
from wholebatch._torch.internals import is_watched

_choice = "auto"
_triton: Any = None  # our module of Triton passes, while that is the choice


def set_backend(name: str) -> None:
    """Chooses who computes training-mode BatchNorm, for the whole process.

    | Name | Who computes it |
    | --- | --- |
    | `"native"` | On the CPU, the C++ kernel, with AVX-512, AVX2 or baseline vectors as the processor allows |
    | `"portable"` | PyTorch's own operators, with stock's output bit for bit on dense input |
    | `"triton"` | Triton kernels on a CUDA or ROCm GPU, and on the CPU as `"auto"`. It raises if it cannot run |
    | `"auto"` | The default: Triton's on a GPU, and the C++ kernel if it was built and can share PyTorch's threads |

    Under `"auto"`, a GPU's input of up to 32 MiB mostly takes stock's kernel, which costs the host less.

    A Triton kernel is compiled at its first use, and held against PyTorch's operators on that device. If it fails to
    build or differs, they take its place, with one warning.

    The kernels cover float32, bfloat16 and float16 in the contiguous and channels-last layouts; on the CPU, input with
    other strides is copied first. The C++ one obeys `torch.set_num_threads`, and for a given thread count its results
    repeat exactly. Other devices and dtypes, second derivatives, `torch.func` and unsynchronised layers under
    `torch.compile` take the portable path.

    With channels-last or (N, C) input on the CPU, stock's output loses accuracy when the mean is thousands of
    deviations from zero. The portable output shares that; the running statistics do not.

    Args:
        name: One of those. The environment variable `WHOLEBATCH_BACKEND` sets the initial choice.

    Examples:
        >>> wb.set_backend("portable")
        >>> wb.get_backend()
        'portable'
        >>> wb.set_backend("auto")
    """
    global _choice, _triton
    if name not in ("auto", "native", "portable", "triton"):
        raise BadValue(f"the back end must be 'auto', 'native', 'portable' or 'triton', not {name!r}.")
    if name == "native" and native.missing:
        raise WholebatchError(f"the native kernel is unavailable: {native.missing}.")
    _choice, _triton = name, _load_triton() if name == "triton" else None


@contextmanager
def kept() -> Iterator[None]:
    """Puts the present choice back afterwards."""
    before = _choice
    try:
        yield
    finally:
        set_backend(before)


def _triton_passes() -> Any:
    """Importing them imports Triton, which is slow and may be missing."""
    from wholebatch._kernels import triton_passes

    return triton_passes


def _load_triton() -> Any:
    try:
        module = _triton_passes()
    except ImportError as error:
        raise WholebatchError(
            f"the triton back end is unavailable: {error}. PyTorch's GPU builds for Linux bring Triton with them. Use "
            "one of those, or set_backend('auto')."
        ) from error
    if not (module.INTERPRETED or torch.cuda.is_available()):
        raise WholebatchError(
            "the triton back end is unavailable: PyTorch finds no CUDA or ROCm GPU. Use set_backend('auto'), or start "
            "Python with TRITON_INTERPRET=1 to try the kernels slowly on the CPU."
        )
    return module


@functools.cache
def _default_triton() -> Any:
    """The same module for "auto", or None. Never the interpreter, which is thousands of times slower."""
    if not torch.cuda.is_available():
        return None
    try:
        module = _triton_passes()
    except Exception as error:
        if not (isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] == "triton"):
            trust.give_way(trust.Unusable(error))
        return None
    return None if module.INTERPRETED else module


def triton_for(device: torch.device) -> Any:
    """Our module of Triton passes, if it is to be used on that device."""
    if trust.unusable:
        return None
    if device.type == "cuda":
        return _default_triton() if _choice == "auto" else _triton
    return _triton if _triton is not None and _triton.INTERPRETED and device.type == "cpu" else None


def fused_on(device: torch.device) -> Any:
    """The package `fused`, or None if Triton is not to be used on that device."""
    passes = triton_for(device)
    return None if passes is None else passes.fused


def is_automatic() -> bool:
    return _choice == "auto"


def state() -> Hashable:
    """It changes when the choice of back end does, or a kernel gives way."""
    return _choice, trust.refusals


def why_portable() -> str | None:
    """Why the native kernel is off, or None if it is on."""
    if _choice == "portable":
        return "the portable back end was chosen"
    if _choice != "native" and not native.missing and not native.thread_pool and torch.get_num_threads() > 1:
        return "this PyTorch has no OpenMP pool to share, so the kernel would use one thread"
    return native.missing


def get_backend() -> str:
    """Says which back end is in use.

    Returns:
        "triton" if that was chosen, and otherwise the one for CPU tensors, "native" or "portable".

    Examples:
        >>> wb.get_backend() in ("native", "portable", "triton")
        True
    """
    return "triton" if _triton else "portable" if why_portable() else "native"


def describe_backend() -> str:
    return f"native ({native.instruction_sets[native.chosen]})" if get_backend() == "native" else get_backend()


def kernels_on(device: torch.device, dtype: torch.dtype) -> Any:
    """The module whose kernels take dense activations of that kind, or None if they take the portable path."""
    if dtype in DTYPES and (triton := triton_for(device)) is not None:
        return triton
    return native if native.takes(device, dtype) and not why_portable() else None


def kernels_for(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Any:
    """The same for those very tensors."""
    if (triton := triton_for(x.device)) is not None and are_dense(x, weight, bias):
        return triton
    return native if native.covers(x, weight, bias) and not why_portable() else None


def updater_for(moments: Tensor) -> Any:
    """The module whose kernel may make one layer's update from these, or None."""
    return triton_on(moments) or (None if not moments.is_cpu or why_portable() or is_watched() else native)


def triton_on(moments: Tensor) -> Any:
    """The module of Triton's merge and update, if they are to take these."""
    passes = triton_for(moments.device)
    usable = passes is not None and passes.triton_statistics.reaches(moments) and not is_watched()
    return passes.triton_statistics if usable else None


try:
    set_backend(os.environ.get("WHOLEBATCH_BACKEND") or "auto")
except WholebatchError as error:
    raise type(error)(f"WHOLEBATCH_BACKEND: {error}") from None
