"""fairscale's checkpointing helpers."""

from torch import nn

from wholebatch._batchnorm.convert import adopt, refuse_unconvertible, release
from wholebatch._batchnorm.layer import Layer
from wholebatch._batchnorm.models import SKIPPED, batch_norms, refuse_in_window
from wholebatch._torch import recomputation

_OPT_OUT = "disable_patch_batchnorm"


def is_recomputing() -> bool:
    """Stands in for fairscale's and torchgpipe's function. It causes a graph break under `torch.compile`.

    Returns:
        True while a checkpointed forward is being recomputed, whichever library checkpointed it.

    Examples:
        >>> wb.compat.is_recomputing()
        False
    """
    return recomputation.is_recomputing()


class _Handle:
    def __init__(self, layer: nn.Module, path: str) -> None:
        was_stock = not isinstance(layer, Layer)
        self._layer, self._path, self._active = layer, path, True
        self._tracker = adopt(layer, path)
        settings = self._tracker.settings
        self._tracker.configure(patches=settings.patches + 1, only_patched=settings.only_patched or was_stock)

    def __enter__(self) -> "_Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def remove(self) -> None:
        """Undoes the patch on one layer."""
        tracker = self._tracker
        if not self._active or vars(self._layer).get("_wholebatch") is not tracker:
            return
        if tracker.settings.patches == 1 and tracker.settings.only_patched:
            refuse_in_window([(self._path, self._layer)], "remove the patch")
            release(self._layer)
        tracker.configure(patches=tracker.settings.patches - 1)
        self._active = False


def patch_batchnorm(module: nn.Module) -> list[_Handle]:
    """Stands in for fairscale's: layers record once under any checkpointing, and not under a plain `no_grad`.

    Args:
        module: Any module. Layers on which you have set `disable_patch_batchnorm` are skipped.

    Returns:
        A handle for each layer, whose `remove()` undoes the patch.

    Examples:
        >>> layer = nn.BatchNorm1d(4)
        >>> handles = wb.compat.patch_batchnorm(layer)
        >>> with torch.no_grad():
        ...     y = layer(torch.randn(8, 4))
        >>> int(layer.num_batches_tracked)
        0
    """
    layers = [(path, x) for path, x in batch_norms(module) if not hasattr(x, _OPT_OUT) and SKIPPED not in vars(x)]
    refuse_in_window(layers, "patch")
    refuse_unconvertible(layers, f"or leave it alone by setting {_OPT_OUT} = True on each of {{paths}}")
    return [_Handle(layer, path) for path, layer in layers]
