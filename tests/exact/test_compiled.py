"""`torch.compile` inside the block and around it. A step that fits runs compiled, and one that does not is split."""

import copy

import pytest
import torch
from torch import nn

import wholebatch as wb
from support.networks import Chain, Residual, images
from support.oracle import same_buffers, same_gradients
from wholebatch._torch import dispatch

pytestmark = pytest.mark.filterwarnings("ignore")


class Counting:
    """A back end that counts its compilations, and the convolutions that ran in compiled code."""

    def __init__(self):
        self.compilations = self.convolutions = 0

    def __call__(self, graph, _):
        self.compilations += 1
        count = sum("conv" in str(node.target) for node in graph.graph.nodes if node.op == "call_function")

        def run(*args):
            self.convolutions += count
            return graph(*args)

        return run


def learn(call, x):
    call(x).square().mean().backward()


def in_a_block(call, model, memory):
    def step(x):
        with wb.exact(model, memory=memory):
            learn(call, x)

    return step


def around_the_block(model, compile, memory):
    def step(x):
        with wb.exact(model, memory=memory):
            model(x).square().mean().backward()

    return compile(step)


def the_wrapper(model, compile, memory):
    compiled = compile(wb.Exact(model, memory=memory))
    return lambda x: learn(compiled, x)


def in_the_wrapper(model, compile, memory):
    wrapped = wb.Exact(compile(model), memory=memory)
    return lambda x: learn(wrapped, x)


WAYS = {
    "the model": lambda model, compile, memory: in_a_block(compile(model), model, memory),
    "given to the block": lambda model, compile, memory: in_a_block(*[compile(model)] * 2, memory),
    "a function": lambda model, compile, memory: in_a_block(compile(lambda x: model(x) * 1), model, memory),
    "around the block": around_the_block,
    "the wrapper": the_wrapper,
    "in the wrapper": in_the_wrapper,
}


@pytest.fixture
def backend():
    torch.compiler.reset()
    return Counting()


def convolutions(model):
    return sum(isinstance(module, nn.Conv2d) for module in model.modules())


@pytest.mark.parametrize("make", [Residual, lambda: nn.Sequential(*Chain())], ids=["a class", "Sequential"])
@pytest.mark.parametrize("way", WAYS)
def test_a_step_that_fits_runs_compiled_and_one_that_does_not_is_split(way, make, backend):
    model = make().double()
    oracle, step = copy.deepcopy(model), WAYS[way](model, lambda x: torch.compile(x, backend=backend), "4MiB")
    small, large = images(size=4).double(), images(size=16).double()
    for x, compiled in [(small, False), (small, True), (small, True), (large, False), (large, False), (small, True)]:
        before = backend.convolutions
        step(x), learn(oracle, x)
        assert backend.convolutions - before == convolutions(model) * compiled
        report = wb.explain(model)
        assert report.peak_bytes <= 4 * 2**20
        assert (report.unsplit_bytes > 4 * 2**20) == (x is large)
        same_gradients(model, oracle)
        same_buffers(model, oracle)
        assert not dispatch.modes()


@pytest.mark.parametrize("make", [Residual, lambda: nn.Sequential(*Chain())], ids=["a class", "Sequential"])
@pytest.mark.parametrize("fullgraph", [False, True])
def test_the_block_uses_the_compiled_code_that_there_is_and_leaves_it_so(make, fullgraph, backend):
    model, x = make(), images(size=4)
    compiled = torch.compile(model, backend=backend, fullgraph=fullgraph)
    learn(compiled, x)
    with wb.exact(model, memory="1MiB"):
        for each in (x, x, x, images(size=16), x):
            learn(compiled, each)
    learn(compiled, x)
    assert (backend.compilations, backend.convolutions) == (1, 5 * convolutions(model))


def test_a_run_that_mixes_compiled_steps_eager_ones_and_validation(backend):
    model = Residual().double()
    oracle, compiled = copy.deepcopy(model), torch.compile(model, backend=backend)
    small, large = images(size=4).double(), images(size=16).double()
    steps = [(model, small), (model, small), (compiled, large), (compiled, small), (model, small), (compiled, large)]
    with wb.exact(model, memory="4MiB"):
        for call, x in steps:
            learn(call, x)
            assert wb.explain(model).peak_bytes <= 4 * 2**20
            with torch.inference_mode():
                results = [model.eval()(small[:size]) for size in (5, 5, 5, 7)]
            model.train()
    for _, x in steps:
        learn(oracle, x)
    same_gradients(model, oracle)
    same_buffers(model, oracle)
    torch.testing.assert_close(results[-1], oracle.eval()(small[:7]))
