"""A tensor is compared with one of its own values, although recomputing it may move its last bits."""

import contextlib
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import wholebatch as wb
from support.plans import squeezed
from support.twins import agree, data, whole_run
from wholebatch._exact.record import starts
from wholebatch._exact.run import helpers


@pytest.fixture(autouse=True)
def unsteady(monkeypatch):
    """Each product rounds differently, as a library's do when their sizes differ."""
    conformed, calls = helpers.NAMES["conformed"], iter(range(10**9))

    def nudged(x, result, name):
        return conformed(x * (1 + next(calls) * 2**-50) if name in ("addmm", "convolution") else x, result, name)

    monkeypatch.setitem(helpers.NAMES, "conformed", nudged)
    monkeypatch.setattr(starts, "SMALL", 0)
    monkeypatch.setattr("wholebatch._exact.run.loop._programs", {})


class Pooled(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.Tanh(), nn.Conv2d(3, 5, 1))
        self.pool, self.last = pool, nn.BatchNorm2d(5)

    def forward(self, x):
        h = self.first(x)
        return self.last((h * self.pool(h)).sin()).cos()


def masked(h):
    return h.masked_fill(torch.arange(h.shape[2]).view(-1, 1) == 1, -math.inf).amax(3, True).exp()


def guarded(h):
    least, most = (h := h.detach()).min(), h.max()
    return ((h - least) / (most - least)).sqrt() + (h == most) if most > least else h


def logged(h):
    above = (h - h.amin((0, 2), True)).detach()
    assert h.mean().item() < math.inf
    return above.sqrt()


POOLS = {
    "amax": lambda h: h.amax((2, 3), True),
    "amin": lambda h: h.amin(1, True),
    "over the batch too": lambda h: h.amax((0, 3), True),
    "over the batch alone": lambda h: h.amax(0),
    "max": lambda h: h.max(),
    "min": lambda h: h.min(),
    "transposed": lambda h: h.transpose(0, 2).amax(3, True).transpose(0, 2),
    "ties": lambda h: torch.cat([h, h, h[..., :1]], 3).amax(3, True),
    "infinities": masked,
    "a norm": lambda h: h.norm(math.inf, 3, True),
    "a distance": lambda h: torch.cdist(h, h[:, :, :1] / 2, math.inf),
    "equal": lambda h: (h == (top := h.amax(3, True))) * top.exp(),
    "not equal": lambda h: ((top := h.abs().max(1, True).values) != h.abs()) + top.sin(),
    "equal over the batch": lambda h: h == h.max(),
    "the top two": lambda h: (h >= (top := h.topk(2).values)[..., 1:]) + top.sin().sum(3, True),
    "a maximum of maxima": lambda h: (h == (top := h.amax(3, True).amax(1, True))) + top.sin(),
    "gathered": lambda h: (h >= (top := h.gather(3, h.argmax(3, True)))) + top.sin(),
    "scattered": lambda h: h[..., :1].scatter_reduce(3, torch.zeros(h.shape, dtype=torch.long), h, "amax"),
    "a difference": lambda h: (h - (top := h.amax(3, True)) == 0) + top.sin(),
    "a root": lambda h: (h - (least := h.amin(3, True))).detach().sqrt() + least.sin(),
    "a root over the batch": lambda h: (h - (least := h.min())).detach().sqrt() + least.sin(),
    "a difference over the batch": lambda h: (h - h.amax((0, 2), True) == 0) * 1.0,
    "scaled to [0, 1]": lambda h: ((h - h.min()) / (h.max() - h.min())).detach().acos(),
    "quantised": lambda h: (h / h.abs().max() * 4).long() + h.sin(),
    "in two stages": lambda h: (h == h.amax(-1).max()) + (h - h.min(-1)[0].min()).detach().sqrt(),
    "far from the root": lambda h: ((((h - h.min()) * 2 / 3 * 4 / 5) * 6 / 7).detach() + 0).sqrt(),
    "pooled before the root": lambda h: F.max_pool2d(h.min() - h, 3, 1, 1).detach().neg().sqrt(),
    "through Python": lambda h: (h - h.min().item()).detach().sqrt(),
    "equal through Python": lambda h: (h == h.max().item()) + (-float(h.detach().min()) + h).detach().sqrt(),
    "guarded": guarded,
    "logged": logged,
    "clamped": lambda h: h.clamp(max=(top := h.kthvalue(7, 3, True).values.detach())) + top,
    "peaks": lambda h: ((top := F.max_pool2d(h, 3, 1, 1)) == h) + top.sin(),
}


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("pool", POOLS)
def test_under_random_plans(pool, inside):
    def loop(model, _, around=contextlib.nullcontext):
        with around():
            loss = model(data(6, 2, 3, 9).sin()).square().sum()
            if inside:
                return loss.backward()
        return loss.backward()

    def ours(model, _):
        loop(model, model, lambda: wb.exact(model, 4, memory="1TiB"))

    for seed in range(8):
        torch.manual_seed(seed)
        with squeezed(seed):
            agree(ours, Pooled(POOLS[pool]), loop)


