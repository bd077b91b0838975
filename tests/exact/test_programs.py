"""Random programs, run on a stock model and under wholebatch. All tensors are (4, 4, 4), so no size gives a hint."""

import functools
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from support.plans import squeezed
from support.twins import FORMS, agree, data
from wholebatch._exact.record import starts
from wholebatch._exact.run import planning

SEEDS = int(os.environ.get("WHOLEBATCH_PROGRAMS", "300"))


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, other):
        ctx.save_for_backward(x)
        ctx.other = other
        return x.sin() * other

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0].cos() * ctx.other.detach() - dy.mean(0) / 3, None


class InNumpy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: torch.from_numpy(x.detach().cpu().numpy() / 2).to(x.device))
    backward = staticmethod(lambda ctx, dy: torch.tensor(dy.tolist(), dtype=dy.dtype, device=dy.device) / 3)


def hooked(m, a, b, k):
    if a.requires_grad:
        a.register_hook([lambda g: g / 2, lambda g: g.clamp(-1, 1), lambda g: g / (1 + g.abs().max().item())][k % 3])
    return a


def retained(m, a, b, k):
    if a.requires_grad:
        a.retain_grad()
    m.kept.append(a)
    return a


def written(m, a, b, k):
    c = a * 1
    view = c.transpose(k % 3, (k + 1) % 3)
    view[k % 4] = b[:, 0]
    c[:, :2] *= 0.5
    c.flatten(1)[:, k % 5 :: 3] += 1
    return view + c


def written_unseen(m, a, b, k):
    c = a + b
    first = c[:, :1]
    c.data.clamp_(min=-0.5) if k % 2 else c.detach()[:, 1].zero_()
    return c * first


def written_to_state(m, a, b, k):
    m.total.mul_(0.5).add_(a.detach().mean(0))
    return b + m.total


def data_assigned(m, a, b, k):
    m.state.data = a.detach().tanh()
    return b * m.state.clone()


def filled(m, a, b, k):
    c = torch.zeros(4, 4, 4, dtype=a.dtype, device=a.device) if k % 2 else a.new_ones(a.shape)
    c[:, k % 4] = a[:, 1]
    return c + b


def without_gradients(m, a, b, k):
    with torch.no_grad():
        c = m.norms[k % 3](m.conv(a))
    return c + b


def paused(m, a, b, k):
    with wb.paused(m.converted):
        return m.converted(a)


def checkpointed(m, a, b, k):
    return checkpoint(lambda a, b: m.converted(m.conv(a)).tanh() + b, a, b, use_reentrant=bool(k % 2))


def reshaped_in_place(m, a, b, k):
    c = a * 2
    return c.transpose_(0, k % 3).unsqueeze_(1).squeeze_(1)


