"""A budget holds through a training loop, where each pass finds the allocator as the ones before have left it."""

import pytest
import torch

import nullgpu
import wholebatch as wb
from nullgpu.measure import MIB, Peaks
from nullgpu.training import Training
from wholebatch._exact.run.reservation import Reservation
from wholebatch._torch import allocator

pytestmark = pytest.mark.null_gpu

SLACK = 1.02


def reserved_by(name, budget, backward, loop, size=224):
    """`loop` has a word for each thing to do: `train:N` and `validate:N` on N images, and `zero_grad`."""
    training = Training(name, 2)
    model, words = training.model, [word.partition(":")[::2] for word in loop.split()]
    batches = {samples: training.make_batch(int(samples), size) for _, samples in words if samples}
    peaks = Peaks(model)
    for verb, samples in words:
        if verb == "zero_grad":
            model.zero_grad()
            continue
        model.train(trains := verb == "train")
        with torch.set_grad_enabled(trains), wb.exact(model, memory=budget):
            loss = training.loss(batch=batches[samples])
            if not trains:
                loss.item()
            elif backward == "inside":
                loss.backward()
        if trains and backward == "after":
            loss.backward()
        del loss
    return peaks.reserved


@pytest.mark.parametrize(
    ("budget", "backward", "loop"),
    [
        (450, "inside", "train:256 zero_grad validate:256 train:256"),
        (450, "inside", "train:256 train:256 validate:256 train:256"),
        (300, "inside", "train:256 zero_grad validate:256 validate:256 train:256"),
        (700, "after", "train:256 validate:128 train:256 validate:128 train:256 zero_grad train:256 validate:128"),
    ],
)
def test_a_budget_holds_around_validation(budget, backward, loop):
    assert reserved_by("mobilenet_v3_large", budget * MIB, backward, loop) / (budget * MIB) <= SLACK


def test_a_tight_budget_leaves_room_for_the_small_tensors_of_a_later_backward():
    assert reserved_by("resnet34", 300 * MIB, "after", "train:128") / (300 * MIB) <= SLACK


@pytest.mark.parametrize("budget", [290, 310, 335])
def test_a_backward_that_no_plan_fits_beside_what_forward_stored_starts_afresh(budget):
    assert reserved_by("resnet50", budget * MIB, "after", "train:128 zero_grad " * 3) / (budget * MIB) <= SLACK


def test_later_steps_do_not_search_for_that_plan_again():
    training = Training("resnet50", 128)
    for _ in range(4):
        with nullgpu.counting() as counts:
            with wb.exact(training.model, memory=310 * MIB):
                loss = training.loss()
            loss.backward()
        training.model.zero_grad()
    assert (counts["mallocs"], counts["frees"]) == (0, 0)


def test_a_small_plan_that_misses_by_far_is_not_the_last_to_be_tried():
    """A plan of a third of this budget would reserve 1.6 of it, for workspaces and for small micro-batches."""
    assert reserved_by("mobilenet_v3_large", 168 * MIB, "inside", "train:96", size=256) / (168 * MIB) <= SLACK


def test_a_budget_that_every_plan_would_pass_is_refused(monkeypatch):
    def misses(reservation, *_):
        reservation.excess = 30 * MIB
        return False

    monkeypatch.setattr(Reservation, "_reserve", misses)
    with pytest.raises(wb.WholebatchError, match="300 MiB cannot be met"):
        reserved_by("resnet18", 300 * MIB, "inside", "train:64")


def test_validation_is_left_no_room_for_a_second_set_of_gradients():
    """They are over a quarter of this budget, and stay until the next step begins."""
    loop = "train:128 validate:128 zero_grad train:128"
    assert reserved_by("resnet34", 300 * MIB, "after", loop) / (300 * MIB) <= SLACK


def test_other_segments_of_the_same_total_are_another_state():
    """A program that has run from a state is not played through again, and 48 MiB fit in only one of these."""

    def state_with(*segments):
        torch.cuda.empty_cache()
        held = [torch.empty(mib * MIB, dtype=torch.uint8, device="cuda") for mib in segments]
        device = held[0].device
        del held
        return allocator.state(device)

    assert state_with(64) != state_with(32, 32)
