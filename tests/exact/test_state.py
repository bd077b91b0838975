"""`Exact` runs the model's Python at every call, so no state can go stale."""

import copy
import functools
import random
import threading
import weakref
from functools import partial

import pytest
import torch
from torch import nn

import wholebatch as wb
from exact.test_steps import Net, batch, between, check, residual, twins
from support.oracle import (
    READS,
    close,
    loss,
    operators,
    same_gradients,
    step,
)
from support.twins import Kernels

SETTINGS = {"gain": 1.0}
POWER = 1


def test_python_state_is_noticed(monkeypatch):
    offsets = [0.0]

    class Schedule:
        value = 1.0

    def middle(m, y):
        scale = m.flag.item() * m.table.tolist()[0] * m.schedule.value * SETTINGS["gain"] * m.scale
        return (y * scale + offsets[0]).sin() ** POWER

    def plain(m, y):
        return (y * m.schedule.value * SETTINGS["gain"] * m.scale + offsets[0]).sin() ** POWER

    for function in (middle, plain):
        exact, oracle = twins(between(function, flag=torch.ones(()), table=torch.ones(1), schedule=Schedule(), scale=1))
        for change in [
            lambda m: None,
            lambda m: m.flag.add_(1),
            lambda m: m.table.add_(1),
            lambda m: setattr(m, "scale", 3),
            lambda m: setattr(Schedule, "value", Schedule.value + 1),
            lambda m: setattr(m.schedule, "value", 0.5),
            lambda m: monkeypatch.setitem(SETTINGS, "gain", SETTINGS["gain"] / 2),
            lambda m: monkeypatch.setitem(globals(), "POWER", POWER + 1),
            lambda m: offsets.__setitem__(0, offsets[0] + 1),
        ]:
            change(exact.module), change(oracle)
            check(exact, oracle, batch())


def halve_the_rate(m):
    m.optimizer.step()
    m.scheduler.step()


LIBRARY_STATE = {
    "a scheduler": (lambda m, y: y * m.scheduler.get_last_lr()[0], halve_the_rate),
    "an optimizer": (lambda m, y: y * m.optimizer.param_groups[0]["lr"], halve_the_rate),
    "a distribution": (lambda m, y: m.prior.log_prob(y), lambda m: setattr(m.prior, "scale", m.prior.scale * 2)),
    "an event": (lambda m, y: y.sin() if m.event.is_set() else y, lambda m: m.event.set()),
    "a weak reference": (lambda m, y: y * m.weak().last_epoch, halve_the_rate),
    "a bound method": (lambda m, y: y * m.look("gain", 1), lambda m: m.look.__self__.update(gain=3)),
    "a buffer of bytes": (lambda m, y: y * len(m.data), lambda m: m.data.append(0)),
}


@pytest.mark.parametrize("name", LIBRARY_STATE)
def test_state_in_a_librarys_objects_is_noticed(name):
    function, change = LIBRARY_STATE[name]
    exact, oracle = twins(between(lambda m, y: function(m, y).cos() + y))
    for m in (exact, oracle):  # attributes set on the wrapper reach the model
        m.optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
        m.scheduler = torch.optim.lr_scheduler.StepLR(m.optimizer, 1, 0.5)
        m.prior, m.event = torch.distributions.Normal(0.0, 1.0, validate_args=False), threading.Event()
        m.weak, m.look, m.data = weakref.ref(m.scheduler), {}.get, bytearray(1)
    for _ in range(2):
        check(exact, oracle, batch()), check(exact, oracle, batch())
        change(exact), change(oracle)


class Slotted:
    __slots__ = ("gain",)

    def __init__(self, gain):
        self.gain = gain

    def __call__(self, y):
        return y * self.gain


@pytest.mark.parametrize("hide", [Slotted, lambda gain: functools.partial(torch.mul, other=gain)])
def test_a_tensor_hidden_in_an_argument_is_not_remembered(hide):
    class Scaled(nn.BatchNorm2d):
        def forward(self, x, scale):
            return scale(super().forward(x)).sin()

    exact, oracle = twins(Scaled(4))
    for _ in range(3):
        x, scale = batch(), hide(torch.randn(4, dtype=torch.float64))
        close(exact(x, scale), oracle(x, scale))


