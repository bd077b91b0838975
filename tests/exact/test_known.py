"""A backward pass that has been seen is not recorded again. Whatever then changes, the numbers must be stock's."""

import contextlib
import copy
import gc
import random
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from exact.test_programs import LINES, SEEDS, Program, Scaled, checkpointed, hooked, retained
from support.plans import squeezed
from support.twins import Small, agree, data
from wholebatch._exact.record import known, notes, starts
from wholebatch._exact.run.ledger import ledger_of


@pytest.fixture
def replays(monkeypatch):
    """A list with an item for each backward pass that was not recorded."""
    found, bind = [], known.Replay.bind
    monkeypatch.setattr(known.Replay, "bind", lambda replay: (found.append(None), bind(replay))[1])
    monkeypatch.setattr(notes, "_OF_THE_STEP", 100)  # in so small a step, whole tensors are as large as any
    return found


def each_step(model, loop, **settings):
    return loop(model, lambda: wb.exact(model, **settings), contextlib.nullcontext)


def each_forward(model, loop, **settings):
    return loop(model, contextlib.nullcontext, lambda: wb.exact(model, **settings))


def whole_run(model, loop, **settings):
    with wb.exact(model, **settings):
        return loop(model, contextlib.nullcontext, contextlib.nullcontext)


FORMS = each_step, each_forward, whole_run


def compare(form, model, loop, split=True, **settings):
    """`loop(model, around_a_step, around_a_forward)` is run by stock and in that form."""

    def ours(twin, _):
        return form(twin, loop, **settings or {"microbatch": 2})

    return agree(ours, model, lambda twin, _: loop(twin, contextlib.nullcontext, contextlib.nullcontext), 1e-7, split)


def hook_its_node(m, h):
    if h.requires_grad:
        h.grad_fn.register_prehook(lambda gs: tuple(g if g is None else 3 * g for g in gs))
    return h


def hook_a_whole_tensor(m, h):
    (gain := m.conv.bias.exp()).requires_grad and gain.register_hook(lambda g: -g)
    return h * gain


# Each takes the place of the identity, somewhere in a forward that is known.
TWISTS = [
    lambda m, h: hooked(m, h, h, 0),
    lambda m, h: retained(m, h, h, 0),
    lambda m, h: Scaled.apply(h, h.detach().tanh()),
    lambda m, h: checkpointed(m, h, h, 0),
    lambda m, h: h.detach(),
    lambda m, h: h.transpose(1, 2),
    lambda m, h: h * 1.5,
    lambda m, h: (h.detach().cpu().numpy(), h)[1],
    lambda m, h: (m.linear.requires_grad_(False), h)[1],
    lambda m, h: (setattr(m.linear.weight, "data", m.linear.weight.data.T.clone()), h)[1],
    lambda m, h: (setattr(m.linear, "weight", nn.Parameter(m.linear.weight.detach().cos())), h)[1],
    lambda m, h: (m.norms.eval(), h)[1],
    hook_its_node,
    hook_a_whole_tensor,
]


def with_a_hook_on_a_weight(m, loss, results):
    with m.conv.weight.register_hook(lambda g: 2 * g):
        loss.backward()


def with_a_hook_on_an_accumulator(m, loss, results):
    node = torch.autograd.graph.get_gradient_edge(m.conv.weight).node
    with node.register_prehook(lambda gs: (2 * gs[0],)):
        loss.backward()


def twice(m, loss, results):
    loss.backward(retain_graph=True)
    loss.backward()


def after_a_write(m, loss, results):
    m.linear.weight.data.mul_(1.1), m.conv.weight.data.add_(0.1)
    loss.backward()


# And each of these that of `loss.backward()`.
BACKWARDS = [
    lambda m, loss, results: torch.autograd.grad(loss, [m.conv.weight, m.conv.bias]),
    lambda m, loss, results: torch.autograd.grad(loss, list(m.parameters()), allow_unused=True),
    lambda m, loss, results: loss.backward(inputs=[m.conv.bias]),
    lambda m, loss, results: loss.backward(torch.full_like(loss, 2.5)),
    lambda m, loss, results: (loss * 4).backward(),
    lambda m, loss, results: torch.autograd.backward([loss, results[0]], [None, results[0].detach()]),
    lambda m, loss, results: (loss.item(), loss.backward())[0],
    *(with_a_hook_on_a_weight, with_a_hook_on_an_accumulator, twice, after_a_write),
]
PLAIN = [index for index, line in enumerate(LINES) if line not in (hooked, retained, checkpointed)]
PLAIN = [index for index in PLAIN if not {"Scaled", "InNumpy", "item"} & set(LINES[index].__code__.co_names)]


