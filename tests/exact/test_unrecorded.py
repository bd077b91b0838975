"""A step does not depend on whether the steps before it fitted: not its buffers, and not whether the budget holds."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from support.memory import metered
from support.networks import Chain, images
from support.oracle import operators
from support.twins import FORMS, Kernels, Small, agree, data
from wholebatch._torch import dispatch

each_form = pytest.mark.parametrize("form", [functools.partial(form, microbatch=None) for form in FORMS])
BUDGET = 12 * 2**20


def same_as_when_recorded(form, model, loop):
    """With `microbatch`, every step is recorded."""
    states = []
    for each in (functools.partial(form, microbatch=2), form):
        each(twin := copy.deepcopy(model).double(), loop)
        states.append(twin.state_dict())
    torch.testing.assert_close(states[1], states[0])
    return states[1]


def spoilt(s, h):
    return s.inner(h * s.factors[0]) + s.inner(h * s.factors[1])


@each_form
@pytest.mark.parametrize("factors", [(torch.inf, 1), (1, torch.nan), (torch.nan, torch.nan)], ids=str)
@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_non_finite_update_is_dropped_and_no_other(device, form, factors, momentum):
    def loop(model, call):
        for model.factors in ((1, 2), (1, 2), factors, (3, 1)):
            call(data().to(device)).sum().backward()

    state = same_as_when_recorded(form, Small(spoilt, inner=nn.BatchNorm1d(4, momentum=momentum)).to(device), loop)
    assert (state["bn.num_batches_tracked"], state["inner.num_batches_tracked"]) == (4, 6 + (1 in factors))


@each_form
def test_a_layer_that_is_given_nothing_makes_no_update(form):
    def loop(model, call):
        for model.count in (6, 6, 0, 4):
            call(data()).sum().backward()

    model = Small(lambda s, h: h.sum() + s.inner(h[: s.count]).sum(), inner=nn.BatchNorm1d(4))
    assert same_as_when_recorded(form, model, loop)["inner.num_batches_tracked"] == 3


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.variance = nn.Buffer(torch.zeros(4)), nn.Buffer(torch.ones(4))
        self.num_batches_tracked = nn.Buffer(torch.tensor(0))

    def forward(self, x):
        self.num_batches_tracked += 1
        return F.batch_norm(x, self.mean, self.variance, training=True)


@each_form
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("inner", [lambda: nn.BatchNorm1d(4), Bare], ids=["a layer", "a bare call"])
def test_checkpointing_that_is_turned_on_later_updates_once(form, reentrant, inner):
    def rest(s, h):
        return checkpoint(lambda h: s.inner(h).sin(), h, use_reentrant=reentrant) if s.on else s.inner(h).sin()

    def loop(model, call):
        for on in (False, False, True, True, False):
            model.on = on and model.is_ours
            call(data()).sum().backward()

    def ours(model, loop):
        model.is_ours = True  # the oracle takes no checkpoint
        return form(model, loop)

    agree(ours, Small(rest, inner=inner(), is_ours=False), loop, split=False)


class Growing(nn.Module):
    """Its images grow part of the way through, and nothing in its arguments shows it."""

    def __init__(self, depth):
        super().__init__()
        self.first, self.second = Chain(depth, pool=False), Chain(12, 8)
        self.sizes = []

    def forward(self, x):
        return self.second(F.interpolate(self.first(x), size=self.sizes.pop(0)))


@each_form
@pytest.mark.parametrize("depth", [1, 20])
@pytest.mark.parametrize("converted", [False, True])
def test_a_step_that_grows_in_mid_forward_keeps_to_the_budget(form, depth, converted):
    model, x = Growing(depth).double(), images(size=10).double()
    oracle = copy.deepcopy(model)
    model.sizes, oracle.sizes = [2, 2, 24, 24, 2], [2, 2, 24, 24, 2]

    def loop(model, call):
        for size in model.sizes[:]:
            with metered(x.device) as meter:
                call(x).square().sum().backward()
            assert (meter.peak <= BUDGET) == (size == 2 or model is not oracle)

    form(wb.convert(model) if converted else model, loop, memory=BUDGET)
    loop(oracle, oracle)
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in oracle.parameters()])
    torch.testing.assert_close(model.state_dict(), oracle.state_dict())


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_model_is_held_to_the_same():
    class Repeating(Chain):
        def forward(self, x):
            return super().forward(x.repeat(self.repeats, 1, 1, 1))

    torch.compiler.reset()
    model, x = Repeating(4), images(size=8)
    compiled = torch.compile(model, backend="eager")
    with wb.exact(model, memory="2MiB"):
        for model.repeats, factor in ((1, 1), (1, 1), (1, torch.inf), (8, 1)):
            compiled(x * factor).sum().backward()
    assert model[1].num_batches_tracked == 3
    assert model[1].running_var.isfinite().all()
    assert wb.explain(model).peak_bytes <= 2 * 2**20 < wb.explain(model).unsplit_bytes


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_attention_keeps_its_fast_path():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    x, padding = torch.randn(4, 5, 8), torch.arange(5) >= torch.tensor([[5], [4], [3], [2]])
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
        with wb.exact(model):
            torch.testing.assert_close([model(x, src_key_padding_mask=padding) for _ in range(3)], [expected] * 3)


def test_looking_after_the_buffers_costs_the_same_at_any_depth(device):
    def added(depth):
        model, x = Chain(depth).to(device), images(device, 4)
        stock = operators(lambda: model(x))
        with wb.exact(model):
            for _ in range(2):
                model(x).sum().backward()
            return (operators(lambda: model(x)) - stock).total()

    assert added(2) == added(12) <= 20


@pytest.mark.filterwarnings("ignore")
@each_form
def test_one_compiled_layer_does_not_hide_the_rest(form):
    def loop(model, call):
        for _ in range(4):
            call(x).square().sum().backward()
        assert wb.explain(model).peak_bytes <= BUDGET < wb.explain(model).unsplit_bytes

    torch.compiler.reset()
    model, x = Growing(1).double(), images(size=10).double()
    model.first[0].compile(backend="eager")
    model.sizes = [2, 2, 2, 24]
    form(model, loop, memory=BUDGET)


def test_growing_inside_a_mode_that_the_model_enters():
    class Watched(Growing):
        def forward(self, x):
            with Kernels():
                return super().forward(x)

    model, x = wb.Exact(Watched(1).double(), memory=BUDGET), images(size=10).double()
    model.sizes = [2, 2, 24]
    for _ in range(3):
        model(x).square().sum().backward()
    assert wb.explain(model).peak_bytes <= BUDGET < wb.explain(model).unsplit_bytes
    assert not dispatch.modes()
