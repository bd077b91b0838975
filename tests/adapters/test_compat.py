"""Programs written for fairscale and torchgpipe, after changing their import."""

import copy
import pickle
from functools import partial

import pytest
import torch
from fairscale.nn import Pipe
from fairscale.nn.pipe.batchnorm import DeferredBatchNorm as Original
from timm.layers import BatchNormAct2d
from torch import nn
from torchgpipe import GPipe

import wholebatch as wb
from batchnorm.test_checkpointing import KINDS, plain_network
from support.oracle import close, loss, network, randomised, same_buffers, same_step, skewed, step, unrecorded, updates
from wholebatch.compat import DeferredBatchNorm, is_recomputing, patch_batchnorm, patch_deferred_batch_norm

defer = DeferredBatchNorm.convert_deferred_batch_norm


def twins(model):
    model = randomised(model).double()
    return model, copy.deepcopy(model)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("kind", KINDS)
def test_patch_batchnorm_records_once(kind):
    model, oracle = twins(plain_network())
    patch_batchnorm(model)
    same_step(model, oracle, torch.randn(3, 3, 2, 2).double(), KINDS[kind](model))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_patch_batchnorm_ignores_a_plain_no_grad(mode, compiled):
    model, x = network(), torch.randn(3, 3, 2, 2)
    patch_batchnorm(model)
    forward = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    with mode():
        forward(x)
    assert updates(model) == [0, 0]
    forward(x)
    assert updates(model) == [1, 1]


def test_patch_handles_undo_only_their_own_work():
    model = nn.Sequential(nn.BatchNorm1d(3), wb.BatchNorm1d(3), nn.BatchNorm1d(3))
    model[2].disable_patch_batchnorm = True
    first, second = patch_batchnorm(model), patch_batchnorm(model)
    for handles, expected in ((first + first, [0, 0, 1]), (second, [1, 1, 2])):
        for handle in handles:
            handle.remove()
        with torch.no_grad():
            model(torch.randn(4, 3))
        assert updates(model) == expected
    assert [type(layer) for layer in model] == [nn.BatchNorm1d, wb.BatchNorm1d, nn.BatchNorm1d]


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant", "fairscale", "by hand"])
def test_is_recomputing(kind):
    seen, model = [], nn.Sequential(nn.Tanh())
    model[0].register_forward_pre_hook(lambda *_: seen.append(is_recomputing()))
    step(KINDS[kind](model), torch.randn(3))
    assert seen == [False, True]


