"""`recalibrate`."""

import copy

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn

import wholebatch as wb
from support.oracle import close, network, randomised, same_buffers, same_step, skewed, snapshot, unchanged, updates
from support.pool import identical_everywhere, on_ranks


def check(model, stock, batches):
    """Each layer holds the mean and unbiased variance of all that its stock twin sees in training."""
    stock, seen = copy.deepcopy(stock).train(), {}
    for path, layer in stock.named_modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.register_forward_pre_hook(lambda _, args, path=path: seen.setdefault(path, []).append(args[0]))
    for x in batches:
        stock(x)
    for path, inputs in seen.items():
        variance, mean = torch.var_mean(torch.cat(inputs), (0, 2, 3))
        close(model.get_submodule(path).running_mean, mean)
        close(model.get_submodule(path).running_var, variance)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("prepare", [wb.convert, lambda m: m, lambda m: wb.compat.patch_batchnorm(m) and m])
def test_pooled_by_count_and_nothing_else_changes(device, prepare, training):
    stock = randomised(network()).to(device).double()
    model = prepare(copy.deepcopy(stock)).train(training)
    model[1].running_var.fill_(torch.nan)
    batches, kind = skewed([7, 2, 0, 4], 3, 2, 2, device=device), type(model[1])
    assert wb.recalibrate(model, iter(batches)) is model
    check(model, stock, batches)
    assert (type(model[1]), model[1].training, model[1].momentum, updates(model)) == (kind, training, 0.1, [0, 0])
    averaged = copy.deepcopy(stock)
    update_bn(batches, averaged)
    assert not torch.allclose(averaged[1].running_var, model[1].running_var, rtol=0.1)


def test_frozen_reused_and_unreached_layers():
    layers = randomised(nn.ModuleList(nn.BatchNorm1d(3) for _ in range(3))).double()
    layers[0].eval()
    before, batches = snapshot(layers[::2]), skewed([3, 4], 3)
    wb.recalibrate(layers, batches, forward=lambda m, x: (m[0](x), m[1](x), m[1](x * 2)))
    assert unchanged(layers[::2], before)
    close(layers[1].running_var, torch.cat([*batches, *(x * 2 for x in batches)]).var(0))


def test_a_training_wrapper_around_an_eval_model_is_not_passed_over_in_silence():
    model, batches = network().double(), skewed([3, 4], 3, 2, 2)
    wrapper = nn.Sequential(copy.deepcopy(model).eval())
    with pytest.warns(UserWarning, match=r"model\.eval\(\)"):
        wb.recalibrate(wrapper, batches)
    same_buffers(wrapper[0], model)
    check(wb.recalibrate(wrapper.eval(), batches)[0], model, batches)


def test_only_batch_norm_changes_mode_and_averaged_and_exact_models_work():
    stock = nn.Sequential(BatchNormAct2d(3), nn.BatchNorm2d(3)).double()
    model = copy.deepcopy(stock)
    model[0].drop, batches = nn.Dropout(), skewed([3, 4], 3, 2, 2)
    check(wb.recalibrate(AveragedModel(model).eval(), batches).module, stock, batches)
    check(wb.recalibrate(wb.Exact(model.eval(), 1), batches), stock, batches)


@pytest.mark.parametrize("form", [lambda x: x, lambda x: (x, "label"), lambda x: [x], lambda x: {"input": x}])
def test_batch_formats(form):
    model, batches = network().double(), skewed([3, 4], 3, 2, 2)
    check(wb.recalibrate(model, map(form, batches)), model, batches)


def test_masks_apply():
    layer, x = wb.BatchNorm1d(3), torch.randn(6, 3)
    with wb.masked(layer, torch.arange(6) < 4):
        wb.recalibrate(layer, [x])
    close(layer.running_var, x[:4].var(0))


@pytest.mark.parametrize("prepare", [wb.convert, lambda model: model])
def test_an_exception_part_way(prepare):
    oracle = randomised(network()).double()
    model, x = prepare(copy.deepcopy(oracle)).eval(), torch.randn(3, 3, 2, 2).double()
    with pytest.raises(TypeError):
        wb.recalibrate(model, [x, "not a batch"])
    assert not any(module.training for module in model.modules())
    same_buffers(model, oracle)
    same_step(model.train(), oracle, x)


def test_non_finite_statistics_are_not_stored():
    layer = nn.BatchNorm1d(3)
    before = snapshot(layer)
    with pytest.warns(UserWarning, match="not finite"):
        wb.recalibrate(layer, [torch.randn(4, 3), torch.randn(4, 3) / 0])
    assert unchanged(layer, before)


def test_progress(capsys):
    for progress in (None, False, True):
        wb.recalibrate(nn.BatchNorm1d(3), torch.randn(5, 4, 3), progress=progress)
        assert ("5/5" in capsys.readouterr().err) == bool(progress)


def test_refusals():
    layer, batches = wb.BatchNorm1d(3), [torch.randn(4, 3)]
    before = snapshot(layer)
    for arguments, options in [([], {}), (3, {}), (batches, {"sync": "full"}), (batches, {"forward": 1})]:
        with pytest.raises(ValueError, match=r"batches|sync|forward"):
            wb.recalibrate(layer, arguments, **options)
    for block in (wb.accumulate, wb.paused):
        with block(layer), pytest.raises(wb.WholebatchError, match="cannot recalibrate"):
            wb.recalibrate(layer, batches)
    assert unchanged(layer, before)


@pytest.mark.parametrize("sync", [None, "full"])
@on_ranks(3)
def test_ranks_whose_loaders_differ_in_length(rank, device, sync):
    stock = network().to(device).double()
    model = wb.convert(copy.deepcopy(stock), sync=sync) if sync else copy.deepcopy(stock)
    batches = skewed([3, 4, 2, 5], 3, 2, 2, device=device)
    mine = [batches[:3], [], batches[3:]][rank]
    wb.recalibrate(nn.parallel.DistributedDataParallel(model), mine)
    check(model, stock, batches)
    assert identical_everywhere(model)
    if rank == 0:
        check(wb.recalibrate(model, mine, sync=False), stock, mine)
    with pytest.raises(ValueError, match="no batches"):
        wb.recalibrate(model, [])


@on_ranks(2)
def test_batches_go_to_the_device_that_ddp_would_send_them_to(rank, device):
    model, batches = network().to(device).double(), skewed([3, 4], 3, 2, 2)
    wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    wrapped.device_ids = [0]  # which DDP's constructor accepts only for a GPU
    wb.recalibrate(wrapped, [{"input": x} for x in batches], sync=False)
    check(wrapped.module, model, [x.to(device) for x in batches])


def test_a_forward_that_never_calls_the_model_warns():
    model = network()
    before = snapshot(model)
    with pytest.warns(UserWarning, match="must call the model"):
        wb.recalibrate(model, [torch.randn(4, 3, 2, 2)], forward=lambda model, batch: batch)
    assert unchanged(model, before)
