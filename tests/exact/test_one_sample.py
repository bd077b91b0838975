"""Budgets that cutting between samples and recomputing between BatchNorm layers cannot meet."""

import contextlib
import copy
import functools
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from exact.test_programs import LINES, SEEDS, Program, training
from support.memory import metered
from support.plans import squeezed
from support.twins import FORMS, Kernels, agree, microbatches
from wholebatch._exact.plan import timeline
from wholebatch._exact.plan.budget import parse
from wholebatch._exact.record import starts

CPU = torch.device("cpu")


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(len(shape)))


def held(model, step, block=None):
    """The most that a step holds by the allocator's count, less one set of gradients."""
    with metered(CPU) as meter, block or contextlib.nullcontext():
        step(model)
    return meter.peak - sum(p.grad.nbytes for p in model.parameters() if p.grad is not None)


def fits(share, model, step, same=True):
    """Returns the report. In less than all of stock's memory, the work cannot have been stock's."""
    stock, ours = (copy.deepcopy(model).double() for _ in range(2))
    budget = int(share * held(stock, step))
    assert held(ours, step, wb.exact(ours, memory=budget)) <= 1.02 * budget
    if same:
        states = ([p.grad for p in each.parameters()] + list(each.buffers()) for each in (ours, stock))
        torch.testing.assert_close(*states, rtol=1e-8, atol=1e-8)
    return wb.explain(ours)


def repeated(layers, count=18):
    return nn.Sequential(*(layer for _ in range(count) for layer in layers()))


def dense():
    return nn.Linear(16, 16), nn.GELU()


def on(x):
    return lambda model: model(x).square().mean().backward()


@pytest.mark.parametrize("rows", [2048, 1021])
def test_one_sequence_is_cut_into_rows_and_recomputes_nothing(rows):
    assert fits(1 / 5, repeated(dense), on(randn(1, rows, 16))).flops_ratio == 1


@pytest.mark.parametrize("joined", [False, True])
def test_an_empty_slice_of_one_sequence(joined):
    def step(model):
        y = model(randn(1, 2048, 16))
        (torch.cat([y[0, 0:], y[0, :0]]).square().mean() if joined else y[:, :0].sum() + y.square().mean()).backward()

    fits(1 / 2, repeated(dense), step)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("norm", [nn.BatchNorm3d, nn.InstanceNorm3d, functools.partial(nn.GroupNorm, 2), nn.Identity])
def test_volumes_are_recomputed_within_a_sample(batch, norm):
    fits(1 / 3, repeated(lambda: (nn.Conv3d(8, 8, 1), norm(8), nn.SiLU())), on(randn(batch, 8, 16, 16, 16)))


def test_frozen_layers_with_a_gradient_for_the_input():
    def step(model):
        model(x := randn(1, 8, 64, 64).requires_grad_()).square().mean().backward()
        found.append(x.grad)

    found = []
    fits(1 / 2, repeated(lambda: (nn.Conv2d(8, 8, 1), nn.SiLU())).requires_grad_(False), step)
    torch.testing.assert_close(*found)


def language_model(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 500}
    rest = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0}
    rest = rest if family == "gpt2" else {"intermediate_size": 128, "num_key_value_heads": 2}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes, **rest))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("shape", [(1, 1024), (16, 64)], ids=str)
def test_a_language_model(family, shape):
    ids = torch.randint(500, shape)

    def step(model):  # its own loss, and Llama's norms, are in float32
        F.cross_entropy(model(ids, use_cache=False).logits.flatten(0, 1), ids.flatten()).backward()

    stock, ours = (copy.deepcopy(model) for model in [language_model(family).double()] * 2)
    budget = held(stock, step) // 5
    assert held(ours, step, wb.exact(ours, memory=budget)) <= 1.02 * budget
    tolerance = 1e-8 if family == "gpt2" else 1e-6
    gradients = ([p.grad for p in model.parameters()] for model in (ours, stock))
    torch.testing.assert_close(*gradients, rtol=tolerance, atol=tolerance)
    assert not wb.explain(ours).whole
    assert wb.explain(ours).flops_ratio == 1 or shape[0] == 1


