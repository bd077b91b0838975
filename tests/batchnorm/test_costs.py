"""Costs, pinned by counting. On a GPU each operator is a launch, and each read is a wait."""

import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from support.launches import launches, never_waiting
from support.oracle import READS, network, operators, step
from support.pool import on_ranks


@pytest.fixture(autouse=True)
def _portable():
    wb.set_backend("portable")


def test_a_forward_in_a_window_makes_no_extra_pass():
    layer, x = wb.BatchNorm2d(4), torch.randn(2, 4, 3, 3)
    with wb.accumulate(layer):
        found = operators(lambda: layer(x))
    assert found == {"new_zeros": 1, "fill_": 1, "batch_norm": 1}


def test_a_layer_that_updates_takes_12_launches():
    layer, x = wb.BatchNorm2d(4), torch.randn(2, 4, 3, 3, requires_grad=True)
    found = launches(lambda: torch.autograd.grad(layer(x), (x, *layer.parameters()), x.detach()))
    assert found["batch_norm"] == found["native_batch_norm_backward"] == 1
    assert found.total() <= 12


@on_ranks(2)
def test_a_synchronised_layer_takes_40(rank):
    wb.set_backend("portable")
    layer, x = wb.BatchNorm2d(4, sync="full"), torch.randn(2, 4, 3, 3, requires_grad=True)
    found = launches(lambda: torch.autograd.grad(layer(x), (x, *layer.parameters()), x.detach()))
    assert found["collective"] == 2
    assert found.total() <= 40
    assert not READS & found.keys()


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_commit_does_not_grow_with_depth(momentum):
    def cost(depth):
        model = wb.convert(nn.Sequential(*(nn.BatchNorm1d(4, momentum=momentum) for _ in range(depth))))
        with wb.accumulate(model) as window:
            model(torch.randn(3, 4)), model[::2](torch.randn(3, 4))
            return operators(window.commit)

    assert cost(3) == cost(30)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_training_step_reads_nothing_back(momentum):
    model, x = wb.convert(network(momentum=momentum)), torch.randn(3, 3, 2, 2)

    def train():
        step(model, x)
        with wb.accumulate(model):
            for _ in range(40):
                step(model, x)

    assert not READS & operators(train).keys()
    assert bool(READS & operators(lambda: network(momentum=momentum)(x)).keys()) == (momentum is None)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_the_bookkeeping_runs_on_a_device_that_holds_no_values(momentum):
    model = wb.convert(network(momentum=momentum))
    with wb.accumulate(model) as window:
        model(torch.randn(3, 3, 2, 2))
        model.to("meta")  # any read, or any tensor left on the CPU, now raises
        window.commit()
        tracker = model[1]._wholebatch
        for _ in range(40):
            assert not tracker.add(torch.empty(3, 4, device="meta"))
        assert 0 < len(tracker.pending.pieces()) < 32


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_gpu_is_never_waited_for():
    model, x = wb.convert(network(momentum=None)).cuda(), torch.randn(3, 3, 2, 2).cuda()
    with never_waiting():
        step(model, x)
        with wb.accumulate(model):
            step(model, x), step(model, x)
    assert model[1].num_batches_tracked == 2


def live_objects():
    gc.collect()
    return len(gc.get_objects())


@pytest.mark.parametrize(("steps", "microbatches"), [(10_000, 1), (1, 20_000)])
def test_memory_stays_flat(steps, microbatches):
    wb.set_backend("native")
    layer, x, counts = wb.BatchNorm1d(4), torch.randn(3, 4, requires_grad=True), []
    for index in range(steps):
        with wb.accumulate(layer):
            for piece in range(microbatches):
                layer(x).sum().backward()
                if index * microbatches + piece in (100, steps * microbatches - 1):
                    counts.append(live_objects())  # tensors are among them
    assert counts[1] <= counts[0] + 50
    assert layer.num_batches_tracked == steps


def test_exact_and_masks_keep_nothing_from_step_to_step():
    model, x, counts = wb.convert(network()), torch.randn(3, 3, 2, 2), []
    exact = wb.Exact(model, 2)
    for _ in range(3):
        for _ in range(100):
            step(exact, x)
            with wb.masked(model, torch.ones(3, 2, 2, dtype=torch.bool)):
                step(lambda x: checkpoint(model, x, use_reentrant=False), x)
        counts.append(live_objects())
    assert counts[2] <= counts[1] + 50


def test_exact_frees_each_piece_without_the_garbage_collector():
    exact, x = wb.Exact(network(), 2), torch.randn(8, 3, 2, 2)
    step(exact, x)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        step(exact, x)
        gc.collect()
        assert not [
            item for item in gc.garbage if isinstance(item, torch.Tensor) and item.dim() == 4 and len(item) == 2
        ]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