@pytest.mark.parametrize("shape", [(3,), (3, 2), (3, 2, 2, 2, 2)], ids=str)
def test_deferred_updates_on_every_third_forward(device, shape):
    layer = DeferredBatchNorm(3, momentum=None, chunks=3).to(device).double()
    oracle = nn.BatchNorm1d(3, momentum=None).to(device).double()
    for _ in range(2):
        pieces = skewed([4, 2, 3], *shape, device=device)
        rows = torch.cat(pieces).movedim(1, -1).reshape(-1, 3)
        layer(pieces[0].requires_grad_()), layer(pieces[1])
        pending = rows[: len(rows) * 6 // 9]
        assert (layer.chunks, layer.tracked, layer.counter) == (3, 2, len(pending))
        close(layer.sum, pending.sum(0))
        close(layer.sum_squares, pending.square().sum(0))
        assert not layer.sum.requires_grad
        layer(pieces[2])
        oracle(rows)
        same_buffers(layer, oracle)
        assert (layer.tracked, layer.counter, layer.sum.tolist()) == (0, 0, [0, 0, 0])


def test_deferred_is_right_where_the_original_is_not():
    x = torch.randn(64, 3, 8, 8) + 1e4
    errors = []
    for layer in (DeferredBatchNorm(3, momentum=1.0, chunks=2), Original(3, momentum=1.0, chunks=2)):
        layer(x[:32]), layer(x[32:])
        errors.append((layer.running_var - x.double().var((0, 2, 3))).abs().max())
    assert errors[0] < 1e-3 < 0.5 < errors[1]


def test_the_deferred_converter():
    model = nn.Sequential(BatchNormAct2d(3), nn.BatchNorm2d(3, track_running_stats=False), nn.BatchNorm2d(3).eval())
    model, oracle = twins(model.append(model[0]))
    tensors = [*model.parameters(), *model.buffers()]
    assert defer(model, chunks=1) is model
    assert [isinstance(layer, DeferredBatchNorm) for layer in model] == [True, False, True, True]
    assert type(model[1]) is nn.BatchNorm2d
    same_step(model, oracle, torch.randn(4, 3, 2, 2).double())

    first = model[0]
    assert defer(first, chunks=1) is first
    assert defer(first, chunks=2) is not first
    defer(model, chunks=1000)
    assert (first.chunks, model[0].chunks, model[0] is model[3], model[2].training) == (1, 1000, True, False)
    assert list(map(id, tensors)) == list(map(id, [*model.parameters(), *model.buffers()]))
    assert pickle.loads(pickle.dumps(wb.convert(model)))[0].chunks == 1000
    assert type(wb.revert(model)[0]) is BatchNormAct2d


def test_a_lazy_layer_stays_deferred():
    layer = defer(nn.LazyBatchNorm1d(), chunks=2)
    layer(torch.randn(4, 3))
    assert (layer.tracked, updates(layer)) == (1, [0])


@pytest.mark.parametrize("chunks", [0, -1, 1.5, None])
def test_bad_chunks(chunks):
    for call in (partial(DeferredBatchNorm, 3), partial(defer, nn.BatchNorm1d(3))):
        with pytest.raises(ValueError, match="chunks"):
            call(chunks=chunks)


DEFERRALS = {
    "chunks": lambda model: defer(model, chunks=3),
    "until backward": lambda model: model.apply(patch_deferred_batch_norm),
}


@pytest.mark.parametrize("deferral", DEFERRALS)
def test_old_checkpoints_load(deferral):
    old = nn.Sequential(randomised(Original(3))).state_dict()
    old["0.counter"] = torch.tensor(0)
    model = DEFERRALS[deferral](nn.Sequential(nn.BatchNorm1d(3)))
    model.load_state_dict(old)
    assert torch.equal(model[0].running_var, old["0.running_var"])
    assert "0.sum" in old
    nn.Sequential(nn.BatchNorm1d(3)).load_state_dict(model.state_dict())


@pytest.mark.parametrize("deferral", DEFERRALS)
def test_a_window_overrides_their_commit_points(deferral):
    layer, oracle = twins(nn.BatchNorm1d(3))
    pieces = skewed([3] * 5, 3)
    with wb.accumulate(DEFERRALS[deferral](layer)):
        for x in pieces:
            step(layer, x)
    oracle(torch.cat(pieces))
    same_buffers(layer, oracle)


@pytest.mark.parametrize("trains", [True, False])
def test_patch_deferred_updates_at_the_next_backward(trains):
    layer, oracle = twins(nn.BatchNorm1d(3).requires_grad_(trains))
    model = nn.Sequential(layer, nn.ReLU(inplace=True), nn.Linear(3, 3), nn.BatchNorm1d(3, track_running_stats=False))
    model.double().apply(patch_deferred_batch_norm)
    assert type(model[3]) is nn.BatchNorm1d
    for count in range(2):
        pieces = skewed([3, 4], 3)
        total = sum(loss(model(x)) for x in pieces)
        assert (layer.counter.item(), updates(layer)) == (7, [count])
        close(layer.sum, torch.cat(pieces).sum(0))
        total.backward()
        oracle(torch.cat(pieces))
        same_buffers(layer, oracle)


@pytest.mark.parametrize("checkpoint", ["always", "except_last", "never"])
@pytest.mark.parametrize("deferral", [*DEFERRALS, "window"])
@pytest.mark.parametrize("engine", [Pipe, GPipe])
def test_inside_real_pipelines(engine, deferral, checkpoint):
    model, oracle = twins(plain_network())
    DEFERRALS.get(deferral, wb.convert)(model)
    pipeline = engine(model, balance=[3, 2], devices=["cpu", "cpu"], chunks=3, checkpoint=checkpoint)
    for _ in range(2):
        x = torch.cat(skewed([3, 3, 2], 3, 2, 2))
        if deferral == "window":
            with wb.accumulate(pipeline):
                step(pipeline, x)
        else:
            step(pipeline, x)
        # Each layer's oracle is the stock layer on everything that it saw.
        with unrecorded(oracle):
            seen = torch.cat([oracle[:4](piece) for piece in x.chunk(3)])
        oracle[:2](x), oracle[4](seen)
        same_buffers(model, oracle)