def test_segresnet_on_one_volume():
    model = pytest.importorskip("monai.networks.nets").SegResNet(init_filters=8, blocks_down=(4, 1), blocks_up=(4,))
    x, labels = randn(1, 1, 16, 16, 16), torch.randint(2, (1, 16, 16, 16))
    fits(0.75, model, lambda model: F.cross_entropy(model(x), labels).backward())


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("weighted", [False, True])
def test_cross_entropy_does_not_make_backward_wait_for_every_forward(reduction, weighted):
    x, labels = randn(64, 32, 16), torch.randint(-1, 16, (64 * 32,))
    loss = functools.partial(F.cross_entropy, weight=randn(16).abs() if weighted else None, ignore_index=-1)
    report = fits(1 / 6, repeated(dense), lambda m: loss(m(x).flatten(0, 1), labels, reduction=reduction).backward())
    assert report.flops_ratio == 1


class Attention(nn.Linear):
    def __init__(self):
        super().__init__(8, 24)

    def forward(self, pair):
        x, mask = pair
        return x + F.scaled_dot_product_attention(*super().forward(x)[:, None].chunk(3, -1), mask)[:, 0], mask


@pytest.mark.parametrize("kind", ["float", "bool"])
def test_an_attention_mask_is_neither_copied_nor_converted_whole(kind):
    x, mask = randn(32, 96, 8), randn(32, 1, 96, 96)
    pair = x, mask if kind == "float" else mask > -1
    fits(1 / 2, repeated(lambda: [Attention()], 4), lambda model: model(pair)[0].square().sum().backward())


@pytest.mark.parametrize("batch_first", [True, False])
def test_an_encoder_that_begins_with_attention(batch_first):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=batch_first)
    model = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    assert not fits(1 / 3, model, on(randn(32, 48, 16))).whole


@pytest.mark.parametrize("shape", [(1, 256, 16), (256, 16)], ids=str)
def test_the_tokens_of_such_an_encoders_one_sequence_are_not_taken_for_samples(shape):
    layer = nn.TransformerEncoderLayer(16, 2, 64, 0.0, batch_first=True)
    assert not fits(1 / 2, nn.TransformerEncoder(layer, 6, enable_nested_tensor=False), on(randn(*shape))).whole


class Relative(nn.Module):
    """Attention with a bias that is looked up by distance, as in T5 and Swin, after positions as in Whisper."""

    def __init__(self, how):
        super().__init__()
        self.first, self.layers = nn.Linear(16, 16), nn.ModuleList(nn.Linear(16, 48) for _ in range(6))
        self.how, self.distances, self.positions = how, nn.Embedding(47, 1), nn.Embedding(24, 16)

    def forward(self, x):
        places = torch.arange(24)
        h, apart = self.first(x), places[:, None] - places + 23
        h = h + (self.positions(places) if self.how == "layer" else self.positions.weight[places.expand(len(x), -1)])
        for layer in self.layers:
            q, k, v = layer(h).chunk(3, -1)
            bias = self.distances(apart) if self.how == "layer" else self.distances.weight[apart.flatten()]
            h = h + (q @ k.mT + bias.view(24, 24)).softmax(-1) @ v
        return h


@pytest.mark.parametrize("how", ["layer", "index"])
def test_positions_that_are_looked_up_are_not_taken_for_samples(how):
    assert not fits(1 / 4, Relative(how), on(randn(64, 24, 16))).whole


def test_that_holds_at_every_step_of_one_block():
    model = Relative("layer").double()
    with wb.exact(model, memory="1MiB"):
        for _ in range(12):
            on(randn(64, 24, 16))(model)
            assert not wb.explain(model).whole


class Towers(nn.Embedding):
    def __init__(self, prepare):
        super().__init__(50, 8)
        self.prepare, self.queries, self.items = prepare, repeated(dense, 24), nn.Linear(8, 16)

    def forward(self, x, ids):
        queries, words = self.queries(x).mean(), super().forward(self.prepare(ids))
        return self.items((words[:, None] - words[:, :, None]).tanh().mean(1)) * queries


@pytest.mark.parametrize("prepare", [lambda ids: ids, lambda ids: ids.clamp(max=40)])
def test_a_second_towers_few_tokens_are_no_positions(prepare):
    x, ids = randn(64, 24, 16), torch.arange(12 * 48).view(12, 48) % 50
    fits(1 / 6, Towers(prepare), lambda model: model(x, ids).square().mean().backward())


PASSING = {
    "index_add": lambda x, f, source, target: torch.zeros_like(x).index_add(0, target, f(x[source])),
    "scatter_add_": lambda x, f, source, target: x.new_zeros(x.shape).scatter_add_(
        0, target[:, None].expand(-1, 16), f(x.index_select(0, source))
    ),
    "index_put": lambda x, f, source, target: x.index_put((target - 64,), f(x[source - 64]), accumulate=True),
}


