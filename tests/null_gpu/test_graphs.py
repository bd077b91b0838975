"""CUDA graphs that users capture, and models on two devices or streams, in PyTorch's real CUDA host code."""

import contextlib
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import wholebatch as wb
from support.networks import Chain
from support.twins import FORMS
from wholebatch._torch.cuda import address_of

pytestmark = pytest.mark.null_gpu


def captured(run):
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run()
    return graph, result


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("in_a_window", [False, True])
def test_a_replay_joins_the_window_that_is_open(backend, in_a_window):
    wb.set_backend(backend)
    layer, x = wb.BatchNorm2d(8, device="cuda"), torch.empty(4, 8, 4, 4, device="cuda")
    with wb.accumulate(layer) if in_a_window else contextlib.nullcontext():
        graph, _ = captured(lambda: layer(x))
    with wb.accumulate(layer):
        graph.replay(), graph.replay()
        with wb.paused(layer):
            graph.replay()
        assert layer._wholebatch.pending.forwards() == 2
    reference = weakref.ref(graph)
    del graph
    assert reference() is None


def test_a_replay_under_another_mask_is_refused():
    model, x = wb.convert(nn.Sequential(nn.BatchNorm1d(8))).cuda(), torch.empty(4, 8, 5, device="cuda")
    mask = torch.ones(4, 5, dtype=torch.bool, device="cuda")
    with wb.masked(model, mask):
        graph, _ = captured(lambda: model(x))
        graph.replay()
    with wb.masked(model, mask.clone()), pytest.raises(wb.WholebatchError, match=r"layer '0'.*that same tensor"):
        graph.replay()


@pytest.mark.parametrize("preallocated", [False, True])
def test_what_a_graph_writes_is_really_copied_and_never_moved(preallocated):
    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.mm.default and args[0].is_cuda:
                read.append(address_of(args[0]))
            return operator(*args, **kwargs or {})

    source, out, read = torch.ones(8, 16, device="cuda"), torch.ones(8, 16, device="cuda"), []
    graph, features = captured(lambda: torch.mul(source, 2, out=out if preallocated else None))
    model = nn.Linear(16, 16, bias=False, device="cuda")
    start, weight = address_of(features), address_of(model.weight)
    with Reads(), wb.exact(model, 2):
        y = model(features)
        graph.replay()
        model.weight.data.add_(1), features.add_(1)
        y.tolist()
    assert len(read) == 4
    assert not any(start <= address < start + features.nbytes for address in read)
    assert (address_of(features), address_of(model.weight)) == (start, weight)


class Halves(nn.Module):
    def __init__(self, device, stream):
        super().__init__()
        self.body, self.head = Chain(2, pool=False).cuda(), Chain(2, 8).to(device)
        self.device, self.stream = device, stream

    def forward(self, x):
        h = self.body(x).to(self.device)
        with torch.cuda.stream(self.stream):
            return self.head(h)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("settings", [{}, {"microbatch": None}, {"microbatch": None, "memory": 0.5}], ids=str)
@pytest.mark.parametrize("across", ["streams", "devices"])
def test_gradients_pass_from_one_stream_or_device_to_another(form, settings, across):
    def loop(model, call):
        for _ in range(3):
            call(torch.empty(32, 1, 64, 64, device="cuda")).square().mean().backward()

    model = Halves("cuda:0", torch.cuda.Stream()) if across == "streams" else Halves("cuda:1", None)
    form(model, loop, **settings)
    assert all(p.grad.device == p.device for p in model.parameters())
