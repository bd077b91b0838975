"""A CUDA graph's replay is a forward like any other. A stand-in graph gives the values; tests/null_gpu has the rest."""

import copy
from functools import partial

import pytest
import torch

import wholebatch as wb
from support.oracle import same_buffers, skewed, updates
from wholebatch._batchnorm import graphs, running
from wholebatch._batchnorm.layer import running_of
from wholebatch._batchnorm.tracker import note
from wholebatch._kernels import portable
from wholebatch._torch import cuda


class Graph:
    """It does what the launches would: fills the same moments, and makes the update if that was captured."""

    def __init__(self, layer, updating, monkeypatch):
        self.layer, self.updating, self.x = layer, updating, None
        self.moments = torch.empty(3, 4, dtype=torch.float64)
        monkeypatch.setattr(cuda, "capturing_graphs", lambda: [self])
        again = partial(note, layer._wholebatch, running=partial(running_of, layer), grad_enabled=True)
        graphs.note(graphs.Captured(layer._wholebatch, running_of(layer), self.moments, updating, None, again))

    def replay(self):
        self.moments.copy_(portable.moments(self.x))
        if self.updating:
            running.update([running_of(self.layer)], self.moments)


@pytest.mark.parametrize("updating", [True, False], ids=["captured outside a window", "captured in one"])
def test_replays_are_pooled_paused_and_otherwise_update(updating, monkeypatch):
    oracle, pieces = torch.nn.BatchNorm1d(4).double(), skewed([3, 3, 3], 4)
    layer = wb.convert(copy.deepcopy(oracle))
    graph = Graph(layer, updating, monkeypatch)
    with wb.accumulate(layer):
        for graph.x in pieces:
            graph.replay()
        assert updates(layer) == [0]
    with wb.paused(layer):
        graph.replay()
    graph.replay()
    oracle(torch.cat(pieces)), oracle(pieces[-1])
    same_buffers(layer, oracle)
