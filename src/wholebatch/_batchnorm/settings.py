"""What a converted layer was asked to do. Copies and pickles keep this, and nothing else of its tracker."""

from __future__ import annotations

from dataclasses import dataclass

import torch.distributed as dist

from wholebatch._distributed import ranks


@dataclass(frozen=True)
class Settings:
    path: str | None = None
    sync: str = "off"
    group: ranks.Group | str = None
    chunks: int | None = 1  # forwards per update outside a window; None leaves it to someone else
    patches: int = 0  # while positive, a plain no_grad forward records nothing
    only_patched: bool = False  # converted by those patches alone, so removing them reverts the layer

    def peers(self, sync: str) -> dist.ProcessGroup | None:
        """The group to talk to, if the layer is set to `sync` and other ranks share its group."""
        return ranks.resolve(self.group, self.path) if self.sync == sync else None
