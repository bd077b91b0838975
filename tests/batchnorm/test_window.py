"""`accumulate` and `paused`."""

import copy
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from support.interrupts import interrupted
from support.oracle import (
    close,
    loss,
    network,
    pair,
    same_buffers,
    same_step,
    skewed,
    snapshot,
    step,
    unchanged,
    updates,
)


def pooled(model, pieces):
    with wb.accumulate(model):
        for x in pieces:
            model(x)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_one_count_weighted_update_per_window(place, dtype, momentum):
    layer, oracle = pair(nn.BatchNorm1d(3, momentum=momentum), dtype, place)
    stock = copy.deepcopy(oracle)
    for sizes in ([7, 5, 3, 1], [2, 0, 4], [3], [2] * 40):
        pieces = skewed(sizes, 3, 2, dtype=dtype, device=place)
        before = snapshot(layer)
        with wb.accumulate(layer):
            for x in pieces:
                close(layer(x), stock(x.double()))
            assert unchanged(layer, before)
        oracle(torch.cat(pieces).double())
        same_buffers(layer, oracle)
    assert not torch.allclose(stock.running_var, oracle.running_var, rtol=0.1)


def test_layers_that_differ_in_every_way_commit_together(device):
    stock = nn.ModuleList(
        nn.BatchNorm1d(width, momentum=momentum)
        for width, momentum in [(2, 0.1), (3, None), (4, 0.5), (2, 0.1), (5, 0.1)]
    )
    model, oracle = pair(stock, device=device)
    model[2].float()
    for _ in range(2):
        calls = [
            skewed([3] * times, layer.num_features, device=device)
            for layer, times in zip(model, [1, 2, 40, 0, 2], strict=True)
        ]
        calls[4][1][0, 0] = torch.inf
        with wb.accumulate(model):
            for layer, pieces in zip(model, calls, strict=True):
                for x in pieces:
                    layer(x.to(layer.weight.dtype))
        for i in range(3):
            oracle[i](torch.cat(calls[i]))
    same_buffers(model, oracle)
    assert updates(model) == [2, 2, 2, 0, 0]


def test_layers_with_tied_buffers_both_update():
    model, oracle = pair(nn.ModuleList([nn.BatchNorm1d(3), nn.BatchNorm1d(3)]))
    for a, b in (model, oracle):
        b.running_mean, b.running_var, b.num_batches_tracked = a.buffers()
    pieces = skewed([3, 4], 3)
    with wb.accumulate(model):
        for layers in (model, oracle):
            layers[0](pieces[0]), layers[1](pieces[1])
    same_buffers(model, oracle)


def test_a_deeper_layer_pools_the_inputs_that_it_saw(device):
    model, oracle = pair(network(), device=device)
    seen = []
    model[3].register_forward_hook(lambda module, args, y: seen.append(y.detach()))
    pieces = skewed([4, 2, 3], 3, 2, 2, device=device)
    with wb.accumulate(model):
        for x in pieces:
            step(lambda x: checkpoint(model, x, use_reentrant=True), x)
    oracle[4](torch.cat(seen[::2]))
    same_buffers(model[4], oracle[4])


@pytest.mark.parametrize("shape", [(3,), (3, 8, 8)], ids=str)
def test_a_large_mean(place, shape):
    layer = (wb.BatchNorm1d if len(shape) == 1 else wb.BatchNorm2d)(3, momentum=1.0).to(place)
    x = torch.randn(256, *shape, device=place) + 1e4
    pooled(layer, x.split(64))
    expected = x.double().transpose(0, 1).flatten(1).var(1)
    assert (layer.running_var - expected).abs().max() < 1e-3