LINES = [
    *[lambda m, a, b, k: m.conv(a), lambda m, a, b, k: m.linear(a), lambda m, a, b, k: m.norms[k % 3](a)] * 3,
    lambda m, a, b, k: m.converted(a),
    lambda m, a, b, k: m.norms[k % 3](a.reshape(16, 4)).view(4, 4, 4),
    lambda m, a, b, k: m.norms[k % 3](torch.cat([a, b]))[4 * (k % 2) :][:4],
    lambda m, a, b, k: F.batch_norm(a, m.norms[0].running_mean, m.norms[0].running_var, training=True),
    lambda m, a, b, k: a + m.norms[k % 3].running_mean.clone(),
    lambda m, a, b, k: F.instance_norm(a) + F.layer_norm(b, [4]),
    lambda m, a, b, k: a + b,
    lambda m, a, b, k: a * b.sigmoid(),
    lambda m, a, b, k: (a * 1).relu_(),
    lambda m, a, b, k: (a @ b).tanh(),
    lambda m, a, b, k: a.permute(random.Random(k).sample(range(3), 3)),
    lambda m, a, b, k: a.reshape(2, 8, 4).flip(1 + k % 2).reshape(4, 4, 4),
    lambda m, a, b, k: a.select(k % 3, 1).unsqueeze(k // 3 % 3).expand(4, 4, 4),
    lambda m, a, b, k: a.diagonal(0, k % 3, (k + 1) % 3) + b,
    lambda m, a, b, k: torch.cat([a, b], k % 3).unfold(k % 3, 2, 2).mean(-1),
    lambda m, a, b, k: torch.stack(a.unbind(k % 3), k // 3 % 3),
    lambda m, a, b, k: a.softmax(k % 3) + a.cumsum(k // 3 % 3) / 4,
    lambda m, a, b, k: a - b.mean(k % 3, keepdim=True),
    lambda m, a, b, k: a / (1 + b.square().mean()),
    lambda m, a, b, k: a.gather(k % 3, m.order.expand(4, 4, 4).movedim(2, k % 3)),
    lambda m, a, b, k: a + b.detach(),
    lambda m, a, b, k: a * m.gain + m.calls,
    lambda m, a, b, k: a if b.sum().item() > 0.123 else a.cos(),
    lambda m, a, b, k: a + b[b > 0.123].sum() / 64,
    lambda m, a, b, k: a + torch.randn(4, dtype=a.dtype, device=a.device),
    lambda m, a, b, k: torch.view_as_real(torch.complex(a, b).conj() * 1j)[..., k % 2],
    lambda m, a, b, k: Scaled.apply(a, b.detach().tanh()),
    lambda m, a, b, k: InNumpy.apply(a),
    *(hooked, retained, written, written_unseen, written_to_state, data_assigned, filled, without_gradients, paused),
    *(checkpointed, reshaped_in_place),
]


class Program(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.conv, self.linear = nn.Conv1d(4, 4, 3, padding=1), nn.Linear(4, 4)
        self.norms = nn.ModuleList(
            [nn.BatchNorm1d(4), nn.BatchNorm1d(4, momentum=None), nn.BatchNorm1d(4, affine=False)]
        )
        self.converted = wb.BatchNorm1d(4)
        self.register_buffer("total", torch.zeros(4, 4))
        self.register_buffer("state", torch.zeros(4, 4, 4))
        self.register_buffer("order", torch.tensor([2, 0, 0, 1]))
        self.gain, self.calls, self.kept = 1.0, 0, []
        chance = random.Random(seed)
        self.lines = [
            (
                chance.randrange(len(LINES)),
                max(i - chance.randrange(2), 0),
                chance.randrange(i + 1),
                chance.randrange(99),
            )
            for i in range(chance.randrange(4, 14))
        ]

    def forward(self, x):
        self.calls += 1
        values = [self.conv(x)]
        for line, a, b, k in self.lines:
            values.append(LINES[line](self, values[a], values[b], k))
        return values[-1], values[len(values) // 2]


def training(seed, device):
    def loop(model, call):
        chance, seen = random.Random(seed), []
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for step in range(3):
            x = (data(4, 4, 4) + step).to(device).requires_grad_(chance.random() < 0.5)
            results = [*call(x), *(call(x.cos()) if chance.random() < 0.3 else ())]
            loss = sum(y.sin().mean() for y in results) + model.conv.weight.square().sum()
            if chance.random() < 0.3:
                seen.append(loss.item())
            if chance.random() < 0.3:  # stock's backward sees a change made through `.data`, and so must ours
                model.linear.weight.data.mul_(1.1), x.data.add_(0.1)
            if chance.random() < 0.3:
                loss.backward(retain_graph=True)
            loss.backward()
            seen += [
                x.grad,
                [p.grad is None or p.grad.clone() for p in model.parameters()],
                results,
                [(y, y.grad if y.retains_grad else None) for y in model.kept],
            ]
            nn.utils.clip_grad_norm_(model.parameters(), 100)  # or a few programs diverge
            optimizer.step()
            model.gain, model.kept = chance.random(), []
            chance.choice(model.norms).train(chance.random() < 0.7)
            model.linear.requires_grad_(chance.random() < 0.7)
        return seen

    return loop


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad", "ignore:Attempting to run cuBLAS")
@pytest.mark.parametrize("seeds", [range(i, SEEDS, 10) for i in range(10)], ids=str)
@pytest.mark.parametrize("budgeted", [False, True], ids=["microbatch", "budget"])
def test_a_random_program(device, seeds, budgeted, monkeypatch, tmp_path):
    ran, split, seeds = (
        0,
        0,
        seeds[:: (1 + budgeted) * (1 if device.type == "cpu" else 6)],
    )  # the emulated device is slow
    for seed in seeds:
        monkeypatch.setattr(starts, "SMALL", 0 if seed % 4 else starts.SMALL)
        torch.manual_seed(seed)
        model, loop = Program(seed).to(device), training(seed, device)
        try:
            twin = Program(seed).to(device).double()
            loop(twin, twin)
        except RuntimeError:  # stock refuses some, such as those that overwrite what autograd has saved
            continue
        ran += 1
        form, chance = FORMS[seed % 3], random.Random(seed)
        if budgeted:
            settings = {"microbatch": chance.choice([None, None, 1, 3]), "spill": chance.choice([None, tmp_path])}
            form = functools.partial(form, memory="1TiB", **settings)
        try:
            with squeezed(seed):
                split += agree(form, model, loop, 1e-7, split=None if budgeted else True)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {model.lines}") from error
    assert ran > len(seeds) / 2
    assert split >= ran / 2  # a plan under a budget may take the batch at once


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_starting_afresh_in_mid_step_changes_no_number(monkeypatch):
    """As on a GPU where no plan fits beside what is stored."""
    missed = []

    def fits_only_afresh(planner, work, program):
        if misses := bool(planner._ledger.stored) and not planner.gaps._is_afresh:
            planner.gaps.note_miss(2**40, is_small=True)
            missed.append(work.held)
        return not misses

    monkeypatch.setattr(planning.Planner, "_is_secured", fits_only_afresh)
    monkeypatch.setattr(starts, "SMALL", 0)
    for seed in range(12):
        torch.manual_seed(seed)
        model, twin, loop = Program(seed), Program(seed).double(), training(seed, torch.device("cpu"))
        try:
            loop(twin, twin)
        except RuntimeError:
            continue
        with squeezed(seed):
            agree(functools.partial(FORMS[seed % 3], memory="1TiB"), model, loop, 1e-7, split=None)
    assert any(missed)
