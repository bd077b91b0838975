"""If a budget works, so does every larger one, and so does the one that a refusal names.

The batches here are too many for tiles. Near the budget at which those begin it can fail: see docs/tiles.md.
"""

import copy
import os
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb
from exact.test_tiles import Lambda
from wholebatch._exact.plan.budget import parse

SEEDS = int(os.environ.get("WHOLEBATCH_BUDGET_SEEDS", "8"))


class Attention(nn.Linear):
    def __init__(self, is_fused):
        super().__init__(16, 48)
        self.is_fused = is_fused

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (4, 4)).transpose(1, 2) for part in super().forward(x).chunk(3, -1))
        y = F.scaled_dot_product_attention(q, k, v) if self.is_fused else (q @ k.mT).softmax(-1) @ v
        return x + y.transpose(1, 2).flatten(2)


def sequences(chance):
    blocks = [
        lambda: Attention(chance.random() < 0.5),
        lambda: nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)),
        lambda: nn.LayerNorm(16),
    ]
    words = chance.choice([16, 600])
    body = [chance.choice(blocks)() for _ in range(chance.randrange(2, 6))]
    ids = torch.randint(words, (chance.choice([1, 2, 3, 8]), chance.choice([64, 128])))
    losses = [lambda z: F.cross_entropy(z.flatten(0, 1), ids.flatten()), lambda z: z.logsumexp(-1).mean()]
    return nn.Sequential(nn.Embedding(words, 16), *body, nn.Linear(16, words)), ids, chance.choice(losses)


def images(chance):
    blocks = [
        lambda: nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()),
        lambda: nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)),
        lambda: nn.GroupNorm(2, 8),
        lambda: Lambda(lambda h: h * h.mean((2, 3), keepdim=True).sigmoid()),
        lambda: Lambda(lambda h: h.flip(2)),
    ]
    body = [chance.choice(blocks)() for _ in range(chance.randrange(2, 7))]
    x = torch.randn(chance.choice([5, 8, 13]), 3, 48, 24)
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), *body, nn.Conv2d(8, 1, 1)), x, lambda y: y.square().mean()


def weights(chance):
    """Each micro-batch makes its own part of a weight's gradient, so splitting can take more than it saves."""
    width = chance.choice([64, 128])
    body = [layer for _ in range(chance.randrange(1, 4)) for layer in (nn.Conv2d(width, width, 3, 1, 1), nn.ReLU())]
    model = nn.Sequential(nn.Conv2d(3, width, 3, 1, 1), nn.BatchNorm2d(width), *body)
    return model, torch.randn(chance.choice([3, 5, 8]), 3, 3, 3), lambda y: y.square().mean()


def outcome(model, x, loss, memory):
    """The bytes that the refusal names, or None. With the unsplit step's memory."""
    try:
        with wb.exact(twin := copy.deepcopy(model), memory=memory):
            loss(twin(x)).backward()
    except wb.WholebatchError as error:
        return parse(re.search(r'memory="(.*?)"', str(error))[1]).nbytes, None
    return None, wb.explain(twin).unsplit_bytes


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("program", [sequences, images, weights])
def test_budgets_are_ordered(program, seed):
    step = program(chance := random.Random(seed))
    unsplit, shares = outcome(*step, "1GiB")[1], sorted(2 ** chance.uniform(-4.5, 0) for _ in range(6))
    for budgets in ([int(share * unsplit) for share in shares], shares):
        named = [outcome(*step, budget)[0] for budget in budgets]
        accepted = [least is None for least in named]
        assert accepted == sorted(accepted), list(zip(budgets, named, strict=True))
        assert [least for least in set(named) - {None} if outcome(*step, least)[0]] == []


def test_where_tiles_do_not_help_the_budget_that_is_named_gets_none():
    layers = (nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()) for _ in range(2))
    model = nn.Sequential(nn.Conv2d(3, 8, 1), next(layers), Lambda(lambda h: h.flip(2)), *layers)
    step = model, torch.randn(2, 3, 512, 64), lambda y: y.square().mean()
    (least, _), (_, unsplit) = outcome(*step, "2MiB"), outcome(*step, "1GiB")
    assert least <= 1.05 * unsplit
    assert outcome(*step, least)[0] is None


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_refusal_names_little_more_than_the_unsplit_step_takes(seed):
    step = weights(random.Random(seed))
    unsplit = outcome(*step, "1GiB")[1]
    assert outcome(*step, unsplit // 10)[0] <= 1.2 * unsplit
