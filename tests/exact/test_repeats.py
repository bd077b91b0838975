"""Steps that repeat, and so are found by the cursor and launched early, and then do something else."""

import collections
import functools
import gc
import itertools
import random
import sys
import tracemalloc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb
from exact.test_programs import LINES, SEEDS, Program
from support.networks import Chain, images
from support.plans import squeezed
from support.twins import FORMS, Small, agree, data
from wholebatch._exact.graph.cache import graphs
from wholebatch._exact.record import cursor
from wholebatch._exact.run import ahead

TURNS = {
    "an axis": lambda h, other: h.unflatten(1, (2, 2)).softmax(1 + other).flatten(1),
    "a number's type": lambda h, other: h * ((h > 0).long() + (1.5 if other else 1)),
    "a number that is zero": lambda h, other: F.leaky_relu(h, 0.0 if other else 0.5),
    "a tensor for a number": lambda h, other: h * (h if other else 2),
    "which value feeds it": lambda h, other: torch.sub(*(h.sin(), h.cos())[:: 1 - 2 * other]),
    "a view's offset": lambda h, other: h[:, 2 * other :][:, :2].sin().repeat(1, 2),
    "a real tensor": lambda h, other: h + (data() if other else h.sin()),
    "a lazy negative": lambda h, other: h + (h * 1j).conj().imag.clone() if other else h + (h * 1j).imag.clone(),
    "a result that is unused": lambda h, other: [h.sin(), h.cos()][0] + (0 if other else h.tanh()),
    "a read": lambda h, other: h * (h.sum().item() if other else 2.0),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("turn", TURNS)
def test_a_step_that_differs_in_one_thing(turn, form):
    def loop(model, call):
        for model.other in (False, False, False, True, True, True, False):
            call(data()).sin().sum().backward()

    with squeezed(0, steady=True):
        agree(functools.partial(form, memory="1TiB"), Small(lambda s, h: s.z(TURNS[turn](h, s.other))), loop)


def _frozen(h, other):
    with torch.set_grad_enabled(not other):
        gate = h.sin()
    return h * gate


LAYER_TURNS = TURNS | {
    "a number": lambda h, other: h * (0.5 if other else 1.5),
    "a zero's sign": lambda h, other: h + (h.detach().abs() * (-0.0 if other else 0.0)).reciprocal().sign(),
    "a gradient": _frozen,
    "a write": lambda h, other: h.sin().mul_(2) if other else h.sin().mul(2),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("turn", LAYER_TURNS)
def test_a_layer_that_differs_in_one_thing(turn, form, monkeypatch):
    """Later layers take the shortcuts of earlier ones, in a step that has never come before."""

    def layers(small, h):
        for other in (False, False, False, False, True, True, True, False, True):
            h = LAYER_TURNS[turn](h.tanh(), other)
        return small.z(h)

    monkeypatch.setattr(cursor, "_tree", cursor._Tree())
    agree(
        functools.partial(form, memory="1TiB"), Small(layers), lambda model, call: call(data()).sin().sum().backward()
    )


@pytest.mark.parametrize("form", FORMS)
def test_a_step_whose_loss_changes(form):
    def loop(model, call):
        for losses in [(0,)] * 3 + [(0, 1)] * 3 + [(1,), (0,)]:
            results = call(data())
            sum(results[i].sin().sum() for i in losses).backward()

    with squeezed(3, steady=True):
        agree(functools.partial(form, memory="1TiB"), Small(lambda s, h: (s.z(h), h.tanh().sum(0))), loop)


def test_known_shapes_are_neither_planned_nor_lowered_again_and_host_memory_is_flat(monkeypatch):
    class Ragged(Chain):
        def forward(self, x, scale, boxes):
            return (super().forward(x * scale) * scale).flatten(1)[boxes].square().mean()

    def epoch():
        for samples, size in [(32, 8), (32, 10), (32, 12), (19, 12)]:
            boxes = torch.randint(samples, (next(counts),))
            model(images(size=size)[:samples], chance.random() + 0.5, boxes).backward()

    monkeypatch.setattr(ahead, "DEVICES", {"cpu"})
    monkeypatch.setattr(ahead, "FEWEST", 0)
    model, chance, counts = wb.Exact(Ragged(3), memory="200KiB"), random.Random(0), itertools.cycle([3, 4, 5])
    for _ in range(4):
        epoch()
    before = graphs.misses, cursor._tree.size
    tracemalloc.start()
    try:
        held = []
        for _ in range(6):
            epoch(), gc.collect()
            getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()  # it keeps names that C++ has looked up
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert wb.explain(model).peak_bytes < wb.explain(model).unsplit_bytes / 2
    assert before == (graphs.misses, cursor._tree.size)
    # One jump is left out: a table of the whole process seems to grow whenever Python allocates it anew.
    jump = max(after - then for then, after in itertools.pairwise(held[1:]))
    assert held[-1] - held[1] - jump < 16 * 1000  # a step's bindings alone are ten times that


def wandering(seed, device):
    """The same step three times, then one that differs from some line on, and then the first again."""

    def loop(model, call):
        chance, seen, usual = random.Random(seed), [], list(model.lines)
        needs_gradient, reads = chance.random() < 0.5, chance.random() < 0.3
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for step in range(6):
            model.lines = list(usual)
            if step in (3, 5):  # another operator, the same one on other values, or with another number
                at, part = chance.randrange(len(usual)), chance.randrange(4)
                line = list(usual[at])
                line[part] = chance.randrange((len(LINES), at + 1, at + 1, 99)[part])
                model.lines[at] = tuple(line)
            x = (data(4, 4, 4) + step).to(device).requires_grad_(needs_gradient)
            results = call(x)
            loss = sum(y.sin().mean() for y in results[: 1 if step == 5 and seed % 2 else 2])
            seen += [loss.item()] if reads else []
            (loss + model.conv.weight.square().sum()).backward()
            seen += [x.grad, [p.grad is None or p.grad.clone() for p in model.parameters()], loss]
            nn.utils.clip_grad_norm_(model.parameters(), 100)
            optimizer.step()
            model.gain, model.kept = chance.random(), []
            del results
        return seen

    return loop


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad", "ignore:Attempting to run cuBLAS")
@pytest.mark.parametrize("seeds", [range(i, SEEDS // 2, 5) for i in range(5)], ids=str)
def test_a_random_program_that_repeats_and_then_leaves_its_path(device, seeds, monkeypatch):
    ends, drop, resume = collections.Counter(), ahead.HeadStart.drop, ahead.HeadStart.resume

    def dropped(start):
        ends["dropped"] += start._runner is not None
        return drop(start)

    def resumed(*args):
        ends["kept"] += (runner := resume(*args)) is not None
        return runner

    monkeypatch.setattr(ahead.HeadStart, "drop", dropped)
    monkeypatch.setattr(ahead.HeadStart, "resume", resumed)
    for seed in seeds[:: 1 if device.type == "cpu" else 6]:
        torch.manual_seed(seed)
        model, loop = Program(seed).to(device), wandering(seed, device)
        try:
            twin = Program(seed).to(device).double()
            loop(twin, twin)
        except RuntimeError:
            continue
        try:
            with squeezed(seed, steady=True):
                form = functools.partial(FORMS[seed % 3], microbatch=[None, 3][seed % 5 == 0], memory="1TiB")
                ends["split" if agree(form, model, loop, 1e-7, split=None) else "whole"] += 1
        except Exception as error:
            raise AssertionError(f"seed {seed}: {model.lines}") from error
    assert ends["kept"] > 0 < ends["dropped"] or device.type != "cpu"
    assert ends["split"] > ends["whole"] // 4  # a plan under a budget may take the batch at once
