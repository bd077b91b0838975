"""The Triton back end against the oracle: on the GPU if there is one, and otherwise in Triton's interpreter."""

import copy
import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from kernel.test_kernels import DTYPES, HARD, check_passes, expected_passes, layouts
from support.launches import launches
from support.oracle import (
    close,
    loss,
    network,
    pair,
    same_buffers,
    same_gradients,
    same_step,
    skewed,
    snapshot,
    step,
    unchanged,
)
from support.pool import on_ranks, sum_gradients

pytest.importorskip("triton")
from wholebatch._kernels import backends, stock_call, triton_statistics
from wholebatch._kernels import triton_passes as passes
from wholebatch._kernels.fused import tiling

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pytestmark = [pytest.mark.cuda] * (DEVICE.type == "cuda")
# Every vector width and tile; one part and several; tails in rows and in channels.
SHAPES = [(2, 1), (7, 3), (67, 37), (1300, 6), (300, 72), (3, 5, 15), (1, 2, 1201), (4, 33, 2, 2), (9, 8, 6, 5)]
SHAPES += [(3, 4, 32, 24), (2, 5, 3, 7, 9)]


@pytest.fixture(autouse=True)
def _triton():
    wb.set_backend("triton")


@pytest.fixture
def reshaped(monkeypatch):
    """Changes the constants by which kernels are launched."""

    def change(**constants):
        for key, value in constants.items():
            monkeypatch.setattr(tiling, key, value)
        passes._prepared.cache_clear()

    yield change
    passes._prepared.cache_clear()


def randn(*shape, dtype=torch.float32):
    return (torch.randn(*shape, device=DEVICE) * 2 + 3).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_passes(shape, dtype):
    for x in layouts(randn(torch.Size(shape).numel() + 1, dtype=dtype)[1:].view(shape)):
        check_passes(passes, x)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("programs", [1, 3])
def test_programs_that_take_many_tiles_with_offsets_of_either_width(programs, wide, reshaped):
    reshaped(_PROGRAMS=programs, _SUMMING_PROGRAMS=programs, _LONGEST_32_BIT=0 if wide else 2**31)
    for x in layouts(randn(7, 2, 15, 14)):
        check_passes(passes, x)


@pytest.mark.parametrize("data", sorted(HARD.keys() - {"squares overflow"}))
def test_it_keeps_float32_accuracy_on_hard_data(data, reshaped):
    reshaped(_PROGRAMS=2, _SUMMING_PROGRAMS=2)
    for x in layouts(HARD[data](torch.randn(24, 2, 30, 30)).to(DEVICE)):
        dy, weight = torch.randn_like(x), torch.ones(2, device=DEVICE)
        _, variance, y, dx, _, _ = expected_passes(x, dy, weight, weight)
        output, found = passes.forward(x, weight, weight, 1e-5)
        assert ((found[2] - variance).abs() <= 2e-6 * variance + 1e-15).all()
        assert (output - y).abs().max() <= 2e-6 * max(y.abs().max(), 1)
        assert (passes.backward(dy, x, found, weight, 1e-5)[0] - dx).abs().max() <= 2e-6 * dx.abs().max()


@pytest.mark.parametrize("count", [2, 70])
def test_the_merge_of_pieces_that_may_be_empty(count):
    pieces = skewed([i % 4 for i in range(1, count + 1)], 11, device=DEVICE)
    rows = [
        torch.stack([x.new_full((11,), len(x)), x.mean(0).nan_to_num(), x.var(0) if len(x) > 1 else x.sum(0) * 0])
        for x in pieces
    ]
    everything = torch.cat(pieces)
    close(
        triton_statistics.merge(torch.stack(rows).transpose(0, 1))[1:],
        torch.stack([everything.mean(0), everything.var(0)]),
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"momentum": 1.0}, {"affine": False}], ids=str)
def test_the_layer(options, dtype):
    for x in layouts(randn(4, 10, 2, 3, dtype=dtype)):
        layer, oracle = pair(nn.BatchNorm2d(10, **options), dtype, DEVICE)
        same_step(layer, oracle, x), same_step(layer, oracle, x * 2)


def test_a_layer_wider_than_the_updates_block():
    same_step(*pair(nn.BatchNorm1d(600, momentum=None), torch.float32, DEVICE), randn(4, 600))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e30])
def test_an_update_that_is_not_finite_is_dropped_in_every_channel(bad):
    layer, x = wb.BatchNorm1d(600).to(DEVICE), randn(4, 600)
    x[1, 599], before = bad, snapshot(layer)
    assert layer(x)[:, :599].isfinite().all()
    assert unchanged(layer, before)


