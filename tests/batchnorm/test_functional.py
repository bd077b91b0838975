"""Modules that call `F.batch_norm` on buffers of their own."""

import copy
import pickle
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import batch_norm as aliased
from torch import nn

import wholebatch as wb
from batchnorm.test_checkpointing import KINDS
from support.oracle import close, loss, same_buffers, same_gradients, skewed, snapshot, step, unchanged
from support.pool import identical_everywhere, on_ranks
from wholebatch._batchnorm import functional


class Own(nn.Module):
    """As in BigGAN."""

    def __init__(self):
        super().__init__()
        self.mean, self.variance = nn.Buffer(torch.rand(3)), nn.Buffer(torch.rand(3) + 1)
        self.gain = nn.Parameter(torch.rand(3) + 1)

    def forward(self, x):
        return F.batch_norm(x, self.mean, self.variance, self.gain, training=self.training, momentum=0.3)


def helper(module, x):
    return aliased(x, module.gain, None, module.mean.data, module.variance.data, module.training, 0.3, 1e-5, True)


class Helpers:
    run = staticmethod(helper)


class ThroughAHelper(Own):
    def forward(self, x):
        return Helpers.run(self, x)


class Slimmable(nn.Module):
    """As in once-for-all networks: it takes the first channels of a layer that it never calls."""

    def __init__(self):
        super().__init__()
        self.bn = nn.BatchNorm2d(5)

    def forward(self, x):
        bn, n = self.bn, x.shape[1]
        return F.batch_norm(x, bn.running_mean[:n], bn.running_var[:n], bn.weight[:n], bn.bias[:n], self.training)


class Scratch(Own):
    """It copies the update back itself, so the call must be left alone."""

    def forward(self, x):
        y = F.batch_norm(x, mean := self.mean.clone(), self.variance.clone(), training=True)
        self.mean.copy_(mean)
        return y


each_kind = pytest.mark.parametrize("kind", [Own, ThroughAHelper, Slimmable])


def twins(kind, device="cpu", dtype=torch.float64):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), kind()).to(device, dtype)
    oracle = copy.deepcopy(model).double()
    return wb.convert(model), oracle


def kinds(report):
    return {finding.kind for finding in report.findings}


@each_kind
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("split", [False, True])
def test_a_window_makes_one_update(device, kind, dtype, split):
    model, oracle = twins(kind, device, dtype)
    with wb.accumulate(model) as window, wb.exact(model, 2) if split else nullcontext():
        for _ in range(2):
            pieces, before = skewed([5, 0, 3], 3, 2, 2, dtype=dtype, device=device), snapshot(model)
            for x in pieces:
                close(step(model, x)[0], copy.deepcopy(oracle)(x.double()))
            assert unchanged(model, before)
            window.commit(), oracle(torch.cat(pieces).double())
            same_buffers(model, oracle)
        model(pieces[0]), window.discard()
    same_buffers(model, oracle)
    assert not model[1]._forward_pre_hooks


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("checkpointed", [kind for kind in KINDS if "reentrant" in kind or "selective" in kind])
@pytest.mark.parametrize("backward_inside", [True, False])
def test_a_replay(checkpointed, backward_inside):
    (model, oracle), (x,) = twins(Own), skewed([4], 3, 2, 2)
    with wb.accumulate(model):
        y = KINDS[checkpointed](model)(x.requires_grad_())
        if backward_inside:
            loss(y).backward()
    loss(oracle(x)).backward()
    same_buffers(model, oracle)
    if not backward_inside:
        loss(y).backward()
    same_gradients(model, oracle)


@each_kind
@pytest.mark.parametrize("order", [1, -1])
def test_a_pause_wins_over_a_window(kind, order):
    (model, oracle), (x,) = twins(kind), skewed([4], 3, 2, 2)
    before, (outer, inner) = snapshot(model), (wb.paused, wb.accumulate)[::order]
    with outer(model), inner(model):
        close(model(x), oracle(x))
    assert unchanged(model, before)


@each_kind
@pytest.mark.parametrize("training", [True, False])
def test_recalibrate(kind, training):
    (model, _), batches = twins(kind), skewed([4, 6], 3, 2, 2)
    wb.recalibrate(model.train(training), batches)
    variance, mean = torch.var_mean(model[0](torch.cat(batches)), (0, 2, 3))
    for buffer, expected in zip(model.buffers(), (mean, variance), strict=False):
        close(buffer[:3], expected)
    assert all(module.training == training for module in model.modules())


@on_ranks(2)
def test_recalibrate_over_ranks(rank):
    (model, _), batches = twins(Own), skewed([4, 6], 3, 2, 2)
    wb.recalibrate(model, [batches[rank]])
    close(model[1].mean, model[0](torch.cat(batches)).mean((0, 2, 3)))
    assert identical_everywhere(model)
    with pytest.raises(wb.WholebatchError, match=r"layer '1' calls F.batch_norm itself.*sync=False"):
        wb.recalibrate(model, batches[:rank])


