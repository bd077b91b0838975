"""`audit`."""

import copy
from contextlib import nullcontext

import pytest
import torch
from fairscale.nn import checkpoint_wrapper
from torch import nn
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from batchnorm.test_checkpointing import KINDS, plain_network
from support.oracle import network, step
from support.pool import on_ranks


def kinds(report):
    assert report.ok == (not report.findings)
    return {finding.kind for finding in report.findings}


def audited(model, sizes, forward=None, window=False, **options):
    with wb.audit(model, **options) as report, wb.accumulate(model) if window else nullcontext():
        for size in sizes:
            step(model if forward is None else forward, torch.randn(size, 3, 2, 2))
    return report


def test_each_fault_and_its_remedy():
    assert kinds(audited(network(), [8])) == set()
    assert kinds(audited(network(), [8, 8])) == {"repeated-update"}
    assert kinds(audited(wb.convert(network()), [8, 8])) == {"repeated-update"}
    assert kinds(audited(wb.convert(network()), [8, 0, 8], window=True)) == set()
    assert kinds(audited(wb.convert(network()), [8, 7], window=True)) == {"small-batch"}
    assert kinds(audited(network(), [2], min_samples=2)) == set()
    assert kinds(audited(wb.Exact(network(), 2), [8])) == set()
    assert kinds(audited(network().eval(), [2, 2])) == set()
    assert kinds(audited(network(track_running_stats=False).eval(), [2, 2])) == {"small-batch"}
    assert kinds(audited(wb.compat.DeferredBatchNorm(3, chunks=2), [8, 8])) == set()
    assert kinds(audited(nn.LazyBatchNorm2d(), [8])) == set()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    "kind", [kind for kind in KINDS if "saving BatchNorm" not in kind and "everything" not in kind]
)
def test_replays(kind):
    stock, converted = plain_network(), wb.convert(plain_network())
    assert kinds(audited(converted, [8], KINDS[kind](converted))) == set()
    # fairscale's patch updates once, but in the replay.
    assert kinds(audited(stock, [8], KINDS[kind](stock))) == {"recomputed"}


def test_non_finite_values_but_not_masked_or_paused_ones():
    x = torch.randn(9, 3)
    x[0] = torch.nan
    for layer, words in ((nn.BatchNorm1d(3), "recalibrate"), (wb.BatchNorm1d(3), "anomaly")):
        with wb.audit(layer) as report:
            layer(x)
        assert [(finding.kind, words in finding.remedy) for finding in report.findings] == [("non-finite", True)]
    with wb.audit(layer) as report, wb.masked(layer, x[:, 0].isfinite()):
        layer(x)
    assert report.ok
    stock = nn.BatchNorm1d(3)
    with wb.audit(stock) as report:
        stock(x[1:])
        with wb.paused(stock):
            stock(x[1:])
    assert report.ok


def test_fifty_layers_make_one_paragraph():
    model = nn.Sequential(*(nn.BatchNorm2d(3) for _ in range(50)))
    report = audited(nn.ModuleDict({"\x1b[31m\n": model}), [8] * 4, model)
    text = str(report)
    assert len(report.findings) == 50
    assert report.findings[0].layer == "\x1b[31m\n.0"
    assert "\x1b" not in text
    assert len(text.splitlines()) == 6
    assert all(words in text for words in ("50 BatchNorm layers", "4 updates per step", "acts as 0.344", "accumulate("))


def test_it_only_watches():
    model, x = network(), torch.randn(4, 3, 2, 2)
    twin, state = copy.deepcopy(model), torch.get_rng_state()
    with wb.audit(model) as report:
        found = step(model, x)
        with pytest.raises(wb.WholebatchError, match="not finished"):
            _ = report.ok
    assert all(map(torch.equal, (*found, *model.buffers()), (*step(twin, x), *twin.buffers())))
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(KeyError), wb.audit(model):
        raise KeyError
    assert not model[1]._forward_hooks
    with pytest.raises(ValueError, match="min_samples"), wb.audit(model, min_samples=0):
        pass


def test_a_compiled_model_is_judged_on_its_updates():
    torch.compiler.reset()
    model = network()
    report = audited(model, [8, 8], torch.compile(model, fullgraph=True, backend="aot_eager"))
    assert kinds(report) == {"repeated-update"}
    assert "run no hooks" in str(report)


@on_ranks(4)
def test_ranks(rank):
    models = [network(), *(wb.convert(network(), sync=sync, group=2) for sync in ("running", "full"))]
    torch.manual_seed(rank)
    assert kinds(audited(models[0], [8])) == {"ranks-differ"}
    assert kinds(audited(models[1], [8])) == set()
    assert kinds(audited(models[1], [4])) == {"small-batch"}
    assert kinds(audited(models[2], [[7, 1, 4, 3][rank]])) == (set() if rank < 2 else {"small-batch"})
    if rank == 0:
        assert audited(models[0], [8], group=1).ok


def test_a_layer_that_leaves_its_counter_alone():
    class Functional(nn.BatchNorm2d):
        def forward(self, x):
            return nn.functional.batch_norm(x, self.running_mean, self.running_var, self.weight, None, self.training)

    layer = Functional(3)
    assert kinds(audited(layer, [8])) == set()
    assert kinds(audited(layer, [8, 8])) == {"repeated-update"}
    assert kinds(audited(layer, [8], lambda x: checkpoint(layer, x, use_reentrant=True))) == {"recomputed"}
    assert kinds(audited(layer.eval(), [8, 8])) == set()


def test_accumulation_shows_behind_updates_that_were_moved_into_replays():
    model = checkpoint_wrapper(network())
    assert kinds(audited(model, [8, 8])) == {"recomputed", "repeated-update"}


@pytest.mark.filterwarnings("ignore")
def test_a_traced_model():
    model = torch.jit.trace(network(), torch.randn(8, 3, 2, 2))
    assert kinds(audited(model, [8, 8])) == {"repeated-update"}


@pytest.mark.parametrize("model", [nn.Linear(3, 3), network()], ids=["none there", "none called"])
def test_it_says_when_it_saw_none(model):
    with wb.audit(model) as report:
        pass
    assert "saw no BatchNorm" in str(report)
    assert "no fault" in str(audited(network().eval(), [2]))


def test_the_remedy_for_small_batches_is_a_line_that_works():
    model = network()
    (finding, *_), names = audited(model, [2]).findings, {"wholebatch": wb, "model": model, "audited": audited}
    exec(f"{finding.remedy}\n    report = audited(model, [8])", names)
    assert "wholebatch.exact" in finding.remedy
    assert kinds(names["report"]) == set()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("settings", [{"microbatch": 2}, {}, {"microbatch": 3, "memory": "1GiB"}], ids=str)
@pytest.mark.parametrize("convert", [lambda model: model, wb.convert], ids=["stock", "converted"])
@pytest.mark.parametrize("kind", [None, "reentrant", "non-reentrant", "nested mixed", "selective, saving convolutions"])
def test_nothing_false_under_exact(kind, convert, settings):
    model = convert(plain_network())
    forward = model if kind is None else KINDS[kind](model)
    for _ in range(2):
        with wb.exact(model, **settings):
            assert kinds(audited(model, [8], forward)) == set()
        with wb.audit(model) as report, wb.exact(model, **settings):
            step(forward, torch.randn(8, 3, 2, 2))
        assert kinds(report) == set()
    with wb.exact(model, **settings):
        assert kinds(audited(model, [8, 4], forward)) == {"repeated-update", "small-batch"}
