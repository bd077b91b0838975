"""Seeded random shapes, histories and graphs, against the oracle."""

import copy
import pickle
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from torch import nn
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from exact.test_steps import Net, batch, check, twins
from support.oracle import STOCK, TOLERANCE, close, pair, same_buffers, same_gradients, skewed, step, unrecorded


@settings(max_examples=300)
@given(
    shape=st.lists(st.integers(1, 19), min_size=1, max_size=4),
    sizes=st.lists(st.sampled_from([0, 6, 7, 11]), min_size=1, max_size=4).filter(any),
    dtype=st.sampled_from(list(TOLERANCE)),
    options=st.fixed_dictionaries({"momentum": st.sampled_from([0.1, 1.0, None]), "affine": st.booleans()}),
    backend=st.sampled_from(["native", "portable"]),
    data=st.data(),
)
def test_any_shape_stride_dtype_and_split(shape, sizes, dtype, options, backend, data):
    torch.manual_seed(0)
    wb.set_backend(backend)
    rank = len(shape) + 1
    layer, oracle = pair(STOCK[rank](shape[0], **options), torch.promote_types(dtype, torch.float32))
    order = data.draw(st.permutations(range(rank)))
    pieces = [torch.empty_permuted(x.shape, order, dtype=dtype).copy_(x) for x in skewed(sizes, *shape)]
    with wb.accumulate(layer), unrecorded(oracle):
        for x in pieces:
            for actual, expected in zip(step(layer, x), step(oracle, x.double().contiguous()), strict=True):
                close(actual, expected)
    same_gradients(layer, oracle, dtype)
    oracle(torch.cat(pieces).double())
    same_buffers(layer, oracle)


class Histories(RuleBasedStateMachine):
    """The oracle is given each batch whole, at the moment when the layer should update."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.oracle = pair(nn.BatchNorm1d(3, momentum=None))
        self.window, self.pauses, self.pending, self.graphs = None, [], [], []

    def update(self):
        x, self.pending = torch.cat([torch.empty(0, 3).double(), *self.pending]), []
        if len(x) and x.isfinite().all():
            self.oracle(x)

    @rule(size=st.sampled_from([0, 2, 5]), reentrant=st.sampled_from([None, True, False]), poison=st.integers(0, 9))
    def forward(self, size, reentrant, poison):
        x = ((torch.randn(size, 3).double() + size) / bool(poison)).requires_grad_()
        self.graphs.append(self.layer(x) if reentrant is None else checkpoint(self.layer, x, use_reentrant=reentrant))
        if not self.pauses:
            self.pending.append(x.detach())
            if self.window is None:
                self.update()

    @precondition(lambda self: self.graphs)
    @rule()
    def replay(self):
        self.graphs.pop(0).sum().backward()

    @precondition(lambda self: self.window is None)
    @rule()
    def open(self):
        self.window = wb.accumulate(self.layer).open()

    @precondition(lambda self: self.window)
    @rule(action=st.sampled_from(["commit", "discard", "close", "raise"]))
    def end_a_batch(self, action):
        self.window.__exit__(KeyError, None, None) if action == "raise" else getattr(self.window, action)()
        if action in ("commit", "close"):
            self.update()
        self.pending, self.window = [], self.window if action in ("commit", "discard") else None

    @rule(enter=st.booleans())
    def pause(self, enter):
        if enter and len(self.pauses) < 2:
            self.pauses.append(ExitStack())
            self.pauses[-1].enter_context(wb.paused(self.layer))
        elif self.pauses:
            self.pauses.pop().close()

    @rule(duplicate=st.sampled_from([copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]))
    def continue_with_a_copy(self, duplicate):
        self.layer, self.window, self.pauses, self.pending = duplicate(self.layer), None, [], []

    @rule()
    def load(self):
        self.layer.load_state_dict({key: value for key, value in self.oracle.state_dict().items() if "_" in key}, False)
        self.pending = []

    @invariant()
    def agrees(self):
        same_buffers(self.layer, self.oracle)


TestHistories = Histories.TestCase
TestHistories.settings = settings(max_examples=150, stateful_step_count=30)


def overwrites(m, a, b):
    a = a * 1
    a.transpose(1, 3)[:, 1:3] += b[:, :2]
    return a


NODES = [
    lambda m, a, b: m.a(a),
    lambda m, a, b: m.b(a),
    lambda m, a, b: m.c(m.conv(a)),
    lambda m, a, b: m.a(m.conv2(a)).add_(b).tanh_(),
    lambda m, a, b: m.flat(a.transpose(0, 2).reshape(-1, 4)).view(4, 4, -1, 4).transpose(0, 2),
    lambda m, a, b: m.conv(a),
    lambda m, a, b: m.linear(a),
    lambda m, a, b: a + b,
    lambda m, a, b: a * b.sigmoid(),
    lambda m, a, b: a * m.token,
    lambda m, a, b: a.detach().cos() + b,
    lambda m, a, b: a.transpose(1, 2),
    lambda m, a, b: torch.cat([a, b], 1)[:, 1:5],
    lambda m, a, b: m.b(torch.cat([a, b])).chunk(2)[1],
    lambda m, a, b: F.avg_pool2d(a, 3, 1, 1).softmax(1) @ b,
    lambda m, a, b: a + b.mean((2, 3), keepdim=True),
    overwrites,
]


@settings(max_examples=150)
@given(
    nodes=st.lists(
        st.tuples(st.integers(0, len(NODES) - 1), st.integers(1, 4), st.integers(1, 9)), min_size=1, max_size=10
    ),
    size=st.integers(1, 6),
    microbatch=st.integers(1, 3),
    frozen=st.sampled_from(["a", "conv", "token", None]),
    in_eval=st.sampled_from(["a", "b", "flat", None]),
    on_disk=st.booleans(),
)
def test_any_graph(tmp_path, nodes, size, microbatch, frozen, in_eval, on_disk):
    def forward(m, x):
        values = [x]
        for kind, first, second in nodes:
            values.append(NODES[kind](m, values[-min(first, len(values))], values[-min(second, len(values))]))
        return values[-1], values[len(values) // 2], m.conv2(x)  # so that something is split, whatever the nodes

    torch.manual_seed(0)
    model = Net(forward)
    if frozen:
        getattr(model, frozen).requires_grad_(False)
    if in_eval:
        getattr(model, in_eval).eval()
    check(*twins(model, microbatch, spill=tmp_path if on_disk else None), batch(size), split=size > microbatch)
