"""Holds every rule against stock, with gradients, over PyTorch's operator database. It runs in a process of its own,
since importing that database changes PyTorch's settings.

    python tests/exact/sweep.py [--device cuda] [--dtype bfloat16] [--samples 1000] [--only NAME] [--one-sample]

Each argument is split along each of its axes in turn. The database's sizes mostly coincide, so a rule that takes the
wrong axis for the batch gets no help from the shapes. Then the forward runs whole and only its gradient is split, so
that backward's kernels get parts of what was saved.
"""

import argparse
import itertools
import sys
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

sys.path.insert(0, str(Path(__file__).parents[1]))

import wholebatch as wb
from support.twins import each_operator
from wholebatch._exact import rules
from wholebatch._exact.record import starts

# Uninitialised memory, and functions that look at memory outside the tensor that they are given.
SKIPPED = ("empty", "new_empty", "as_strided", "resize", "jiterator", "sparse", "_segment", "histogram", "torch.ops")
ONLY_ON_A_GPU = ("cudnn", "miopen", "_thnn", "_fused_rms", "efficient_attention", "flash_attention", "native_dropout")
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-3, torch.bfloat16: 1e-1}  # of the largest value; sums are reordered
ONE_SAMPLE = "--one-sample" in sys.argv


def split_along(x, axis, contiguous):
    """A lookup of each row in turn is a copy, and a layer, so splitting starts there."""
    rows = x.movedim(axis, 0)
    table = rows.reshape(1 if ONE_SAMPLE else len(rows), -1)
    x = F.embedding(torch.arange(len(table), device=x.device), table).view(rows.shape).movedim(0, axis)
    return x.contiguous() if contiguous else x


class Caller(nn.Module):
    def forward(self, function, leaves, axes, contiguous):
        """`axes` has one for each argument, or is the one axis along which the results' gradients are split."""
        if not (in_backward := isinstance(axes, int)):
            pairs = zip(leaves, axes, strict=True)
            leaves = [x if axis is None else split_along(x, axis, contiguous) for x, axis in pairs]
        results = [y for y in tree_leaves(function(leaves)) if isinstance(y, torch.Tensor)]
        return [self.gated(y, axes, contiguous) for y in results] if in_backward else results

    def gated(self, y, axis, contiguous):
        if not y.requires_grad or y.layout != torch.strided or y.dim() <= axis or not y.numel():
            return y
        return y * split_along(torch.linspace(0.5, 1, y.numel()).view(y.shape).to(y), axis, contiguous)


def outcome(function, items, axes, contiguous, microbatch):
    leaves = [x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in items]
    model = Caller()
    torch.manual_seed(0)
    settings = {"memory": "1TiB"} if ONE_SAMPLE else {"microbatch": microbatch}
    with wb.exact(model, **settings) if microbatch else torch.enable_grad():
        results = model(function, leaves, axes, contiguous)
        parts = [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results if y.requires_grad]
        if parts:
            # In fewer than 64 bits, one rounding of a large result would change its sine altogether.
            bends = {8: torch.sin, 4: torch.asinh, 2: torch.tanh}
            sum(bends[y.dtype.itemsize](y + 0.5).sum() for y in parts).backward()
    return [*results, *(x.grad for x in leaves if torch.is_tensor(x))]


def splits(items):
    """For each tensor and axis: that tensor alone, and with every other that has the same size there."""
    shapes = [x.shape if torch.is_tensor(x) and x.layout == torch.strided and x.numel() else () for x in items]
    found = {}
    for index, shape in enumerate(shapes):
        for axis, size in enumerate(shape):
            if size > 1:
                found[tuple(axis if i == index else None for i in range(len(items)))] = size
                found[tuple(axis if other[axis : axis + 1] == (size,) else None for other in shapes)] = size
    return found


def differs(ours, theirs, dtype, random):
    if ours is None or theirs is None:
        return ours is not theirs
    if (type(ours), ours.shape, ours.dtype) != (type(theirs), theirs.shape, theirs.dtype):
        return True
    if random or theirs.layout != torch.strided or not theirs.numel():
        return False
    if not (theirs.is_floating_point() or theirs.is_complex()):
        return not torch.equal(ours, theirs)
    tolerance = TOLERANCE[dtype] if theirs.dtype in (dtype, torch.complex128) else max(TOLERANCE[dtype], 2e-2)
    scale = max(theirs.detach().abs().nan_to_num(0, 0, 0).max().item(), 1)
    return not torch.allclose(ours, theirs, 0, tolerance * scale, equal_nan=True)


