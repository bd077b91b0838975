"""Compiles representative formulas and the other Triton kernels, for a GPU that need not be here, and reads the code.

python tests/kernel/compile_triton.py sm_90
"""

import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
import triton
from packaging.version import Version
from triton.backends.compiler import GPUTarget

sys.path.insert(0, str(Path(__file__).parents[1]))

import wholebatch as wb
from kernel.formulas import Builder
from wholebatch._exact.lower.rows.graph import with_row_kernels
from wholebatch._exact.record import draws
from wholebatch._exact.run import planning
from wholebatch._kernels import triton_passes as passes
from wholebatch._kernels import triton_statistics
from wholebatch._kernels.formula import NUMBER, OPERATORS
from wholebatch._kernels.fused import kernel, launch, rows, source, tiling

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
# With `planar`, and whether the dense axis is a multiple of 128 bits.
CASES = [
    ((64, 256, 56, 56), torch.bfloat16, False, True),
    ((64, 256, 56, 56), torch.float16, True, True),
    ((512, 64, 256, 320), torch.float32, False, True),  # past 2³¹ values
    ((512, 64, 256, 320), torch.bfloat16, True, True),
    ((64, 2048, 7, 7), torch.float32, True, False),
    ((64, 3, 32, 32), torch.float16, False, False),
]
# Bytes for each thread. The ptxas of older Tritons puts up to four words aside if one more program then fits on a
# multiprocessor, though it has registers to spare.
TRADED = 16 if Version(triton.__version__) < Version("3.8") else 0
HOST = torch.device("cpu")


def forward(dtype):
    """The end of a residual block whose shortcut has a BatchNorm too, and the next layer's moments."""
    b = Builder(device=HOST)
    added = b.apply("add", dtype, self=b.apply("normalise", dtype), other=b.apply("normalise", dtype))
    b.sum_moments(result := b.apply("relu", dtype, self=added))
    return b.formula(result)


def backward(dtype):
    """Through a gate and a recomputed SiLU, to the gradient sums of two layers."""
    b = Builder(device=HOST)
    gated = b.apply("mul", dtype, self=b.apply("input_gradient", dtype), other=b.gate(dtype))
    x, moments, eps = b.activation(dtype), b.moments(), b.given(NUMBER, 1e-5)
    y = b.apply("normalise", dtype, x=x, moments=moments, eps=eps)
    dy = b.apply("silu_backward", dtype, grad_output=gated, self=y)
    b.sum_gradients(dy, x, moments=moments, eps=eps), b.sum_gradients(dy, b.activation(dtype))
    return b.formula(dy)


def chained(names, dtype):
    b = Builder(device=HOST)
    x = last = b.activation(dtype)
    for name in names:
        last = b.apply(name, dtype, lambda last=last: last, grad_output=x, other=x)
    return b.formula(last)


def formulas():
    """Each with its shape, `planar`, and whether its loads must be wide."""
    for shape, dtype, planar, wide in CASES:
        for formula in (forward(dtype), backward(dtype)):
            yield formula, shape, planar, wide
    for shape, dtype, planar, wide in CASES[:2]:
        yield passes._formula("backward", dtype, torch.float32, True, False), shape, planar, wide
    elementwise = [name for name in OPERATORS if name not in ("normalise", "input_gradient")]
    for index, dtype in enumerate((torch.float32, torch.bfloat16, torch.float16) * 2):
        yield chained(elementwise[index::6], dtype), (2**32 + 1,), False, True


def compiled(formula, shape, planar, target):
    text = source.source_of(formula, tiling.tile_for(formula, tiling.sizes_of(formula, shape, planar)), False)
    return launch.binary_of(launch.function_of(text), text.signature, {}, text.aligned, target)


# A family, its width and vocabulary, and the shape of the batch. Rows share a tile, fill one, or are looped over.
MODELS = [
    ("llama", 4096, 9001, (2, 8)),
    ("llama", 1024, 32000, (1, 16)),
    ("qwen3", 512, 4000, (2, 8)),
    ("gpt2", 768, 50257, (2, 8)),
    ("bert", 256, 200, (2, 8)),
]


@contextmanager
def as_on_a_gpu():
    """Where dropout is one operator, and that of attention is within its kernel."""

    def dropout(x, p=0.5, *_, **__):
        return torch.native_dropout(x, p, True)[0] if p else x

    def attend(*args, dropout_p=0.0, **kwargs):
        return attention(*args, **kwargs)

    attention = F.scaled_dot_product_attention
    with (
        mock.patch.multiple(F, dropout=dropout, scaled_dot_product_attention=attend),
        mock.patch.object(draws, "DRAWN_WHOLE", 0),
    ):
        yield


