"""Silences the hooks of fairscale's `checkpoint_wrapper`, which turn tracking off in the only pass that records."""

from collections.abc import Callable
from typing import Any

from torch import nn

from wholebatch._torch.internals import forward_hook_tables


class _Muted:
    """Holds the hook's place, so that `revert` can put it back."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self.hook = hook

    def __call__(self, *_: Any) -> None:
        return None


def mute(hook: Any) -> Any:
    home, title = str(getattr(hook, "__module__", "")), getattr(hook, "__qualname__", "")
    return _Muted(hook) if home.startswith("fairscale.") and title.startswith("patch_batchnorm.") else hook


def is_patched(layer: nn.Module) -> bool:
    return any(mute(hook) is not hook for hook in forward_hook_tables(layer)[0].values())


def unmute(hook: Any) -> Any:
    return hook.hook if isinstance(hook, _Muted) else hook
