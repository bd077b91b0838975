"""Row kernels against the oracle: on a GPU, or else in Triton's interpreter."""

import contextlib
import copy
import os
import random
import threading
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch._decomp import decomposition_table

import wholebatch as wb
from support.oracle import close, same_gradients
from support.plans import squeezed
from support.twins import Kernels
from wholebatch._exact.graph.cache import graphs
from wholebatch._exact.lower.rows import patterns
from wholebatch._exact.run.loop import Loop
from wholebatch._kernels import row_formula, trust
from wholebatch._torch import schemas

rows = pytest.importorskip("wholebatch._kernels.fused.rows")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pytestmark = [pytest.mark.cuda] * (DEVICE.type == "cuda")
aten = torch.ops.aten


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """The formula of each row kernel that a sweep has launched."""
    found, run = [], Loop.run

    def noting(loop, region):
        found.extend(x.compiled.compiled.formula for x in loop.code.kernels if type(x.compiled) is rows.Kernel)
        run(loop, region)

    wb.set_backend("triton")
    monkeypatch.setattr(Loop, "run", noting)
    return found


def names(formulas):
    return Counter(term.name for formula in formulas for term in formula.terms)


class Around(nn.Module):
    """A linear layer, `middle(self, h)`, and a linear layer."""

    def __init__(self, middle, width=8, **members):
        super().__init__()
        self.middle, self.first, self.last = middle, nn.Linear(4, width), nn.LazyLinear(3)
        self.weight, self.bias = (nn.Parameter(torch.randn(width)) for _ in range(2))
        for key, member in members.items():
            setattr(self, key, member)

    def forward(self, x):
        y = self.middle(self, self.first(x))
        return y if not y.dim() else self.last(y).sin().sum()


def agrees(model, x, inside=True, plans=contextlib.nullcontext, steps=1, **settings):
    model, x = model.to(DEVICE), x.to(DEVICE)
    with torch.no_grad():
        model(x)
    if nn.parameter.is_lazy(getattr(getattr(model, "last", None), "weight", None)):
        del model.last
    oracle = copy.deepcopy(model).double()
    for _ in range(steps):
        with plans(), wb.exact(model, **settings or {"microbatch": 2}):
            loss = model(x)
            loss.backward() if inside else None
        None if inside else loss.backward()
        (expected := oracle(x.double() if x.is_floating_point() else x)).backward()
        close(loss, expected)
        same_gradients(model, oracle)


def tokens(*shape):
    shape = shape or (5, 3)
    return torch.randn(*shape, 4) + torch.arange(shape[0]).view(-1, *[1] * len(shape)) / 3


def like(h, *shape):
    """The same numbers in either dtype."""
    return torch.rand(shape or h.shape, generator=torch.Generator().manual_seed(1)).to(h)


def rotated(h):
    heads = h.unflatten(-1, (2, -1)).transpose(1, 2)
    half = heads.shape[-1] // 2
    table = like(h, *heads.shape[2:])
    turned = torch.cat((-heads[..., half:], heads[..., :half]), -1)
    return (heads * table.cos() + turned * table.sin()).transpose(1, 2).flatten(2)


def masked(h, softmax):
    """Its first token sees nothing."""
    allowed = like(h, *h.shape[1:]) > 0.4
    allowed[:, -1], allowed[0] = True, softmax is not aten._safe_softmax
    return softmax(h.masked_fill(~allowed, -torch.inf), -1) * h


