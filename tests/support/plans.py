"""Makes the planner choose at random, so that tiny steps meet plans that only large ones would be given."""

import contextlib
import random
from unittest import mock

from wholebatch._exact.plan import allowance, budgeted, timeline
from wholebatch._exact.plan.plans import Shortfall
from wholebatch._exact.run import ahead, planning, room


@contextlib.contextmanager
def squeezed(seed, steady=False):
    """Under a budget that anything fits in, each plan gets a room between its floor and all that it could use.

    If it is `steady`, a graph gets the same plan each time, as it does under a real budget.
    """
    chance, plans, rooms = random.Random(seed), {}, [0, 0, 2000, 2**40]

    def tight(planner, graph, real, *_):
        if steady and (graph, real) in plans:
            return plans[graph, real]
        most = budgeted.plan.__wrapped__(graph, real, planner._limits(2**60)).needs
        floor = budgeted.plan.__wrapped__(graph, real, planner._limits(-1))
        assert isinstance(floor, Shortfall)
        size = floor.least + int(max(most - floor.least, 0) * chance.random() ** 2)
        plan = plans[graph, real] = budgeted.plan.__wrapped__(graph, real, planner._limits(size))
        assert plan.needs <= size
        return plan

    def usable(ledger, in_forward):
        """Sometimes nothing, so that what is stored gives way to what runs whole."""
        return rooms[seed % 4] if steady else chance.choice(rooms)

    with (
        mock.patch.object(planning.Planner, "_remembered", tight),
        mock.patch.multiple(ahead, DEVICES={"cpu", "cuda"}, FEWEST=0, _AT_ONCE=(1 + seed % 5, 8)),
        mock.patch.object(room, "usable", usable),
        mock.patch.object(allowance.Allowance, "holds", return_value=False),
        mock.patch.object(budgeted, "_OFFLOAD_BEYOND", 1.0),
        mock.patch.dict(timeline._BUS, disk=1e10, host=1e12),
    ):
        yield
