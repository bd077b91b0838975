"""Keeps padding out of BatchNorm."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from wholebatch._batchnorm.layer import Layer
from wholebatch._batchnorm.masks import Block, Mask
from wholebatch._batchnorm.models import SKIPPED, batch_norms
from wholebatch._errors import BadValue, WholebatchError, name
from wholebatch._torch import regions


@contextmanager
def masked(model: nn.Module, mask: Mask) -> Iterator[None]:
    """A context manager in which positions where `mask` is false stay out of BatchNorm's statistics and gradients.

    They come out as zero, in eval mode too. An inner block replaces an outer one, and a checkpoint's replay uses its
    first pass's mask even after the block has ended. Each thread has its own mask.

    Args:
        model: A converted model.
        mask: A bool tensor shaped like a layer's input without its channel axis, or a pure function `(path, input)`
            that returns one, or None for a layer with no padding.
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
                f"{name(path)} is not converted, so it cannot be masked. Call wholebatch.convert(model)."
            )
    start, thread = regions.position(), threading.get_ident()
    with ExitStack() as undo:
        for path, layer in layers:
            masking, block = layer._wholebatch.masks(), Block(mask, path, start, thread, weakref.ref(model))
            undo.callback(masking.leave, block)
            masking.enter(block)
        yield
