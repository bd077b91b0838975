"""Spilling to the host beside the computation. In every emulated test, conftest.py fails on a missing wait."""

from unittest import mock

import pytest
import torch

import wholebatch as wb
from support import emulator
from support.emulator import streams
from support.networks import Residual, images
from support.oracle import step
from wholebatch._exact.run.ledger import ledger_of
from wholebatch._exact.run.offload import host, lanes

pytestmark = [pytest.mark.cuda, pytest.mark.emulated]


@pytest.fixture
def exact():
    return wb.Exact(Residual().cuda(), 4)


def pinned(exact):
    return sum(arena.nbytes for arena in ledger_of(exact).arenas.values())


def test_every_copy_is_on_a_side_stream_and_the_host_never_waits(exact):
    x, copy, moved = images("cuda", 8), lanes.Lane.copy, []

    def noted(lane, target, source, *after, **options):
        assert lane.stream not in (None, streams.default)
        moved.append(source.nbytes)
        return copy(lane, target, source, *after, **options)

    with mock.patch.object(lanes.Lane, "copy", noted), emulator.metered() as meter:
        step(exact, x)
    assert meter.waits == 0
    assert sum(moved) == wb.explain(exact).spilled_bytes > 0.99 * (meter.to_host + meter.to_device) > 0


def test_a_copy_back_starts_before_the_kernels_that_come_before_its_use(exact):
    x, started, leads = images("cuda", 8), {}, []
    copy_to, wait = host._OnHost.copy_to, host._Read.wait

    def start(*args):
        started[read := copy_to(*args)] = streams.default.clock[streams.default]
        return read

    def use(read):
        leads.append(streams.default.clock[streams.default] - started.pop(read))
        wait(read)

    with mock.patch.object(host._OnHost, "copy_to", start), mock.patch.object(host._Read, "wait", use):
        step(exact, x)
    assert sum(lead >= 3 for lead in leads) > 0.9 * len(leads) > 0


def test_one_arena_serves_every_step_and_can_be_released(exact):
    x = images("cuda", 8)
    y = exact(x)
    waiting = wb.explain(exact).spilled_bytes
    wb.empty_cache()  # in mid-step, it must keep what backward needs
    y.sum().backward()
    step(exact, x)
    assert 0 < pinned(exact) <= waiting
    with mock.patch.object(host.Arena, "_grow", side_effect=AssertionError):
        step(exact, x)
    wb.empty_cache()
    assert pinned(exact) == 0


def _after(keep):
    copy = lanes.Lane.copy
    return lambda lane, target, source, *after, **options: copy(lane, target, source, *keep(after), **options)


@pytest.mark.parametrize(
    ("owner", "name", "broken", "words"),
    [
        (host._Read, "wait", lambda _: None, "does not wait for copy_"),
        (host._OnHost, "wait", lambda _: None, "the reuse of freed memory does not wait"),
        (lanes.Lane, "copy", _after(lambda events: events if len(events) == 2 else ()), "copy_ does not wait for"),
        (lanes.Lane, "copy", _after(lambda events: events[:1]), "for the last user of its memory"),
    ],
    ids=["before using a copy", "before freeing its source", "before copying out", "before overwriting a target"],
)
def test_the_emulator_catches_a_wait_that_is_removed(exact, owner, name, broken, words):
    with mock.patch.object(owner, name, broken):
        step(exact, images("cuda", 8))
    faults, streams.faults[:] = set(streams.faults), []
    torch.cuda.synchronize()
    assert any(words in fault for fault in faults), faults


@pytest.mark.parametrize("settings", [{"microbatch": 4}, {"microbatch": 4, "memory": "1GiB"}], ids=str)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("read_in_block", [False, True])
def test_work_asked_for_on_the_users_stream_is_ready_there(settings, training, read_in_block):
    model, x, side = Residual().cuda().train(training), images("cuda", 8), torch.cuda.Stream()
    torch.cuda.synchronize()
    with wb.exact(model, **settings), torch.no_grad():
        with torch.cuda.stream(side):
            y = model(x * 2)
        if read_in_block:
            streams.default.wait_stream(side)
            y.cpu()
    with torch.cuda.stream(side):
        y.cos(), model.stem[1].running_mean.cos()
    del y
    assert not streams.faults
    torch.cuda.synchronize()
