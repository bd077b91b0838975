"""Versions, and which back end is in use."""

import platform

import torch

import wholebatch
from wholebatch._kernels import backends, native


def facts() -> dict[str, str]:
    reason = backends.why_portable()
    return {
        "wholebatch": wholebatch.__version__,
        "torch": torch.__version__,
        "Python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "back end": backends.describe_backend(),
        "native kernel": f"off: {reason}" if reason else "on",
        "instruction sets": ", ".join(native.instruction_sets) or "unknown",
        "threads": f"{torch.get_num_threads()}" + (", in PyTorch's OpenMP pool" if native.thread_pool else ""),
        "GPU": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
    }


def show(found: dict[str, str]) -> None:
    for key, value in found.items():
        print(f"{key:<18}{value}")


def run() -> None:
    show(facts())


def about(device: torch.device) -> dict[str, str]:
    if device.type != "cuda" or not torch.cuda.is_available():
        return {"device": str(device)}
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    name = torch.cuda.get_device_name(device)
    return {"GPU": name, "device": f"{device}, {toolkit}, cuDNN {torch.backends.cudnn.version()}"}