def test_what_cannot_be_pooled_is_named():
    class Cumulative(Own):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return F.batch_norm(x, self.mean, self.variance, training=True, momentum=1 / self.calls)

    class Dropping(Own):
        def forward(self, x):
            return F.dropout(super().forward(x), training=self.training)

    (x,), (model, _) = skewed([4], 3, 2, 2), twins(Cumulative)
    with pytest.raises(wb.WholebatchError, match=r"layer '1' .* momentum 1 and then 0\.5"), wb.accumulate(model):
        model(x), model(x)
    with pytest.warns(UserWarning, match="layer '1' .* dropout"):
        wb.recalibrate(twins(Dropping)[0].eval(), [x])
    model, _ = twins(Own)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with pytest.warns(UserWarning, match="layer '1' .* not pooled"), wb.accumulate(model):
        compiled(x)
    with (
        pytest.warns(UserWarning, match="not pooled"),
        torch.compiler.set_stance("fail_on_recompile"),
        wb.accumulate(model),
    ):
        compiled(x)


class Rebinding(Own):
    def forward(self, x):
        self.mean, self.variance = self.mean.clone(), self.variance.clone()
        return super().forward(x)


@pytest.mark.parametrize("kind", [Scratch, Rebinding])
@pytest.mark.parametrize("block", [wb.accumulate, wb.paused])
def test_an_update_that_cannot_be_seen_is_named(kind, block):
    (model, _), (x,) = twins(kind), skewed([4], 3, 2, 2)
    with pytest.warns(UserWarning, match="layer '1' .* not pooled or paused"), block(model):
        step(model, x)


@pytest.mark.parametrize("block", [wb.accumulate, wb.paused])
def test_recalibrating_inside_another_block_is_refused(block):
    model, _ = twins(Own)
    with block(model), pytest.raises(wb.WholebatchError, match="cannot recalibrate: layer '1'"):
        wb.recalibrate(model, skewed([4], 3, 2, 2))


def test_a_copy_made_in_mid_window_can_have_its_own():
    (model, oracle), pieces = twins(Own), skewed([4, 3], 3, 2, 2)
    with wb.accumulate(model):
        twin = pickle.loads(pickle.dumps(model))
    with wb.accumulate(twin):
        list(map(twin, pieces)), oracle(torch.cat(pieces))
    same_buffers(twin, oracle)


def test_ctrl_c_leaves_no_mode_behind():
    (model, _), interrupt = twins(Own), mock.Mock(side_effect=KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt), wb.accumulate(model), mock.patch.object(F, "batch_norm", interrupt):
        model(torch.randn(2, 3, 1, 1).double())
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_only_modules_that_normalise_are_watched():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.batch_norm, self.own = nn.BatchNorm2d(3), Own()

        def forward(self, x):
            return self.own(self.batch_norm(x))

    assert list(functional.callers_in(Parent()).values()) == ["own"]


@each_kind
def test_audit_sees_it_and_its_remedies_work(kind):
    def audited(forward, sizes, block=nullcontext):
        with wb.audit(model) as report, block(model):
            for x in skewed(sizes, 3, 2, 2):
                step(forward, x)
        return report

    model, _ = twins(kind)
    replayed = KINDS["non-reentrant"](model)
    assert kinds(audited(model, [8])) == set()
    assert [(x.layer, x.kind) for x in audited(model, [8, 4]).findings] == [
        ("1", "repeated-update"),
        ("1", "small-batch"),
    ]
    wb.revert(model)
    (finding,) = (x for x in audited(replayed, [8]).findings if x.layer == "1")
    assert (finding.kind, finding.remedy) == ("recomputed", "wholebatch.convert(model)")
    wb.convert(model)
    assert kinds(audited(replayed, [8])) == set()
    assert kinds(audited(replayed, [8, 8], wb.accumulate)) == set()
    assert kinds(audited(model, [8], lambda model: wb.exact(model, 2))) == set()


def test_audit_sees_calls_with_no_buffers_and_layers_outside_the_tree():
    class Hidden(nn.Module):
        def __init__(self):
            super().__init__()
            self.listed, self.function = [nn.BatchNorm1d(3)], F.batch_norm

        def forward(self, x):
            return self.function(self.listed[0](x), None, None, training=True)

    with wb.audit(model := nn.Sequential(Hidden())) as report:
        model(torch.randn(4, 3)), model(torch.randn(4, 3))
    found = [(finding.layer, finding.kind) for finding in report.findings]
    assert found == [("0", "repeated-update"), ("0", "small-batch"), ("0 (call 2)", "small-batch")]
