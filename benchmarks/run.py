"""Runs the benchmarks, and writes each result between its markers in docs/benchmarks.md."""

import argparse
import importlib
import os
import platform
import re
import sys
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
SECTIONS = ["layer", "exact_speed", "exact_memory"]
# glibc otherwise returns large blocks to the system on every call, and page faults swamp the timings.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**31 - 1), "MALLOC_TRIM_THRESHOLD_": str(2**33)}


def machine(device):
    import torch

    from wholebatch._base.kernels import describe_backend

    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        hardware = (
            f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads, {describe_backend()}"
        )
    return f"{hardware}; PyTorch {torch.__version__}; Python {platform.python_version()}."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--device", default="cpu", help="results for other devices are printed, not written")
    options = parser.parse_args()
    if not ALLOCATOR.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], {**os.environ, **ALLOCATOR})
    import torch

    device = torch.device(options.device)
    for section in options.only:
        text = f"{importlib.import_module(section).report(device)}\n\n{machine(device)}"
        print(f"\n{section}\n\n{text}", flush=True)
        if device.type == "cpu":
            start, end = f"<!-- {section} -->", f"<!-- /{section} -->"
            page = PAGE.read_text()
            PAGE.write_text(f"{page[: page.index(start)]}{start}\n{text}\n{page[page.index(end) :]}")


if __name__ == "__main__":
    main()
