"""fairscale's and torchgpipe's deferred BatchNorm. Format 1 pickles name this module, so it cannot move."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch._batchnorm.convert import Model, adopt, refuse_unconvertible
from wholebatch._batchnorm.layer import Layer, running_of
from wholebatch._batchnorm.models import SKIPPED, batch_norms, is_batch_norm, refuse_in_window
from wholebatch._batchnorm.tracker import commit
from wholebatch._errors import require_positive
from wholebatch._kernels.moments import merge_layers
from wholebatch._torch.internals import replace_child

_WAY_OUT = "or leave it alone by first calling wholebatch.convert(model, skip={paths})"


class _Deferring(Layer):
    """Shows pending moments as the raw sums that the originals kept, and loads checkpoints that hold those."""

    def _pending(self) -> Tensor:
        assert self.running_mean is not None
        return merge_layers([self._wholebatch.pending.pieces()], [len(self.running_mean)], self.running_mean.device)

    def _shown(self, values: Tensor) -> Tensor:
        assert self.running_mean is not None
        return values.to(torch.promote_types(self.running_mean.dtype, torch.float32))

    @property
    def sum(self) -> Tensor:
        """Per channel, the sum of the pending elements."""
        count, mean, _ = self._pending()
        return self._shown(count * mean)

    @property
    def sum_squares(self) -> Tensor:
        """Per channel, the sum of their squares."""
        count, mean, variance = self._pending()
        return self._shown((count - 1) * variance + count * mean.square())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for key in ("sum", "sum_squares", "counter"):
            state_dict.pop(prefix + key, None)  # load_state_dict works on a copy
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class DeferredBatchNorm(_Deferring):
    """Stands in for fairscale's, torchgpipe's and `torch.distributed.pipeline`'s: one update every `chunks` forwards.

    It takes input of any rank from 2 up. A checkpoint's recomputation does not count, and an open accumulation window
    takes over from the count. `tracked`, `counter`, `sum` and `sum_squares` can be read.

    Args:
        num_features: The channels.
        eps: As in `nn.BatchNorm2d`.
        momentum: As in `nn.BatchNorm2d`.
        affine: As in `nn.BatchNorm2d`.
        chunks: Forwards per update.

    Examples:
        >>> layer = wb.compat.DeferredBatchNorm(4, chunks=2)
        >>> outputs = [layer(x) for x in torch.randn(16, 4).split(4)]
        >>> int(layer.num_batches_tracked)
        2
    """

    __module__ = "wholebatch.compat"

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float | None = 0.1, affine: bool = True, chunks: int = 1
    ) -> None:
        super().__init__(num_features, eps, momentum, affine)
        self.chunks = chunks

    def _check_input_dim(self, input: Tensor) -> None:
        """Any rank that has a channel axis will do."""

    @property
    def chunks(self) -> int:
        """Forwards per update."""
        return self._wholebatch.settings.chunks or 0

    @chunks.setter
    def chunks(self, chunks: int) -> None:
        require_positive(chunks, "chunks")
        self._wholebatch.configure(chunks=chunks)

    @property
    def tracked(self) -> int:
        """Forwards pending."""
        return self._wholebatch.pending.forwards()

    @property
    def counter(self) -> int:
        """Elements pending, per channel."""
        return int(self._pending()[0, 0])

    @classmethod
    def convert_deferred_batch_norm(cls, module: Model, chunks: int = 1) -> Model:
        """Makes every tracked BatchNorm under `module` a `DeferredBatchNorm`, in place.

        Args:
            module: Any module. A `DeferredBatchNorm` with other `chunks` is replaced by one that shares its tensors.
            chunks: Forwards per update.

        Returns:
            The converted module.

        Examples:
            >>> wb.compat.DeferredBatchNorm.convert_deferred_batch_norm(nn.BatchNorm2d(4), chunks=3).chunks
            3
        """
        require_positive(chunks, "chunks")
        layers = [(path, layer) for path, layer in batch_norms(module) if _defers(layer)]
        refuse_in_window(layers, "convert")
        refuse_unconvertible(layers, _WAY_OUT)
        for path, layer in layers:
            if not isinstance(layer, DeferredBatchNorm):
                _defer(layer, path, DeferredBatchNorm, chunks)
            elif layer.chunks != chunks:
                twin = _twin(layer)
                twin.chunks = chunks
                for parent in list(module.modules()):
                    replace_child(parent, layer, twin)
                module = twin if module is layer else module
        return module


class _UntilBackward(_Deferring):
    @property
    def counter(self) -> Tensor:
        """Elements pending, per channel."""
        return self._pending()[0, 0].long()

    def _wholebatch_normalised(self, y: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            if not y.requires_grad:  # nothing up to here trains, but the layer must still hear of the backward pass
                y = y + y.new_zeros(()).requires_grad_()
            y.register_hook(self._on_backward)
        return y

    def _on_backward(self, _: Tensor) -> None:
        tracker, running = self._wholebatch, running_of(self)
        if tracker.pending.forwards() and not tracker.pending.in_window() and running is not None:
            commit([(tracker, running)])


def patch_deferred_batch_norm(module: nn.Module) -> None:
    """Stands in for early torchgpipe's: a layer pools its forwards until a backward pass reaches it, and then updates.

    So its output requires a gradient even if nothing before it trains. `counter`, `sum` and `sum_squares` can be read.
    It causes graph breaks under `torch.compile`.

    Args:
        module: One module, as `model.apply` passes it. Anything but a tracked BatchNorm is left alone.

    Examples:
        >>> layer = nn.BatchNorm1d(4).apply(wb.compat.patch_deferred_batch_norm)
        >>> sum(layer(x).sum() for x in torch.randn(16, 4).split(4)).backward()
        >>> int(layer.num_batches_tracked)
        1
    """
    if is_batch_norm(module) and _defers(module) and not isinstance(module, DeferredBatchNorm):
        refuse_in_window([("", module)], "patch")
        refuse_unconvertible(
            [("", module)], "or leave it alone by first calling wholebatch.convert(layer, skip={paths})"
        )
        _defer(module, None, _UntilBackward, None)


def _defers(layer: Any) -> bool:
    return bool(layer.track_running_stats) and SKIPPED not in vars(layer)


def _defer(layer: nn.Module, path: str | None, mixin: type, chunks: int | None) -> None:
    adopt(layer, path, mixin).configure(chunks=chunks, only_patched=False)


def _twin(layer: DeferredBatchNorm) -> Any:
    """A new layer with the same parameter and buffer objects, and nothing pending."""
    twin = copy.copy(layer)
    vars(twin).update({key: copy.copy(value) for key, value in vars(twin).items() if isinstance(value, dict | set)})
    twin._wholebatch = copy.deepcopy(layer._wholebatch)
    return twin
