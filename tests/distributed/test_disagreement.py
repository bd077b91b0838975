"""Ranks that disagree get an error that names the layer, and store nothing."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import wholebatch as wb
from support.oracle import pair, same_buffers, skewed, snapshot, step, unchanged, updates
from support.pool import on_ranks


def layers(sync):
    return wb.convert(
        nn.ModuleDict({"a": nn.BatchNorm1d(3), "b": nn.BatchNorm1d(3), "c": nn.BatchNorm1d(40)}), sync=sync
    )


def run(layer):
    return step(layer, torch.randn(4, layer.num_features))


@pytest.mark.parametrize("warm", [0, 4], ids=["first step", "later"])
@pytest.mark.parametrize("other", ["b", "c"], ids=["same width", "other width"])
@pytest.mark.parametrize("sync", ["running", "full"])
@on_ranks(3)
def test_different_layers(rank, sync, other, warm):
    model = layers(sync)
    for _ in range(warm):
        run(model["a"])
    before = snapshot(model)
    with pytest.raises(wb.WholebatchError, match="disagree") as caught:
        run(model[other if rank == 1 else "a"])
    assert all(f"layer {path!r}" in str(caught.value) for path in ("a", other))
    assert unchanged(model, before)
    if warm:  # a collective was abandoned in flight
        with pytest.raises(wb.WholebatchError, match="cannot use its process group"):
            run(model["a"])
    else:
        run(model["a"])
        assert updates(model) == [1, 0, 0]


@on_ranks(2)
def test_different_widths_at_a_commit(rank):
    model = wb.convert(nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(4 + rank)), sync="running")
    window = wb.accumulate(model).open()
    run(model[0])
    with pytest.raises(wb.WholebatchError, match=rf"this one is at layer '1' \(update, {4 + rank} channels\)"):
        window.close()
    with wb.accumulate(model[0]):
        pass
    assert updates(model) == [0, 0]


@on_ranks(2)
def test_layers_with_no_path_and_a_skipped_backward(rank):
    pair_of_layers = [wb.BatchNorm1d(3, sync="full") for _ in range(2)]
    run(pair_of_layers[0]), run(pair_of_layers[1])
    with pytest.raises(wb.WholebatchError, match=f"at BatchNorm layer #{rank + 1}"):
        run(pair_of_layers[rank])
    model = layers("full")
    y = model["a"](torch.randn(4, 3))
    with pytest.raises(wb.WholebatchError, match=r"layer 'a' \(backward"):
        y.sum().backward() if rank else model["a"](torch.randn(4, 3))


@pytest.mark.parametrize("warm", [0, 4], ids=["first step", "later"])
@on_ranks(2)
def test_a_rank_that_stops_early(rank, warm):
    model = wb.convert(layers("off"), sync="full", group=dist.new_group(timeout=timedelta(seconds=6)))
    for _ in range(warm):
        run(model["a"])
    if rank == 0:
        with pytest.raises(wb.WholebatchError, match=r"layer 'a'.*timeout \(0:00:06\)"):
            run(model["a"])
    assert updates(model) == [warm, 0, 0]


@on_ranks(3, dies=2, timeout=15)
def test_a_rank_that_is_killed(rank):
    model = layers("running")
    for _ in range(4):
        with wb.accumulate(model):
            run(model["a"])
    dist.barrier()
    if rank == 2:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(wb.WholebatchError, match=r"layer 'a'.*was killed"), wb.accumulate(model):
        run(model["a"])
    assert updates(model) == [4, 0, 0]


@on_ranks(2)
def test_slow_ranks_and_changing_orders_are_no_disagreement(rank):
    model, oracle = pair(nn.ModuleList(nn.BatchNorm1d(2 + i) for i in range(3)), sync="full")
    for turn, index in enumerate([0] * 5 + torch.randint(3, (60,)).tolist()):
        time.sleep(1.5 if turn == 4 and rank else 0)
        pieces = skewed([2, 3], 2 + index)
        model[index](pieces[rank]), oracle[index](torch.cat(pieces))
    same_buffers(model, oracle)