@pytest.mark.parametrize("pool", ["amax", "max", "a norm", "a root over the batch", "scaled to [0, 1]"])
def test_in_tiles(pool):
    def loop(model, _):
        model(data(1, 2, 256, 40).sin()).square().sum().backward()

    def ours(model, _):
        with wb.exact(model, memory=0.7 if "scaled" in pool else 0.5 if "root" in pool else 0.4):
            loop(model, model)
        assert wb.explain(model).tiles > 1

    agree(ours, Pooled(POOLS[pool]), loop)


@pytest.mark.parametrize(("axes", "samples"), [((2,), 2), ((1,), 16), ((1, 2), 16), ((0, 1, 2), 16)])
def test_logits_in_half_of_their_own_size(axes, samples):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1000)), data(samples, 1024 // samples, 4)

    def loop(model, _):
        model(x).amax(axes).sin().sum().backward()

    def ours(model, _):
        with wb.exact(model, memory=1024 * 1000 * 8 // 2):
            loop(model, model)

    agree(ours, model, loop)


def test_a_relus_minimum_is_not_every_zero():
    model = nn.Linear(4, 50).double()
    with wb.exact(model, 2, memory="1TiB"):
        h = model(data(8, 4)).relu()
        assert h.min().item() == 0 < (h > 0.0).double().mean().item()
        del h
    assert not wb.explain(model).whole


def test_subtracting_the_batchs_maximum_before_a_smooth_function_keeps_nothing():
    model = nn.Linear(4, 50).double()
    with wb.exact(model, 2, memory="1TiB"):
        ((y := model(data(8, 4))) - y.max().detach()).float().square().exp().sum().backward()
        del y
    assert not wb.explain(model).whole


@pytest.mark.parametrize("pool", ["amax", "max", "equal", "a root over the batch"])
def test_on_each_device_for_several_steps(pool, device):
    def loop(model, call):
        for step in range(4):
            call(data(6, 2, 3, 9).add(step).sin().to(device)).square().sum().backward()

    with squeezed(0, steady=True):
        agree(partial(whole_run, memory="1TiB"), Pooled(POOLS[pool]).to(device), loop)


def test_a_share_is_not_of_the_masks_own_workspace():
    model, sizes = nn.Linear(4, 1000), []
    for settings in ({}, {"memory": "1TiB"}):
        with wb.exact(model, 2, **settings):
            model(torch.ones(8, 16, 4)).amax(1).sum().backward()
        sizes.append(wb.explain(model).unsplit_bytes)
        model.zero_grad()
    assert sizes[1] == pytest.approx(sizes[0], rel=0.1)


@pytest.mark.parametrize("pool", [lambda h: h.amax(1), lambda h: h.norm(dim=1)], ids=["amax", "norm"])
@pytest.mark.parametrize("where", ["a checkpoint", "a hook"])
def test_the_programs_own_comparison_inside_such_a_gradient_is_left_as_it_is(pool, where):
    def rest(h):
        return pool(h.sin() * (h != 0) * ~(h == torch.full_like(h, -1.0)) * ~(h == h.new_tensor(0.5)))

    def loop(model, call):
        h = call(data(6, 4))
        y = checkpoint(rest, h, use_reentrant=False) if where == "a checkpoint" else rest(h)
        y.register_hook(lambda g: g.masked_fill(g == g.new_tensor(0.0), 0))
        y.sin().sum().backward()

    agree(partial(whole_run, memory="1GiB"), nn.Linear(4, 5), loop)


def test_beneath_another_dispatch_mode():
    def loop(model, call):
        with FlopCounterMode(display=False):
            call(data(6, 2, 3, 9).sin()).square().sum().backward()

    for seed in range(4):
        with squeezed(seed):
            agree(partial(whole_run, memory="1TiB"), Pooled(POOLS["amax"]), loop)