def test_windows_checkpoints_masks_and_second_derivatives():
    model, oracle = pair(network(), torch.float32, DEVICE)
    pieces = skewed([3, 2], 3, 4, 4, dtype=torch.float32, device=DEVICE)
    same_step(model, oracle, pieces[0], lambda x: checkpoint(model, x, use_reentrant=False))
    for each in (model, oracle):
        x = pieces[1].to(each[0].weight).requires_grad_()
        torch.autograd.grad(loss(each(x)), x, create_graph=True)[0].square().sum().backward(inputs=[each[1].weight])
    close(model[1].weight.grad, oracle[1].weight.grad)

    layer, oracle = pair(nn.BatchNorm2d(3), torch.float32, DEVICE)
    with wb.accumulate(layer):
        layer(pieces[0]), layer(pieces[1])
    oracle(torch.cat(pieces).double())
    with wb.masked(layer, (torch.arange(5, device=DEVICE) < 3).view(5, 1, 1).expand(5, 4, 4)):
        close(step(layer, torch.cat(pieces))[1][:3], step(oracle, pieces[0].double())[1])
    same_buffers(layer, oracle)


def test_a_repeated_call_follows_its_tensors_and_settings():
    layer, oracle = pair(nn.BatchNorm2d(8), torch.float32, DEVICE)
    x = randn(4, 8, 4, 4)
    same_step(layer, oracle, x)
    call = layer._wholebatch.last_call
    layer.momentum = oracle.momentum = None
    same_step(layer, oracle, x + 1)
    assert layer._wholebatch.last_call is call is not None
    for each in (layer, oracle):
        each.weight.data, each.running_var = each.weight.data * 2, each.running_var + 1
    for other in (x, x[:3], *layouts(x)):
        same_step(layer, oracle, other), layer.zero_grad(), oracle.zero_grad()
    close(layer(x.half()), oracle(x.half().double()))
    for backend in ("auto", "triton"):
        wb.set_backend(backend)
        close(layer(x), oracle(x.double()))
    layer.weight.untyped_storage().resize_(0)
    with pytest.raises(wb.WholebatchError, match="allocated"):
        layer(x)


def test_results_repeat_exactly():
    for x in layouts(randn(8, 3, 40, 40)):
        runs = [step(wb.BatchNorm2d(3).to(DEVICE), x) for _ in range(3)]
        assert all(torch.equal(a, b) for run in runs for a, b in zip(run, runs[0], strict=True))


def layer_launches(**options):
    layer, x = wb.BatchNorm2d(4, **options).to(DEVICE), randn(8, 4, 32, 32).requires_grad_()
    dy = torch.ones_like(x)
    layer(x).backward(dy)  # which compiles the kernels
    return launches(lambda: torch.autograd.grad(layer(x), (x, *layer.parameters()), dy))


def test_a_layer_takes_6_launches():
    assert layer_launches() == dict.fromkeys(
        ("moments", "total_moments", "normalise", "update", "gradient_sums", "input_gradient"), 1
    )


@pytest.fixture
def automatic(monkeypatch):
    """Small inputs are left to stock's kernel, as they are by default on a GPU."""
    monkeypatch.setattr(backends, "is_automatic", lambda: True)


@pytest.mark.usefixtures("automatic")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_small_input_takes_stocks_kernel_and_our_update(momentum, dtype):
    for x in layouts(randn(4, 348, 2, 3, dtype=dtype)):
        layer, oracle = pair(nn.BatchNorm2d(348, momentum=momentum), dtype, DEVICE)
        same_step(layer, oracle, x), same_step(layer, oracle, x * 2)
    layer, x = wb.BatchNorm1d(8).to(DEVICE), randn(4, 8)
    assert "BatchNormBackward" in layer(x).grad_fn.name()
    x[1, 7], before = torch.nan, snapshot(layer)
    assert layer(x)[:, :7].isfinite().all()
    assert unchanged(layer, before)


@pytest.mark.usefixtures("automatic")
def test_small_and_large_inputs_share_windows_and_checkpoints(monkeypatch):
    monkeypatch.setattr(stock_call, "SMALL", 3 * 4 * 16 * 4)
    pieces = skewed([3, 5, 2], 4, 4, 4, dtype=torch.float32, device=DEVICE)
    layer, oracle = pair(nn.BatchNorm2d(4), torch.float32, DEVICE)
    deferred = wb.compat.DeferredBatchNorm.convert_deferred_batch_norm(copy.deepcopy(layer), 3)
    with wb.accumulate(layer):
        nodes = [layer(x).grad_fn.name() for x in pieces]
    assert ["BatchNormBackward" in name for name in nodes] == [True, False, True]
    for x in pieces:
        deferred(x)
    oracle(torch.cat(pieces).double())
    same_buffers(layer, oracle), same_buffers(deferred, oracle)
    for reentrant in (False, True):
        same_step(layer, oracle, pieces[0], functools.partial(checkpoint, layer, use_reentrant=reentrant))
    for each in (layer, oracle):
        each.running_var = each.running_var + 1
    same_step(layer, oracle, pieces[0])