@pytest.mark.parametrize("shape", [(65536, 4), (8, 4, 112, 112)], ids=str)
@pytest.mark.not_emulated("the emulated kernel is the CPU's, whose sums drift where CUDA's do not")
def test_a_large_mean_in_many_channels_last_rows(place, shape):
    torch.set_num_threads(1)
    x = (torch.randn(shape, device=place) + 1e4).movedim(1, -1).contiguous().movedim(-1, 1)
    layer = (wb.BatchNorm1d if len(shape) == 2 else wb.BatchNorm2d)(4, momentum=1.0).to(place)
    for forward in (layer, wb.Exact(layer, len(x) // 2)):
        forward(x)
        assert (layer.running_var - x.double().transpose(0, 1).flatten(1).var(1)).abs().max() < 1e-3


def test_a_window_refuses_forwards_meant_for_other_buffers():
    layer, x = wb.BatchNorm1d(3), torch.randn(4, 3)
    others = {key: buffer.clone() for key, buffer in layer.named_buffers()}
    with wb.accumulate(layer), pytest.raises(wb.WholebatchError, match="replaced"):
        torch.func.functional_call(layer, others, x)
    assert updates(layer) == [0]


def test_data_parallel_replicas_pool_into_the_original_or_are_refused():
    layer, oracle = pair(nn.BatchNorm1d(3))
    pieces = skewed([3, 4], 3)
    with wb.accumulate(layer):
        for x in pieces:
            replica = layer._replicate_for_data_parallel()
            replica.weight, replica.bias, replica.running_mean = layer.weight, layer.bias, layer.running_mean.clone()
            replica(x)
    oracle(torch.cat(pieces))
    same_buffers(layer, oracle)
    with pytest.raises(wb.WholebatchError, match="DataParallel"):
        wb.compat.DeferredBatchNorm(3, chunks=2)._replicate_for_data_parallel()


def test_one_inf_drops_one_window(place):
    layer, oracle = pair(nn.BatchNorm1d(3), torch.float32, place)
    pieces = skewed([3, 4], 3, dtype=torch.float32, device=place)
    pooled(layer, [pieces[0], pieces[1] / 0])
    pooled(layer, pieces)
    oracle(torch.cat(pieces).double())
    same_buffers(layer, oracle)


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_exception_discards(error):
    model, oracle = pair(network())
    x = torch.randn(3, 3, 2, 2).double()

    def interrupted():
        with wb.accumulate(model):
            model[:2](x + 5)
            raise error

    with pytest.raises(error):
        interrupted()
    same_step(model, oracle, x)


def test_commit_discard_open_and_close():
    layer, oracle = pair(nn.BatchNorm1d(3))
    a, b, c, d = skewed([3, 4, 5, 2], 3)
    window = wb.accumulate(layer)
    window.open()
    layer(a), layer(b)
    window.commit()
    window.commit()
    layer(c)
    window.discard()
    layer(d)
    layer.eval()
    layer(a)
    window.close()
    window.close()
    oracle(torch.cat([a, b])), oracle(d)
    same_buffers(layer, oracle)
    window.open()
    layer.train()(a)
    window.close(commit=False)
    same_buffers(layer, oracle)
    with pytest.raises(wb.WholebatchError, match="not open"):
        window.commit()


def test_every_thread_sees_the_window():
    layer, oracle = pair(nn.BatchNorm1d(3))
    pieces = skewed([2, 3] * 100, 3)
    with wb.accumulate(layer), ThreadPoolExecutor(4) as pool:
        list(pool.map(layer, pieces))
    oracle(torch.cat(pieces))
    same_buffers(layer, oracle)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_leaves_the_window_and_the_pause_behind(duplicate):
    layer, oracle = pair(nn.BatchNorm1d(3))
    a, b = skewed([3, 4], 3)
    with wb.accumulate(layer):
        layer(a)
        assert layer.state_dict().keys() == oracle.state_dict().keys()
        with wb.paused(layer):
            twin = duplicate(layer)
        same_step(twin, copy.deepcopy(oracle), b)
    oracle(a)
    same_buffers(layer, oracle)


@pytest.mark.parametrize("reset", [lambda x: x.load_state_dict(x.state_dict()), lambda x: x.reset_running_stats()])
def test_loading_and_resetting_discard(reset):
    layer, oracle = pair(nn.BatchNorm1d(3))
    a, b = skewed([3, 4], 3)
    with wb.accumulate(layer):
        layer(a)
        reset(layer), reset(oracle)
        layer(b), oracle(b)
    same_buffers(layer, oracle)


def test_pending_moments_follow_the_layer_and_keep_their_precision(device):
    layer, oracle = pair(nn.BatchNorm1d(3))
    a, b = skewed([3, 4], 3)
    with wb.accumulate(layer):
        layer(a)
        layer.half().to(device).double()
        layer(b.to(device))
    oracle.half().double()(torch.cat([a, b]))
    same_buffers(layer, oracle)


def test_what_a_window_refuses():
    model = nn.Sequential(wb.BatchNorm1d(3), nn.BatchNorm1d(3))
    with pytest.raises(wb.WholebatchError, match=r"layer '1'.*not converted"):
        wb.accumulate(model).open()
    wb.convert(model)
    with wb.accumulate(model[1]):
        for refused in (lambda x: wb.accumulate(x).open(), wb.convert, wb.revert):
            with pytest.raises(wb.WholebatchError, match="layer '1' is in an open"):
                refused(model)
        model(torch.randn(4, 3))
        assert updates(model) == [1, 0]
    assert updates(model) == [1, 1]
    with pytest.raises(wb.WholebatchError, match="not list"):
        wb.accumulate([model])


def test_skipped_and_frozen_stock_layers_are_allowed():
    model = wb.convert(nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3)), skip=["1"])
    model = copy.deepcopy(model.append(nn.BatchNorm1d(3).eval()))
    pooled(model, torch.randn(2, 4, 3))
    assert updates(model) == [1, 2, 0]
    with wb.accumulate(model), pytest.raises(wb.WholebatchError, match=r"layer '2'.*not converted"):
        model.train()(torch.randn(4, 3))
    assert not model[2]._forward_pre_hooks


