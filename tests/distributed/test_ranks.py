"""Synchronised layers on real gloo ranks, against the oracle on all ranks' samples."""

import copy
import os
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from support.oracle import (
    READS,
    close,
    loss,
    network,
    operators,
    pair,
    same_buffers,
    same_gradients,
    same_step,
    skewed,
    snapshot,
    step,
    unchanged,
    unrecorded,
    updates,
)
from support.pool import identical_everywhere, on_ranks, sum_gradients
from wholebatch import compat


def check_step(model, oracle, pieces, index, forward=None, group=None, dtype=None):
    """This rank takes `pieces[index]`, and the oracle takes them all."""
    model.zero_grad(), oracle.zero_grad()
    ours = step(model if forward is None else forward, pieces[index])
    for actual, expected in zip(ours, step(oracle, torch.cat(pieces).double()), strict=True):
        close(actual, expected.split([len(x) for x in pieces])[index], dtype)
    sum_gradients(model, group)
    same_gradients(model, oracle, dtype)
    same_buffers(model, oracle, dtype)


@pytest.mark.parametrize("sizes", [(13, 3), (0, 4), (1, 0, 2), (2, 1, 5, 3)], ids=str)
@on_ranks()
def test_full_equals_the_oracle(rank, device, sizes):
    for backend, dtype in [("auto", torch.float64), ("native", torch.float32), ("portable", torch.float32)]:
        wb.set_backend(backend)
        for options in ({}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}):
            model, oracle = pair(network(**options), dtype, device, sync="full")
            for layout in (torch.contiguous_format, torch.channels_last):
                pieces = [x.to(memory_format=layout) for x in skewed(sizes, 3, 4, 5, dtype=dtype, device=device)]
                check_step(model, oracle, pieces, rank)
            assert identical_everywhere(model)


@on_ranks(2)
def test_different_image_sizes_and_strides(rank, device):
    layer, oracle = pair(nn.BatchNorm2d(3), torch.float32, device, sync="full")
    pieces = [torch.randn(2, 3, 4, 5, device=device), torch.randn(3, 3, 2, 14, device=device)[..., ::2] + 3]
    rows = [x.movedim(1, -1).reshape(-1, 3, 1, 1) for x in pieces]
    shape = pieces[rank].movedim(1, -1).shape

    def forward(x):
        return layer(x.view(shape).movedim(-1, 1).repeat_interleave(2, -1)[..., ::2]).movedim(1, -1).reshape(x.shape)

    check_step(layer, oracle, rows, rank, forward)


@on_ranks(3)
def test_too_few_samples_are_judged_on_the_total(rank):
    for dtype in (torch.float64, torch.float32):
        model, oracle = pair(nn.Sequential(nn.BatchNorm1d(3)), dtype, sync="full")
        before = snapshot(model)
        with pytest.raises(ValueError, match="layer '0' saw 1 value per channel over all ranks"):
            model(torch.ones(int(rank == 1), 3, dtype=dtype))
        step(model, torch.ones(0, 3, dtype=dtype))
        assert not any(parameter.grad.any() for parameter in model.parameters())
        assert unchanged(model, before)
        check_step(model, oracle, skewed([1, 1, 1], 3, dtype=dtype), rank)


@pytest.mark.parametrize("backend", ["native", "portable"])
@on_ranks(2)
def test_16_bit_input_models_and_large_counts(rank, device, backend):
    wb.set_backend(backend)
    for dtype in (torch.float16, torch.bfloat16):
        for model_dtype in (dtype, torch.float32):
            layer, oracle = pair(nn.BatchNorm1d(2), model_dtype, device, sync="full")
            pieces = [x * 10 + 100 for x in skewed([70, 3], 2, 1000, dtype=dtype, device=device)]
            y = layer(pieces[rank])
            assert y.dtype == dtype
            close(y, oracle(torch.cat(pieces).double()).split([70, 3])[rank])
            same_buffers(layer, oracle)
            check_step(layer, oracle, skewed([7, 3], 2, 20, dtype=dtype, device=device), rank, dtype=dtype)


