"""One update for each real forward, wherever it is made and whatever interrupts it, and none for any other."""

import contextlib
import copy
import itertools
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from support.interrupts import interrupted
from support.oracle import updates
from support.twins import data
from wholebatch._torch import dispatch

WAYS = {"converted": lambda model: contextlib.nullcontext(wb.convert(model)), "exact": lambda model: wb.exact(model, 2)}
each_way = pytest.mark.parametrize("way", WAYS)


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()).double()


HOOKS = {
    "a tensor's": lambda model, y, hook: y.register_hook(hook),
    "a node's": lambda model, y, hook: y.grad_fn.register_hook(hook),
    "a parameter's": lambda model, y, hook: model[0].bias.register_post_accumulate_grad_hook(hook),
}


@each_way
@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_a_forward_in_a_backward_hook_updates(way, hook, reentrant):
    def probe(*_):
        model[1](data())

    model, x = nn.ModuleList([network(), network()]), data().requires_grad_()
    oracle = copy.deepcopy(model[1])
    with WAYS[way](model):
        y = model[0](x) if reentrant is None else checkpoint(model[0], x, use_reentrant=reentrant)
        HOOKS[hook](model[0], y, probe)
        y.sin().sum().backward()
    oracle(data())
    assert updates(model) == [1, 1]
    torch.testing.assert_close(model[1].state_dict(), oracle.state_dict())


def test_a_recomputation_in_anyones_unpack_hook_does_not():
    model = wb.convert(network())
    h = model(data())
    with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: model(data())):
        total = h.sin().sum()
    total.backward()
    assert updates(model) == [1]


class Bare(nn.Module):
    def __init__(self, within=lambda function, x: function(x)):
        super().__init__()
        self.mean, self.variance, self.count = map(nn.Buffer, (torch.zeros(4), torch.ones(4), torch.tensor(0)))
        self.within = within

    def normalise(self, x):
        self.count = self.count + 1
        return F.batch_norm(x, self.mean, self.variance, training=True).sin()

    def forward(self, x):
        return self.within(self.normalise, x)


class Plain(Bare):
    def forward(self, x):
        return F.batch_norm(x, self.mean, self.variance, training=True).sin()


def same_step(model, oracle, forward):
    for each in (forward, oracle):
        each(data().requires_grad_()).sum().backward()
    torch.testing.assert_close(model.state_dict(), oracle.state_dict())
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in oracle.parameters()])
    assert dispatch.function_mode() is None


@each_way
@pytest.mark.parametrize("outer", [None, True, False])
@pytest.mark.parametrize("inner", [None, True, False])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_bare_call_under_checkpoints_updates_once(way, outer, inner):
    model = nn.Sequential(network(), Bare().double())
    oracle = copy.deepcopy(model)
    if inner is not None:
        model[1].within = partial(checkpoint, use_reentrant=inner)

    def forward(x):
        with WAYS[way](model):
            return model(x) if outer is None else checkpoint(model, x, use_reentrant=outer)

    if way == "exact" and outer is not None:  # the block must be there for the recomputation
        with wb.exact(model, 2):
            return same_step(model, oracle, partial(checkpoint, model, use_reentrant=outer))
    return same_step(model, oracle, forward)


def directly(function, x):
    return function(x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_compiled_bare_call_in_a_checkpoint_updates_once(reentrant):
    torch.compiler.reset()
    oracle = nn.Sequential(network(), Plain().double())
    model = wb.convert(copy.deepcopy(oracle))
    same_step(model, oracle, partial(checkpoint, torch.compile(model, backend="aot_eager"), use_reentrant=reentrant))


def test_copies_of_a_converted_bare_call_are_converted_and_revert_undoes_it():
    oracle = nn.Sequential(network(), Bare(directly).double())
    model = wb.convert(copy.deepcopy(oracle))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        same_step(twin, copy.deepcopy(oracle), partial(checkpoint, twin, use_reentrant=False))
    assert b"wholebatch" not in pickle.dumps(wb.revert(model))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_paused_stock_layer_that_is_recomputed_after_the_block(reentrant):
    model = network()
    before = copy.deepcopy(model.state_dict())
    with wb.paused(model):
        y = checkpoint(model, data().requires_grad_(), use_reentrant=reentrant)
    y.sum().backward()
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.parametrize("backend", ["native", "portable"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_an_interrupted_forward_leaves_nothing_for_the_next_update(backend, dtype):
    wb.set_backend(backend)
    x = data().to(dtype)
    for moment in itertools.count():
        layer = wb.BatchNorm1d(4, momentum=1.0, dtype=dtype)
        if not interrupted(partial(layer, x + 100), moment):
            break
        layer(x)
        torch.testing.assert_close(layer.running_mean, x.mean(0))
    assert moment > 5