MIDDLES = {
    "layer norm": (lambda m, h: F.layer_norm(h + h.tanh(), h.shape[-1:], m.weight, m.bias).relu(), {"mean", "rsqrt"}),
    "plain layer norm": (lambda m, h: F.gelu(F.layer_norm(h, h.shape[-1:], eps=0.5)), {"mean", "gelu_backward"}),
    "rms norm": (lambda m, h: m.weight * (h * (h.pow(2).mean(-1, True) + 1e-6).rsqrt()), {"mean", "sum", "cube"}),
    "over channels": (lambda m, h: ((c := h.mT) / (c.pow(2).sum(1, True) + 1).sqrt()).mT, {"sum", "sqrt"}),
    "gated": (lambda m, h: F.silu(m.gate(h), inplace=True) * m.up(h), {"silu", "silu_backward"}),
    "gpt-2's gelu": (lambda m, h: 0.5 * h * (1 + (0.8 * (h + 0.04 * h**3)).tanh()), {"cube", "tanh_backward"}),
    "rotary": (lambda m, h: rotated(h), {"cat", "pad", "slice"}),
    "softmax": (lambda m, h: masked(h, torch.softmax), {"exponentials", "where"}),
    "safe softmax": (lambda m, h: masked(h, aten._safe_softmax), {"exponentials", "where"}),
    "log softmax": (lambda m, h: (1 - h * 30).log_softmax(-1).exp(), {"exponentials", "log"}),
    "steps": (lambda m, h: F.leaky_relu(F.hardtanh(h * 2, -0.5, 3), 0.3).add_(m.bias).relu_(), {"threshold_backward"}),
    "joined": (lambda m, h: torch.cat((h.exp(), h.sum(-1, True), h[..., 1:4] * 2), -1).sigmoid(), {"cat"}),
    "spread": (lambda m, h: h.mean(-1, True).expand_as(h).mul(2).sum(-1, True) * h, {"sum", "mean"}),
    "about the batch's mean": (lambda m, h: (h * 2 - (h * h).sum((0, 1)) / 15).tanh(), {"tanh"}),
    "one column": (lambda m, h: (h.mean(-1, True) * 2)[..., -1:] * h, {"pad"}),
    "gaps": (lambda m, h: (h * like(h, 5, 3, 2 * h.shape[-1])[..., ::2] + like(h, 9, 3, 1)[4:] * h).tanh(), {"tanh"}),
    "misaligned": (lambda m, h: (h * like(h, h.numel() + 1)[1:].view(h.shape)).tanh(), {"tanh"}),
}


@pytest.mark.parametrize("width", [16, 12])
@pytest.mark.parametrize("name", MIDDLES)
def test_each_kind_of_operator(name, width, launched):
    middle, terms = MIDDLES[name]
    agrees(Around(middle, width, gate=nn.Linear(width, 8), up=nn.Linear(width, 8)), tokens())
    assert terms <= names(launched).keys()
    assert width % 8 or any(formula.vector == 8 for formula in launched)


@pytest.mark.parametrize("eps", [None, 0.5])
@pytest.mark.parametrize("weighted", [False, True])
def test_pytorchs_own_rms_norm(eps, weighted, launched):
    def middle(m, h):
        weight = m.weight if weighted else None
        if h.dtype is torch.float64:
            return F.rms_norm(h * 1e-3, (8,), weight, eps or torch.finfo(torch.float32).eps).tanh()
        return aten._fused_rms_norm(h * 1e-3, [8], weight, eps)[0].tanh()

    kernels = Kernels()
    with torch.library._scoped_library("aten", "IMPL") as library:  # only a GPU has the fused operators
        for operator in (aten._fused_rms_norm.default, aten._fused_rms_norm_backward.default):
            library.impl(operator, decomposition_table[operator], "CPU")
        schemas.is_composite.cache_clear()
        try:
            agrees(Around(middle), tokens(), plans=lambda: kernels)
        finally:
            schemas.is_composite.cache_clear()
    assert "mean" in names(launched)
    assert "addmm" in kernels.rows
    assert not any("rms" in name for name in kernels.rows)


def classified(labels, **options):
    def middle(m, h):
        weight = like(h, h.shape[-1]) if options.get("weight") else None
        loss = F.cross_entropy(h.flatten(0, 1) * 3, labels.to(h.device).flatten(), **options | {"weight": weight})
        return (loss * like(loss)).sum() if loss.dim() else loss / 4

    return middle


@pytest.mark.parametrize("classes", [7, 16, row_formula.WIDEST_HELD + 9])
@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "sum"}, {"reduction": "none"}, {"ignore_index": 2}, {"label_smoothing": 0.1}, {"weight": True}],
    ids=str,
)
def test_cross_entropy(classes, options, launched):
    labels = torch.tensor([[0, 2], [classes - 1, 3], [2, 1]])
    labels[0, 1] = labels[2, 0] = options.get("ignore_index", -100)
    agrees(Around(classified(labels, **options), classes), tokens(3, 2))
    assert "exponentials" in names(launched)
    assert "weight" in options or {"pick", "hot"} <= names(launched).keys()


