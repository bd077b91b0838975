"""A callback for transformers' `Trainer`."""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from transformers import Trainer, TrainerCallback

from wholebatch._batchnorm.window import Window
from wholebatch._torch.internals import callers
from wholebatch.integrations._steps import StepWindows

__all__ = ["WholeBatchCallback"]


class WholeBatchCallback(StepWindows, TrainerCallback):
    """Converts the model, and updates its running statistics once per optimizer step.

    Args:
        sync: As for `convert`.
        group: As for `convert`.
        skip: As for `convert`. Paths start from the model.

    Examples:
        >>> from wholebatch.integrations.transformers import WholeBatchCallback
        >>> callbacks = [WholeBatchCallback(sync="running")]  # for `Trainer`
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._convert(kwargs["model"])

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._open(Window(kwargs["model"], abandoned=_has_ended()))

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close(commit=True)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close(commit=False)  # what is pending belongs to a step that was never taken


def _has_ended() -> Callable[[], bool] | None:
    """A test for the end of the running `Trainer.train`. No callback hears of an exception, or of Ctrl-C."""
    training = next(
        (f for f in callers() if f.f_code.co_name == "train" and isinstance(f.f_locals.get("self"), Trainer)), None
    )
    thread = threading.get_ident()

    def ended() -> bool:
        frame: FrameType | None = sys._current_frames().get(thread)
        while frame is not None and frame is not training:
            frame = frame.f_back
        return frame is None

    return None if training is None else ended
