"""How many bytes a step may take, given its budget, and what earlier steps have taught."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

import torch

from wholebatch._errors import WholebatchError
from wholebatch._exact.plan.budget import Budget, free_bytes, size_text
from wholebatch._torch import allocator

# Of the budget, for what is not counted: Python's objects, rounding, and on a GPU the gaps between cached blocks.
_MARGIN = {True: 0.03, False: 0.06}
# Under `cudaMallocAsync`, whose gaps cannot be seen or planned for. Its pool has taken 2.3 times what a step held.
_POOL_MARGIN = 0.6
# On a CPU, at least this: the kernels that oneDNN compiles on a first step are resident too. But never over a tenth.
_COMPILED, _MOST_MARGIN = 8 * 2**20, 0.1
# Of what is free, under "auto". At its defaults, glibc keeps freed blocks of up to 32 MiB.
_UNTOUCHED = {True: 0.25, False: 0.1}
# On the least budget that an error names, since backward may have only been forecast. With offloading, as on any
# accelerator, the least is one sweep's working set, which the forecast guesses less well.
_HEADROOM = {True: 1.08, False: 1.2}
_KNOWN = 1.03  # the same once all the step has been recorded and, on a GPU, played through the allocator
_CACHED = 1.2  # what CUDA's allocator reserves for an unsplit step, over what that holds. ResNet-50's is 1.15
_STEADY = 0.01  # of the budget, left unplanned so that a plan still serves when a step has a few more boxes
_AFTER_RUNNING_OUT = 0.7
_MOST_LAST_STEPS = 64
DRAWN_WHOLE = 1 / 8  # of the budget, for random numbers


class OverBudget(WholebatchError):
    """Only so that the step can be undone on the way out."""


class NoRoomToOffload(OverBudget):
    def __init__(self, nbytes: int, place: str, free: int) -> None:
        super().__init__(
            f"this step needs {size_text(nbytes, up=True)} in {place} for the activations that wait off the device, "
            f"and {size_text(free)} is free. Pass a directory with that much room as spill=, or a larger memory=."
        )
        self.free, self._given = free, (nbytes, place, free)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self._given


def in_the_drivers_pool(limit: int) -> OverBudget:
    return OverBudget(
        f"a budget of {size_text(limit)} cannot be kept under backend:cudaMallocAsync. This step would have to be "
        "split, and the driver's pool then grows by more than can be foreseen. Take that setting out of "
        'PYTORCH_ALLOC_CONF or PYTORCH_CUDA_ALLOC_CONF, or pass memory="auto".'
    )


class LastStep(NamedTuple):
    """From the last step that began alike."""

    unsplit: int = 0
    reserve: int = 0  # whole tensors took this much, and stored values had to go for them


class Allowance:
    def __init__(self) -> None:
        self.budget: Budget | None = None
        self._on_cpu, self._free, self._ceiling = True, 0, math.inf
        self._device, self._gradients = torch.device("cpu"), 0
        self._last_steps: dict[Hashable, LastStep] = {}
        self._largest: dict[Budget | None, int] = {}  # the most that a training step has been allowed
        self.begin(self._device, 0)

    def begin(self, device: torch.device, gradients: int) -> None:
        self._device, self._gradients, self._on_cpu = device, gradients, device.type == "cpu"
        self._measured, self._has_a_pool = False, allocator.is_the_drivers(device)
        self.opening: Hashable = None
        self.last_step = LastStep()
        self.crowded = False  # stored values have gone to make room for whole ones
        self.owed: tuple[int, str] = 0, ""  # the most that was taken before the budget was known, and for what

    def as_on_a_gpu(self) -> None:
        """For a step that is only planned."""
        self._on_cpu = False

    def recall(self, opening: Hashable) -> bool:
        """Returns whether this is the step's first layer, and earlier steps all began otherwise."""
        if self.opening is not None:
            return False
        self.opening, self.last_step = opening, self._last_steps.get(opening, LastStep())
        return bool(self._last_steps) and opening not in self._last_steps

    def learn(self, unsplit: int, real: int, *, trained: bool) -> None:
        reserve = max(self.last_step.reserve, real * 9 // 8 if self.crowded else 0)
        self._last_steps.pop(self.opening, None)
        self._last_steps[self.opening] = LastStep(unsplit, reserve)
        if len(self._last_steps) > _MOST_LAST_STEPS:
            del self._last_steps[next(iter(self._last_steps))]
        if trained and self.budget is not None and self.budget.share:
            self._largest[self.budget] = max(self._largest.get(self.budget, 0), self.limit(unsplit))

    @property
    def customary(self) -> int:
        """The most that a training step has been allowed under this share."""
        return self._less_margin(self._largest.get(self.budget, 0))

    def forget_free(self) -> None:
        self._measured = False

    def _measure(self) -> None:
        """The figure stays as it was while that is safe and not too mean, so that plans stay too."""
        free, spare = free_bytes(self._device) - self._gradients, _UNTOUCHED[self._on_cpu]
        if not free * (1 - 2 * spare) <= self._free <= free * (1 - spare / 2):
            self._free = max(int(free * (1 - spare)), 1)
        self._measured = True

    def limit(self, unsplit: int) -> int:
        """The budget in bytes, for a step that would take `unsplit`."""
        budget = self.budget or Budget()
        if budget.is_auto and not self._measured:
            self._measure()
        return int(min(self._free, self._ceiling) if budget.is_auto else budget.nbytes or budget.share * unsplit)

    @property
    def is_pooled(self) -> bool:
        """Whether a set budget is to be kept in the driver's pool. Under "auto" the pool gives way by itself."""
        return self._has_a_pool and self.budget is not None and self.budget.is_a_bound

    def _margin(self, nbytes: float) -> float:
        if self.is_pooled:
            return _POOL_MARGIN
        return max(_MARGIN[self._on_cpu], min(_COMPILED / max(nbytes, 1), _MOST_MARGIN) * self._on_cpu)

    def _less_margin(self, nbytes: int) -> int:
        return int(nbytes * (1 - self._margin(nbytes)))

    def usable(self, unsplit: int) -> int:
        return self._less_margin(self.limit(unsplit))

    def steady(self, unsplit: int) -> int:
        return int(self.limit(unsplit) * _STEADY)

    def enough_for(self, least: int, *, draws: int, is_known: bool = False) -> int:
        """The budget to name, for a step that needs that many usable bytes, and whose first draw is of `draws`."""
        least = math.ceil(least * (_KNOWN if is_known else _HEADROOM[self._on_cpu]))
        share = 1 - self._margin(least) - _STEADY
        return math.ceil(least / (share - DRAWN_WHOLE * (0 < draws <= DRAWN_WHOLE * least / share)))

    def holds(self, unsplit: int) -> bool:
        """Whether such a step fits unsplit."""
        return self.budget is not None and (self.budget.share == 1 or self.reserved(unsplit) <= self.usable(unsplit))

    def reserved(self, unsplit: int) -> int:
        return int(unsplit * (_CACHED if allocator.is_caching(self._device) else 1))

    def ran_out(self, peak: int) -> None:
        self._ceiling = min(self._ceiling, self._free, peak) * _AFTER_RUNNING_OUT

    def may_exceed(self, least: int, *, trains: bool) -> bool:
        """A share is chosen for the training step. Validation, or an epoch's short last batch, must not end the run."""
        return bool(self.budget and self.budget.share and (not trains or least <= self.customary))

    def refusal(
        self, least: int, cause: str, unsplit: int, *, partial: bool, forecast: bool, offloads: bool
    ) -> OverBudget:
        budget, limit = self.budget or Budget(), size_text(self.limit(unsplit))
        size, share = size_text(least, up=True), math.ceil(1000 * least / max(unsplit, 1)) / 1000
        if budget.is_auto:
            start = f"only {limit} is free for this step on {self._device}"
            remedies = ["Free some memory", "use a smaller batch"]
        else:
            given = f"{budget.share:g} of the unsplit step's memory, {limit}," if budget.share else limit
            start = f"a budget of {given} cannot be met"
            remedies = [f'Pass memory="{size.replace(" ", "")}"', *[f"memory={min(share, 1.0)}"] * (budget.share > 0)]
        rest = " That is for the step up to here, where values are needed: the rest may need more." * partial
        rest = rest or " Backward has yet to come, so its part of that is a forecast." * forecast
        hint = "" if offloads else " A spill directory may lower it."
        need = f"The least that would do is {size}, which is set by {cause}.{rest}"
        return OverBudget(f"{start}. {need} {', or '.join(remedies)}.{hint}")