def test_a_norm_that_is_too_wide_to_hold(launched):
    width = row_formula.WIDEST_HELD + 8
    agrees(Around(lambda m, h: F.layer_norm(h * 2, (width,), m.weight, m.bias), width), tokens(3, 1))
    assert "rsqrt" in names(launched)


def test_the_logits_become_their_gradient_in_one_kernel(launched):
    agrees(Around(classified(torch.arange(15) % 9), 9), tokens(), microbatch=2, memory="1GiB")
    assert len(set(launched)) == 1
    assert len(launched[0].stored) == 1


def test_a_loss_that_is_not_linear_in_the_cross_entropy(launched):
    middle = classified(torch.arange(15) % 9)
    agrees(Around(lambda m, h: middle(m, h).exp(), 9), tokens(), microbatch=2, memory="1GiB")
    assert {"pick", "hot"} <= names(launched).keys()


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a GPU's kernel asserts, as stock's does, which ends the process")
@pytest.mark.parametrize("label", [9, -1])
def test_a_label_that_is_no_class_gives_no_number(label):
    model = Around(classified(torch.tensor([1] * 14 + [label]), ignore_index=0), 9)
    with wb.exact(model, 2):
        loss = model(tokens())
    assert loss.isnan()


def test_numbers_that_change_at_every_step_reach_the_kernel(launched):
    def middle(m, h):
        m.calls = getattr(m, "calls", 0) + 1
        return F.layer_norm(h * m.calls + 1, (8,), eps=m.calls / 4).masked_fill(like(h) > 0.8, m.calls)

    agrees(Around(middle), tokens(), steps=3)
    assert "number" in names(launched)


def test_backward_computes_again_what_stock_would_save(launched):
    agrees(Around(MIDDLES["gpt-2's gelu"][0]), tokens(), microbatch=2, memory="1GiB")
    forward, backward = (formula for formula in dict.fromkeys(launched) if "tanh" in names([formula]))
    assert len(forward.stored) == len(backward.stored) == 1
    assert names([backward])["load"] == 2


def test_a_step_runs_on_pytorchs_operators_where_a_kernel_gives_way(launched, monkeypatch):
    prepare = rows.prepare
    monkeypatch.setattr(rows, "prepare", lambda x, *rest, **more: None if x.totals else prepare(x, *rest, **more))
    graphs.clear()
    try:
        agrees(Around(MIDDLES["layer norm"][0]), tokens())
    finally:
        graphs.clear()
    assert launched
    assert not any(formula.totals for formula in launched)


@pytest.mark.parametrize("fault", [("tl.rsqrt(", "tl.sqrt("), (" // ", " % "), ("part < written", "part < 0")])
def test_the_check_finds_a_kernel_that_is_wrong(fault, launched, monkeypatch):
    agrees(Around(lambda m, h: F.layer_norm(h * like(h, 3, 1), (8,), m.weight).tanh()), tokens())
    source_of = rows.kernel.source_of
    formula = next(x for x in launched if fault[0] in source_of(x, rows.tile_for(x, 8), False).text)
    counts = []
    for old, new in (("", ""), fault):

        def changed(*given, old=old, new=new):
            source = source_of(*given)
            return source._replace(text=source.text.replace(old, new))

        monkeypatch.setattr(rows.kernel, "source_of", changed)
        device = torch.empty(0, device=DEVICE).device
        counts.append(int(rows.check.mismatches(rows.Compiled(formula, rows.tile_for(formula, 8), device), 8)))
    assert counts[0] == 0 < counts[1]


class Causal(nn.Module):
    def __init__(self, family, **sizes):
        super().__init__()
        sizes |= {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "vocab_size": 40}
        config = transformers.AutoConfig.for_model(family, **sizes, bos_token_id=0, eos_token_id=0)
        self.model = transformers.AutoModelForCausalLM.from_config(config)

    def forward(self, ids):
        logits = self.model(ids, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), ids.roll(-1, 1).flatten())


