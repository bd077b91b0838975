"""A batch that fits runs unsplit, and from its second step on is not even watched."""

import copy
import functools
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from support.networks import Chain, images
from support.twins import FORMS, Kernels, Small, agree, data
from wholebatch._exact.record.recorder import Recorder
from wholebatch._torch import dispatch

each_form = pytest.mark.parametrize("form", [functools.partial(form, microbatch=None) for form in FORMS])


@pytest.fixture
def watched(monkeypatch):
    """The operators that reach the recorder."""
    seen, handle = [], Recorder._handle
    monkeypatch.setattr(
        Recorder, "_handle", lambda self, func, *rest: (seen.append(func), handle(self, func, *rest))[1]
    )
    return seen


@each_form
@pytest.mark.parametrize("memory", [None, "1GiB", 1.0])
@pytest.mark.parametrize("views", [1, 2])
def test_later_steps_are_stocks_own(device, form, memory, views, watched):
    model, x, counts = Chain(3).to(device), images(device, 8), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loop(model, call):
        for _ in range(3):
            watched.clear()
            sum(call(x).sum() for _ in range(views)).backward()
            optimizer.step()
            counts.append(len(watched))
            report = wb.explain(model)
            assert (report.flops_ratio, report.spilled_bytes, report.whole) == (1, 0, [])
            assert report.peak_bytes == pytest.approx(report.unsplit_bytes, rel=0.25)

    with Kernels() as kernels:
        form(model, loop, memory=memory)
    assert kernels.rows["convolution"] == [32] * 9 * views
    assert counts[0] > 20
    assert counts[1:] == [0, 0]
    assert not dispatch.modes()
    assert not any("_compiled_call_impl" in vars(module) for module in model.modules())


@each_form
def test_it_draws_just_what_stock_does(device, form):
    def rest(s, h):
        return s.z(s.drop(h) + torch.randn_like(h) * torch.bernoulli(h.detach().sigmoid())).relu()

    def loop(model, call):
        for _ in range(3):
            call(data().to(device)).sum().backward()
        return torch.rand(3, device=device)

    agree(form, Small(rest, drop=nn.Dropout()).to(device), loop, split=False)


@each_form
@pytest.mark.parametrize("change", ["a larger batch", "more views", "training", "unfrozen", "another method"])
def test_a_step_that_differs_is_split_again(form, change):
    model, x = Chain(), images()
    model.train(change != "training").requires_grad_(change != "unfrozen")
    model[-3].requires_grad_()

    def loop(model, call):
        for _ in range(2):
            with torch.set_grad_enabled(change != "training"):
                y = call(x if change in ("training", "unfrozen") else x[:4]).sum()
            y.backward() if y.requires_grad else None
        assert wb.explain(model).flops_ratio == 1
        model.train().requires_grad_()
        if change == "another method" and call is model:
            model.forward(x).sum().backward()
        else:
            sum(call(part).sum() for part in (x.split(4) if change == "more views" else [x])).backward()
        assert wb.explain(model).peak_bytes <= 12 * 2**20 < wb.explain(model).unsplit_bytes

    form(model, loop, memory="12MiB")


@each_form
def test_a_checkpointed_stock_layer_updates_once_in_every_step(form):
    model = Small(lambda s, h: checkpoint(s.inner, h, use_reentrant=False).sin(), inner=nn.BatchNorm1d(4)).double()

    def loop(model, call):
        for _ in range(3):
            call(data()).sum().backward()

    form(model, loop)
    assert model.inner.num_batches_tracked == 3


def test_copies_threads_and_inner_blocks_while_the_recorder_is_away(watched):
    model, x = Chain(2), images(size=8)
    with wb.exact(model):
        for _ in range(2):
            model(x).sum().backward()
        assert not dispatch.modes()
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert not any("_compiled_call_impl" in vars(module) for module in twin.modules())
        watched.clear()
        (thread := threading.Thread(target=model, args=(x[:5],))).start()
        thread.join()
        assert not watched
        with Kernels() as kernels:
            wb.Exact(model, 2)(x[:7]).sum().backward()
        assert set(kernels.rows["convolution"]) == {7}  # the outer block's settings
    assert not dispatch.modes()
    assert model[1].num_batches_tracked == 4


def test_boxes_may_differ_in_number(watched):
    class Detector(Chain):
        def forward(self, x, boxes):
            return super().forward(x).sum() * boxes.sum()

    model, counts = wb.Exact(Detector(2)), []
    for count in (16, 19, 30):
        watched.clear()
        model(images(), torch.rand(count, 4)).backward()
        counts.append(len(watched))
    assert counts[0] > 0 == counts[1] == counts[2]


@pytest.mark.parametrize("given", [lambda scale: float(scale), lambda scale: {"scale": scale}, lambda scale: [scale]])
def test_a_setting_that_enlarges_the_step_is_noticed(given):
    class Scaling(Chain):
        def forward(self, x, setting):
            scale = setting if isinstance(setting, float) else setting["scale" if isinstance(setting, dict) else 0]
            return super().forward(nn.functional.interpolate(x, scale_factor=scale))

    model = wb.Exact(Scaling(), memory="8MiB")
    for scale in (1, 1, 4):
        model(images(size=8), given(scale)).sum().backward()
    assert wb.explain(model).peak_bytes <= 8 * 2**20 < wb.explain(model).unsplit_bytes