@on_ranks(2)
def test_autocast(rank, device):
    model, oracle = pair(network()[:2], torch.float32, device, sync="full")
    pieces = skewed([5, 3], 3, 4, 4, dtype=torch.float32, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        y, _ = step(model, pieces[rank])
    assert y.dtype == torch.bfloat16
    close(y, oracle(torch.cat(pieces).double()).split([5, 3])[rank])
    same_buffers(model, oracle, torch.bfloat16)


@pytest.mark.parametrize("sync", ["running", "full"])
@on_ranks(2)
def test_a_large_mean_and_one_ranks_inf(rank, device, sync):
    layer = wb.BatchNorm1d(3, momentum=1.0, sync=sync).to(device)
    x = torch.randn(2, 200, 3, 20, device=device) + 1e4
    layer(x[rank])
    assert (layer.running_var - x.double().var((0, 1, 3))).abs().max() < 1e-3
    before = snapshot(layer)
    layer(x[rank] / rank)
    assert unchanged(layer, before)


@pytest.mark.parametrize("sizes", [(4, 2), (3, 0, 1)], ids=str)
@on_ranks()
def test_a_gradient_penalty(rank, device, sizes):
    def penalty(model, x):
        return torch.autograd.grad(loss(model(x)), x, create_graph=True)[0].square()

    for dtype in (torch.float64, torch.float32):
        model, oracle = pair(network(), dtype, device, sync="full")
        pieces = skewed(sizes, 3, 2, 2, dtype=dtype, device=device)
        _, dx = step(partial(penalty, model), pieces[rank])
        close(dx, step(partial(penalty, oracle), torch.cat(pieces).double())[1].split(sizes)[rank])
        sum_gradients(model)
        same_gradients(model, oracle)


@on_ranks(3)
def test_running_normalises_locally_and_pools(rank, device):
    model, oracle = pair(
        nn.ModuleList(nn.BatchNorm1d(3, momentum=None) for _ in range(3)), device=device, sync="running"
    )
    pieces = skewed([4, 0, 2], 3, device=device)
    close(model[0](pieces[rank]), copy.deepcopy(oracle[0])(pieces[rank]))
    oracle[0](torch.cat(pieces))
    same_buffers(model, oracle)

    # Ranks make different numbers of forwards; only the last sees the second layer, and none the third.
    pieces = skewed([4, 3, 2], 3, device=device)
    with wb.accumulate(model):
        for x in [pieces[:2], [], pieces[2:]][rank]:
            model[0](x)
        if rank == 2:
            model[1](pieces[0])
    oracle[0](torch.cat(pieces)), oracle[1](pieces[0])
    same_buffers(model, oracle)
    assert identical_everywhere(model)


@pytest.mark.parametrize("reentrant", [True, False])
@on_ranks(3)
def test_ranks_and_micro_batches_and_checkpointing(rank, device, reentrant):
    model, oracle = pair(network(), device=device, sync="full")
    rounds = [skewed(sizes, 3, 2, 2, device=device) for sizes in ([3, 1, 2], [0, 4, 1], [2, 2, 0])]
    seen = []
    with wb.accumulate(model), unrecorded(oracle):
        for pieces in rounds:
            check_step(model, oracle, pieces, rank, partial(checkpoint, model, use_reentrant=reentrant))
            seen.append(oracle[:4](torch.cat(pieces)))
    oracle[:2](torch.cat([x for pieces in rounds for x in pieces])), oracle[4](torch.cat(seen))
    same_buffers(model, oracle)


@pytest.mark.parametrize(
    ("order", "backend"),
    [("plain", "aot_eager"), ("around", "aot_eager"), ("inside", "aot_eager"), ("plain", "inductor")],
)
@on_ranks(2)
def test_compiled(rank, device, order, backend):
    from batchnorm.test_compile import ORDERS, compiled

    torch.compiler.reset()
    model, oracle = pair(network(), torch.float32, device, sync="full")
    forward = ORDERS[order](model, partial(compiled, backend=backend))
    for stance in ("default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            check_step(model, oracle, skewed([5, 3], 3, 4, 4, dtype=torch.float32, device=device), rank, forward)

    layer, oracle = pair(nn.BatchNorm1d(3), device=device, sync="running")
    pieces = skewed([5, 3], 3, device=device)
    compiled(layer)(pieces[rank]), oracle(torch.cat(pieces))
    same_buffers(layer, oracle)


def collectives(run):
    """The kind of each collective that `run` makes, and the number of values that this rank gives it."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as recording:
        run()
    events = [event for event in recording.events() if event.name.startswith("gloo:")]
    return [(event.name[5:], torch.Size(event.input_shapes[0]).numel()) for event in events]


@pytest.mark.parametrize("sizes", [[2, 2], [2, 5, 3]])
@on_ranks()
def test_collectives_are_counted(rank, sizes):
    adding = "all_gather" if len(sizes) == 2 else "all_reduce"

    def train(model, x):
        with wb.accumulate(model):
            step(model, x), step(model, x)

    for scale in (1, 25):
        x = torch.randn(scale * sizes[rank], 3, 2, 2)
        full, running, off = (wb.convert(network(), sync=sync) for sync in ("full", "running", "off"))
        one_step = [("all_gather", 3 * 4), ("all_gather", 3 * 5), (adding, 2 * 5), (adding, 2 * 4)]
        assert collectives(partial(train, full, x)) == one_step * 2
        assert collectives(partial(train, running, x)) == [("all_gather", 3 * 9)]
        assert collectives(partial(step, running, x)) == one_step[:2]
        assert collectives(partial(train, off, x)) == []
        assert collectives(partial(step, full.eval(), x)) == []
        with wb.paused(running):
            assert collectives(partial(step, running, x)) == []


@pytest.mark.parametrize("sync", ["running", "full"])
@on_ranks(2)
def test_a_steady_step_neither_reads_back_nor_asks_the_store(rank, sync):
    wb.set_backend("portable")
    model, x = wb.convert(network(momentum=None), sync=sync), torch.randn(3, 3, 2, 2)

    def train():
        with wb.accumulate(model):
            step(model, x), step(model, x)

    for _ in range(3):
        train()
    wb._distributed.ranks.lockstep(dist.group.WORLD)._store = None
    assert not READS & operators(train).keys()
    assert updates(model) == [4, 4]


@pytest.mark.parametrize("sync", ["running", "full"])
@on_ranks(2)
def test_one_rank_may_evaluate_or_abandon_a_window_alone(rank, sync):
    model, oracle = pair(network(), sync=sync)
    if rank == 0:
        same_step(model.eval(), oracle.eval(), torch.randn(3, 3, 2, 2).double())
        with pytest.raises(KeyError), wb.accumulate(model):
            raise KeyError
    assert identical_everywhere(model)


@pytest.mark.parametrize("kind", ["size", "ProcessGroup", "nn.SyncBatchNorm", "pickled size", "deepcopy"])
@on_ranks(4)
def test_groups(rank, device, kind):
    mine, _ = dist.new_subgroups(2)
    model, oracle = pair(network(), sync="full", group=2 if "size" in kind else mine)
    if kind == "nn.SyncBatchNorm":
        model = copy.deepcopy(wb.convert(nn.SyncBatchNorm.convert_sync_batchnorm(wb.revert(model), mine)))
        assert model[1].process_group is mine
    model = {"pickled size": lambda x: pickle.loads(pickle.dumps(x)), "deepcopy": copy.deepcopy}.get(kind, wb.convert)(
        model
    )
    pieces = skewed([3, 1, 2, 4], 3, 2, 2, device=device)
    check_step(model.to(device), oracle.to(device), pieces[rank // 2 * 2 :][:2], rank % 2, group=mine)


@on_ranks(4)
def test_a_window_over_layers_with_different_groups(rank):
    model, oracle = pair(nn.ModuleList(nn.BatchNorm1d(3) for _ in range(3)))
    pieces = skewed([3, 5, 2, 4], 3)
    for layer, expected, size in zip(model, oracle, (1, 2, 4), strict=True):
        wb.convert(layer, sync="running", group=size)
        expected(torch.cat(pieces[rank // size * size :][:size]))
    with wb.accumulate(model):
        for layer in model:
            layer(pieces[rank])
    same_buffers(model, oracle)


@on_ranks(3)
def test_bad_and_lost_groups(rank):
    model = network()
    with pytest.raises(ValueError, match="group=2 does not divide the world size, 3"):
        wb.convert(model, sync="full", group=2)
    assert type(model[1]) is nn.BatchNorm2d
    some = dist.new_group([0, 1])
    if rank == 2:
        with pytest.raises(ValueError, match="not a member"):
            wb.convert(model, sync="full", group=some)

    pieces = skewed([2, 3, 4], 3, 2, 2)
    for sync in ("running", "full"):
        model, oracle = pair(network(), sync=sync, group=dist.group.WORLD)
        model = pickle.loads(pickle.dumps(model))
        close(model.eval()(pieces[0]), oracle.eval()(pieces[0]))
        with pytest.raises(wb.WholebatchError, match="layer '1' lost its ProcessGroup"):
            model.train()(pieces[rank])
    check_step(wb.convert(model, sync="full"), oracle.train(), pieces, rank)


@pytest.mark.parametrize(("devices", "size", "groups"), [(None, 4, 1), (0, 2, 1), (2, 2, 1), (1, 1, 2)])
@on_ranks(4)
def test_naive_sync(rank, devices, size, groups):
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    mine, _ = dist.new_subgroups(size)
    for dims in (1, 2, 3):
        cls, oracle = getattr(compat, f"NaiveSyncBatchNorm{dims}d"), getattr(nn, f"BatchNorm{dims}d")(3, 0.1).double()
        layer = (
            cls(3, 0.1)
            if devices is None
            else cls(num_sync_devices=devices, global_sync=False, num_features=3, eps=0.1)
        )
        assert isinstance(layer, type(oracle))
        assert (layer.global_sync, layer.num_groups) == (devices is None, groups)
        assert layer.num_sync_devices == (None if devices is None else size)
        pieces = skewed([3, 1, 2, 4], 3, *[2] * dims)
        check_step(copy.deepcopy(layer).double(), oracle, pieces[rank // size * size :][:size], rank % size, group=mine)


@on_ranks(2)
def test_naive_sync_refusals(rank):
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    for devices, global_sync, words in [(2, True, "must be None"), (None, False, "needs"), (3, False, "not divide")]:
        with pytest.raises(ValueError, match=words):
            compat.NaiveSyncBatchNorm2d(num_features=3, num_sync_devices=devices, global_sync=global_sync)
    del os.environ["LOCAL_WORLD_SIZE"]
    with pytest.raises(ValueError, match="cannot be known"):
        compat.NaiveSyncBatchNorm2d(num_features=3, num_sync_devices=2, global_sync=False)