FAMILIES = {
    "llama": {"intermediate_size": 24, "num_key_value_heads": 1},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
}


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("shape", [(3, 4), (1, 12)], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_language_models_under_tight_plans(family, shape, inside, launched):
    model, ids = Causal(family, **FAMILIES[family]), torch.randint(40, shape)
    agrees(model, ids, inside, lambda: squeezed(3, steady=True), steps=2, memory="1GiB")
    assert {"exponentials", "mean"} <= names(launched).keys()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_under_autocast_it_is_as_close_to_the_oracle_as_stock_is(family, dtype, launched):
    model, ids, found = Causal(family, **FAMILIES[family]).to(DEVICE), torch.randint(40, (3, 6), device=DEVICE), []
    for kind in ("oracle", "stock", "exact"):
        twin = copy.deepcopy(model).double() if kind == "oracle" else copy.deepcopy(model)
        with wb.exact(twin, 2, memory="1GiB") if kind == "exact" else contextlib.nullcontext():
            with torch.autocast(DEVICE.type, dtype, enabled=kind != "oracle"):
                loss = twin(ids)
            (loss * 64).backward()
        found.append(torch.cat([p.grad.double().flatten() for p in twin.parameters()]))
    oracle, stock, ours = found
    assert (ours - oracle).norm() <= 1.5 * (stock - oracle).norm()
    assert any(term.dtype is dtype for formula in launched for term in formula.terms)


def _either(h, other):
    return other if other.shape == h.shape else h


STEPS = [
    lambda m, h, other: h + _either(h, other),
    lambda m, h, other: h * _either(h, other).sigmoid(),
    lambda m, h, other: (h * 0.5).add_(_either(h, other)).tanh_(),
    lambda m, h, other: h * like(h, *h.shape[1:]) - like(h, len(h), 1, 1),
    lambda m, h, other: h.where(like(h) > 0.5, _either(h, other) / 2),
    lambda m, h, other: F.layer_norm(h, h.shape[-1:], m.weight if h.shape[-1] == 8 else None, eps=0.1),
    lambda m, h, other: h.softmax(-1) * 4,
    lambda m, h, other: h.log_softmax(1),
    lambda m, h, other: h - h.mean(2)[..., None],
    lambda m, h, other: h * (_either(h, other).square().sum(1, True) + 1).rsqrt(),
    lambda m, h, other: h - h.sum((0, 1)) / 9,
    lambda m, h, other: torch.cat((h[..., 1:].neg(), h[..., :1]), -1),
    lambda m, h, other: torch.cat((F.silu(h)[..., -2:], _either(h, other)[..., :-2]), -1),
    lambda m, h, other: h.mT,
    lambda m, h, other: h.mT.contiguous(),
    lambda m, h, other: (h.transpose(0, 1).contiguous() * 1.5).transpose(0, 1),
    lambda m, h, other: F.gelu(h.reshape(-1, 4)).view(h.shape),
    lambda m, h, other: h[:, :1].expand_as(h).tanh() + h,
    lambda m, h, other: m.mix(h) if h.shape[-1] == 8 else h.sin(),
    lambda m, h, other: h + h.detach().sum().item() * 0,
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("WHOLEBATCH_ROW_SEEDS", 24))))
def test_random_programs_under_random_plans(seed):
    chance = random.Random(seed)
    program = [(chance.choice(STEPS), chance.randrange(-3, 0), chance.randrange(i + 3)) for i in range(10)]

    def middle(m, h):
        values = [h, h * 2, h.tanh()]
        for step, first, second in program:
            values.append(step(m, values[first], values[second]))
        return torch.cat([x.flatten(1) for x in values[-3:]], 1) / 8

    torch.manual_seed(seed)
    x, inside = tokens(chance.choice([1, 2, 5]), chance.choice([4, 8])), chance.random() < 0.7
    settings = {"plans": lambda: squeezed(seed, steady=True), "memory": "1GiB", "steps": 2} if seed % 3 else {}
    agrees(Around(middle, mix=nn.Linear(8, 8)), x, inside, **settings)


SLICES = {
    "shifted": lambda z: z[:, :-1],
    "a prompt left out": lambda z: z[:, 5:],
    "the last token": lambda z: z[:, -1:],
    "every other": lambda z: z[:, 1::2],
    "the middle": lambda z: z[:, 3:-4],
}