@pytest.mark.usefixtures("automatic")
def test_a_deferred_layer_makes_the_blank_moments_of_a_batch_at_once():
    layer, oracle = pair(nn.BatchNorm2d(4), torch.float32, DEVICE)
    wb.compat.DeferredBatchNorm.convert_deferred_batch_norm(layer, 3)
    for sizes, blanks in (([2, 2, 2], None), ([2, 2, 2], 1), ([2, 2, 3], 2), ([3, 3, 3], 1), ([3, 2, 2], 1)):
        pieces = skewed(sizes, 4, 2, 2, dtype=torch.float32, device=DEVICE)
        found = launches(lambda pieces=pieces: [layer(x).sum().backward() for x in pieces])
        assert blanks in (None, found["blank"])
        oracle(torch.cat(pieces).double())
        same_buffers(layer, oracle)


@pytest.mark.usefixtures("automatic")
@pytest.mark.parametrize("how", ["pruned", "parametrized", "a property", "an attribute"])
def test_a_weight_that_is_not_the_registered_one_is_the_one_used(how):
    layer, oracle = pair(nn.BatchNorm2d(4), torch.float32, DEVICE)
    x = randn(4, 4, 2, 2)
    layer.__class__, oracle.__class__ = (type("Own", (type(each),), {}) for each in (layer, oracle))
    layer(x), oracle(x.double())
    for each in (layer, oracle):
        if how == "pruned":
            prune.custom_from_mask(each, "weight", torch.tensor([0, 1, 0, 1], device=DEVICE))
        elif how == "parametrized":
            parametrize.register_parametrization(each, "weight", nn.Softplus())
        elif how == "a property":
            type(each).weight = property(lambda x: 2 * x._parameters["weight"])
        else:
            vars(each)["weight"] = 3 * each.weight
    close(layer(x), oracle(x.double()))


@pytest.mark.parametrize("device", [DEVICE])
@on_ranks(2)
def test_a_synchronised_layer_is_right_and_takes_at_most_12(rank, device):
    wb.set_backend("triton")
    for sizes in ([5, 3], [1, 4], [0, 3]):
        model, oracle = pair(network(), torch.float32, device, sync="full")
        pieces = skewed(sizes, 3, 2, 2, dtype=torch.float32, device=device)
        close(step(model, pieces[rank])[1], step(oracle, torch.cat(pieces).double())[1].split(sizes)[rank])
        sum_gradients(model)
        same_gradients(model, oracle)
        same_buffers(model, oracle)
    found = layer_launches(sync="full")
    assert found["collective"] == 2
    assert found.total() <= 12


def test_bad_tensors_never_become_pointers():
    x, found, freed = randn(4, 3, 20), torch.ones(3, 3, device=DEVICE), randn(3)
    freed.untyped_storage().resize_(0)
    for call in (
        lambda: passes.normalise(x, found, randn(2), None, 1e-5),
        lambda: passes.normalise(x, found, None, randn(3).half(), 1e-5),
        lambda: passes.normalise(x, found, freed, None, 1e-5),
        lambda: passes.normalise(x, found[:2], None, None, 1e-5),
        lambda: passes.gradient_sums(x[:2], x, found, 1e-5),
        lambda: passes.backward(x.half(), x, found, None, 1e-5),
    ):
        with pytest.raises(wb.WholebatchError, match="Triton kernels"):
            call()


def without_the_interpreter(*arguments, **environment):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"} | environment
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("before", "words"), [("import sys; sys.modules['triton'] = None", "bring Triton with them"), ("pass", "no CUDA")]
)
def test_choosing_it_where_it_cannot_run_says_why_and_changes_nothing(before, words):
    program = f"""
import wholebatch as wb
{before}
try:
    wb.set_backend("triton")
except wb.WholebatchError as error:
    print(wb.get_backend(), error)
"""
    output = without_the_interpreter("-c", program, CUDA_VISIBLE_DEVICES="").stdout
    assert output.startswith("native the triton back end is unavailable")
    assert words in output


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_the_kernels_compile_with_wide_loads_and_no_spills(target, tmp_path):
    result = without_the_interpreter(Path(__file__).with_name("compile_triton.py"), target, TRITON_CACHE_DIR=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