@pytest.mark.parametrize("way", PASSING)
def test_message_passing_is_cut_by_edges(way):
    class Messages(nn.Sequential):
        def forward(self, x):
            return x + PASSING[way](x, super().forward, *edges) / 16

    edges = torch.randint(128, (2, 2048))
    fits(1 / 3, repeated(lambda: [Messages(*dense(), nn.Linear(16, 16))], 8), on(randn(128, 16)))


def test_noise_in_a_step_that_fits_is_stocks():
    def rest(x):
        return x * torch.randn(x.shape, dtype=x.dtype) + torch.rand(x.shape, dtype=x.dtype)

    model = nn.Linear(16, 16)
    model.register_forward_hook(lambda module, args, y: rest(y))
    form = functools.partial(FORMS[2], microbatch=None)
    agree(form, model, lambda model, call: [on(randn(32, 64, 16))(call) for _ in range(3)], split=False)


def test_a_gradient_penalty():
    def step(model):
        x = randn(32, 64, 16).requires_grad_()
        torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum().backward()

    fits(1 / 4, repeated(dense, 6), step)


def test_the_least_budget_for_one_sample_works_and_is_below_stocks():
    model, step = repeated(lambda: (nn.Conv2d(8, 8, 1), nn.SiLU())).double(), on(randn(1, 8, 64, 64))
    with pytest.raises(wb.WholebatchError, match="cannot be met") as refusal, wb.exact(model, memory=1024):
        step(model)
    least = re.search(r'memory="(.*?)"', str(refusal.value))[1]
    with Kernels() as kernels, wb.exact(model, memory=least):
        step(model)
    assert len(kernels.rows["convolution"]) > 18
    assert wb.explain(model).peak_bytes < wb.explain(model).unsplit_bytes / 3


@pytest.mark.parametrize("form", FORMS)
def test_a_loop_over_one_sequence_runs_in_little_more_than_stocks_memory(form):
    class Loop(nn.Linear):
        def forward(self, x):
            h = x[:, 0]
            for step in x.unbind(1):
                h = super().forward(h).add_(step).tanh()
            return h

    form = functools.partial(form, microbatch=None, memory="200KiB")  # the weight's gradient is 32 KiB, at each turn
    agree(form, Loop(64, 64), lambda model, call: on(randn(1, 40, 64))(call), split=False)