class Twisted(Program):
    def __init__(self, seed):
        super().__init__(seed)
        self.lines = [(PLAIN[line % len(PLAIN)], *rest) for line, *rest in self.lines[:7]]
        self.twist, self.place = None, seed % len(self.lines)

    def forward(self, x):
        values = [self.conv(x)]
        for index, (line, a, b, k) in enumerate(self.lines):
            values.append(LINES[line](self, values[a], values[b], k))
            if self.twist is not None and index == self.place:
                values[-1] = self.twist(self, values[-1])
        return values[0], values[self.place + 1], values[-1]


def training(seed, device):
    def loop(model, around_a_step, around_a_forward):
        chance, seen = random.Random(seed), []
        learns, accumulates = chance.random() < 0.5, chance.random() < 0.3
        first = chance.choice([3, 5])  # by the second, the forward is replayed too, and launched early
        for step in range(7):
            is_odd = step == first or (step == first + 1 and chance.random() < 0.5)
            model.twist = chance.choice(TWISTS) if is_odd and seed % 5 < 3 else None
            backward = chance.choice(BACKWARDS) if is_odd and seed % 5 > 1 else lambda m, loss, _: loss.backward()
            x = (data(4, 4, 4) * 0.8**step).to(device).requires_grad_(learns)
            with around_a_step():
                with around_a_forward():
                    results = model(x)
                    loss = sum(y.sin().mean() for y in results) + model.conv.weight.square().sum()
                seen.append(backward(model, loss, results))
            gradients = [p.grad is None or p.grad.clone() for p in model.parameters()]
            seen += [x.grad, gradients, results, [(y, y.grad if y.retains_grad else None) for y in model.kept]]
            nn.utils.clip_grad_norm_(model.parameters(), 100)
            torch.optim.SGD(model.parameters(), 1e-3).step()
            model.kept = []
            if not accumulates:
                model.zero_grad()
        return seen

    return loop


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad", "ignore:Attempting to run cuBLAS")
@pytest.mark.parametrize("seeds", [range(i, SEEDS, 5) for i in range(5)], ids=str)
def test_a_known_step_that_changes_at_a_random_place(device, seeds, replays, monkeypatch):
    seeds, replayed = seeds[:: 1 if device.type == "cpu" else 3], 0  # the emulated device is slow
    for seed in seeds:
        monkeypatch.setattr(starts, "SMALL", 0 if seed % 4 else starts.SMALL)
        torch.manual_seed(seed)
        model, loop = Twisted(seed).to(device), training(seed, device)
        try:
            loop(copy.deepcopy(model).double(), contextlib.nullcontext, contextlib.nullcontext)
        except RuntimeError:  # stock refuses some, such as those that overwrite what autograd has saved
            continue
        settings = {"memory": "1TiB", "microbatch": 1 + seed % 3} if seed % 2 else {"microbatch": 2}
        replays.clear()
        try:
            with squeezed(seed, steady=True):
                compare(FORMS[seed % 3], model, loop, None, **settings)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {model.lines}") from error
        replayed += bool(replays)
    assert replayed >= len(seeds) / 8  # in the rest, backward needs a whole gradient


def steps(loss_of, count=6):
    def loop(model, around_a_step, around_a_forward):
        seen = []
        for step in range(count):
            model.zero_grad()
            with around_a_step():
                with around_a_forward():
                    loss = loss_of(model, step)
                loss.backward()
            seen += [loss.detach(), [p.grad is None or p.grad.clone() for p in model.parameters()]]
        return seen

    return loop


def plain(m, step):
    return m(data() + step).sin().sum()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("converts", [False, True])
def test_from_the_third_step_or_so_backward_is_not_recorded(form, converts, replays):
    model = Small()
    compare(form, wb.convert(model) if converts else model, steps(plain))
    assert len(replays) >= 3


