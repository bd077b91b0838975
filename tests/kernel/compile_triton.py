"""Compiles the Triton kernels as real calls would, for a GPU that need not be here, and looks at the code.

python tests/kernel/compile_triton.py sm_90
"""

import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from wholebatch._kernels import triton_passes as passes

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
TYPES = {torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.long: "i64"}
LAST, FIRST = torch.channels_last, torch.contiguous_format
# With whether the dense axis is a multiple of 128 bits.
CASES = [
    ((64, 256, 56, 56), torch.bfloat16, LAST, True),
    ((64, 256, 56, 56), torch.float16, FIRST, True),
    ((8, 1024, 14, 14), torch.float32, FIRST, True),
    ((512, 64, 256, 320), torch.float32, LAST, True),  # past 2³¹ values
    ((512, 64, 256, 320), torch.bfloat16, FIRST, True),
    ((64, 2048, 7, 7), torch.float16, FIRST, False),
    ((1, 1, 1, 2), torch.float32, FIRST, False),  # sizes of 1 are compiled in as constants
    ((2, 1, 1, 1), torch.bfloat16, LAST, False),
]


def calls(shape, dtype, layout):
    """Every launch that the passes make for such input, on tensors that hold no memory."""
    found = []
    passes._launch = lambda kernel, grid, *args, **named: found.append((kernel, args, named))
    x = torch.empty(shape, dtype=dtype, device="meta", memory_format=layout)
    row, counter = x.new_empty(shape[1], dtype=torch.float32), x.new_empty((), dtype=torch.long)
    moments = passes.moments(x)
    passes.normalise(x, moments, row, row, 1e-5, x, (0, 6))
    passes.backward(x, x, moments, row, 1e-5)
    if dtype is torch.float32:
        passes.normalise(x, moments, None, None, 1e-5)
        passes.input_gradient(x, x, moments, None, *passes.gradient_sums(x, x, moments, 1e-5), 1e-5)
    passes.update(row.to(dtype), row.to(dtype), counter, None if layout is LAST else 0.1, moments)
    return found


def compiled(kernel, args, named, target):
    """With the signature that Triton's launcher would work out."""
    given = dict(zip(kernel.arg_names, args, strict=False)) | named
    signature, constants, aligned = {}, {}, {}
    for index, name in enumerate(kernel.arg_names):
        value = given[name]
        if isinstance(value, torch.Tensor):
            signature[name] = f"*{TYPES[value.dtype]}"
        elif isinstance(value, float):
            signature[name] = "fp32"
        elif kernel.params[index].is_constexpr or value in (None, 1):
            signature[name], constants[name] = "constexpr", value
        else:
            signature[name] = "i32" if value < 2**31 else "i64"
        if signature[name][0] == "*" or (signature[name][0] == "i" and value % 16 == 0):
            aligned[index,] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, target=target, options={"num_warps": named.get("num_warps", 4)})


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


def main(name):
    faults = 0
    for shape, dtype, layout, aligned in CASES:
        for kernel, args, named in calls(shape, dtype, layout):
            registers, spills, wide, atomic = inspected(compiled(kernel, args, named, GPUTarget(*TARGETS[name])))
            notes = ["SPILLS"] * bool(spills) + ["ATOMIC"] * bool(atomic)
            notes += ["NARROW LOADS"] * (aligned and "ROWS" in named and not wide)
            faults += len(notes)
            print(shape, dtype, layout, kernel.fn.__name__, f"{registers} registers", *notes)
    return faults


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1])))