class OneSample(Program):
    """The same programs, on values that come from one image or from one sequence."""

    def forward(self, x):
        self.calls += 1
        first = self.conv(x.reshape(1, 4, 16)) if len(self.lines) % 2 else self.linear(x.reshape(1, 16, 4))
        values = [first.view(4, 4, 4)]
        for line, a, b, k in self.lines:
            values.append(LINES[line](self, values[a], values[b], k))
        return values[-1], values[len(values) // 2]


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad", "ignore:Attempting to run cuBLAS")
@pytest.mark.parametrize("seeds", [range(i, SEEDS // 2, 5) for i in range(5)], ids=str)
def test_a_random_program_on_one_sample(device, seeds, monkeypatch, tmp_path):
    monkeypatch.setattr(timeline, "_LONG", 0)
    for seed in seeds[:: 1 if device.type == "cpu" else 10]:
        monkeypatch.setattr(starts, "SMALL", 0 if seed % 4 else starts.SMALL)
        torch.manual_seed(seed)
        model, loop = OneSample(seed).to(device), training(seed, device)
        try:
            loop(*[OneSample(seed).to(device).double()] * 2)
        except RuntimeError:  # stock refuses some
            continue
        settings = {"microbatch": None, "memory": "1TiB", "spill": random.Random(seed).choice([None, tmp_path])}
        try:
            with squeezed(seed), microbatches(or_whole=True) as ran:
                agree(functools.partial(FORMS[seed % 3], **settings), model, loop, 1e-7, split=None)
            assert ran, "nothing was deferred"
        except Exception as error:
            raise AssertionError(f"seed {seed}: {model.lines}") from error


BLOCKS = {
    "LayerNorm": lambda: (nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU()),
    "BatchNorm": lambda: (nn.Linear(16, 16), nn.BatchNorm1d(64), nn.ReLU(inplace=True)),
    "dropout": lambda: (nn.Linear(16, 16), nn.Dropout(0.1)),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("layers", BLOCKS)
def test_a_models_own_checkpoints_cost_nothing(layers, reentrant, autocast):
    def step(run):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 16), *(repeated(BLOCKS[layers], 3) for _ in range(6)))
        with Kernels() as kernels, wb.exact(model, memory=2_000_000):
            with torch.autocast("cpu", enabled=autocast):
                x = model[0](randn(32, 64, 16).float())
                for block in model[1:]:
                    x = run(block, x)
                x = x.float().square().mean()
            x.backward()
        return sum(kernels.rows["addmm"]), [p.grad for p in model.parameters()] + list(model.buffers())

    (rows, found), (plain, expected) = (
        step(functools.partial(checkpoint, use_reentrant=reentrant)),
        step(nn.Module.__call__),
    )
    assert rows == plain
    torch.testing.assert_close(found, expected, **{"rtol": 1.6e-2, "atol": 1e-3} if autocast else {})


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_sees_a_weight_that_has_changed_as_stocks_does(reentrant):
    def loop(model, call):
        x = model[0](randn(32, 64, 16))
        total = checkpoint(model[1:], x, use_reentrant=reentrant).square().mean()
        model[2].weight.data.mul_(2)
        total.backward()

    agree(functools.partial(FORMS[2], microbatch=None, memory=600_000), repeated(dense, 4), loop)


def test_a_hook_on_a_weights_node_sees_its_gradient_under_a_reentrant_checkpoint():
    def loop(model, call):
        seen, weight = [], model[2].weight
        node = torch.autograd.graph.get_gradient_edge(weight).node
        node.register_hook(lambda *_: seen.append(weight.grad.clone()))
        checkpoint(model[1:], model[0](randn(32, 64, 16)), use_reentrant=True).square().mean().backward()
        return seen

    agree(functools.partial(FORMS[2], microbatch=None, memory=900_000), repeated(dense, 4), loop)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("norm", [nn.Identity, nn.LayerNorm])
@pytest.mark.parametrize("way", ["jvp", "dual"])
def test_a_forward_mode_derivative(way, norm):
    def step(model):
        if way == "jvp":
            y, slope = torch.func.jvp(model, (x,), (direction,))
        else:
            with forward_ad.dual_level():
                y, slope = forward_ad.unpack_dual(model(forward_ad.make_dual(x, direction)))
        (y - slope.detach() + slope.sin()).square().sum().backward()

    x, direction = randn(32, 64, 16), randn(32, 64, 16).flip(0)
    fits(1 / 2, repeated(lambda: (*dense(), norm(16)), 6), step)


@pytest.mark.parametrize("tokens", [1024, 1000])
@pytest.mark.parametrize("gathers", [False, True])
def test_logits_that_are_shifted_are_never_whole(tokens, gathers):
    def step(model):
        logits = model(ids)[:, :-1]
        if gathers:
            total = logits.log_softmax(-1).gather(2, ids[:, 1:, None]).sum()
        else:
            total = F.cross_entropy(logits.contiguous().flatten(0, 1), ids[0, 1:])
        del logits
        total.backward()

    ids = torch.randint(200, (1, tokens))
    assert not fits(1 / 4, nn.Sequential(nn.Embedding(200, 16), *dense(), nn.Linear(16, 200)), step).whole


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_edits_its_own_cast_of_a_weight(reentrant):
    def halved(x):
        weight = matrix.double()
        weight.data.mul_(0.5)
        return (x @ weight).tanh()

    def loop(model, call):
        checkpoint(halved, model(randn(32, 64, 16)), use_reentrant=reentrant).square().mean().backward()

    matrix = randn(16, 16).float()
    agree(functools.partial(FORMS[2], microbatch=None, memory=900_000), repeated(dense, 4), loop)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_reentrant_checkpoints_gradients_are_there_for_a_callback_at_the_end(create_graph):
    class Queues(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, callback: vars(ctx).update(callback=callback) or x.clone())

        @staticmethod
        def backward(ctx, gradient):
            torch.autograd.Variable._execution_engine.queue_callback(ctx.callback)
            return gradient, None

    def loop(model, call):
        seen, total = [], checkpoint(model[1:], model[0](randn(32, 64, 16)), use_reentrant=True).square().mean()
        Queues.apply(total, lambda: seen.append(model[2].weight.grad.clone())).backward(create_graph=create_graph)
        return seen

    agree(functools.partial(FORMS[2], microbatch=None, memory=1_500_000), repeated(dense, 4), loop)


def test_two_blanks_in_a_checkpoint_do_not_share_their_memory():
    def block(x):
        first, second = torch.zeros_like(x), torch.zeros_like(x)
        found[:] = first, second
        return x.sin()

    found, model = [], repeated(dense, 2).double()
    with wb.exact(model, memory="1GiB"):
        y = checkpoint(block, model(randn(32, 64, 16)), use_reentrant=False)
    found[0].add_(1)
    assert y.requires_grad
    assert not found[1].any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_on_one_sequence_is_the_same_in_its_checkpoint(reentrant):
    """With no bias the result is linear in the input, so that shows whether backward met the same masks."""
    model = nn.Sequential(*(repeated(lambda: (nn.Linear(16, 16, bias=False), nn.Dropout(0.2)), 3) for _ in range(6)))
    h = x = randn(1, 2048, 16).requires_grad_()
    with wb.exact(model.double(), memory="3MiB"):
        for block in model:
            h = checkpoint(block, h, use_reentrant=reentrant)
        (h := h.sum()).backward()
    torch.testing.assert_close((x * x.grad).sum(), h)
    assert not wb.explain(model).whole


@pytest.mark.parametrize("batch", [2, 3])
def test_the_logits_of_a_few_sequences_are_cut_finer_than_a_sample(batch):
    def step(model):
        F.cross_entropy((model(ids) / 3).tanh().flatten(0, 1), ids.flatten()).backward()

    ids = torch.randint(2000, (batch, 200))
    assert not fits(1 / 10, nn.Sequential(nn.Embedding(2000, 16), repeated(dense, 6), nn.Linear(16, 2000)), step).whole


def test_the_inner_loop_of_maml():
    def step(model):
        weights = dict(model.named_parameters())
        for x in tasks[:2]:
            total = torch.func.functional_call(model, weights, x).square().mean()
            gradients = torch.autograd.grad(total, list(weights.values()), create_graph=True)
            weights = {name: weights[name] - 0.1 * each for name, each in zip(weights, gradients, strict=True)}
        torch.func.functional_call(model, weights, tasks[2]).square().mean().backward()

    tasks = [randn(32, 64, 16).roll(shift, 1) for shift in range(3)]
    fits(1 / 4, repeated(dense, 4), step)


@pytest.mark.parametrize("shape", [(1, 2048, 16), (32, 64, 16)], ids=str)
def test_the_least_budget_is_within_a_tenth_of_the_least_that_works(shape):
    def step(memory):
        with wb.exact(model, memory=int(memory)):
            on(x)(model)

    model, x = repeated(lambda: (*dense(), nn.LayerNorm(16)), 6).double(), randn(*shape)
    with pytest.raises(wb.WholebatchError, match="cannot be met") as refusal:
        step(2048)
    least = parse(re.search(r'memory="(.*?)"', str(refusal.value))[1]).nbytes
    with pytest.raises(wb.WholebatchError, match="cannot be met"):
        step(least / 1.1)
    step(least)


class Scored(nn.Module):
    """Attention as `eager` models write it, with a mask that is made once for all its layers."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.layers, self.dropout = nn.ModuleList(nn.Linear(16, 48, bias=False) for _ in range(3)), dropout

    def forward(self, x, mask):
        for layer in self.layers:
            q, k, v = layer(x).unflatten(2, (3, 8, 2)).permute(2, 0, 3, 1, 4)
            mask = torch.where(mask, 0.0, x.new_tensor(-1e9)) if mask.dtype is torch.bool else mask
            x = x + self.attend(q, k, v, mask).transpose(1, 2).flatten(2)
        return x

    def attend(self, q, k, v, mask):
        return F.dropout((q @ k.mT * 0.7 + mask).softmax(-1), self.dropout) @ v


class ByPyTorch(Scored):
    def attend(self, q, k, v, mask):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, k, v, mask, self.dropout)


@pytest.mark.parametrize("model", [Scored, ByPyTorch])
@pytest.mark.parametrize("samples", [1, 2])
@pytest.mark.parametrize("kind", ["bool", "each sample's", "each head's", "one for all"])
def test_the_scores_of_attention_are_cut_by_head(kind, samples, model):
    axes = {"each head's": (1, 8), "one for all": ()}.get(kind, (samples, 1))
    x, mask = randn(samples, 192, 16), randn(*axes, 192, 192)
    mask = mask > -1 if kind == "bool" else mask
    report = fits(1 / 4 / samples, model(), lambda model: model(x, mask).square().mean().backward())
    assert report.peak_bytes < 3 * 8 * 192 * 192 * 8  # a sample's scores, their softmax and one gradient


@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize("run", [nn.Module.__call__, functools.partial(checkpoint, use_reentrant=True)])
def test_dropout_on_scores_that_are_cut_by_head_is_the_same_in_backward(run, samples):
    class Values(Scored):
        """Linear in its input, so that shows whether backward met the same masks."""

        def attend(self, q, k, v, mask):
            q, k, _ = self.layers[1](fixed).detach().unflatten(2, (3, 8, 2)).permute(2, 0, 3, 1, 4)
            return super().attend(q, k, v, mask)

    fixed, x, model = randn(samples, 192, 16), randn(samples, 192, 16).flip(1).requires_grad_(), Values(0.3).double()
    with Kernels() as kernels, wb.exact(model, memory="4MiB"):
        (total := run(model, x, randn(192, 192)).sum()).backward()
    torch.testing.assert_close((x * x.grad).sum(), total)
    assert max(kernels.rows["_softmax"]) < 8


@pytest.mark.parametrize("samples", [2, 3])
def test_the_hidden_layers_of_a_few_sequences_are_cut_along_them(samples):
    class Gated(nn.Sequential):
        def forward(self, x):
            return x + self[2](F.silu(self[0](x)) * self[1](x) * scales)

    scales, model = (
        randn(samples, 1, 112),
        repeated(lambda: [Gated(nn.Linear(16, 112), nn.Linear(16, 112), nn.Linear(112, 16))], 2),
    )
    report = fits(1 / 4 / samples, model, on(randn(samples, 1024, 16) / 4))
    assert report.peak_bytes < 3 * 1024 * 112 * 8  # of the six that one sample's backward holds


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def wide():
    return repeated(lambda: [Residual(nn.Linear(16, 256), nn.Tanh(), nn.Linear(256, 16))], 3)


@pytest.mark.parametrize("shape", [(1, 1536, 16), (3, 512, 16), (24, 64, 16)], ids=str)
def test_the_gradient_of_a_plain_sum_is_split_too(shape):
    assert not fits(1 / 5, wide(), lambda model: model(randn(*shape)).sum().backward()).whole


@pytest.mark.parametrize("shape", [(3, 512, 16), (64, 32, 16), (256, 8, 16)], ids=str)
def test_the_least_budget_works_whether_or_not_it_would_get_finer_cuts(shape):
    model, step = wide().double(), on(randn(*shape))
    with pytest.raises(wb.WholebatchError, match="cannot be met") as refusal, wb.exact(model, memory=2048):
        step(model)
    least = parse(re.search(r'memory="(.*?)"', str(refusal.value))[1]).nbytes
    assert held(model, step, wb.exact(model, memory=least)) <= 1.02 * least


ALONG_THE_LOGITS = {
    "an entropy": lambda z: torch.distributions.Categorical(logits=z).entropy().mean(),
    "a z-loss": lambda z: z.logsumexp(-1).square().mean(),
    "centred": lambda z: (z - z.mean(2, keepdim=True)).tanh().square().mean(),
    "the largest": lambda z: (z / (1 + z.abs().amax(-1, keepdim=True))).sin().mean(),
    "a running sum": lambda z: z.softmax(-1).cumsum(-1).square().mean(),
    "deviations": lambda z: torch.stack(torch.var_mean(z, -1)).sin().sum(),
}


@pytest.mark.parametrize("loss", ALONG_THE_LOGITS)
def test_what_reduces_or_scans_the_logits_is_cut_by_tokens_too(loss):
    ids, model = torch.randint(2000, (3, 192)), nn.Sequential(nn.Embedding(2000, 16), *dense(), nn.Linear(16, 2000))
    share = 1 / 8 if loss in ("an entropy", "a z-loss") else 0.5  # the others' gradients are spread a sample at a time
    report = fits(share, model, lambda m: ALONG_THE_LOGITS[loss](m(ids)).backward())
    assert all(whole.bytes <= ids.numel() for whole in report.whole)  # the distribution checks each token


@pytest.mark.parametrize("queries", [5, 13])
def test_learned_queries_that_are_the_same_at_every_place(queries):
    class Places(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.table, self.query, self.key = (nn.Linear(16, 16) for _ in range(4))
            self.rest = repeated(dense, 2)

        def forward(self, x):
            keys = self.key(self.first(x)).view(-1, 1, 4, 16)
            asks = self.table(x.new_ones(queries, 16).cumsum(0)).expand(len(keys), -1, -1)
            return self.rest(F.scaled_dot_product_attention(self.query(asks)[:, None], keys, keys)[:, 0] + asks)

    fits(1 / 4, Places(), on(randn(1, 16384, 16)))
