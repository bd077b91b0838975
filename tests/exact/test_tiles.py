"""Each rule for tiles against the oracle, with seeded random geometry, odd sizes, and tiles down to one row."""

import contextlib
import copy
import os
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb
from support.plans import squeezed
from support.twins import each_operator
from wholebatch._exact.graph.cache import graphs
from wholebatch._exact.graph.calls import TILED
from wholebatch._exact.plan import budgeted
from wholebatch._exact.record import images, starts

SEEDS = int(os.environ.get("WHOLEBATCH_TILE_SEEDS", "12"))
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


class Lambda(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def layer(name, rank):
    return getattr(nn, f"{name}{rank}d")


def each(chance, rank, low, high):
    return [chance.randint(low, high) for _ in range(rank)]


def convolution(chance, rank):
    geometry = [each(chance, rank, *bounds) for bounds in ((1, 4), (1, 3), (0, 4), (1, 2))]
    return layer("Conv", rank)(4, 4, *geometry, groups=chance.choice([1, 2, 4]), bias=chance.random() < 0.7)


def padded_convolution(chance, rank):
    mode, padding = (
        chance.choice(["reflect", "replicate", "circular"]),
        chance.choice(["same", each(chance, rank, 0, 3)]),
    )
    return layer("Conv", rank)(4, 4, each(chance, rank, 1, 4), padding=padding, padding_mode=mode)


def same_convolution(chance, rank):
    return layer("Conv", rank)(4, 4, each(chance, rank, 1, 4), padding="same", dilation=each(chance, rank, 1, 3))


def transposed(chance, rank):
    kernel, stride, padding, dilation = (each(chance, rank, *bounds) for bounds in ((1, 4), (1, 3), (0, 2), (1, 3)))
    more = [chance.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    return layer("ConvTranspose", rank)(4, 4, kernel, stride, padding, more, chance.choice([1, 2]), dilation=dilation)


def window(chance, rank):
    kernel = each(chance, rank, 1, 4)
    return kernel, each(chance, rank, 1, 3), [chance.randint(0, size // 2) for size in kernel]


def max_pool(chance, rank):
    return layer("MaxPool", rank)(*window(chance, rank), each(chance, rank, 1, 2), ceil_mode=chance.random() < 0.5)


def average_pool(chance, rank):
    divisor = {"divisor_override": chance.choice([None, 3])} if rank > 1 else {}
    return layer("AvgPool", rank)(*window(chance, rank), chance.random() < 0.5, chance.random() < 0.5, **divisor)


def adaptive_pool(chance, rank):
    sizes = [chance.choice([1, 2, 3, 8, 9, 13, 40]), *each(chance, rank - 1, 1, 5)]
    return layer(chance.choice(["AdaptiveAvgPool", "AdaptiveMaxPool"]), rank)(sizes)


def global_pool(chance, rank):
    pool = getattr(F, f"{chance.choice(['avg', 'max'])}_pool{rank}d")
    return Lambda(chance.choice([lambda x: pool(x, x.shape[2:]) * x, lambda x: x.amax((-1, 2)[:rank], True) * x]))


def resize(chance, rank):
    mode = chance.choice(["nearest", "nearest-exact", "area", *[("linear", "bilinear", "trilinear")[rank - 1]] * 2])
    settings = {"mode": "bicubic" if mode == "bilinear" and chance.random() < 0.3 else mode}
    if "linear" in mode:
        settings |= {"align_corners": chance.random() < 0.5, "antialias": rank == 2 and chance.random() < 0.3}
    sizes = {"size": [chance.randint(8, 140), *each(chance, rank - 1, 2, 14)]}
    settings |= chance.choice([sizes, {"scale_factor": chance.choice([0.5, 0.7, 1.5, 2, 2, 2.3, 3, 4])}])
    return Lambda(lambda x: F.interpolate(x, **settings))


def pad(chance, rank):
    mode = chance.choice(["constant", "reflect", "replicate", "circular"])
    sizes = each(chance, 2 * rank, -2 * (mode == "constant"), 4)
    return Lambda(lambda x: F.pad(x, sizes, mode, 0.5 if mode == "constant" else None))


def shuffle(chance, rank):
    middle = nn.Conv2d(1, 1, 3, padding=1)
    return nn.Sequential(nn.PixelShuffle(2), middle, nn.PixelUnshuffle(2)) if rank == 2 else nn.Identity()


def skip(chance, rank):
    def joined(x, inner, outer):
        cropped = x[(..., *[slice(1, -1)] * rank)]
        return outer(torch.cat([inner(x), cropped], 1)) + cropped

    return Lambda(joined, layer("Conv", rank)(4, 4, 3), layer("Conv", rank)(8, 4, 3, padding=1))


def rows(chance, rank):
    first, step = chance.randint(0, 5), chance.randint(1, 2)

    def written(x):
        x[:, :, first:-2:step].mul_(2)
        x[:, :, 3:-2] *= 2
        return x

    return Lambda(chance.choice([lambda x: torch.cat([x[:, :, first::step], x.sin(), x[:, :, :2]], 2), written]))


def norm(chance, rank):
    affine = chance.random() < 0.7
    kinds = layer("BatchNorm", rank), layer("InstanceNorm", rank)
    found = chance.choice(
        [
            *(kind(4, affine=affine, track_running_stats=tracks) for kind in kinds for tracks in (False, True)),
            *(nn.GroupNorm(groups, 4, affine=affine) for groups in (1, 2, 4)),
            layer("BatchNorm", rank)(4).eval(),
        ]
    )
    for parameter in found.parameters():
        nn.init.normal_(parameter)
    return nn.Sequential(found, nn.LeakyReLU(inplace=chance.random() < 0.5))


def channel_norm(chance, rank):
    return Lambda(
        lambda x, norm, linear: linear(norm(x.movedim(1, -1))).movedim(-1, 1), nn.LayerNorm(4), nn.Linear(4, 4)
    )


def gate(chance, rank):
    squeeze = chance.choice(
        [layer("Conv", rank)(4, 4, 1), Lambda(lambda x, f: f(x.flatten(1)).view_as(x), nn.Linear(4, 4))]
    )
    gates = nn.Sequential(layer("AdaptiveAvgPool", rank)(1), squeeze, nn.Sigmoid())
    return Lambda(lambda x, gates: x * gates(x), gates)


def activation(chance, rank):
    return chance.choice([nn.PReLU(4), nn.LeakyReLU(inplace=True), nn.Softmax(1), nn.GELU()])


def untiled(chance, rank):
    return Lambda(chance.choice([lambda x: x.flip(2), lambda x: x.cumsum(2) / 9, lambda x: x / x.std(2, keepdim=True)]))


KINDS = [convolution, padded_convolution, same_convolution, transposed, max_pool, average_pool, adaptive_pool]
KINDS += [global_pool, resize, pad, shuffle, skip, rows, norm, channel_norm, gate, activation]


def cross_entropy(y):
    labels = torch.arange(y[:, 0].numel(), device=y.device).view_as(y[:, 0]) % 5 - 1
    return F.cross_entropy(y, labels, torch.tensor([1.0, 2, 3, 0.5]).to(y), ignore_index=-1)


def dice(y):
    scores, truth = y.softmax(1).flatten(2), torch.arange(y.numel()).view(*y.shape[:2], -1).to(y) % 3
    return ((scores * truth).sum(2) / (scores.sum(2) + truth.sum(2) + 1)).mean()


LOSSES = cross_entropy, dice, lambda y: (y + 0.5).sin().mean()


@contextlib.contextmanager
def tiled(seed, rows=None):
    """Every image is tiled, under a random plan or in tiles of so many rows. Yields the names of what ran whole."""
    uncut, tiles = set(), []

    def noting(line):
        uncut.update([line.call.name] * (line.call.batch == 1))
        tiles.extend([line.tile] * (line.call.grain == TILED and line.samples < line.call.batch))

    def plan(candidate, room, finish=budgeted._Candidate.plan):
        for draft in candidate._drafts:
            draft.microbatch = min(rows, draft.batch)
        return finish(candidate, room)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(images, "needs_tiles", lambda scope, x, *_: x.dim() > 2))
        stack.enter_context(mock.patch.object(starts, "SMALL", 0))
        stack.enter_context(each_operator(noting))
        stack.enter_context(squeezed(seed) if rows is None else mock.patch.object(budgeted._Candidate, "plan", plan))
        stack.callback(graphs.clear)
        graphs.clear()
        yield uncut, tiles


def compare(seed, kinds, device="cpu", spill=None, rows=None, dtype=torch.float64, tolerance=1e-8):
    """None if stock refuses the network. Otherwise what ran on all rows at once, and the tiles that ran."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    rank = seed % 3 + 1
    first, last = (layer("Conv", rank)(channels, 4, 3, padding=1) for channels in (2, 4))
    oracle = nn.Sequential(first, *(kind(chance, rank) for kind in kinds), last).to(device, dtype)
    x = torch.randn(chance.choice([1, 1, 2]), 2, chance.randint(24, 37), *each(chance, rank - 1, 6, 9)).to(
        device, dtype
    )
    if rank > 1 and chance.random() < 0.3:
        x = x.contiguous(memory_format=torch.channels_last if rank == 2 else torch.channels_last_3d)
    model, loss, inside, found = copy.deepcopy(oracle), chance.choice(LOSSES), chance.random() < 0.7, []

    def step(model, block):
        given = x.clone().requires_grad_()
        with block:
            y = model(given)
            if inside:
                loss(y).backward()
        if not inside:
            loss(y).backward()
        found.append([y, given.grad, *(p.grad for p in model.parameters()), *model.buffers()])

    try:
        step(oracle, contextlib.nullcontext())
    except (RuntimeError, ValueError):
        return None
    try:
        with tiled(seed, rows) as ran:
            step(model, wb.exact(model, memory="1TiB", spill=spill))
        torch.testing.assert_close(found[1], found[0], rtol=tolerance, atol=tolerance, equal_nan=True)
    except Exception as error:
        raise AssertionError(f"seed {seed}, {x.shape}, in tiles of {rows} rows: {oracle}") from error
    return ran


@pytest.mark.parametrize("kind", KINDS)
def test_a_rule(kind, device):
    seeds = range(SEEDS if device.type == "cpu" else 3)
    outcomes = [compare(seed, [kind], device, rows=(1, 2, 5, 16)[seed % 4]) for seed in seeds]
    assert sum(outcome is not None for outcome in outcomes) >= len(seeds) * 2 // 3
    for seed, (uncut, tiles) in ((seed, outcome) for seed, outcome in enumerate(outcomes) if outcome):
        assert tiles
        assert not uncut, f"seed {seed}"


@pytest.mark.parametrize("kind", [convolution, transposed, norm, resize])
def test_a_rule_in_float32(kind):
    """The CPU then convolves by other kernels, and fuses its norms."""
    assert any(list(compare(seed, [kind], rows=3, dtype=torch.float32, tolerance=1e-4) for seed in range(SEEDS)))  # noqa: C400


@pytest.mark.parametrize("seeds", [range(i, 5 * SEEDS, 4) for i in range(4)], ids=str)
def test_a_random_network_under_a_random_plan(seeds, device, tmp_path):
    outcomes = []
    for seed in seeds[:: 1 if device.type == "cpu" else 5]:
        chance = random.Random(seed)
        kinds = chance.choices([*KINDS, norm, norm, untiled], k=5)
        outcomes.append(compare(seed, kinds, device, chance.choice([None, tmp_path]), chance.choice([None, None, 3])))
    assert any(outcome and outcome[1] for outcome in outcomes)


def agree_in_tiles(model, *batches, rows=5, is_cut=True):
    """A step on each batch in turn, whatever is not finite included."""
    for x in batches:
        found = []
        for twin in (copy.deepcopy(model).double() for _ in range(2)):
            with contextlib.ExitStack() as stack:
                _, tiles = stack.enter_context(tiled(0, rows))
                stack.enter_context(wb.exact(twin, memory="1TiB") if found else contextlib.nullcontext())
                (y := twin(x.double())).nan_to_num(0, 0, 0).sin().sum().backward()
            found.append([y, *(p.grad for p in twin.parameters())])
        assert tiles or not is_cut
        torch.testing.assert_close(*found[::-1], rtol=1e-8, atol=1e-8, equal_nan=True)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_scales_that_give_the_same_size_are_not_the_same(mode):
    x = torch.randn(1, 2, 24, 6)
    for scale in (2, 2.03, 2.3, 2.31, 1.02, (1.02, 1.5), (1.5, 1.02)):
        agree_in_tiles(
            nn.Sequential(nn.Conv2d(2, 2, 1), nn.Upsample(scale_factor=scale, mode=mode)),
            x,
            is_cut="1.02" not in str(scale),
        )


@pytest.mark.parametrize(
    "pool", [nn.AvgPool2d(3, 1, 1), nn.AdaptiveAvgPool2d((17, 3)), nn.MaxPool2d(3, 2, 1, 2)], ids=str
)
def test_a_mask_of_minus_infinity_stays_so(pool):
    mask = (torch.arange(24) % 23 < 5)[:, None]
    agree_in_tiles(
        nn.Sequential(nn.Conv2d(2, 2, 1), Lambda(lambda x: x.masked_fill(mask, -torch.inf)), pool),
        torch.randn(1, 2, 24, 6),
    )


def test_a_copy_that_is_never_made_has_memory_of_its_own():
    model, x = nn.Conv2d(2, 2, 3).double(), torch.randn(1, 2, 24, 6).double()
    with tiled(0, 5), wb.exact(model, memory="1TiB"), torch.no_grad():
        y = model(x)
        clone, copy, doubled = y.clone(), torch.empty_like(y).copy_(y), y.clone().mul_(2)
    clone += 1
    copy += 2
    torch.testing.assert_close([y, clone - 1, copy - 2, doubled / 2], [model(x)] * 4)
