"""Keeps padding out of BatchNorm."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from wholebatch._batchnorm.convert import call_to_convert
from wholebatch._batchnorm.layer import Layer
from wholebatch._batchnorm.masks import Block, Mask
from wholebatch._batchnorm.models import SKIPPED, batch_norms
from wholebatch._errors import BadValue, WholebatchError, name
from wholebatch._torch import regions


@contextmanager
def masked(model: nn.Module, mask: Mask) -> Iterator[None]:
    """Keeps padding out of BatchNorm's statistics and gradients.

    Where `mask` is false the output is zero, in eval mode too, and a NaN goes no further. Only converted layers are
    masked: a convolution still reads the padding beside real frames, a layer that `convert` skipped still counts it,
    and a subclass's own activation comes after the zeroing.

    An inner block replaces an outer one. Each thread may have a mask of its own. One that has none takes that of the
    thread which is waiting for it, through an executor, a `join`, a queue or a pipeline. Where that cannot be told,
    the layer raises.

    A checkpoint's recomputation uses its first pass's mask even after the block has ended. So a function must still
    give the same answer then: make a new one for each batch. The recomputation raises if the mask tensor was
    overwritten, or if the layer is compiled inside the checkpoint and backward runs outside the block.

    Args:
        model: A converted model.
        mask: A bool tensor shaped like a layer's input without its channel axis. Or, to follow subsampling between
            layers, a pure function `(path, input)` that returns one, or None for a layer with no padding.

    Returns:
        A context manager.

    Examples:
        >>> layer, lengths = wb.BatchNorm1d(1, momentum=1.0), torch.tensor([[3], [1]])
        >>> with wb.masked(layer, torch.arange(3) < lengths):
        ...     y = layer(torch.tensor([[[1.0, 2, 3]], [[6, 99, 99]]]))
        >>> float(layer.running_mean), y[1, 0, 1:].tolist()
        (3.0, [0.0, 0.0])
    """
    if not (mask.dtype == torch.bool if isinstance(mask, Tensor) else callable(mask)):
        got = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise BadValue(f"mask must be a bool tensor, true at real positions, or a function (path, input), not {got}.")
    layers = [
        (path, layer) for path, layer in batch_norms(model) if isinstance(layer, Layer) or SKIPPED not in vars(layer)
    ]
    for path, layer in layers:
        if not isinstance(layer, Layer):
            raise WholebatchError(
                f"{name(path)} is not converted, so it cannot be masked. Call {call_to_convert(model)}."
            )
    start, thread = regions.position(), threading.get_ident()
    users: set[int] = set()
    with ExitStack() as undo:
        for path, layer in layers:
            masking, block = layer._wholebatch.masks(), Block(mask, path, start, thread, weakref.ref(model), users)
            undo.callback(masking.leave, block)
            masking.enter(block)
        yield