def test_attributes_are_the_models():
    exact = wb.Exact(between(lambda m, y: y * m.gain, gain=1), 2)
    exact.gain, exact.microbatch, exact._note = 2, torch.tensor(3).numpy()[()], None
    assert exact.module.gain == 2
    assert not {"microbatch", "_note"} & vars(exact.module).keys()
    check(exact.double(), copy.deepcopy(exact.module), batch())
    del exact.gain
    assert not hasattr(exact.module, "gain")


def keeps(m, y):
    if m.projection is None:
        m.projection, m.snapshot = torch.arange(4.0, dtype=y.dtype), m.token.detach().clone()
    m.total = m.total + 1
    m.heads[0], m.penalty = y.sin(), m.token.square().sum()
    return (y * m.projection * m.total + m.snapshot).sin()


def test_what_forward_keeps_in_attributes_is_real():
    exact, oracle = twins(between(keeps, projection=None, total=torch.zeros(()), heads=[None]))
    for _ in range(3):
        x = batch()
        for model in (exact, oracle):
            (loss(model(x)) + loss(model.heads[0]) + model.penalty).backward()
            model.token.data += 1
        same_gradients(exact, oracle)


@functools.cache
def ramp():
    return torch.arange(4.0).double()


def pauses(m, y):
    with wb.paused(m.b):
        return m.b(y)


@pytest.mark.parametrize(
    "middle",
    [
        lambda m, y: y * ramp(),
        lambda m, y: (y * float(m.table.numpy()[0])).sin(),
        lambda m, y: (y * y.new_tensor([m.table[0] * 2])).sin(),
        lambda m, y: (y * next(m.numbers)).sin(),
        lambda m, y: y * torch.randn(4, generator=torch.Generator().manual_seed(0)),
        lambda m, y: m.leaky(y),
        lambda m, y: m.scripted(y),
        pauses,
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_state_that_is_easy_to_miss(middle):
    import numpy

    extra = {"table": torch.ones(1), "leaky": nn.LeakyReLU(), "scripted": torch.jit.script(nn.Tanh())}
    exact, oracle = twins(between(middle, numbers=iter(range(1, 9)), **extra))
    for slope in numpy.linspace(0.1, 0.9, 3):
        for model in (exact, oracle):
            model.table.add_(1)
            model.leaky.negative_slope = slope
        check(exact, oracle, batch())


def counting(m, y):
    m.calls += 1
    return (y * m.calls).sin()


def numpy_draw(m, y):
    import numpy

    return (y * numpy.random.rand()).sin()


@pytest.mark.parametrize(
    "middle",
    [
        counting,
        numpy_draw,
        lambda m, y: (y * random.random()).sin(),
        lambda m, y: (y * m.own.random()).sin(),
        lambda m, y: y.sin() * r + y if (r := torch.rand(())) < 0.5 else y,
    ],
)
def test_python_side_effects_and_draws_happen_once_a_call(middle):
    import numpy

    exact, oracle = twins(between(middle, calls=0, own=random.Random(1)))
    for seed in range(5):
        x, found = batch(), []
        for model in (exact, oracle):
            random.seed(seed), numpy.random.seed(seed), torch.manual_seed(seed)
            found.append(step(model, x)[1])
        close(*found)


def test_a_step_reads_nothing_back():
    wb.set_backend("portable")
    exact, x = wb.Exact(Net(residual), 2), batch(dtype=torch.float32)
    step(exact, x)
    wb.convert(exact.a).momentum = None  # a stock layer would read its counter
    found = operators(partial(step, exact, x))
    assert not READS & found.keys()
    with Kernels() as kernels:
        step(exact, x)
    # Three layers on three micro-batches: no convolution is computed twice.
    assert (len(kernels.rows["convolution"]), len(kernels.rows["convolution_backward"])) == (9, 9)