def row_formulas():
    """Those of language models' whole steps under autocast, each once for each tile."""
    import transformers

    found, fused = [], planning.fused

    def noting(graph, state):
        with_row_kernels(graph, lambda _: lambda formula, _, width: found.append((formula, width)) or True)
        if any(node.backward for node in graph.nodes):
            raise KeyboardInterrupt  # which computes nothing
        return fused(graph, state)

    for family, hidden, vocabulary, shape in MODELS:
        sizes = {"hidden_size": hidden, "num_attention_heads": hidden // 64, "vocab_size": vocabulary}
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 256, "bos_token_id": 0, "eos_token_id": 0}
        config = transformers.AutoConfig.for_model(family, num_hidden_layers=1, **sizes)
        model, ids = transformers.AutoModelForCausalLM.from_config(config).train(), torch.zeros(shape).long()
        before, block = len(found), wb.exact(model, memory="1TiB")
        with mock.patch.object(planning, "fused", noting), suppress(KeyboardInterrupt), block, as_on_a_gpu():
            with torch.autocast("cpu"):
                loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
        assert any(term.name == "hot" for formula, _ in found[before:] for term in formula.terms), family
    assert any(term.name == "kept" for formula, _ in found for term in formula.terms)
    return list({(each[0], rows.tile_for(*each)): each for each in found}.values())


def compiled_rows(formula, width, target):
    text = rows.source.source_of(formula, tile := rows.tile_for(formula, width), False)
    options = launch.Options(tile.threads, False)  # an assertion's message is passed on the stack, like a spill
    return launch.binary_of(launch.function_of(text), text.signature, {}, text.aligned, target, options)


def others(target):
    """The kernels that are not formulas, with the signatures that their callers give."""
    launch.launcher = lambda function, signature, _, **known: launch.binary_of(function, signature, known, (), target)
    yield from (kernel._totaller(name, HOST) for name in tiling.PART_ROWS)
    yield from (triton_statistics._merger(dtype, HOST) for dtype in (torch.float32, torch.float64))
    yield triton_statistics._blanker(HOST)
    yield triton_statistics._updater(torch.float32, torch.float64, True, HOST)
    yield triton_statistics._updater(torch.bfloat16, torch.float32, False, HOST)


def inspected(binary):
    """Registers for each thread, whether any spill, whether a load takes 128 bits, and whether anything is atomic."""
    if "ptx" in binary.asm:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(binary.asm["cubin"]), file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, stack, local = (int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK", "LOCAL"))
        code = binary.asm["ptx"]
        return registers, stack + local, re.search(r"ld\.global\S*\.v4\.b32", code), re.search(r"\s(atom|red)\.", code)
    code = binary.asm["amdgcn"]
    registers, spills = (int(re.search(rf"\.{key}:\s+(\d+)", code)[1]) for key in ("vgpr_count", "vgpr_spill_count"))
    return registers, spills, re.search(r"(global|buffer)_load_dwordx4", code), re.search(r"_atomic_", code)


def is_contracted(target):
    """Whether a product and a sum that are separate terms become one instruction, which rounds once."""
    binary = compiled(chained(["mul", "add"], torch.float32), (4096,), False, target)
    return re.search(r"FFMA|v_(pk_)?(fma|mad|mac)c?_f32", binary.asm["sass" if "ptx" in binary.asm else "amdgcn"])


def main(name):
    target, faults = GPUTarget(*TARGETS[name]), 0
    binaries = [(compiled(formula, shape, planar, target), shape, wide) for formula, shape, planar, wide in formulas()]
    binaries += [(compiled_rows(*each, target), each[1], each[0].vector > 1) for each in row_formulas()]
    for binary, shape, must_be_wide in binaries + [(binary, "", False) for binary in others(target)]:
        registers, spills, wide, atomic = inspected(binary)
        notes = (
            ["SPILLS"] * (spills > TRADED) + ["ATOMIC"] * bool(atomic) + ["NARROW LOADS"] * (must_be_wide and not wide)
        )
        faults += len(notes)
        print(binary.name, shape, f"{registers} registers", *notes, *[f"{spills} bytes"] * bool(spills))
    if is_contracted(target):
        print("CONTRACTED")
        faults += 1
    return faults


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1])))