def check(name, function, arguments, dtype, counts):
    items, structure = tree_flatten(arguments)

    def call(given):
        args, kwargs = tree_unflatten(given, structure)
        return function(*args, **kwargs)

    ways = [*splits(items).items()][: 2 if ONE_SAMPLE else None]
    if not ONE_SAMPLE and (ranks := [x.dim() for x in items if torch.is_tensor(x) and x.requires_grad]):
        ways += [(axis, 3 - axis % 2) for axis in range(min(max(ranks), 3))]
    for number, (axes, size) in enumerate(ways):
        run = partial(outcome, call, items, axes, number % 3 == 0)
        try:
            expected = run(None)
        except (RuntimeError, TypeError, NotImplementedError):
            continue
        DREW.clear()
        counts["cases"] += 1
        try:
            found = run(2 if size > 2 else 1)
            wrong = [i for i, pair in enumerate(zip(found, expected, strict=True)) if differs(*pair, dtype, DREW)]
        except Exception as error:
            wrong = repr(error)[:200]
        if wrong:
            counts["wrong"] += 1
            shapes = [tuple(x.shape) if torch.is_tensor(x) else x for x in items]
            print(f"WRONG {name} {shapes} split on {axes}: {wrong}", flush=True)


def more_cases(device, dtype):
    """What the database does not reach: name, function, and its arguments."""

    def randn(*shape):
        return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)

    def each_has_its_own_filter(x, weight, bias):
        return F.conv2d(x.reshape(1, 12, 4, 4), weight.reshape(12, 3, 1, 1), bias.reshape(12), groups=4)

    def cell(kind):
        return kind(4, 4, device=device, dtype=dtype).requires_grad_(False)

    aten, image, video = torch.ops.aten, (4, 4, 4, 4), (4, 4, 4, 4, 4)
    yield "grouped", each_has_its_own_filter, randn(4, 3, 4, 4), randn(4, 3, 3), randn(4, 3)
    options = [1, 1], [0, 0], [1, 1], False, [0, 0], 1, False, False, True, True
    yield "traced", lambda x, weight: torch._convolution(x, weight, None, *options), randn(*image), randn(4, 4, 1, 1)
    yield "deform", torchvision.ops.deform_conv2d, randn(*image), randn(4, 2, 4, 4), randn(4, 4, 1, 1)
    yield "halves", lambda x: torch.cat([x, x.sin(), x.cos()])[4:] * 2, randn(4, 4)
    yield "max", lambda x: (x.max(), x.min(), x.amax(), (x > 2).any(), (x > -2).all()), randn(4, 4)
    for mode, shape in [("nearest-exact", image), ("bicubic", image), ("bilinear", image), ("trilinear", video)]:
        for rank in range(3, 6) if mode == "nearest-exact" else [len(shape)]:
            resize = partial(F.interpolate, scale_factor=1.5, mode=mode)
            yield mode, resize, randn(*video[:rank])
            yield mode, partial(resize, antialias=mode.startswith("bi")), randn(*video[:rank])
            yield "nearest", partial(resize, mode="nearest"), randn(*video[:rank])
    for mode, rank in itertools.product(["reflect", "replicate"], [1, 2, 3]):
        yield mode, partial(F.pad, pad=[1] * 2 * rank, mode=mode), randn(*video[: rank + 2])
    for pool in (F.adaptive_avg_pool3d, F.adaptive_max_pool3d, F.avg_pool3d, F.max_pool3d):
        yield "pool", lambda x, pool=pool: pool(x, 3), randn(*video)
    yield "volume", partial(F.grid_sample, align_corners=False), randn(*video), randn(4, 4, 4, 4, 3)
    yield "plane", partial(F.grid_sample, align_corners=True), randn(*image), randn(4, 4, 4, 2)
    yield "plane", partial(F.grid_sample, align_corners=False), randn(*image), randn(4, 4, 4, 2)
    yield "shuffle", lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).sin(), 2), randn(*image)
    yield "grid", lambda x: F.affine_grid(x, image, False), randn(4, 2, 3)
    yield "noise", lambda x: x + torch.rand_like(x), randn(4, 4)
    yield "fold", lambda x: F.fold(x, 3, 2), randn(4, 4, 4)
    for norm, shape in itertools.product([F.layer_norm, F.rms_norm], [(4, 4, 4), image]):
        yield "norm", lambda x, weight, norm=norm: norm(x, [4], weight), randn(*shape), randn(4)
    yield "instance", F.instance_norm, randn(*image), None, None, randn(4), randn(4)
    yield "eval", F.batch_norm, randn(*image), randn(4).detach(), randn(4).detach().exp(), randn(4), randn(4)
    yield "attention", F.scaled_dot_product_attention, *(randn(4, 4, 8, 8) for _ in range(3))
    yield (
        "attention",
        F.scaled_dot_product_attention,
        *(randn(4, 4, 5, 8) for _ in range(3)),
        randn(4, 4, 5, 5).detach(),
    )
    for backend in ("FLASH", "EFFICIENT", "CUDNN"):
        kernel = nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, f"{backend}_ATTENTION"))
        yield backend, kernel(F.scaled_dot_product_attention), *(randn(4, 4, 8, 64) for _ in range(3))
    lstm = cell(nn.LSTMCell)
    yield "cell", lambda x, h, c: lstm(x, (h, c)), *(randn(4, 4) for _ in range(3))
    yield "cell", cell(nn.GRUCell), randn(4, 4), randn(4, 4)
    yield "quantise", lambda x: torch.fake_quantize_per_tensor_affine(x.float(), 0.1, 0, -8, 7), randn(4, 4)
    yield "unsafe", lambda x: aten._unsafe_index(x, [None, torch.tensor([0, 2], device=device)]), randn(4, 4)
    yield "written", lambda x: (x * 1).index_put_((x > 0,), x.new_ones(())).zero_().add_(x).copy_(x * 2), randn(4, 4)
    yield "distances", aten._euclidean_dist, randn(4, 4, 4), randn(4, 4, 4)
    yield "dropout", lambda x: aten.native_dropout(x, 0.5, True), randn(4, 4)
    yield "draws", lambda x: (torch.poisson(x.detach().exp()), (x.detach() * 1).random_(5)), randn(4, 4)
    yield "rrelu", partial(F.rrelu, training=True), randn(4, 4)
    yield "new", lambda x: x.new_empty(4, 4).copy_(x) + x.new_empty_strided((4, 4), (1, 4)).fill_(2), randn(4, 4)
    yield "blank", lambda x: x + torch.empty_like(x).zero_(), randn(4, 4)
    for make in (torch.zeros, torch.ones, partial(torch.full, fill_value=2.0)):
        yield "constant", lambda x, make=make: x * make((4, 4), dtype=dtype, device=device), randn(4, 4)