@pytest.mark.parametrize("seed", range(int(os.environ.get("WHOLEBATCH_ROW_SEEDS", 30))))
def test_random_programs_on_a_slice_of_one_sequence(seed, launched):
    """The slice's tokens are not its source's, so a row kernel before it computes some for its neighbours too."""
    chance = random.Random(seed)
    rowwise = [STEPS[i] for i in (0, 1, 5, 6, 8, 9, 11, 18)]
    before, after, cut = chance.sample(rowwise, 3), chance.sample(rowwise, seed % 3), list(SLICES.values())[seed % 5]

    def middle(m, h):
        for step in before:
            h = step(m, h, h * m.weight + m.bias)
        kept = cut(m.mix(h) if seed % 2 else h)
        kept = kept.contiguous() if seed % 4 < 2 else kept.log_softmax(-1)
        for step in after:
            kept = step(m, kept, kept * m.bias)
        labels = torch.arange(kept.shape[1], device=h.device) % 8
        return F.cross_entropy(kept.reshape(-1, 8), labels) + (h * m.bias).sum((0, 1)).sin().sum() * (seed % 7 < 3)

    torch.manual_seed(seed)
    settings = {"plans": lambda: squeezed(seed, steady=True), "memory": "1GiB", "steps": 2}
    agrees(Around(middle, mix=nn.Linear(8, 8)), tokens(1, chance.choice([12, 16, 21])), seed % 3 > 0, **settings)
    assert launched


@pytest.mark.parametrize("seed", range(4))
def test_other_lengths_are_grouped_as_the_first_was(seed, monkeypatch, launched):
    """Some of them are a width of the model's too, or 1, or make rows that do not begin on 16 bytes."""

    def block(m, h):
        first, second = (h := F.layer_norm(h, h.shape[-1:], m.weight, m.bias)).chunk(2, -1)
        scores = (m.inner(h + torch.cat([-second, first], -1)) @ h.mT / h.shape[1]).softmax(-1)
        return h + F.silu(scores @ h) * h[:, -1:].mean(-1, True)

    followed, follow = [], patterns.follow
    monkeypatch.setattr(patterns, "follow", lambda *args: (followed.append(follow(*args)), followed[-1])[1])
    model = Around(lambda m, h: block(m, block(m, block(m, h))), inner=nn.Linear(8, 8))
    for length in random.Random(seed).sample([1, 2, 3, 4, 5, 6, 7, 8, 16], 5):
        agrees(model, tokens(4 - seed % 2, length), microbatch=2, memory="1GiB")
        model.zero_grad()
    assert any(followed)
    assert launched


@pytest.mark.parametrize("fault", [None, "differs", "cannot be built", KeyboardInterrupt])
def test_new_kernels_are_compiled_side_by_side_and_checked_before_any_is_launched(fault, launched, monkeypatch):
    compile_, mismatches, threads = rows.Compiled.compile, rows.check.mismatches, []

    def compiling(compiled):
        threads.append(threading.current_thread())
        if fault == "cannot be built" and compiled.formula.totals:
            raise RuntimeError("no such instruction")
        compile_(compiled)

    def checking(compiled, width):
        if fault is KeyboardInterrupt and not interrupts:
            interrupts.append(None)
            raise KeyboardInterrupt
        return mismatches(compiled, width) + (fault == "differs" and bool(compiled.formula.totals))

    interrupts, model = [], Around(MIDDLES["layer norm"][0])
    monkeypatch.setattr(trust, "_verdicts", {"the first": None})
    monkeypatch.setattr(trust, "reported", {})
    monkeypatch.setattr(trust, "refusals", trust.refusals + random.Random(str(fault)).randrange(10**9))
    monkeypatch.setattr(rows.Compiled, "compile", compiling)
    monkeypatch.setattr(rows.check, "mismatches", checking)
    if fault is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            agrees(copy.deepcopy(model), tokens())
    with pytest.warns(RuntimeWarning, match="Triton kernel") if type(fault) is str else contextlib.nullcontext():
        agrees(model, tokens())
    assert any(formula.totals for formula in launched) == (type(fault) is not str)
    assert len(threads) > 1
    assert threading.current_thread() not in threads
    assert not any(thread.is_alive() for thread in threads)
