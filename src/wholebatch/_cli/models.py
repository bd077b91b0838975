"""The MODEL argument, and the other arguments that commands about a model share."""

import importlib
import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from wholebatch._cli.text import first_line
from wholebatch._errors import BadValue, WholebatchError


def usable(device: str) -> torch.device:
    try:
        probe = torch.zeros(1, device=device)
        probe.tolist()
    except Exception as error:
        raise BadValue(f"cannot use --device {device}: {first_line(error)}") from None
    return probe.device


def check(spec: str, device: str, plot: str | None) -> None:
    if not all(spec.partition(":")):
        raise BadValue(f"MODEL must be torchvision:NAME, timm:NAME or package.module:factory, not {spec}")
    usable(device)
    if plot and (
        Path(plot).suffix[1:].lower() not in figure().canvas.get_supported_filetypes() or not Path(plot).parent.is_dir()
    ):
        raise BadValue(f"--plot needs a file such as plot.png or plot.svg, in a folder that exists, not {plot}")


def build(spec: str) -> nn.Module:
    source, _, title = spec.partition(":")
    sys.path.append(os.getcwd())
    found: Any = importlib.import_module(source)
    if source == "torchvision":
        takes_backbone = title in found.models.list_models(found.models.segmentation)
        model = found.models.get_model(title, weights=None, **({"weights_backbone": None} if takes_backbone else {}))
    elif source == "timm":
        model = found.create_model(title, pretrained=False)
    else:
        for part in title.split("."):
            found = getattr(found, part)
        model = found()
    if not isinstance(model, nn.Module):
        raise BadValue(f"it gave {type(model).__name__}, not an nn.Module")
    if not any(module.training for module in model.modules()):
        model.train()
    return model


def figure() -> Any:
    return importlib.import_module("matplotlib.figure").Figure(figsize=(10, 5), layout="constrained")


def save(drawn: Any, path: str) -> None:
    try:
        drawn.savefig(path, dpi=120)
    except OSError as error:
        raise WholebatchError(f"cannot write {path}: {error.strerror}") from None
