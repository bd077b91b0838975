"""Whole networks on one image or volume, in a budget that takes tiles."""

import copy
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb
from exact.test_one_sample import CPU, fits, held, randn
from exact.test_tiles import Lambda
from support.memory import metered
from support.oracle import snapshot, unchanged
from wholebatch._exact.run import offload

CUDA = torch.device("cuda")
pytestmark = pytest.mark.filterwarnings("ignore")


def networks():
    return pytest.importorskip("monai.networks.nets")


def segmenting(x, classes=2):
    labels = torch.randint(classes, (len(x), *x.shape[2:]))
    return x, lambda y: F.cross_entropy(y, labels)


def segresnet():
    return networks().SegResNet(init_filters=8, blocks_down=(1, 1, 1), blocks_up=(1, 1)), *segmenting(
        randn(1, 1, 96, 12, 12)
    )


def unet():
    labels, dice = (
        torch.randint(2, (2, 1, 130, 16, 16)),
        pytest.importorskip("monai.losses").DiceLoss(to_onehot_y=True, softmax=True),
    )
    return networks().BasicUNet(features=(6, 6, 6, 6, 6, 6)), randn(2, 1, 130, 16, 16), lambda y: dice(y, labels)


def resnet():
    models = pytest.importorskip("torchvision.models")
    model = models.resnet18(num_classes=3)
    model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(128, 3)
    return model, randn(1, 3, 1501, 90), lambda y: F.cross_entropy(y, torch.tensor([1]))


def plain():
    layers = [layer for _ in range(8) for layer in (nn.Conv2d(8, 8, 3, padding=1), nn.ReLU())]
    return nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), *layers, nn.Conv2d(8, 2, 1)), *segmenting(randn(1, 1, 301, 40))


def signal():
    layers = [x for n in range(5) for x in (nn.Conv1d(8, 8, 3, dilation=2**n), nn.BatchNorm1d(8), nn.GELU())]
    return (
        nn.Sequential(nn.Conv1d(1, 8, 9), *layers, nn.Conv1d(8, 1, 1)),
        randn(1, 1, 30011),
        lambda y: y.square().mean(),
    )


@pytest.mark.parametrize("make", [segresnet, unet, resnet, plain, signal])
def test_a_twelfth_of_the_memory_with_a_directory(make, tmp_path):
    stock, x, loss = make()
    ours, found = copy.deepcopy(stock.double()), []

    def step(model):
        found.append(y := model(x))
        loss(y).backward()

    budget = held(stock, step) // 12
    assert held(ours, step, wb.exact(ours, memory=budget, spill=tmp_path)) <= 1.02 * budget
    states = (
        [y, *(p.grad for p in model.parameters()), *model.buffers()]
        for model, y in zip((stock, ours), found, strict=True)
    )
    torch.testing.assert_close(*list(states)[::-1], rtol=1e-8, atol=1e-8)
    report = wb.explain(ours)
    assert report.tiles > 1
    assert not report.whole
    assert 1 <= 1 + report.halo_ratio <= report.flops_ratio
    assert f"up to {report.tiles}, whose halos" in repr(report)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("make", [segresnet, plain])
def test_inference_has_no_seams(make, mode, tmp_path):
    model, x, _ = make()
    with mode(), metered(CPU) as unsplit:
        expected = model.double().eval()(x)
    with mode(), metered(CPU) as ours:
        found = wb.Exact(model, memory=unsplit.peak // 4, spill=tmp_path)(x)
    torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-8)
    assert ours.peak <= 1.02 * unsplit.peak / 4


@pytest.mark.parametrize(("samples", "memory"), [(1, "1GiB"), (1, 1.0), (8, 0.25)])
def test_there_are_no_tiles_unless_the_budget_needs_them(samples, memory):
    model = plain()[0]
    with wb.exact(model, memory=memory):
        model(torch.randn(samples, 1, 64, 40)).square().mean().backward()
    assert wb.explain(model).tiles == 1


