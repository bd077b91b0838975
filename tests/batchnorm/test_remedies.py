"""Doing what an error says leads to no other error. More remedies are tried beside the tests of their features."""

import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from support.oracle import updates
from support.pool import on_ranks


class Unfaithful(nn.BatchNorm1d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, training=self.training)


def awkward():
    return nn.Sequential(nn.BatchNorm1d(4), Unfaithful(4), Unfaithful(4))


def in_window(model):
    with wb.accumulate(model):
        model(torch.randn(8, 4)), model(torch.randn(8, 4))


def masked(model):
    with wb.masked(model, torch.arange(8) < 5):
        model(torch.randn(8, 4))


def replica(layer):
    """As nn.DataParallel makes one."""
    made = layer._replicate_for_data_parallel()
    made.weight, made.bias = layer.weight * 1, layer.bias * 1
    return made


def refusal(action, *args):
    with pytest.raises(wb.WholebatchError) as caught:
        action(*args)
    return str(caught.value)


@pytest.mark.parametrize(
    "action",
    [
        wb.convert,
        in_window,
        masked,
        lambda model: wb.recalibrate(model, [torch.randn(8, 4)]),
        wb.compat.DeferredBatchNorm.convert_deferred_batch_norm,
    ],
)
def test_one_skip_covers_every_layer_that_cannot_be_converted(action):
    model = awkward()
    wb.convert(model, skip=eval(re.search(r"skip=(\[.*?\])", refusal(action, model))[1]))
    action(model)
    assert [hasattr(layer, "sync") for layer in model] == [True, False, False]


def test_opting_out_of_the_patch():
    model = awkward()
    for path in eval(re.search(r"on each of (\[.*?\])", refusal(wb.compat.patch_batchnorm, model))[1]):
        model.get_submodule(path).disable_patch_batchnorm = True
    assert len(wb.compat.patch_batchnorm(model)) == 1


def test_audits_line_for_a_model_with_such_layers():
    with wb.audit(model := awkward()) as report:
        model(x := torch.randn(8, 4)), model(x)
    exec(f"{report.findings[0].remedy}\n    model(x), model(x)", {"wholebatch": wb, "model": model, "x": x})
    assert updates(model)[0] == 2 + 1
    assert "super().forward" in report.findings[1].remedy


def test_data_parallel_around_a_deferred_layer():
    layer = wb.compat.DeferredBatchNorm(4, chunks=3)
    assert "accumulate(model)" in refusal(layer._replicate_for_data_parallel)
    with wb.accumulate(wb.convert(layer, sync="off")):
        replica(layer)(torch.randn(8, 4))
    assert updates(layer) == [1]


def test_a_mask_that_is_overwritten_before_backward():
    def run(model, x, mask):
        with wb.masked(model, mask):
            return model(x).sin()

    layer, x, mask = wb.BatchNorm1d(4), torch.randn(8, 4, requires_grad=True), torch.arange(8) < 5
    with wb.masked(layer, mask):
        y = checkpoint(lambda x: layer(x).sin(), x, use_reentrant=True)
    mask.logical_not_()
    assert "pass a copy of the mask" in refusal(y.sum().backward)
    y = checkpoint(run, layer, x, mask.clone(), use_reentrant=True)
    mask.logical_not_()
    y.sum().backward()
    assert x.grad.any(1).tolist() == [False] * 5 + [True] * 3


def test_reverting_a_class_that_is_built_on_ours():
    class Own(wb.BatchNorm1d):
        pass

    layer = Own(4)
    assert "state_dict" in refusal(wb.revert, layer)
    nn.BatchNorm1d(4).load_state_dict(layer.state_dict())


def test_a_setting_that_is_read_only():
    layer = wb.BatchNorm1d(4)
    with pytest.raises(AttributeError, match=r"convert\(model, sync=\.\.\., group="):
        layer.group = 1
    assert wb.convert(layer, sync="full", group=1).group == 1


@on_ranks(2)
def test_among_ranks(rank):
    group, x = torch.distributed.new_group(), torch.randn(3, 4)
    layer = pickle.loads(pickle.dumps(wb.BatchNorm1d(4, sync="full", group=group)))
    assert "convert(model, sync=..., group=...)" in refusal(layer, x)
    wb.convert(layer, sync="full", group=group)(x)
    assert "Exact" not in refusal(layer, x[:rank])
    assert "sync='off'" in refusal(layer._replicate_for_data_parallel)
    with wb.accumulate(wb.convert(layer, sync="off")):
        replica(layer)(x)
    assert updates(layer) == [2]
