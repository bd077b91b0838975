"""Makes the planner choose at random, so that tiny steps meet plans that only large ones would be given."""

import contextlib
import random
from unittest import mock

from wholebatch._exact import allowance
from wholebatch._exact.plan import budgeted, timeline
from wholebatch._exact.plan.outline import Shortfall
from wholebatch._exact.run import room


@contextlib.contextmanager
def squeezed(seed):
    """Under a budget that anything fits in, each plan gets a room between its floor and all that it could use."""
    chance = random.Random(seed)

    def tight(outline, real, options, *_):
        most = budgeted.plan.__wrapped__(outline, real, room.limits_of(options, 2**60)).needs
        floor = budgeted.plan.__wrapped__(outline, real, room.limits_of(options, -1))
        assert isinstance(floor, Shortfall)
        size = floor.least + int(max(most - floor.least, 0) * chance.random() ** 2)
        plan = budgeted.plan.__wrapped__(outline, real, room.limits_of(options, size))
        assert plan.needs <= size
        return plan

    def usable(options, in_forward):
        """Sometimes nothing, so that what is stored gives way to what runs whole."""
        return chance.choice([0, 0, 2000, 2**40])

    with (
        mock.patch.object(room, "_remembered", tight),
        mock.patch.object(room, "usable", usable),
        mock.patch.object(allowance.Allowance, "holds", return_value=False),
        mock.patch.object(budgeted, "_SPILL_BEYOND", 1.0),
        mock.patch.dict(timeline._SPILL, disk=1e10, host=1e12),
    ):
        yield
