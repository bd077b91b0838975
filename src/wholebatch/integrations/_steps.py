"""What the callbacks share: one window for each optimizer step, and a block for each batch."""

from collections.abc import Iterable

from torch import nn

from wholebatch._batchnorm.convert import convert
from wholebatch._batchnorm.layer import check_options
from wholebatch._batchnorm.window import Window
from wholebatch._distributed.ranks import Group
from wholebatch._exact.block import Directory, options_for
from wholebatch._exact.plan.budget import Memory


class StepWindows:
    def __init__(
        self,
        *,
        memory: Memory = None,
        spill: Directory = None,
        sync: str | None = None,
        group: Group = None,
        skip: Iterable[str] = (),
    ) -> None:
        check_options(sync, group)
        self._budget = None if memory is None and spill is None else options_for(nn.Module(), None, memory, spill)
        self._sync, self._group, self._skip = sync, group, skip if isinstance(skip, str) else tuple(skip)
        self._window: Window | None = None
        self._is_converted = False

    def _begin(self, model: nn.Module) -> None:
        """A budget alone leaves the model as it is, unless that synchronises its BatchNorm."""
        self._close(commit=False)
        self._is_converted = False
        synchronises = self._sync or self._group or any(isinstance(x, nn.SyncBatchNorm) for x in model.modules())
        if self._budget is None or synchronises:
            self._convert(model)

    def _convert(self, model: nn.Module) -> None:
        if not self._is_converted:
            convert(model, sync=self._sync, group=self._group, skip=self._skip)
        self._is_converted = True

    def _pools(self, accumulates: bool) -> bool:
        """Under a budget a forward is a whole batch, unless the trainer accumulates. It then updates as stock's
        does."""
        return accumulates or self._budget is None

    def _open(self, window: Window) -> None:
        if self._window is None:
            self._window = window.open()

    def _close(self, *, commit: bool) -> None:
        window, self._window = self._window, None
        if window is not None:
            window.close(commit=commit)
