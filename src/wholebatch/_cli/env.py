"""Versions, and which back end is in use."""

import platform

import torch

import wholebatch
from wholebatch import _kernels as kernels
from wholebatch._kernels import native


def run() -> None:
    reason = kernels.why_portable()
    facts = {
        "wholebatch": wholebatch.__version__,
        "torch": torch.__version__,
        "Python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "CPU back end": kernels.describe_backend(),
        "native kernel": f"off: {reason}" if reason else "on",
        "instruction sets": ", ".join(native.instruction_sets) or "unknown",
        "threads": f"{torch.get_num_threads()}" + (", in PyTorch's OpenMP pool" if native.thread_pool else ""),
        "GPU": f"{torch.cuda.get_device_name()}, on the portable back end" if torch.cuda.is_available() else "none",
    }
    for key, value in facts.items():
        print(f"{key:<18}{value}")