def unused_twin(m, step):
    twice, thrice = m.z.bias * 2, m.z.bias * 3
    return (m(data()) * (twice if step < 5 else thrice)).sin().sum()


def swapped_values(m, step):
    a, b = (h := m(data())).sin().detach(), h.cos().detach()
    return (h * (a if step < 5 else b)).sum() + (a + b).sum()


def aliases(m, step):
    table = m.z.weight * 2
    other = table.detach() if step < 5 else table.detach().flip(0)
    return (m(data()) @ (table * other)).sin().sum()


def other_memory(m, step):
    x = data()[:4, 0].clone().requires_grad_()
    y = x.detach() if step < 5 else x.detach() + 1
    return (m(data()) * torch.atan2(x * 1, y) * torch.addcmul(m.z.bias, x, y)).sin().sum()


def zeros_in_a_product(m, step):
    gate = torch.tensor([1.0, 2.0, float(step < 5), 3.0], dtype=torch.float64)
    return m(data()).sin().sum() * ((m.z.bias * gate).prod() + (m.z.bias * gate).cumprod(0).sum())


def under_saved_tensor_hooks(m, step):
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda x: x / 2, lambda x: x)
        if step == 5
        else contextlib.nullcontext()
    ):
        return plain(m, step)


LATE = {
    "another row of a weight": lambda m, step: (m(data()) * m.z.weight[step // 5]).sin().sum(),
    "another weight of that shape": lambda m, step: (m(data()) @ (m.z if step < 5 else m.a).weight).sin().sum(),
    "another number": lambda m, step: (m(data()) * (2.0 + step // 5)).sin().sum(),
    "another number on a weight": lambda m, step: (m(data()) @ (m.z.weight * (2.0 + step // 5))).sin().sum(),
    "another axis": lambda m, step: m(data(4, 4, 4)).softmax(1 + step // 5).square().sum(),
    "another slope": lambda m, step: F.leaky_relu(m(data()), 0.1 + step // 5).sin().sum(),
    "another size": lambda m, step: m(data(6 + step // 5, 4)).sin().mean(),
    "other labels": lambda m, step: F.cross_entropy(m(data()), torch.tensor([0, 1, 2, 3, step % 4, -100 * (step > 4)])),
    "another mask": lambda m, step: m(data()).sin().sum() * m.z.bias[torch.arange(4) <= 1 + step // 5].sum(),
    "a checkpoint": lambda m, step: checkpoint(plain, m, step, use_reentrant=False) if step > 4 else plain(m, step),
    "a tied weight": lambda m, step: (m(data() + step) @ m.a.weight).sin().sum(),
    "one gradient for two weights": lambda m, step: (m(data() + step) * (m.a.bias + m.z.bias)).sin().sum(),
    **{f.__name__: f for f in (unused_twin, swapped_values, aliases, other_memory, zeros_in_a_product)},
    "saved tensors' hooks": under_saved_tensor_hooks,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("change", LATE)
def test_a_change_that_leaves_the_graph_looking_alike(form, change, replays):
    model = Small()
    model.bn.track_running_stats = change != "a checkpoint"  # whose second update stock would count
    compare(form, model, steps(LATE[change]))
    assert replays or change in ("zeros_in_a_product", "another mask")


def pasted(m, step):
    x = data()
    x[:, step // 5 : step // 5 + 2] = m.z.bias[:2]
    return m(x).sin().sum()


def banked(m, step):
    bank = data(12, 4)
    bank[step // 5 : step // 5 + 6] = m(data(6, 4))
    return (bank * data(12, 4)).sin().sum()


def viewed_before_its_write(m, step):
    row = (table := data(3, 4))[step // 5]
    table.add_(m.z.weight[:3])
    return (m(data()) * row).sin().sum()


def written_in_another_base(m, step):
    y = m(data(6, 4))
    parts = [y[:, :2].detach(), y[:, 1:].detach()[:, :2]]
    written = [parts[0][:, 1], parts[1][:, 0]][step // 5]
    written.mul_(m.z.bias[0])
    return (parts[step // 5] * data(6, 2)).sin().sum()


def read_elsewhere_after_a_write(m, step):
    table = m.z.weight[:3] * 2
    rows = table[0], table[1]
    table[:2].mul_(3)
    return (m(data()) * rows[step // 5]).sin().sum()


def written_elsewhere(m, step):
    y, table = m(data()), m.z.weight[:3] * 2
    (y[:, 0], y[:, 1])[step // 5].mul_(3), (table[0], table[1])[step // 8].mul_(3)
    return (y * table.sum(0)).sin().sum()


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, scale: (ctx.mark_dirty(x), setattr(ctx, "scale", scale), x.relu_())[2])
    backward = staticmethod(lambda ctx, dy: (ctx.scale * dy, None))


def written_by_a_function(m, step):
    y = m(data(6, 4))
    Reversed.apply(y[:, :2], step)
    return y.sin().sum()


def packed(m, step):
    lengths = [4, 4, 2, 1] if step < 5 else [4, 3, 2, 2]
    return (nn.utils.rnn.pack_padded_sequence(m(data(4, 4, 4)), lengths, True).data * data(11, 4)).sin().sum()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("count", [6, 10])
@pytest.mark.parametrize(
    "loss_of",
    [
        *(pasted, banked, viewed_before_its_write, written_in_another_base, read_elsewhere_after_a_write),
        *(written_elsewhere, written_by_a_function, packed),
    ],
)
def test_a_change_that_is_no_operators_argument(form, count, loss_of, replays, monkeypatch):
    monkeypatch.setattr(starts, "SMALL", 0)
    compare(form, Small(), steps(loss_of, count))


def activated_in_place(m, step):
    return F.silu(m(data(6, 4) + step)[:, 1:], inplace=True).sin().sum()


def with_a_table_of_its_own(m, step):
    table = F.linear(data(2, 5, 4) + step, m.z.weight, m.z.bias).relu_()  # on a view of the product
    return (m(data(6, 4)) * table[1, 2]).sin().sum()


def with_biases_by_distance(m, step):
    return (m(data(6, 4) + step) + m.z.weight[torch.arange(12) % 4].view(3, 4, 4).sum((0, 1))).sin().sum()


def with_a_normalised_weight(m, step):
    weight = torch._weight_norm(m.z.weight, m.z.bias[:, None], 0)
    return F.linear(m(data(6, 4) + step), weight).sin().sum()


def with_a_standardised_weight(m, step):
    weight = F.batch_norm(m.z.weight[None], None, None, m.z.bias, training=True)[0]
    return F.linear(m(data(6, 4) + step), weight).sin().sum()


@pytest.mark.parametrize(
    "loss_of",
    [
        *(activated_in_place, with_a_table_of_its_own, with_biases_by_distance),
        *(with_a_normalised_weight, with_a_standardised_weight),
    ],
)
def test_writes_to_views_and_work_on_weights_do_not_stop_a_replay(loss_of, replays, monkeypatch):
    monkeypatch.setattr(starts, "SMALL", 0)
    compare(each_step, Small(), steps(loss_of))
    assert replays


def test_tensors_that_come_and_go_do_not_change_the_graph():
    """The ids of what backward unpacks are reused at random."""
    model, programs, kept = Small().double(), [], []
    for step in range(8):
        with wb.exact(model, 2, memory="1GiB"):
            y = model(data())
            for _ in range(12):
                y = y * model.z.bias.sigmoid() + model.z.bias.exp()
                kept += [torch.empty(0) for _ in range(step % 3)]
            y.register_hook(lambda _: None)
            y.sum().backward()
        programs.append(ledger_of(model).computations[-1].program)
    assert len(set(programs[2:])) == 1


@pytest.mark.parametrize(
    "write",
    [lambda x, y: x[:6].copy_(y), lambda x, y: x.add_(y[0]), lambda x, y: torch._foreach_add_([x], [y[0]])],
    ids=["slice", "whole", "foreach"],
)
def test_a_tensor_that_is_written_retains_its_gradient(write, replays):
    model = Small().double()
    for _ in range(5):
        with wb.exact(model, 2):
            write(x := data(8, 4), model(data(6, 4)).sum(0, keepdim=True))
            x.retain_grad()
            x.sin().sum().backward()
        torch.testing.assert_close(x.grad, x.detach().cos())


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="it came with PyTorch 2.10")
def test_a_gradients_dtype_that_is_set_late(replays):
    def loss_of(m, step):
        if step == 5:
            m.z.weight.grad_dtype = torch.float32
        return plain(m, step)

    compare(each_step, Small(), steps(loss_of))
    assert replays


def test_one_unusual_pass_does_not_end_the_replays(replays):
    model = Small().double()
    for step in range(8):
        with wb.exact(model, 2):
            loss = plain(model, step)
        replays.clear()
        (loss * 3 if step == 3 else loss).backward()
    assert replays


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("where", ["an activation", "a whole tensor", "a node further in"])
def test_a_hook_that_comes_late(form, where, replays):
    def loss_of(m, step):
        y = (h := m(data())) * (gain := m.z.bias.exp())
        if step == 5 and where == "a node further in":
            y.grad_fn.next_functions[1][0].register_hook(lambda gs, _: (2 * gs[0],))
        elif step == 5:
            (h if where == "an activation" else gain).register_hook(lambda g: g if g is None else 2 * g)
        return y.sin().sum()

    compare(form, Small(), steps(loss_of))
    assert replays


@pytest.mark.parametrize("form", FORMS[:2])
def test_attention_whose_kernel_is_called_even_with_no_gradient(form, replays):
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    compare(form, layer, steps(lambda m, step: m(data(6, 5, 4) + step).sin().sum()))
    assert len(replays) >= 3


def test_gradients_do_not_share_memory(replays):
    model = Small(w=nn.Parameter(torch.ones(4)), v=nn.Parameter(torch.ones(4))).double()
    each_step(model, steps(lambda m, step: (m(data()) * (m.w + m.v)).sin().sum()), microbatch=2)
    assert replays
    assert model.w.grad.data_ptr() != model.v.grad.data_ptr()
    assert all(type(p.grad) is torch.Tensor and not p.grad.requires_grad for p in model.parameters())


@pytest.mark.parametrize("victim", ["weight", "activation"])
def test_autograd_still_refuses_what_was_overwritten(victim, replays):
    model = Small().double()
    for step in range(5):
        model.zero_grad()
        with wb.exact(model, 2):
            loss = (y := model(data()).exp()).sum()
            if step == 4:
                torch.autograd.graph.increment_version(model.z.weight if victim == "weight" else y)
            with pytest.raises(RuntimeError, match="inplace operation") if step == 4 else contextlib.nullcontext():
                loss.backward()
    assert replays
    assert all(p.grad is None for p in model.a.parameters())
    compare(each_step, model, steps(plain))


def test_what_was_saved_is_freed_and_a_second_backward_is_refused(replays):
    model = Small().double()
    with wb.exact(model, 2):
        for _ in range(6):
            loss = (model(data()) * (gate := data().sigmoid())).sum()
            saved, gate = weakref.ref(gate.untyped_storage()), None
            gc.disable()
            try:
                loss.backward()
                assert saved() is None
            finally:
                gc.enable()
        assert replays
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()


@pytest.mark.parametrize("settings", [{"microbatch": 2}, {"memory": "300KiB"}], ids=str)
def test_a_replay_has_the_bits_and_the_report_of_a_recorded_pass(settings, replays):
    layers = (x for _ in range(3) for x in (nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2)))
    model, x, found = nn.Sequential(*layers), torch.randn(32 if "microbatch" in settings else 1024, 16), []
    for _ in range(4):
        torch.manual_seed(0), model.zero_grad()
        with wb.exact(model, **settings):
            model(x).square().mean().backward()
        found.append(([p.grad for p in model.parameters()], str(wb.explain(model))))
    assert len(replays) == 2
    torch.testing.assert_close(found[3][0], found[1][0], rtol=0, atol=0)
    assert found[3][1] == found[1][1]


def test_a_step_that_never_repeats_is_never_written_down():
    model = Small().double()
    with mock.patch.object(notes.Notes, "root") as noted:
        each_step(model, steps(lambda m, step: plain(m, step) * (step + 2.0)), microbatch=2)
    assert not noted.called


def test_nor_do_those_that_a_reentrant_checkpoint_leaves_for_later():
    model = Small(w=nn.Parameter(torch.ones(4)), v=nn.Parameter(torch.ones(4))).double()
    with wb.exact(model, 2, memory="1GiB"):
        checkpoint(lambda h: h * (model.w + model.v), model(data()), use_reentrant=True).sin().sum().backward()
    assert model.w.grad.data_ptr() != model.v.grad.data_ptr()
