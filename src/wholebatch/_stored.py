"""The private names that pickles hold. They are reached through this module alone, so that the others may move."""

import sys

from wholebatch._batchnorm.classes import blank
from wholebatch._batchnorm.functional import watched
from wholebatch._batchnorm.models import TemporaryHook
from wholebatch._batchnorm.tracker import Tracker
from wholebatch.compat._deferred import _UntilBackward

for _item in (Tracker, blank, watched, TemporaryHook, _UntilBackward):
    _item.__module__ = __name__

# Where format 1 looks for them. It also names compat._deferred.
for _old in ("_core", "_core.tracker", "_core.classes", "_features", "_features.models"):
    sys.modules[f"wholebatch.{_old}"] = sys.modules[__name__]
