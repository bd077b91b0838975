"""What a model does to a large batch before its first layer is split too."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb
from exact.test_known import compare, each_step, replays, steps  # noqa: F401
from exact.test_one_sample import fits, randn
from exact.test_tiles import Lambda
from wholebatch._exact.record import batches

BEFORE = {
    "normalised": lambda x: (x - x.new_tensor([0.4, 0.5, 0.6]).view(3, 1, 1)) / 0.2,
    "by each image": lambda x: x / x.flatten(1).std(1).view(-1, 1, 1, 1) - x.mean((2, 3), keepdim=True),
    "by the batch": lambda x: x - x.mean(0),
    "resized": lambda x: F.interpolate(x, size=48, mode="bilinear"),
    "padded": lambda x: F.pad(x, (4, 4, 4, 4), "reflect"),
    "joined": lambda x: torch.cat([x, x.flip(3)], 2),
    "in place, on a copy": lambda x: x.clone().mul_(2).sub_(1),
}


def patches(before):
    return nn.Sequential(Lambda(before), nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 2, 1))


@pytest.mark.parametrize("before", BEFORE)
def test_it_fits_in_less_than_one_copy_of_the_batch(before):
    x = randn(128, 3, 32, 32)
    report = fits(1 / 5, patches(BEFORE[before]), lambda model: model(x).square().mean().backward())
    assert report.peak_bytes < x.nbytes
    assert not report.whole


def test_bytes_that_are_given_by_name():
    x = randn(128, 3, 32, 32).mul(50).byte()
    fits(1 / 5, patches(lambda x: x.double() / 255), lambda model: model(input=x).square().mean().backward())


@pytest.mark.parametrize("memory", ["1MiB", 0.5])
def test_a_batch_that_is_refilled_in_a_step_that_is_replayed(memory, replays):  # noqa: F811
    def loss_of(model, step):
        loss = model(x := randn(64, 3, 32, 32) + step).square().mean()
        x.zero_()
        return loss

    compare(each_step, patches(BEFORE["normalised"]), steps(loss_of), None, microbatch=16, memory=memory)
    assert replays


def test_its_gradient_and_an_operator_that_needs_all_of_it(monkeypatch):
    def loop(model, around_a_step, _):
        x = randn(16, 3, 32, 32).requires_grad_()
        with around_a_step():
            model(x).square().mean().backward()
        return x.grad, [p.grad for p in model.parameters()]

    monkeypatch.setattr(batches, "_OF_THE_BUDGET", 0)
    for before in (lambda x: x * 2, lambda x: (x * 2).roll(1, 0) + x):
        compare(each_step, patches(before), loop, microbatch=4, memory="1GiB")


WRONG_GUESSES = {
    "one image, channels last": ((512, 64, 3), lambda x: (x / 255).permute(2, 0, 1)[None]),
    "the frames of clips": ((5, 16, 3, 16, 16), lambda x: (x / 2).flatten(0, 1)),
    "time first": ((24, 64, 3, 24), lambda x: (x * 2).permute(1, 2, 0, 3)),
}


@pytest.mark.parametrize("guess", WRONG_GUESSES)
def test_the_first_layer_starts_afresh_after_a_wrong_guess(guess, monkeypatch):
    monkeypatch.setattr(batches, "_OF_THE_BUDGET", 0)
    shape, before = WRONG_GUESSES[guess]
    layers = (layer for _ in range(3) for layer in (nn.Conv2d(16, 16, 1), nn.Tanh()))
    model, x = nn.Sequential(Lambda(before), nn.Conv2d(3, 16, 1), *layers), randn(*shape)
    report = fits(1 / 7, model, lambda model: model(x).square().mean().backward())
    assert [whole.why for whole in report.whole] == [batches.SPLIT_OTHERWISE]


def test_a_few_large_images_keep_their_tiles(tmp_path):
    layers = nn.Conv2d(2, 16, 3, padding=1), nn.Tanh(), nn.Conv2d(16, 16, 3, padding=1), nn.Tanh(), nn.Conv2d(16, 1, 1)
    model, x = nn.Sequential(Lambda(lambda x: torch.cat([x, x * 2], 1)), *layers).double(), randn(5, 1, 256, 32)
    with wb.exact(model, memory="4MiB", spill=tmp_path):
        model(x).square().mean().backward()
    assert wb.explain(model).tiles > 1


class Given(nn.Linear):
    def forward(self, weight, x):
        return F.linear(x, weight.tanh(), self.bias).tanh().square()


def test_a_weight_that_is_the_first_argument(monkeypatch):
    monkeypatch.setattr(batches, "_OF_THE_BUDGET", 0)
    weight, x = randn(256, 64) / 8, randn(2048, 64)
    report = fits(1 / 4, Given(1, 256), lambda model: model(weight, x).mean().backward())
    assert [whole.bytes for whole in report.whole] == [weight.nbytes]


class Masked(nn.Linear):
    def forward(self, x, mask):
        return (mask * 2).softmax(-1) @ super().forward(x)


class TimeFirst(nn.GRU):
    def forward(self, x, _):
        return super().forward(x * 2)[0]


@pytest.mark.parametrize(("layer", "shape"), [(Masked, (1, 256, 16)), (TimeFirst, (256, 6, 16))])
def test_a_mask_and_time_are_not_taken_for_a_batch(layer, shape, monkeypatch):
    found, start_at = [], batches.start_at
    monkeypatch.setattr(batches, "_OF_THE_BUDGET", 0)
    monkeypatch.setattr(batches, "start_at", lambda *args: found.append(start := start_at(*args)) or start)
    with wb.exact(model := layer(16, 16).double(), memory="1GiB"):
        model(randn(*shape), randn(256, 256)).sum().backward()
    assert set(found) == {None}