SPLIT, DREW = set(), set()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float64")
    parser.add_argument("--samples", type=int, default=12, help="the most to take of each operator's")
    parser.add_argument("--only", default="")
    parser.add_argument("--one-sample", action="store_true", help="put each operator off whole, as for one image")
    parser.add_argument("--part", default="0/1")
    options = parser.parse_args()
    dtype, counts = getattr(torch, options.dtype), Counter()
    part, parts = map(int, options.part.split("/"))

    def noting(run):
        SPLIT.update([run.call.name] * bool(run.call.batch))
        DREW.update([run.call.name] * run.call.random)

    (watching := each_operator(noting)).__enter__()  # noqa: F841 (for the rest of the process)
    starts.SMALL = 0
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    for name, function, *args in more_cases(options.device, dtype):
        if options.only in name and not part:
            check(name, function, (args, {}), dtype, counts)
    for info in op_db[part::parts]:
        if info.name.startswith(SKIPPED) or options.only not in info.name:
            continue
        if info.name == "native_batch_norm" and dtype.itemsize == 2:  # on purpose, we save statistics in 32 bits
            continue
        if info.supports_dtype(dtype, options.device):
            gradients = info.supports_autograd and dtype in info.supported_backward_dtypes(options.device)
            samples = [s for s in info.sample_inputs(options.device, dtype, gradients) if splits(tree_leaves(s.input))]
            for sample in samples[:: -(-len(samples) // options.samples) or 1]:
                check(info.name, info.op, ((sample.input, *sample.args), sample.kwargs), dtype, counts)
    missed = [name for name, rule in rules.RULES.items() if name not in SPLIT and rule is not rules.step.never_split]
    missed = [name for name in missed if not any(word in name for word in ONLY_ON_A_GPU) or "for_cpu" in name]
    print(f"{counts['cases']} cases, {counts['wrong']} wrong, {len(SPLIT)} operators split; rules never used: {missed}")
    print("of those for a GPU:", sorted(name for name in SPLIT if any(word in name for word in ONLY_ON_A_GPU)))
    complete = not (options.only or ONE_SAMPLE) and parts == 1 and dtype == torch.float64
    return counts["wrong"] > 0 or not SPLIT or (bool(missed) and complete)


if __name__ == "__main__":
    sys.exit(main())
