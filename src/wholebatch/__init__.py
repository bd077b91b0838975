"""BatchNorm that stays correct when the batch is split, spread over ranks or replayed."""

from wholebatch import compat
from wholebatch._base.errors import WholebatchError
from wholebatch._base.kernels import get_backend, set_backend
from wholebatch._core.layer import BatchNorm1d, BatchNorm2d, BatchNorm3d
from wholebatch._exact.module import Exact
from wholebatch._features.audit import audit
from wholebatch._features.convert import convert, revert
from wholebatch._features.mask import masked
from wholebatch._features.pause import paused
from wholebatch._features.recalibrate import recalibrate
from wholebatch._features.window import accumulate

__version__ = "0.1.0"

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Exact",
    "WholebatchError",
    "accumulate",
    "audit",
    "compat",
    "convert",
    "get_backend",
    "masked",
    "paused",
    "recalibrate",
    "revert",
    "set_backend",
]
