"""What is remembered of shapes that never come again soon goes, and what is remembered of those that do stays."""

import gc
import weakref

import pytest
import torch

import wholebatch as wb
from wholebatch._exact.graph import cache
from wholebatch._exact.graph.recent import Recent, Returning
from wholebatch._exact.run import ahead
from wholebatch._exact.run.ledger import ledger_of


@pytest.fixture
def step(monkeypatch):
    """Takes a length, and returns a weak reference to the program. There is room for next to no new graph."""
    monkeypatch.setattr(cache.graphs, "_new", cache._Pool(nodes=1, steps=2))
    monkeypatch.setattr(ahead, "DEVICES", {"cpu"})
    monkeypatch.setattr(ahead, "FEWEST", 0)
    layers = (x for _ in range(6) for x in (torch.nn.Conv1d(7, 7, 1), torch.nn.BatchNorm1d(7)))
    model = torch.nn.Sequential(*layers)

    def run(length):
        with wb.exact(model, 3, memory=0.5):
            model(torch.randn(12, 7, length)).square().sum().backward()
        return weakref.ref(ledger_of(model).computations[-1].program)

    return run


def test_the_programs_of_old_lengths_go_without_the_garbage_collector(step):
    gc.disable()
    try:
        programs = [step(length) for length in range(500, 510)]
        assert [program() is not None for program in programs] == [False] * 8 + [True] * 2
    finally:
        gc.enable()


def test_lengths_that_come_again_are_kept_among_those_that_do_not(step):
    for others in range(600, 620, 4):
        programs = [step(length)() for length in (520, 521, 522)]
        for length in range(others, others + 4):
            step(length)
    before = cache.graphs.misses
    assert [step(length)() for length in (520, 521, 522)] == programs
    assert cache.graphs.misses == before


def test_a_memo_by_weight_and_one_for_what_returns():
    texts, returning = Recent(10, len), Returning(1, 100)
    for text in ("a" * 10, "b" * 10, "c", "d"):
        texts[text] = returning[text] = True
    assert [texts.get(text) for text in ("a" * 10, "c", "d")] == [None, True, True]
    assert returning.get("a" * 10) is None
    for text in ("a" * 10, "e", "f", "g"):
        returning[text] = True
    assert (returning.get("a" * 10), returning.get("e")) == (True, None)
