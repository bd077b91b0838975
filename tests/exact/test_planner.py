"""How good plans are, counted on real graphs, and how seldom they are made."""

import copy

import pytest
import torch
import torchvision
from torch import nn

import wholebatch as wb
from support.networks import Chain, Residual, images
from support.twins import Kernels
from wholebatch._cli.plan.steps import step_of
from wholebatch._exact.graph.cache import graphs
from wholebatch._exact.plan import budgeted
from wholebatch._kernels import fusers, native
from wholebatch._tools.planning.rehearsal import Rehearsal


@pytest.mark.parametrize("shape", [(64, 3, 224, 224), (32, 3, 160, 160)])
def test_resnet50(shape, tmp_path):
    model = torchvision.models.resnet50()
    with Kernels() as kernels:
        step = Rehearsal(step_of(model, shape, None), None)
    assert not kernels.rows["convolution"]
    for divisor, most in ((0.9, 1.0), (2, 1.06), (4, 1.17), (8, 1.45)):
        outcome = step.within(int(step.unsplit_bytes / divisor))
        assert outcome.peak_bytes <= step.unsplit_bytes / divisor
        assert outcome.flops_ratio <= most
        assert not outcome.spilled_bytes
    spilling = Rehearsal(step_of(model, shape, None), tmp_path).within(step.unsplit_bytes // 20)
    # `microbatch` alone moves 87 million values a sample at 224².
    assert spilling.spilled_bytes <= 87e6 * 4 * shape[0] * (shape[2] / 224) ** 2 / 2


@pytest.fixture
def searches(monkeypatch):
    """The number of nodes in each graph that the planner has had to search."""
    found, search = [], budgeted._search
    graphs.clear()
    monkeypatch.setattr(budgeted, "_search", lambda t, *a, **k: (found.append(len(t.nodes)), search(t, *a, **k))[1])
    return found


def test_each_size_is_planned_once(searches):
    model, counts = wb.Exact(Residual(), memory=0.25), []
    for size in (16, 24, 20) * 2:
        model(images(size=size)).sum().backward()
        counts.append(len(searches))
    assert 0 < counts[0] < counts[1] < counts[2] == counts[-1]


def test_a_size_near_one_that_was_searched_is_planned_the_same_way(searches):
    model, counts = wb.Exact(Residual(), memory=0.25), []
    for size in (64, 65):
        model(images(size=size)).sum().backward()
        counts.append(len(searches))
        assert wb.explain(model).peak_bytes <= wb.explain(model).unsplit_bytes / 4
    assert 0 < counts[0] == counts[-1]


@pytest.mark.parametrize("memory", [0.3, "6MiB"])
def test_a_detector_does_not_plan_its_backbone_again(searches, memory):
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = Chain(8, pool=False), nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))

        def forward(self, x, boxes):
            features = nn.functional.avg_pool2d(self.backbone(x), 8)
            return self.head(torchvision.ops.roi_align(features, boxes, 1).flatten(1)).square().mean()

    model, counts = wb.Exact(Detector(), memory=memory), []
    for count in (20, 31, 12, 57, 40, 25):
        boxes = torch.cat([torch.randint(32, (count, 1)), torch.rand(count, 2), 1 + torch.rand(count, 2)], 1)
        model(images(), boxes).backward()
        counts.append(len(searches))
    assert 0 < counts[1] == counts[-1]


def test_plans_and_so_gradients_repeat_to_the_bit():
    model, found = Residual(), []
    for twin in (model, model, copy.deepcopy(model)):
        graphs.clear()
        twin.zero_grad()
        wb.Exact(twin, memory=0.2)(images()).square().sum().backward()
        found.append((wb.explain(twin), [p.grad for p in twin.parameters()]))
    for report, gradients in found[1:]:
        assert report == found[0][0]
        torch.testing.assert_close(gradients, found[0][1], rtol=0, atol=0)


@pytest.mark.skipif(bool(native.missing), reason="needs the native kernel")
@pytest.mark.parametrize("settings", [{"memory": 0.3}, {"microbatch": 5}])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fusing_saves_passes_and_changes_no_bit(settings, layout, dtype, monkeypatch):
    model, found = Residual().to(memory_format=layout), []
    for fuser in (fusers.on, lambda _: None):
        monkeypatch.setattr(fusers, "on", fuser)
        graphs.clear()
        model.zero_grad()
        with Kernels() as kernels, torch.autocast("cpu", enabled=dtype is torch.bfloat16):
            wb.Exact(model, **settings)(images(size=13)).square().sum().backward()
        passes = {name: sum(kernels.rows[name]) for name in ("relu_", "clamp_", "add_")}
        found.append((passes, [p.grad for p in model.parameters()]))
    graphs.clear()
    (fused, ours), (plain, theirs) = found
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert fused["relu_"] + fused["clamp_"] < plain["relu_"] * (0.25 if dtype is torch.float32 else 0.7)
    assert (fused["add_"] < plain["add_"]) == (dtype is torch.float32)