def test_dropout_is_drawn_again_the_same_in_every_tile_and_halo():
    """With no bias the result is linear in the input, so that shows whether backward met the same masks."""
    layers = (x for _ in range(6) for x in (nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.Dropout(0.2)))
    model, x = nn.Sequential(*layers, nn.Conv2d(4, 1, 1, bias=False)).double(), randn(1, 4, 200, 64).requires_grad_()
    with wb.exact(model, memory=0.3):
        (total := model(x).sum()).backward()
    torch.testing.assert_close((x * x.grad).sum(), total)
    assert wb.explain(model).tiles > 1


@pytest.mark.parametrize("samples", [1, 2])
def test_the_least_budget_works_and_no_much_smaller_one_does(samples, tmp_path):
    model, x = signal()[0].double(), randn(samples, 1, 2000)

    def step(memory):
        with wb.exact(model, memory=memory, spill=tmp_path):
            model(x).square().mean().backward()

    with pytest.raises(wb.WholebatchError, match="cannot be met") as refusal:
        step(2048)
    least = float(re.search(r'memory="([\d.]+)KiB"', str(refusal.value))[1]) * 1024
    with pytest.raises(wb.WholebatchError, match="cannot be met"):
        step(int(least * 0.8))
    step(int(least))


def test_a_disk_that_is_too_small_is_refused_before_any_work(tmp_path):
    model, x, loss = resnet()
    before = snapshot(model.double())
    with (
        mock.patch.object(offload, "free_in", return_value=1000),
        mock.patch("wholebatch._exact.run.runner.Runner._sweep", side_effect=AssertionError),
        pytest.raises(wb.WholebatchError, match=r"needs [\d.]+ MiB in .* and 1000 B is free"),
        wb.exact(model, memory=1 / 18, spill=tmp_path),
    ):
        loss(model(x)).backward()
    assert unchanged(model, before)
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.emulated
@pytest.mark.cuda
@pytest.mark.parametrize("is_full", [False, True])
def test_the_input_may_stay_on_the_host_and_a_full_host_means_more_recomputation(is_full):
    stock, x, _ = signal()
    model = wb.Exact(copy.deepcopy(stock.double()).cuda(), memory=x.nbytes * 8)
    stock(x).square().mean().backward()
    with mock.patch.object(offload, "free_on_host", return_value=1000 if is_full else 2**40), metered(CUDA) as meter:
        model(x).square().mean().backward()
    assert meter.peak <= x.nbytes * 8.2
    assert is_full == (wb.explain(model).spilled_bytes == 0)
    torch.testing.assert_close(*([p.grad.cpu() for p in each.parameters()] for each in (model, stock)))


@pytest.mark.emulated
@pytest.mark.cuda
def test_a_host_that_cannot_hold_what_must_wait_is_refused():
    model = wb.Exact(signal()[0].cuda(), microbatch=1)
    before = snapshot(model)
    with (
        mock.patch.object(offload, "free_on_host", return_value=1000),
        pytest.raises(wb.WholebatchError, match=r"needs [\d.]+ KiB in host memory"),
    ):
        model(torch.randn(4, 1, 999))
    assert unchanged(model, before)


def test_looking_for_the_first_layer_does_not_compute_its_weight():
    """Spectral norm would iterate once more."""
    stock = nn.Sequential(
        Lambda(torch.Tensor.double), nn.utils.parametrizations.spectral_norm(nn.Conv2d(2, 8, 3)), nn.Conv2d(8, 1, 3)
    ).double()
    ours, x = copy.deepcopy(stock), torch.randn(1, 2, 256, 32)
    stock(x)
    with wb.exact(ours, memory=0.5):
        ours(x).square().mean().backward()
    torch.testing.assert_close(list(ours.buffers()), list(stock.buffers()), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(("mode", "bins"), [("bilinear", 1), ("nearest", 1), ("bilinear", 3), ("bicubic", 2)])
def test_what_is_pooled_to_a_few_bins_and_resized_back(mode, bins):
    context = Lambda(lambda h: h + F.interpolate(F.adaptive_avg_pool2d(h, bins), h.shape[2:], mode=mode))
    layers = (nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Tanh()) for _ in range(3))
    model = nn.Sequential(nn.Conv2d(3, 8, 1), next(layers), context, *layers)
    assert fits(0.4, model, lambda m: m(randn(1, 3, 510, 48)).square().mean().backward()).tiles > 1