@pytest.mark.parametrize("prepare", [wb.convert, lambda model: model], ids=["converted", "stock"])
def test_paused_normalises_as_usual_and_nests(device, prepare):
    model = network().to(device).double()
    oracle = copy.deepcopy(model)
    prepare(model)
    x, before = torch.randn(3, 3, 2, 2, device=device).double(), snapshot(model)

    def interrupted():
        with wb.paused(model):
            with wb.paused(model[1]):
                model(x / 0)
            close(model(x), copy.deepcopy(oracle)(x))
            assert unchanged(model, before)
            raise KeyError

    with pytest.raises(KeyError):
        interrupted()
    same_step(model, oracle, x)


def test_paused_wins_over_a_window():
    layer, oracle = pair(nn.BatchNorm1d(3))
    a, b = skewed([3, 4], 3)
    with wb.accumulate(layer):
        layer(a)
        with wb.paused(layer):
            layer(b)
    oracle(a)
    same_buffers(layer, oracle)


def test_a_stock_checkpoint_may_cross_the_edge_of_a_pause():
    layer = nn.BatchNorm1d(3).double()
    x = torch.randn(5, 3).double().requires_grad_()
    with wb.paused(layer):
        y = checkpoint(layer, x, use_reentrant=False)
    loss(y).backward()
    close(x.grad, step(layer, x)[1])


def test_pausing_lazy_loaded_and_copied_stock_layers():
    layer, x = nn.LazyBatchNorm1d(), torch.randn(4, 3)
    trained = nn.BatchNorm1d(3)
    trained(x)
    with wb.paused(layer):
        layer(x)
        assert updates(layer) == [0]
        layer.load_state_dict(trained.state_dict())
        layer(x)
        twin = copy.deepcopy(layer)
    same_buffers(layer, trained)
    twin(x)
    assert updates(twin) == [2]


def test_ctrl_c_never_leaves_a_window_open():
    def run():
        with wb.accumulate(model):
            model(x)

    for at in itertools.count():
        model, x = wb.convert(network()).append(nn.BatchNorm2d(5).eval()), torch.randn(3, 3, 2, 2)
        if not interrupted(run, at):
            break
        before = updates(model)
        model.train()(x)
        assert updates(model) == [count + 1 for count in before]
    assert at > 50
